"""Relaxing a flat map that has no flipped face, in steps that can flip none.

The energy is the mean over faces of |a|² + |b|² - 1 - log J + (log J)² / 2, with J = |a|² - |b|²,
plus a weight times the error of long-range distances. The first term is that of a rubber sheet: 0
for a rigid motion, and infinite for a face that is crushed.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
from scipy import sparse

from encoding.cortex.flattening.landmarks import Landmarks
from encoding.cortex.flattening.metric import FaceMetric, Plane, factorised, squared
from streams.compute.progress import Progress

_WEIGHTS = (1.0, 3.0, 6.0)  # a strong pull on the first, poor map would crush faces, and stall
_STRAINED = 0.03  # the energy of a sheet that is stretched by about a tenth
_STEPS = 20  # between factorisations
_MOST_ROUNDS = 40
_SETTLED = 2e-3  # the share of the energy that a last round may still gain


def relax(metric: FaceMetric, flat: Plane, progress: Progress | None = None) -> Plane:
    landmarks = Landmarks(metric)
    # Measured distances are a few per cent off, so they count little if the map is as good already.
    pull = min(_Energy(metric, landmarks, 0.0).at(flat)[0] / _STRAINED, 1.0) ** 2
    for done in range(_MOST_ROUNDS):
        if progress is not None:
            progress("Flattening", done, max(done + 1, len(_WEIGHTS) + 2))
        weight = _WEIGHTS[min(done, len(_WEIGHTS) - 1)]
        flat, gain = _descend(_Energy(metric, landmarks, pull * weight), flat)
        if weight == _WEIGHTS[-1] and gain < _SETTLED:
            break
    if progress is not None:
        progress("Flattening", done + 1, done + 1)
    return flat


class _Energy:
    def __init__(self, metric: FaceMetric, landmarks: Landmarks, weight: float) -> None:
        self.metric, self.landmarks, self.weight = metric, landmarks, weight
        # By area alone, the smallest faces would resist so little that they limit every step.
        sizes = np.maximum(metric.areas, np.median(metric.areas) / 2)
        self.shares = sizes / sizes.sum()

    def at(self, flat: Plane) -> tuple[float, Plane]:
        """The energy and its gradient."""
        metric, landmarks = self.metric, self.landmarks
        a, b = metric.to_a @ flat, metric.to_b @ flat
        aa, bb = squared(a), squared(b)
        if (scales := aa - bb).min() <= 0:
            return np.inf, flat
        logs = np.log(scales)
        error, pulls = landmarks.error(landmarks.positions @ flat)
        energy = self.shares @ (aa + bb - 1 - logs + logs**2 / 2) + self.weight * error
        pressure = (logs - 1) / scales
        gradient = metric.to_b.T @ (2 * self.shares * (1 + pressure) * a)
        gradient += metric.to_a.T @ (2 * self.shares * (1 - pressure) * b)
        return float(energy), gradient + landmarks.positions.T @ (self.weight * pulls)

    def preconditioner(self, flat: Plane) -> Callable[[Plane], Plane]:
        """Solves with a Laplacian that is stiff where faces are nearly crushed."""
        metric = self.metric
        a, b = np.abs(metric.to_a @ flat), np.abs(metric.to_b @ flat)
        stiffness = (1 + (1 + np.maximum(-np.log(a**2 - b**2), 0)) / (a - b) ** 2) / 2
        masses = metric.vertex_areas / metric.vertex_areas.sum()
        sheet = metric.laplacian(self.shares * np.minimum(stiffness, 1e8))
        anchor = masses * (self.weight + 1e-3) * self.landmarks.stiffness
        return factorised(sheet + sparse.diags_array(anchor + 1e-12 * sheet.diagonal()))

    def safe_step(self, flat: Plane, direction: Plane) -> float:
        """At most 1, and short of the first root of any face's area, a quadratic in the step."""
        a, b = self.metric.to_a @ flat, self.metric.to_b @ flat
        da, db = self.metric.to_a @ direction, self.metric.to_b @ direction
        constant, slope = squared(a) - squared(b), (a.conj() * da - b.conj() * db).real
        discriminant = slope**2 - constant * (squared(da) - squared(db))
        real = discriminant >= 0
        inverse_roots = (np.sqrt(discriminant[real]) - slope[real]) / constant[real]
        return 0.8 / float(inverse_roots.max(initial=0.8))


def _dot(first: Plane, second: Plane) -> float:
    return float(np.vdot(first, second).real)


def _descend(energy: _Energy, flat: Plane) -> tuple[Plane, float]:
    """Preconditioned L-BFGS. Returns the map, and the share of the energy that it lost.

    SciPy's takes neither a preconditioner nor a limit on each step.
    """
    solve = energy.preconditioner(flat)
    value, gradient = energy.at(flat)
    first, solved = value, solve(gradient)
    history: deque[tuple[Plane, Plane, Plane, float]] = deque(maxlen=6)
    for _ in range(_STEPS):
        rest, direction, shares = -gradient, -solved, []
        for move, change, solved_change, curvature in reversed(history):
            shares.append(_dot(move, rest) / curvature)
            rest -= shares[-1] * change
            direction -= shares[-1] * solved_change
        if history:
            direction *= history[-1][3] / _dot(history[-1][1], history[-1][2])
        for (move, change, _solved, curvature), share in zip(history, shares[::-1], strict=True):
            direction += (share - _dot(change, direction) / curvature) * move

        move = direction * energy.safe_step(flat, direction)
        for _halving in range(12):
            new_value, new_gradient = energy.at(flat + move)
            if new_value < value + 1e-4 * min(_dot(gradient, move), 0):
                break
            move /= 2
        else:
            break
        new_solved, change = solve(new_gradient), new_gradient - gradient
        if (curvature := _dot(move, change)) > 0:
            history.append((move, change, new_solved - solved, curvature))
        flat, value, gradient, solved = flat + move, new_value, new_gradient, new_solved
    return flat, (first - value) / (value + 1e-9)
