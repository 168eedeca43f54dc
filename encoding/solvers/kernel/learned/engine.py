"""A fit with learned kernels, from start to finish: learn, fit kernels and ridge, and blend."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.scaling import all_scaled, feature_statistics
from encoding.design.task import Earlier, Task
from encoding.holdout.folds import Folds
from encoding.solvers.kernel import engine
from encoding.solvers.kernel.function import Kernel
from encoding.solvers.kernel.learned.fit import KernelBlend
from encoding.solvers.kernel.learned.learning import Learning, costs, learn
from encoding.solvers.kernel.learned.sample import held_out_folds, together
from encoding.solvers.kernel.learned.search import MOST_KERNELS
from encoding.solvers.kernel.learned.terms import LearnedKernel, LearnedKernelFit
from encoding.solvers.kernel.nystrom.direct import Sums
from encoding.solvers.predictor import PredictorFit
from encoding.solvers.ridge.engine import Ridge
from encoding.solvers.ridge.solution import Solution
from streams.compute.memory import OutOfMemoryError
from streams.matrices import Values

_LEARNING = "Learning the kernel"
_TYPICAL_CENTRES = 1000
_QUICK, _AMPLE_SAMPLES = 1e12, 100_000  # operations, and samples
_CHEAP = 2e11
_FLATTERED = 0.2
# In standard errors: a lead that is beyond doubt, and what the search's own choices add to one.
_CERTAIN, _LUCK = 3, 0.5
_SLIGHT = 0.1  # a share that is not worth predicting


def _ridge(task: Task, search: engine.Search) -> Ridge:
    usual, given = Ridge.usual(len(task.bands)), search.penalties
    penalties = replace(usual.penalties, alphas=given.alphas, fit_intercept=given.fit_intercept)
    return replace(usual, penalties=penalties)


def _members(task: Task) -> tuple[list[Earlier], Earlier]:
    """What each kernel's fit holds of earlier runs, and what ridge does."""
    if not isinstance(before := task.earlier.state, KernelBlend):
        return [task.earlier] * MOST_KERNELS, task.earlier
    shown = task.earlier.shown
    *kernels, ridge = (replace(f.earlier, shown=shown) for f in (*before.kernels, before.ridge))
    return kernels, ridge


def _continuing(search: engine.Search, earlier: Earlier) -> engine.Search:
    if earlier.predictor is None:
        return search
    centres, summed = len(earlier.predictor.centres), isinstance(earlier.state, Sums)
    return replace(search, n_centres=centres, summed=summed)


def _with_centres(search: engine.Search, task: Task, enough: int | None) -> engine.Search:
    """With no more centres than are `enough` or else cheap, if the number is ours to choose."""
    usual = search.centres(task.shape)
    if search.n_centres or not enough or usual == task.shape.samples:
        return search
    counts = np.arange(0, usual, 100.0)
    cheap = counts[engine.direct_operations(task.shape, counts) <= _CHEAP].max()
    return replace(search, n_centres=min(max(enough, int(cheap)), usual))


def plan(task: Task, search: engine.Search, seed: int) -> Plan:
    """The memory is for as many kernels and centres as there may be, and the time for one kernel
    with a typical number."""
    shape, budget = task.shape, task.resources.budget
    (earlier, *others), for_ridge = _members(task)
    own, search = replace(task, earlier=earlier), _continuing(search, earlier)
    operations, learning = costs(shape, search.n_centres, task.dtype.itemsize)
    if earlier.predictor is not None:
        operations, learning = 0, 0
    ridge = _ridge(task, search).plan_design(replace(task, earlier=for_ridge))
    try:
        most = search.plan(own, seed)
    except OutOfMemoryError:
        if (needed := max(learning + task.held, ridge.memory)) <= budget:
            raise
        roomier = replace(task, resources=replace(task.resources, budget=needed))
        return replace(plan(roomier, search, seed), budget=budget)  # to be refused as a whole
    usual = _with_centres(search, task, _TYPICAL_CENTRES).plan(own, seed)
    steps = defaultdict(float, {_LEARNING: operations} if operations else {})
    for step in (*usual.steps, *ridge.steps):
        steps[step.name] += step.operations
    # What each fit keeps is still held while the next is made.
    exact = most.solver == "exact"
    kept = ridge.disk + most.disk * (1 + min(len(others), shape.targets - 1))
    second = 8 * shape.samples * (shape.samples + shape.columns) * exact  # a term's matrix and view
    alone = [each.memory - each.disk * (not each.spills) for each in (most, ridge)]
    memory = max(learning + task.held, min(alone[0] + second, budget), *alone)
    spills = most.spills or ridge.spills or memory + kept > budget
    return replace(
        usual,
        method=f"{usual.method}, and ridge"
        if exact or search.n_centres
        else "KernelRidgeCV, and ridge",
        steps=[Step(*each) for each in steps.items()],
        memory=memory + kept * (not spills),
        working=max(most.on_card, ridge.on_card, learning),
        disk=kept,
        spills=spills,
        keeps=tuple(dict.fromkeys((*most.keeps, *ridge.keeps))),
        remedy='or use fewer `n_centers`, or a fixed kernel such as gamma="scale"',
    )


