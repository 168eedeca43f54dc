"""Learning the kernels of a fit, as one step.

A fifth of the folds is held out. Directions come from the responses in the rest alone, so the
held-out folds can still choose the penalties and say how good the fit is.
"""

from dataclasses import dataclass, replace

import numpy as np

from encoding.design.bands import band_slices
from encoding.design.lazy import LazyDesign
from encoding.design.plan import Shape
from encoding.design.scaling import all_scaled, column_factors, feature_statistics
from encoding.solvers.kernel.function import Kernel
from encoding.solvers.kernel.learned import moments
from encoding.solvers.kernel.learned.sample import (
    CENTRES,
    MOST_TARGETS,
    Sample,
    held_out_folds,
    positions_in,
    sample_size,
    together,
)
from encoding.solvers.kernel.learned.search import FIRST_GAMMA, KernelSearch
from encoding.solvers.kernel.learned.terms import LearnedKernel, Term
from encoding.solvers.kernel.learned.trial import TILE, Trial, standard_error
from streams.matrices import Flags, Values
from streams.storage.records import storable

_FEWEST_TESTED = 6
_FAR_AHEAD = 20  # times the R² of a kernel that no width would then save
_TYPICAL_TRIALS = 24
# Columns whose spreads differ by less than this factor are as good as scaled.
_ALIKE = 1.5


@storable("kernel learning")
@dataclass(frozen=True, eq=False)
class Learning:
    """What was learnt before the fit itself.

    Attributes
    ----------
    kernels : One for each group of targets.
    centres : How many a long fit needs, or None for the usual number.
    units : What each column of the design is multiplied by, for distances that favour none.
    scales_ridge : Whether ridge does clearly better on columns of one spread than on those given.
    seen : The cells whose responses went into the directions.
    noise, doubt : The standard errors of a kernel's lead over ridge in R²: of a target's about the
        mean lead, and of that mean.
    """

    kernels: list[LearnedKernel]
    centres: int | None
    units: Values
    scales_ridge: bool
    seen: Flags
    noise: float = 0.0
    doubt: float = 0.0


def _trial_centres(n_centres: int | None) -> int:
    return min(CENTRES, n_centres or CENTRES)


def costs(shape: Shape, n_centres: int | None, itemsize: int) -> tuple[float, int]:
    """The operations and the bytes that `learn` takes."""
    count = sample_size(shape, _trial_centres(n_centres))
    width, targets = shape.columns, min(shape.targets, MOST_TARGETS)
    centres, (summed, mixtures) = min(2 * _trial_centres(n_centres), count), moments.sizes(shape)
    trial = count * centres * (centres / 2 + min(width, 512) + 8 * targets) + 3 * centres**3
    operations = _TYPICAL_TRIALS * 2 * trial + (1 + mixtures) * (2 * summed + 12 * width) * width**2
    points = min(count, 1000)
    held = count * (2 * width * itemsize + 40 * targets) + 16 * shape.samples
    trying = 8 * centres * (7 * centres + 40 * targets + 4 * width + 3 * points)
    trying += 32 * min(TILE, count * centres) + 40 * points * width
    trying += 8 * 18 * targets * (4 * 128 + 8 * (shape.runs + 10))  # every penalty's errors
    summing = 8 * (6 + mixtures) * width**2 * bool(mixtures)
    return float(operations), held + max(trying, summing)


