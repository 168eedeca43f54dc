"""The default readout of ResNet-18 on macaque V4 (Cowley et al. 2023), against ridge.

The readout was developed on animal WE's days, which `--days 190923 190925 190927` scores. Each
model is fitted to the first three quarters of a day's images and tested on the rest, less any that
look like a fitted one. --quick runs a tiny network on a simulation.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from alignment import DAYS, LAYERS, RA, as_run, read_day, seen_before, simulated_day, tiny_network
from harness import Report, parser

import calcarine as cal

FIELD = (0.5, 0.5, 0.35)
READOUT, RIDGE, BY_HAND = "default", "ridge", "three layers, field set by hand"
SHUFFLED = "default, shuffled responses"


def encoders(network: Any) -> dict[str, Any]:
    return {
        READOUT: cal.Encoder(cal.Network(network)),
        RIDGE: cal.Encoder(cal.Network(network), regressor=cal.RidgeCV()),
        BY_HAND: cal.Encoder(cal.Network(network, LAYERS, field=FIELD).bands()),
    }


def split(images: np.ndarray, responses: np.ndarray) -> tuple[Any, Any]:
    """The runs to fit and to test. Day 190925 shows some images twice, and the first is kept."""
    firsts = sorted({image.tobytes(): at for at, image in [*enumerate(images)][::-1]}.values())
    fitted, rest = np.split(firsts, [3 * len(firsts) // 4])
    new = rest[~seen_before(images[rest], images[fitted])]
    return as_run(images[fitted], responses[fitted]), as_run(images[new], responses[new])


def scores(network: Any, train: Any, test: Any, device: str) -> dict[str, Any]:
    """Each model's held-out r for each unit."""
    made = encoders(network)
    models = {name: each.fit(train, device=device) for name, each in made.items()}
    shuffled = cal.Stream.from_array(np.random.default_rng(0).permutation(train.response.read()), 1)
    models[SHUFFLED] = made[READOUT].fit(cal.Run(train.stimulus, shuffled), device=device)
    return {name: model.score(test, device=device).r for name, model in models.items()}


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--data", type=Path, default=os.environ.get("CALCARINE_DATA", "."))
    arguments.add_argument("--days", nargs="+", choices=[*DAYS, RA], default=[*DAYS[3:], RA])
    options = arguments.parse_args(argv)
    network = tiny_network() if options.quick else "microsoft/resnet-18"
    report, found = Report("Held-out median r", options.quick), []
    for day in ["simulated"] if options.quick else options.days:
        data = simulated_day(0) if options.quick else read_day(options.data / "v4_cowley2023", day)
        found.append(r := scores(network, *split(*data), options.device))
        for name, values in r.items():
            report.row(f"{day}, {len(values)} units, {name}", f"{np.median(values):.3f}")
    r = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
    for name, values in r.items():
        report.row(f"All {len(values)} units, {name}", f"{np.median(values):.3f}")
    for name, least in ((RIDGE, 0.02), (BY_HAND, 0)):
        gain = np.median(r[READOUT]) - np.median(r[name])
        figure = f"{gain:+.3f}; higher in {np.mean(r[READOUT] > r[name]):.0%} of units"
        report.row(f"Default less {name}", figure, f"{least:+}", gain >= least)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
