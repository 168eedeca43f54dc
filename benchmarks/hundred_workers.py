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
from collections import Counter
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


def costs(study: Study, client: Any, checkpoint: Path, device: str) -> Counter[str]:
    found: Counter[str] = Counter()
    submit, runs = client.submit, study.runs()
    cleaning = cal.Cleaning(None, "day", False)
    encoder = cal.Encoder(cal.Raw(), study.encoder.lags, cleaning=cleaning)

    def counted(*call: Any, **options: Any) -> Any:
        found.update({"steps": 1, "MB through the scheduler": len(pickle.dumps(call)) / 1e6})  # type: ignore[dict-item]
        return submit(*call, **options)

    def clocks() -> dict[str, float]:
        own, worker = time.thread_time(), sum(client.run(time.process_time).values())
        others = time.process_time() - own
        return {"s on workers": worker, "s on the client": own, "s on the scheduler": others}

    before = clocks()
    with patch.object(client, "submit", counted):
        encoder.fit(runs, checkpoint=checkpoint, device=device)
    found.update({name: seconds - before[name] for name, seconds in clocks().items()})
    stored = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    found["GB stored"] = stored / 1e9  # type: ignore[assignment]
    tracemalloc.start()  # on its own, as it slows the client, with the steps read back
    encoder.fit(runs, checkpoint=checkpoint, device=device)
    found["GB at the client's peak"] = tracemalloc.get_traced_memory()[1] / 1e9  # type: ignore[assignment]
    tracemalloc.stop()
    return found


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--hours", type=int, nargs=2, default=[3, 6], help="that are fitted")
    options = arguments.parse_args(argv)
    report = Report(f"{HOURS:,} hours on {WORKERS} workers: an estimate", options.quick)
    (few, more), length = options.hours, 2000 if options.quick else AN_HOUR
    with tempfile.TemporaryDirectory() as name, cluster_of(1) as client:
        folder = Path(name)
        study = Study(folder / "runs", more, length, 8 if options.quick else 64, 16, 100).write()
        study.encoder.fit(study.runs(100), device=options.device)  # imports
        small, large = (
            costs(replace(study, days=hours), client, folder / str(hours), options.device)
            for hours in (few, more)
        )
    for cost in large:
        hourly = (large[cost] - small[cost]) / (more - few)
        total = large[cost] + hourly * (HOURS - more)
        shared = f", or {total / WORKERS:,.0f} each" if cost == "s on workers" else ""
        measured = f"{small[cost]:.3g} and {large[cost]:.3g} measured"
        report.row(cost, f"{measured}, {hourly:.3g} an hour: {total:,.1f} in all{shared}")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
