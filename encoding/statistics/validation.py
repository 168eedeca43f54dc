"""Nested cross-validation: each sample is predicted by a model that never saw it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design import as_runs
from encoding.encoder import Encoder
from encoding.model import refuse_seen_stimuli
from encoding.scores import Paired, ReadAhead, Scores, score
from encoding.solvers.solution import Solution
from encoding.statistics.refitting import checked_encoder, device_of, for_refitting
from encoding.statistics.splits import make_splits, refuse_shared_stimuli, training_runs
from streams.cleaning import SHARED
from streams.devices import Device
from streams.matrices import Flattened, LazyMatrix, Matrix
from streams.memory import memory_budget
from streams.progress import Progress
from streams.run import Run
from streams.scratch import Scratch
from streams.seen import refuse_overlap
from streams.work import Workspace


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CrossValidation(Scores):
    """Scores over all held-out predictions. The tests take it in place of a model and runs.

    Attributes
    ----------
    folds : What each fold held out, in words.
    fold_of_sample : For each run, the fold that held out each of its samples.
    """

    folds: list[str]
    fold_of_sample: list[NDArray[Any]]
    paired: Paired
    rate: float


def cross_validate(
    encoder: Encoder,
    runs: Run | Sequence[Run],
    *,
    folds: int | None = None,
    by: str | None = None,
    device: str | Device | None = None,
    memory: str | float | None = None,
    progress: Progress | None = None,
) -> CrossValidation:
    """Fit once for each fold, penalties and all, and score the held-out predictions together.

    No fold trains on a stimulus that it tests on.

    Parameters
    ----------
    folds : int
        By default one for each distinct run, up to 10. With fewer runs than folds, contiguous
        blocks are held out (5 by default), with a gap on either side.
    by : str
        A label of the runs, such as "day": hold out each of its values in turn.
    """
    runs = as_runs(runs)
    refuse_overlap(runs)
    refuse_seen_stimuli(checked_encoder(encoder).features, runs)
    return fit_folds(encoder, runs, folds, by, device, memory, progress)


def fit_folds(
    encoder: Encoder,
    runs: list[Run],
    folds: int | None,
    by: str | None,
    device: str | Device | None,
    memory: str | float | None,
    progress: Progress | None,
    by_frame: bool = False,
) -> CrossValidation:
    """As `cross_validate`, but unguarded: for choices within the training runs.

    With `by_frame`, images that recur in a new order are kept apart as far as they can be.
    """
    chosen = device_of(encoder, device)
    encoder, design = for_refitting(encoder, runs, chosen)
    inputs = design.inputs(runs, chosen)
    splits = make_splits(runs, inputs, design.bands, folds, by, by_frame)
    if not by_frame:
        refuse_shared_stimuli(splits, inputs, design.bands)
    fold_of_sample, scratch = splits.by_run(splits.fold), Scratch()
    work, budget = Workspace(scratch.path, keeper=scratch), memory_budget(memory, Device())
    pieces: dict[tuple[str | None, int], dict[int, Matrix]] = {}
    for fold, name in enumerate(splits.names):
        if progress:
            progress("Cross-validating", fold, len(splits.names))
        training = training_runs(runs, splits.by_run(splits.training(fold)), name)
        model = encoder.fit(training, device=device, memory=memory)
        parts: list[str] = []
        if isinstance(model.solution, Solution):
            # A fold's intercept is low just where its held-out mean is high, which would give
            # every weak channel a negative score.
            level = np.where(np.isnan(model.solution.intercept), np.nan, 0)
            model = replace(model, solution=replace(model.solution, intercept=level))
            parts = list(design.spaces) if len(design.spaces) > 1 else []
        for index, labels in enumerate(fold_of_sample):
            rows = np.flatnonzero(labels == fold)
            for number, part in enumerate([None, *parts] if len(rows) else []):
                predicted = Flattened(model.predict(runs[index], space=part, device=chosen))
                held_out = _Rows(ReadAhead(predicted, budget), rows)
                (kept,) = work.copy(name, {f"{fold}-{index}-{number}": held_out})
                pieces.setdefault((part, index), {})[fold] = kept
        del model, predicted, held_out  # the next fit needs their memory
    if progress:
        progress("Cross-validating", len(splits.names), len(splits.names))
    paired = Paired(
        [replace(i, features=[], group="all" if i.group == SHARED else i.group) for i in inputs],
        [
            [_Merged(pieces[part, index], labels) for index, labels in enumerate(fold_of_sample)]
            for part in (None, *parts)
        ],
        [run.labels.get("day") for run in runs],
        budget,
    )
    scores = score(paired, design.channels, parts)
    del paired.series[2:]
    return CrossValidation(
        **vars(scores),
        folds=splits.names,
        fold_of_sample=fold_of_sample,
        paired=paired,
        rate=float(design.rate),
    )


class _Rows(LazyMatrix):
    """Some rows of a matrix, in rising order."""

    def __init__(self, matrix: Matrix, rows: NDArray[np.intp]) -> None:
        self.matrix, self.rows = matrix, rows
        self.shape, self.dtype = (len(rows), matrix.shape[1]), matrix.dtype

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        rows = self.rows[start:stop]
        window = (rows - rows[0]) // max(len(rows), 256)  # scattered rows are read in bounded spans
        groups = np.split(rows, np.flatnonzero(np.diff(window)) + 1)
        return np.concatenate([self.matrix[g[0] : g[-1] + 1, columns][g - g[0]] for g in groups])


class _Merged(LazyMatrix):
    """A run's prediction, from the rows that each fold held out."""

    def __init__(self, pieces: dict[int, Matrix], labels: NDArray[Any]) -> None:
        self.pieces, self.labels = pieces, labels
        self.shape = (len(labels), next(iter(pieces.values())).shape[1])
        self.dtype = np.result_type(*(piece.dtype for piece in pieces.values()))

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        values = np.empty((stop - start, len(range(self.shape[1])[columns])), self.dtype)
        for fold, piece in self.pieces.items():
            here = self.labels[start:stop] == fold
            first = np.count_nonzero(self.labels[:start] == fold)
            values[here] = piece[first : first + np.count_nonzero(here), columns]
        return values
