"""ResNet-18 aligned to V4 of macaques WE and PE, and tested on macaque RA (Cowley et al. 2023).

The settings of the training were chosen on PE's day 210225, in shorter runs that had not seen it,
and those of the readout on WE. RA was scored for two earlier designs too. `--held-out DAY`
scores such a day and leaves RA unread. Each readout is fitted to the first three quarters of the
day's images and tested on the rest. --quick runs a tiny network on a simulation.
"""

import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Report, parser, timed

import calcarine as cal
from encoding.alignment.training.settings import Training
from streams.frames import luminance, resize

DAYS, RA = ("190923", "190925", "190927", "210224", "210225", "210325"), "210621"
LAYER, LAYERS = "stages.2", ["stages.1", "stages.2.layers.0", "stages.2"]
TRAINING = {"steps": 400, "frozen": "stages.1"}
CONTROLS = {f"shuffled-{seed}": {"control": "shuffled", "seed": seed} for seed in range(3)}
CONDITIONS: dict[str, dict[str, Any]] = {"aligned": {}, **CONTROLS}
ALIKE = 0.95
"""Images whose thumbnails correlate more than this count as the same image."""

Day = tuple[np.ndarray, np.ndarray]


def read_day(folder: Path, day: str) -> Day:
    images = np.asarray(cal.read_images(folder / f"images_{day}.zip"))
    return images, np.load(folder / f"responses_{day}.npy").T


def simulated_day(seed: int) -> Day:
    rng = np.random.default_rng(seed)
    images = rng.integers(256, size=(160, 32, 32, 3), dtype=np.uint8)
    return images, images.mean(axis=(1, 2)) @ rng.normal(size=(3, 4))


def tiny_network() -> Any:
    import transformers

    from encoding.alignment.networks.hub.vision import HubNetwork

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 4, 8], depths=[1, 1, 2], layer_type="basic"
    )
    return HubNetwork(transformers.ResNetModel(config)).eval()


