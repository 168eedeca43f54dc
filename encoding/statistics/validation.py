"""Nested cross-validation: each sample is predicted by a model that never saw it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import reach_of
from encoding.design.recipe import as_runs
from encoding.design.resources import Checkpoint, IfNeeded
from encoding.encoder import Encoder, contracted, plan_of
from encoding.holdout.recordings import refuse_overlap
from encoding.holdout.showings import no_repeats, showings_of
from encoding.holdout.splits import Splits, make_splits, training_runs
from encoding.model import Model
from encoding.pairing import Predicted
from encoding.scorer import refuse_seen_stimuli
from encoding.scores import Paired, ReadAhead, Scores, scoring_on
from encoding.solvers.contract import Fit
from encoding.solvers.noise import CountNoise
from encoding.solvers.parts import TaskPart
from encoding.statistics.pooling import ChosenRows, Merged, OneScale, prediction_scale
from encoding.statistics.refitting import Refitting, checked_encoder
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.spool import spooled
from streams.compute.stages import JobPlan, Stage, planned_by
from streams.compute.stash import require
from streams.compute.work import Workspace
from streams.matrices import Flags, Flattened, Matrix
from streams.run import Run

_STAGE, _HISTORY = "Cross-validating", "history"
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
    """What R² and the scores for counts are of."""
    rate: float


def _checked(encoder: Encoder, runs: Run | Sequence[Run]) -> list[Run]:
    runs = as_runs(runs)
    refuse_overlap(runs)
    refuse_seen_stimuli(checked_encoder(encoder).features, runs)
    return runs


@spooled
def _plan(encoder: Encoder, runs: Any, folds: Any, by: Any, device: Any, memory: Any) -> JobPlan:
    refitting = Refitting.of(encoder, _checked(encoder, runs), [], device, memory, planning=True)
    return refitting.job_plan(fold_stage(refitting, folds, by))


@planned_by(_plan)
@spooled
def cross_validate(
    encoder: Encoder,
    runs: Run | Sequence[Run],
    *,
    folds: int | None = None,
    by: str | None = None,
    device: str | Device | None = None,
    memory: str | float | None = None,
    checkpoint: Checkpoint = None,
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
    checkpoint : folder or bool
        As for `Encoder.fit`. A step is a fold, which a cluster's workers share. The result reads
        its predictions from a folder that you name.
    """
    runs = _checked(encoder, runs)
    require_room(runs)
    return fit_folds(
        Refitting.of(encoder, runs, [], device, memory, checkpoint, progress), folds, by
    )


def require_room(runs: Sequence[Run]) -> None:
    count = sum(len(run.response) for run in runs)
    require(_EACH_SAMPLE * count, f"cross-validating {count:,} samples", "pass fewer runs")


def fold_stage(refitting: Refitting, folds: int | None, by: str | None) -> Stage:
    """What `fit_folds` would take, if no stimulus were repeated."""
    runs, encoder = refitting.runs, refitting.encoder
    require_room(runs)
    unseen = no_repeats([len(run.response) for run in runs], reach_of(refitting.design.bands))
    outer = _OuterFolds(refitting, make_splits(runs, unseen, folds, by), strict=False)
    tasks = (refitting.task(outer.training(fold)[1]) for fold in range(len(outer.splits.names)))
    parts = 1 + (count := len(refitting.design.spaces)) * (count > 1)
    size = 4 * len(outer.splits.fold) * len(refitting.design.channels) * (1 + parts)
    return refitting.stage(_STAGE, [plan_of(encoder, task) for task in tasks], outer.parts(), size)


def fit_folds(
    refitting: Refitting, folds: int | None, by: str | None, strict: bool = True
) -> CrossValidation:
    """As `cross_validate`, but unguarded: for choices within the training runs.

    Unless `strict`, a sample goes with the stimulus at its middle lag, and all are scored as
    they were predicted.
    """
    design, runs = refitting.design, refitting.runs
    reach, lengths = reach_of(design.bands), [len(run.response) for run in runs]
    showings = showings_of(runs, reach) if design.tracks_repeats else no_repeats(lengths, reach)
    splits = make_splits(runs, showings, folds, by)
    found = _OuterFolds(refitting, splits, strict).predict()
    labels = splits.fold.copy()
    for fold in found:
        labels[fold["left out"]] = -1
    by_run, parts = splits.by_run(labels), found[-1]["parts"]

    def series(part: int | str, scale: OneScale | None = None) -> list[Matrix]:
        merged: list[Matrix] = []
        for run, own in enumerate(by_run):
            held = ((at, fold["rows"].get(f"{part}-{run}")) for at, fold in enumerate(found))
            pieces = {at: piece for at, piece in held if piece is not None}
            merged.append(Merged(pieces, own, len(design.channels), scale))
        return merged

    def merged(count: int, scale: OneScale | None = None) -> Predicted:
        """The prediction, and then its first parts."""
        predictions = [series(part, scale) for part in range(count)]
        return Predicted(design, runs, predictions, [own < 0 for own in by_run], baselines=False)

    noise, fed_back = (CountNoise.typical([fold["noise"][at] for fold in found]) for at in (0, 1))
    predicted = replace(merged(1 + len(parts)), noise=noise)
    if fed_back is not None:
        predicted = replace(predicted, with_history=(series(_HISTORY), fed_back))
    scores, paired = _scored(predicted, parts, refitting)
    del paired.series[2:]
    predicted = unscaled = replace(predicted, predictions=predicted.predictions[:1])
    if strict:
        del paired
        probes = [np.asarray(fold["scale"]) for fold in found]
        predicted = merged(1, OneScale(*np.swapaxes(probes, 0, 1)))
        scaled, paired = _scored(predicted, [], refitting)
        scores = replace(scores, r=scaled.r)
    return CrossValidation(
        **vars(scores),
        folds=splits.names,
        fold_of_sample=by_run,
        paired=paired,
        predicted=predicted,
        unscaled=unscaled,
        rate=float(design.rate),
    )


