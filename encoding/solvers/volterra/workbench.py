"""What every step of a boosted fit starts from, and how it turns networks into a result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.volterra.descent import Learner
from encoding.solvers.volterra.ensemble import Ensemble
from encoding.solvers.volterra.losses import Loss, SquaredLoss
from encoding.solvers.volterra.network import Parameters, VolterraNetwork, monomials
from encoding.solvers.volterra.poisson import PoissonLoss
from encoding.solvers.volterra.rounds import Settings, Target
from encoding.solvers.volterra.whitening import Frames, Whitening
from streams.compute.devices import Array, to_host
from streams.matrices import Indices, Matrix, Values
from streams.sources import spans

_READING = Lock()  # a source may allow only one reader


@dataclass(frozen=True, eq=False)
class Workbench:
    """The whitened frames and the responses, as a step is given them.

    Attributes
    ----------
    source : The learner that this process's threads share, or what loads one on a worker.
    count_units : Each target's, under the Poisson loss.
    """

    source: Learner | Callable[[], Learner]
    whitenings: list[Whitening]
    settings: Settings
    count_units: Values | None

    def learner(self) -> Learner:
        return self.source if isinstance(self.source, Learner) else self.source()

    def loss(self, learner: Learner, which: Indices) -> Loss:
        samples, units = learner.samples, self.count_units
        with _READING:
            values, observed = samples.responses(which, as_counts=units is not None)
            if units is None:
                return SquaredLoss(samples, learner.nuisance, values, observed)
            values /= samples.device.put(units[which, None])
            return PoissonLoss(samples, learner.nuisance, values, observed)

    def levels(self, learner: Learner, which: Indices) -> Values:
        """What the responses were read about. A drive has no such level."""
        return np.asarray(learner.samples.design.level[which] * (self.count_units is None))

    def fold(self, learner: Learner, networks: Sequence[Any]) -> None:
        """Turn the `filters` of each from the whitened frames to the design's own columns."""
        for band, whitening in enumerate(self.whitenings):
            whitened = [each.filters[band] for each in networks]
            frames = Frames.of(learner.samples.design, band)
            folded = _folded(np.vstack(whitened), frames, whitening)
            cuts = np.cumsum(list(map(len, whitened)))[:-1]
            for each, filters in zip(networks, np.split(folded, cuts), strict=True):
                each.filters[band] = filters


def _folded(filters: NDArray[np.float32], frames: Frames, whitening: Whitening) -> Array:
    """`filters` on a band's whitened frames, as filters on the design's own columns."""
    design, device = frames.design, frames.design.resources.device
    factors, whitening = frames.to_design, whitening.on(device)
    folded = np.empty((len(filters), len(factors)), design.dtype)
    for first, last in spans(0, len(filters), frames.block):
        folded[first:last] = to_host(whitening.fold(device.put(filters[first:last]))) * factors
    return folded


def unfactored(
    layers: list[Parameters], network: VolterraNetwork
) -> tuple[list[Matrix], NDArray[np.float64]]:
    """The filters and weights of some networks, as an Ensemble holds them."""
    parts = [network.unfactored(each) for each in layers]
    filters: list[Matrix] = [
        np.vstack([np.zeros((0, path.width), np.float32), *(own[band] for own, _ in parts)])
        for band, path in enumerate(network.paths)
    ]
    return filters, np.array([own for _, own in parts]) if parts else np.zeros(
        (0, network.units, 0)
    )


def steps_of(target: Target) -> NDArray[np.float64]:
    """(orders, networks)."""
    return np.array([np.pad(each, (0, len(target.networks) - len(each))) for each in target.steps])


def outputs_of(target: Target, used: Indices, units: int) -> NDArray[np.float64]:
    """Those of the `used` networks, as an Ensemble holds them."""
    orders, steps = len(target.steps), steps_of(target)
    outputs = np.zeros((orders, len(used), orders, units))
    for place, index in enumerate(used):
        own = target.networks[index]["outputs"]
        powers = target.spread * monomials(len(own)) @ own
        outputs[:, place, : len(own)] = steps[:, index, None, None] * powers
    return outputs


def ensemble_of(target: Target, level: float, network: VolterraNetwork) -> Ensemble:
    """A target's networks in the response's units, still on the whitened frames."""
    used = np.flatnonzero(steps_of(target).any(axis=0))
    filters, weights = unfactored([target.networks[index] for index in used], network)
    outputs = outputs_of(target, used, network.units)
    intercepts = level - target.spread * np.array(target.means)
    return Ensemble(filters, weights, outputs, intercepts, np.array(target.scores))
