"""Tuning curves and maps over a signal's values, drawn from a fit on a `Basis`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recipe import as_runs, channels_of, stimulus_for
from encoding.features.bases.space import Basis
from encoding.model import Model
from encoding.results import Maps, Quantities, Quantity, Result
from encoding.tuning.panels import chosen, merit_of, panels
from streams.channels import Channels, Columns
from streams.cleaning import kind_of
from streams.compute.devices import HOST
from streams.ephys.trials import trial_seconds
from streams.errors import InputError, listed
from streams.matrices import Values
from streams.run import Run
from streams.signals.averages import averaged, mapped_beneath
from streams.sources import BLOCK_BYTES, spans
from streams.stream import Stream

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POINTS = {1: 50, 2: 30, 3: 12}
# Without runs, a place is taken as unvisited if its bumps had less than this of an even share.
_SELDOM = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class TuningCurves(Result):
    """What a model predicts while a signal holds each value, and all else is at its mean.

    Attributes
    ----------
    values : (points, channels), or (x points, y points, channels). NaN where the signal never was.
    grid, signals : The points along each axis, and the axes' names.
    unit : "spikes/s" if the runs hold counts. Otherwise empty, for the cleaned response's own.
    measured : The runs' mean response around each point, laid out as `values`. None without runs.
    occupancy : The seconds that the runs spent around each point. None without runs.
    merit : What `plot` picks the best channels by.
    """

    values: Values
    grid: list[Values]
    signals: list[str]
    unit: str
    measured: Values | None
    occupancy: Values | None
    channels: Channels
    merit: Values

    @property
    def preferred(self) -> Values:
        """(channels, axes): where each curve peaks. NaN for a channel that was not fitted."""
        flat = self.values.reshape(-1, len(self.channels))
        places = np.unravel_index(
            np.nan_to_num(flat, nan=-np.inf).argmax(0), self.values.shape[:-1]
        )
        points = np.column_stack([axis[at] for axis, at in zip(self.grid, places, strict=True)])
        return np.where(np.isnan(flat.T).all(axis=1, keepdims=True), np.nan, points)

    @property
    def quantities(self) -> Quantities:
        preferred = {f"preferred_{name}": Quantity(f"preferred {name}") for name in self.signals}
        return {"peak": Quantity("peak response", self.unit), **preferred}

    @property
    def maps(self) -> Maps:
        peak = np.fmax.reduce(self.values.reshape(-1, len(self.channels)))
        return dict(zip(self.quantities, [peak, *self.preferred.T], strict=True))

    def __repr__(self) -> str:
        return f"TuningCurves({', '.join(self.signals)}; {len(self.channels):,} channels)"

    def plot(self, channels: Any = None) -> "Figure":
        """Curves or maps of `channels`, by name or position. By default the 12 that fit best.

        Measured responses are dots beside a curve, or a second map beneath the fitted one. A third
        axis is shown at its largest.
        """
        from encoding.figures import PLAIN_TEXT

        both = [each for each in (self.values, self.measured) if each is not None]
        rows, label = len(both) if len(self.grid) > 1 else 1, self.unit or "response"
        places = chosen(self.channels, channels, self.merit, 8 if rows > 1 else 12)
        figure, each = panels(self.channels, places, rows)
        for channel, axes in each:
            own = [values[..., channel] for values in both]
            if len(self.grid) > 1:
                self._draw_maps(figure, axes, own, label)
                continue
            axes[0].plot(self.grid[0], own[0], label="fitted")
            if len(own) > 1:
                axes[0].plot(self.grid[0], own[1], ".", color="0.4", label="measured")
        if len(self.grid) == 1 and len(both) > 1:
            figure.axes[0].legend(frameon=False, fontsize="small")
        figure.supxlabel(self.signals[0], **PLAIN_TEXT)
        figure.supylabel(self.signals[1] if len(self.grid) > 1 else label, **PLAIN_TEXT)
        return figure

    def _draw_maps(self, figure: "Figure", axes: list[Any], maps: list[Values], label: str) -> None:
        maps = [np.fmax.reduce(each.reshape(*each.shape[:2], -1), axis=2) for each in maps]
        fitted = maps[0][np.isfinite(maps[0])]
        low, high = (fitted.min(), fitted.max()) if len(fitted) else (0, 1)
        low = 0 if self.unit and high > 0 else low
        for one, values in zip(axes, maps, strict=True):
            image = one.pcolormesh(*self.grid[:2], values.T, vmin=low, vmax=high)
        figure.colorbar(image, ax=axes, label=label, shrink=0.8)
        if len(axes) > 1:
            axes[1].set_title("measured", fontsize="small")


def tuning_curves(
    model: Model,
    runs: Run | Sequence[Run] | None = None,
    *,
    space: str | None = None,
    signal: str | int | None = None,
    points: int | None = None,
) -> TuningCurves:
    """Each channel's tuning to a signal that the model sees through a `Basis`, for any regressor.

    Parameters
    ----------
    runs
        Set their measured responses beside the curves, and leave out places that they never visit.
    space : str
        The feature space, if the model has several bases.
    signal : str or int
        The column, if the basis has several whose effects add.
    points : int
        Along each axis. By default 50 for a curve, and 30 for a map.
    """
    bases = [k for k, each in model.design.feature_spaces.items() if isinstance(each, Basis)]
    name = bases[0] if space is None and len(bases) == 1 else space
    if name is None or name not in bases:
        raise InputError(
            f"tuning curves are over one Basis, named by `space`; the model has {bases or 'none'}"
        )
    axes = _Axes.of(model, name, signal, points)
    values, shape = _steady_responses(model, name, axes), (*map(len, axes.grid), -1)
    unit, measured, occupancy = "", None, None
    if runs is None:
        mean = model.solution.centres[model.design.space_index(name)]
        rows = axes.rows(mean)[:, axes.features]
        share = rows @ mean[axes.features] / rows.sum(axis=1) / mean[axes.features].mean()
        values[(share < _SELDOM) & (len(axes.grid) > 1)] = np.nan
    else:
        counts = kind_of(listed_runs := as_runs(runs)) == "counts"
        step = _seconds_a_sample(model, listed_runs)
        sums, samples = _binned(model, name, axes, listed_runs)
        seconds = step * samples
        unit, gain = ("spikes/s", 1 / step) if counts and _keeps_units(model) else ("", 1.0)
        values = np.where((seconds == 0)[:, None] & (len(axes.grid) > 1), np.nan, gain * values)
        occupancy = seconds.reshape(shape[:-1])
        measured = gain * sums.reshape(shape) if _keeps_units(model) else None
    merit = merit_of(model, np.fmax.reduce(values) - np.fmin.reduce(values))
    found = values.reshape(shape), axes.grid, axes.names, unit, measured, occupancy
    return TuningCurves(*found, model.channels, merit)


def _seconds_a_sample(model: Model, runs: list[Run]) -> float:
    steps = {trial_seconds(run.response) or 1 / model.rate for run in runs}
    if len(steps) > 1:
        raise InputError(
            f"these runs count spikes for {min(steps):g} s and for {max(steps):g} s; give runs "
            "with the window that the model was fitted on"
        )
    return steps.pop()


def _keeps_units(model: Model) -> bool:
    return not model.design.cleaning.standardize and model.design.cleaning.drift is None


def signals_of(model: Model, space: str) -> list[str]:
    """The names of the columns that a `Basis` has a curve for. One, if it is joint."""
    return list(dict.fromkeys(model.design.spaces[space].columns.describe()["signal"].tolist()))


@dataclass(frozen=True, eq=False)
class _Axes:
    """Points over some `columns` of a signal, on which some `features` of its `basis` depend."""

    basis: Basis
    columns: list[int]
    names: list[str]
    grid: list[Values]
    features: NDArray[np.bool_]

    @classmethod
    def of(cls, model: Model, space: str, signal: str | int | None, points: int | None) -> "_Axes":
        used, signals = model.design.spaces[space], signals_of(model, space)
        basis = used.features
        assert isinstance(basis, Basis) and basis.learnt
        at = signals.index(signal) if isinstance(signal, str) and signal in signals else signal
        if (at := 0 if at is None and len(signals) == 1 else at) not in range(len(signals)):
            raise InputError(f"{space!r} has a curve for {listed(signals)}; choose with signal=")
        assert isinstance(at, int)
        columns = list(range(len(basis.learnt))) if basis.is_joint else [at]
        names = signals[at].split(",") if basis.is_joint else [signals[at]]
        if len(names) != len(columns) or all(map(str.isdigit, names)):
            names = [f"{space} {k}" for k in columns] if len(basis.learnt) > 1 else [space]
        count = _POINTS.get(len(columns), 6) if points is None else points
        if not isinstance(count, int) or not 2 <= count <= 10 ** (6 / len(columns)):
            raise InputError(f"points must be 2 or more, and make at most a million, not {count!r}")
        middles = (np.arange(count) + 0.5) / count
        grid = [low + (high - low) * middles for low, high in (basis.learnt[k] for k in columns)]
        return cls(basis, columns, names, grid, used.columns.describe()["signal"] == signals[at])

    def rows(self, mean: Values) -> Values:
        """(points, features), with the functions of other columns at their `mean`."""
        values = np.zeros((np.prod(list(map(len, self.grid))), len(self.basis.learnt or ())))
        points = np.meshgrid(*self.grid, indexing="ij")
        values[:, self.columns] = np.column_stack([each.ravel() for each in points])
        return np.where(self.features, self.basis.evaluate(values), mean)

    def places(self, values: NDArray[Any]) -> NDArray[np.intp]:
        """The nearest point to each of the signal's samples."""
        values, indices = np.nan_to_num(values).reshape(len(values), -1), []
        for column, axis in zip(self.columns, self.grid, strict=True):
            index = np.floor((values[:, column] - axis[0]) / (axis[1] - axis[0]) + 0.5).astype(int)
            shapes = self.basis.shape
            wraps = (shapes if isinstance(shapes, str) else shapes[column]) == "circular"
            indices.append(index % len(axis) if wraps else index.clip(0, len(axis) - 1))
        return np.asarray(np.ravel_multi_index(indices, tuple(map(len, self.grid))))


