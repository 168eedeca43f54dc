"""What a decoder learns from the training runs: which channels to trust, and their noise."""

import logging
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.likelihood.noise import autocorrelation, whitener, whitener_bytes
from decoding.responses import Picked, flags, with_values
from encoding.design.plan import seconds_an_operation
from encoding.design.recording import Inputs
from encoding.design.resources import Checkpoint
from encoding.encoder import Encoder
from encoding.holdout.record import RunRecord
from encoding.holdout.recordings import Stretch, all_stretches
from encoding.model import Model, records_of
from encoding.scores import Paired
from encoding.solvers.driver import as_regressor, regressor_of
from encoding.statistics.refitting import Refitting
from encoding.statistics.validation import CrossValidation, fit_folds, fold_stage, require_room
from streams.cleaning import SHARED
from streams.compute.devices import Device
from streams.compute.memory import on_budget
from streams.compute.progress import Progress
from streams.compute.spool import spooled
from streams.compute.stages import JobPlan, Stage
from streams.compute.stash import Stash, require
from streams.compute.work import Workspace, on_cluster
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
# The four decompositions of order n, in n³ operations of a matrix product.
_DECOMPOSING = 60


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


@dataclass(frozen=True, eq=False)
class Calibrating:
    """Refits on a shortlist with each fold held out, and keeps the `count` best channels."""

    model: Model
    runs: list[Run]
    count: int
    allowed: NDArray[np.bool_]
    regressor: Any
    device: str | Device
    memory: str | float | None

    @cached_property
    def shortlist(self) -> NDArray[np.intp]:
        return _shortlist(self.model, self.allowed, self.count)

    @cached_property
    def counts(self) -> list[int]:
        return [int(flags(run).sum()) for run in self.runs]

    @property
    def folds(self) -> int:
        folds = _FEW_FOLDS if sum(self.counts) > _MANY_SAMPLES else _FOLDS
        return min(folds, len(self.runs)) if len(self.runs) >= _FEW_FOLDS else folds

    def _encoder(self, ridge: bool = False) -> Encoder:
        design, given = self.model.design, self.regressor
        if given is None and not ridge:
            given = regressor_of(self.model.solution).for_targets(self.shortlist)
        return Encoder(
            design.feature_spaces,
            {name: space.lags for name, space in design.spaces.items()},
            as_regressor(None, len(design.spaces)) if ridge else given,
            cleaning=design.cleaning,
            standardize=design.bands[0].scaling != "none",
            repeats="together" if design.tracks_repeats else "apart",
            nonlinearity=self.model.nonlinearity is not None,
        )

    def _check(self, work: Workspace) -> tuple[list[Inputs], int]:
        """The runs as the model takes them, and the bytes that the covariance needs."""
        inputs = self.model.design.inputs(self.runs, work.call(on_budget, self.device, self.memory))
        chosen = min(self.count, len(self.shortlist))
        size = whitener_bytes(sum(self.counts), chosen)
        work.call(partial(_require_covariance, memory=self.memory), size, chosen)
        require_room(self.runs)
        return inputs, size

    def _narrowed(self, work: Workspace | None) -> list[Run]:
        """The runs with only the shortlist, which is copied if there is `work` to do so."""
        values: list[Matrix] = [Picked(run.response, self.shortlist) for run in self.runs]
        if work is not None and work.client is not None:
            named = {str(at): each for at, each in enumerate(values)}
            values = work.on_scratch().copy("Reading responses", named)
        elif work is not None:
            values = list(map(Stash().keep, values))
        narrowed = [copy(run) for run in self.runs]
        for run, own in zip(narrowed, values, strict=True):
            run.response = with_values(run.response, own)
        return narrowed

    def plan(self) -> JobPlan:
        size, runs = self._check(work := on_cluster())[1], self._narrowed(None)
        refitting = Refitting.of(self._encoder(), runs, [], self.device, self.memory, planning=True)
        samples, chosen = sum(self.counts), min(self.count, len(self.shortlist))
        operations = chosen * min(samples, chosen) * (4.0 * samples + _DECOMPOSING * chosen)
        seconds = operations * seconds_an_operation(work, refitting.device, np.float64)
        noise = Stage("Measuring the noise", 1, seconds, size, note=f"{chosen:,} channels")
        return refitting.job_plan(fold_stage(refitting, self.folds, None), noise)

    def run(self, checkpoint: Checkpoint, progress: Progress | None) -> Calibration:
        model, work = self.model, on_cluster(progress)
        inputs, _ = self._check(work)
        held, device = self._validated(self._narrowed(work), checkpoint, progress)
        best = _best(held, self.count)
        counts = [each.count for each in held.paired.inputs]
        level = np.average(held.paired.baselines(0, slice(None)), axis=0, weights=counts)
        r, paired = held.r[best], [held.paired.for_steps()]
        del held  # the covariance needs its memory
        valid = [flags(run) for run in self.runs]
        matrix, lasting = work.call(
            partial(_noise, memory=self.memory), paired, best, valid, device
        )
        records, known = records_of(self.runs, inputs), {each.recording for each in model.runs}
        return Calibration(
            self.shortlist[best],
            r,
            matrix,
            level[best],
            all(each.group == SHARED for each in inputs),
            lasting,
            all_stretches(self.runs),
            tuple(each.unnamed() for each in records if each.recording not in known),
        )

    def _validated(
        self, runs: list[Run], checkpoint: Checkpoint, progress: Progress | None
    ) -> tuple[CrossValidation, Device]:
        def validate(encoder: Encoder) -> tuple[CrossValidation, Device]:
            means = self.device, self.memory, checkpoint, progress
            refitting = Refitting.of(encoder, runs, [], *means)
            return _validate(refitting, self.folds), refitting.device

        try:
            return validate(self._encoder())
        except (ValueError, IndexError) as error:
            # Settings such as a penalty a channel, or folds by row, suit only the first fit.
            told = isinstance(error, InputError) or self.regressor is not None
            if told or not self.model.solution.is_linear:
                raise
            _LOG.warning(
                "The model's regressor cannot be refitted on part of its data (%s), so the "
                "decoder's noise is measured with ridge. Choose another with Decoder(model, "
                "regressor=...).",
                error,
            )
        return validate(self._encoder(ridge=True))