def learn(
    design: LazyDesign, shape: Shape, family: Kernel, n_centres: int | None, alphas: Values | None
) -> Learning:
    """The kernels for a design, with the name, `degree` and `coef0` of `family`."""
    spaces, family = band_slices(design.bands), replace(family, gamma=FIRST_GAMMA)
    scaled, total = _units(design)
    fold = together(held_out_folds(design))
    train, test = (
        positions_in(design, np.asarray(each.any(axis=0))) for each in (fold.train, fold.test)
    )
    seen = np.zeros(fold.train.shape[1], bool)
    if min(len(train), len(test)) < _FEWEST_TESTED:
        kernel = LearnedKernel.of([Term.of(family, 0, scaled / np.sqrt(total))])
        return Learning([kernel], None, scaled, False, seen)
    which = slice(None, None, -(-np.count_nonzero(design.faults == 0) // MOST_TARGETS))
    centres = _trial_centres(n_centres)
    sample = Sample.draw(design, train, test, which, sample_size(shape, centres))
    search = KernelSearch(sample, family, spaces, scaled, centres, alphas)
    ratios, unscaled = scaled[scaled > 0], any(b.scaling == "none" for b in design.bands)
    given = np.ones(len(scaled)) if unscaled and ratios.max() > _ALIKE * ratios.min() else None
    plain, search = _in_best_units(search, given)
    ridge, linear_units = _ridge_in_best_units(search, given, scaled)
    start = moments.directions(design, shape, train, which, sample, search.units)
    best = _shared_kernel(search, plain, search.from_moments(*start))
    best, enough = search.with_linear_part(best, ridge, linear_units)
    kernels = [each.kernel for each in search.by_group(best)]
    for cells in design.cells:
        seen[cells[cells >= 0]] = True
    leads = ridge.errors - best.errors
    mean = leads.mean(axis=1, keepdims=True)
    noise, doubt = np.sqrt(np.mean(standard_error(leads - mean) ** 2)), standard_error(mean[:, 0])
    scales_ridge = given is not None and linear_units is not given
    found = (kernels, enough, search.units, scales_ridge, seen & fold.train[0])
    return Learning(*found, float(noise), float(doubt))


def _units(design: LazyDesign) -> tuple[Values, float]:
    """Factors that give the columns one spread and each space a variance of 1, and the total."""
    bands = all_scaled(design.bands)
    _, scales, sizes = feature_statistics(bands, design.recordings, fit_intercept=True)
    shares = np.where(sizes > 0, 1 / np.where(sizes > 0, sizes, 1), 0)
    factors = design.factors
    scaled = column_factors(bands, scales, shares) / np.where(factors > 0, factors, np.inf)
    return scaled, float(np.count_nonzero(sizes) or 1)


def _in_best_units(search: KernelSearch, given: Values | None) -> tuple[Trial, KernelSearch]:
    """A kernel with no directions. It sees scaled columns, unless those `given` are clearly better,
    as principal components can be."""
    plain = search.trial([search.term(search.family, 0, search.units)])
    if given is not None:
        other = search.trial([search.term(search.family, 0, given)])
        if other.beats(plain, 1):
            return other, replace(search, units=given)
    return plain, search


def _ridge_in_best_units(
    search: KernelSearch, given: Values | None, scaled: Values
) -> tuple[Trial, Values]:
    """Ridge sees the columns as `given`, as RidgeCV does, unless `scaled` is clearly better."""
    centres = min(search.centres, len(scaled) // 2 + 8)  # it needs no more than it has columns
    search = replace(search, centres=centres, alphas=None)
    found = search.trial(search.linear_terms(scaled))
    if given is not None and not found.beats(other := search.trial(search.linear_terms(given)), 1):
        return other, given
    return found, scaled


def _shared_kernel(search: KernelSearch, plain: Trial, from_moments: Trial | None) -> Trial:
    """Directions are used only if they are clearly better than none."""
    if not from_moments or not from_moments.r2 > _FAR_AHEAD * max(plain.r2, 1e-3):
        plain = search.with_width(plain)
    starts = [from_moments] if from_moments else []
    if not from_moments or from_moments.r2 < 2 * plain.r2:
        starts.append(plain)
    turned = max(map(search.with_directions, starts), key=lambda each: each.r2)
    turned = turned if turned is plain else search.with_descent(search.with_width(turned))
    if len(search.spaces) > 1:
        apart = search.by_space(plain)
        plain = apart if apart.beats(plain) else plain
        for each in (search.with_directions(apart), search.by_space(turned)):
            turned = each if each.beats(turned) else turned
    return turned if turned.beats(plain, 1) and search.earns_directions(turned, plain) else plain
