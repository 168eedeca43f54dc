"""Ridge in the space of samples, for designs whose folds are short beside their width."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import band_slices, design_rows
from encoding.design.plan import Shape, Step
from encoding.solvers.ridge.conditioning import (
    DWARFS,
    Resolved,
    check_columns,
    check_samples,
)
from encoding.solvers.ridge.dual import dual_centres, lagged_kernel, training_windows
from encoding.solvers.ridge.equations import (
    design_spectrum,
    kernel_spectrum,
)
from encoding.solvers.ridge.leave_out import (
    HeldOut,
    SampleFactor,
    in_batches,
    prepare_folds,
)
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.sample_scoring import SampleCandidate, tested_squares
from encoding.solvers.ridge.search import Choice, Chooser, choose
from encoding.solvers.ridge.solver import (
    EIGH,
    Prepared,
    RidgeCosts,
    RidgeJob,
    RidgeSolver,
)
from streams.compute.devices import Array, rows_of, to_host
from streams.compute.resident import fetch, keep
from streams.compute.threads import core_count, side_by_side
from streams.matrices import Indices, Matrix, Values
from streams.sources import block_bytes, spans
from streams.storage.records import storable

# With fewer targets than this, a core spends longer reading the eigenvectors than multiplying.
_FEWEST_A_CORE = 400
# Rows or columns that stay in the cache while they are worked on.
_TILE = 256


@storable("products")
@dataclass(frozen=True, eq=False)
class Products:
    """The design with its baselines and nuisance out, in the smaller of two forms."""

    kernels: Sequence[Matrix]
    """Dual: X_b X_bᵀ for each band, with scaled columns."""
    design: Matrix | None
    gram: Matrix | None
    """Primal: X and XᵀX, unscaled."""
    means: Matrix
    """What coefficients multiply to give each band's mean prediction, (bands, coefficients)."""


class SampleSolver(RidgeSolver):
    """Diagonalises once for each weighting, and scores every fold by `leave_out`'s identity."""

    @abstractmethod
    def _sizes(self, shape: Shape, n_bands: int) -> tuple[int, int, int, float]:
        """The order of its matrix, the numbers in a factor and in `Products`, and their cost."""

    @abstractmethod
    def _check(self, problem: Problem, plain: SampleFactor) -> None:
        """Raise TooCoarseError if the factor of plain ridge has lost a part of the design."""

    def costs(
        self, shape: Shape, size: int, n_alphas: int, n_weightings: int, n_bands: int
    ) -> RidgeCosts:
        order, in_factor, in_products, forming = self._sizes(shape, n_bands)
        n, v, products = shape.samples, shape.targets, size * in_products
        # Each run may have a baseline, which a primal factor holds beside the design's directions.
        factor = size * (in_factor + (not self.is_dual) * shape.runs * n)
        squares = float(np.sum(shape.folds.astype(float) ** 2))
        corrections = size * n_alphas * float(shape.folds.sum() * shape.folds.max())
        factorising = n_weightings * (2 * EIGH * order**3 + 4.0 * n_alphas * squares * order)
        rotating = 2.0 * v * n * order
        return RidgeCosts(
            preparing=[Step("Forming products", forming), Step("Factorising", factorising)],
            fitting=(1 + n_weightings) * rotating,
            scoring=rotating + 2.0 * v * squares,
            setting_up=products
            + 16 * shape.runs * n
            + max(26 * order**2, 3 * factor + corrections + 40 * squares),
            solving=2 * factor + corrections / n_alphas,
            each_target=10 * size * n,
            kept=products + n_weightings * (factor + corrections) + size * v * order,
        )

    def form(self, job: RidgeJob, problem: Problem) -> Products:
        form = _kernel_products if self.is_dual else _design_products
        return job.work.map("Forming products", form, {problem.name: (problem,)})[0]

    def prepare(self, job: RidgeJob, problem: Problem) -> Prepared:
        found = job.products or self.form(job, problem)
        folds, slim = held_out(problem, list(job.labels)), problem.without_data()
        # One decomposition in float64 is cheap beside the rest. Banded ridge has many,
        # and the grids of its further weightings stop short of the weakest penalties.
        precise = len(job.weightings) == 1
        steps = {
            f"{problem.name}-{index}": (slim, found, folds, weighting, precise)
            for index, weighting in enumerate(job.weightings)
        }
        factors = job.work.map("Factorising", factor, steps)
        job.work.call(self._check, problem, factors[0])
        return Factored(problem, found, folds, factors, job.weightings)


