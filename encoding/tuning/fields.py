"""Receptive fields, read out of a linear model's weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from encoding.design.bands import Band
from encoding.model import Model
from encoding.results import Maps, Quantities, Quantity, Result
from streams.channels import Channels
from streams.compute.devices import to_host
from streams.errors import InputError
from streams.sources import BLOCK_BYTES, spans

if TYPE_CHECKING:
    pass

_FINEST_BINS = 64
_CENTRES_A_SIDE = 32
_SHARPNESS = 4
# An excitatory field should win over its own suppressive surround.
_SUPPRESSIVE_SHARE = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class ReceptiveFields(Result):
    """One value a channel, in the units of the features' positions. NaN if it was not fitted.

    `size` is the Gaussian's standard deviation, and `lag` is when it is strongest, in seconds.
    """

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    size: NDArray[np.float64]
    lag: NDArray[np.float64]
    channels: Channels

    quantities: ClassVar[Quantities] = {
        "field_x": Quantity("field's x", "feature units"),
        "field_y": Quantity("field's y", "feature units"),
        "field_size": Quantity("field's size", "feature units"),
        "field_lag": Quantity("field's lag", "s"),
    }

    @property
    def maps(self) -> Maps:
        """The `field_` columns are kept apart from a voxel's own position."""
        return dict(zip(self.quantities, (self.x, self.y, self.size, self.lag), strict=True))

    def __repr__(self) -> str:
        found = np.isfinite(self.size)
        text = f"{found.sum():,} of {len(found):,} channels"
        if found.any():
            size, lag = np.median(self.size[found]), np.median(self.lag[found])
            text += f"; median size {size:.3g}, median lag {lag:.3g} s"
        return f"ReceptiveFields({text})"


