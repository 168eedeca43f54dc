"""Align ResNet-18 to macaque V4, and predict the neurons of a day that it has not seen.

    python examples/align_v4.py DATA --out aligned

DATA holds `v4_cowley2023` (Cowley, Stan, Pillow and Smith 2023): `images_DAY.zip` and
`responses_DAY.npy` from github.com/cowleygroup/V4_compact_models. The training takes a few minutes
on a CPU. benchmarks/alignment.py has the full test, on another animal and with controls.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import calcarine as cal

TRAINING_DAYS, NEW_DAY = ("190923", "190925", "210224", "210225"), "190927"


def read_day(folder: Path, day: str) -> tuple[cal.Stream, cal.Stream]:
    responses = cal.read_array(folder / f"responses_{day}.npy", rate=1, time_axis=1)
    return cal.read_images(folder / f"images_{day}.zip"), responses


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=os.environ.get("CALCARINE_DATA", "."))
    parser.add_argument("--out", type=Path, default=Path("aligned"))
    parser.add_argument("--network", default="microsoft/resnet-18")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args(argv)
    if options.out.exists():
        parser.error(f"{options.out} exists; choose another --out")
    folder = options.data / "v4_cowley2023"

    network = cal.load_network(options.network)
    days = [read_day(folder, day) for day in TRAINING_DAYS]
    aligned = cal.align_network(
        network,
        "stages.2",
        days,
        steps=options.steps,
        frozen="stages.1",
        progress=lambda stage, done, total: print(f"{stage}: {done} of {total}", end="\r"),
    )
    cal.save_network(aligned, options.out)

    images, responses = read_day(folder, NEW_DAY)
    train, test = cal.Run(images[:900], responses[:900]), cal.Run(images[900:], responses[900:])
    print(f"\nDay {NEW_DAY}: 900 images to fit, {len(images) - 900} to test")
    for name, each in (("unaligned", network), ("aligned", aligned)):
        features = cal.Network(each, "stages.2")
        r = cal.Encoder(features).fit(train).score(test).r
        recorded = np.asarray(test.response)  # z-scored below, as in training
        similarity = cal.cka(features(test.stimulus), recorded / recorded.std(axis=0))
        print(f"  {name:<10} CKA {similarity:.3f}, median r {np.median(r):.3f}")


if __name__ == "__main__":
    main()
