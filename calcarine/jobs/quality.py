"""Which of a study's units are worth fitting: site quality, or the same cell across days."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

import calcarine as cal
from calcarine.jobs.job import Job
from calcarine.jobs.results import Destination
from calcarine.study.finding import find_runs
from calcarine.study.runs import RunFiles, split
from calcarine.study.spikes import SpikeFiles, trials_for
from streams.errors import InputError
from streams.io.tables.writer import write_frame
from streams.run import Run

Window = tuple[float, float]


def judge_study(job: Job, blank: Window | None, destination: Destination) -> dict[str, Any]:
    """Sites are judged by their trials if the study has a `trial_table`, and otherwise by days."""
    found = find_runs(job.study)
    flashed = all("trial_table" in files.response.options for files in found)
    if blank and not flashed:
        raise InputError(f"{job.study.path}: --blank needs a response with a `trial_table`")
    if job.study.settings.parts and not flashed:
        raise InputError(
            f"{job.study.path}: judging units needs a response with a `trial_table`, or else whole "
            "runs, without `parts`"
        )
    spikes = SpikeFiles(job.study.usual_settle)
    runs = job.open(found, spikes)
    with job.stage("Judging units"):
        if flashed:
            # Choosing sites by the trials that they are later scored on would flatter the scores.
            table, scored = _by_trials(split(found, found)[0], runs.train, spikes, blank), False
        else:
            enough = len(_repeated(runs.train)) >= 2
            table = _by_days(job, runs.train if enough else [*runs.train, *runs.test])
            scored = not enough or job.study.settings.cross_validated
    if spikes.matched:  # a session is not expected to have the cells of the others
        table = table[~table["verdict"].isin(["absent", "no trials"])]
    # Runs that are to be scored may show that a cell was lost, but not pick those that did well.
    weak = ["unclear", "unreliable"] if scored else []
    good = table["verdict"].isin(["included", "reference", "same", *weak])
    kept = good.groupby(table["unit"], sort=False).all()
    figures = {
        "verdicts": dict(Counter(table["verdict"]).most_common()),
        "kept": f"{kept.sum()} of {len(kept)} units, which pass on every day",
        "units": json.dumps(kept.index[kept].tolist(), ensure_ascii=False),
    }
    if scored:
        figures["reliability"] = "drops no unit, as the repeated runs are also those to be scored"
    if flashed and not blank:
        figures["drive"] = "not tested; give a window with no stimulus as --blank FIRST LAST"
    # The summary names no recordings: a fit of the units that are kept would have other hashes.
    return destination.deliver(
        lambda draft: write_frame(draft / "units.tsv", table), figures, "quality"
    )


def _by_trials(
    found: Sequence[RunFiles], opened: Sequence[Run], spikes: SpikeFiles, blank: Window | None
) -> Any:
    """A row for each unit and day."""
    import pandas as pd

    days = defaultdict(list)
    for files, run in zip(found, opened, strict=True):
        days[files.labels.get("day", "all")].append((files, _used(files, run, spikes)))
    tables = []
    for day, runs in days.items():
        rates, rests, shown, sets = [], [], [], dict[str, int]()
        for files, trials in runs:
            rates.append(_rates(trials, files.response.options["window"]))
            rests += [_rates(trials, blank)] if blank else []
            # An image's number means the same only among runs that show the same files.
            images = repr([each.paths for each in files.stimuli.values()])
            number = sets.setdefault(images if trials.shown.dtype.kind in "iu" else "", len(sets))
            shown.append(np.char.add(f"{number} ", np.char.zfill(trials.shown.astype(str), 15)))
        repeats = cal.stack_repeats(np.concatenate(rates), np.concatenate(shown))
        if len(repeats) < 2:
            raise InputError(f"{files.name}: no image is shown twice, so sites cannot be judged")
        rest = np.concatenate(rests) if blank else None
        quality = cal.site_quality(repeats, rest, names=trials.spikes.names)
        tables.append(quality.table.rename_axis("unit").reset_index().assign(day=day))
    table = pd.concat(tables, ignore_index=True)
    return table[["unit", "day", *table.columns[1:-1]]]


def _used(files: RunFiles, run: Run, spikes: SpikeFiles) -> "cal.Trials":
    """The trials behind the run's valid samples, which leaves out other parts and `censor`."""
    options = files.response.options
    assert isinstance(run.stimulus, dict)
    trials = trials_for(spikes[files.response], run.stimulus, options["trial_table"])
    samples = trials.shown if options.get("average") else np.arange(len(trials))
    used = (each := np.unique(samples))[files.rows(len(each))]
    return trials[np.isin(samples, used if run.valid is None else used[run.valid])]


def _rates(trials: "cal.Trials", window: Sequence[float]) -> Any:
    first, last = window
    return trials.counts(first, last).read() / (last - first)


def _repeated(runs: Sequence[Run]) -> dict[Any, list[Run]]:
    """By day, the runs of the stimulus that is repeated on the most days."""
    clips: dict[Any, dict[Any, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        assert isinstance(run.stimulus, dict)
        shown = tuple(each.fingerprint() for each in run.stimulus.values())
        clips[shown, len(run.response)][run.labels.get("day")].append(run)
    repeated = [{d: each for d, each in days.items() if len(each) > 1} for days in clips.values()]
    return max(repeated, key=len)


def _by_days(job: Job, runs: Sequence[Run]) -> Any:
    """A row for each unit and day."""
    if len(days := _repeated(runs)) < 2:
        raise InputError(
            f"{job.study.path}: judging units needs a response with a `trial_table`, or else one "
            "stimulus that is shown in two runs on each of two days, labelled `day`"
        )

    def counts(run: Run) -> Any:
        values = np.asarray(run.response, float)
        return values if run.valid is None else np.where(run.valid[:, None], values, np.nan)

    repeats = {day: np.stack([counts(run) for run in days[day]]) for day in days}
    response = runs[0].response
    return cal.compare_days(repeats, response.rate, names=response.channels).table.reset_index()
