"""Baselines, drift and confounds, which are fitted beside the networks.

The responses come with these projected out. The prediction must lose them too, or a feature that is
slow, or that goes with a confound, would be asked to predict what is no longer there.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from encoding.solvers.volterra.samples import BATCH, TRAIN, Samples
from streams.compute.devices import Array, Device
from streams.matrices import Indices
from streams.sources import spans

_BASELINE_STEP = 0.1


def most_signals(bases: Iterable[Any]) -> int:
    """In any run's basis of drift and confounds, which is None if it has neither."""
    return max((basis.shape[1] for basis in bases if basis is not None), default=0)


def inner(a: Array, b: Array, device: Device) -> Array:
    """The inner product of each pair of rows, summed in float64."""
    return device.xp.sum(a * b, axis=1, dtype=device.xp.float64)


class Baselines:
    """The means of series that hold these `segments`, over each group of runs, or `pooled`."""

    def __init__(self, samples: Samples, segments: Indices, pooled: bool = False) -> None:
        self.device, self.segment = samples.device, samples.segment
        groups = samples.design.groups[samples.runs[segments]] * (not pooled)
        groups = np.unique(groups, return_inverse=True)[1]
        ends = np.flatnonzero(np.diff(groups, append=-1))
        members = np.eye(groups.max(initial=0) + 1)[groups[ends]]
        self.groups, self.ends = samples.numbers(groups), samples.numbers(ends)
        # A stretch's sum is the running sum at its end, less that at the end of the one before.
        self.to_groups = self.device.put(-np.diff(members, axis=0, append=0))

    def _sums(self, values: Array) -> Array:
        """(targets, groups), from (targets, segments, samples)."""
        xp = self.device.xp
        if self.to_groups.shape[1] == 1:
            return xp.sum(values, axis=(1, 2))[:, None]
        running = xp.cumulative_sum(xp.sum(values, axis=2, dtype=xp.float64), axis=1)
        return xp.astype(xp.take(running, self.ends, axis=1) @ self.to_groups, xp.float32)

    def _by_segment(self, series: Array) -> Array:
        return self.device.xp.reshape(series, (series.shape[0], -1, self.segment))

    def shares(self, used: Array) -> Array:
        """(targets, groups): what each value that is `used` counts for in its mean."""
        xp = self.device.xp
        counts = self._sums(xp.astype(self._by_segment(used), xp.float32))
        return 1 / xp.where(counts > 0, counts, 1.0)

    def sums(self, values: Array, used: Array) -> Array:
        """(targets, groups), of the `values` that are `used`."""
        return self._sums(self._by_segment(self.device.xp.where(used, values, 0.0)))

    def less(self, values: Array, means: Array) -> Array:
        """Series, less a value for each target and group."""
        moved = self._by_segment(values) - self._spread(means)
        return self.device.xp.reshape(moved, values.shape)

    def _spread(self, means: Array) -> Array:
        xp = self.device.xp
        return (xp.take(means, self.groups, axis=1) if means.shape[1] > 1 else means)[:, :, None]

    def removed(self, values: Array, used: Array, shares: Array | None = None) -> Array:
        """`values` about the means of those that are `used`, and zero elsewhere."""
        xp, shares = self.device.xp, self.shares(used) if shares is None else shares
        used = self._by_segment(used)
        values = xp.where(used, self._by_segment(values), 0.0)
        values -= self._spread(self._sums(values) * shares)
        return xp.reshape(xp.where(used, values, 0.0), (values.shape[0], -1))


class Nuisance:
    """What is unpenalised: a baseline for each group of runs, and each run's own signals."""

    def __init__(self, samples: Samples) -> None:
        self.device = device = samples.device
        self.baselines = Baselines(samples, samples.segments)
        runs = [
            (slice(first, first + each.length), np.asarray(each.response.nuisance))
            for first, each in zip(samples.places, samples.design.recordings, strict=True)
            if each.response.nuisance is not None
        ]
        self.bases = [(at, device.put(basis, np.float32)) for at, basis in runs]
        signals = most_signals(basis for _, basis in runs)
        in_training = np.zeros((len(samples.role), signals), np.float32)
        for rows, basis in runs:
            trained, own = samples.role[rows] == TRAIN, in_training[rows]
            parts = [slice(*span) for span in spans(0, len(basis), BATCH)]
            gram = sum((part := basis[at][trained[at]]).T @ part for at in parts)
            sizes, vectors = np.linalg.eigh(gram)
            mix = vectors[:, sizes > 1e-9] / np.sqrt(sizes[sizes > 1e-9])
            for at in parts:
                own[at, : mix.shape[1]] = basis[at] @ mix * trained[at, None]
        shape = (len(samples.segments), samples.segment, signals)
        self.in_training = device.put(in_training.reshape(shape))
        """The signals, orthonormal over each run's training samples alone, by segment.

        A descent then learns nothing from the noise that cleaning spread to the stopping set.
        """

    def without_signals(self, values: Array, observed: Array) -> Array:
        """Series, cleaned of drift and confounds as the responses were."""
        if self.bases:
            values = self.device.xp.where(observed, values, 0.0)
        for rows, basis in self.bases:
            values[:, rows] -= values[:, rows] @ basis @ basis.T
        return values

    def removed(self, values: Array, observed: Array) -> Array:
        """Series about their baselines too, so that no day's mean drive is lost."""
        return self.baselines.removed(self.without_signals(values, observed), observed)


