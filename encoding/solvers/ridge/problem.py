"""A regression problem, whatever solves it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.baselines import group_sums
from encoding.design.recording import Recording
from encoding.design.scaling import column_factors
from encoding.holdout.folds import Folds
from encoding.solvers.ridge.spectrum import distinct_penalties, penalty_grid, sparse_grid
from streams.compute.devices import Device
from streams.errors import InputError
from streams.matrices import Flags, Indices, Values
from streams.storage.fingerprints import fingerprint
from streams.storage.records import storable


@storable("penalties")
@dataclass(frozen=True, eq=False)
class Penalties:
    """What is searched, and how.

    Attributes
    ----------
    alphas : ascending, or None for a grid that follows the spectrum
    candidates : how many weightings of the bands to try; 1 is plain ridge
    solver : "auto", "exact" or "iterative"
    shared : whether all targets share a penalty, or the number of each one's group
    learns : whether targets may learn their own weightings, in place of the `candidates`
    guesses : whether an estimate may choose the penalty, where the folds bear it out to `tol`
    """

    alphas: Values | None = None
    candidates: int = 1
    fit_intercept: bool = True
    solver: str = "auto"
    tol: float = 1e-3
    shared: bool | Indices = False
    learns: bool = False
    guesses: bool = False

    @property
    def is_shared(self) -> bool:
        return self.shared is not False

    def groups(self, n_targets: int) -> Indices:
        """A number for each target, the same for those that share a penalty."""
        if isinstance(self.shared, bool):
            return np.zeros(n_targets, np.intp) if self.shared else np.arange(n_targets)
        if len(self.shared) != n_targets:
            raise InputError(
                f"shared_alpha has {len(self.shared):,} labels, but there are {n_targets:,} "
                "targets; give one label a target, or True for one penalty in all"
            )
        return self.shared


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise ‖y − Xw − baselines‖² + α Σ_b ‖scale_b · w_b‖² / γ_b for each target."""

    bands: list[Band]
    recordings: list[Recording]
    runs: list[int]
    """Which of `recordings` take part."""
    folds: Folds
    penalties: Penalties
    centres: list[Values]
    scales: list[Values]
    dtype: np.dtype[Any]
    device: Device
    screened: bool

    @property
    def size(self) -> int:
        return sum(band.size for band in self.bands)

    @property
    def present(self) -> list[Recording]:
        return [self.recordings[run] for run in self.runs]

    @cached_property
    def groups(self) -> Indices:
        """A number for each recording's baseline."""
        return np.unique([each.group for each in self.recordings], return_inverse=True)[1]

    @property
    def freedom(self) -> int:
        """Valid samples, less what baselines, drift and confounds take."""
        nuisance = [each.response.nuisance for each in self.present]
        taken = sum(basis.shape[1] - 1 for basis in nuisance if basis is not None)
        baselines = len(set(self.groups[self.runs])) * self.penalties.fit_intercept
        return sum(each.count for each in self.present) - baselines - taken

    @property
    def name(self) -> str:
        """Tells its steps from those of the same fit on other runs."""
        return "all" if len(self.runs) == len(self.recordings) else fingerprint(self.runs)

    def without_data(self) -> "Problem":
        return replace(self, recordings=[each.without_data() for each in self.recordings])

    def alphas(self, values: Values, weighting: Values) -> Values:
        """The penalties to score, for a weighting of the bands with this spectrum."""
        alphas = self.penalties.alphas
        if alphas is not None and self.penalties.is_shared:
            return alphas  # other runs, with another spectrum, may have chosen any of them
        if alphas is None and np.allclose(weighting, 1):
            # Many columns of low rank, as a polynomial kernel has, cannot interpolate.
            interpolates = self.size >= self.freedom and 2 * int(np.sum(values > 0)) >= self.freedom
            alphas = penalty_grid(values, interpolates)
        elif alphas is None:
            alphas = sparse_grid(values, self.freedom)
        return alphas[distinct_penalties(alphas, values)]

    def column_factors(self, weighting: Values) -> Values:
        """√γ / scale for each column: what turns the problem into plain ridge."""
        return column_factors(self.bands, self.scales, weighting)

    def feature_level(self, recording: Recording) -> Values:
        return recording.feature_level(self.bands, self.centres)

    def baselines(
        self,
        runs: Indices,
        counts: NDArray[Any],
        fitted: Flags | None = None,
        held_out: bool = False,
    ) -> tuple[Values, Indices]:
        """Each piece of a run's share in its group's baseline, and that group.

        Only `fitted` pieces count, but a group that has none is given its own mean, as are the
        `held_out` pieces of one that is `mostly_held_out`.
        """
        group = np.unique(self.groups[runs], return_inverse=True)[1]
        if fitted is not None:
            trained, samples = np.bincount(group, counts * fitted), np.bincount(group, counts)
            apart = (trained == 0) | (held_out & mostly_held_out(trained, samples))
            counts = counts * (fitted != apart[group])
        return counts / np.bincount(group, counts)[group] * self.penalties.fit_intercept, group

    def about_baselines(self, means: Values, runs: Indices, counts: NDArray[Any]) -> Values:
        """The `means` of pieces of runs, less their `baselines`."""
        return less_baselines(means, *self.baselines(runs, counts))


def less_baselines(
    means: Values, shares: Values, group: Indices, pieces: Flags | slice = slice(None)
) -> Values:
    """The `means` of some `pieces`, less their baselines, by what `Problem.baselines` gives."""
    return np.asarray(means[pieces] - group_sums(means, group, shares)[group[pieces]])


def mostly_held_out(trained: NDArray[Any], samples: NDArray[Any]) -> Flags:
    """The baselines of whose `samples` a fold has `trained` on less than a third.

    The fold estimates these from its held-out samples instead.
    Repeats can leave a part of a held-out run in training. A baseline from that part alone would
    add its noise to every error. A sole baseline is an intercept, and always has to be predicted.
    """
    return np.asarray((3 * trained < samples) & (len(samples) > 1))


def has_mixed_units(recordings: Sequence[Recording], scales: list[Values]) -> bool:
    """Whether a few columns are so large that a float32 kernel would lose the others."""
    within = [np.concatenate([s.variance for s in each.feature_summaries]) for each in recordings]
    variance = np.mean(within, axis=0) / np.concatenate(scales) ** 2
    return bool(variance.any() and variance.max() > 1e6 * np.median(variance[variance > 0]))
