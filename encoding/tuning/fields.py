"""Receptive fields, read out of a linear model's weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from encoding.model import Model
from streams.channels import Channels
from streams.errors import InputError
from streams.sources import BLOCK_BYTES, spans


@dataclass(frozen=True, eq=False)
class ReceptiveFields:
    """One value a channel, in the units of the features' positions. NaN if it was not fitted.

    `size` is the standard deviation of a Gaussian that spreads as far at half its height, and
    `lag` is when the weights are strongest, in seconds.
    """

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    size: NDArray[np.float64]
    lag: NDArray[np.float64]
    channels: Channels


def receptive_fields(
    model: Model,
    space: str | None = None,
    *,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
) -> ReceptiveFields:
    """Where in the stimulus each channel's excitatory weights lie.

    Weights for standardised features are summed over the features at each position, and over lags
    in proportion to the channel's own time course. The field is the part above half the peak.
    Positions come from the features' table, or from `x` and `y`, one value a feature.
    """
    index = model.space_index(space)
    used = list(model.design.spaces.values())[index]
    described = used.columns.describe()
    given = [described.get(key) if value is None else value for key, value in (("x", x), ("y", y))]
    if any(value is None or np.size(value) != used.band.width for value in given):
        raise InputError(
            f"pass `x` and `y`, a position for each of the {used.band.width} features of "
            f"{used.band.name!r}"
        )
    positions = np.column_stack([np.ravel(np.asarray(value, float)) for value in given])
    order = np.lexsort(positions.T)
    starts = np.flatnonzero(np.r_[True, np.diff(positions[order], axis=0).any(axis=1)])
    places = positions[order][starts]
    scales = getattr(model.solution, "scales", None)
    scale = 1.0 if scales is None else np.nan_to_num(scales[index], posinf=0)[:, None]
    found = np.full((4, len(model.channels)), np.nan)
    step = max(1, 4 * BLOCK_BYTES // (8 * used.band.n_lags * used.band.width))
    for first, last in spans(0, len(model.channels), step):
        weights = model.weights(space, channels=slice(first, last))
        values = np.nan_to_num(weights.values * scale)
        maps = np.add.reduceat(values[:, order], starts, axis=1).transpose(2, 0, 1)
        found[:, first:last] = _fields(maps, places, weights.lags)
    return ReceptiveFields(found[0], found[1], found[2], found[3], model.channels)


def _fields(maps: NDArray[Any], places: NDArray[Any], lags: NDArray[Any]) -> NDArray[np.float64]:
    """(x, y, size, lag) from (channels, lags, places) weights."""
    course = np.linalg.eigh(maps @ maps.transpose(0, 2, 1))[1][..., -1]
    peak = np.abs(course).argmax(axis=1)
    course *= np.sign(np.take_along_axis(course, peak[:, None], axis=1))
    field = np.einsum("cl,clp->cp", course, maps)
    mass = np.maximum(field - field.max(axis=1, keepdims=True) / 2, 0)
    mass /= np.where(mass.any(axis=1), mass.sum(axis=1), np.nan)[:, None]
    centre = mass @ places
    spread = np.maximum(mass @ (places**2).sum(axis=1) - (centre**2).sum(axis=1), 0)
    # The mean squared radius of a unit Gaussian's excess over half its height.
    unit = 2 - np.log(2) ** 2 / (1 - np.log(2))
    return np.vstack([centre.T, np.sqrt(spread / unit), lags[peak] + 0 * spread])
