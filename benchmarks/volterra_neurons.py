"""BoostedVolterra on real neurons: what sharing, an output nonlinearity and the Poisson loss add.

The data are split as in auditory.py and complex_cell.py. The Poisson loss needs counts, so it is
given the auditory units' sums over repeats, and not their means. Times are the processor's.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import auditory
import complex_cell
import numpy as np
from harness import Report, parser

import calcarine as cal

MODELS = {
    "ridge": (cal.RidgeCV(), False),
    "ridge-curved": (cal.RidgeCV(), True),
    "volterra": (cal.BoostedVolterra(), False),
    "volterra-apart": (cal.BoostedVolterra(share=False), False),
    "volterra-curved": (cal.BoostedVolterra(), True),
    "volterra-poisson": (cal.BoostedVolterra(loss="poisson"), False),
}


def with_response(run: Any, values: np.ndarray) -> Any:
    response = cal.Stream.from_array(values, rate=run.response.rate)
    return cal.Run(run.stimulus, response, labels=run.labels, valid=run.valid, trim=True)


def summed(run: Any) -> Any:
    return with_response(run, np.rint(auditory.REPEATS * np.asarray(run.response)))


def shifted(runs: list[Any]) -> list[Any]:
    """Each stimulus with the next one's response."""
    pairs = zip(runs, runs[1:] + runs[:1], strict=True)
    return [with_response(run, np.asarray(other.response)) for run, other in pairs]


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--data", default=os.environ.get("CALCARINE_DATA"))
    arguments.add_argument("--develop", action="store_true", help="leave the test data unread")
    arguments.add_argument("--cell", action="store_true", help="the complex cell, and not ferrets")
    names = [*MODELS, "shifted"]
    arguments.add_argument("--only", nargs="+", choices=names, default=names)
    options = arguments.parse_args(argv)
    develop, name = options.develop or options.quick, auditory.FOLDER
    name = complex_cell.FILE if options.cell else name
    if not options.data or not (path := Path(options.data) / name).exists():
        print(f"Skipped: --data or CALCARINE_DATA must name the folder that holds {name}")
        return 0
    if options.cell:
        last, count = (11, 14) if develop else (14, 18)
        runs = complex_cell.read_blocks(path, count, complex_cell.BLOCK)
        fitted, scored = runs[:last], runs[last:]
        recipe = cal.Raw(), cal.Lags(0, (complex_cell.LAGS - 1) / complex_cell.RATE)
    else:
        (fitted, scored), recipe = (
            auditory.read_runs(path, develop),
            (auditory.FEATURES, auditory.LAGS),
        )
    fitted = fitted[:3] if options.quick else fitted
    report, found = Report(f"{name}: {len(fitted)} runs", develop or options.cell), {}
    for name in options.only:
        regressor, curved = MODELS.get(name, MODELS["volterra"])
        train, test = shifted(fitted) if name == "shifted" else fitted, scored
        if regressor.takes_counts and not options.cell:
            train, test = list(map(summed, train)), list(map(summed, test))
        encoder, started = cal.Encoder(*recipe, regressor, nonlinearity=curved), time.process_time()
        model = encoder.fit(train, device=options.device)
        seconds, scores = time.process_time() - started, model.score(test)
        found[name] = seconds, (r := np.nan_to_num(scores.r))
        figure = f"mean r {r.mean():.3f}, {seconds:.1f} s"
        if (plain := name.split("-")[0]) in found.keys() - {name}:
            gain = r - found[plain][1]
            figure += f"; {gain.mean():+.3f}, higher for {np.sum(gain > 0)} of {len(r)}"
        if scores.counts:
            figure += f"; {np.nanmean(scores.bits_per_spike):.3f} bits a spike"
        report.row(name, figure, "0.48" * (name == "volterra"), r.mean() >= 0.48)
    if {"volterra", "volterra-apart"} <= found.keys():
        ratio = found["volterra-apart"][0] / found["volterra"][0]
        report.row(
            "Each unit alone, against sharing", f"{ratio:.1f} times as long", "5", ratio >= 5
        )
    return report.status


if __name__ == "__main__":
    sys.exit(main())
