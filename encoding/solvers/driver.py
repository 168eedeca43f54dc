"""The path of every fit: a plan within the budget, a workspace, one first pass, the regressor."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from encoding.design.lazy import LazyDesign
from encoding.design.plan import CardTooSmallError, Plan, TooCoarseError
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.design.task import Task
from encoding.features.function.traits import digest_or_unique
from encoding.solvers.adapter import Adapter
from encoding.solvers.contract import Fit, PenalisedFit, Regressor
from encoding.solvers.predictor import PredictorFit
from encoding.solvers.ridge.engine import Ridge
from streams.chunked.source import spooled_bytes
from streams.compute.devices import Device
from streams.compute.spool import Spool, spooling
from streams.compute.work import Workspace
from streams.matrices import Flattened, LazyMatrix, Matrix, row_blocks
from streams.storage.cache import compute_on_workers
from streams.storage.fingerprints import code_fingerprint, fingerprint, fingerprint_blocks

T = TypeVar("T")

# About a minute on two cores. Shorter fits are quicker to repeat than to keep.
_CHECKPOINT_ABOVE = 6e12
_CARD_SPEED = 100
_LOG = logging.getLogger("calcarine")


def as_regressor(given: Any, n_bands: int = 1) -> Regressor:
    """Ours, a user's, or scikit-learn's. None is ridge."""
    if given is None:
        return Ridge.usual(n_bands)
    return given if isinstance(given, Regressor) else Adapter(given)


def regressor_of(fit: Fit) -> Regressor:
    """What made a fit. The usual ridge comes without scikit-learn, which is slow to import."""
    settings = fit.settings or fit.settings_from_state()
    if settings.is_lost and not (told := fit.settings_from_state()).is_lost:
        _LOG.warning(
            "The settings of this model's %s are not plain data, so it is refitted as a %s. To use "
            "them, give an instance to cal.load(path, regressor=...).",
            settings.name,
            told.name,
        )
        settings = told
    return as_regressor(None if settings.default else settings.make(), len(fit.bands))


def plan_task(regressor: Regressor, task: Task) -> Plan:
    """How it would be fitted. A fit that the budget cannot hold is refused."""
    plan = _where_it_fits(_plan, regressor, task)
    matrices = (matrix for each in task.inputs for matrix in (*each.features, each.response))
    size = spooled_bytes(
        read
        for each in matrices
        if isinstance(each, LazyMatrix)
        for read in each.origins(0, len(each))
    )
    return replace(plan, chunks=size) if size > Spool(plan.budget).room else plan


def _where_it_fits(job: Callable[[Regressor, Task], T], regressor: Regressor, task: Task) -> T:
    """A card that "auto" chose gives way to the processor if it is too small."""
    device = task.resources.device
    try:
        return job(regressor, task)
    except CardTooSmallError:
        if not device.automatic:
            raise
    _LOG.warning("The processor is used, as %s has too little free memory.", device.name)
    resources = replace(task.resources, device=Device(automatic=True))
    return job(regressor, replace(task, resources=resources))


def _plan(regressor: Regressor, task: Task) -> Plan:
    regressor.check_settings(task.shape.samples)
    return regressor.plan_design(task).within_budget()


def fit_task(regressor: Regressor, task: Task) -> Fit:
    """Fit in float32 where the plan allows it, and again in float64 if that proves too coarse."""
    with spooling(task.resources.budget, task.resources.checkpoint):
        try:
            return _where_it_fits(_fit, regressor, task)
        except TooCoarseError:
            pass  # its traceback holds the first attempt's arrays
        return _where_it_fits(_fit, regressor, replace(task, precise=True))


def fit_penalised(task: Task, shared: bool = False) -> PenalisedFit:
    """By the usual linear regressor, with a penalty for each target or one that is `shared`."""
    fit = fit_task(Ridge.usual(len(task.bands), shared), task)
    assert isinstance(fit, PenalisedFit)
    return fit


def _fit(regressor: Regressor, task: Task) -> Fit:
    plan, settings = _plan(regressor, task), regressor.settings()
    with (
        _workspace(regressor, task, plan) as work,
        task.resources.device.keeping(plan.on_card) as device,
    ):
        task = replace(task, resources=replace(task.resources, device=device))
        fit = _survey_and_fit(regressor, task, replace(plan, device=device), work, settings.name)
    if not isinstance(fit, Fit):
        raise TypeError(
            f"{settings.name}.fit_design returned a {type(fit).__name__}; end it with "
            "`return cal.PredictorFit.of(design, predictor)`"
        )
    return replace(fit, settings=settings)  # type: ignore[type-var]


def _survey_and_fit(
    regressor: Regressor, task: Task, plan: Plan, work: Workspace, name: str
) -> Any:
    compute_on_workers((each for run in task.inputs for each in run.features), work.progress)
    needs = (regressor.scales_features, regressor.tests_every_target)
    design = LazyDesign.survey(task, plan, work, name, *needs)
    design = design if regressor.allows_absent else design.without_absent()
    fits = regressor.fits_no_target or np.any(design.faults == 0)
    return regressor.fit_design(design) if fits else PredictorFit.of(design, None)


def takes_long(operations: float, device: Device) -> bool:
    """Whether so much work is worth a checkpoint."""
    return operations > _CHECKPOINT_ABOVE * (1 if device.is_host else _CARD_SPEED)


def _workspace(regressor: Regressor, task: Task, plan: Plan) -> AbstractContextManager[Workspace]:
    folds = task.folds and [task.folds[0], task.folds[1].train, task.folds[1].test]
    how = [plan.solver, np.dtype(plan.dtype).name, plan.seed, task.earlier.token, task.updatable]
    settings = [task.bands, task.rate, folds, how]
    name = partial(work_name, regressor, task.inputs, task.resources, settings)
    long = takes_long(plan.operations, plan.device)
    return task.resources.workspace(name, long, plan.spills, (TooCoarseError,))


def work_name(
    regressor: Regressor, inputs: Sequence[Inputs], resources: Resources, settings: Any
) -> str:
    """A hash of all that a job's steps depend on."""
    content = resources.work.run("Checking inputs", _fingerprint, [(each,) for each in inputs])
    own = regressor.settings()
    recipe = digest_or_unique(own.given or (own.name, own.values))
    return fingerprint(content, recipe, settings, code_fingerprint("streams", "encoding"))


def content_of(matrix: Matrix) -> list[Any]:
    known = matrix.source.fingerprint() if isinstance(matrix, Flattened) else None
    return [matrix.shape, known or fingerprint_blocks(row_blocks(matrix))]


def _fingerprint(inputs: Inputs) -> str:
    matrices = [content_of(matrix) for matrix in (*inputs.features, inputs.response)]
    cleaning = inputs.group, inputs.valid, inputs.nuisance, inputs.standardize
    return fingerprint(matrices, inputs.kind, *cleaning, inputs.shown and inputs.shown.declared)
