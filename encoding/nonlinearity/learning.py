"""Learning the curves from predictions of samples that their fit never saw.

A fit follows its own training noise, so a curve learnt on those samples would be too steep. The
regressor is therefore fitted again without each of a few folds. Those predictions go to scratch
files, are brought to the level of the whole fit's, and are summed a block of channels at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from encoding.design.bands import reach_of
from encoding.design.plan import Plan, Step
from encoding.design.recipe import Design
from encoding.design.recording import Inputs
from encoding.design.task import Task
from encoding.holdout.showings import no_repeats, showings_of
from encoding.holdout.shown import marked
from encoding.holdout.splits import Splits, make_splits, training_runs
from encoding.nonlinearity.curves import (
    KNOTS,
    Curves,
    about_means,
    fit_curves,
    knots_among,
    products,
)
from encoding.nonlinearity.fit import CurvedFit
from encoding.prediction import Prediction
from encoding.solvers.contract import Fit, Regressor
from encoding.solvers.driver import fit_task, plan_task
from streams.cleaning import Cleaned, kind_of, summarize
from streams.compute.devices import Device
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.matrices import Flags, Flattened, Matrix, Values
from streams.run import Run
from streams.sources import block_bytes, spans
from streams.stream import Stream

FOLDS = 3
STAGE = "Learning the nonlinearity"
_SAMPLED = 2048  # predictions among which the knots are placed
_CHANNELS = 128
_PROBES, _PROBE_ROWS = 8, 512  # stretches in which two fits' levels are compared
_LEAST_COUNT = 0.01  # of a unit's mean


class _Piece(NamedTuple):
    """A fold's prediction of a whole run, and the samples of it that were `held` out."""

    fold: int
    run: int
    held: Flags
    predicted: Matrix
    moved: Values | None = None
    """(2, channels): the gain and the shift that bring it to the whole fit's level."""

    def read(self, rows: slice, columns: slice) -> Values:
        values = np.asarray(self.predicted[rows, columns], np.float64)
        if self.moved is None:
            return values
        return np.asarray(values * self.moved[0, columns] + self.moved[1, columns])


def splits_for(runs: Sequence[Run], design: Design) -> Splits:
    """Runs or blocks, with the repeats of a stimulus together if there are stimuli enough."""
    reach, lengths = reach_of(design.bands), [len(run.response) for run in runs]
    if design.tracks_repeats:
        with suppress(InputError):
            return make_splits(runs, showings_of(marked(runs, design.spaces), reach), FOLDS, None)
    try:
        return make_splits(runs, no_repeats(lengths, reach), FOLDS, None)
    except InputError:
        raise InputError(
            f"{sum(lengths)} samples are too few to hold some out and learn a nonlinearity from "
            "them; leave out nonlinearity=True, or use shorter lags"
        ) from None


def with_folds(plan: Plan) -> Plan:
    """The `plan` of one fit, with the fits that come before it and their predictions."""
    shape, step = plan.shape, Step(STAGE, (FOLDS - 1) * plan.operations)
    predicted = FOLDS * plan.dtype.itemsize * shape.samples * shape.targets
    disk = plan.disk * plan.spills + predicted
    return replace(plan, steps=[step, *plan.steps], disk=disk, spills=True)


def fit_curved(regressor: Regressor, task: Task, design: Design, runs: list[Run]) -> CurvedFit:
    """For the `task` that the `design` makes of these `runs`."""
    plan_task(regressor, task)  # a fit that is too large is refused before the smaller ones
    pieces = _predict_folds(regressor, task, design, runs)
    inner = fit_task(regressor, task)
    pieces = _levelled(pieces, inner.without_history(), task)
    width, work = task.shape.targets, task.resources.work.quiet.on_scratch()
    responses = [_cleaned(each, work if width > _CHANNELS else None) for each in task.inputs]
    raw = all(each.nuisance is None and not each.standardize for each in task.inputs)
    floor = _LEAST_COUNT if raw and (kind_of(runs) == "counts" or regressor.takes_counts) else None
    groups = [each.group for each in task.inputs]
    found = [
        vars(_curves_of(slice(*span), pieces, responses, groups, floor)).values()
        for span in spans(0, width, _CHANNELS)
    ]
    return CurvedFit(inner, Curves(*map(np.concatenate, zip(*found, strict=True))), inner.settings)


def _predict_folds(
    regressor: Regressor, task: Task, design: Design, runs: list[Run]
) -> list[_Piece]:
    resources, splits = task.resources, splits_for(runs, design)
    work = resources.work.quiet.on_scratch()
    report = resources.progress or (lambda *_: None)
    quiet = replace(task, resources=replace(resources, progress=None), updatable=False)

    def predict_fold(fold: int) -> Iterator[_Piece]:
        training = training_runs(runs, splits.by_run(splits.training(fold)), splits.names[fold])
        fit = fit_task(regressor, replace(quiet, inputs=design.inputs(training, resources.device)))
        for run, held in enumerate(splits.by_run(splits.fold == fold)):
            inputs = task.inputs[run]
            if (used := held if inputs.valid is None else held & inputs.valid).any():
                own = fit.for_run(inputs.group)
                source = Prediction(own, inputs.features, None, resources.device, inputs.name)
                (copy,) = work.copy("", {f"{fold}-{run}": Flattened(Stream(source, design.rate))})
                yield _Piece(fold, run, used, copy)

    pieces: list[_Piece] = []
    for fold in range(len(splits.names)):
        report(STAGE, fold, len(splits.names))
        pieces += predict_fold(fold)
    report(STAGE, len(splits.names), len(splits.names))
    return pieces