def seen_before(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which images are among `others`, even if recompressed, recoloured or mirrored."""

    def thumbnails(frames: np.ndarray) -> np.ndarray:
        small = luminance(resize(frames, (16, 16)))
        small -= small.mean(axis=(1, 2), keepdims=True)
        return small / np.maximum(np.linalg.norm(small, axis=(1, 2), keepdims=True), 1e-6)

    ours, theirs = thumbnails(images), thumbnails(others)
    theirs = np.concatenate([theirs, theirs[:, :, ::-1]])
    return np.tensordot(ours, theirs, ([1, 2], [1, 2])).max(axis=1) > ALIKE


def as_run(images: np.ndarray, responses: np.ndarray) -> Any:
    return cal.Run(cal.Stream.from_array(images, 1), cal.Stream.from_array(responses, 1))


def trained(
    report: Report, start: Any, days: list[Day], folder: Path, settings: dict[str, Any], device: str
) -> Any:
    """The network in `folder`, which is trained first unless it is there already."""
    if not folder.exists():
        seconds, tuned = timed(
            lambda: cal.align_network(start, LAYER, days, device=device, **settings)
        )
        cal.save_network(tuned, folder)
        report.row(f"Training, {folder.name}", f"{seconds:.0f} s")
    network = cal.load_network(folder)
    found = network.alignment["recordings"], network.alignment["settings"]
    if found != ([list(responses.shape) for _, responses in days], asdict(Training(**settings))):
        raise SystemExit(f"{folder} was trained otherwise; name another folder")
    checks = network.alignment["validation"]
    curve = " ".join(f"{each:.3f}" for each in checks["cka"])
    report.row(f"Validation CKA, {folder.name}", f"{curve}; step {checks['kept']} kept")
    return network


def similarities(report: Report, networks: dict[str, Any], day: Day, device: str) -> None:
    """Debiased CKA of the whole layer: with units z-scored, as in training, and as recorded."""
    images, responses = cal.Stream.from_array(day[0], 1), day[1]
    scores, raw = {}, {}
    for name, network in networks.items():
        features = np.asarray(cal.Network(network, LAYER, width=10**6)(images, device=device))
        scores[name] = cal.cka(features, responses / responses.std(axis=0))
        raw[name] = cal.cka(features, responses)

    def change(found: dict[str, float], name: str) -> str:
        return f"{found[name]:.3f} ({found[name] / found['unaligned'] - 1:+.0%})"

    before = scores["unaligned"]
    for name in networks:
        target = "+70%" if name == "aligned" else ""
        figure = f"{change(scores, name)}; as recorded {change(raw, name)}"
        report.row(f"CKA, {name}", figure, target, scores[name] >= 1.7 * before)
    scores["mean"] = float(np.mean([scores[name] for name in CONTROLS]))
    report.row(
        "CKA, mean of the shuffled", change(scores, "mean"), "no rise", scores["mean"] <= before
    )


def predictions(
    report: Report, networks: dict[str, Any], train: Any, test: Any, device: str
) -> None:
    encoders = {
        name: cal.Encoder(cal.Network(network, LAYERS)) for name, network in networks.items()
    }
    encoders["Gabors"] = cal.Encoder(cal.Gabors())
    volterra = cal.KernelRidgeCV("polynomial", degree=2, gamma="scale")
    encoders["Volterra of order 2, 16 x 16 pixels"] = cal.Encoder(
        cal.Lab(size=16), regressor=volterra
    )
    encoders["Volterra of order 2, Gabors"] = cal.Encoder(cal.Gabors(), regressor=volterra)
    models = {name: each.fit(train, device=device) for name, each in encoders.items()}
    # Responses to neighbouring images are uncorrelated, so short blocks will do.
    resampling = {"block": 5, "device": device}
    for name, model in models.items():
        found = cal.bootstrap(model, test, **resampling)
        median = np.median(found.r)
        target = "0.558" if name == "aligned" else ""
        report.row(
            f"r, {name}", f"median {median:.3f}, mean {found.mean_r}", target, median > 0.558
        )
    for name in [name for name in models if name != "aligned"]:
        difference = cal.compare(models["aligned"], models[name], test, **resampling).mean
        report.row(f"Mean r, aligned less {name}", f"{difference}, p {difference.p:.2g}")


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--data", type=Path, default=os.environ.get("CALCARINE_DATA", "."))
    arguments.add_argument("--networks", type=Path, help="a folder to keep the networks in")
    arguments.add_argument("--held-out", choices=DAYS, help="test on this day, in place of RA")
    arguments.add_argument("--base-weight", type=float, default=0.25, help="0: no distillation")
    arguments.add_argument("--steps", type=int, default=TRAINING["steps"])
    arguments.add_argument("--only", choices=CONDITIONS, help="train this one, and score nothing")
    options = arguments.parse_args(argv)
    if options.only and not options.networks:
        arguments.error("--only needs --networks")
    if options.quick:
        start, days = tiny_network(), [simulated_day(seed) for seed in range(3)]
    else:
        names = [*(day for day in DAYS if day != options.held_out), options.held_out or RA]
        start = cal.load_network("microsoft/resnet-18")
        days = [read_day(options.data / "v4_cowley2023", day) for day in names]
    images, responses = days.pop()
    where = "a simulation" if options.quick else f"day {options.held_out or RA}"
    report = Report(f"Alignment, tested on {where}", options.quick or bool(options.held_out))
    with tempfile.TemporaryDirectory() as scratch:
        steps = 2 if options.quick else options.steps
        settings = TRAINING | {"base_weight": options.base_weight, "steps": steps}
        networks, folder = {"unaligned": start}, options.networks or Path(scratch)
        for name in [options.only] if options.only else CONDITIONS:
            own = settings | CONDITIONS[name]
            networks[name] = trained(report, start, days, folder / name, own, options.device)
        if options.only:
            return report.status
        new = ~seen_before(images, np.concatenate([each for each, _ in days]))
        fitted = np.arange(len(images)) < 3 * len(images) // 4
        new[~fitted] &= ~seen_before(images[~fitted], images[fitted])
        figure = f"{np.sum(~new)}; {np.sum(new & fitted)} to fit, {np.sum(new & ~fitted)} to test"
        report.row("Images removed as like a training or fitting one", figure)
        similarities(report, networks, (images[new], responses[new]), options.device)
        train, test = (
            as_run(images[new & part], responses[new & part]) for part in (fitted, ~fitted)
        )
        predictions(report, networks, train, test, options.device)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
