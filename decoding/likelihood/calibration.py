"""What a decoder learns from the training runs: which channels to trust, and their noise."""

import logging
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.likelihood.noise import autocorrelation, whitener
from decoding.responses import flags, select
from encoding.encoder import Encoder
from encoding.holdout.record import RunRecord
from encoding.holdout.recordings import Stretch, all_stretches
from encoding.holdout.shown import marked
from encoding.model import Model, records_of
from encoding.solvers.driver import regressor_of
from encoding.statistics.validation import CrossValidation, fit_folds
from streams.cleaning import SHARED
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.run import Run
from streams.storage.records import storable

_LOG = logging.getLogger("calcarine")
_NOISE_LAGS = 16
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
    narrowed = [copy(run) for run in runs]
    for run in narrowed:
        run.response = select(run.response, shortlist)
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
    residuals = _residuals(held, best)
    valid = [errors[flags(run)] for errors, run in zip(residuals, runs, strict=True)]
    matrix = whitener(np.concatenate(valid), device).astype(np.float32)
    counts, records = [each.count for each in inputs], records_of(runs, inputs)
    return Calibration(
        shortlist[best],
        held.r[best],
        matrix,
        np.average(held.paired.baselines(0, slice(None)), axis=0, weights=counts)[best],
        all(each.group == SHARED for each in inputs),
        autocorrelation(residuals, matrix, _NOISE_LAGS, device),
        all_stretches(runs),
        tuple(each.unnamed() for each in records if not any(map(each.is_of, model.runs))),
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


def _residuals(held: CrossValidation, best: NDArray[np.intp]) -> list[NDArray[np.float32]]:
    """Each run's held-out errors, with zero at its invalid samples."""
    paired = held.paired
    pieces: list[list[NDArray[np.float32]]] = [[] for _ in paired.inputs]
    for run, (measured, predicted) in paired.blocks(slice(0, paired.width), np.float32):
        pieces[run].append((measured - predicted)[:, best])
    residuals = []
    for each, parts in zip(paired.inputs, pieces, strict=True):
        residuals.append(np.zeros((len(each.response), len(best)), np.float32))
        residuals[-1][slice(None) if each.valid is None else each.valid] = np.concatenate(parts)
    return residuals
