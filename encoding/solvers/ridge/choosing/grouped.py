"""One penalty for each group of targets: that with the least held-out error summed over the group.

A group's targets may lie in many blocks, and have been recorded in different runs. So the search
asks every block for its sums, on factors that are made once, and a last pass fits what it chose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Candidate, Candidates, Choice, Chosen, choose
from encoding.solvers.ridge.solver import Prepared, RidgePlan
from streams.compute.devices import Device, dtype_of, with_rows
from streams.compute.work import Workspace
from streams.matrices import Flags, Indices, Values

Question = Callable[[Candidates, int, Indices], Any]
"""What is asked of a block's candidates, given how many there are and each target's group."""


def with_shared_penalties(
    work: Workspace,
    plan: RidgePlan,
    problem: Problem,
    patterns: Sequence[tuple[list[int], Indices]],
    prepare: Callable[[Problem], Prepared],
) -> Callable[[Problem], Prepared]:
    """What stands in for `prepare`, once each group's penalty is chosen.

    `patterns` are the sets of runs with the targets that each recorded, the most usual last.
    """
    groups = problem.penalties.groups(plan.shape.targets)

    def search(runs: list[int], targets: Indices) -> _Blocks:
        return _Blocks(work, prepare(replace(problem, runs=runs)), targets, groups, plan.block)

    if len(patterns) == 1:
        blocks = search(*patterns[0])
        screened = plan.screened or plan.solver == "iterative"
        alpha, weighting, *_ = choose(blocks.candidate, len(blocks.sums), blocks.count, screened)
        return lambda _: _Told(blocks.solver, alpha[groups], weighting[groups])
    curves = [search(*each).curves(plan.solver != "iterative") for each in patterns]
    alpha, weighting = _least_in_all(curves)
    recorded = np.concatenate([targets for _, targets in patterns])
    penalties = replace(problem.penalties, alphas=np.unique(alpha[groups[recorded]]))
    return lambda part: _Told(
        prepare(replace(part, penalties=penalties)), alpha[groups], weighting[groups]
    )


def _least_in_all(curves: Sequence[Sequence[tuple[Values, Values]]]) -> tuple[Values, Indices]:
    """Each set of runs has its own grid, so its losses are interpolated to that of the last."""
    alphas, totals = [], []
    for own in zip(*curves, strict=True):
        alphas.append(grid := own[-1][0][::-1])  # ties go to the stronger penalty
        moved = [[np.interp(np.log(grid), np.log(at), row) for row in rows] for at, rows in own]
        totals.append(np.sum(moved, axis=0))
    best = np.nan_to_num(np.hstack(totals), nan=np.inf).argmin(axis=1)
    weightings = np.repeat(np.arange(len(alphas)), [len(each) for each in alphas])
    return np.concatenate(alphas)[best], weightings[best]


def _by_group(values: Values, groups: Indices, count: int) -> Values:
    sums = np.zeros((count, *values.shape[1:]))
    np.add.at(sums, groups, values)
    return sums


def _estimates(count: int, candidates: Candidates, n_weightings: int, groups: Indices) -> list[Any]:
    """For each weighting: its penalties, whether it is validated, and each group's sums."""

    def summed(each: Candidate) -> tuple[Any, ...]:
        sums = (_by_group(values, groups, count) for values in (each.squares, each.estimate()))
        return each.alphas, each.validated, *sums

    return [summed(candidates(index, np.arange(len(groups)))) for index in range(n_weightings)]


def _losses(index: int, wanted: Flags, candidates: Candidates, _: int, groups: Indices) -> Values:
    """The exact loss of one weighting where it is `wanted`, (groups, penalties)."""
    sums, targets = np.zeros(wanted.shape), np.flatnonzero(wanted[groups].any(axis=1))
    if len(targets):
        penalties, rows = np.nonzero(wanted[groups[targets]].T)
        losses = candidates(index, targets).loss(penalties, rows)
        np.add.at(sums, (groups[targets[rows]], penalties), losses)
    return sums


