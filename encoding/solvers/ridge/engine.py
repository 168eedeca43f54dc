"""A fit from start to finish. Arrays and streams, ridge and banded ridge all come through here."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.recording import Inputs, Recording
from encoding.design.resources import Resources, workspace
from encoding.design.scaling import feature_statistics, with_reach
from encoding.design.survey import default_folds, find_faults, survey_runs, with_copies
from encoding.holdout import format_1
from encoding.holdout.folds import BLOCKS, MOST_FOLDS, Folds, by_run, holds_out_runs
from encoding.holdout.shown import Shown
from encoding.solvers.ridge.conditioning import TooCoarseError, precise_enough
from encoding.solvers.ridge.plan import Plan, Shape
from encoding.solvers.ridge.planning import make_plan
from encoding.solvers.ridge.problem import Penalties, Problem, has_mixed_units
from encoding.solvers.ridge.search import Choice, Indices
from encoding.solvers.ridge.solution import History, Solution
from encoding.solvers.ridge.stages import Solver, prepare_solver, sum_moments
from encoding.solvers.ridge.weightings import band_priors
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.sources import spans

GivenFolds = tuple[NDArray[np.integer], Folds]
"""The cell of each sample of a single run, and the folds."""


def plan_fit(
    inputs: Sequence[Inputs],
    bands: Sequence[Band],
    penalties: Penalties,
    resources: Resources,
    folds: GivenFolds | None = None,
    history: History | None = None,
    precise: bool = False,
) -> Plan:
    if not penalties.fit_intercept and any(each.nuisance is not None for each in inputs):
        raise InputError(
            "removing drift or confounds fits a baseline; leave out fit_intercept=False"
        )
    earlier = history.recordings if history else []
    counts = np.array([each.count for each in earlier] + [each.count for each in inputs])
    if folds is not None:
        sizes = ~folds[1].train @ np.bincount(folds[0])
    elif holds_out_runs(counts):
        sizes = np.bincount(np.arange(len(counts)) % MOST_FOLDS, counts).astype(int)
    else:
        sizes = np.full(BLOCKS, counts.sum() // BLOCKS + 1)
    shape = Shape(
        samples=int(counts.sum()),
        new_samples=int(counts[len(earlier) :].sum()),
        runs=len(counts),
        features=sum(band.width for band in bands),
        columns=sum(band.size for band in bands),
        targets=inputs[0].response.shape[1],
        folds=sizes,
        precise=precise,
        longest_projected=max(len(i.response) * (i.nuisance is not None) for i in inputs),
    )
    summed, shared = bool(history and history.cells), resources.client is not None
    return make_plan(
        shape, penalties, len(bands), resources.budget, resources.device, summed, shared
    )


def fit(
    inputs: Sequence[Inputs],
    bands: list[Band],
    penalties: Penalties,
    resources: Resources,
    *,
    folds: GivenFolds | None = None,
    history: History | None = None,
    shown: Sequence[Shown] = (),
    updatable: bool = False,
) -> Solution:
    """Fit `inputs`, together with the runs in `history`, which showed what is `shown`.

    Without `folds`, runs are held out.
    """
    return precise_enough(
        partial(_fit, inputs, bands, penalties, resources, folds, history, shown, updatable)
    )


def _fit(
    inputs: Sequence[Inputs],
    bands: list[Band],
    penalties: Penalties,
    resources: Resources,
    folds: GivenFolds | None,
    history: History | None,
    shown: Sequence[Shown],
    updatable: bool,
    precise: bool,
) -> Solution:
    plan = plan_fit(inputs, bands, penalties, resources, folds, history, precise)
    given = folds and [folds[0], folds[1].train, folds[1].test]
    settings = [bands, penalties, given, history and history.token, updatable]
    with workspace(resources, plan, inputs, settings) as work:
        earlier = history or History([], [], [], "")
        kept = updatable and plan.solver in ("dual", "primal")
        features = kept or plan.solver == "dual"
        inputs = with_copies(work, inputs, plan.rereads, features, kept, plan.readers)
        added, found = survey_runs(work, inputs, bands, find_repeats=folds is None)
        recordings, identities = earlier.recordings + added, earlier.identities
        if identities:
            identities = identities + [format_1.identify(each.features, bands) for each in inputs]
            labels, chosen = _format_1_folds(recordings, identities, bands)
        elif folds is None:
            labels, chosen, _ = default_folds([*shown, *found], bands)
        else:
            labels, chosen = [folds[0]], folds[1]
        faults = find_faults(recordings)
        centres, scales, sizes = feature_statistics(bands, recordings, penalties.fit_intercept)
        if plan.solver == "dual" and plan.dtype == "f4" and has_mixed_units(recordings, scales):
            raise TooCoarseError
        priors = band_priors(sizes, penalties.candidates)
        problem = Problem(
            bands,
            recordings,
            list(range(len(recordings))),
            chosen,
            penalties,
            centres,
            scales,
            plan.dtype,
            resources.device,
            plan.screened,
        )
        _check_enough(problem)
        cells = earlier.cells
        # Moments that an earlier fit summed in float32 cannot be made more precise.
        refinable = all(cell.moments.targets[0].products.dtype == "f8" for cell in cells)
        if plan.solver in ("moments", "iterative"):
            cells = sum_moments(work, plan, problem, labels, cells)
        choices = solve_targets(
            work,
            plan,
            problem,
            faults,
            lambda part: prepare_solver(work, plan, part, labels, cells, priors, refinable),
        )

    def joined(field: str) -> Any:
        return np.concatenate([getattr(choice, field) for choice in choices])

    history = None
    if updatable and plan.solver != "iterative":
        summed = [each.without_data() if cells else each for each in recordings]
        history = History(summed, identities, cells, uuid.uuid4().hex)
    support = [each.without_data().holding(each.features, None) for each in recordings]
    return Solution(
        bands=with_reach(bands, recordings, penalties.fit_intercept),
        centres=centres,
        scales=scales,
        blocks=[choice.coefficients for choice in choices],
        support=support if plan.solver == "dual" else None,
        fit_intercept=penalties.fit_intercept,
        intercept=joined("intercept"),
        alpha=joined("alpha"),
        priors=priors,
        prior=joined("prior"),
        cv_r2=joined("cv_r2"),
        faults=faults,
        solver=plan.solver,
        history=history,
    )


def _format_1_folds(
    recordings: list[Recording], identities: list[format_1.Identities | None], bands: list[Band]
) -> tuple[list[NDArray[np.integer]], Folds]:
    lengths, span = [each.length for each in recordings], max(b.n_lags for b in bands) - 1
    labels, folds = by_run(lengths, format_1.origins(identities, lengths), span, format_1=True)
    return list(labels), folds


def solve_targets(
    work: Workspace,
    plan: Plan,
    problem: Problem,
    faults: NDArray[np.int8],
    prepare: Callable[[Problem], Solver],
) -> list[Choice]:
    """Each block of targets, fitted by what `prepare` makes of the runs that recorded them."""
    solvers = [
        (targets, prepare(replace(problem, runs=runs)))
        for runs, targets in _patterns(problem.recordings, faults)
    ]
    width = plan.shape.samples if plan.solver == "dual" else problem.size
    steps = {
        f"{first}-{last}": (_among(solvers, first, last), slice(first, last), width, plan.dtype)
        for first, last in spans(0, len(faults), plan.block)
    }
    return work.map("Fitting", _solve_block, steps)


def _check_enough(problem: Problem) -> None:
    count = sum(each.count for each in problem.recordings)
    if count < 2 or problem.freedom < 1:
        raise InputError(f"cross-validation needs more data than {count} sample{'s' * (count > 1)}")
    means = np.array([np.concatenate(each.feature_means) for each in problem.recordings])
    varies = any(s.variance.any() for each in problem.recordings for s in each.feature_summaries)
    alone = len(set(problem.groups)) == len(means) and problem.penalties.fit_intercept
    if alone and not varies and np.ptp(means, axis=0).any():
        raise InputError(
            "the features change only between runs, so each run's own baseline would absorb their "
            'effect; pass cleaning=Cleaning(None, "shared", False)'
        )


def _patterns(
    recordings: list[Recording], faults: NDArray[np.int8]
) -> list[tuple[list[int], Indices]]:
    """Targets that were recorded in the same runs are fitted together, on those runs."""
    absent = np.array([each.response.summary.absent for each in recordings])
    usable = np.flatnonzero(faults == 0)
    if not absent[:, usable].any():
        return [(list(range(len(recordings))), usable)] if len(usable) else []
    patterns, which = np.unique(absent[:, usable].T, axis=0, return_inverse=True)
    return [(np.flatnonzero(~each).tolist(), usable[which == i]) for i, each in enumerate(patterns)]


def _among(
    solvers: list[tuple[Indices, Solver]], first: int, last: int
) -> list[tuple[Indices, Solver]]:
    inside = [(t[(t >= first) & (t < last)] - first, solver) for t, solver in solvers]
    return [(targets, solver) for targets, solver in inside if len(targets)]


def _solve_block(
    solvers: list[tuple[Indices, Solver]], columns: slice, width: int, dtype: np.dtype[Any]
) -> Choice:
    """Targets that no solver takes are left as NaN."""
    count = columns.stop - columns.start
    if len(solvers) == 1 and len(solvers[0][0]) == count:
        return solvers[0][1](columns, solvers[0][0])
    alpha, cv_r2, intercept = np.full((3, count), np.nan)
    block = Choice(
        alpha, np.zeros(count, np.intp), cv_r2, intercept, np.zeros((count, width), dtype)
    )
    for targets, solver in solvers:
        for field, values in vars(solver(columns, targets)).items():
            getattr(block, field)[targets] = values
    return block
