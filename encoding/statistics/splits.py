"""The outer folds of a cross-validation."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.folds import BLOCKS
from encoding.solvers.lagged import Band
from encoding.solvers.recording import Inputs
from encoding.solvers.repeats import find_repeats, identify
from streams.errors import InputError
from streams.run import Run

_MOST_BY_DEFAULT = 10
_MOST_SHARED = 0.25


@dataclass(frozen=True, eq=False)
class Splits:
    """Arrays have one value for each sample of all runs, end to end.

    Attributes
    ----------
    fold : The fold that holds the sample out.
    origin : Where its stimulus is first shown.
    gap : How many samples on either side of a held-out block are not trained on.
    """

    names: list[str]
    fold: NDArray[np.int32]
    origin: NDArray[np.intp]
    starts: NDArray[np.intp]
    gap: int

    def by_run(self, values: NDArray[np.generic]) -> list[NDArray[Any]]:
        return np.split(values, self.starts[1:-1])

    def training(self, fold: int) -> NDArray[np.bool_]:
        """The samples that neither show a held-out stimulus nor lie beside one."""
        barred = np.zeros(len(self.fold), bool)
        barred[self.origin[self.fold == fold]] = True
        if self.gap:
            new = np.flatnonzero(self.origin == np.arange(len(self.origin)))
            first, last = np.flatnonzero(self.fold[new] == fold)[[0, -1]]
            barred[new[max(0, first - self.gap) : last + 1 + self.gap]] = True
        return ~barred[self.origin]


def make_splits(
    runs: Sequence[Run],
    inputs: Sequence[Inputs],
    bands: Sequence[Band],
    folds: int | None,
    by: str | None,
    by_frame: bool = False,
) -> Splits:
    """Hold out labels, or runs, or if there are too few distinct runs, contiguous blocks.

    `by_frame` is `identify`'s.
    """
    if folds is not None and not (isinstance(folds, Integral) and folds >= 2):
        raise InputError(f"`folds` must be a whole number of at least 2, not {folds!r}")
    lengths = np.array([len(each.response) for each in inputs])
    starts = np.cumsum([0, *lengths])
    origin, copied = _origins(inputs, bands, starts, by_frame)
    if by is not None:
        values = _labels(runs, by)
        kinds = list(dict.fromkeys(values))
        if len(kinds) < (folds or 2):
            raise InputError(
                f"{folds or 2} folds by {by!r} need as many values of it, but the runs have {kinds}"
            )
        fold = _deal(len(kinds), folds or len(kinds))
        names = _names(by, kinds, fold)
        chosen = fold[[kinds.index(value) for value in values]]
        return Splits(names, np.repeat(chosen, lengths), origin, starts, 0)
    distinct = np.flatnonzero(~copied)
    if len(distinct) >= (folds or 2):
        chosen = np.zeros(len(runs), np.int32)
        chosen[distinct] = _deal(len(distinct), folds or min(len(distinct), _MOST_BY_DEFAULT))
        names = _names("run", distinct.tolist(), chosen[distinct])
        return Splits(names, np.repeat(chosen, lengths)[origin], origin, starts, 0)
    new, count = np.flatnonzero(origin == np.arange(len(origin))), folds or BLOCKS
    gap = max(2 * (max(band.n_lags for band in bands) - 1), len(new) // 100, 1)
    if by_frame and len(new) < len(origin):  # a few images, each shown often, must fill the blocks
        gap = min(gap, max(len(new) // 25, 1))
    if len(new) < count * max(gap, 2):
        raise InputError(
            f"{len(new)} distinct samples are too few for {count} blocks with gaps of {gap}; use "
            "fewer folds or shorter lags"
        )
    fold = np.zeros(len(origin), np.int32)
    fold[new] = _deal(len(new), count)
    return Splits([f"block {i}" for i in range(count)], fold[origin], origin, starts, gap)


def _origins(
    inputs: Sequence[Inputs],
    bands: Sequence[Band],
    starts: NDArray[np.intp],
    by_frame: bool = False,
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Where each sample is first shown, and which runs mostly repeat earlier runs."""
    identities = [identify(each.features, bands, by_frame) for each in inputs]
    origin, copied = np.arange(starts[-1]), np.zeros(len(inputs), bool)
    for run, (again, first) in enumerate(find_repeats(identities, np.diff(starts).tolist())):
        own, hashes = origin[starts[run] : starts[run + 1]], identities[run]
        own[again] = origin[first]
        shown = len(own) if hashes is None else hashes.reshape(len(own), -1).any(axis=1).sum()
        earlier = again[first < starts[run]]
        if len(earlier) and 2 * len(earlier) >= shown:
            copied[run] = True
            # Blank screens and the like go with the repeated samples beside them.
            rest = np.flatnonzero(own >= starts[run])
            beside = np.minimum(np.searchsorted(earlier, own[rest] - starts[run]), len(earlier) - 1)
            own[rest] = own[earlier[beside]]
    return origin, copied


def refuse_shared_stimuli(splits: Splits, inputs: Sequence[Inputs], bands: Sequence[Band]) -> None:
    """Stimuli that recur in a new order share no lag window, so no fold can keep them apart."""
    if all(band.n_lags == 1 for band in bands):
        return
    frames = _origins(inputs, [replace(band, first=0, last=0) for band in bands], splits.starts)[0]
    seen = sum(
        np.isin(frames[splits.fold == fold], frames[splits.training(fold)]).sum()
        for fold in range(len(splits.names))
    )
    if seen > _MOST_SHARED * len(frames):
        raise InputError(
            f"{seen / len(frames):.0%} of the held-out stimuli also occur, in another order, among "
            "the training ones, and the lags mix them. Fit single-trial responses with no lags, or "
            'pass Encoder(..., repeats="apart") to score stimuli that the model has seen'
        )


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
            f"holding out {fold} leaves nothing to train on, as the other runs show the same "
            "stimuli; leave out `by`, so that stimuli are held out instead"
        )
    return training


def _labels(runs: Sequence[Run], by: str) -> list[str]:
    for index, run in enumerate(runs):
        if by not in run.labels:
            raise InputError(
                f"run {index} ({run}) has no {by!r} label; pass Run(..., labels={{{by!r}: ...}})"
            )
    return [str(run.labels[by]) for run in runs]


def _deal(count: int, folds: int) -> NDArray[np.int32]:
    """Neighbours share a fold."""
    return (np.arange(count) * folds // count).astype(np.int32)


def _names(kind: str, values: Sequence[object], fold: NDArray[np.int32]) -> list[str]:
    members = [np.flatnonzero(fold == index).tolist() for index in range(fold.max() + 1)]
    return [f"{kind} {', '.join(str(values[i]) for i in each)}" for each in members]