def _steady_responses(model: Model, space: str, axes: _Axes) -> Values:
    """(points, channels): each point is held for as long as the lags reach, and then read."""
    fit, index = model.solution, model.design.space_index(space)
    band, rows = model.design.bands[index], axes.rows(fit.centres[index])
    before, held = max(band.last, 0), max(band.last, 0) + 1 + max(-band.first, 0)
    width = len(model.channels) + sum(each.size for each in fit.bands)
    found = []
    for first, last in spans(0, len(rows), max(1, BLOCK_BYTES // (8 * held * width))):
        # Margins at the mean, as other spaces' lags would find no events beyond the ends.
        margin = max(max(each.last, -each.first, 0) for each in fit.bands)
        length = (last - first) * held
        features = [np.tile(mean, (length + 2 * margin, 1)) for mean in fit.centres]
        features[index][margin : margin + length] = rows[first:last].repeat(held, axis=0)
        found.append(fit.predict(features, margin, margin + length, HOST)[before::held])
    return np.concatenate(found).astype(np.float64)


def _binned(model: Model, space: str, axes: _Axes, runs: list[Run]) -> tuple[Values, Values]:
    """The mean response at each point, (points, channels), and the samples spent there."""
    from scipy.sparse import csr_array

    size = int(np.prod(list(map(len, axes.grid))))
    (sums, counts), samples = np.zeros((2, size, len(model.channels))), np.zeros(size)
    for run in runs:
        model.design.check_rate(str(run), run.response)
        if difference := model.channels.difference(channels_of(run.response)):
            raise InputError(f"{run} has other channels than the model: {difference}")
        signal = stimulus_for(space, run.stimulus)
        assert isinstance(signal, Stream)

        def one_hot(values: NDArray[Any]) -> NDArray[Any]:
            return np.asarray(axes.places(values)[:, None] == np.arange(size), np.float32)

        shares = averaged(
            mapped_beneath(signal, one_hot, Columns(size, {}), None), run.response.clock
        )
        step = max(1, min(run.response.block, shares.block))
        for first, last in spans(0, len(run.response), step):
            valid = np.ones(last - first, bool) if run.valid is None else run.valid[first:last]
            share = csr_array(np.nan_to_num(shares.read(first, last)[valid]).T.astype(float))
            values = run.response.read(first, last).reshape(last - first, -1)[valid]
            sums += share @ np.where(np.isfinite(values), values, 0)
            counts += share @ np.isfinite(values).astype(float)
            samples += share.sum(axis=1)
    return sums / np.where(counts > 0, counts, np.nan), samples
