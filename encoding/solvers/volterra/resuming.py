"""Carrying on from an earlier fit, whose runs are no longer at hand.

Each order starts from what the earlier fit predicts at that order, and boosts on what is left of
the new runs. Its networks start in the directions that the earlier fit found, so that they can
correct those. The earlier networks stay as they are. In full, the new ones would trade the earlier
runs' noise for that of the new runs, so they count by the new runs' share of the samples.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.solvers.volterra.ensemble import Boosted, Ensemble
from encoding.solvers.volterra.network import Parameters, VolterraNetwork
from encoding.solvers.volterra.rounds import Booster, Target
from encoding.solvers.volterra.samples import READ_ROWS, Samples
from encoding.solvers.volterra.whitening import Frames, Whitening
from streams.compute.devices import Array, to_host
from streams.compute.threads import steady_rounding
from streams.matrices import Flags, Indices, LazyMatrix, Matrix, Values
from streams.sources import BLOCK_BYTES, spans

_JOINED_AT_ONCE = 8  # targets in a step on a cluster


class _Predicted(LazyMatrix):
    """A single run's predictions less their intercepts, by target and then by order."""

    seeks_columns = False

    def __init__(self, design: LazyDesign, fit: Boosted) -> None:
        self.design, self.orders = design, len(fit.ensembles[0].intercepts)
        ensembles = [replace(each, intercepts=0 * each.intercepts) for each in fit.ensembles]
        self.fit = replace(fit, ensembles=ensembles)
        self.shape = (design.recordings[0].length, len(ensembles) * self.orders)
        self.dtype = np.dtype(np.float32)

    @steady_rounding()
    def read(self, start: int, stop: int, columns: slice) -> NDArray[np.float32]:
        design, device = self.design, self.design.resources.device
        values = np.empty((stop - start, self.shape[1]), self.dtype)
        rows = min(4096, max(64, BLOCK_BYTES // (8 * sum(band.width for band in design.bands))))
        for first, last in spans(start, stop, rows):
            windows = design.windows(0, first, last)
            for order in range(self.orders):
                fit = replace(self.fit, order=order + 1)
                found = to_host(fit.polynomials(design.bands, windows, device))
                values[first - start : last - start, order :: self.orders] = found
        return values[:, columns]


@dataclass(frozen=True, eq=False)
class Start:
    """What the targets `which` carry on from.

    Attributes
    ----------
    ensembles : Their earlier ones, which are empty for those that had a fault.
    found : (targets, orders): where the earlier fit is more than a constant.
    shares : Of each one's samples, the share that its ensemble has seen.
    predicted : For each new run, what `_Predicted` gives for all the targets.
    """

    ensembles: list[Ensemble]
    found: Flags
    shares: Values
    predicted: list[Matrix]
    which: slice

    @classmethod
    def of(cls, whole: LazyDesign, added: LazyDesign, fit: Boosted, known: Indices) -> "Start":
        """For the targets of the `added` runs. Of their `fit`, the `known` channels have one."""
        channels, first = np.flatnonzero(added.faults == 0), -len(added.recordings)
        counts = whole.present.T * [each.count for each in whole.recordings]
        counts = counts[added.faults[whole.faults == 0] == 0]
        shares = counts[:, :first].sum(axis=1) / counts.sum(axis=1) * np.isin(channels, known)
        lazy = {
            f"predicted-{run}": _Predicted(added.only_run(run), fit)
            for run in range(len(added.recordings))
        }
        predicted = added.work.copy("Predicting", lazy)
        return cls(fit.ensembles, fit.found(), shares, predicted, slice(0, len(channels)))

    def part(self, which: slice) -> "Start":
        return Start(
            self.ensembles[which], self.found[which], self.shares[which], self.predicted, which
        )

    def give_to(self, booster: Booster, whitenings: list[Whitening]) -> None:
        samples, network = booster.learner.samples, booster.learner.network
        first = [_directions(each, samples.design, network, whitenings) for each in self.ensembles]
        booster.carry_on(partial(self._series, samples), self.found, first)

    def _series(self, samples: Samples, order: int) -> Array:
        orders = len(self.ensembles[0].intercepts)
        columns = slice(self.which.start * orders, self.which.stop * orders)
        values = np.zeros((len(self.ensembles), len(samples.role)), np.float32)
        for place, run in zip(samples.places, self.predicted, strict=True):
            for first, last in spans(0, len(run), READ_ROWS):
                part = run[first:last, columns][:, order - 1 :: orders]
                values[:, place + first : place + last] = part.T
        return samples.device.put(values)

    def weigh(self, added: list[Ensemble], targets: list[Target], levels: Values) -> None:
        """Shrink the `added` ensembles, and give them the intercepts of all the runs."""
        for old, found, share, new, target, level in zip(
            self.ensembles, self.found, self.shares, added, targets, levels, strict=True
        ):
            weight = 1 - share if found.any() else 1.0
            without = level - target.spread * np.array(target.starting_means)  # on the new runs
            pooled = share * old.intercepts + (1 - share) * without
            new.outputs[:] *= weight
            new.intercepts[:] = pooled + weight * (new.intercepts - without)


def _by_band(ensemble: Ensemble, bands: list[Band]) -> list[tuple[Values, NDArray[Any]]]:
    """Weights, (networks, units, terms, filters), and filters, (networks, filters, features)."""
    (count, units, _), parts, first = ensemble.weights.shape, [], 0
    for band, filters in zip(bands, ensemble.filters, strict=True):
        width = len(filters) // max(count, 1)
        weights = ensemble.weights[..., first : (first := first + band.n_terms * width)]
        filters = np.asarray(filters).reshape(count, width, band.width)
        parts.append((weights.reshape(count, units, band.n_terms, width), filters))
    return parts


def _directions(
    ensemble: Ensemble, design: LazyDesign, network: VolterraNetwork, whitenings: list[Whitening]
) -> Parameters | None:
    """Layers with those of the first network of the highest order, if that is above 1."""
    powers = ensemble.outputs[-1].any(axis=2)
    if not powers[:, 1:].any():
        return None
    chosen = int(powers[:, np.flatnonzero(powers.any(axis=0))[-1]].argmax())
    device, weights, filters = design.resources.device, [], []
    for index, (mixes, own) in enumerate(_by_band(ensemble, design.bands)):
        factors = Frames.of(design, index).to_design
        on_frames = device.put(own[chosen] / np.where(factors > 0, factors, np.inf), np.float32)
        filters.append(to_host(whitenings[index].on(device).unfold(on_frames)))
        weights.append(mixes[chosen])
    return network.factored(filters, weights)


def joined(design: LazyDesign, ensembles: list[list[Ensemble]]) -> list[Ensemble]:
    """For each target, one ensemble of its several, with the intercepts and scores of the last.

    All networks must have as many filters, so those of narrower whitened frames are padded.
    """
    work = design.work
    every = [each for own in ensembles for each in own]
    widths = np.max([[len(f) // max(len(e.weights), 1) for f in e.filters] for e in every], axis=0)
    if work.client is None:
        return _joined(ensembles, design.bands, widths)
    steps = {
        str(first): (ensembles[first:last], design.bands, widths)
        for first, last in spans(0, len(ensembles), _JOINED_AT_ONCE)
    }
    found = replace(work, progress=None).map("", _joined, steps)
    return [each.in_memory(with_filters=False) for some in found for each in some]


def _joined(ensembles: list[list[Ensemble]], bands: list[Band], widths: Indices) -> list[Ensemble]:
    def padded(arrays: list[NDArray[Any]], axis: int, width: int) -> NDArray[Any]:
        edges = np.zeros((len(arrays), arrays[0].ndim, 2), int)
        edges[:, axis, 1] = [width - each.shape[axis] for each in arrays]
        return np.concatenate(list(map(np.pad, arrays, edges)))

    found = []
    for own in ensembles:
        filters: list[Matrix] = []
        weights, layers = [], [_by_band(each, bands) for each in own]
        for index, (band, width) in enumerate(zip(bands, widths, strict=True)):
            mixes = padded([each[index][0] for each in layers], 3, width)
            weights.append(mixes.reshape(*mixes.shape[:2], band.n_terms * width))
            filters.append(
                padded([each[index][1] for each in layers], 1, width).reshape(-1, band.width)
            )
        outputs = np.concatenate([each.outputs for each in own], axis=1)
        last = own[-1].intercepts, own[-1].stopping_r2
        found.append(Ensemble(filters, np.concatenate(weights, axis=2), outputs, *last))
    return found
