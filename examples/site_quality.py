"""Which recording sites are worth modelling, on real macaque V4 and IT recordings.

    python examples/site_quality.py DATA

DATA holds `v4_cowley2023/trials_210325.npy` (Cowley, Stan, Pillow and Smith 2023) and, if you have
it, `it_zhang2011/rasters.npz` (Zhang et al. 2011). Each measure is shown beside a control.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import calcarine as cal


def v4(path: Path) -> None:
    trials = np.load(path).T  # (repeats, images, units), with NaN for missing repeats
    rng = np.random.default_rng(0)
    shuffled = np.stack([rng.permutation(repeat) for repeat in trials])
    print(f"V4: {trials.shape[2]} units, {trials.shape[1]} images, no blank")
    for name, responses in (("as recorded", trials), ("images shuffled", shuffled)):
        quality = cal.site_quality(responses)
        print(
            f"  {name:<16} median reliability {np.median(quality.reliability):5.2f}, selectivity "
            f"{np.median(quality.selectivity):5.2f}; {quality.included.sum()} included"
        )
    # This is one session, so its early and late repeats stand in for two days.
    early, late = trials[:4], trials[4:]
    for name, second in (("the same unit", late), ("its neighbour", np.roll(late, 1, axis=2))):
        prints = cal.compare_days({"early": early, "late": second}, rate=1, smoothing=0)
        verdicts = prints.table.xs("late", level="day")["verdict"].value_counts().to_dict()
        print(f"  early repeats against late ones of {name}: {verdicts}")


def it(path: Path) -> None:
    with np.load(path) as file:
        raster, neuron = file["raster"], file["neuron"]
        shown = np.char.add(file["object"], file["position"])
    rng = np.random.default_rng(0)
    results: dict[str, list[cal.SiteQuality]] = {"as recorded": [], "windows shuffled": []}
    for cell in np.unique(neuron):
        # Each row is a second in milliseconds, with the onset in its middle. Lay them end to end.
        rows = raster[neuron == cell]
        spikes = cal.Spikes.from_times(np.flatnonzero(rows), sample_rate=1000, span=(0, len(rows)))
        trials = spikes.trials(np.arange(len(rows)) + 0.5, shown[neuron == cell])
        windows = np.stack([trials.rates(0.1, 0.4), trials.rates(-0.3, 0)])
        results["as recorded"].append(cal.site_quality(*windows))
        pooled = rng.permutation(windows.ravel()).reshape(windows.shape)
        results["windows shuffled"].append(cal.site_quality(*pooled))
    print(f"IT: {len(np.unique(neuron))} neurons, 100 to 400 ms against the 300 ms before onset")
    for name, sites in results.items():
        print(
            f"  {name:<16} median |d'| {np.median([abs(site.drive) for site in sites]):.2f}; "
            f"{sum(site.drive_p[0] < 0.05 for site in sites)} driven, "
            f"{sum(site.included[0] for site in sites)} included"
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=os.environ.get("CALCARINE_DATA", "."))
    folder = parser.parse_args(argv).data
    files = {v4: "v4_cowley2023/trials_210325.npy", it: "it_zhang2011/rasters.npz"}
    present = {show: folder / name for show, name in files.items() if (folder / name).exists()}
    if not present:
        parser.error(f"{folder} holds neither {' nor '.join(files.values())}")
    for show, path in present.items():
        show(path)


if __name__ == "__main__":
    main()
