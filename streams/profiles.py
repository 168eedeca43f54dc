"""How a column's values are spread out, beyond their variance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    def of(cls, block: NDArray[Any], origin: NDArray[Any]) -> "Profile":
        """The profile of `block + origin`, (samples, columns)."""
        away = block - np.einsum("ij->j", block) / len(block)
        np.abs(away, out=away)
        sums = np.einsum("ij,ij->j", away, away), np.einsum("ij->j", away)
        level = origin.astype(np.float64)
        low, high = level + block.min(axis=0), level + block.max(axis=0)
        return cls(low, high, *(each.astype(np.float64) for each in sums))

    def __add__(self, other: "Profile") -> "Profile":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Profile(low, high, self.squares + other.squares, self.distances + other.distances)

    @property
    def excursion(self) -> NDArray[np.float64]:
        """Σ d² / Σ |d|: how far a column goes when it moves, however seldom that is.

        It is 1.25 standard deviations for a Gaussian, and ½ for any column of zeros and ones.
        """
        return np.asarray(self.squares / np.where(self.distances > 0, self.distances, 1))