def receptive_fields(
    model: Model,
    space: str | None = None,
    *,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
) -> ReceptiveFields:
    """The Gaussian that matches each channel's weights.

    Weights for standardised features are averaged at each position. Small Gaussians then vote for
    the centre by how well they match, so a few stray weights, such as those of a fixation dot, do
    not move it, and an unclear field falls between its candidates. Positions come from the
    features' table, or from `x` and `y`, one value a feature. Those of `Raw` frames are pixels from
    the top left one.

    A `GaussianReadout` has found its fields already. They are in frame heights from the top left
    corner, and NaN for a channel that reads the whole map.
    """
    index = model.design.space_index(space)
    used = list(model.design.spaces.values())[index]
    if used.band.maps and model.solution.fields and x is None and y is None:
        return _of_readout(model, used.band)
    described = used.columns.describe()
    given = [
        described.get(key, described.get(in_pixels)) if value is None else value
        for key, in_pixels, value in (("x", "column", x), ("y", "row", y))
    ]
    if any(value is None or to_host(value).size != used.band.width for value in given):
        raise InputError(
            f"pass `x` and `y`, a position for each of the {used.band.width} features of "
            f"{used.band.name!r}"
        )
    positions = np.column_stack([to_host(value).astype(float).ravel() for value in given])
    extent = np.ptp(positions, axis=0).max()
    if not np.isfinite(positions).all() or extent == 0:
        raise InputError(f"the features of {used.band.name!r} need finite positions that differ")
    bins = np.round((positions - positions.min(axis=0)) / extent * _FINEST_BINS) @ [1, 1000]
    order = np.argsort(bins, kind="stable")
    _, starts, counts = np.unique(bins[order], return_index=True, return_counts=True)
    matcher = _Matcher(np.add.reduceat(positions[order], starts) / counts[:, None])
    scale = model.solution.units[index][:, None]
    found = np.full((4, len(model.channels)), np.nan)
    widest = max(used.band.width, len(matcher.coarse))
    for first, last in spans(
        0, len(model.channels), max(1, BLOCK_BYTES // used.band.n_lags // widest)
    ):
        weights = model.weights(space, channels=slice(first, last))
        maps = np.add.reduceat((weights.values * scale)[:, order], starts, axis=1) / counts[:, None]
        maps = np.nan_to_num(maps.transpose(2, 0, 1))
        maps /= np.maximum(np.abs(maps).max(axis=(1, 2), keepdims=True), 1e-300)
        gaussians, course = matcher.match(maps.astype(np.float32, order="C"))
        fields = np.vstack([gaussians.T, weights.lags[course.argmax(axis=1)]])
        found[:, first:last] = np.where(course.max(axis=1) > 0, fields, np.nan)
    return ReceptiveFields(found[0], found[1], found[2], found[3], model.channels)


def _of_readout(model: Model, band: Band) -> ReceptiveFields:
    lag = np.full(len(model.channels), band.first / model.rate)
    step = max(1, BLOCK_BYTES // (8 * band.n_lags * band.width))
    for first, last in spans(0, len(lag), step) if band.n_lags > 1 else ():
        weights = model.weights(band.name, channels=slice(first, last))
        lag[first:last] = weights.lags[(weights.values**2).sum(axis=1).argmax(axis=0)]
    x, y, size = model.solution.fields.values()
    return ReceptiveFields(x, y, size, np.where(np.isnan(size), np.nan, lag), model.channels)


class _Matcher:
    """A grid of Gaussians (x, y, size) over the places that have weights."""

    def __init__(self, places: NDArray[np.float64]) -> None:
        self.places = places.astype(np.float32)
        low, high = places.min(axis=0), places.max(axis=0)
        extent = (high - low).max()
        step = extent / _CENTRES_A_SIDE
        smallest = extent / max(2 * len(places) ** (1 / np.count_nonzero(high - low)), 8)
        self.sizes = np.geomspace(smallest, extent / 2, 24)
        axes = [
            np.linspace(a, b, round((b - a) / step) + 1) for a, b in zip(low, high, strict=True)
        ]
        # A broad Gaussian would follow gradients across the map, so only small ones place a field.
        sizes = np.geomspace(max(smallest, step * 0.75), extent / 8, 5)
        self.coarse = np.stack(np.meshgrid(*axes, sizes), axis=-1).reshape(-1, 3)
        self.templates = self._templates(self.coarse)

    def _templates(self, gaussians: NDArray[np.float64]) -> NDArray[np.float32]:
        x, y, size = gaussians.astype(np.float32).T[:, :, None]
        distance = (self.places[:, 0] - x) ** 2 + (self.places[:, 1] - y) ** 2
        templates = np.exp(-np.minimum(distance / (2 * size**2), 30))
        templates -= templates.mean(axis=1, keepdims=True)
        # The floor keeps a Gaussian that falls between the places from being scaled up to win.
        return np.asarray(templates / np.maximum(np.linalg.norm(templates, axis=1), 0.5)[:, None])

    def match(self, maps: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[Any]]:
        """The Gaussians and their time courses, for (channels, lags, places) weights."""

        def energy(courses: NDArray[Any]) -> NDArray[Any]:
            sides = [(np.maximum(sign * courses, 0) ** 2).sum(axis=1) for sign in (1, -1)]
            return np.asarray(np.maximum(sides[0], _SUPPRESSIVE_SHARE * sides[1]))

        every = (maps.reshape(-1, maps.shape[2]) @ self.templates.T).reshape(*maps.shape[:2], -1)
        votes = energy(every)
        votes = (votes / np.maximum(votes.max(axis=1, keepdims=True), 1e-30)) ** _SHARPNESS
        best = votes @ self.coarse / np.maximum(votes.sum(axis=1, keepdims=True), 1)
        course = np.zeros(maps.shape[:2], np.float32)
        for size in self.sizes:
            trial = np.column_stack([best[:, :2], np.full(len(best), size)])
            tried = np.vecdot(maps, self._templates(trial)[:, None])
            better = energy(tried) > energy(course)
            best[better], course[better] = trial[better], tried[better]
        return best, np.abs(course)
