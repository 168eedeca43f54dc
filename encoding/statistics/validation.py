"""Nested cross-validation: each sample is predicted by a model that never saw it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import reach_of
from encoding.design.recipe import Design, as_runs
from encoding.encoder import Encoder
from encoding.holdout.recordings import refuse_overlap
from encoding.holdout.showings import no_repeats, showings_of
from encoding.holdout.shown import marked
from encoding.holdout.splits import make_splits, training_runs
from encoding.model import Model
from encoding.pairing import Predicted
from encoding.scorer import refuse_seen_stimuli
from encoding.scores import Paired, ReadAhead, Scores, score, scoring_on
from encoding.statistics.pooling import ChosenRows, Merged, OneScale, prediction_scale
from encoding.statistics.refitting import checked_encoder, device_of, for_refitting
from streams.compute.devices import Device
from streams.compute.memory import memory_budget
from streams.compute.progress import Progress
from streams.compute.scratch import Scratch
from streams.compute.spool import spooled
from streams.compute.stash import require
from streams.compute.work import Workspace
from streams.matrices import Flags, Flattened, Matrix
from streams.run import Run
from streams.storage.cache import compute_cached

# The bytes of a sample's marks and folds, with those that a fold's fit adds.
_EACH_SAMPLE = 75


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
    """What r is of: each fold's predictions, brought to one scale."""
    unscaled: Predicted
    """What R² is of."""
    rate: float


@spooled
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

    Unless `strict`, a sample goes with the stimulus at its middle lag, and all are scored as
    they were predicted.
    """
    count = sum(len(run.response) for run in runs)
    require(_EACH_SAMPLE * count, f"cross-validating {count:,} samples", "pass fewer runs")
    chosen = device_of(encoder, device, memory)
    encoder, runs = for_refitting(encoder), marked(runs, encoder.features)
    design = encoder.design(runs, chosen)
    compute_cached(matrix for each in design.inputs(runs, chosen) for matrix in each.features)
    reach, lengths = reach_of(design.bands), [len(run.response) for run in runs]
    showings = showings_of(runs, reach) if design.tracks_repeats else no_repeats(lengths, reach)
    splits = make_splits(runs, showings, folds, by)
    held = _HeldRows(runs, splits.by_run(splits.fold.copy()), memory)
    probes = []
    for fold, name in enumerate(splits.names):
        if progress:
            progress("Cross-validating", fold, len(splits.names))
        allowed = splits.training_apart(fold) if strict else splits.training(fold)
        training = training_runs(runs, splits.by_run(allowed), name)
        model = encoder.fit(training, device=device, memory=memory)
        # A fold's intercept is low just where its held-out mean is high, which would give every
        # weak channel a negative score.
        model = replace(model, solution=model.solution.about_zero())
        if strict and showings.tracks:
            own = reach_of(model.design.bands)  # a fold measures its own lags
            seeing = showings if own == reach else showings_of(runs, own)
            held.leave_out(splits.by_run(seeing.left_out(allowed, splits.fold == fold)))
        with scoring_on(chosen, memory) as predicting:
            held.predict(model, fold, predicting)
            probes += [prediction_scale(model, runs, predicting)] if strict else []
        del model  # the next fit needs its memory
    if progress:
        progress("Cross-validating", len(splits.names), len(splits.names))
    predicted = held.merged(design, [None, *held.parts])
    scores, paired = _scored(predicted, held.parts, chosen, memory)
    del paired.series[2:]
    predicted = unscaled = replace(predicted, predictions=predicted.predictions[:1])
    if strict:
        del paired
        predicted = held.merged(design, [None], OneScale(*np.swapaxes(probes, 0, 1)))
        scaled, paired = _scored(predicted, [], chosen, memory)
        scores = replace(scores, r=scaled.r)
    return CrossValidation(
        **vars(scores),
        folds=splits.names,
        fold_of_sample=held.folds,
        paired=paired,
        predicted=predicted,
        unscaled=unscaled,
        rate=float(design.rate),
    )


def _scored(
    predicted: Predicted, parts: list[str], device: Device, memory: str | float | None
) -> tuple[Scores, Paired]:
    with scoring_on(device, memory) as chosen:
        paired = predicted.paired(memory, chosen)
        return score(paired, predicted.design.channels, parts, chosen), paired


class _HeldRows:
    """Each fold's predictions of its own samples, on disk. `folds` are by run and sample."""

    def __init__(
        self, runs: list[Run], folds: list[NDArray[Any]], memory: str | float | None
    ) -> None:
        self.runs, self.folds = runs, folds
        scratch, self.budget = Scratch(), memory_budget(memory, Device())
        self.work = Workspace(scratch.path, keeper=scratch)
        self.pieces: dict[tuple[str | None, int], dict[int, Matrix]] = defaultdict(dict)
        self.parts: list[str] = []

    def leave_out(self, seen: list[Flags]) -> None:
        for folds, flags in zip(self.folds, seen, strict=True):
            folds[flags] = -1

    def predict(self, model: Model, fold: int, device: Device) -> None:
        spaces = list(model.design.spaces)
        self.parts = spaces if model.solution.splits_by_band and len(spaces) > 1 else []
        for at, (run, folds) in enumerate(zip(self.runs, self.folds, strict=True)):
            rows = np.flatnonzero(folds == fold)
            for number, part in enumerate([None, *self.parts] if len(rows) else []):
                whole = Flattened(model.predict(run, space=part, device=device))
                wanted = {f"{fold}-{at}-{number}": ChosenRows(ReadAhead(whole, self.budget), rows)}
                (self.pieces[part, at][fold],) = self.work.copy("Predicting", wanted)

    def merged(
        self, design: Design, parts: list[str | None], scale: OneScale | None = None
    ) -> Predicted:
        width, places = len(design.channels), list(enumerate(self.folds))
        predictions = [
            [Merged(self.pieces[part, at], folds, width, scale) for at, folds in places]
            for part in parts
        ]
        left_out = [folds < 0 for folds in self.folds]
        return Predicted(design, self.runs, predictions, left_out, baselines=False)
