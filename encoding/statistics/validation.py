"""Nested cross-validation: each sample is predicted by a model that never saw it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design import as_runs
from encoding.encoder import Encoder
from encoding.holdout.recordings import refuse_overlap
from encoding.holdout.showings import no_repeats, showings_of
from encoding.holdout.shown import marked
from encoding.holdout.splits import make_splits, training_runs
from encoding.model import compute_cached, refuse_seen_stimuli
from encoding.pairing import Predicted
from encoding.scores import Paired, ReadAhead, Scores, score
from encoding.solvers.lagged import reach_of
from encoding.solvers.solution import Solution
from encoding.statistics.refitting import checked_encoder, device_of, for_refitting
from streams.devices import Device
from streams.matrices import Flattened, LazyMatrix, Matrix
from streams.memory import memory_budget
from streams.progress import Progress
from streams.run import Run
from streams.scratch import Scratch
from streams.work import Workspace


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CrossValidation(Scores):
    """Scores over all held-out predictions. The tests take it in place of a model and runs.

    Attributes
    ----------
    folds : What each fold held out, in words.
    fold_of_sample : For each run, the fold that held out each of its samples, or −1 for one
        that was not scored, as its lags also see a stimulus that the fold trained on.
    """

    folds: list[str]
    fold_of_sample: list[NDArray[Any]]
    paired: Paired
    predicted: Predicted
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
    strict: bool = True,
) -> CrossValidation:
    """As `cross_validate`, but unguarded: for choices within the training runs.

    Unless `strict`, a sample goes with the stimulus at its middle lag, and all are scored.
    """
    chosen = device_of(encoder, device)
    encoder, runs = for_refitting(encoder), marked(runs, encoder.features)
    design = encoder.design(runs, chosen)
    reach = reach_of(design.bands)
    compute_cached(design.inputs(runs, chosen))
    lengths = [len(run.response) for run in runs]
    showings = showings_of(runs, reach) if design.tracks_repeats else no_repeats(lengths, reach)
    splits = make_splits(runs, showings, folds, by)
    fold_of_sample, scratch = splits.by_run(splits.fold.copy()), Scratch()
    work, budget = Workspace(scratch.path, keeper=scratch), memory_budget(memory, Device())
    pieces: dict[tuple[str | None, int], dict[int, Matrix]] = {}
    for fold, name in enumerate(splits.names):
        if progress:
            progress("Cross-validating", fold, len(splits.names))
        allowed = splits.training_apart(fold) if strict else splits.training(fold)
        training = training_runs(runs, splits.by_run(allowed), name)
        model = encoder.fit(training, device=device, memory=memory)
        if strict and showings.tracks:
            own = reach_of(model.design.bands)  # a fold measures its own lags
            seen = (showings if own == reach else showings_of(runs, own)).left_out(
                allowed, splits.fold == fold
            )
            for labels, flags in zip(fold_of_sample, splits.by_run(seen), strict=True):
                labels[flags] = -1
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
        model = predicted = held_out = None  # type: ignore[assignment]  # frees their memory
    if progress:
        progress("Cross-validating", len(splits.names), len(splits.names))
    merged = [
        [
            _Merged(pieces.get((part, at), {}), labels, len(design.channels))
            for at, labels in enumerate(fold_of_sample)
        ]
        for part in (None, *parts)
    ]
    left_out = [labels < 0 for labels in fold_of_sample]
    whole = Predicted(design, runs, merged, left_out, baselines=False)
    paired = whole.paired(memory)
    scores = score(paired, design.channels, parts)
    del paired.series[2:]
    return CrossValidation(
        **vars(scores),
        folds=splits.names,
        fold_of_sample=fold_of_sample,
        paired=paired,
        predicted=replace(whole, predictions=merged[:1]),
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

    def __init__(self, pieces: dict[int, Matrix], labels: NDArray[Any], width: int) -> None:
        self.pieces, self.labels = pieces, labels
        self.shape = (len(labels), width)
        self.dtype = np.result_type(np.float32, *(piece.dtype for piece in pieces.values()))

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        values = np.zeros((stop - start, len(range(self.shape[1])[columns])), self.dtype)
        for fold, piece in self.pieces.items():
            here = self.labels[start:stop] == fold
            first = np.count_nonzero(self.labels[:start] == fold)
            values[here] = piece[first : first + np.count_nonzero(here), columns]
        return values