def _scored(predicted: Predicted, parts: list[str], refitting: Refitting) -> tuple[Scores, Paired]:
    work, memory = refitting.resources.work, refitting.memory
    with scoring_on(refitting.device, memory, work=work) as chosen:
        return predicted.scored(parts, memory, chosen, work)


@dataclass(frozen=True, eq=False)
class _OuterFolds:
    refitting: Refitting
    splits: Splits
    strict: bool

    def training(self, fold: int) -> tuple[Flags, list[Run]]:
        """The samples that a fold trains on, and the runs with only those valid."""
        splits = self.splits
        allowed = splits.training_apart(fold) if self.strict else splits.training(fold)
        return allowed, training_runs(
            self.refitting.runs, splits.by_run(allowed), splits.names[fold]
        )

    def parts(self) -> list[TaskPart]:
        """What each fold trains on, or nothing unless that is whole runs."""
        regressor, bands = contracted(self.refitting.encoder), self.refitting.design.bands
        parts = []
        for fold in range(len(self.splits.names)):
            flags = self.splits.by_run(self.training(fold)[0])
            if any(own.any() != own.all() for own in flags):
                return []
            runs = [run for run, own in enumerate(flags) if own.all()]
            parts.append(TaskPart(regressor, runs, list(range(len(bands)))))
        return parts

    def _shared_fits(self, work: Workspace) -> Sequence[Fit] | None:
        refitting, parts = self.refitting, self.parts()
        designs = (refitting.is_design_of([refitting.runs[at] for at in p.runs]) for p in parts)
        shares = refitting.plan_shared(parts) and all(designs)
        return refitting.fit_shared(work, parts) if shares else None

    def predict(self) -> list[dict[str, Any]]:
        """`predict_fold` of each."""
        refitting, splits = self.refitting, self.splits
        regressor, count = contracted(refitting.encoder), len(splits.names)
        task = refitting.task(self.training(0)[1])
        regressor.check_settings(task.shape.samples)
        settings = splits.fold, splits.origin, splits.gap, splits.whole, self.strict
        with refitting.workspace(regressor.plan_design(task), count, *settings) as work:
            steps = {
                str(at): (at, fit)
                for at, fit in enumerate(self._shared_fits(work) or [None] * count)
            }
            found = refitting.map(work, _STAGE, partial(_OuterFolds.predict_fold, self), steps)
        if work.keeper is None and isinstance(refitting.resources.checkpoint, IfNeeded):
            own = refitting.resources.work.quiet.on_scratch()  # as that folder goes with the job
            for fold in found:
                fold["rows"] = dict(zip(fold["rows"], own.copy("", fold["rows"]), strict=True))
        return found

    def predict_fold(self, step: tuple[int, Fit | None], checkpoint: Checkpoint) -> dict[str, Any]:
        """A fold's predictions of its own "rows" by part and run, and what else its model tells.

        It is fitted here, unless it comes with its fit.
        """
        fold, fit = step
        refitting, splits, runs = self.refitting, self.splits, self.refitting.runs
        allowed, training = self.training(fold)
        model = (
            Model(refitting.design, fit, [])
            if fit
            else refitting.fit(refitting.encoder, training, checkpoint)
        )
        # A fold's intercept is low just where its held-out mean is high, which would give every
        # weak channel a negative score.
        model = replace(model, solution=model.solution.about_zero().without_history(), runs=[])
        held, left_out = splits.fold == fold, np.arange(0)
        if self.strict and splits.showings.tracks:
            own = reach_of(model.design.bands)  # a fold measures its own lags
            same = own == reach_of(refitting.design.bands)
            seeing = splits.showings if same else showings_of(runs, own)
            left_out = np.flatnonzero(seeing.left_out(allowed, held))
            held[left_out] = False
        spaces, work = list(model.design.spaces), refitting.resources.work.quiet
        parts = spaces if model.solution.splits_by_band and len(spaces) > 1 else []
        with scoring_on(refitting.device, refitting.memory, work=work) as device:
            rows = self._rows(model, splits.by_run(held), parts, device, work.on_scratch())
            scale = work.call(prediction_scale, model, runs, device) if self.strict else None
        noise = [model.solution.noise, model.solution.noise_with_history]
        return {"rows": rows, "parts": parts, "scale": scale, "left out": left_out, "noise": noise}

    def _rows(
        self, model: Model, held: list[Flags], parts: list[str], device: Device, work: Workspace
    ) -> dict[str, Matrix]:
        wanted, budget = {}, self.refitting.resources.budget
        kinds: dict[Any, dict[str, Any]] = dict(enumerate({"space": p} for p in [None, *parts]))
        if model.solution.feedback is not None:
            kinds[_HISTORY] = {"history": True}
        for at, (run, flags) in enumerate(zip(self.refitting.runs, held, strict=True)):
            rows = np.flatnonzero(flags)
            for number, options in kinds.items() if len(rows) else ():
                whole = Flattened(model.predict(run, **options, fill_gaps=True, device=device))
                wanted[f"{number}-{at}"] = ChosenRows(ReadAhead(whole, budget), rows)
        # Each is let go of once it is copied, with the samples that it has read ahead.
        batches = [list(wanted)] if work.client is not None else [[name] for name in wanted]
        found: dict[str, Matrix] = {}
        for names in batches:
            found |= zip(names, work.copy("", {n: wanted.pop(n) for n in names}), strict=True)
        return found
