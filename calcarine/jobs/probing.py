"""Experiments on a saved model's channels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calcarine.jobs.job import Job
from calcarine.jobs.results import MODEL, Destination, mark_of, open_model, read_maps
from calcarine.reports.maps import training_scores
from encoding.model import Model
from encoding.results import Maps
from encoding.tuning.experiments.battery import Tuning, probe
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.io.tables.writer import write_table


def probe_files(
    path: Path,
    job: Job | None,
    channels: Sequence[str],
    best: int,
    destination: Destination,
    progress: Progress,
    **settings: Any,
) -> dict[str, Any]:
    """Probe the `channels`, or else the `best` predicted. `settings` are `probe`'s.

    With a study, the frames that drive each channel most are sought in its held-out runs.
    """
    (model, summary), runs = open_model(path), None
    if job is not None:
        model, runs, _ = job.to_score(path)
    folder = path.parent if path.name == MODEL else path
    maps = read_maps(folder, summary) if summary else training_scores(model)
    scores: Maps = {name: maps[name] for name in ("r", "cv_r2") if name in maps}
    chosen = [_place(model, each) for each in dict.fromkeys(channels)] or _best(scores, best, path)
    found: list[Tuning] = []
    for channel in chosen:
        progress("Probing", len(found), len(chosen))
        found.append(probe(model, channel, runs, **settings))
    rows = [
        each.summary() | {name: float(values[each.channel]) for name, values in scores.items()}
        for each in found
    ]

    def write(draft: Path) -> None:
        files = [f"channel-{each.channel}.png" for each in found]
        cells = ([*row.values(), file] for row, file in zip(rows, files, strict=True))
        cells = ([np.nan if cell is None else cell for cell in row] for row in cells)
        write_table(draft / "tuning.tsv", [*rows[0], "picture"], cells)
        for each, file in zip(found, files, strict=True):
            each.plot().savefig(draft / file)

    # JSON has no NaN.
    figures = {
        f"channel {row['channel']}": {
            key: value
            for key, value in row.items()
            if key != "channel" and value is not None and value == value
        }
        for row in rows
    }
    return destination.deliver(write, figures, "tuning", marks=[mark_of(model)])


def _place(model: Model, channel: str) -> int | str:
    """A name comes before a position, as units are often named by numbers."""
    names = map(str, model.channels.describe().get("name", []))
    return int(channel) if channel.isdecimal() and channel not in names else channel


def _best(scores: Maps, count: int, path: Path) -> list[int | str]:
    score = next(iter(scores.values()), np.empty(0))
    order = np.argsort(-score, kind="stable")[: min(count, np.isfinite(score).sum())]
    if not len(order):
        raise InputError(f"{path} has no scores to choose channels by; name them with --channel")
    return [int(each) for each in order]
