"""A model's best channels, and their tuning, read a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recipe import Space
from encoding.design.scaling import feature_statistics
from encoding.lags import Lags
from encoding.model import Model
from encoding.solvers.contract import PenalisedFit
from streams.compute.devices import Device, is_device_array, to_host
from streams.errors import InputError
from streams.matrices import Indices, LazyMatrix, Matrix, Values
from streams.sources import BLOCK_BYTES, spans

_CHANNELS_A_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class Tunings:
    """Channels as (channels, features) `rows`, and the `merit` with which each counts."""

    rows: Matrix
    merit: Values

    def blocks(self) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        for first, last in spans(0, len(self.merit), _CHANNELS_A_BLOCK):
            yield slice(first, last), self.rows[first:last]

    def held(self, budget: int) -> "Tunings":
        """In memory if that takes no more than `budget`, so that later passes are free."""
        if 4 * np.prod(self.rows.shape) > budget:
            return self
        return replace(self, rows=np.concatenate([block for _, block in self.blocks()]))

    def along(self, axes: NDArray[Any]) -> Values:
        """(channels, axes), for (features, axes)."""
        single = axes.astype(np.float32)
        return np.concatenate([block @ single for _, block in self.blocks()], dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Subject:
    """One feature space of one ridge model, over some of its lags."""

    name: str
    model: Model
    index: int
    lags: NDArray[np.bool_]

    @classmethod
    def of(cls, name: str, model: Model, space: str | None, lags: Lags | None) -> "Subject":
        if not isinstance(model, Model):
            raise TypeError(f"{name} is a {type(model).__name__}, not a fitted Model")
        if not isinstance(lags, Lags | None):
            raise InputError(f"lags must be such as Lags(4, 6), in seconds, not {lags!r}")
        if not isinstance(model.solution, PenalisedFit):
            raise InputError(
                f"{name} was fitted by {model.solution.solver}, which is no ridge fit with "
                "cross-validated scores to choose channels by; fit it with RidgeCV or BandedRidgeCV"
            )
        try:
            index = model.design.space_index(space)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        fitted = model.design.bands[index].lags
        wanted = np.isin(fitted, fitted if lags is None else lags.samples(model.design.rate))
        if not wanted.any():
            raise InputError(
                f"{name} has weights from {fitted[0] / model.rate:g} to "
                f"{fitted[-1] / model.rate:g} s, and none within {lags}"
            )
        return cls(name, model, index, wanted)

    @property
    def solution(self) -> PenalisedFit:
        assert isinstance(self.model.solution, PenalisedFit)
        return self.model.solution

    @property
    def space(self) -> Space:
        return list(self.model.design.spaces.values())[self.index]

    @property
    def scale(self) -> Values:
        """The unit in which each feature was penalised. Infinite for one that never varied."""
        return self.solution.scales[self.index]

    @property
    def merit(self) -> Values:
        """Each channel's cross-validated R², or with several bands this one's part of it.

        Otherwise a channel that follows only another band would count fully, with its noise.
        """
        solution = self.solution
        sizes = np.array([band.size for band in solution.bands], float)
        if known := solution.training:
            sizes = feature_statistics(solution.bands, known[0], solution.fit_intercept)[2]
        variance = solution.band_weights * sizes
        share = variance[:, self.index] / np.maximum(variance.sum(axis=1), 1e-300)
        return np.asarray(np.where(solution.faults == 0, solution.cv_r2 * share, np.nan))

    def among(self, channels: Any) -> Indices:
        """The fitted channels that a mask, indices or a slice picks, in order."""
        count = len(self.model.channels)
        channels = to_host(channels) if is_device_array(channels) else channels
        try:
            picked = np.unique(np.arange(count)[channels])
        except IndexError as error:
            raise InputError(
                f"{self.name}: `channels` must be a mask over its {count:,} channels, or their "
                f"indices ({error})"
            ) from None
        return np.asarray(picked[self.solution.faults[picked] == 0])

    def best(self, count: int | None, min_r2: float, channels: Any) -> Indices:
        """Up to `count` of `channels` whose merit is above `min_r2`, in order."""
        merit, allowed = self.merit, self.among(slice(None) if channels is None else channels)
        allowed = allowed[merit[allowed] > min_r2]
        return np.sort(allowed[np.argsort(-merit[allowed], kind="stable")[:count]])

    def tunings(self, channels: Indices, places: Indices, scale: Values, device: Device) -> Tunings:
        """For a space whose features have `scale`, and lie at `places` of the model's, or at -1."""
        merit = np.maximum(self.merit[channels], 0)
        return Tunings(_Rows(self, channels, places, scale, device), merit)


class _Rows(LazyMatrix):
    """Each channel's weights in the space's units, at unit length, averaged over the lags."""

    def __init__(
        self, subject: Subject, channels: Indices, places: Indices, scale: Values, device: Device
    ) -> None:
        self.subject, self.channels, self.places, self.device = subject, channels, places, device
        self.scale = np.where(places >= 0, scale, 0)[:, None]
        self.shape, self.dtype = (len(channels), len(places)), np.dtype(np.float32)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        subject, band = self.subject, self.subject.space.band
        step = max(16, BLOCK_BYTES // (4 * band.n_lags * band.width))
        rows = []
        for first, last in spans(start, stop, step):
            chosen = self.channels[first:last]
            weights = subject.model.weights(band.name, channels=chosen, device=self.device).values
            total, power = np.zeros((len(self.places), len(chosen))), np.zeros(len(chosen))
            for lag in np.flatnonzero(subject.lags):
                scaled = np.nan_to_num(weights[lag][self.places], copy=False) * self.scale
                total += scaled
                power += np.einsum("ij,ij->j", scaled, scaled)
            length = np.sqrt(power * subject.lags.sum())
            rows.append((total / np.where(length > 0, length, 1)).T[:, columns].astype(self.dtype))
        return np.concatenate(rows)
