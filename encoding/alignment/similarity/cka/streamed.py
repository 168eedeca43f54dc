"""CKA of data of any size, summed exactly by blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from encoding.alignment.similarity.cka.measure import (
    GramSums,
    check_samples,
    cka_from_sums,
    hsic_terms,
    without_diagonal,
)
from encoding.alignment.similarity.patterns import (
    Patterns,
    comparing_on,
    gram_tiles,
    spare_room,
    survey,
    too_small,
)
from encoding.alignment.similarity.rsa import squared_distances
from streams.compute.devices import HOST, Array, Device, to_host
from streams.compute.memory import memory_budget
from streams.compute.spool import spooled
from streams.errors import InputError
from streams.sources import BLOCK_BYTES, spans

Kernel = Callable[[Array, slice, slice], Array]
"""Turns a tile of dot products, at these rows and columns, into a tile of the kernel."""

_MOST_FLOAT64_PRODUCTS = 4e9
_MOST_CANCELLATION = 1e3
_BANDWIDTH_SAMPLES = 1000


@spooled
def cka(
    X: Any,
    Y: Any,
    debiased: bool = True,
    *,
    kernel: Literal["linear", "rbf"] = "linear",
    bandwidth: float = 1.0,
    device: "str | Device" = "auto",
    memory: str | float | None = None,
) -> float:
    """Centred kernel alignment: 1 if X and Y differ only by a rotation, a shift and a scale.

    Parameters
    ----------
    X, Y : (samples, ...)
        NumPy, CuPy, memory-mapped, Zarr or Dask arrays, tensors, Streams, or lists of Streams.
        Later axes are flattened. Columns that are NaN throughout are left out.
    debiased
        Use the unbiased HSIC, which scores independent noise about 0 and can fall below 0. The
        biased form scores noise high whenever there are few samples beside the columns.
    kernel, bandwidth
        "rbf" is exp(−‖x − x′‖² / 2σ²), where σ is `bandwidth` times the median distance between
        distinct samples. Past 1,000 samples, the median is that of a fixed random 1,000.
    device, memory
        Where it runs, such as "cpu" or "cuda:1", and the most to use on the host and on a card.
        They change the result only by rounding.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(50, 8))
    >>> round(cka(X, 3 * X[:, ::-1] + 100), 6)
    1.0
    """
    if kernel not in ("linear", "rbf"):
        raise InputError(f'kernel must be "linear" or "rbf", not {kernel!r}')
    if not 0 < bandwidth < np.inf:
        raise InputError(f"bandwidth must be a share of the median distance, not {bandwidth!r}")
    sides = [Patterns.of(X, "X"), Patterns.of(Y, "Y")]
    check_samples(len(sides[0]), len(sides[1]), debiased)
    _check_runs(*sides)
    with comparing_on(device, memory, sides) as place:
        sides = [replace(side, device=place) for side in sides]
        return _cka(sides, debiased, kernel, bandwidth, memory_budget(memory, HOST))


def _cka(
    sides: list[Patterns], debiased: bool, kernel: str, bandwidth: float, budget: int
) -> float:
    sides = [replace(side, prepare=survey(side, budget).centred) for side in sides]
    count, width = len(sides[0]), sum(side.width for side in sides)
    by_features = kernel == "linear" and width < count
    kernels = [_rbf(side, bandwidth, budget) for side in sides] if kernel == "rbf" else []

    def summed(dtype: Any) -> GramSums:
        if by_features:
            return _by_features(sides, debiased, budget, dtype)
        return _by_samples(sides, kernels, debiased, budget, dtype)

    large = count * width * min(count, width if by_features else count) > _MOST_FLOAT64_PRODUCTS
    sums = summed(np.float32 if large else np.float64)
    if large and _cancellation(sums, debiased, by_features) > _MOST_CANCELLATION:
        sums = summed(np.float64)
    if _cancellation(sums, debiased, by_features) > 1e13:
        raise InputError(
            f"CKA is undefined: in {sides[0].name} or {sides[1].name}, all samples but one are "
            "alike, or all are equally far apart" + "; or else raise bandwidth" * bool(kernels)
        )
    return float(np.clip(cka_from_sums(sums, debiased), -1, 1))


def _check_runs(x: Patterns, y: Patterns) -> None:
    lengths = [[len(part) for part in side.parts] for side in (x, y)]
    if len(x.parts) == len(y.parts) > 1 and lengths[0] != lengths[1]:
        raise InputError(
            f"the streams of X have {lengths[0]} samples but those of Y have {lengths[1]}; "
            "give both in one order and on one clock"
        )


def _cancellation(sums: GramSums, debiased: bool, by_features: bool) -> float:
    """How many times the sums exceed what centring leaves of them, as with a wild sample."""
    _, xx, yy = hsic_terms(sums, debiased)
    ratios = [
        (whole + by_features * (rows @ rows)) / left if left > 0 else np.inf
        for left, whole, rows in ((xx, sums.xx, sums.x_rows), (yy, sums.yy, sums.y_rows))
    ]
    return float(max(ratios))


def _by_samples(
    sides: Sequence[Patterns], kernels: Sequence[Kernel], debiased: bool, budget: int, dtype: Any
) -> GramSums:
    """From tiles of K and L, in n² (p + q) / 2 products."""
    device, count = sides[0].device, len(sides[0])
    xp, products, sums = (
        device.xp,
        device.zeros((3,), np.float64),
        device.zeros((2, count), np.float64),
    )
    for rows, columns, tiles in gram_tiles(sides, budget, dtype, 48 * count):
        if kernels:
            tiles = [each(tile, rows, columns) for each, tile in zip(kernels, tiles, strict=True)]
        mirrored = rows != columns
        K, L = tiles if mirrored or not debiased else map(without_diagonal, tiles)
        products += (1 + mirrored) * xp.stack([xp.sum(a * b) for a, b in ((K, L), (K, K), (L, L))])
        for side, tile in enumerate((K, L)):
            sums[side, rows] += xp.sum(tile, axis=1)
            if mirrored:
                sums[side, columns] += xp.sum(tile, axis=0)
    return GramSums(*to_host(products), *to_host(sums))


def _by_features(sides: Sequence[Patterns], debiased: bool, budget: int, dtype: Any) -> GramSums:
    """From <K, L> = ‖XᵀY‖², in n (p + q)² / 2 products."""
    device = sides[0].device
    xp, count, split = device.xp, len(sides[0]), sides[0].width
    width = split + sides[1].width
    reserved = 32 * count + 2**21
    free = budget - reserved
    if free < 64 * width:
        raise too_small(budget, reserved + 64 * width)
    # Half is for a block of samples and its copies, half for some rows of [X Y]ᵀ[X Y] and theirs.
    room = spare_room(device, budget - 2**21) - 32 * count
    step = min(min(free, room) // (64 * width), max(2048, BLOCK_BYTES // (8 * width)))
    blocks = list(spans(0, count, step))
    lengths, squares = device.zeros((2, count), np.float64), np.zeros((2, 2))
    for low, high in spans(0, width, room // (48 * width)):
        total = device.zeros((high - low, width - low), np.float64)
        for first, last in blocks:
            parts = [side.read(first, last, dtype) for side in sides]
            for side, part in enumerate(parts if low == 0 else []):
                lengths[side, first:last] = xp.vecdot(part, part)
            rest = xp.concat(parts, axis=1)[:, low:]
            del parts
            total += xp.astype(rest[:, : high - low].T @ rest, xp.float64, copy=False)
        # Entries to the right of the panel stand for their mirror images too.
        columns = np.arange(low, width)
        membership = np.stack([columns < split, columns >= split], axis=1).astype(np.float64)
        weights = device.put(membership * np.where(columns < high, 1, 2)[:, None])
        squares += membership[: high - low].T @ to_host((total * total) @ weights)
    xy, xx, yy = (squares[0, 1] + squares[1, 0]) / 2, squares[0, 0], squares[1, 1]
    if not debiased:
        return GramSums(xy, xx, yy, np.zeros(count), np.zeros(count))
    # Rows of a centred Gram matrix sum to zero, and so to minus the diagonal without it.
    lengths *= -1
    x, y = to_host(lengths)
    return GramSums(xy - x @ y, xx - x @ x, yy - y @ y, x, y)


def _rbf(side: Patterns, bandwidth: float, budget: int) -> Kernel:
    xp, count = side.device.xp, len(side)
    chosen = np.random.default_rng(0).choice(count, min(count, _BANDWIDTH_SAMPLES), replace=False)
    distances = squared_distances(side.select(np.sort(chosen)), budget)
    distances = distances[distances > 1e-12 * distances.max()]  # repeats differ by rounding
    if not len(distances):
        raise InputError(f"nearly all samples of {side.name} are alike; use the linear kernel")
    gamma = 0.5 / bandwidth**2 / float(np.median(distances, overwrite_input=True))
    step = max(
        1, min(BLOCK_BYTES, min(budget, spare_room(side.device, budget)) // 4) // (16 * side.width)
    )
    blocks = (side.read(*span, np.float64) for span in spans(0, count, step))
    lengths = xp.concat([xp.vecdot(block, block) for block in blocks])

    def kernel(tile: Array, rows: slice, columns: slice) -> Array:
        squares = lengths[rows, None] + lengths[None, columns] - 2 * tile
        # CKA ignores a constant, and without its 1 a wide kernel keeps its digits.
        return xp.expm1(-gamma * xp.clip(squares, 0.0, None))

    return kernel
