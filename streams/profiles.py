"""How a column's values are spread out, beyond their variance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streams.compute.algebra import column_sums
from streams.compute.devices import HOST, Array, Device, to_host
from streams.storage.records import storable


@storable("profile")
@dataclass(frozen=True, eq=False)
class Profile:
    """One value a column. Profiles of blocks of rows add up to that of them all.

    Attributes
    ----------
    low, high : the extremes
    squares, distances : Σ d² and Σ |d|, where d is a value less the mean of its block
    """

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    squares: NDArray[np.float64]
    distances: NDArray[np.float64]

    @classmethod
    def of(cls, rows: Array, origin: Array, step: int, device: Device = HOST) -> "Profile":
        """The profile of `rows + origin`, (samples, columns), in blocks of `step` samples."""
        xp, (height, width), parts = device.xp, rows.shape, []
        whole = height // step * step
        for first, last in ((0, whole), (whole, height)):
            if first == last:
                continue
            blocks = xp.reshape(rows[first:last, :], (-1, min(step, last - first), width))
            totals = np.einsum("kij->kj", blocks) if device.is_host else xp.sum(blocks, axis=1)
            away = xp.reshape(xp.abs(blocks - totals[:, None, :] / blocks.shape[1]), (-1, width))
            ends = [
                xp.astype(end(end(blocks, axis=1), axis=0), xp.float64) for end in (xp.min, xp.max)
            ]
            sums = [column_sums(away, device, squared) for squared in (True, False)]
            parts += [*(end + origin for end in ends), *sums]
        profiles = [cls(*part) for part in to_host(xp.stack(parts)).reshape(-1, 4, width)]
        return sum(profiles[1:], profiles[0])

    def __add__(self, other: "Profile") -> "Profile":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Profile(low, high, self.squares + other.squares, self.distances + other.distances)

    @property
    def excursion(self) -> NDArray[np.float64]:
        """Σ d² / Σ |d|: how far a column goes when it moves, however seldom that is.

        It is 1.25 standard deviations for a Gaussian, and ½ for any column of zeros and ones.
        """
        return np.asarray(self.squares / np.where(self.distances > 0, self.distances, 1))
