"""BoostedVolterra on a simulated V4 cell: nine days of colour movies, fitted from disk under 2 GB.

The fit is scored against the cell's true rate on a movie of a new scene, and then probed. With
--size 256 --frames 9000 it times a fit and a decomposition of 196,608 pixels.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, parser, timed
from scale import apart, peak_gigabytes
from v4_simulation import RATE, Cell, day_gains, movie

import calcarine as cal
from streams.frames import lab

DAYS, TEST = 9, 9
ARC_RADIUS = 8


def record(folder: Path, cell: Cell, seed: int, day: int, frames: int, gain: float) -> None:
    """Write a day's movie, and its spike counts or, for the test movie, the true rate."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (frames, cell.size, cell.size, 3)}
    filtered = []
    with (folder / f"movie{day}.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for shot in movie([seed, day], frames, cell.size):
            file.write(shot.tobytes())
            filtered.append(cell.filtered(shot))
    expected = gain * cell.rate(np.concatenate(filtered)) / RATE
    counts = expected if day == TEST else np.random.default_rng([seed, day, 1]).poisson(expected)
    np.save(folder / f"spikes{day}.npy", counts.astype(np.float32)[:, None])


def read_day(folder: Path, day: int) -> Any:
    kind = None if day == TEST else "counts"
    spikes = cal.read_array(folder / f"spikes{day}.npy", rate=RATE, kind=kind)
    return cal.Run(cal.read_array(folder / f"movie{day}.npy", RATE), spikes, labels={"day": day})


def fit(folder: Path, memory: str, device: str) -> tuple[float, float]:
    """In a process of its own, so that the peak is the fit's."""
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.15), cal.BoostedVolterra(order=4))
    runs = [read_day(folder, day) for day in range(DAYS)]
    seconds, model = timed(lambda: encoder.fit(runs, memory=memory, device=device))
    model.save(folder / "model.zarr")
    return seconds, peak_gigabytes()


def apart_degrees(a: float, b: float) -> float:
    return abs((a - b + 180) % 360 - 180)


def probes(report: Report, model: Any, cell: Cell, test: Any, figures: Path | None) -> None:
    tuning = cal.probe(model, 0, test)
    _, a, b = lab((128 + 40 * cell.colour).round().astype(np.uint8)[None, None, None])[0, 0, 0]
    hue, shape = np.degrees(np.arctan2(b, a)) % 360, tuning.shape
    for name, found, planted in (
        ("Preferred hue", tuning.colour.hue, hue),
        ("Angular position of the preferred curve", shape.angle, cell.direction),
    ):
        met = apart_degrees(found, planted) <= 30
        report.row(name, f"{found:.0f}°, planted {planted:.0f}°", "within 30°", met)
    curvature = shape.curvature / tuning.field.radius
    figure = f"{curvature:.3f} a pixel, planted {1 / ARC_RADIUS:.3f}"
    report.row(
        "Preferred curvature", figure, "within a factor of 2", 0.5 <= curvature * ARC_RADIUS <= 2
    )
    figure = f"{1000 * tuning.peak_lag:.0f} ms, planted 67 ms"
    report.row("Peak lag", figure, "within a frame", abs(tuning.peak_lag * RATE - 4) < 1.01)
    if figures:
        tuning.plot().savefig(figures / "v4_probes.png")


def in_span(vectors: np.ndarray, filters: np.ndarray) -> float:
    """The share of (components, lags, ...) vectors' energy that lies in the planted filters."""
    basis = np.linalg.qr(filters.reshape(len(filters), -1).T)[0]
    return float(np.sum((vectors.reshape(-1, len(basis)) @ basis) ** 2) / max(len(vectors), 1))


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--frames", type=int, default=1_000_000)
    arguments.add_argument("--size", type=int, default=32, help="of a frame's side, in pixels")
    arguments.add_argument("--seed", type=int, default=0, help="of the movies, gains and spikes")
    arguments.add_argument("--memory", default="2GB")
    arguments.add_argument("--figures", type=Path, help="a folder for the plots and the model")
    options = arguments.parse_args(argv)
    frames, size = (9000, 12) if options.quick else (options.frames, options.size)
    cell, figures = Cell(size=size), options.figures
    title = f"Simulated V4 cell: {frames:,} frames of {size} x {size} x 3, seed {options.seed}"
    report = Report(title, options.quick or (frames, size) != (1_000_000, 32))
    with tempfile.TemporaryDirectory() as name:
        folder, gains = Path(name), day_gains(np.random.default_rng(options.seed), DAYS)
        for day, length in enumerate(np.diff(np.arange(DAYS + 1) * frames // DAYS).tolist()):
            record(folder, cell, options.seed, day, length, gains[day])
        record(folder, cell, options.seed, TEST, min(30_000, frames // 4), 1.0)
        seconds, peak = apart(fit, folder, options.memory, options.device)
        report.row("Fit of orders 1 to 4 at 10 lags, from disk", f"{seconds:.0f} s")
        report.row("Peak resident memory", f"{peak:.2f} GB", "2 GB", peak <= 2)
        model, test = cal.load(folder / "model.zarr"), read_day(folder, TEST)
        if figures:
            figures.mkdir(parents=True, exist_ok=True)
            model.save(figures / "v4_model.zarr", overwrite=True)
        scores = cal.score_orders(model, test).r[:, 0]
        figure = ", ".join(f"{each:.3f}" for each in scores)
        report.row("r with the true rate, by order", figure, "0.9", scores[-1] >= 0.9)
        series = cal.volterra(model)
        report.row("Coefficients", f"{series.n_coefficients:.3g}, to order {series.order}")
        for k in range(2, series.order + 1):
            seconds, found = timed(lambda k=k: series.components(k, 6))
            figure = f"{seconds:.1f} s, {found.explained:.0%} of the kernel; "
            figure += f"{in_span(found.vectors, cell.filters):.0%} in the planted filters"
            report.row(f"Six components of order {k}", figure)
            if figures and len(found):
                found.plot().savefig(figures / f"v4_components_{k}.png")
        if size == 32:
            probes(report, model, cell, test, figures)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