def _levelled(pieces: list[_Piece], whole: Fit, task: Task) -> list[_Piece]:
    """A fold that lacks a day has another baseline, which would move its part of the curve.

    In a model of counts that is a gain, and each day's own.
    """
    counts, resources = whole.noise is not None, task.resources
    cells: dict[tuple[int, str], list[_Piece]] = defaultdict(list)
    for piece in pieces:
        cells[piece.fold, task.inputs[piece.run].group * counts].append(piece)
    found = []
    for (_, group), own in cells.items():
        probes = []
        for piece in own[:: -(-len(own) // _PROBES)]:
            first = int(piece.held.argmax())
            rows = slice(first, min(first + _PROBE_ROWS, len(piece.held)))
            probes.append((task.inputs[piece.run].features, piece.predicted, rows))
        wanted, given = resources.work.call(
            _mean_predictions, whole.for_run(group), probes, resources.device
        )
        moved = np.array([np.ones(len(given)), wanted - given])
        if counts:
            moved = np.array([wanted / np.where(given > 0, given, np.nan), np.zeros(len(given))])
        found += [piece._replace(moved=moved) for piece in own]
    return found


def _mean_predictions(fit: Fit, probes: list[tuple[Any, Matrix, slice]], device: Device) -> Values:
    """(2, channels): the mean prediction in some stretches, of the `fit` and of a fold."""
    sums = np.zeros((2, len(fit.faults)))
    for features, predicted, rows in probes:
        for first, last in spans(rows.start, rows.stop, max(1, block_bytes() // sums.nbytes)):
            sums[0] += fit.predict(features, first, last, device).sum(axis=0, dtype=np.float64)
            sums[1] += np.sum(predicted[first:last], axis=0, dtype=np.float64)
    return sums / sum(rows.stop - rows.start for *_, rows in probes)


def _cleaned(inputs: Inputs, work: Workspace | None) -> Cleaned:
    """With `work`, from a copy whose columns read quickly."""
    values = inputs.response if work is None else work.copy("", {"response": inputs.response})[0]
    summary = summarize(values, inputs.valid, inputs.nuisance, inputs.standardize)
    return Cleaned(values, summary, inputs.nuisance, inputs.standardize)


def _curves_of(
    columns: slice,
    pieces: list[_Piece],
    responses: list[Cleaned],
    groups: list[str],
    floor: float | None,
) -> Curves:
    knots = knots_among(_sample(pieces, columns))
    # A fold's intercept is low just where its held-out mean is high, so each has its own baselines.
    cells: dict[tuple[int, str], Any] = defaultdict(float)
    folds, totals = np.zeros((FOLDS, len(knots), KNOTS, KNOTS)), np.zeros((len(knots), KNOTS + 1))
    # Responses are summed about a typical value, to which their variance would otherwise be lost.
    origin = knots[:, KNOTS // 2]
    last = {(each.fold, groups[each.run]): each for each in pieces}
    for piece in pieces:
        cell = piece.fold, groups[piece.run]
        cells[cell] += _sums(piece, responses[piece.run], columns, knots, origin)
        if piece is last[cell]:
            folds[piece.fold] += about_means(sums := cells.pop(cell))
            totals += sums[:, -1]
    totals[:, -2] += origin * totals[:, -1]
    return fit_curves(knots, folds, totals, floor)


def _rows(columns: slice) -> int:
    return max(64, block_bytes() // (16 * (KNOTS + 1) * (columns.stop - columns.start)))


def _sample(pieces: list[_Piece], columns: slice) -> Values:
    """Of the held-out predictions. Where a fold could not fit a channel, the others' mean."""
    stride = -(-sum(int(each.held.sum()) for each in pieces) // _SAMPLED)
    parts = [
        each.read(slice(first, last), columns)[each.held[first:last]][::stride].copy()
        for each in pieces
        for first, last in spans(0, len(each.held), KNOTS * _rows(columns))
    ]
    sample = np.concatenate(parts)
    known = np.isfinite(sample)
    means = np.where(known, sample, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    return np.where(known, sample, means)


def _sums(
    piece: _Piece, response: Cleaned, columns: slice, knots: Values, origin: Values
) -> Values:
    blocks = [slice(*span) for span in spans(0, len(piece.held), _rows(columns))]
    basis, sums = response.nuisance, np.zeros((len(knots), KNOTS + 1, KNOTS + 1))
    # A unit that is silent throughout a run was observed too, and tells where the curve is low.
    silent = (response.summary.variance == 0) & ~response.summary.absent
    observed = (response.scale(columns) > 0) | (silent[columns] & (not response.standardize))
    loadings: Any = 0.0
    if basis is not None:
        loadings = sum(basis[at].T @ (piece.read(at, columns) - origin) for at in blocks)
    for at in (each for each in blocks if piece.held[each].any()):
        measured = response.read(at.start, at.stop, columns, np.float64)
        measured += response.level(columns) - origin
        if basis is not None:  # cleaning took with it the part of the signal that looks like drift
            measured += basis[at] @ loadings
        held, predicted = piece.held[at], piece.read(at, columns)
        measured, predicted = measured[held], predicted[held]
        used = np.isfinite(predicted) & np.isfinite(measured) & observed
        sums += products(knots, predicted, measured, used)
    return sums
