"""What a model was trained on, and which samples of other runs are therefore not held out."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from encoding.holdout.recordings import Stretch, stretches_of
from encoding.holdout.showings import Reach, Showings
from encoding.holdout.shown import LazyShown, Shown
from streams.cleaning import Cleaning, baseline_group, nuisance_of
from streams.compute.stash import require
from streams.errors import InputError
from streams.matrices import Flags
from streams.run import Run
from streams.storage.records import storable

UNCHECKED = (
    "repeats of its training stimuli cannot be checked, as the release that fitted this model "
    "kept no record of them; fit it again"
)

_LOG = logging.getLogger("calcarine")
# Bytes: of a sample's marks of one stimulus, and of its hash and flags while they are compared.
_EACH_MARK, _EACH_COMPARED = 16, 12


@storable("run record")
@dataclass(frozen=True)
class RunRecord:
    """What a model remembers of a training run: where it came from, and what it showed."""

    response: str
    labels: dict[str, Any]
    samples: int
    stretches: tuple[Stretch, ...] = ()
    shown: Shown | None = field(default=None, compare=False, repr=False)
    """None in a model that the first release fitted."""
    valid: Flags | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, run: Run, shown: LazyShown | None = None) -> "RunRecord":
        plain = (bool, int, float, str, np.number)
        labels = {str(k): v if isinstance(v, plain) else str(v) for k, v in run.labels.items()}
        marks = shown.read() if shown else Shown(len(run.response), {})
        return cls(run.response.name, labels, marks.length, stretches_of(run), marks, run.valid)

    @property
    def recording(self) -> Hashable:
        """Equal for two records of one whole recording, as when `valid` splits it in two."""
        names = frozenset(name for name, *_ in self.stretches)
        return (names, self.samples) if names else object()

    def unnamed(self) -> "RunRecord":
        """Without the name of its file."""
        return replace(self, response="")

    def flags(self) -> Flags:
        return np.ones(self.samples, bool) if self.valid is None else self.valid


def records_of_targets(
    runs: Sequence[Run], used: Sequence[Flags], names: Iterable[str], repeats: str
) -> list[RunRecord]:
    """For a decoder, which is trained on the stimuli at the `used` samples, valid or not."""
    tracked = checks_repeats(repeats)
    return [
        replace(
            RunRecord.of(run, LazyShown.of(run, names) if tracked else None), valid=rows
        ).unnamed()
        for run, rows in zip(runs, used, strict=True)
    ]


def checks_repeats(repeats: str) -> bool:
    if repeats not in ("together", "apart"):
        raise InputError(f'repeats must be "together" or "apart", not {repeats!r}')
    return repeats == "together"


def leaves_out_repeats(repeats: str | None, tracked: bool) -> bool:
    """From a score's own setting, if it has one, and whether the fit `tracked` its stimuli."""
    if repeats is not None and checks_repeats(repeats) and not tracked:
        raise InputError('a fit with repeats="apart" keeps no record of its stimuli; fit again')
    return tracked if repeats is None else checks_repeats(repeats)


def none_seen(runs: Sequence[Run]) -> list[Flags]:
    return [np.zeros(len(run.response), bool) for run in runs]


def trained_on(
    runs: Sequence[Run], records: Sequence[RunRecord] | None, reach: Reach
) -> list[Flags]:
    """For each run, the valid samples whose lags see a stimulus that the `records`' lags saw."""
    known = [each for each in records or () if each.shown is not None]
    if records is None or len(known) < len(records):
        _LOG.warning("This score may not be held-out: %s.", UNCHECKED)
    if not known:
        return none_seen(runs)
    count, trained_count = sum(len(run.response) for run in runs), sum(r.samples for r in known)
    size = _EACH_MARK * len(reach) * count + _EACH_COMPARED * (count + trained_count)
    what = f"checking {count:,} samples against the {trained_count:,} that were trained on"
    require(size, what, 'pass repeats="apart" if no stimulus is shown twice')
    tests = [RunRecord.of(run, LazyShown.of(run, reach)) for run in runs]
    # Both halves of a recording that is split by `valid` are one showing of its stimulus.
    every, places = list(known), []
    first = {each.recording: at for at, each in reversed(list(enumerate(known)))}
    for test in tests:
        same = first.get(test.recording, len(every))
        every += [test] * (same == len(every))
        places.append(same)
    showings = Showings([each.shown for each in every if each.shown], reach, min(places))
    trained, tested = np.zeros((2, showings.starts[-1]), bool)
    trained[: showings.starts[len(known)]] = np.concatenate([each.flags() for each in known])
    for place, test in zip(places, tests, strict=True):
        tested[showings.starts[place] : showings.starts[place + 1]] |= test.flags()
    seen = showings.by_run(showings.left_out(trained, tested))
    return [seen[place] & test.flags() for place, test in zip(places, tests, strict=True)]


def without(
    runs: Sequence[Run], seen: Sequence[Flags], cleaning: Cleaning
) -> tuple[dict[int, Run], int]:
    """The runs by number, with their `seen` samples invalid, and how many samples that leaves out.

    Drift and baselines then come from the other samples alone, and so carry nothing over. A run
    with too few of those goes whole.
    """
    kept, total, count = {}, 0, 0
    for number, (run, flags) in enumerate(zip(runs, seen, strict=True)):
        valid = np.ones(len(flags), bool) if run.valid is None else run.valid
        rest = valid & ~flags
        total += int(valid.sum())
        if not np.any(valid & flags):
            kept[number] = run
        elif rest.sum() >= _fewest(run, cleaning):
            kept[number] = copy(run)
            kept[number].valid = rest
        count += int(rest.sum()) * (number in kept)
    if not kept or count < min(3, total):
        raise InputError(
            f"{runs[0]}{' and the other held-out runs' * (len(runs) > 1)}: nothing is left to "
            "score once the samples whose lags see a training stimulus are left out. Hold out "
            'other stimuli, or pass repeats="apart" to the fit or to this call if you mean to '
            "retest the same ones, as in retinotopy"
        )
    if count < total:
        _LOG.warning(left_out_sentence(total - count, total))
    return kept, total - count


def and_left_out(count: int) -> str:
    """What a result's repr adds to its number of samples."""
    return f", and {count:,} left out as repeats" if count else ""


def left_out_sentence(count: int, total: int) -> str:
    return (
        f"{count:,} of {total:,} held-out samples are not scored, as they show stimuli that the "
        'model was trained on (repeats="apart" would score them).'
    )


def _fewest(run: Run, cleaning: Cleaning) -> int:
    """Samples that leave more to score than cleaning takes."""
    if baseline_group(cleaning, run, 0) == baseline_group(cleaning, run, 1):
        return 1  # its baseline is not its own
    nuisance = nuisance_of(cleaning, run)
    return 2 + 2 * (1 if nuisance is None else nuisance.shape[1])
