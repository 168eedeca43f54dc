"""What a decoder learns from the training runs: which channels to trust, and their noise."""

import logging
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.likelihood.noise import autocorrelation, whitener, whitener_bytes
from decoding.responses import flags, select
from encoding.encoder import Encoder
from encoding.holdout.record import RunRecord
from encoding.holdout.recordings import Stretch, all_stretches
from encoding.holdout.shown import marked
from encoding.model import Model, records_of
from encoding.scores import Paired
from encoding.solvers.driver import regressor_of
from encoding.statistics.validation import CrossValidation, fit_folds
from streams.cleaning import SHARED
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.stash import Stash, require
from streams.errors import InputError
from streams.matrices import Flags, LazyMatrix, Matrix
from streams.run import Run
from streams.storage.records import storable

_LOG = logging.getLogger("calcarine")
_NOISE_LAGS = 16
# The errors and the blocks that are read of them take the rest of the budget.
_NOISE_SHARE = 0.8
# Three refits on two thirds of the samples cost about as much as one fit on them all.
_MANY_SAMPLES, _FEW_FOLDS, _FOLDS = 3000, 3, 5


@storable("calibration")
@dataclass(frozen=True, eq=False)
class Calibration:
    """Arrays have one entry for each of the chosen `channels`. `Decoder` documents them."""

    channels: NDArray[np.intp]
    r: NDArray[np.float64]
    whitener: NDArray[np.float32]
    level: NDArray[np.float64]
    """The mean cleaned response in training."""
    shared: bool
    """Whether `level` is every run's baseline. Otherwise each run has its own."""
    autocorrelation: NDArray[np.float64]
    seen: tuple[Stretch, ...] = ()
    """Marks of the training responses."""
    runs: tuple[RunRecord, ...] = ()
    """Those of its runs that the model was not fitted on."""


def calibrate(
    model: Model,
    runs: list[Run],
    count: int,
    allowed: NDArray[np.bool_],
    regressor: Any,
    device: Device,
    memory: str | float | None,
    progress: Progress | None,
) -> Calibration:
    """Refit on a shortlist with each fold held out, and keep the `count` best channels."""
    runs = marked(runs, model.design.spaces)
    inputs = model.design.inputs(runs, device)
    shortlist = _shortlist(model, allowed, count)
    spaces = model.design.spaces
    encoder = partial(
        Encoder,
        model.design.feature_spaces,
        {name: space.lags for name, space in spaces.items()},
        cleaning=model.design.cleaning,
        standardize=model.design.bands[0].scaling != "none",
        repeats="together" if model.design.tracks_repeats else "apart",
    )
    chosen, samples = min(count, len(shortlist)), sum(each.count for each in inputs)
    what = f"the noise covariance of {chosen:,} channels"
    require(whitener_bytes(samples, chosen), what, "ask for fewer `n_channels`", _NOISE_SHARE)
    narrowed, stash = [copy(run) for run in runs], Stash()
    for run in narrowed:
        run.response = select(run.response, shortlist, stash)
    folds = _FEW_FOLDS if sum(each.count for each in inputs) > _MANY_SAMPLES else _FOLDS
    folds = min(folds, len(runs)) if len(runs) >= _FEW_FOLDS else folds
    own = regressor_of(model.solution) if regressor is None else regressor
    try:
        held = _validate(encoder(own), narrowed, folds, device, memory, progress)
    except (ValueError, IndexError) as error:
        # Settings such as a penalty a channel, or folds by row, suit only the first fit's shapes.
        if isinstance(error, InputError) or regressor is not None or not model.solution.is_linear:
            raise
        _LOG.warning(
            "The model's regressor cannot be refitted on part of its data (%s), so the decoder's "
            "noise is measured with ridge. Choose another with Decoder(model, regressor=...).",
            error,
        )
        held = _validate(encoder(None), narrowed, folds, device, memory, progress)
    best = _best(held, count)
    counts, r = [each.count for each in inputs], held.r[best]
    level = np.average(held.paired.baselines(0, slice(None)), axis=0, weights=counts)[best]
    errors = Stash().keep(_Errors(held.paired, best))
    del held, narrowed, run  # the covariance needs their memory
    matrix = whitener(errors, device).astype(np.float32)
    starts = np.cumsum([0, *counts]).tolist()
    residuals = [_Spread(errors, at, flags(run)) for at, run in zip(starts, runs, strict=False)]
    records, known = records_of(runs, inputs), {each.recording for each in model.runs}
    return Calibration(
        shortlist[best],
        r,
        matrix,
        level,
        all(each.group == SHARED for each in inputs),
        autocorrelation(residuals, matrix, _NOISE_LAGS, device),
        all_stretches(runs),
        tuple(each.unnamed() for each in records if each.recording not in known),
    )


