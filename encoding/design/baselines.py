"""Means over the runs that share a baseline, with no matrix of all runs by all runs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.matrices import Indices, Values
from streams.sources import spans

_GROUPS_AT_ONCE = 32


def group_sums(values: NDArray[Any], groups: Indices, weights: Values | None = None) -> Values:
    """The weighted sum of the rows of `values` in each of the `groups`, numbered from 0."""
    weights = np.ones(len(groups)) if weights is None else weights
    order, count = np.argsort(groups, kind="stable"), int(groups.max()) + 1
    edges = np.searchsorted(groups[order], np.arange(count + 1))
    sums = np.empty((count, *values.shape[1:]))
    for first, last in spans(0, count, _GROUPS_AT_ONCE):
        rows = order[edges[first] : edges[last]] if count > _GROUPS_AT_ONCE else slice(None)
        member = groups[rows] == np.arange(first, last)[:, None]
        sums[first:last] = member * weights[rows] @ values[rows]
    return sums


def group_means(values: Values, counts: NDArray[Any], groups: Indices) -> Values:
    """For each row, its group's mean of `values`, each of which comes from `counts` samples."""
    means = group_sums(values * counts, groups) / np.maximum(group_sums(counts, groups), 1)
    return np.asarray(means[groups])
