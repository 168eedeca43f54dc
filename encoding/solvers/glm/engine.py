"""A GLM's plan and its steps: one for the covariance of X, then one for each batch of units."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.survey import FAULTS
from encoding.design.task import Task
from encoding.solvers.feedback import Feedback
from encoding.solvers.glm.descent import MEMORY
from encoding.solvers.glm.fit import CountFit, Rates
from encoding.solvers.glm.metric import MOST_DECOMPOSED, MOST_OWN, spectrum_of
from encoding.solvers.glm.population import fit_batch
from encoding.solvers.glm.samples import MOST_FOLDS, bytes_a_sample
from encoding.solvers.glm.settings import GLMSettings
from encoding.solvers.noise import refuse_cleaned
from encoding.solvers.predictor import PredictorFit
from streams.errors import InputError
from streams.sources import spans

_COVARIANCE, _FITTING = "Summing products", "Fitting units"
# A batch's drives fit the processor's cache, and are enough for fast matrix products.
_ROWS, _FEWEST_ROWS, _UNITS, _UNITS_ON_CARD = 2048, 128, 128, 1024
# A smaller fit, in samples x weights x units, is quick enough in float64.
_SMALL = 2e8
# Passes that a fit and a search usually take.
_PASSES, _SEARCH_PASSES = 8, 15


@dataclass(frozen=True)
class _Sizes:
    """How many units and rows to take at a time, and the bytes that this needs at least."""

    units: int
    rows: int
    working: int
    holding: int
    """Bytes more, for samples that are held and so not built again at every pass."""
    dtype: np.dtype[Any]


def _sizes(task: Task, settings: GLMSettings) -> _Sizes:
    shape, device = task.shape, task.resources.device
    groups = len({each.group for each in task.inputs})
    layout = settings.layout(groups, shape.columns, shape.targets)
    small = shape.samples * layout.size * shape.targets < _SMALL
    unpenalised = settings.alphas is not None and settings.alphas[0] == 0
    dtype = np.dtype(np.float64 if task.precise or small or unpenalised else np.float32)
    folds = min(len(shape.folds), MOST_FOLDS) if settings.holds_out else 1
    longest = max(len(each.response) for each in task.inputs)
    reach = max(
        len(each) for each in (settings.history, settings.coupling, [()]) if each is not None
    )
    decomposed = shape.columns if shape.columns <= MOST_DECOMPOSED else 0
    own = layout.size**2 * (layout.size <= MOST_OWN or layout.n_coupling > 0)
    fixed = 32 * (decomposed**2 + own) + 24 * shape.targets * layout.size + 8 * shape.samples
    a_unit = 8 * (4 * MEMORY + 20) * folds * layout.size + 4 * dtype.itemsize * own

    def a_sample(units: int) -> int:
        return bytes_a_sample(layout.n_shared, units, layout.n_history, dtype.itemsize)

    def needed(units: int, rows: int) -> int:
        lagged = (shape.targets if layout.n_coupling else units) * (2 + reach // 64) * (reach > 1)
        drives = dtype.itemsize * (8 * folds * units + lagged) + 40 * units
        return fixed + units * a_unit + rows * (3 * a_sample(units) + drives)

    budget = task.resources.budget - task.held
    room = budget if device.is_host else min(budget, device.room // 2)
    units, client = _UNITS if device.is_host else _UNITS_ON_CARD, task.resources.client
    workers = 1 if client is None else max(1, sum(client.nthreads().values()))
    units = min(units, math.ceil(shape.targets / workers))
    rows = min(longest, max(_ROWS, device.tile(0) // (folds * units + layout.n_shared)))
    while needed(units, rows) > 0.6 * room and (units > 1 or rows > _FEWEST_ROWS):
        if units == 1 or (
            rows > _FEWEST_ROWS
            and needed(units, 0) - fixed < needed(units, rows) - needed(units, 0)
        ):
            rows = max(rows // 2, _FEWEST_ROWS)
        else:
            units = math.ceil(units / 2)
    units = math.ceil(shape.targets / math.ceil(shape.targets / units))
    # What is held lies on the card, if there is one.
    spare = (0.7 * budget if device.is_host else 0.5 * device.room) - needed(units, rows)
    length = sum(len(each.response) for each in task.inputs)
    holding = int(np.clip(spare, 0, length * a_sample(units)))
    return _Sizes(units, rows, needed(units, rows), holding, dtype)


def plan(task: Task, settings: GLMSettings) -> Plan:
    for each in task.inputs:
        refuse_cleaned(each.name, each.nuisance, each.standardize)
    shape, sizes, family = task.shape, _sizes(task, settings), settings.family
    whole = settings.layout(1, shape.columns, shape.targets)
    models = {1 + shape.columns, 1 + shape.columns + whole.n_history, whole.size}
    passes = _PASSES + _SEARCH_PASSES * (MOST_FOLDS - 1) * settings.holds_out
    each_unit = sum(passes * (4 * size + 200) for size in models) + whole.size**2 * bool(
        whole.n_coupling
    )
    steps = [
        Step(
            _COVARIANCE, float(shape.samples * shape.columns * min(shape.columns, MOST_DECOMPOSED))
        ),
        Step(_FITTING, float(shape.samples * shape.targets * each_unit)),
    ]
    details = {"batches": f"{sizes.units:,} of the {shape.targets:,} units at a time"}
    for name, basis in (("history", settings.history), ("coupling", settings.coupling)):
        if basis is not None:
            details[name] = f"{len(basis):,} lags on {basis.shape[1]} raised cosines"
    on_host = sizes.holding if task.resources.device.is_host else 0
    return Plan.of(
        task,
        "PoissonGLM",
        steps,
        task.held + sizes.working + on_host,
        dtype=sizes.dtype,
        working=sizes.working + sizes.holding,
        method=f"{family.noise.replace('_', ' ')} noise, {family.link} link",
        remedy="or use fewer features or lags" + ", or couple fewer units" * bool(whole.n_coupling),
        details=details,
    )


def fit(design: LazyDesign, settings: GLMSettings) -> PredictorFit:
    if design.faults.all():
        none, weights = np.zeros(0), np.zeros((0, design.shape[1]))
        plain = PredictorFit.of(
            design, Rates(settings.family, weights, none, none[:, None], none, none, none)
        )
        return CountFit(**vars(plain), family=settings.family, days=[])
    if settings.holds_out and not len(design.folds):
        raise InputError(
            "no samples can be held out to choose a penalty; give more data, or one penalty in "
            "`alphas` and no `coupling`"
        )
    sizes, channels = _sizes(design.task, settings), np.flatnonzero(design.faults == 0)
    (spectrum,) = design.work.map(_COVARIANCE, spectrum_of, {"all": (design, sizes.rows)})
    steps = {
        f"{first}-{last}": (
            design,
            settings,
            spectrum,
            slice(first, last),
            sizes.rows,
            sizes.holding,
        )
        for first, last in spans(0, len(channels), sizes.units)
    }
    batches = design.work.map(_FITTING, fit_batch, steps)
    found = {name: np.concatenate([np.asarray(b[name]) for b in batches]) for name in batches[0]}
    kept, faults = ~found["diverged"], design.faults.copy()
    faults[channels[~kept]] = FAULTS.index("diverging")
    layout = settings.layout(design.groups.max() + 1, design.shape[1], len(channels))

    def rates(weights: NDArray[Any], dispersion: NDArray[Any]) -> Rates:
        family, number, silent = settings.family, found["number"], found["spikes"] == 0
        # A day without a spike is taken to have had half of one, so that another is not impossible.
        baselines = np.where(
            silent, family.drive_for(0.5 / number.clip(1)), weights[:, layout.baselines]
        )
        level = family.drive_for(np.average(family.expected(baselines), axis=1, weights=number))
        baselines = np.where(number > 0, baselines, level[:, None])
        arrays = (
            weights[:, layout.stimulus],
            level,
            baselines,
            found["alpha"],
            found["cv_r2"],
            dispersion,
        )
        return Rates(family, *(each[kept] for each in arrays))

    alone = rates(found["alone"], found["alone_dispersion"])
    plain = PredictorFit.of(replace(design, faults=faults), alone)
    days = sorted({each.group for each in design.recordings})
    fitted = CountFit(**vars(plain), family=settings.family, days=days)
    if settings.history is None:
        return fitted
    weights = np.where(kept[:, None], found["whole"], 0)
    feedback = Feedback(
        channels, design.level, found["most"], settings.history, weights[:, layout.history]
    )
    if settings.coupling is not None:
        feedback = replace(
            feedback,
            coupling_basis=settings.coupling,
            coupling=weights[:, layout.coupling].reshape(len(channels), -1, len(channels)),
            statistic=np.where(kept[:, None], found["statistic"], np.nan),
        )
    return replace(fitted, whole=rates(found["whole"], found["dispersion"]), filters=feedback)