class DualSolver(SampleSolver):
    """a = (XXᵀ + αI)⁻¹ y, and w = Xᵀa only on demand. For designs about square, or wider."""

    name, method = "dual", "exact, from the kernel between samples"
    is_dual = True

    def _sizes(self, shape: Shape, n_bands: int) -> tuple[int, int, int, float]:
        n = shape.samples
        return n, n * n, n * n * n_bands, 2.0 * n * n * shape.features

    def _check(self, problem: Problem, plain: SampleFactor) -> None:
        check_samples(problem, Resolved(plain.values, plain.vectors))


class PrimalSolver(SampleSolver):
    """w = V diag(s / (s² + α)) Uᵀ y, where X = U diag(s) Vᵀ. For fewer columns than samples."""

    name, method = "primal", "exact, from the design's singular vectors"

    def _sizes(self, shape: Shape, n_bands: int) -> tuple[int, int, int, float]:
        n, p = shape.samples, shape.columns
        return p, p * (n + p), p * (n + p), 4.0 * n * p * p

    def _check(self, problem: Problem, plain: SampleFactor) -> None:
        assert plain.to_weights is not None
        check_columns(problem, Resolved(plain.values, plain.to_weights, power=2))


def run_edges(problem: Problem) -> list[int]:
    return [0, *np.cumsum([each.count for each in problem.present]).tolist()]


def baseline_rows(problem: Problem) -> Values:
    """Orthonormal indicators of the groups, (baselines, samples)."""
    groups = np.repeat(problem.groups[problem.runs], np.diff(run_edges(problem)))
    member = (groups == np.unique(groups)[:, None])[
        : None if problem.penalties.fit_intercept else 0
    ]
    return np.asarray(member / np.sqrt(member.sum(axis=1, keepdims=True)))


