"""An estimate for 100 workers and 1,000 hours of recordings, from a few hours on one worker.

The simulated runs last an hour each, at 100 Hz, with 64 features at 16 lags and 100 units. Ridge
is fitted to two numbers of them, and each cost is extended along the line through the two.
Times are processor seconds, so a busy machine changes them little.
"""

import pickle
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from harness import Report, parser
from scale import Study
from scale_nonlinear import cluster_of

import calcarine as cal

HOURS, WORKERS, AN_HOUR = 1000, 100, 360_000
# Two numbers of hours, then features, lags and units. The client's costs follow the samples and
# the steps, so they are measured on many hours of narrow runs.
SIZES = {"workers": (3, 6, 64, 16, 100), "client": (20, 40, 16, 1, 2)}


def costs(study: Study, client: Any, checkpoint: Path, device: str) -> dict[str, float]:
    submit, runs, sent = client.submit, study.runs(), []
    cleaning = cal.Cleaning(None, "day", False)
    encoder = cal.Encoder(cal.Raw(), study.encoder.lags, cleaning=cleaning)

    def counted(*call: Any, **options: Any) -> Any:
        sent.append(len(pickle.dumps(call)))
        return submit(*call, **options)

    def clocks() -> tuple[float, float]:
        return sum(client.run(time.process_time).values()), time.thread_time()

    before = clocks()
    with patch.object(client, "submit", counted):
        encoder.fit(runs, checkpoint=checkpoint, device=device)
    after = clocks()
    stored = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    if study.lags > 1:
        return {"s on the workers": after[0] - before[0], "GB stored": stored / 1e9}
    tracemalloc.start()  # on its own, as it slows the client, with the steps read back
    encoder.fit(runs, checkpoint=checkpoint, device=device)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "steps": len(sent),
        "MB through the scheduler": sum(sent) / 1e6,
        "s on the client": after[1] - before[1],
        "GB on the client": peak / 1e9,
    }


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    options = arguments.parse_args(argv)
    report = Report(f"{HOURS:,} hours on {WORKERS} workers: an estimate", options.quick)
    for few, more, *shape in map(SIZES.__getitem__, options.only):
        with tempfile.TemporaryDirectory() as name, cluster_of(1) as client:
            folder, length = Path(name), 2000 if options.quick else AN_HOUR
            study = Study(folder / "runs", more, length, *shape).write()
            costs(replace(study, days=3), client, folder / "imports", options.device)
            small, large = (
                costs(replace(study, days=hours), client, folder / str(hours), options.device)
                for hours in (few, more)
            )
        for cost in large:
            hourly = (large[cost] - small[cost]) / (more - few)
            total = large[cost] + hourly * (HOURS - more)
            measured = f"{small[cost]:.3g} for {few} hours and {large[cost]:.3g} for {more}"
            report.row(cost, f"{measured}: {hourly:.3g} an hour, {total:,.1f} in all")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
