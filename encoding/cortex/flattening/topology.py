"""How a mesh's faces join, and the places where they join wrongly."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra, minimum_spanning_tree

from encoding.cortex.surfaces.surface import Mesh
from streams.errors import InputError

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def components(count: int, first: Indices, second: Indices) -> Indices:
    """The group of each of `count` items that are linked in pairs. Group 0 is the largest."""
    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    labels = connected_components(links, directed=False)[1]
    ranks: Indices = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
    return ranks


@dataclass(frozen=True, eq=False)
class Topology:
    """A triangle mesh as half-edges. Half-edge 3f + k leaves corner k of face f for the next."""

    points: Floats
    faces: Indices

    @classmethod
    def of_manifold(cls, vertices: ArrayLike, faces: ArrayLike) -> "Topology":
        """The mesh, or an error that gives the place where it is no oriented manifold."""
        mesh = cls(*_checked_arrays(vertices, faces))
        mesh._refuse_bad_edges()
        if len(pinched := mesh.pinched()):
            raise InputError(
                f"the mesh is not a manifold: separate fans of faces touch at "
                f"{mesh.place(pinched[0])}{_others(pinched)}; give each fan its own vertex, or "
                "remove the faces around it"
            )
        return mesh

    def place(self, vertex: Any) -> str:
        return f"vertex {vertex} ({', '.join(f'{x:.1f}' for x in self.points[vertex])})"

    def keeping(self, faces: Any) -> "Topology":
        return Topology(self.points, self.faces[faces])

    def as_mesh(self) -> Mesh:
        return Mesh(self.points.astype(np.float32), self.faces.astype(np.int32))

    def compact(self) -> "Topology":
        """The mesh without its unused vertices."""
        return Topology(self.points[self.used], (np.cumsum(self.used) - 1)[self.faces])

    @cached_property
    def tails(self) -> Indices:
        return self.faces.ravel()

    @cached_property
    def heads(self) -> Indices:
        return self.faces[:, [1, 2, 0]].ravel()

    @cached_property
    def used(self) -> Mask:
        return np.bincount(self.tails, minlength=len(self.points)) > 0

    @cached_property
    def _edge_keys(self) -> Indices:
        low, high = np.minimum(self.tails, self.heads), np.maximum(self.tails, self.heads)
        keys: Indices = low * len(self.points) + high
        return keys

    @cached_property
    def twins(self) -> Indices:
        """The half-edge that runs the other way along each edge, or -1 on a border."""
        order = np.argsort(self._edge_keys)
        paired = np.flatnonzero(np.diff(self._edge_keys[order]) == 0)
        twins = np.full(len(order), -1)
        twins[order[paired]], twins[order[paired + 1]] = order[paired + 1], order[paired]
        return twins

    @cached_property
    def pieces(self) -> Indices:
        """Which connected piece each face is in. Piece 0 has the most faces."""
        inner = np.flatnonzero(self.twins >= 0)
        return components(len(self.faces), inner // 3, self.twins[inner] // 3)

    @cached_property
    def borders(self) -> list[Indices]:
        """Each border's vertices, in the direction of its faces. The longest comes first."""
        rim = self.twins < 0
        following = dict(zip(self.tails[rim].tolist(), self.heads[rim].tolist(), strict=True))
        loops = []
        while following:
            loop = [next(iter(following))]
            while (vertex := following.pop(loop[-1])) != loop[0]:
                loop.append(vertex)
            loops.append(np.array(loop))
        return sorted(loops, key=len, reverse=True)

    @cached_property
    def face_normals(self) -> Floats:
        """Each is as long as its face is large."""
        a, b, c = (self.points[column] for column in self.faces.T)
        return np.asarray(np.cross(b - a, c - a) / 2, np.float64)

    def around_vertices(self, of_faces: Floats) -> Floats:
        """The sum over each vertex's faces."""
        return np.asarray(np.bincount(self.tails, of_faces.repeat(3), len(self.points)), np.float64)

    def pinched(self) -> Indices:
        """The vertices whose faces form more than one fan."""
        inner = np.flatnonzero(self.twins >= 0)
        twins = self.twins[inner]
        fans = components(len(self.tails), inner, twins - twins % 3 + (twins + 1) % 3)
        centres = np.empty(fans.max() + 1, np.int64)
        centres[fans] = self.tails
        return np.flatnonzero(np.bincount(centres) > 1)

    def refuse_handles(self) -> None:
        """For a mesh of one piece."""
        edges = (len(self.twins) + np.count_nonzero(self.twins < 0)) // 2
        handles = (2 - len(self.borders) - (self.used.sum() - edges + len(self.faces))) // 2
        if handles:
            raise InputError(
                f"the patch is no disc: it has {handles} handle(s), one of them near "
                f"{self.place(self._vertex_on_handle())}; mend the surface there"
            )

    def _vertex_on_handle(self) -> int:
        """An edge in neither a spanning tree nor one of the dual closes a loop round a handle."""
        count = len(self.points)
        # Each border counts as one more face, so that loops round mere holes are left out.
        outside = np.zeros(count, np.int64)
        for number, border in enumerate(self.borders):
            outside[border] = len(self.faces) + number
        edges = np.flatnonzero(self.twins < np.arange(len(self.twins)))
        tails, heads, twins = self.tails[edges], self.heads[edges], self.twins[edges]
        sides = np.stack([edges // 3, np.where(twins < 0, outside[tails], twins // 3)])
        graph = sparse.csr_array((np.ones(len(edges)), (tails, heads)), shape=(count, count))
        root = int(tails[0])
        # From a root on the last loop, the shortest loop draws tighter round the handle.
        for _ in range(3):
            depth, parent = dijkstra(graph, False, root, return_predecessors=True)
            free = np.flatnonzero((parent[tails] != heads) & (parent[heads] != tails))
            free = free[np.argsort(-depth[tails[free]] - depth[heads[free]], kind="stable")]
            # A node for each edge keeps apart two edges that part the same two faces.
            nodes = sides.max() + 1 + np.arange(len(free))
            weights = np.r_[np.full(len(free), 0.5), 1.0 + np.arange(len(free))]
            links = (np.tile(nodes, 2), sides[:, free].ravel())
            tree = minimum_spanning_tree(sparse.csr_array((weights, links), (nodes[-1] + 1,) * 2))
            crossed = tree.data[tree.data >= 1].astype(int) - 1
            root = int(tails[np.delete(free, crossed)[-1]])
        return root

    def _refuse_bad_edges(self) -> None:
        def edge(index: Any) -> str:
            faces = np.flatnonzero(self._edge_keys == self._edge_keys[index]) // 3
            ends = f"{self.place(self.tails[index])} to vertex {self.heads[index]}"
            return f"faces {', '.join(map(str, faces[:8]))} share the edge from {ends}"

        order = np.argsort(self._edge_keys)
        keys = self._edge_keys[order]
        if len(crowded := np.flatnonzero(keys[2:] == keys[:-2])):
            raise InputError(
                f"the mesh is not a manifold: {edge(order[crowded[0]])}"
                f"{_others(np.unique(keys[crowded]))}; remove faces until an edge has two at most"
            )
        halves = np.arange(len(keys))
        clashes = np.flatnonzero((self.twins > halves) & (self.tails[self.twins] == self.tails))
        if len(clashes):
            raise InputError(
                f"the mesh is not an oriented manifold: {edge(clashes[0])} but are wound opposite "
                f"ways{_others(clashes)}; wind every face the same way"
            )


def _others(defects: Indices) -> str:
    return f" (one of {len(defects):,} such places)" if len(defects) > 1 else ""


def _checked_arrays(vertices: ArrayLike, faces: ArrayLike) -> tuple[Floats, Indices]:
    try:
        points, given = np.asarray(vertices), np.asarray(faces)
    except ValueError:
        raise InputError(
            "each vertex needs three coordinates, and each face three corners"
        ) from None
    if points.ndim != 2 or points.shape[1] not in (2, 3) or points.dtype.kind not in "fiu":
        raise InputError(
            f"vertices must be (vertices, 3) numbers, not {points.shape} {points.dtype}"
        )
    if given.ndim != 2 or given.shape[1] != 3 or not len(given):
        raise InputError(f"faces must be triangles, of shape (faces, 3), not {given.shape}")
    if given.dtype.kind not in "fiu" or (given != np.round(given)).any():
        raise InputError("faces must hold whole vertex numbers; the vertices come first")
    if len(wrong := np.flatnonzero(((given < 0) | (given >= len(points))).any(axis=1))):
        raise InputError(
            f"face {wrong[0]} is {given[wrong[0]].tolist()}, but vertices are numbered from 0 to "
            f"{len(points) - 1}"
        )
    corners = given.astype(np.int64)
    if len(wrong := np.flatnonzero((corners == corners[:, [1, 2, 0]]).any(axis=1))):
        raise InputError(
            f"the mesh is not a manifold: face {wrong[0]} is {corners[wrong[0]].tolist()}, with "
            f"one vertex twice{_others(wrong)}; remove it"
        )
    if len(wrong := corners[~np.isfinite(points).all(axis=1)[corners]]):
        raise InputError(f"vertex {wrong[0]} is at {points[wrong[0]].tolist()}; it must be finite")
    return np.pad(points.astype(np.float64), ((0, 0), (0, 3 - points.shape[1]))), corners
