"""Noticing that single precision has lost a part of the design.

Large fits start in float32, whose products resolve no eigenvalue of XᵀX below about 1e-5 of the
usual one. A spectrum that has all the directions its shape allows needs no more thought. Otherwise
the missing ones are either absent from X (repeated samples, columns that add up to another) or only
faint. With M for XᵀX or XXᵀ, applied in float64, and M⁺ for the inverse that float32 found,

    v ← v − M⁺ M v

takes from a random v all that float32 resolved, and vᵀMv is then the variance that it lost. If any
is left, the fit starts again in float64. The targets play no part in this.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from encoding.design.bands import band_slices
from encoding.design.plan import TooCoarseError
from encoding.solvers.ridge.problem import Problem
from streams.compute.devices import Array, Device, add_up, to_host
from streams.compute.resident import fetch
from streams.matrices import Flags, Matrix, Values
from streams.sources import spans

Operator = Callable[[Values], Values]

# A share of the design's variance that is no more than the rounding of float32 features.
_NEGLIGIBLE = 3e-15
# A penalty of this share of the largest eigenvalue leaves nothing of the directions that were lost.
DWARFS = 1e-3
# Where a design can interpolate its samples, so few of its faintest directions predict nothing.
_SPARE = 0.01
_CACHED_VALUES = 2**18


@dataclass(frozen=True, eq=False)
class Resolved:
    """The eigenvalues that a decomposition kept, with M⁺ = rowsᵀ diag(values^−power) rows."""

    values: Values
    rows: Matrix
    power: int = 1

    @property
    def kept(self) -> Flags:
        return np.isfinite(self.values) & (self.values > 0)

    def solve(self, right: Values, device: Device) -> Values:
        gains = device.put(self.kept / np.where(self.kept, self.values, 1) ** self.power)
        total, vector = device.zeros(right.shape, np.float64), device.put(right)
        for first, last in spans(0, len(self.values), max(256, device.tile(0) // len(right))):
            rows = fetch(self.rows, device, slice(first, last), dtype=np.float64)
            total += (rows @ vector * gains[first:last]) @ rows
        return to_host(total)


def check_columns(problem: Problem, found: Resolved) -> None:
    """Raise TooCoarseError if a decomposition of XᵀX lost something.

    Where some runs are known only by their moments, every missing direction counts as lost.
    """
    if _may_have_lost(problem, found, _most_directions(problem)):
        design, readable = _Design(problem), all(each.features for each in problem.present)
        factors = problem.column_factors(np.ones(len(problem.bands)))
        if not readable or _has_lost(
            lambda v: design.back(design.times(v)), found, factors, problem.device
        ):
            raise TooCoarseError


def check_samples(
    problem: Problem, found: Resolved, kernel: Callable[[], Array] | None = None
) -> None:
    """The same for XXᵀ, or for the float64 matrix that `kernel` makes."""
    most = _most_directions(problem) if kernel is None else problem.freedom
    if not _may_have_lost(problem, found, most * (1 - _SPARE * (most == problem.freedom))):
        return
    device, design = problem.device, _Design(problem)
    matrix = None if kernel is None else device.put(kernel())

    def apply(samples: Values) -> Values:
        samples = design.cleaned(samples)
        if matrix is not None:
            return design.cleaned(to_host(matrix @ device.put(samples)))
        factors = problem.column_factors(np.ones(len(problem.bands)))
        return design.times(design.back(samples) * factors**2)

    if _has_lost(apply, found, np.ones(found.rows.shape[1]), device):
        raise TooCoarseError


def check_sketch(problem: Problem, values: Values, asked: int) -> None:
    """The same for a sketch of `asked` directions, which sees only the strongest."""
    steep = len(values) and values.min() < 1e-5 * values.max()
    short = len(values) < min(asked, _most_directions(problem))
    if (steep or short) and _lost_would_count(problem, values):
        raise TooCoarseError


def _most_directions(problem: Problem) -> int:
    pairs = zip(problem.bands, problem.scales, strict=True)
    varying = sum(band.n_terms * int(np.isfinite(scale).sum()) for band, scale in pairs)
    return min(varying, problem.freedom)


def _lost_would_count(problem: Problem, values: Values) -> bool:
    alphas = problem.penalties.alphas
    dwarfed = alphas is not None and alphas.min() > DWARFS * values.max(initial=0)
    return problem.dtype == np.float32 and not dwarfed


def _may_have_lost(problem: Problem, found: Resolved, expected: float) -> bool:
    values = found.values[found.kept]
    return len(values) < expected and _lost_would_count(problem, values)


def _has_lost(apply: Operator, found: Resolved, units: Values, device: Device) -> bool:
    probe = np.random.default_rng(0).standard_normal(len(units)) * units
    image = apply(probe)
    whole = left = float(probe @ image)
    while left > _NEGLIGIBLE * whole > 0:
        probe -= found.solve(image, device)
        image = apply(probe)
        before, left = left, float(probe @ image)
        if not left < before / 10:
            return not left <= _NEGLIGIBLE * whole
    return False


@dataclass(frozen=True, eq=False)
class _Design:
    """The valid rows of X, unscaled and cleaned, as products in float64 that never build it."""

    problem: Problem

    def _blocks(self) -> Iterator[tuple[slice, Flags, list[Array]]]:
        """Each block's place among the valid samples, its flags, and every term of every band."""
        problem, done = self.problem, 0
        step = max(
            256,
            problem.device.tile(_CACHED_VALUES) // 2 // sum(band.width for band in problem.bands),
        )
        for each in problem.present:
            flags = each.flags()
            for first, last in spans(0, each.length, step):
                windows = each.windows(
                    problem.bands, first, last, problem.device, np.float64, problem.centres
                )
                pairs = zip(problem.bands, windows, strict=True)
                terms = [term for band, window in pairs for term in band.terms_of(window)]
                count = int(flags[first:last].sum())
                yield slice(done, done + count), flags[first:last], terms
                done += count

    def times(self, weights: Values) -> Values:
        """X w."""
        bands, device = self.problem.bands, self.problem.device
        on_device = device.put(weights)
        parts = [
            on_device[first : first + band.width]
            for band, place in zip(bands, band_slices(bands), strict=True)
            for first in range(place.start, place.stop, band.width)
        ]
        blocks = [add_up(map(operator.matmul, terms, parts)) for _, _, terms in self._blocks()]
        valid = np.concatenate([each.flags() for each in self.problem.present])
        return self.cleaned(to_host(device.xp.concat(blocks))[valid])

    def back(self, samples: Values) -> Values:
        """Xᵀ y, for a y that is `cleaned`."""
        device = self.problem.device
        total = device.zeros((self.problem.size,), np.float64)
        for place, flags, terms in self._blocks():
            spread = np.zeros(len(flags))
            spread[flags] = samples[place]
            on_device = device.put(spread)
            total += device.xp.concat([on_device @ term for term in terms])
        return to_host(total)

    def cleaned(self, samples: Values) -> Values:
        """`samples` less their baselines, drift and confounds."""
        problem, samples = self.problem, samples.copy()
        counts = np.array([each.count for each in problem.present])
        runs = np.split(samples, np.cumsum(counts)[:-1])
        means = np.array([run.mean() for run in runs])
        levels = means - problem.about_baselines(means, np.array(problem.runs), counts)
        for each, run, level in zip(problem.present, runs, levels, strict=True):
            run -= level
            if each.response.nuisance is not None:
                basis = np.asarray(each.response.nuisance)[each.flags()]
                run -= basis @ (run @ basis)
        return samples
