"""The Gaussian readout as a Regressor: find the fields, then fit ridge through each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.recording import Recording
from encoding.design.scaling import feature_statistics
from encoding.design.task import Task
from encoding.solvers.contract import Fit, Regressor
from encoding.solvers.predictor import PredictorFit
from encoding.solvers.readout.fields import LEVEL_OF_SITE, candidate_fields
from encoding.solvers.readout.fit import Group, Readout, ReadoutFit
from encoding.solvers.readout.pooling import PooledFeatures, Pooler
from encoding.solvers.readout.search import (
    DIRECTIONS,
    MOST_FIELDS,
    MOST_SAMPLES,
    PIECE,
    find_fields,
    layers_of,
)
from encoding.solvers.ridge.engine import Ridge
from encoding.solvers.ridge.planning import EXACT_LIMIT
from encoding.solvers.ridge.solution import Solution
from streams.cleaning import summarize
from streams.compute.devices import Device
from streams.matrices import Indices, Matrix, Values, copy_to_memory
from streams.sources import spans

# For the plan's time: a field keeps about this share of the columns.
_USUAL_WIDTH = 0.3
_WEIGHTS_A_STEP = 2**23


@dataclass(frozen=True)
class GaussianReadout(Regressor):
    """Ridge on a network's maps, in which each channel finds its own place and size.

    It is what an Encoder takes for a `Network` that has no `field`. A channel's weights have a
    Gaussian envelope, and are smooth within it. Its field is the one under which its training
    responses are likeliest, and its penalty is chosen on held-out runs. With several feature
    spaces, each channel also weighs those, as in banded ridge.

    `receptive_fields(model)` gives each channel's `x`, `y` and `size`.
    """

    is_linear = allows_absent = fits_no_target = reads_maps = True

    def plan_design(self, task: Task) -> Plan:
        plan = Ridge.usual(len(task.bands)).plan_design(task)
        if not _has_places(task):
            return plan
        shape, n_fields = task.shape, len(candidate_fields(1.0))
        samples = min(shape.samples, MOST_SAMPLES)
        size = min(samples, DIRECTIONS)
        searching = samples * (samples + 2 * size) * shape.columns + 10.0 * samples**3
        searching += size**2 * (6 * shape.columns + n_fields * (10 * size + 2 * shape.targets))
        fitting = plan.operations * min(MOST_FIELDS, shape.targets) * _USUAL_WIDTH
        widths = [layer.width * band.n_terms for band in task.bands for layer in layers_of(band)]
        held = size * (shape.columns + 3 * max(widths))
        held += (len(LEVEL_OF_SITE) + 20 + 18 * len(widths)) * size**2
        held += 5 * min(PIECE, samples * shape.columns) + 5 * samples**2
        held += shape.targets * (8 * size + 8 * n_fields) + 8 * samples * min(shape.targets, 2048)
        weights = shape.targets * shape.columns  # at most, as fields pool them
        copies = shape.new_samples * (shape.features + shape.targets)
        kept = task.dtype.itemsize * (weights + copies) + plan.disk
        working = plan.memory if plan.spills else plan.memory - plan.disk
        memory = max(4 * held, working, 24 * min(weights, _WEIGHTS_A_STEP))
        spills = plan.spills or memory + kept > plan.budget
        return Plan.of(
            task,
            "readout",
            [Step("Finding fields", searching), Step("Fitting", fitting)],
            memory if spills else memory + kept,
            method="ridge through each channel's Gaussian field",
            working=max(4 * held, plan.on_card),
            disk=kept,
            spills=spills,
            keeps=("features", "responses"),
            remedy="or use fewer layers or lags, or regressor=RidgeCV()",
        )

    def fit_design(self, design: LazyDesign) -> Fit:
        ridge = Ridge.usual(len(design.bands))
        if not _has_places(design.task):
            return ridge.fit_design(design)
        if design.faults.all():
            return PredictorFit.of(design, None)
        (found,) = design.work.map("Finding fields", find_fields, {"all": (design,)})
        group_of, fields, matrices = found
        fitted = np.flatnonzero(design.faults == 0)
        groups, figures = [], np.empty((3, len(fitted)))
        band_weights = np.empty((len(fitted), len(design.bands)))
        units, means = _units(design), (design.resources.device, design.dtype)
        for number, own in enumerate(matrices):
            targets, poolings = np.flatnonzero(group_of == number), _by_band(design, own)
            channels = fitted[targets]
            solution = _fit_through(poolings, ridge, design, channels)
            blocks = spans(0, len(targets), max(1, _WEIGHTS_A_STEP // design.shape[1]))
            parts = [targets[slice(*block)] for block in blocks]
            steps = {str(part[0]): (solution, units, fitted[part], *means) for part in parts}
            weights = design.work.quiet.map("Fitting", _weights, steps)
            groups += [Group(*each, poolings) for each in zip(parts, weights, strict=True)]
            figures[:, targets] = np.array([solution.intercept, solution.alpha, solution.cv_r2])[
                :, channels
            ]
            band_weights[targets] = solution.band_weights[channels]
        own_fields = np.asarray(fields)[group_of].T
        x, y, size = np.where(np.isfinite(own_fields[2]), own_fields, np.nan)
        intercept, alpha, cv_r2 = figures
        readout = Readout(groups, intercept, alpha, cv_r2, x, y, size, band_weights)
        fit: PredictorFit = ReadoutFit.of(design, readout)
        # As with ridge, a fit too large to be exact keeps nothing of its runs.
        small = min(design.shape) <= EXACT_LIMIT
        return fit.taking_runs(design, "", with_samples=True) if small else fit


def _has_places(task: Task) -> bool:
    return any(layer.cells > 1 for band in task.bands for layer in band.maps)


def _by_band(design: LazyDesign, matrices: list[Any]) -> list[list[Matrix]]:
    each: Iterator[Matrix] = map(np.asarray, matrices)
    found = [list(islice(each, len(layers_of(band)))) for band in design.bands]
    return [own if band.maps else [] for band, own in zip(design.bands, found, strict=True)]


def _fit_through(
    poolings: list[list[Matrix]], ridge: Ridge, design: LazyDesign, channels: Indices
) -> Solution:
    """Ridge for some `channels` on the pooled features, with the design's own folds."""
    pairs = zip(design.bands, poolings, strict=True)
    poolers = [Pooler(band.maps, own) if own else None for band, own in pairs]
    bands = [
        replace(band, width=pooler.width, maps=(), scaling="together") if pooler else band
        for band, pooler in zip(design.bands, poolers, strict=True)
    ]
    task = replace(design.task, bands=bands, updatable=False)
    plan = ridge.plan_design(task).within_budget()
    size = task.dtype.itemsize * task.shape.samples * task.shape.features
    room = min(plan.budget - max(plan.memory, design.plan.memory), plan.budget // 4)
    held = size < room and design.work.client is None
    recordings = [_pooled(each, poolers, held, design) for each in design.recordings]
    centres, scales, _ = feature_statistics(bands, recordings, fit_intercept=True)
    faults = np.ones_like(design.faults)  # the other channels are left out as if constant
    faults[channels] = 0
    pooled = replace(design, bands=bands, recordings=recordings, centres=centres, scales=scales)
    return ridge.fit_design(replace(pooled, faults=faults, task=task, plan=plan))


def _pooled(
    recording: Recording, poolers: list[Pooler | None], held: bool, design: LazyDesign
) -> Recording:
    features, summaries = list(recording.features), list(recording.feature_summaries)
    for index, pooler in enumerate(poolers):
        if pooler:
            pooled = PooledFeatures(features[index], pooler)
            features[index] = copy_to_memory(pooled) if held else pooled
            measure = partial(summarize, device=design.resources.device)
            summaries[index] = design.work.call(measure, features[index])
    return replace(recording, features=features, feature_summaries=summaries)


def _units(design: LazyDesign) -> list[Values]:
    """What the design divides each band's pooled columns by. A map's all have one scale."""
    scales = (np.nan_to_num(each, posinf=0) for each in design.scales)
    pairs = zip(design.bands, scales, strict=True)
    return [own.max(keepdims=True) if band.maps else own for band, own in pairs]


def _weights(
    solution: Solution, units: list[Values], channels: Indices, device: Device, dtype: Any
) -> list[Matrix]:
    """Each band's (channels, pooled columns), for features in these `units`."""
    found = (solution.weights(at, channels, device) * own[:, None] for at, own in enumerate(units))
    return [np.ascontiguousarray(each.reshape(-1, len(channels)).T, dtype) for each in found]
