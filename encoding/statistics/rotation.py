"""Held-out samples, rotated so that a stimulus counts once however often it is shown.

What a response owes to the stimulus comes again with every showing, so showings are not independent
evidence. Helmert's rotation turns the n showings y₁ … yₙ of one sample into

    (y₁ + … + yₙ) / √n                                  in the place of the first, and
    √((j − 1) / j) · (yⱼ − the mean of y₁ … yⱼ₋₁)       in the place of the jth.

It changes no sum of squares or products, so no score, and it leaves independent noise independent.
The first layer then holds all that is locked to the stimulus, and the second only what differs
between showings, such as noise and the effect of a covariate.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.matrices import Values


class Rotation:
    """The samples that share their origin with others, by stimulus and then in the order shown."""

    def __init__(self, origins: NDArray[np.intp]) -> None:
        _, self.stimulus, counts = np.unique(origins, return_inverse=True, return_counts=True)
        order = np.argsort(self.stimulus, kind="stable")
        self.samples = order[counts[self.stimulus[order]] > 1]
        self.counts = counts[counts > 1]
        self.heads = np.cumsum(self.counts) - self.counts
        """Where each stimulus begins in `samples`."""
        self.rank = np.arange(len(self.samples)) - np.repeat(self.heads, self.counts)
        """How many showings of its stimulus come before each of `samples`."""
        self.later, self.weight = np.zeros(len(origins), bool), np.ones(len(origins), int)
        self.later[self.samples] = self.rank > 0
        self.weight[self.samples[self.heads]] = self.counts

    def rotate(self, series: list[Values], present: NDArray[Any]) -> None:
        """In place. A channel's showings are those where it is `present`; it is zero elsewhere."""
        first = self.samples[self.heads]
        seen = present[first].astype(float)
        again = np.arange(len(first))
        for rank in range(1, self.counts.max()):
            again = again[self.counts[again] > rank]
            rows = self.samples[self.heads[again] + rank]
            before, here = seen[again], present[rows]
            factor = here * np.sqrt(before / (before + 1))
            for values in series:
                total, new = values[first[again]], values[rows]
                values[rows] = factor * (new - total / np.maximum(before, 1))
                values[first[again]] = total + new
            seen[again] += here
        for values in series:
            values[first] /= np.sqrt(np.maximum(seen, 1))
