"""Which sets of runs are fitted from the factors of all the runs, and in what steps.

The data's size alone decides, as the penalties on offer are then those of all the runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from encoding.solvers.ridge.absent.fit import Lacking, fit_lacking
from encoding.solvers.ridge.from_samples import Factored, SampleSolver
from encoding.solvers.ridge.planning import TYPICAL_PENALTIES
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.search import Choice
from encoding.solvers.ridge.solver import Prepared, RidgeJob
from streams.matrices import Indices
from streams.sources import spans

# About a third of a second on one core. Below that, each set of runs keeps its own penalties.
_WORTH_SHARING = 3e10
# What the small calls for one run, or one fold, cost in operations.
_CALLS = 1e7
_SCREENED_PENALTIES = 5


@dataclass(frozen=True, eq=False)
class Sharing:
    """For a `problem` on all its runs."""

    solver: SampleSolver
    job: RidgeJob
    problem: Problem

    def split(self, patterns: list[Lacking]) -> tuple[list[Lacking], list[Lacking]]:
        """Those that are factorised apart, and those that share.

        If any share, the last of the former has all the runs, with or without targets.
        """
        every = self.problem.runs
        complete = [each for each in patterns if each[0] == every]
        gains = [0.0 if runs == every else self._gain(runs, len(own)) for runs, own in patterns]
        shape, size = self.job.plan.shape, self.problem.size
        rows = 2.0 * TYPICAL_PENALTIES * shape.samples**2 * min(shape.samples, size)
        once = rows + (0 if complete else self._apart(every))
        if sum(gain for gain in gains if gain > 0) <= _WORTH_SHARING + once:
            return patterns, []
        pairs = list(zip(patterns, gains, strict=True))
        apart = [each for each, gain in pairs if gain <= 0 and each[0] != every]
        shared = sorted((each for each, gain in pairs if gain > 0), key=self._absent)
        return apart + (complete or [(every, np.arange(0))]), shared

    def _absent(self, pattern: Lacking) -> list[int]:
        return sorted({*self.problem.runs} - {*pattern[0]})

    def _samples(self, runs: list[int]) -> int:
        return sum(self.problem.recordings[run].count for run in runs)

    def _penalties(self) -> int:
        alphas = self.problem.penalties.alphas
        return TYPICAL_PENALTIES if alphas is None else len(alphas)

    def _apart(self, runs: list[int]) -> float:
        """The operations of a factorisation of its own."""
        shape, count = self.job.plan.shape, self._samples(runs)
        folds = shape.folds[: max(1, len(shape.folds) * count // shape.samples)]
        sizes = (self._penalties(), len(self.job.weightings), len(self.problem.bands))
        costs = self.solver.costs(replace(shape, samples=count, folds=folds), 4, *sizes)
        return sum(step.operations for step in costs.preparing)

    def _gain(self, runs: list[int], n_targets: int) -> float:
        """The operations that sharing saves."""
        problem, shape = self.problem, self.job.plan.shape
        gone, fold = shape.samples - self._samples(runs), float(shape.folds.max())
        cells = [self.job.labels[run][problem.recordings[run].flags()] for run in runs]
        if 2 * gone > shape.samples or not len(problem.folds.among(np.concatenate(cells))):
            return 0
        scored = self._penalties() * len(self.job.weightings)
        if problem.screened:
            weightings = min(len(self.job.weightings), 2 * n_targets)
            scored = min(scored, weightings * (_SCREENED_PENALTIES + n_targets))
        each = shape.samples * (gone**2 + 3 * gone * fold + 3 * fold**2)
        calls = len(shape.folds) + (len(problem.runs) - len(runs)) ** 2 / 4
        return self._apart(runs) - scored * (each + _CALLS * calls)

    def fit(self, whole: Prepared, shared: list[Lacking]) -> Iterator[tuple[Indices, Choice]]:
        """Some targets at a time, with their fits."""
        assert isinstance(whole, Factored)
        plan, labels = self.job.plan, list(self.job.labels)
        targets = np.concatenate([own for _, own in shared])
        owner = np.repeat(np.arange(len(shared)), [len(own) for _, own in shared])
        # What factorising needed is free by now.
        room = 2 * int(np.prod(whole.factors[0].vectors.shape)) * plan.dtype.itemsize
        steps, blocks = {}, [slice(*span) for span in spans(0, len(targets), plan.block // 2 or 1)]
        for block in blocks:
            some, among = targets[block], owner[block]
            own = [(shared[each][0], some[among == each]) for each in np.unique(among)]
            steps[f"{block.start}-{block.stop}"] = (whole, labels, own, plan.block, room)
        choices = self.job.work.map("Fitting", fit_lacking, steps)
        return zip((targets[block] for block in blocks), choices, strict=True)