class Share(NamedTuple):
    """What one batch tells of the nuisance. `used` is 1 for the samples that count, or else 0."""

    used: Array
    """(targets, samples of a segment, segments)."""
    members: Array
    """(segments, groups)."""
    kept: Array
    gains: Array
    """(targets, groups): a baseline becomes kept × itself + gains × the sum of its errors."""
    signals: Array
    """(segments, samples of a segment, signals)."""


class RunningNuisance:
    """Its part in some targets' errors, estimated batch by batch as their networks change."""

    def __init__(self, nuisance: Nuisance, targets: int) -> None:
        self.nuisance, self.device = nuisance, nuisance.device
        count, signals = nuisance.baselines.to_groups.shape[1], nuisance.in_training.shape[2]
        self.baselines = self.device.zeros((targets, count), np.float32)
        self.loadings = self.device.zeros((count, targets, signals), np.float32)
        self.labels = self.device.put(np.arange(count))
        self.ones = self.device.put(np.ones(nuisance.in_training.shape[1], np.float32))
        self.needed = count > 1 or bool(nuisance.bases)
        """A sole baseline is the mean error, which a step takes out anyway."""

    def shares(self, segments: Array, used: Array) -> list[Share]:
        """Of each batch of `segments`, where `used` is (targets, batches, samples)."""
        xp, (steps, count) = self.device.xp, segments.shape
        segments, nuisance = xp.reshape(segments, (-1,)), self.nuisance
        groups = xp.reshape(xp.take(nuisance.baselines.groups, segments, axis=0), (steps, count, 1))
        members = xp.astype(groups == self.labels, xp.float32)
        used = xp.permute_dims(xp.reshape(used, (used.shape[0], steps, -1, count)), (1, 0, 2, 3))
        counts = self.ones @ used @ members
        gains = _BASELINE_STEP / xp.where(counts > 0, counts, 1.0)
        signals = members  # which is never read
        if nuisance.bases:
            signals = xp.take(nuisance.in_training, segments, axis=0)
            signals = xp.reshape(signals, (steps, count, *signals.shape[1:]))
        parts = used, members, 1 - gains * counts, gains, signals
        return [Share(*(each[step, ...] for each in parts)) for step in range(steps)]

    def levels(self, share: Share) -> Array:
        """The baseline of each of a batch's samples, (targets, samples)."""
        xp = self.device.xp
        levels = xp.broadcast_to((self.baselines @ share.members.T)[:, None, :], share.used.shape)
        return xp.reshape(levels, (levels.shape[0], -1))

    def removed(self, errors: Array, share: Share) -> Array:
        """A batch's `errors`, (targets, samples), less the estimate, which they first improve."""
        xp = self.device.xp
        errors = xp.reshape(errors, share.used.shape)
        if self.nuisance.bases:
            errors = self._without_signals(errors, share)
        sums = self.ones @ (errors * share.used) @ share.members
        self.baselines = share.kept * self.baselines + share.gains * sums
        errors = errors - (self.baselines @ share.members.T)[:, None, :]
        return xp.reshape(errors, (errors.shape[0], -1))

    def _without_signals(self, errors: Array, share: Share) -> Array:
        """A step of least squares that would be exact if the batch held all of each run."""
        xp, signals, members = self.device.xp, share.signals, share.members

        def mixed(mix: Array, values: Array) -> Array:
            product = mix @ xp.reshape(values, (values.shape[0], -1))
            return xp.reshape(product, (mix.shape[0], *values.shape[1:]))

        def left() -> Array:  # a run with signals is a group by itself
            return errors - xp.permute_dims(mixed(members, self.loadings) @ signals.mT, (1, 2, 0))

        change = xp.permute_dims(left() * share.used, (2, 0, 1)) @ signals
        self.loadings += mixed(members.T, change)
        return left()

    def keep(self, targets: Array) -> None:
        take = self.device.xp.take
        self.baselines = take(self.baselines, targets, axis=0)
        if self.nuisance.bases:
            self.loadings = take(self.loadings, targets, axis=1)
