"""Baselines, drift and confounds, which are fitted beside the networks.

The responses come with these projected out. The prediction must lose them too, or a feature that is
slow, or that goes with a confound, would be asked to predict what is no longer there.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.volterra.samples import BATCH, TRAIN, Batch, Samples
from streams.sources import spans

_BASELINE_STEP = 0.1


def most_signals(bases: Iterable[Any]) -> int:
    """In any run's basis of drift and confounds, which is None if it has neither."""
    return max((basis.shape[1] for basis in bases if basis is not None), default=0)


class Nuisance:
    """What is unpenalised: a baseline for each group of runs, and each run's own signals."""

    def __init__(self, samples: Samples) -> None:
        self.groups = samples.baseline
        self.bases = [
            (slice(first, first + each.length), np.asarray(each.response.nuisance))
            for first, each in zip(samples.firsts, samples.design.recordings, strict=True)
            if each.response.nuisance is not None
        ]
        signals = most_signals(basis for _, basis in self.bases)
        self.in_training = np.zeros((len(samples), signals), np.float32)
        """The signals, orthonormal over each run's training samples alone.

        A descent then learns nothing from the noise that cleaning spread to the stopping set.
        """
        for rows, basis in self.bases:
            trained, own = samples.role[rows] == TRAIN, self.in_training[rows]
            parts = [slice(*span) for span in spans(0, len(basis), BATCH)]
            gram = sum((part := basis[at][trained[at]]).T @ part for at in parts)
            sizes, vectors = np.linalg.eigh(gram)
            mix = vectors[:, sizes > 1e-9] / np.sqrt(sizes[sizes > 1e-9])
            for at in parts:
                own[at, : mix.shape[1]] = basis[at] @ mix * trained[at, None]

    def without_signals(
        self, values: NDArray[np.float32], observed: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """`values`, (..., rows), cleaned of drift and confounds as the responses were."""
        values = np.where(observed, values, 0)
        for rows, basis in self.bases:
            values[..., rows] -= values[..., rows] @ basis @ basis.T
        return values

    def removed(
        self, values: NDArray[np.float32], observed: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """One target's `values` about their baselines too, so that no day's mean drive is lost."""
        values = self.without_signals(values, observed)
        means = np.bincount(self.groups, values) / np.maximum(np.bincount(self.groups, observed), 1)
        return np.where(observed, values - means.astype(np.float32)[self.groups], 0)


class RunningNuisance:
    """Its part in some targets' errors, estimated batch by batch as their networks change."""

    def __init__(self, nuisance: Nuisance, targets: int) -> None:
        self.nuisance, count = nuisance, nuisance.groups.max() + 1
        self.baselines = np.zeros((targets, count), np.float32)
        self.loadings = np.zeros((count, targets, nuisance.in_training.shape[1]), np.float32)
        self.needed = count > 1 or bool(nuisance.bases)
        """A sole baseline is the mean error, which a step takes out anyway."""

    def removed(
        self, errors: NDArray[np.float32], used: NDArray[np.float32], batch: Batch
    ) -> NDArray[np.float32]:
        """A batch's `errors`, (targets, samples), less the estimate, which they first improve.

        Only those for which `used` is 1 do so.
        """
        shape = (len(errors), -1, len(batch.segments))
        errors, weights = errors.reshape(shape), used.reshape(shape)
        groups = self.nuisance.groups[batch.segments]
        together = (groups == groups[:, None]).astype(np.float32)
        if self.nuisance.bases:
            errors = self._without_signals(errors, weights, groups, together, batch)
        baselines = self.baselines[:, groups]
        sums, counts = np.einsum("tis,tis->ts", errors, weights), np.einsum("tis->ts", weights)
        means = (sums - baselines * counts) @ together / np.maximum(counts @ together, 1)
        self.baselines[:, groups] = baselines = baselines + _BASELINE_STEP * means
        return np.asarray(errors - baselines[:, None]).reshape(used.shape)

    def _without_signals(
        self, errors: Any, weights: Any, groups: NDArray[np.intp], together: Any, batch: Batch
    ) -> Any:
        """A step of least squares that would be exact if the batch held all of each run."""
        signals = self.nuisance.in_training[batch.rows.reshape(errors.shape[1:]).T]
        errors, weights = (np.moveaxis(each, 2, 0).copy() for each in (errors, weights))
        loadings = self.loadings[groups]  # a run with signals is a group by itself
        change = ((errors - loadings @ signals.mT) * weights) @ signals
        self.loadings[groups] = loadings = loadings + np.tensordot(together, change, 1)
        return np.moveaxis(errors - loadings @ signals.mT, 0, 2)

    def keep(self, targets: NDArray[np.intp]) -> None:
        self.baselines, self.loadings = self.baselines[targets], self.loadings[:, targets]
