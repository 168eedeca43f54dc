"""The outer folds of a cross-validation."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.folds import BLOCKS, deal, gap_beside_blocks
from encoding.holdout.showings import Showings
from streams.channels import Units, matched_sessions
from streams.errors import InputError
from streams.matrices import Flags
from streams.run import Run
from streams.signals.gaps import stretches

_MOST_BY_DEFAULT = 10
_MOST_IN_A_FOLD = 0.9


@dataclass(frozen=True, eq=False)
class Splits:
    """Arrays have one value for each sample of all runs, end to end.

    Attributes
    ----------
    fold : The fold that holds the sample out.
    origin : Where its stimulus is first shown.
    gap : How many samples on either side of a held-out block are not trained on.
    whole : Whether a fold is whole runs, whatever they show.
    """

    names: list[str]
    fold: NDArray[np.int32]
    origin: NDArray[np.intp]
    showings: Showings
    gap: int = 0
    whole: bool = False

    def by_run(self, values: NDArray[np.generic]) -> list[NDArray[Any]]:
        return self.showings.by_run(values)

    def training(self, fold: int) -> Flags:
        """The samples that neither show a held-out stimulus nor lie beside one."""
        barred = np.zeros(len(self.fold), bool)
        barred[self.origin[self.fold == fold]] = True
        if self.gap:
            new = np.flatnonzero(self.origin == np.arange(len(self.origin)))
            for first, last in stretches(self.fold[new] == fold):
                barred[new[max(0, first - self.gap) : last + self.gap]] = True
        return ~barred[self.origin]

    def training_apart(self, fold: int) -> Flags:
        """Those of them that see no held-out stimulus at any lag.

        In a new order, each showing has new neighbours. Only those of the first are kept out, as
        nothing might be left otherwise, so later showings that see others cannot be scored.
        """
        held = self.fold == fold
        if not self.whole:
            held &= self.origin == np.arange(len(held))
        return self.training(fold) & ~self.showings.sharing(held)


def make_splits(
    runs: Sequence[Run], showings: Showings, folds: int | None, by: str | None, span: int = 0
) -> Splits:
    """Hold out labels, or runs, or if there are too few distinct runs, contiguous blocks.

    If a session's units would all be held out at once, a fold is a block of every run instead.
    The gap beside a block is at least the lags' span, or `span`.
    """
    if folds is not None and not (isinstance(folds, Integral) and folds >= 2):
        raise InputError(f"`folds` must be a whole number of at least 2, not {folds!r}")
    lengths = np.diff(showings.starts)
    origin, copied = _origins(showings)
    if by is not None:
        values = _labels(runs, by)
        kinds = list(dict.fromkeys(values))
        if len(kinds) < (folds or 2):
            raise InputError(
                f"{folds or 2} folds by {by!r} need as many values of it, but the runs have {kinds}"
            )
        fold = deal(len(kinds), folds or len(kinds))
        chosen = fold[[kinds.index(value) for value in values]]
        return Splits(
            _names(by, kinds, fold), np.repeat(chosen, lengths), origin, showings, whole=True
        )
    distinct = np.flatnonzero(~copied)
    if len(distinct) >= (folds or 2):
        chosen = np.zeros(len(runs), np.int32)
        chosen[distinct] = deal(len(distinct), folds or min(len(distinct), _MOST_BY_DEFAULT))
        names = _names("run", distinct.tolist(), chosen[distinct])
        splits = Splits(names, np.repeat(chosen, lengths)[origin], origin, showings)
        if not _strands_units(runs, splits):
            return splits
    new, count = np.flatnonzero(origin == np.arange(len(origin))), folds or BLOCKS
    span = max(span, showings.span)
    gap = max(gap_beside_blocks(len(new), span), span, 1)
    if len(new) < count * max(gap, 2):
        raise InputError(
            f"{len(new)} distinct samples are too few for {count} blocks with gaps of {gap}; use "
            'fewer folds or shorter lags, or repeats="apart" to retest the same stimuli'
        )
    fold = np.zeros(len(origin), np.int32)
    fold[new] = deal(len(new), count)
    splits = Splits([f"block {i}" for i in range(count)], fold[origin], origin, showings, gap)
    if len(distinct) < 2 or not (len(distinct) >= (folds or 2) or _strands_units(runs, splits)):
        return splits
    for own in np.split(new, np.searchsorted(new, showings.starts[1:-1])):
        fold[own] = deal(len(own), count)
    gap = max(gap_beside_blocks(len(new) // len(distinct), span), span, 1)
    return replace(splits, fold=fold[origin], gap=gap)


def _strands_units(runs: Sequence[Run], splits: Splits) -> bool:
    """Whether some cell of matched sessions has nearly all its samples in one fold."""
    channels = runs[0].response.channels
    if not isinstance(channels, Units) or not matched_sessions(channels.sorting):
        return False
    counts = np.zeros((len(splits.names), len(channels)))
    for run, own in zip(runs, splits.by_run(splits.fold), strict=True):
        rows = np.arange(len(own)) if run.valid is None else np.flatnonzero(run.valid)
        probes = np.unique(rows[[0, len(rows) // 2, -1]])
        held = np.isfinite(run.response.source.pick(probes)).any(axis=0)
        counts += np.outer(np.bincount(own[rows], minlength=len(counts)), held)
    return bool(np.any(counts.max(axis=0) > _MOST_IN_A_FOLD * counts.sum(axis=0)))


def _origins(showings: Showings) -> tuple[NDArray[np.intp], Flags]:
    """Where each sample is first shown, and which runs mostly repeat earlier runs."""
    origin, starts = showings.origins(), showings.starts
    shown, copied = showings.by_run(~showings.blanks()), np.zeros(len(starts) - 1, bool)
    for run, own in enumerate(showings.by_run(origin)):
        own[:] = origin[own]
        earlier = np.flatnonzero(own < starts[run])
        if len(earlier) and 2 * shown[run][earlier].sum() >= shown[run].sum():
            copied[run] = True
            # Blank screens and the like go with the repeated samples beside them.
            rest = np.flatnonzero(own >= starts[run])
            beside = np.minimum(np.searchsorted(earlier, own[rest] - starts[run]), len(earlier) - 1)
            own[rest] = own[earlier[beside]]
    return origin, copied


def training_runs(runs: list[Run], allowed: list[NDArray[Any]], fold: str) -> list[Run]:
    """The runs, valid only at their `allowed` samples."""
    training = []
    for run, flags in zip(runs, allowed, strict=True):
        valid = flags if run.valid is None else flags & run.valid
        # A remnant of a run is too little to estimate its drift from.
        if flags.all() or 10 * valid.sum() > len(valid):
            training.append(copy(run))
            training[-1].valid = None if valid.all() else valid
    if not training:
        raise InputError(
            f"holding out {fold} leaves nothing to train on, as the lags of the other samples see "
            'the same stimuli. Leave out `by`, use shorter lags, or pass repeats="apart" to retest '
            "the same stimuli"
        )
    return training


def _labels(runs: Sequence[Run], by: str) -> list[str]:
    for index, run in enumerate(runs):
        if by not in run.labels:
            raise InputError(
                f"run {index} ({run}) has no {by!r} label; pass Run(..., labels={{{by!r}: ...}})"
            )
    return [str(run.labels[by]) for run in runs]


def _names(kind: str, values: Sequence[object], fold: NDArray[np.int32]) -> list[str]:
    members = [np.flatnonzero(fold == index).tolist() for index in range(fold.max() + 1)]
    return [f"{kind} {', '.join(str(values[i]) for i in each)}" for each in members]
