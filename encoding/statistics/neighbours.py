"""What pooling misses when stimuli come again among other neighbours, as shuffled images do.

Through lags, a sample also holds the responses to the images before and after its own, and those
recur with their own images. Slow noise ties it to its neighbours too, and pooling scatters them.
In general Var Σ y·ŷ = Σ C_y(t, u) · C_ŷ(t, u) over all pairs of samples. That sum is estimated
twice, with one covariance for each kind of pair: as the samples were recorded, and as the tests
take them once they are rotated. The tests' variance is multiplied by the ratio.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from encoding.scores import block_values, by_channel
from encoding.statistics.rotation import Rotation
from streams.compute.algebra import column_dots
from streams.compute.devices import Array, Device, add_up, to_host
from streams.matrices import Indices, Values
from streams.sources import spans

_REACH = 8  # stimuli on either side
_MOST_SAMPLES = 2**14


class Neighbours:
    """Where the samples lie that are 1 to 8 stimuli from each sample, before and after rotation.

    `times` are the samples' places in their `runs`. `matter` is whether any order was changed.
    """

    def __init__(self, rotation: Rotation, runs: Indices, times: Indices, device: Device) -> None:
        self.device = device
        self.rotation, self.starts = rotation, np.flatnonzero(np.diff(runs, prepend=-1, append=-1))
        stimulus, later = rotation.stimulus, rotation.later
        follows = (np.diff(stimulus) == 1) & (np.diff(runs) == 0) & later[:-1]
        stretch = np.cumsum(later & ~np.append(False, follows))[later]
        step = int(np.median(np.bincount(stretch)[stretch]))
        shifts = step * np.arange(-_REACH, _REACH + 1)[:, None]
        rows = np.flatnonzero(stimulus % math.ceil(len(runs) / _MOST_SAMPLES) == 0)
        apart = len(times) + times.max() + _REACH * step + 1
        near = _shifted(runs * apart + times, rows, shifts)
        beside = np.append(stimulus, -1)[near[[_REACH, _REACH - 1, _REACH + 1]]]
        # A row's context is its stimulus, told apart by the stimuli on either side.
        contexts = np.unique(beside, axis=1, return_inverse=True)[1]
        sizes = [np.unique(each, return_counts=True)[1] for each in (beside[0], contexts)]
        self.pairs = [int(np.sum(each**2)) for each in sizes]
        self.matter = self.pairs[0] > self.pairs[1]
        self.edges = [np.append(0, np.cumsum(each)) for each in sizes]
        """Where each stimulus begins in `near`, and each context."""
        # Neighbours that do not exist are one more sample, of zero.
        self.near = device.put(near[:, np.argsort(contexts, kind="stable")] % (len(runs) + 1))
        self.in_layers = []
        for layer in (np.flatnonzero(~later), np.flatnonzero(later)):
            places = runs[layer] * apart + np.arange(len(layer))
            near = _shifted(places, np.flatnonzero(np.isin(layer, rows)), shifts)
            self.in_layers.append(device.put(np.append(rotation.place[layer], len(runs))[near]))

    def inflation(self, measured: Array, predicted: Array) -> Values:
        """For each channel of two series (samples, channels) that are not yet rotated."""
        device, xp, rotation = self.device, self.device.xp, self.rotation
        heads = rotation.samples[rotation.heads].repeat(rotation.counts)
        # If all showings have one prediction, pooling is exact.
        change = xp.take(predicted, device.put(rotation.samples), axis=0)
        change -= xp.take(predicted, device.put(heads), axis=0)
        varies = xp.max(xp.abs(change), axis=0) > 1e-4 * xp.max(xp.abs(predicted), axis=0)
        del change
        found, needed = np.ones(measured.shape[1]), np.flatnonzero(to_host(varies))
        width = max(block_values(device) // math.prod(self.near.shape), 1)
        everywhere, ratios = xp.ones_like(measured[:, :1]), []
        for first, last in spans(0, len(needed), width):
            columns = device.put(needed[first:last])
            series = [self._centred(xp.take(e, columns, axis=1)) for e in (measured, predicted)]
            recorded = self._as_recorded(series)
            rotation.rotate(series, everywhere, device)
            taken = add_up(
                self._summed([self._with_own(self._at(near, e)) for e in series], near.shape[1])
                for near in self.in_layers
            )
            ratios.append(recorded / xp.where(taken > 0, taken, xp.inf))
        if ratios:
            found[needed] = np.maximum(to_host(xp.concat(ratios)), 1)
        return found

    def _centred(self, values: Array) -> Array:
        """About each run's mean."""
        xp = self.device.xp
        runs = (values[a:b, :] for a, b in pairwise(self.starts.tolist()))
        return xp.concat([run - xp.mean(run, axis=0) for run in runs])

    def _at(self, near: Array, values: Array) -> Array:
        """(shifts, rows, channels), from (samples, channels)."""
        xp = self.device.xp
        padded = xp.concat([values, xp.zeros_like(values[:1, :])])
        return xp.reshape(xp.take(padded, xp.reshape(near, (-1,)), axis=0), (*near.shape, -1))

    def _by_group(self, near: Array) -> Iterator[Array]:
        """(channels, shifts, groups): the sums over each stimulus, and then over each context."""
        device, xp, count = self.device, self.device.xp, near.shape[1]
        if device.is_host:
            from scipy.sparse import csr_array

            for edges in self.edges:
                adding = csr_array((np.ones(count), np.arange(count), edges))
                yield by_channel(np.array([adding @ shifted for shifted in near]), device)
            return
        # The array standard has no sparse products, and a card is quick at running sums.
        near = by_channel(near, device)
        running = xp.cumulative_sum(near, axis=2, dtype=xp.float64, include_initial=True)
        for edges in self.edges:
            ends = xp.take(running, device.put(edges), axis=2)
            yield ends[..., 1:] - ends[..., :-1]

    def _as_recorded(self, series: list[Array]) -> Array:
        """Pairs about one sample, about showings in one context, and about showings in two.

        In one context, all shifts lead to the same pairs, which must count once.
        """
        xp, count, kinds = self.device.xp, self.near.shape[1], []
        for values in series:
            near = self._at(self.near, values)
            stimuli, contexts = (each @ each.mT for each in self._by_group(near))
            own = self._with_own(near)
            apart = xp.reshape(stimuli - contexts, (own.shape[0], -1))
            kinds.append([own, contexts[:, _REACH, :] - own, apart])
        counts = count, self.pairs[1] - count, self.pairs[0] - self.pairs[1]
        return add_up(map(self._summed, zip(*kinds, strict=True), counts))

    def _with_own(self, near: Array) -> Array:
        """(channels, shifts): the products of samples with their neighbours."""
        xp = self.device.xp
        shifted = xp.unstack(near)
        return xp.stack([column_dots(shifted[_REACH], e, self.device) for e in shifted], axis=1)

    def _summed(self, products: Sequence[Array], pairs: int) -> Array:
        """Σ C_y · C_ŷ, from each series' sums of products over so many `pairs`."""
        return self.device.xp.vecdot(*products) / max(pairs, 1)


def _shifted(places: Indices, rows: Indices, shifts: Indices) -> Indices:
    """(shifts, rows): which of the rising `places` lies so far from each row's, or -1."""
    wanted = places[rows] + shifts
    found = np.searchsorted(places, wanted).clip(max=len(places) - 1)
    return np.where(places[found] == wanted, found, -1)
