"""A symmetric tensor H = Σ_j g_j w_j ⊗ ... ⊗ w_j as a few terms λ v ⊗ ... ⊗ v, without building it.

Every v lies in the span of the w_j, and tensors' inner products are powers of their vectors'. So
all the work is done in coordinates on that span, whatever the number of inputs.
"""

from typing import Any

import numpy as np

from encoding.solvers.factored import FactoredWeights, Floats
from streams.sources import spans

# Without a penalty, two terms can grow without bound while they cancel each other.
_PENALTY = 1e-4
_CANDIDATES = 256


def decompose(weights: Any, gains: Floats, k: int, count: int) -> tuple[Floats, Floats, float]:
    """At most `count` values λ by falling size, their unit vectors, and the share of ‖H‖² in them.

    For k = 2 they are eigenvalues and eigenvectors. For higher k the vectors need not be
    orthogonal, and are a local optimum of the squared error.
    """
    weights = FactoredWeights.of(weights[gains != 0])
    rows = weights.coordinates()
    lengths = np.linalg.norm(rows, axis=1)
    gains = gains[gains != 0] * lengths**k
    if not gains.any():
        return np.zeros(0), np.zeros((0, weights.shape[1])), 0.0
    lengths[lengths == 0] = 1
    left, sizes, _ = np.linalg.svd(rows / lengths[:, None], full_matrices=False)
    left, sizes = left[:, (kept := sizes > 1e-7 * sizes[0])], sizes[kept]
    rows, size = left * sizes, np.sqrt(_squared_norm(left * sizes, gains, k))
    if size <= 1e-7 * np.abs(gains).max():  # the terms cancel
        return np.zeros(0), np.zeros((0, weights.shape[1])), 0.0
    gains = gains / size
    if k == 1:
        values, vectors = np.ones(1), (gains @ rows)[None]
    elif k == 2:
        values, columns = np.linalg.eigh((rows.T * gains) @ rows)
        vectors = columns.T
    else:
        values, vectors = _symmetric_terms(rows, gains, k, count)
    order = np.argsort(-np.abs(values))[: min(count, int(np.sum(np.abs(values) > 1e-7)))]
    values, vectors = values[order], vectors[order]
    share = 2 * values @ (vectors @ rows.T) ** k @ gains - _squared_norm(vectors, values, k)
    vectors = weights.combined((vectors / sizes) @ left.T / lengths)
    peaks = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1)[:, None], axis=1)[:, 0]
    signs = np.sign(values if k % 2 else peaks)
    vectors *= signs[:, None]
    return size * values * signs**k, vectors, float(share)


def _squared_norm(rows: Floats, gains: Floats, k: int) -> float:
    parts = (gains[a:b] @ (rows[a:b] @ rows.T) ** k @ gains for a, b in spans(0, len(rows), 256))
    return max(0.0, float(sum(parts)))


def _symmetric_terms(rows: Floats, gains: Floats, k: int, count: int) -> tuple[Floats, Floats]:
    """Add the term that explains most of what is left, and refit them all; `count` times."""
    from scipy.optimize import minimize

    values, vectors = np.zeros(0), np.zeros((0, rows.shape[1]))
    generator = np.random.default_rng(0)
    for _ in range(count):
        rest = np.vstack([rows, vectors]), np.concatenate([gains, -values])
        start, strength = _strongest(*rest, k, generator)
        if strength < 10 * _PENALTY:
            break
        found = minimize(
            _loss,
            np.vstack([vectors, start]).ravel(),
            args=(rows, gains, k),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": 200, "ftol": 1e-12, "gtol": 1e-9},
        )
        vectors = _unit(found.x.reshape(-1, rows.shape[1]))
        values = _best_values(vectors, (vectors @ rows.T) ** k @ gains, k)
    return values, vectors


def _strongest(
    rows: Floats, gains: Floats, k: int, generator: np.random.Generator
) -> tuple[Floats, float]:
    """Roughly the unit v with the largest |H · v^k|, by damped power iteration from many starts."""
    leading = rows[np.argsort(-np.abs(gains))[:_CANDIDATES]]
    trials = _unit(np.vstack([leading, generator.normal(size=(16, len(rows))) @ rows]))
    for step in range(16):
        pulls = ((trials @ rows.T) ** (k - 1) * gains) @ rows
        values = np.sum(pulls * trials, axis=1)
        best = np.argsort(-np.abs(values))[: 32 if step else None]
        strongest = trials[best[0]], float(abs(values[best[0]]))
        trials = _unit(trials + np.sign(values)[:, None] * _unit(pulls))[best]
    return strongest


def _best_values(vectors: Floats, matches: Floats, k: int) -> Floats:
    overlaps = (vectors @ vectors.T) ** k + _PENALTY * np.eye(len(vectors))
    return np.asarray(np.linalg.solve(overlaps, matches))


def _loss(flat: Floats, rows: Floats, gains: Floats, k: int) -> tuple[float, Floats]:
    """The squared error with the best values for these directions, and its gradient."""
    given = flat.reshape(-1, rows.shape[1])
    vectors = _unit(given)
    pulls = ((vectors @ rows.T) ** (k - 1) * gains) @ rows
    matches = np.sum(pulls * vectors, axis=1)
    values = _best_values(vectors, matches, k)
    slope = (
        2 * k * values[:, None] * (((vectors @ vectors.T) ** (k - 1) * values) @ vectors - pulls)
    )
    slope -= np.sum(slope * vectors, axis=1, keepdims=True) * vectors
    slope /= np.linalg.norm(given, axis=1, keepdims=True)
    return float(1 - values @ matches), slope.ravel()


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300))
