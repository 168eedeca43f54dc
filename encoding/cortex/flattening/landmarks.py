"""Long-range distances along a surface, and how far a flat map is from keeping them."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from encoding.cortex.flattening.metric import FaceMetric, Plane

_LANDMARKS = 700
_REACH = 3.5  # in spacings: far enough that paths from landmark to landmark are nearly straight
_SOFTNESS = 0.05  # errors under this share of the mean distance count as squares, larger ones as is


def walking_graph(metric: FaceMetric) -> Any:
    """The edges, and the straight lines across pairs of faces, which take out most zigzag."""
    mesh, halves = metric.mesh, np.arange(metric.corners.size)
    apexes = mesh.faces[:, [2, 0, 1]].ravel()
    start, end, apex = (metric.corners[:, k].ravel() for k in ([0, 1, 2], [1, 2, 0], [2, 0, 1]))
    seen = (apex - start) / (end - start)  # the apex, with the edge laid from 0 to 1
    inner, once = np.flatnonzero(mesh.twins > halves), mesh.twins < halves
    above, below = seen[inner], 1 - seen[mesh.twins[inner]]
    crossing = above.real + (below - above).real * above.imag / (above - below).imag
    within = (crossing > 0) & (crossing < 1)
    inner, lengths = inner[within], metric.lengths.ravel()
    first = np.r_[mesh.tails[once], apexes[inner]]
    second = np.r_[mesh.heads[once], apexes[mesh.twins[inner]]]
    spans = np.r_[lengths[once], np.abs(above - below)[within] * lengths[inner]]
    count = len(mesh.points)
    keys = np.minimum(first, second) * count + np.maximum(first, second)
    kept = np.unique(keys, return_index=True)[1]  # a sparse matrix would add up repeats
    ends = (first[kept].astype(np.int32), second[kept].astype(np.int32))
    graph = sparse.csr_array((spans[kept], ends), shape=(count, count))
    return graph + graph.T


class Landmarks:
    """Evenly spread vertices, with the distance along the surface between every two."""

    def __init__(self, metric: FaceMetric) -> None:
        graph, areas = walking_graph(metric), metric.vertex_areas
        spacing = 0.85 * np.sqrt(areas.sum() / _LANDMARKS)
        nearest, cells = np.full(len(areas), np.inf), np.zeros(len(areas), np.int64)
        chosen: list[int] = []
        links = []
        is_chosen = np.zeros(len(areas), bool)
        for vertex in np.random.default_rng(0).permutation(len(areas)).tolist():
            if nearest[vertex] > spacing:
                distances = dijkstra(graph, indices=vertex, limit=_REACH * spacing)
                reached = np.flatnonzero(distances < np.inf)
                earlier = reached[is_chosen[reached]]
                links.append((cells[earlier], distances[earlier]))
                won = reached[distances[reached] < nearest[reached]]
                nearest[won], cells[won], is_chosen[vertex] = distances[won], len(chosen), True
                chosen.append(vertex)
        self.vertices = np.array(chosen)
        hops = np.full((len(chosen), len(chosen)), np.inf)
        for number, (others, distances) in enumerate(links):
            hops[number, others] = distances
        # Cells that touch are linked as well, since on a coarse mesh one edge can be out of reach.
        edges = graph.tocoo()
        across = nearest[edges.row] + edges.data + nearest[edges.col]
        np.minimum.at(hops, (cells[edges.row], cells[edges.col]), across)
        self._distances = dijkstra(hops, directed=False).astype(np.float32)

        # A landmark is pulled through the vertices around it. Pulled alone, it would make a spike.
        shares = areas * np.maximum(1 - 1.5 * nearest / spacing, 0)
        shares /= np.bincount(cells, shares)[cells]
        self.positions = sparse.csr_array((shares, (cells, np.arange(len(areas)))))
        self.positions.eliminate_zeros()
        sizes = np.bincount(cells, areas) / areas.sum()
        self._weights = np.outer(sizes, sizes).astype(np.float32)
        np.fill_diagonal(self._weights, 0)
        self._mean = float((self._weights * self._distances).sum())
        self.stiffness = 1 / (2 * _SOFTNESS * self._mean**2)
        """About half the error's second derivative, for a move of the whole area."""

    def error(self, positions: Plane) -> tuple[float, Plane]:
        """The mean distance error over the mean distance, and its gradient."""
        x, y = positions.real.astype(np.float32), positions.imag.astype(np.float32)
        flat = np.sqrt((x[:, None] - x) ** 2 + (y[:, None] - y) ** 2 + (1e-6 * self._mean) ** 2)
        errors = flat - self._distances
        soft = np.sqrt(errors**2 + (_SOFTNESS * self._mean) ** 2)
        pulls = self._weights * errors / (soft * flat)
        gradient = 2 * (pulls.sum(axis=1) * positions - (pulls @ x + 1j * (pulls @ y)))
        total = (self._weights * soft).sum(dtype=np.float64)
        return float(total) / self._mean, gradient / self._mean
