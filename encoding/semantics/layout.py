"""Where a taxonomy's categories go on a page."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from encoding.features.categories.taxonomy import Taxonomy

# Every node repels every other, so larger graphs keep their first, radial layout.
_MOST_RELAXED = 4000
_STEPS = 120


def main_parents(taxonomy: Taxonomy) -> NDArray[np.intp]:
    """A tree within the graph: each category's deepest parent, or -1."""
    deepest = taxonomy.depths.__getitem__
    return np.array(
        [max(taxonomy.parents[at], key=deepest, default=-1) for at in range(len(taxonomy))]
    )


def tree_layout(parents: NDArray[np.intp], order: Sequence[int]) -> NDArray[np.float64]:
    """(nodes, 2) within the unit disc, for nodes whose `order` has parents first.

    Each subtree starts in a wedge of its own. Repulsion then spreads the nodes evenly over the
    disc, while the links hold relatives together.
    """
    count = len(parents)
    size, depth = np.ones(count + 1), np.zeros(count + 1)  # the last is above all the roots
    for node in reversed(order):
        size[parents[node]] += size[node]
    angle, free = np.zeros(count), np.zeros(count + 1)
    for node in order:
        above = parents[node]
        free[node], depth[node] = free[above] + 0.5, depth[above] + 1
        angle[node] = 2 * np.pi * (free[above] + size[node] / 2) / count
        free[above] += size[node]
    # Large subtrees start near the middle, and leaves wherever their depth puts them.
    rank = np.argsort(np.lexsort((depth[:count], -size[:count])))
    points = np.sqrt((rank + 0.5) / count) * np.exp(1j * angle)
    if 1 < count <= _MOST_RELAXED:
        points = _relaxed(points, parents)
    return np.asarray(np.column_stack([points.real, points.imag]) / np.abs(points).max())


def _relaxed(points: NDArray[np.complex128], parents: NDArray[np.intp]) -> NDArray[np.complex128]:
    count, children = len(points), np.flatnonzero(parents >= 0)
    above, spacing = parents[children], 2 / np.sqrt(count)
    for step in np.geomspace(3 * spacing, 0.05 * spacing, _STEPS):
        x, y = points.real.astype(np.float32), points.imag.astype(np.float32)
        squares = (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2
        near = 1 / (squares + np.float32(spacing**2 / 100))
        np.fill_diagonal(near, 0)
        sums = near @ np.column_stack([np.ones_like(x), x, y])
        # A 1/r repulsion against a linear pull to the middle gives an even density.
        force = (points * sums[:, 0] - sums[:, 1] - 1j * sums[:, 2]) / count - points
        link = points[above] - points[children]
        pull = 0.25 * link * np.minimum(np.abs(link) / spacing, 4)
        np.add.at(force, children, pull)
        np.add.at(force, above, -pull)
        points = points + force * np.minimum(1, step / np.maximum(np.abs(force), 1e-12))
    return points