@spooled
def _require_covariance(size: int, channels: int, *, memory: str | float | None) -> None:
    what = f"the noise covariance of {channels:,} channels"
    require(size, what, "ask for fewer `n_channels`", _NOISE_SHARE)


@spooled
def _noise(
    paired: list[Paired],
    best: NDArray[np.intp],
    valid: list[Flags],
    device: Device,
    *,
    memory: str | float | None,
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """The whitener and the autocorrelation. The one of `paired` is let go of once it is read."""
    errors = Stash().keep(_Errors(paired.pop(), best))
    matrix = whitener(errors, device).astype(np.float32)
    starts = np.cumsum([0, *map(np.count_nonzero, valid)]).tolist()
    residuals = [_Spread(errors, at, own) for at, own in zip(starts, valid, strict=False)]
    return matrix, autocorrelation(residuals, matrix, _NOISE_LAGS, device)


def _validate(refitting: Refitting, folds: int) -> CrossValidation:
    """Hold out stimuli if that can be done, and otherwise only responses.

    A handful of stimuli cannot fill five blocks, which is refused before anything is fitted.
    """
    for count in dict.fromkeys([folds, _FEW_FOLDS]):
        with suppress(InputError):
            return fit_folds(refitting, count, None, strict=False)
    refitting.encoder.repeats = "apart"
    design = refitting.encoder.design(refitting.runs, refitting.device)
    return fit_folds(replace(refitting, design=design), min(folds, _FEW_FOLDS), None)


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
