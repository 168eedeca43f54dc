"""The report of 90,000 voxels on S1: its size, what it adds to a fit, and its speed in Chromium.

    python benchmarks/report.py

The responses are simulated. The features have the table of the default motion-energy bank, and
random values. The report has ten more maps than a plain fit's, as one with every statistic does.
Times in the browser run from the event to the end of the next frame, with no GPU.
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from chromium import Tab, launched
from harness import Report, parser, timed

import calcarine as cal
from encoding.cortex.surfaces.catalogue import open_surface

MOST_MB, LOAD_SECONDS, ACTION_SECONDS = 25, 3.0, 0.2
_EVENTS = ("pointerup", "pointermove", "wheel", "click", "change", "input")
_STOPWATCH = """(events) => {
  for (const name of events) addEventListener(name, (event) => {
    requestAnimationFrame(() => requestAnimationFrame(() => {
      window.took = Math.max(window.took, performance.now() - event.timeStamp);
    }));
  }, true);
}"""


def nearest_cortex(count: int) -> tuple[cal.Voxels, np.ndarray]:
    """The voxels of S1's scan that are nearest its cortex, and a smooth signal strength."""
    from scipy import ndimage

    surface = open_surface("S1")
    grid = surface.transform("fullhead")
    points = np.concatenate([mesh.points for mesh in surface.ribbon()])
    places = np.rint(points @ grid.to_voxels[:3, :3].T + grid.to_voxels[:3, 3]).astype(int)
    outside = np.ones(grid.shape, bool)
    outside[tuple(places[((places >= 0) & (places < grid.shape)).all(axis=1)].T)] = False
    nearest = np.argsort(ndimage.distance_transform_edt(outside), axis=None, kind="stable")
    mask = np.zeros(grid.shape, bool)
    mask.flat[nearest[:count]] = True
    field = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(grid.shape), 4)[mask]
    return cal.Voxels(mask, grid.affine), np.clip(field / field.std(), 0, 2)


def simulate(count: int, runs: int, length: int) -> list[cal.Run]:
    """Each voxel follows the filters near one place, 4 s later."""
    voxels, strength = nearest_cortex(count)
    rng = np.random.default_rng(1)
    bank = cal.MotionEnergy()(cal.Stream.from_array(np.zeros((30, 96, 96), np.float32), 15))
    table = bank.channels.describe()
    centres = rng.uniform(0.15, 0.85, (2, 1, 40))
    distance = np.hypot(table["x"][:, None] - centres[0], table["y"][:, None] - centres[1])
    fields = np.exp(-((distance / 0.08) ** 2))
    own, made = rng.integers(40, size=count), []
    for _ in range(runs):
        # Neighbouring filters vary together, as they do in a movie.
        drive = rng.standard_normal((length, 40))
        features = drive @ fields.T + 0.3 * rng.standard_normal((length, len(fields)))
        response = rng.standard_normal((length, count), np.float32)
        response[2:] += drive.astype(np.float32)[:-2, own] * strength.astype(np.float32)
        stimulus = cal.Stream.from_array(features.astype(np.float32), 0.5, channels=bank.channels)
        made.append(cal.Run(stimulus, cal.Stream.from_array(response, 0.5, channels=voxels)))
    return made


def in_browser(path: Path, table: Report, repeats: int) -> None:
    with launched() as browser:
        tab = Tab(browser, path)
        page = tab.page
        seconds = page.evaluate("performance.now()") / 1000
        table.row("open", f"{seconds:.2f} s", f"under {LOAD_SECONDS:g} s", seconds < LOAD_SECONDS)
        page.evaluate(_STOPWATCH, _EVENTS)
        box = page.locator("#brain").bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        best = page.evaluate("Array.from(page.content.best)")
        # Those with tuning and responses to draw are the slowest to show.
        spots = page.evaluate(
            """(best) => {
              const { viewer } = page, wanted = new Set(best), spots = [];
              for (let x = 0; x < 2 * viewer.middle[0]; x += 7)
                for (let y = 0; y < 2 * viewer.middle[1]; y += 7)
                  if (wanted.delete(viewer.channelAt(viewer.toPicture([x, y])))) spots.push([x, y]);
              return spots;
            }""",
            best,
        )

        def drag(step: int) -> None:
            page.mouse.move(x, y)
            page.mouse.down()
            page.mouse.move(x + (30 if step % 2 else -30), y + 10)
            page.mouse.up()

        actions: dict[str, Callable[[int], Any]] = {
            "click a voxel": lambda i: page.mouse.click(*np.add(spots[i], (box["x"], box["y"]))),
            "zoom": lambda i: page.mouse.wheel(0, -100),
            "pan": drag,
            "show another map": lambda i: page.select_option("#map", index=i + 1),
            "sort the table": lambda i: page.locator("#channels th button").nth(4 + i).click(),
        }
        for name, action in actions.items():
            times = []
            for step in range(repeats):
                page.evaluate("window.took = 0")
                action(step)
                for _ in range(3):
                    tab.drawn()
                times.append(page.evaluate("window.took") / 1000)
            middle = statistics.median(times)
            text = f"{1000 * middle:.0f} ms (slowest {1000 * max(times):.0f})"
            table.row(
                name, text, f"under {1000 * ACTION_SECONDS:.0f} ms", 0 < middle < ACTION_SECONDS
            )
        table.row("errors and requests", str(len(tab.problems)), "none", not tab.problems)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--keep", type=Path, help="where to leave the report")
    options = arguments.parse_args(argv)
    count, runs, length = (3000, 3, 60) if options.quick else (90_000, 7, 300)
    table = Report(f"A report of {count:,} simulated voxels on S1", options.quick)
    made = simulate(count, runs, length)
    train, test = made[: -(runs // 2)], made[-(runs // 2) :]
    encoder = cal.Encoder({"motion": cal.Raw()}, cal.Lags(2, 8))
    seconds, model = timed(lambda: encoder.fit(train, device=options.device, memory="1GB"))
    table.row(f"fit {len(train) * length:,} volumes", f"{seconds:.1f} s")
    scoring, _ = timed(lambda: model.score(test, device=options.device))
    table.row(f"score {len(test) * length:,} volumes", f"{scoring:.1f} s")
    maps = {f"map {i}": np.random.default_rng(i).random(count) for i in range(10)}
    with tempfile.TemporaryDirectory() as folder:
        path = (options.keep or Path(folder) / "report.html").absolute()
        settings = {"surface": "S1", "transform": "fullhead", "maps": maps, "overwrite": True}
        settings |= {"title": "Simulated responses on S1", "device": options.device}
        for name in ("the first on S1", "later ones"):
            with mock.patch.dict(os.environ, CALCARINE_CACHE=folder):
                seconds, _ = timed(lambda: cal.report(model, test, path, **settings))
            table.row(f"write the report, less scoring: {name}", f"{seconds - scoring:.1f} s")
        size = path.stat().st_size / 1e6
        table.row("size", f"{size:.1f} MB", f"under {MOST_MB} MB", size < MOST_MB)
        in_browser(path, table, 2 if options.quick else 9)
    return table.status


if __name__ == "__main__":
    sys.exit(main())