def fit(design: LazyDesign, family: Kernel, search: engine.Search) -> KernelBlend:
    """With kernels that have the name, `degree` and `coef0` of `family`."""
    task, design = design.task, replace(design, origins=None)
    if isinstance(before := task.earlier.state, KernelBlend):
        learning = before.learning
    else:
        step = (design, task.shape, family, search.n_centres, search.penalties.alphas)
        (learning,) = design.work.map(_LEARNING, learn, {"all": step})
    learning = replace(learning, kernels=[each.in_memory() for each in learning.kernels])
    for_kernels, for_ridge = _members(task)
    search = _with_centres(search, task, learning.centres)
    jobs = [_kernel_job(design, search, each) for each in for_kernels[: len(learning.kernels)]]
    # The folds that directions came from would flatter them. The iterative solver scores a fifth.
    iterates = any(own.plan.solver == "iterative" for own, _ in jobs)
    folds = design.folds
    if iterates or any(each.has_directions for each in learning.kernels):
        folds = held_out_folds(design, learning.seen)
    kernels = [
        _fit_kernel(own, together(folds) if iterates else folds, kernel, settings)
        for (own, settings), kernel in zip(jobs, learning.kernels, strict=True)
    ]
    ridge = _fit_ridge(design, search, for_ridge, learning, folds)
    scores = np.nan_to_num([each.cv_r2 for each in kernels], nan=-np.inf)
    share = kernel_shares(scores.max(axis=0) - ridge.cv_r2, learning.noise, learning.doubt)
    if len(folds) < len(design.folds) and np.any(share[design.faults == 0] < 1):
        del ridge
        ridge = _fit_ridge(design, search, for_ridge, learning, design.folds)
    return KernelBlend(kernels, ridge, scores.argmax(axis=0), share, learning)


def _after(design: LazyDesign, earlier: Earlier) -> LazyDesign:
    """With the earlier runs as one of the fits holds them."""
    runs = earlier.recordings + design.recordings[len(earlier.recordings) :]
    return replace(design, recordings=runs, task=replace(design.task, earlier=earlier))


def _kernel_job(
    design: LazyDesign, search: engine.Search, earlier: Earlier
) -> tuple[LazyDesign, engine.Search]:
    design, search = _after(design, earlier), _continuing(search, earlier)
    own = search.plan(design.task, design.plan.seed)
    if not set(own.keeps) <= set(design.plan.keeps):  # no copies were made to keep
        own = replace(own, keeps=(), solver="direct")
    return replace(design, plan=own), search


def _fit_kernel(
    design: LazyDesign, folds: Folds, kernel: LearnedKernel, search: engine.Search
) -> PredictorFit:
    """Scored on the held-out `folds`.

    Few samples choose penalties badly, so a quick fit chooses them again on every fold. Those
    stand unless they are much lower, which shows that the other folds flatter the directions.
    """
    found = engine.fit(replace(design, folds=folds), kernel, search)
    scored = vars(found.regressor)
    quick = design.plan.solver != "iterative" and design.plan.operations < _QUICK
    if quick and len(folds) < len(design.folds) and design.shape[0] < _AMPLE_SAMPLES:
        again = engine.fit(design, kernel, search)
        ratios = (vars(again.regressor)["alpha"] / scored["alpha"])[design.faults == 0]
        found = again if np.median(ratios) > _FLATTERED else found
    fields = vars(found.regressor) | {"cv_r2": scored["cv_r2"]}
    return replace(found, regressor=LearnedKernelFit(**fields))


def _fit_ridge(
    design: LazyDesign, search: engine.Search, earlier: Earlier, learning: Learning, folds: Folds
) -> Solution:
    design = _after(design, earlier)
    bands = all_scaled(design.task.bands) if learning.scales_ridge else design.task.bands
    task, ridge = replace(design.task, bands=bands), _ridge(design.task, search)
    centres, scales, _ = feature_statistics(bands, design.recordings, fit_intercept=True)
    design = replace(design, bands=bands, centres=centres, scales=scales, task=task, folds=folds)
    return ridge.fit_design(replace(design, plan=ridge.plan_design(task)))


def kernel_shares(leads: Values, noise: float, doubt: float) -> Values:
    """The chance that each target's kernel is better than ridge, from its lead in held-out R².

    One target's lead is noisy. Unless it is beyond doubt, it is drawn towards the mean lead by as
    much of the leads' variance as `noise` explains. `doubt` is that mean's standard error.
    """
    if not (known := np.isfinite(leads)).any():
        return np.zeros(len(leads))
    mean, variance = leads[known].mean(), leads[known].var()
    trust = 1 - noise**2 / variance if variance > noise**2 else 0.0
    leads, error = np.where(known, leads, 0), max(np.sqrt(doubt**2 + trust * noise**2), 1e-12)
    chance = ndtr((mean + trust * (leads - mean)) / error - _LUCK)
    chance = np.where(np.abs(leads) > _CERTAIN * np.hypot(noise, doubt), leads > 0, chance)
    return np.where(np.abs(chance - 0.5) > 0.5 - _SLIGHT, chance.round(), chance) * known
