"""(A + αI) w = a for every penalty α at once, in one small subspace for each A and a.

With orthonormal rows V, the best w among their combinations is Vᵀ (V A Vᵀ + αI)⁻¹ V a, which
costs next to nothing for any α. V grows by residuals r = a − (A + αI) w, each multiplied by
(M + σI)⁻¹ for a pole σ near its α and an M that resembles A: a rational Krylov space. A few poles
span the spectrum, so the number of steps hardly depends on how steep that is.
"""

from collections.abc import Callable, Sequence

import numpy as np

from streams.compute.cholesky import solve_cholesky
from streams.compute.devices import Array
from streams.matrices import Values

Products = Callable[[Array], tuple[Array, Array]]
"""W → (W A, W B), all (systems, rows, p). B is any second matrix, such as a fold's held-out XᵀX."""


class Subspaces:
    """A subspace for each system and target.

    Parameters
    ----------
    products : callable
    right : (systems, targets, p)
        a.
    alphas : (penalties,)
    poles, factors
        σ, ascending, and the `cholesky` of each M + σI. A last pole at infinity needs none.
    floor : float
        Eigenvalues of A below this are only rounding error, and their directions are left out.

    Attributes
    ----------
    basis, tested : (systems, targets, k, p)
        V and V B.
    coordinates : (systems, targets, penalties, k)
        Each w in V.
    residuals : (systems, targets, penalties, p)
    """

    def __init__(
        self,
        products: Products,
        right: Array,
        alphas: Values,
        poles: Values,
        factors: Sequence[Array],
        floor: float,
    ) -> None:
        self.products, self.right, self.alphas = products, right[:, :, None, :], alphas
        self.factors, self.floor = factors, floor
        self.basis = self.images = self.tested = self.right[:, :, :0, :]
        self.coordinates = np.zeros((*right.shape[:2], len(alphas), 0))
        self.residuals = np.repeat(self.right, len(alphas), axis=2)
        # A penalty is served by the poles on either side of it.
        above = np.searchsorted(poles, alphas)
        self.served = [(above == pole) | (above == pole + 1) for pole in range(len(poles) + 1)]

    def along(self, rows: Array) -> Values:
        """w·b for each w, (systems, targets, penalties), where `rows` are each system's b."""
        return np.asarray((self.coordinates @ (self.basis @ rows[..., None]))[..., 0])

    def quadratic(self) -> Values:
        """wᵀBw."""
        return np.vecdot(self.coordinates @ (self.basis @ self.tested.mT), self.coordinates)

    def grow(self, needs: Values) -> None:
        """Take a step. Each pole serves the penalty that `needs` it most, (targets, penalties).

        A target whose needs are all zero stays as it is, so it does not depend on the others.
        """
        n_systems, n_targets, _, size = self.right.shape
        added = []
        for pole, served in enumerate(self.served):
            own = needs * served
            if not len(targets := np.flatnonzero(own.any(axis=1))):
                continue
            rows = _unit(self.residuals[:, targets, own.argmax(axis=1)[targets]])
            if pole < len(self.factors):
                rows = solve_cholesky(self.factors[pole], rows.reshape(-1, size))
            new = np.zeros_like(self.right)
            new[:, targets, 0] = _unit(rows).reshape(n_systems, -1, size)
            added.append(_beyond(self.basis, new))
            self.basis = np.concatenate([self.basis, added[-1]], axis=2)
        found = self.products(np.concatenate(added, axis=2).reshape(n_systems, -1, size))
        self.images, self.tested = (
            np.concatenate([old, new.reshape(n_systems, n_targets, -1, size)], axis=2)
            for old, new in zip((self.images, self.tested), found, strict=True)
        )
        self._solve()

    def _solve(self) -> None:
        small = (self.basis @ self.images.mT).astype(np.float64)
        values, vectors = np.linalg.eigh((small + small.mT) / 2)
        values, alphas = values[:, :, None, :], self.alphas[:, None]
        along = self.right @ self.basis.mT @ vectors
        kept = values > self.floor
        self.coordinates = (along * kept / (np.abs(values) + alphas)) @ vectors.mT
        dtype = self.right.dtype
        # What rounding has put along the directions that are left out will never go.
        solvable = self.right - ((along * ~kept) @ vectors.mT).astype(dtype) @ self.basis
        self.residuals = solvable - self.coordinates.astype(dtype) @ self.images
        self.residuals -= (alphas * self.coordinates).astype(dtype) @ self.basis


def _unit(rows: Array, least: float = 0.0) -> Array:
    """Of length one, or zero if it was no more than `least`."""
    lengths = np.linalg.norm(rows.astype(np.float64), axis=-1, keepdims=True)
    return np.asarray(rows / np.where(lengths > least, lengths, np.inf), rows.dtype)


def _beyond(basis: Array, rows: Array) -> Array:
    """The direction that each unit row adds to its `basis`, or zero if it adds only rounding."""
    rows = _unit(rows - rows @ basis.mT @ basis, 100 * float(np.finfo(rows.dtype).eps))
    return _unit(rows - rows @ basis.mT @ basis)
