"""One logistic regression for each category, on the samples in which all its parents are present.

Most categories see few samples. Those whose samples are alike are solved in one batch, on a block
of one shared kernel, and every fold of every category is a row of the same products.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from decoding.categories.hierarchical.descent import Regressions, minimise
from decoding.categories.hierarchical.search import PENALTIES, choose_penalties, held_out_losses
from decoding.categories.hierarchical.spaces import (
    NARROW,
    CoefficientSpace,
    Dual,
    Primal,
    Rows,
    ScaledResponses,
)
from encoding.features.categories.taxonomy import Taxonomy
from encoding.holdout.folds import BLOCKS, Folds
from streams.cleaning import centred
from streams.compute.algebra import zeroed
from streams.compute.devices import Array, Device, to_host
from streams.compute.memory import OutOfMemoryError, format_size, with_room
from streams.compute.resident import fetch
from streams.errors import InputError
from streams.matrices import Matrix
from streams.sources import spans
from streams.storage.records import storable

NEVER, ALWAYS, WITH_PARENTS = "never occurs", "always occurs", "always occurs with its parents"

_TOLERANCE = 0.001
# The arrays that a regression holds while it is solved.
_WORKING_ARRAYS = 24
_MOST_REGRESSIONS = 400


@storable("hierarchical fit")
@dataclass(frozen=True, eq=False)
class HierarchicalFit:
    """P(category | its parents) = σ(weights · (x − mean) + intercept).

    A category that needs no regression has zero weights, an infinite intercept and no penalty.
    """

    taxonomy: Taxonomy
    mean: NDArray[np.float64]
    weights: NDArray[np.float32]
    intercepts: NDArray[np.float64]
    alphas: NDArray[np.float64]
    unfitted: dict[int, str]

    def logits(self, responses: Matrix, device: Device) -> NDArray[np.float64]:
        """(samples, categories), of the conditional probabilities."""
        weights = np.asarray(self.weights)
        device = with_room(device, 2 * weights.nbytes)
        unused, placed = np.asarray(~weights.any(axis=0)), device.put(weights)
        logits = np.empty((len(responses), len(weights)))
        for first, last in spans(
            0, len(responses), max(1, device.tile(2**22) // max(weights.shape))
        ):
            block = fetch(responses, device, slice(first, last))
            block = centred(block, self.mean, np.float32, device=device)
            block = zeroed(block, unused, device, axis=1)
            if not device.xp.all(device.xp.isfinite(block)):
                sample, column = np.argwhere(~np.isfinite(to_host(block)))[0]
                raise InputError(
                    f"column {column} of the responses is NaN or inf in sample {first + sample}; "
                    "leave that sample out"
                )
            logits[first:last] = to_host(block @ placed.T)
        return logits + self.intercepts

    def probabilities(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        """The product of the conditional probabilities of a category and of all its ancestors."""
        from scipy.special import log_expit

        found = np.exp(self.taxonomy.closure @ log_expit(logits).T)
        for column in self.taxonomy.order:  # so that not even rounding lifts a child
            for parent in self.taxonomy.parents[column]:
                np.minimum(found[column], found[parent], out=found[column])
        return np.asarray(found.T)


def fit_hierarchy(
    responses: Matrix,
    labels: NDArray[np.bool_],
    taxonomy: Taxonomy,
    folds: Folds,
    alphas: NDArray[np.float64] | None,
    device: Device,
    budget: int,
    searched: Matrix | None = None,
) -> HierarchicalFit:
    """Choose each category's penalty among `alphas`, or by default along a path.

    `searched` stands in for the `responses` in that choice, where their columns were picked with
    the help of the held-out samples. `budget` is the host's; a card has its own `room`.
    """
    device = with_room(device, 8 * _one_category(responses))
    with device.keeping(device.room // 2) as kept:
        samples = ScaledResponses(responses, kept, budget)
        trial = samples if searched is None else ScaledResponses(searched, kept, budget)
        return _fit(samples, trial, labels, taxonomy, folds, alphas, budget)


def _one_category(responses: Matrix) -> int:
    """The bytes that its regressions take."""
    return 4 * _WORKING_ARRAYS * BLOCKS * max(responses.shape)


def _fit(
    samples: ScaledResponses,
    searched: ScaledResponses,
    labels: NDArray[np.bool_],
    taxonomy: Taxonomy,
    folds: Folds,
    alphas: NDArray[np.float64] | None,
    budget: int,
) -> HierarchicalFit:
    signs, unfitted = conditional_signs(labels, taxonomy)
    unit, solver = samples.scale**2, _Solver(searched, signs, budget)
    todo = [column for column in range(len(taxonomy)) if column not in unfitted]
    chosen = np.full(len(taxonomy), np.nan)
    grid = PENALTIES if alphas is None else np.unique(alphas)[::-1] / unit
    losses = np.zeros((len(taxonomy), len(grid)))
    for columns, rows, space in solver.batches(todo, len(folds.test)) if len(grid) > 1 else ():
        seen = Folds(folds.train[:, rows], folds.test[:, rows])
        losses[columns] = held_out_losses(
            signs[columns][:, rows], seen, grid, space, alphas is None
        )
    chosen[todo] = choose_penalties(losses[todo], signs[todo], grid)
    if searched is not samples:
        solver = _Solver(samples, signs, budget)
    for columns, rows, space in solver.batches(todo, 1):
        solver.fit(columns, rows, space, chosen)
    for column, reason in unfitted.items():
        solver.intercepts[column] = -np.inf if reason == NEVER else np.inf
    weights = solver.finished_weights()
    return HierarchicalFit(
        taxonomy, samples.mean, weights, solver.intercepts, chosen * unit, unfitted
    )


def conditional_signs(
    labels: NDArray[np.bool_], taxonomy: Taxonomy
) -> tuple[NDArray[np.int8], dict[int, str]]:
    """(categories, samples) signs as `Regressions` has them, and why some need no regression."""
    present = taxonomy.complete(labels).T
    signs, unfitted = np.empty(present.shape, np.int8), {}
    for column, own in enumerate(present):
        allowed = present[list(taxonomy.parents[column])].all(axis=0)
        signs[column] = np.where(own, -1, allowed)
        if not own.any():
            unfitted[column] = NEVER
        elif np.array_equal(own, allowed):
            unfitted[column] = ALWAYS if own.all() else WITH_PARENTS
    return signs, unfitted


class _Solver:
    """Makes each batch's space within the memory budget, and gathers the solutions."""

    def __init__(self, samples: ScaledResponses, signs: NDArray[np.int8], budget: int) -> None:
        self.samples, self.signs, self.budget = samples, signs, budget
        categories, count, width = len(signs), samples.count, samples.width
        self.room = budget - categories * (4 * width + 7 * count) - 12 * samples.block_values
        self._require(0)
        if (shelf := samples.device.shelf) is not None:  # the spaces and the regressions lie there
            self.room = samples.device.room - shelf.used - 12 * samples.block_values
        self.weights = np.zeros((categories, width), np.float32)
        self.intercepts = np.zeros(categories)
        self.duals: dict[int, NDArray[np.float32]] = {}
        self.kernel: Array | None = None

    def _require(self, size: int) -> None:
        if size > self.room:
            one_category = _one_category(self.samples.matrix)
            enough = format_size(2 * (self.budget - self.room + max(size, one_category)))
            raise OutOfMemoryError(
                f"{len(self.signs):,} categories of {self.samples.count:,} samples by "
                f"{self.samples.width:,} columns do not fit in {format_size(self.budget)}; allow "
                f"memory={enough!r}, or use fewer channels"
            )

    def _suits_kernel(self, count: int, copies: int) -> bool:
        width = self.samples.width
        cheaper = count <= (2 * width if width > NARROW else width)
        return bool(cheaper and 4 * copies * count**2 <= 0.75 * self.room)

    def _space(self, rows: Rows) -> tuple[CoefficientSpace, int]:
        """A space, and the bytes that it holds."""
        samples, device = self.samples, self.samples.device
        if self._suits_kernel(samples.count, copies=3):
            if self.kernel is None:
                self.kernel = samples.kernel(np.arange(samples.count))
            block = self.kernel
            for axis in (0, 1) if len(rows) < samples.count else ():
                block = device.xp.take(block, device.put(rows), axis=axis)
            return Dual(block, device), 8 * samples.count**2
        if self._suits_kernel(len(rows), copies=2):
            return Dual(samples.kernel(rows), device), 4 * len(rows) ** 2
        size = 4 * len(rows) * samples.width
        resident = size <= self.room / 2
        return Primal(samples, rows, resident), size * resident

    def batches(
        self, columns: list[int], folds: int
    ) -> Iterator[tuple[Rows, Rows, CoefficientSpace]]:
        """Categories, the samples that any of them sees, and the space of those samples."""
        for members in _group(self.signs, columns, folds, self.samples.width):
            rows = np.flatnonzero(self.signs[members].any(axis=0))
            space, held = self._space(rows)
            each = 4 * _WORKING_ARRAYS * folds * max(space.count, space.size)
            self._require(held + each)
            most = (self.room - held) // each
            if space.device.is_host:  # more would gain nothing, where a card gains by each
                most = min(most, max(1, _MOST_REGRESSIONS // folds))
            for part in np.array_split(members, -(-len(members) // most)):
                yield part, rows, space

    def fit(
        self, columns: Rows, rows: Rows, space: CoefficientSpace, alphas: NDArray[np.float64]
    ) -> None:
        start = Regressions.at_base_rates(self.signs[columns][:, rows], space)
        found = minimise(start, alphas[columns], space, _TOLERANCE)
        self.intercepts[columns] = to_host(found.intercepts)[:, 0]
        if isinstance(space, Primal):
            self.weights[columns] = to_host(found.coefficients)
            return
        duals = np.zeros((len(columns), self.samples.count), np.float32)
        duals[:, rows] = to_host(found.coefficients)
        self.duals.update(zip(columns.tolist(), duals, strict=True))

    def finished_weights(self) -> NDArray[np.float32]:
        """In the responses' own units. Dual solutions take one more pass over the samples."""
        self.kernel, samples = None, self.samples
        if self.duals:
            columns = list(self.duals)
            for first, last in spans(0, len(columns), max(1, self.room // (8 * samples.count))):
                some = columns[first:last]
                duals = samples.device.put(np.stack([self.duals.pop(at) for at in some]))
                for part, block in samples.by_columns(np.arange(samples.count)):
                    self.weights[some, part] = to_host(duals @ block)
        self.weights[:, samples.unused] = 0
        self.weights /= samples.scale
        return self.weights


def _group(signs: NDArray[np.int8], columns: list[int], folds: int, width: int) -> list[Rows]:
    """Batches of categories. One is joined when its samples cost less than a batch of one's own."""

    def cost(seen: int, categories: int) -> float:
        """Of a step, in multiplications: the calls, reading the matrix, products and the rest."""
        count, regressions = seen.bit_count(), categories * folds
        return 3e7 + count * min(count, 2 * width) * (30 + regressions) + 800 * count * regressions

    families: dict[int, list[int]] = {}  # by their samples, as the bits of an integer
    for column in columns:
        bits = int.from_bytes(np.packbits(signs[column] != 0).tobytes())
        families.setdefault(bits, []).append(column)
    batches: list[tuple[int, list[int]]] = []
    for bits in sorted(families, key=int.bit_count, reverse=True):
        family = families[bits]
        added = [
            cost(seen | bits, len(members) + len(family)) - cost(seen, len(members))
            for seen, members in batches
        ]
        if added and min(added) < cost(bits, len(family)):
            at = int(np.argmin(added))
            batches[at] = (batches[at][0] | bits, batches[at][1] + family)
        else:
            batches.append((bits, family))
    return [np.array(members) for _, members in batches]