def _ask(solver: Prepared, targets: Indices, groups: Indices, question: Question) -> Any:
    answers = []

    def chooser(
        candidates: Candidates, n_weightings: int, n_targets: int, _: bool, device: Device
    ) -> Chosen:
        """It fits nothing, and gives the solver zeros."""
        answers.append(question(candidates, n_weightings, groups))
        first = np.zeros(1, np.intp)
        one = (only := candidates(0, first)).coefficients(first + len(only.alphas) - 1, first)
        none = device.zeros((n_targets, one.shape[1]), dtype_of(one))
        return np.ones(n_targets), np.zeros(n_targets, np.intp), np.zeros(n_targets), none

    solver(slice(int(targets[0]), int(targets[-1]) + 1), targets - targets[0], chooser)
    return answers[0]


class _Blocks:
    """The `targets` of one set of runs, `block` columns at a time, summed by their `groups`."""

    def __init__(
        self, work: Workspace, solver: Prepared, targets: Indices, groups: Indices, block: int
    ) -> None:
        self.work, self.solver, self.count = work, solver, int(groups.max()) + 1
        parts = np.split(targets, np.flatnonzero(np.diff(targets // block)) + 1)
        self.parts = {f"{some[0]}-{some[-1]}": (solver, some, groups[some]) for some in parts}
        self.sums: list[tuple[Values, bool, Values, Values]] = []
        for answers in zip(*self.ask(partial(_estimates, self.count)), strict=True):
            alphas, validated, squares, estimates = zip(*answers, strict=True)
            self.sums.append((alphas[0], validated[0], _total(squares), _total(estimates)))

    def ask(self, question: Question) -> list[Any]:
        steps = {name: (*part, question) for name, part in self.parts.items()}
        return self.work.map("Choosing shared penalties", _ask, steps)

    def candidate(self, index: int, groups: Indices) -> Candidate:
        alphas, validated, squares, estimates = self.sums[index]
        return _Groups(self, index, groups, alphas, validated, squares[groups], estimates[groups])

    def curves(self, exactly: bool) -> list[tuple[Values, Values]]:
        """For each weighting, its penalties and every group's loss at each."""
        found = []
        for index, (alphas, validated, _, losses) in enumerate(self.sums):
            if exactly and validated:
                losses = _total(self.ask(partial(_losses, index, np.ones(losses.shape, bool))))
            found.append((alphas, losses))
        return found


def _total(parts: Sequence[Any]) -> Values:
    return np.asarray(sum(map(np.asarray, parts)))


@dataclass(eq=False)
class _Groups:
    """A `Candidate` whose targets are whole `groups`."""

    blocks: _Blocks
    index: int
    groups: Indices
    alphas: Values
    validated: bool
    squares: Values
    estimates: Values

    def estimate(self) -> Values:
        return self.estimates

    def loss(self, penalties: Indices, targets: Indices) -> Values:
        wanted = np.zeros((self.blocks.count, len(self.alphas)), bool)
        wanted[self.groups[targets], penalties] = True
        losses = _total(self.blocks.ask(partial(_losses, self.index, wanted)))
        return np.asarray(losses[self.groups[targets], penalties])

    def coefficients(self, penalties: Indices, targets: Indices) -> Values:
        return np.zeros((len(targets), 0))


@dataclass(frozen=True, eq=False)
class _Told:
    """A `Prepared` that is told every target's penalty and weighting."""

    solver: Prepared
    alpha: Values
    weighting: Indices

    def __call__(self, columns: slice, targets: Indices, chooser: Any = None) -> Choice:
        told = (each[columns.start + targets] for each in (self.alpha, self.weighting))
        return self.solver(columns, targets, partial(_as_told, *told))


def _as_told(
    alpha: Values,
    weighting: Indices,
    candidates: Candidates,
    n_weightings: int,
    n_targets: int,
    screened: bool,
    device: Device,
) -> Chosen:
    losses, coefficients = np.empty(n_targets), None
    for index in np.unique(weighting).tolist():
        targets = np.flatnonzero(weighting == index)
        each, rows = candidates(index, targets), np.arange(len(targets))
        penalties = np.searchsorted(each.alphas, alpha[targets])
        if each.validated:
            order = np.argsort(penalties, kind="stable")
            losses[targets[order]] = each.loss(penalties[order], order)
        else:
            losses[targets] = each.estimate()[rows, penalties]
        fitted = each.coefficients(penalties, rows)
        if coefficients is None:
            coefficients = device.zeros((n_targets, fitted.shape[1]), dtype_of(fitted))
        coefficients = with_rows(coefficients, targets, fitted, device)
    assert coefficients is not None
    return alpha, weighting, np.where(np.isfinite(losses), losses, np.nan), coefficients
