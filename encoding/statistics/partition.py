"""What each feature space explains that the others do not, and what they share."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.defaults.completion import announce
from encoding.design.bands import reach_of
from encoding.design.recipe import Design, as_runs
from encoding.design.resources import Checkpoint
from encoding.encoder import Encoder, contracted, plan_of, setting_of
from encoding.holdout.record import none_seen, trained_on
from encoding.holdout.recordings import all_stretches, refuse_seen
from encoding.model import records_of
from encoding.results import Maps, Quantities, Result, of_space
from encoding.scorer import Scorer, refuse_seen_stimuli
from encoding.scores import Scores, score, scoring_on
from encoding.solvers.contract import Fit
from encoding.solvers.parts import TaskPart
from encoding.statistics.refitting import Refitting, checked_encoder
from streams.channels import Channels
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.spool import spooled
from streams.compute.stages import JobPlan, Stage, planned_by
from streams.errors import InputError
from streams.matrices import Flags
from streams.run import Run

_STAGE = "Fitting subsets"
MOST_SPACES = 5
Subset = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Partition(Result):
    """Held-out R² as a Venn diagram. Subsets are tuples of names, in the encoder's order.

    Attributes
    ----------
    r2 : Of a model fitted on each subset of the feature spaces.
    parts : What each subset's spaces all explain, and no other does. They add up to `scores.r2`.
    scores : Of the model with every space, including its `r2_by_space`.
    """

    r2: dict[Subset, NDArray[np.float64]]
    parts: dict[Subset, NDArray[np.float64]]
    scores: Scores

    @property
    def channels(self) -> Channels:
        return self.scores.channels

    @property
    def unique(self) -> dict[str, NDArray[np.float64]]:
        """What the model loses without each space."""
        return {subset[0]: part for subset, part in self.parts.items() if len(subset) == 1}

    @property
    def shared(self) -> dict[Subset, NDArray[np.float64]]:
        return {subset: part for subset, part in self.parts.items() if len(subset) > 1}

    def _named_parts(self) -> dict[str, NDArray[np.float64]]:
        unique = {f"unique_{name}": part for name, part in self.unique.items()}
        return unique | {f"shared_{'+'.join(key)}": part for key, part in self.shared.items()}

    @property
    def maps(self) -> Maps:
        return self.scores.maps | self._named_parts()

    @property
    def quantities(self) -> Quantities:
        unique = {f"unique_{name}": of_space("unique", name) for name in self.unique}
        shared = {f"shared_{key}": of_space("shared", key) for key in map("+".join, self.shared)}
        return {**self.scores.quantities, **unique, **shared}

    def __repr__(self) -> str:
        scored = np.isfinite(self.scores.r2)
        parts = self._named_parts() if scored.any() else {}
        means = ", ".join(f"{name} {part[scored].mean():.3f}" for name, part in parts.items())
        return f"Partition(mean R²: {means})"


def _subsets(encoder: Encoder, train: list[Run], test: list[Run]) -> list[Subset]:
    """The smallest first, if the job can be done."""
    if not 2 <= (count := len(checked_encoder(encoder).features)) <= MOST_SPACES:
        raise InputError(
            f"variance is partitioned among 2 to {MOST_SPACES} feature spaces, not {count}, "
            "as each subset needs a fit; for more, see `model.score(runs).r2_by_space`"
        )
    harm = "the parts would not be held-out; keep `train` and `test` apart"
    refuse_seen(test, all_stretches(train), "model", harm)
    refuse_seen_stimuli(encoder.features, test)
    return [each for size in range(count) for each in combinations(encoder.features, size + 1)]


@spooled
def _plan(encoder: Encoder, train: Any, test: Any, device: Any, memory: Any) -> JobPlan:
    train, test = as_runs(train), as_runs(test)
    _subsets(encoder, train, test)
    refitting = Refitting.of(encoder, train, test, device, memory, planning=True)
    return refitting.job_plan(subset_stage(refitting))


def subset_stage(refitting: Refitting) -> Stage:
    """What fitting every subset would take."""
    subsets = _subsets(refitting.encoder, refitting.runs, refitting.test)
    parts = _parts(refitting, subsets)
    fits = [
        plan_of(_restricted(refitting.encoder, each), refitting.task(refitting.runs, each))
        for each in subsets
    ]
    return refitting.stage(_STAGE, fits, parts)


def _parts(refitting: Refitting, subsets: list[Subset]) -> list[TaskPart]:
    encoder, runs = refitting.encoder, list(range(len(refitting.runs)))
    places = [list(map(refitting.design.space_index, each)) for each in subsets]
    pairs = zip(subsets, places, strict=True)
    return [TaskPart(contracted(_restricted(encoder, each)), runs, own) for each, own in pairs]


@planned_by(_plan)
@spooled
def partition_variance(
    encoder: Encoder,
    train: Run | Sequence[Run],
    test: Run | Sequence[Run],
    *,
    device: str | Device | None = None,
    memory: str | float | None = None,
    checkpoint: Checkpoint = None,
    progress: Progress | None = None,
) -> Partition:
    """Fit every subset of 2 to 5 feature spaces on `train`, and split the R² on `test`.

    The settings are `Encoder.fit`'s. A step is a subset, which a cluster's workers share.
    """
    train, test = as_runs(train), as_runs(test)
    subsets = _subsets(encoder, train, test)
    refitting = Refitting.of(encoder, train, test, device, memory, checkpoint, progress)
    design, names = refitting.design, subsets[-1]
    announce(design)
    # All are scored on the samples that are new to the full model.
    seen, task = none_seen(test), refitting.task(refitting.runs)
    if design.tracks_repeats:
        records = records_of(refitting.runs, task.inputs)
        seen = trained_on(refitting.test, records, reach_of(design.bands))
    order = subsets[::-1]  # the largest first
    (regressor := contracted(encoder)).check_settings(task.shape.samples)
    with refitting.workspace(regressor.plan_design(task), len(subsets) // 2, seen) as work:
        shared = refitting.fit_shared(work, _parts(refitting, order))
        fits: Sequence[Fit | None] = shared if shared else [None for _ in order]
        steps = {str(at): each for at, each in enumerate(zip(order, fits, strict=True))}
        found = refitting.map(work, _STAGE, partial(_scored, refitting, seen), steps)
    scores = Scores(channels=design.channels, **found[0])
    r2 = {subset: each["r2"] for subset, each in zip(order, found, strict=True)}
    # What the model loses without a subset is the sum of the parts that lie wholly inside it.
    parts: dict[Subset, NDArray[np.float64]] = {}
    for subset in subsets:
        lost = r2[names] - r2.get(tuple(name for name in names if name not in subset), 0)
        parts[subset] = lost - sum(part for key, part in parts.items() if set(key) < set(subset))
    return Partition({subset: r2[subset] for subset in subsets}, parts, scores)


def _scored(
    refitting: Refitting, seen: list[Flags], step: tuple[Subset, Fit | None], checkpoint: Checkpoint
) -> dict[str, Any]:
    """The fields of a subset's Scores. It is fitted here, unless it comes with its fit."""
    (subset, fit), design = step, refitting.design
    if fit is None:
        encoder = _restricted(_settled(refitting.encoder, design), subset)
        scorer = Scorer.of(refitting.fit(encoder, refitting.runs, checkpoint))
    else:
        scorer = Scorer(replace(design, spaces={n: design.spaces[n] for n in subset}), fit, [])
    whole = len(subset) == len(refitting.design.spaces) and scorer.solution.splits_by_band
    parts, work, memory = list(subset) if whole else [], refitting.resources.work, refitting.memory
    with scoring_on(refitting.device, memory, work=work) as device:
        options: dict[str, Any] = {"repeats": "apart", "device": device, "work": work}
        predicted = replace(scorer.predicted(refitting.test, parts=parts, **options), seen=seen)
        paired = predicted.paired(memory, device, work)
        scores = score(paired, scorer.design.channels, parts, device, work)
    return {name: value for name, value in vars(scores).items() if name != "channels"}


def _settled(encoder: Encoder, design: Design) -> Encoder:
    """With the lags and the cleaning that were measured, as R² compares only under the same."""
    settled = copy(encoder)
    settled.lags = {name: space.lags for name, space in design.spaces.items()}
    settled.cleaning = design.cleaning
    return settled


def _restricted(encoder: Encoder, names: Subset) -> Encoder:
    smaller = copy(encoder)
    smaller.features = {name: encoder.features[name] for name in names}
    if isinstance(encoder.lags, Mapping):
        smaller.lags = {name: encoder.lags[name] for name in names}
    if setting_of(encoder, "bands") is not None:
        smaller.regressor = copy(encoder.regressor).set_params(bands=None)
    return smaller
