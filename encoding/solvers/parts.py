"""Fits to several parts of one task that share their work, for regressors that can."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from encoding.design.lazy import LazyDesign
from encoding.design.plan import CardTooSmallError, Plan, TooCoarseError
from encoding.design.task import Task
from encoding.solvers.contract import Fit, Regressor
from encoding.solvers.ridge.engine import Ridge
from encoding.solvers.ridge.parts.together import RidgePart, Together
from streams.compute.work import Workspace


@dataclass(frozen=True, eq=False)
class TaskPart:
    """A fit to some of a task's `runs`, or to some of its `bands`."""

    regressor: Regressor
    runs: list[int]
    bands: list[int]


def _together(regressor: Regressor, task: Task, parts: Sequence[TaskPart]) -> Together | None:
    whole, own = regressor.delegate(task), []
    for part in parts:
        ridge = part.regressor.delegate(replace(task, bands=[task.bands[at] for at in part.bands]))
        if not isinstance(ridge, Ridge):
            return None
        own.append(RidgePart(ridge, part.runs, part.bands))
    return Together(whole, task, own) if isinstance(whole, Ridge) and own else None


def plan_parts(regressor: Regressor, task: Task, parts: Sequence[TaskPart]) -> Plan | None:
    """For all the `parts`, or None if they are to be fitted apart."""
    together = _together(regressor, task, parts)
    try:
        plan = together.plan() if together else None
        return plan.within_budget() if plan else None
    except CardTooSmallError:
        return None


def fit_parts(
    regressor: Regressor, task: Task, parts: Sequence[TaskPart], work: Workspace
) -> Sequence[Fit] | None:
    """None if they are to be fitted apart. A fit that lacks runs may lack its intercept too."""
    together, plan = _together(regressor, task, parts), plan_parts(regressor, task, parts)
    if together is None or plan is None:
        return None
    try:
        return together.fit(LazyDesign.survey(task, plan, work, regressor.settings().name, False))
    except TooCoarseError:
        if task.precise:
            raise
    return fit_parts(regressor, replace(task, precise=True), parts, work)
