"""What pooling misses when stimuli come again among other neighbours, as shuffled images do.

Through lags, a sample also holds the responses to the images before and after its own, and those
recur with their own images. Slow noise ties it to its neighbours too, and pooling scatters them.
In general Var Σ y·ŷ = Σ C_y(t, u) · C_ŷ(t, u) over all pairs of samples. That sum is estimated
twice, with one covariance for each kind of pair: as the samples were recorded, and as the tests
take them once they are rotated. The tests' variance is multiplied by the ratio.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from encoding.scores import BLOCK_VALUES
from encoding.statistics.rotation import Rotation
from streams.matrices import Indices, Values
from streams.sources import spans

_REACH = 8  # stimuli on either side
_MOST_SAMPLES = 2**14


class Neighbours:
    """Where the samples lie that are 1 to 8 stimuli from each sample, before and after rotation.

    `times` are the samples' places in their `runs`. `matter` is whether any order was changed.
    """

    def __init__(self, rotation: Rotation, runs: Indices, times: Indices) -> None:
        self.rotation, self.starts = rotation, np.flatnonzero(np.diff(runs, prepend=-1, append=-1))
        stimulus, later = rotation.stimulus, rotation.later
        follows = (np.diff(stimulus) == 1) & (np.diff(runs) == 0) & later[:-1]
        stretch = np.cumsum(later & ~np.append(False, follows))[later]
        step = int(np.median(np.bincount(stretch)[stretch]))
        shifts = step * np.arange(-_REACH, _REACH + 1)[:, None]
        rows = np.flatnonzero(stimulus % math.ceil(len(runs) / _MOST_SAMPLES) == 0)
        apart = len(times) + times.max() + _REACH * step + 1
        self.near = _shifted(runs * apart + times, rows, shifts)
        beside = np.append(stimulus, -1)[self.near[_REACH - 1 : _REACH + 2]]
        self.groups = [
            np.unique(each, axis=1, return_inverse=True)[1] for each in (beside[1:2], beside)
        ]
        """Each row's stimulus, and the same told apart by the stimuli on either side."""
        self.pairs = [int(np.sum(np.bincount(each) ** 2)) for each in self.groups]
        self.matter = self.pairs[0] > self.pairs[1]
        self.in_layers = []
        for layer in (np.flatnonzero(~later), np.flatnonzero(later)):
            places = runs[layer] * apart + np.arange(len(layer))
            near = _shifted(places, np.flatnonzero(np.isin(layer, rows)), shifts)
            self.in_layers.append(np.append(layer, -1)[near])

    def inflation(self, measured: Values, predicted: Values) -> Values:
        """For each channel of two series (samples, channels) that are not yet rotated."""
        found, width = np.ones(measured.shape[1]), max(BLOCK_VALUES // self.near.size, 1)
        rows, heads = self.rotation.samples, self.rotation.samples[self.rotation.heads]
        # If all showings have one prediction, pooling is exact.
        change = np.abs(predicted[rows] - predicted[heads.repeat(self.rotation.counts)]).max(axis=0)
        needed = np.flatnonzero(change > 1e-4 * np.abs(predicted).max(axis=0))
        for first, last in spans(0, len(needed), width):
            columns = needed[first:last]
            series = [self._centred(each[:, columns]) for each in (measured, predicted)]
            recorded = self._as_recorded(series)
            self.rotation.rotate(series, np.ones((len(measured), 1), bool))
            taken = sum(
                _summed([_with_own(each[near]) for each in series], near.shape[1])
                for near in self.in_layers
            )
            found[columns] = np.maximum(recorded / np.where(taken > 0, taken, np.inf), 1)
        return found

    def _centred(self, values: Values) -> Values:
        """About each run's mean, and with a last row of zeros for neighbours that do not exist."""
        runs = [values[a:b] - values[a:b].mean(axis=0) for a, b in pairwise(self.starts)]
        return np.concatenate([*runs, np.zeros_like(values[:1])])

    def _as_recorded(self, series: list[Values]) -> Values:
        """Pairs about one sample, about showings in one context, and about showings in two.

        In one context, all shifts lead to the same pairs, which must count once.
        """
        from scipy.sparse import csr_array

        count = self.near.shape[1]
        adding = [csr_array((np.ones(count), (each, np.arange(count)))) for each in self.groups]
        kinds = []
        for values in series:
            near = values[self.near]
            sums = [np.array([each @ shifted for shifted in near]) for each in adding]
            by_channel = [np.ascontiguousarray(each.transpose(2, 0, 1)) for each in sums]
            stimuli, contexts = (each @ each.mT for each in by_channel)
            own = _with_own(near)
            apart = (stimuli - contexts).reshape(len(own), -1)
            kinds.append([own, contexts[:, _REACH] - own, apart])
        counts = count, self.pairs[1] - count, self.pairs[0] - self.pairs[1]
        return np.asarray(sum(map(_summed, zip(*kinds, strict=True), counts)))


def _shifted(places: Indices, rows: Indices, shifts: Indices) -> Indices:
    """(shifts, rows): which of the rising `places` lies so far from each row's, or -1."""
    wanted = places[rows] + shifts
    found = np.searchsorted(places, wanted).clip(max=len(places) - 1)
    return np.where(places[found] == wanted, found, -1)


def _with_own(near: Values) -> Values:
    """(channels, shifts): the products of samples with their neighbours."""
    return np.asarray(np.einsum("tv,ltv->vl", near[_REACH], near))


def _summed(products: Sequence[Values], pairs: int) -> Values:
    """Σ C_y · C_ŷ, from each series' sums of products over so many `pairs`."""
    return np.asarray(np.vecdot(*products) / max(pairs, 1))
