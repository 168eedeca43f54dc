"""A small Nyström fit of one candidate kernel, and its error on the held-out samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from encoding.design.baselines import group_means
from encoding.solvers.kernel.learned.sample import Portion, Sample
from encoding.solvers.kernel.learned.terms import LearnedKernel
from streams.compute.algebra import add_to_diagonals, eigh
from streams.compute.devices import Array, Device, to_host
from streams.matrices import Values
from streams.sources import spans

TILE = 2**18
_PENALTIES = 10.0 ** np.array([2, *np.arange(0, -8.1, -0.5)])  # over the largest eigenvalue
_JITTER = 1e-9
_LEAST_GAIN, _LEAST_SHARE = 1e-5, 2e-3  # in R², and of what is explained or else left


@dataclass(frozen=True, eq=False)
class Trial:
    """A kernel's fit to a sample.

    Attributes
    ----------
    errors : (stretches, targets)
        The squared error in consecutive stretches of the held-out samples, less that of no fit,
        over the target's sum of squares. So a column adds up to −R².
    centres, duals : (centres, columns) and (centres, targets), on the device.
    """

    kernel: LearnedKernel
    errors: Values
    centres: Array
    duals: Array

    @property
    def r2(self) -> float:
        return -float(self.errors.sum(axis=0).mean())

    @property
    def stake(self) -> float:
        """What a gain is measured against: the variance explained, or if less, what is left."""
        return max(min(self.r2, 1 - self.r2), _LEAST_GAIN)

    def beats(self, other: "Trial", standard_errors: float = 0.0) -> bool:
        """Whether its mean R² is higher, by so many `standard_errors` of the difference."""
        doubt = standard_errors * float(standard_error((other.errors - self.errors).mean(axis=1)))
        return bool(self.r2 - other.r2 > max(doubt, _LEAST_GAIN, _LEAST_SHARE * other.stake))


def standard_error(parts: Values) -> Values:
    """Of the sum of independent `parts`, which lie along the first axis."""
    return np.asarray(parts.std(axis=0, ddof=1) * np.sqrt(len(parts)))


def tiles(part: Portion, width: int, device: Device) -> list[slice]:
    return [slice(*span) for span in spans(0, len(part), max(128, device.tile(TILE) // width))]


def try_kernel(sample: Sample, kernel: LearnedKernel, count: int, alphas: Values | None) -> Trial:
    """With `count` centres, and for each target the penalty that does best when held out."""
    device, xp = sample.device, sample.device.xp
    centres = sample.some_rows(count)
    columns = kernel.against(centres, device, np.float64)
    among, size = columns(centres), centres.shape[0]
    near = xp.mean(among, axis=0)  # sums about it keep what little varies in a flat kernel
    train, test = sample.train, sample.test
    targets, (places, _, groups) = train.targets_there, train.pieces
    gram, sums = device.zeros((size, size), np.float64), device.zeros((len(groups), size), "f8")
    cross = device.zeros((size, targets.shape[1]), np.float64)
    for rows in tiles(train, size, device):
        tile = columns(train.rows[rows, :])
        tile -= near
        gram += tile.T @ tile
        cross += tile.T @ targets[rows, :]
        sums += train.membership(rows) @ tile
    counts = np.bincount(groups[places])[:, None]
    sums = device.put((np.arange(len(counts))[:, None] == groups) / np.sqrt(counts)) @ sums
    gram -= sums.T @ sums
    whitening = _whitening(among, kernel.definite, device)
    values, axes = eigh(whitening @ gram @ whitening.T, device)
    axes, values = axes @ whitening, values.clip(0)
    alphas = _PENALTIES * (values[-1] or 1.0) if alphas is None else alphas
    shrunk = (axes @ cross)[:, None, :] / (
        device.put(values)[:, None, None] + device.put(alphas)[:, None]
    )
    duals = axes.T @ xp.reshape(shrunk, (size, -1))
    del shrunk
    errors = _errors(lambda rows: (columns(rows) - near) @ duals, max(duals.shape), test)
    best, each = errors.sum(axis=0).argmin(axis=0), np.arange(targets.shape[1])
    duals = xp.take(duals, device.put(best * len(each) + each), axis=1)
    return Trial(kernel, errors[:, best, each], centres, duals)


def _whitening(among: Array, definite: bool, device: Device) -> Array:
    """Rᵀ, where R Rᵀ = K_mm⁻¹. An indefinite kernel's penalty needs none."""
    xp = device.xp
    if not definite:
        return device.put(np.eye(among.shape[0]))
    jitter = _JITTER * xp.sum(xp.linalg.diagonal(among)) + np.finfo(np.float32).tiny.item()
    return xp.linalg.inv(xp.linalg.cholesky(add_to_diagonals(among, jitter, device)))


def _errors(predict: Callable[[Array], Array], width: int, test: Portion) -> Values:
    """(stretches, penalties, targets): Σ p (p − 2y) / Σ y², with predictions p about baselines."""
    xp, (places, stretches, groups) = test.device.xp, test.pieces
    count, totals = test.targets.shape[1], 0
    for rows in tiles(test, width, test.device):
        predicted, members = predict(test.rows[rows, :]), test.membership(rows)
        length, targets = predicted.shape[0], test.targets_there[rows, :]
        apart = xp.reshape(
            xp.reshape(predicted, (length, -1, count)) - 2 * targets[:, None, :], (length, -1)
        )
        parts = [members @ predicted, members @ (predicted * apart), members @ targets]
        totals += xp.concat(parts, axis=1)
    found = to_host(totals).reshape(len(groups), -1, count)
    (sums, products), measured = np.split(found[:, :-1], 2, axis=1), found[:, -1:]
    sizes = np.bincount(places)[:, None]
    flat = sums.reshape(len(groups), -1) / sizes
    means = group_means(flat, sizes, groups).reshape(sums.shape)
    errors = products + means * (sizes[:, None] * means - 2 * sums + 2 * measured)
    squares = np.sum(test.targets**2, axis=0)
    errors = np.add.reduceat(errors, np.flatnonzero(np.diff(stretches, prepend=-1)))
    return np.asarray(errors / np.where(squares > 0, squares, np.inf))
