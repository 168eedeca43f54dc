"""Weights by lag and feature, reduced to the few small plots that suit a feature space."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recipe import Space

_BARS, _LINES, _FRAMES, _POINTS, _FIELD_SIDE, _LARGEST_SIDE = 14, 8, 4, 64, 24, 96
_PROPERTIES = {
    "direction": ("Direction of motion", "degrees"),
    "orientation": ("Orientation", "degrees"),
    "frequency": ("Spatial frequency", "cycles a frame height"),
    "temporal_frequency": ("Temporal frequency", "Hz"),
}


@dataclass(frozen=True, eq=False)
class Panel:
    """One plot for each of some channels.

    `values` is (channels, items) for "bars", (channels, items, points) for "lines", and (channels,
    items, rows, columns) for "images". `picks` gives each item's place in `labels`.
    """

    kind: str
    title: str
    values: NDArray[Any]
    labels: Any = None
    picks: NDArray[np.intp] | None = None
    axes: dict[str, Any] = field(default_factory=dict)


def shrink(values: NDArray[Any], axis: int, most: int) -> NDArray[Any]:
    """Means of neighbours along an axis, so that at most `most` are left."""
    length = values.shape[axis]
    if length <= most:
        return values
    starts = np.arange(0, length, math.ceil(length / most))
    sums = np.moveaxis(np.add.reduceat(values, starts, axis), axis, -1)
    means: NDArray[Any] = sums / np.diff(starts, append=length).astype(values.dtype)
    return np.moveaxis(means, -1, axis)


class Reducer:
    """Makes a feature space's panels, in about `room` values a channel."""

    def __init__(self, space: Space, rate: float, room: int) -> None:
        self.table = {key: np.asarray(each) for key, each in space.columns.describe().items()}
        self.width, self.room = space.band.width, room
        self.lags = np.array(space.band.lags) / rate
        self.lag_names = np.array([f"lag {lag:.4g} s" for lag in self.lags])
        numbers = np.arange(self.width).astype(str)
        self.names = self.table.get("name", numbers).astype(str)
        self.named = space.band.categorical or not np.array_equal(self.names, numbers)
        if not self.named:
            self.names = np.strings.add("feature ", numbers)

    def __call__(self, filters: NDArray[Any]) -> list[Panel]:
        """For (channels, lags, features). The first panel stands for a channel in the table."""
        filters = np.nan_to_num(filters).astype(np.float32, copy=False)
        power = np.einsum("clf,clf->cl", filters, filters, dtype=np.float64)
        peak = power.argmax(axis=1)
        strongest = filters[np.arange(len(filters)), peak]
        strength = self._by_lag("Root mean square, by lag", np.sqrt(power / self.width)[:, None])
        if self._frame is not None:
            return [*self._pixels(filters, peak), *strength]
        if self._coverage is not None:
            return [self._field(strongest, peak), *self._properties(strongest), *strength]
        panels = self._features(filters)
        if not self.named and self.width > _LINES and len(self.lags) > 1:
            if self.width <= _LARGEST_SIDE:
                return [self._space_time(filters), *strength]
            return [panels[-1], *strength]
        return [*panels, *self._properties(strongest)]

    def _by_lag(
        self, title: str, courses: NDArray[Any], labels: Any = None, picks: Any = None
    ) -> list[Panel]:
        if len(self.lags) == 1:
            return []
        most = int(np.clip(self.room // (4 * courses.shape[1]), 8, _POINTS))
        axes = {"x": shrink(self.lags, 0, most).tolist(), "name": "lag (s)"}
        return [Panel("lines", title, shrink(courses, 2, most), labels, picks, axes)]

    def _features(self, filters: NDArray[Any]) -> list[Panel]:
        peaks = np.take_along_axis(filters, np.abs(filters).argmax(axis=1)[:, None], axis=1)[:, 0]
        order = np.argsort(-np.abs(peaks), axis=1, kind="stable")
        few, some = np.sort(order[:, :_LINES], axis=1), order[:, :_BARS]
        shown = np.take_along_axis(peaks, some, axis=1)
        some = np.take_along_axis(some, np.argsort(-shown, axis=1, kind="stable"), axis=1)
        courses = np.take_along_axis(filters, few[:, None], axis=2).transpose(0, 2, 1)

        def among(most: int) -> str:
            return f": the strongest {most} of {self.width:,}" * (self.width > most)

        names = self.names
        title = "Features" + ", each at its strongest lag" * (len(self.lags) > 1) + among(_BARS)
        bars = Panel("bars", title, np.take_along_axis(peaks, some, axis=1), names, some)
        lines = self._by_lag("By lag" + among(_LINES), courses, names, few)
        return [*lines, bars][: 1 if self.width == 1 else 2]

    def _space_time(self, filters: NDArray[Any]) -> Panel:
        across = shrink(filters, 2, max(8, self.room // 8))
        image = shrink(across, 1, min(_LARGEST_SIDE, max(8, self.room // across.shape[2])))
        note = f"features 0 to {self.width - 1} across; {self.lag_names[0]} at the top, "
        label = np.array([f"{note}{self.lag_names[-1]} at the bottom"])
        picks = np.zeros((len(filters), 1), np.intp)
        return Panel("images", "Receptive field", image[:, None], label, picks, {"aspect": 1.5})

    @cached_property
    def _frame(self) -> tuple[int, ...] | None:
        """(rows, columns, planes), if the features are the pixels of a frame in C order."""
        if not {"row", "column"} <= self.table.keys():
            return None
        places = [self.table["row"], self.table["column"]]
        rows, columns = (len(np.unique(each)) for each in places)
        shape = (rows, columns, self.width // (rows * columns))
        expected = np.indices(shape)[:2].reshape(2, -1)
        return shape if np.array_equal(places, expected) else None

    def _pixels(self, filters: NDArray[Any], peak: NDArray[np.intp]) -> list[Panel]:
        """The lags round the strongest or, of several planes, the first few at that lag."""
        assert self._frame is not None
        rows, columns, planes = self._frame
        frames = filters.reshape(*filters.shape[:2], *self._frame)
        channels = np.arange(len(filters))[:, None]
        if planes > 1:
            at_peak = frames[channels[:, 0], peak].transpose(0, 3, 1, 2)
            strong = np.argsort(-np.square(at_peak).sum(axis=(2, 3)), axis=1, kind="stable")
            shown = np.sort(strong[:, :_FRAMES], axis=1)
            images, picks = at_peak[channels, shown], peak[:, None] * planes + shown
            names = self.table.get("plane", np.arange(planes))[:planes]
            labels = np.array([f"plane {name}, {lag}" for lag in self.lag_names for name in names])
        else:
            count = int(np.clip(self.room // (rows * columns), 1, min(_FRAMES, len(self.lags))))
            first = np.clip(peak - (count - 1) // 2, 0, len(self.lags) - count)
            picks, labels = first[:, None] + np.arange(count), self.lag_names
            images = frames[channels, picks, ..., 0]
        share = math.sqrt(self.room / images[0].size)
        for axis, side in ((2, rows), (3, columns)):
            images = shrink(images, axis, int(np.clip(side * share, 4, _LARGEST_SIDE)))
        aspect = float(np.clip(columns / rows, 0.25, 8))
        return [Panel("images", "Receptive field", images, labels, picks, {"aspect": aspect})]

    @cached_property
    def _coverage(self) -> tuple[NDArray[np.float32], NDArray[np.float32]] | None:
        """Each feature's Gaussian, down and across a grid, if the features have positions."""
        if not all(key in self.table and self.table[key].dtype.kind in "iuf" for key in "xy"):
            return None
        y, x = (self.table[key].astype(float) for key in "yx")
        extent = max(np.ptp(x), np.ptp(y))
        if not 0 < extent < np.inf or not np.isfinite(x + y).all():
            return None
        usual = extent / math.sqrt(len(np.unique(x + 1j * y))) / 2
        step = (extent + 2 * usual) / min(_FIELD_SIDE, max(8, math.isqrt(self.room)))
        width = np.fmax(self.table.get("width", np.full(self.width, usual)), step / 2)
        parts = []
        for at in (y, x):
            count = max(1, round((np.ptp(at) + 2 * usual) / step))
            grid = (at.min() + at.max()) / 2 + step * (np.arange(count) - (count - 1) / 2)
            distance = np.minimum(((grid - at[:, None]) / width[:, None]) ** 2, 60)
            parts.append(np.exp(-distance / 2).astype(np.float32))
        return parts[0], parts[1]

    def _field(self, strongest: NDArray[Any], peak: NDArray[np.intp]) -> Panel:
        """At each place, the mean weight of the features that cover it."""
        assert self._coverage is not None
        down, across = self._coverage
        total = np.stack([strongest @ (row[:, None] * across) for row in down.T], axis=1)
        image = total / np.maximum(down.T @ across, 0.5)
        axes = {"aspect": image.shape[2] / image.shape[1]}
        return Panel(
            "images", "Receptive field", image[:, None], self.lag_names, peak[:, None], axes
        )

    def _properties(self, strongest: NDArray[Any]) -> list[Panel]:
        panels = []
        for key, (title, unit) in _PROPERTIES.items():
            if key not in self.table or self.table[key].dtype.kind not in "iuf":
                continue
            # A filter with no carrier has no angle, and one that stands still has no direction.
            needs = {
                "direction": ("frequency", "temporal_frequency"),
                "orientation": ("frequency",),
            }
            counted = np.isfinite(self.table[key])
            for other in self.table.keys() & needs.get(key, ()):
                counted &= self.table[other] != 0
            levels = np.unique(self.table[key][counted])
            if 1 < len(levels) <= _POINTS:
                members = (self.table[key][:, None] == levels) & counted[:, None]
                means = strongest @ (members / members.sum(axis=0)).astype(np.float32)
                axes = {"x": levels.tolist(), "name": unit, "levels": True}
                panels.append(Panel("lines", title, means[:, None], axes=axes))
        return panels
