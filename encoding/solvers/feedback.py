"""What past spikes add to each unit's drive: its own history, and coupling from other units.

A filter has weights at lags of 1 sample and more, so no bin sees itself or a later one. It acts on
counts less their mean in training. Where they are unknown, as before a run, at invalid samples or
for a unit that is absent, they rest at that mean.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Array, Device
from streams.matrices import Flags, Indices, Matrix, Values
from streams.storage.records import storable

_CHUNK = 64


@dataclass(frozen=True, eq=False)
class Measured:
    """A run's counts, (samples, channels), and which of its samples are valid."""

    counts: Matrix
    valid: Flags | None = None

    def past(
        self, start: int, stop: int, reach: int, channels: Indices, means: Values, dtype: Any
    ) -> NDArray[Any]:
        """Samples [start − reach, stop − 1) of some rising `channels`, about their `means`."""
        window = np.zeros((stop - start + reach - 1, len(channels)), dtype)
        first, last = max(start - reach, 0), stop - 1
        if first < last:
            counts = np.asarray(self.counts[first:last, int(channels[0]) : int(channels[-1]) + 1])
            if len(channels) < counts.shape[1]:
                counts = counts[:, channels - channels[0]]
            known = window[first - last :]
            known[:] = counts - means.astype(dtype)
            known[~np.isfinite(known)] = 0
            if self.valid is not None:
                known[~self.valid[first:last]] = 0
        return window


def filtered(window: NDArray[Any], basis: Values, device: Device) -> Array:
    """(samples, bases, channels) on the device, from a window as `Measured.past` gives it.

    `basis` is (lags, bases). A chunk of samples at a time is one product with a banded matrix.
    """
    xp, (reach, count) = device.xp, basis.shape
    length, width = len(window) - reach + 1, window.shape[1]
    banded = np.zeros((_CHUNK, count, _CHUNK + reach - 1), window.dtype)
    for row in range(_CHUNK):
        banded[row, :, row : row + reach] = basis[::-1].T
    starts = np.arange(0, length, _CHUNK)
    places = np.minimum(starts[:, None] + np.arange(banded.shape[2]), len(window) - 1)
    chunks = xp.take(device.put(window), device.put(places.ravel()), axis=0)
    chunks = xp.reshape(chunks, (*places.shape, width))
    values = device.put(banded.reshape(_CHUNK * count, -1)) @ chunks
    return xp.reshape(values, (-1, count, width))[:length, ...]


@storable("feedback")
@dataclass(frozen=True, eq=False)
class Feedback:
    """The filters of some units, on bases of shape (lags, bases).

    Attributes
    ----------
    channels, means, most : Each unit's channel, and its mean and largest count in training.
    history : (units, bases).
    coupling : (units, bases, source units), or None.
    statistic : (units, source units): Wald's χ² of each coupling, with one degree a basis.
    """

    channels: Indices
    means: Values
    most: Values
    history_basis: Values
    history: Matrix
    coupling_basis: Values | None = None
    coupling: Matrix | None = None
    statistic: Matrix | None = None

    @property
    def bytes_a_sample(self) -> int:
        """What `drive` takes, roughly."""
        bases = [each for each in (self.history_basis, self.coupling_basis) if each is not None]
        return 16 * len(self.channels) * sum(2 + b.shape[1] + len(b) // _CHUNK for b in bases)

    def drive(self, measured: Measured, start: int, stop: int, device: Device, dtype: Any) -> Array:
        """(samples, units), on the device."""

        def features(basis: Values) -> Array:
            window = measured.past(start, stop, len(basis), self.channels, self.means, dtype)
            return filtered(window, basis, device)

        xp, own = device.xp, device.put(np.asarray(self.history).T, dtype)
        drive = xp.sum(features(self.history_basis) * own, axis=1)
        if self.coupling_basis is not None:
            weights = device.put(np.asarray(self.coupling).reshape(len(self.channels), -1), dtype)
            drive += xp.reshape(features(self.coupling_basis), (stop - start, -1)) @ weights.T
        return drive

    def history_filters(self) -> Values:
        """(lags, units): what one spike adds to its own unit's drive."""
        return self.history_basis @ np.asarray(self.history).T

    def coupling_filters(self) -> Values | None:
        """(lags, source units, units): what one spike adds to the others' drives."""
        if self.coupling_basis is None:
            return None
        return np.einsum("lk,uks->lsu", self.coupling_basis, np.asarray(self.coupling))
