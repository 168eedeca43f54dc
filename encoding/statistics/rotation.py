"""Held-out samples, rotated so that a stimulus counts once however often it is shown.

What a response owes to the stimulus comes again with every showing, so showings are not independent
evidence. Helmert's rotation turns the n showings y₁ … yₙ of one sample into

    (y₁ + … + yₙ) / √n                                  in the place of the first, and
    √((j − 1) / j) · (yⱼ − the mean of y₁ … yⱼ₋₁)       in the place of the jth.

It changes no sum of squares or products, so no score, and it leaves independent noise independent.
The first layer then holds all that is locked to the stimulus, and the second only what differs
between showings, such as noise and the effect of a covariate.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Array, Device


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
        # By rank, and then the commonest stimulus first: a rank's stimuli lead those of the last.
        by_rank = self.samples[np.lexsort((-self.counts.repeat(self.counts), self.rank))]
        self._order = np.concatenate([by_rank, np.flatnonzero(counts[self.stimulus] == 1)])
        self._ends = np.cumsum(np.bincount(self.rank)).tolist()
        self.place = np.argsort(self._order)
        """The row of each sample in a series that has been rotated."""

    def rotate(self, series: list[Array], present: Array, device: Device) -> None:
        """Replace each of `series`, (samples, channels), by its rotation, with rows as in `place`.

        A channel's showings are those where `present` is 1, not 0; it is zero elsewhere.
        """
        xp, order, stimuli = device.xp, device.put(self._order), len(self.counts)
        for index in range(len(series)):
            series[index] = xp.take(series[index], order, axis=0)
        present = xp.take(present, order, axis=0)
        for first, last in pairwise(self._ends):
            before, here = present[: last - first, :], present[first:last, :]
            factor, shown = here * xp.sqrt(before / (before + 1)), xp.clip(before, min=1.0)
            for values in series:
                total, new = values[: last - first, :], values[first:last, :]
                contrast = factor * (new - total / shown)
                values[: last - first, :] += new
                values[first:last, :] = contrast
            present[: last - first, :] += here
        roots = xp.sqrt(xp.clip(present[:stimuli, :], min=1.0))
        for values in series:
            values[:stimuli, :] /= roots