def _validate(
    encoder: Encoder,
    runs: list[Run],
    folds: int,
    device: Device,
    memory: str | float | None,
    progress: Progress | None,
) -> CrossValidation:
    """Hold out stimuli if that can be done, and otherwise only responses.

    A handful of stimuli cannot fill five blocks, which is refused before anything is fitted.
    """
    for count in dict.fromkeys([folds, _FEW_FOLDS]):
        with suppress(InputError):
            return fit_folds(encoder, runs, count, None, device, memory, progress, strict=False)
    encoder.repeats = "apart"
    return fit_folds(encoder, runs, min(folds, _FEW_FOLDS), None, device, memory, progress)


def _shortlist(model: Model, allowed: NDArray[np.bool_], count: int) -> NDArray[np.intp]:
    """Twice as many channels as are wanted, by the fit's own cross-validation where it kept one."""
    usable = np.flatnonzero(allowed & (model.solution.faults == 0))
    if not len(usable):
        raise InputError("none of the channels to decode from was fitted; see `model.unfitted`")
    merit = model.solution.cv_r2
    if merit is None or np.isnan(merit[usable]).all():
        return usable
    return np.sort(usable[np.argsort(-merit[usable], kind="stable")[: 2 * count]])


def _best(held: CrossValidation, count: int) -> NDArray[np.intp]:
    """Places in the shortlist, rising. Channels with no sign of signal go, unless all would."""
    usable = np.flatnonzero(np.isfinite(held.r) & held.paired.counts.all(axis=0))
    if not len(usable):
        raise InputError(
            "no well-predicted channel was recorded in every run; fit the decoder on runs that "
            "record the same channels, such as one day's"
        )
    ranked = usable[np.argsort(-held.r[usable], kind="stable")[:count]]
    return np.sort(ranked[held.r[ranked] > 0] if held.r[ranked[0]] > 0 else ranked)


class _Errors(LazyMatrix):
    """The held-out errors of the `best` channels, at the valid samples of all runs end to end.

    It is read in order, and as few rows at a time as make a block of all the channels.
    """

    def __init__(self, paired: Paired, best: NDArray[np.intp]) -> None:
        blocks = paired.blocks(slice(0, paired.width), np.float32)
        self.blocks = ((measured - predicted)[:, best] for _, (measured, predicted) in blocks)
        self.shape = (sum(each.count for each in paired.inputs), len(best))
        self.dtype, self.ahead = np.dtype(np.float32), np.empty((0, len(best)), np.float32)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        parts, count = [self.ahead], len(self.ahead)
        while count < stop - start:
            parts.append(next(self.blocks))
            count += len(parts[-1])
        values, self.ahead = np.split(np.concatenate(parts), [stop - start])
        return values[:, columns]


class _Spread(LazyMatrix):
    """A run's `errors`, which begin at row `first`, with zero at its invalid samples."""

    def __init__(self, errors: Matrix, first: int, valid: Flags) -> None:
        self.errors, self.first, self.valid = errors, first, valid
        self.shape, self.dtype = (len(valid), errors.shape[1]), errors.dtype

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        first, here = self.first + np.count_nonzero(self.valid[:start]), self.valid[start:stop]
        values = np.zeros((stop - start, self.shape[1]), self.dtype)
        values[here] = self.errors[first : first + np.count_nonzero(here)]
        return values[:, columns]