def project(problem: Problem, matrix: Array, baselines: bool = True) -> Array:
    """Take drift, confounds and `baselines` out of the columns of `matrix`, in place."""
    device, edges = problem.device, run_edges(problem)
    bases = [(slice(None), baseline_rows(problem).T)] if baselines else []
    for each, first, last in zip(problem.present, edges, edges[1:], strict=False):
        if each.response.nuisance is not None:
            signals, valid = fetch(each.response.nuisance, device), np.flatnonzero(each.flags())
            bases.append((slice(first, last), rows_of(signals, valid, device)))
    for samples, basis in bases:
        basis = device.put(basis, problem.dtype)
        step = max(_TILE, device.tile(0) // basis.shape[0])
        for tile in starmap(slice, spans(0, matrix.shape[1], step)):
            part = matrix[samples, tile].T
            part -= (part @ basis) @ basis.T
    return matrix


def _valid_rows(problem: Problem, centres: list[list[Values]]) -> Any:
    """The design's valid rows, unprojected, a block at a time."""
    device = problem.device
    step = max(16, device.tile(block_bytes() // problem.dtype.itemsize) // problem.size)
    for each, centre in zip(problem.present, centres, strict=True):
        flags = each.flags()
        for first, last in spans(0, each.length, step):
            windows = each.windows(problem.bands, first, last, device, problem.dtype, centre)
            rows = design_rows(problem.bands, windows, device)
            yield rows_of(rows, np.flatnonzero(flags[first:last]), device)


def _centring(problem: Problem) -> tuple[list[list[Values]], Values]:
    """What each run's features are taken about, and each column's mean about `problem.centres`."""
    dtype = problem.dtype
    fixed = None if problem.penalties.fit_intercept else problem.centres
    all_centres = dual_centres(problem.recordings, fixed)
    centres = [all_centres[run] for run in problem.runs]
    counts = np.diff(run_edges(problem))
    levels = []
    for index, band in enumerate(problem.bands):
        windows = training_windows(band, index, problem.present, centres, dtype, problem.device)
        level = windows.term_sums(band, dtype)
        shift = counts @ np.array([centre[index] - problem.centres[index] for centre in centres])
        levels.append((level.ravel() + band.steady(shift)) / counts.sum())
    return centres, np.concatenate(levels)


def _design_products(problem: Problem) -> Products:
    device, (centres, levels) = problem.device, _centring(problem)
    design = project(problem, device.xp.concat(list(_valid_rows(problem, centres))))
    gram = keep(design.T @ design, device)
    return Products([], keep(design, device), gram, _by_band(problem, levels))


def _kernel_products(problem: Problem) -> Products:
    device, dtype = problem.device, problem.dtype
    centres, levels = _centring(problem)
    kernels = []
    for index, (band, scale) in enumerate(zip(problem.bands, problem.scales, strict=True)):
        windows = training_windows(band, index, problem.present, centres, dtype, device)
        kernel = lagged_kernel(band, scale, windows, windows, dtype)
        kernels.append(keep(project(problem, project(problem, kernel).T).T, device))
    return Products(kernels, None, None, _dual_means(problem, centres, levels[None]))


def _dual_means(problem: Problem, centres: list[list[Values]], levels: Values) -> Values:
    """What dual coefficients multiply to predict each row of `levels`, band by band."""
    device, xp = problem.device, problem.device.xp
    factors = problem.column_factors(np.ones(len(problem.bands)))
    probes, places = device.put((levels * factors**2).T, problem.dtype), band_slices(problem.bands)
    parts = [
        xp.stack([rows[:, place] @ probes[place, :] for place in places], axis=2)
        for rows in _valid_rows(problem, centres)
    ]
    means = xp.reshape(xp.concat(parts), (-1, len(levels) * len(places)))
    return to_host(project(problem, means)).T


def run_means(problem: Problem, found: Products) -> Values:
    """`Products.means` of each run in turn."""
    levels = np.array([_centring(replace(problem, runs=[run]))[1] for run in problem.runs])
    if found.design is None:
        return _dual_means(problem, _centring(problem)[0], levels)
    return np.concatenate([_by_band(problem, level) for level in levels])


def _by_band(problem: Problem, row: Values) -> Values:
    """(bands, columns), each band's row zero outside its own columns."""
    owner = np.repeat(np.arange(len(problem.bands)), [band.size for band in problem.bands])
    return np.asarray(row * (owner == np.arange(len(problem.bands))[:, None]))


def held_out(problem: Problem, cells: list[NDArray[np.integer]]) -> list[HeldOut]:
    """The folds, as positions among the valid samples."""
    cell = np.concatenate([cells[run][problem.recordings[run].flags()] for run in problem.runs])
    folds, member = problem.folds.among(cell), baseline_rows(problem) > 0
    pairs = zip(folds.train[:, cell], folds.test[:, cell], strict=True)
    return [HeldOut.of_flags(train, test, member) for train, test in pairs]


def _well_penalised(problem: Problem, found: Products, weighting: Values) -> bool:
    """Whether every penalty dwarfs what single precision loses of the weak eigenvalues."""
    if problem.penalties.alphas is None:
        return False
    device = problem.device

    def norm(matrix: Array) -> float:
        """Frobenius's, which is at least the largest eigenvalue."""
        return float(device.xp.sqrt(device.xp.sum(device.xp.vecdot(matrix, matrix))))

    if found.gram is None:
        largest = float(weighting @ [norm(fetch(kernel, device)) for kernel in found.kernels])
    else:
        factors = device.put(problem.column_factors(weighting), problem.dtype)
        largest = norm(fetch(found.gram, device) * factors * factors[:, None])
    return bool(problem.penalties.alphas.min() > DWARFS * largest)


def factor(
    problem: Problem,
    found: Products,
    folds: list[HeldOut],
    weighting: Values,
    precise: bool,
) -> SampleFactor:
    """Diagonalise one weighting of the bands, in float64 if `precise`, and prepare its folds."""
    device, dtype, xp = problem.device, problem.dtype, problem.device.xp
    solve_in = np.float64 if precise and not _well_penalised(problem, found, weighting) else dtype
    baselines = device.put(baseline_rows(problem), dtype)
    n_baselines, to_weights = baselines.shape[0], None
    if found.design is None:
        matrix = device.zeros(found.kernels[0].shape, solve_in)
        for weight, kernel in zip(weighting.tolist(), found.kernels, strict=True):
            matrix += fetch(kernel, device, dtype=dtype) * weight
        values, vectors = kernel_spectrum(
            matrix, device.put(baseline_rows(problem), solve_in), dtype, device
        )
    else:
        factors = problem.column_factors(weighting)
        assert found.gram is not None
        scaled = fetch(found.gram, device, dtype=solve_in) * device.put(factors, solve_in)
        scaled *= device.put(factors[:, None], solve_in)
        design = fetch(found.design, device)
        values, vectors, basis = design_spectrum(design, scaled, factors, dtype, device)
        unused = device.zeros((n_baselines, problem.size), dtype)
        to_weights = keep(xp.concat([unused, basis]), device)
    alphas = problem.alphas(values, weighting)
    values = np.concatenate([np.full(n_baselines, np.inf), values])
    # Flattening lays the rows out one after the other, whatever order they were found in.
    vectors = xp.reshape(xp.concat([baselines, vectors], axis=None), (len(values), -1))
    prepared = prepare_folds(values, vectors, alphas, folds, device, dtype)
    return SampleFactor(values, keep(vectors, device), to_weights, alphas, *prepared)


@dataclass(frozen=True, eq=False)
class Factored:
    """A `Prepared`, which shares many targets among the cores. Each weighting has a factor."""

    problem: Problem
    found: Products
    folds: list[HeldOut]
    factors: list[SampleFactor]
    weightings: Values

    def __call__(self, columns: slice, targets: Indices, chooser: Chooser = choose) -> Choice:
        shares = core_count(self.problem.device) if chooser is choose else 1
        if shares == 1 or len(targets) < shares * _FEWEST_A_CORE:
            return _solve(self, columns, targets, chooser)

        def job(some: Indices) -> Choice:
            own = slice(columns.start + int(some[0]), columns.start + int(some[-1]) + 1)
            return _solve(self, own, some - some[0], choose)

        choices = side_by_side([partial(job, some) for some in np.array_split(targets, shares)])
        fields = zip(*(vars(choice).values() for choice in choices), strict=True)
        return Choice(*map(np.concatenate, fields))

    def without_drift(self, coefficients: Array) -> Array:
        """Rounding leaves a little drift in a dual fit's a, which is overwritten.

        It must go, since w = Xᵀa is made from features whose own drift was never removed.
        """
        drifts = any(each.response.nuisance is not None for each in self.problem.present)
        if self.found.design is not None or not drifts:
            return coefficients
        return project(self.problem, coefficients.T, baselines=False).T

    def mean_predictions(self, coefficients: Array, weighting: Indices, means: Matrix) -> Values:
        """(targets, sets of samples), given the `Products.means` of each set in turn."""
        rows = fetch(means, self.problem.device, dtype=self.problem.dtype)
        by_band = to_host(coefficients @ rows.T).reshape(
            len(weighting), -1, len(self.problem.bands)
        )
        gains = self.weightings[weighting][:, None] if self.found.design is None else 1
        return np.asarray((by_band * gains).sum(axis=2))


def stacked_responses(problem: Problem, columns: slice, targets: Indices, offsets: Values) -> Array:
    """(targets, valid samples) on the device, each run moved by its row of `offsets`."""
    device, dtype, edges = problem.device, problem.dtype, run_edges(problem)
    stacked, moves = device.empty((len(targets), edges[-1]), dtype), device.put(offsets, dtype)
    width = columns.stop - columns.start
    chosen = None if len(targets) == width else device.put(targets)
    across = _TILE if device.is_host else len(targets)
    for run, (each, start) in enumerate(zip(problem.present, edges, strict=False)):
        flags = each.flags()
        for first, last in spans(0, each.length, max(_TILE, device.tile(0) // width)):
            block = each.response.read(first, last, columns, dtype, device)
            block = rows_of(block, np.flatnonzero(flags[first:last]), device)
            block = block if chosen is None else device.xp.take(block, chosen, axis=1)
            place = slice(start, start := start + block.shape[0])
            for tile in starmap(slice, spans(0, len(targets), across)):
                stacked[tile, place] = (block[:, tile] + moves[run, tile]).T
    return stacked


def _solve(whole: Factored, columns: slice, targets: Indices, chooser: Chooser) -> Choice:
    problem, found, folds, factors = whole.problem, whole.found, whole.folds, whole.factors
    device, edges = problem.device, run_edges(problem)
    counts = np.diff(edges)
    levels = np.array([each.response.level(columns)[targets] for each in problem.present])
    offsets = problem.about_baselines(levels, np.array(problem.runs), counts)
    responses = stacked_responses(problem, columns, targets, offsets)
    batches = in_batches(folds, edges[-1], device)
    squares = tested_squares(responses, batches, device)

    def candidate(index: int, some: Indices) -> SampleCandidate:
        own = rows_of(responses, some, device), squares[some]
        return SampleCandidate(factors[index], batches, *own, problem.freedom, device)

    alpha, weighting, loss, coefficients = chooser(
        candidate, len(factors), len(targets), problem.screened, device
    )
    coefficients = whole.without_drift(coefficients)
    mean_prediction = whole.mean_predictions(coefficients, weighting, found.means)[:, 0]
    coefficients = to_host(coefficients)
    intercept = (counts @ levels / counts.sum() - mean_prediction) * problem.penalties.fit_intercept
    if found.design is None and len(problem.runs) < len(problem.recordings):
        taking_part = np.isin(np.arange(len(problem.recordings)), problem.runs)
        rows = np.repeat(taking_part, [each.count for each in problem.recordings])
        padded = np.zeros((len(targets), len(rows)), problem.dtype)
        padded[:, rows] = coefficients
        coefficients = padded
    cv_r2 = 1 - loss / np.where(squares > 0, squares, np.nan)
    return Choice(alpha, weighting, cv_r2, intercept, coefficients)
