"""Telling a copy of the response from a stimulus that drives it well.

A copy keeps the order of a channel's values exactly, whatever its units, sign or rounding. Any
noise between a stimulus and a response breaks that order.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from encoding.defaults.excerpts import about_mean
from streams.matrices import Indices, Values
from streams.sources import spans

FEWEST_TURNS = 8
"""Columns that turn less often than this can agree by chance."""

_MOST_PRODUCTS, _MOST_PAIRS = 2**24, 16
_VALUES_AT_ONCE = 2**17
_ALIKE, _ROUNDED, _SAME = 0.5, 0.999, 1 - 1e-6
_FEW_LEVELS, _USUAL_GAPS = 8, 4
_ODDS, _FEWEST_VALUES = 10_000, 32


def holds_copy(blocks: Iterator[Sequence[Values]], alone: bool) -> bool:
    """Whether a column of x is a copy of a channel of y, or of their sum, in `blocks` of (x, y).

    The first block is searched, and the rest are read only to confirm a find. If x is `alone`, with
    no other stimulus, and holds nothing but y in other units, it is a noiseless simulation.
    """
    x, y = next(blocks)
    channels, comparisons = y.shape[1], x.shape[1] * y.shape[1]
    lively, partners = _partners(x, y)
    ranked = list(partners.items())
    tried = ranked[:_MOST_PAIRS] + ranked[_MOST_PAIRS:][-1:]
    pairs = [
        (i, j) for i, j in tried if _is_copy(_columns(x, [i])[:, 0], _columns(y, [j])[:, 0], False)
    ]
    only_copies = x.shape[1] <= channels and len(partners) == len(lively) and pairs == tried
    simulated = alone and only_copies
    if not pairs:
        return False
    columns, copied = np.transpose(pairs)
    both = ([_columns(a, columns), _columns(b, copied)] for a, b in chain([(x, y)], blocks))
    x, y = np.concatenate(list(both), axis=1)
    return any(
        _is_copy(one, other, simulated, _FEWEST_VALUES)
        and _orders(one) > math.log(_ODDS * comparisons)
        for one, other in zip(x.T, y.T, strict=True)
    )


def _orders(values: Values) -> float:
    """The log of the number of ways to order `values`. A few rare events can agree by chance."""
    counts = np.unique(values, return_counts=True)[1]
    return math.lgamma(len(values) + 1) - sum(math.lgamma(each + 1) for each in counts)


def _columns(values: Values, which: ArrayLike) -> Values:
    """In float64. One past the last is their sum, which is the population's rate."""
    chosen = np.take(values, np.asarray(which), axis=1, mode="clip").astype(np.float64)
    if (totals := np.equal(which, values.shape[1])).any():
        chosen[:, totals] = values.sum(1, np.float64, keepdims=True, where=np.isfinite(values))
    return chosen


def _pieces(values: Values, columns: Indices) -> Iterator[tuple[Indices, Values]]:
    """Some `_columns`, a few at a time."""
    for first, last in spans(0, len(columns), max(1, _VALUES_AT_ONCE // len(values))):
        yield columns[first:last], _columns(values, columns[first:last])


def _partners(x: Values, y: Values) -> tuple[Indices, dict[int, int]]:
    """The columns of x that turn often, and for some a like column of y, the likeliest first."""
    mine, theirs, width = dict(_courses(x, x.shape[1])), dict[bytes, int](), y.shape[1] + 1
    wanted = set(mine.values())
    for at, course in _courses(y, width):
        if course in wanted:
            theirs.setdefault(course, at)
    partners = {at: theirs[course] for at, course in mine.items() if course in theirs}
    lively = np.array(list(mine), np.intp)
    if len(lively):  # Rounding changes a course, so as many channels as are cheap are correlated.
        some = np.arange(width)[:: -1 - x.size * width // _MOST_PRODUCTS][::-1]
        units = np.hstack(list(_units(x, lively))).T
        likeness = np.abs(np.hstack([units @ each for each in _units(y, some)]))
        best = likeness.max(axis=1)
        for at in np.argsort(-best)[: np.count_nonzero(best > _ALIKE)]:
            partners.setdefault(int(lively[at]), int(some[likeness[at].argmax()]))
    return lively, partners


def _courses(values: Values, count: int) -> Iterator[tuple[int, bytes]]:
    """The rises and falls of each of `count` columns that turns often."""
    for columns, piece in _pieces(values, np.arange(count)):
        rises, falls = piece[1:] > piece[:-1], piece[1:] < piece[:-1]
        steps = np.ascontiguousarray((rises.view(np.int8) - falls.view(np.int8)).T)
        lively = np.count_nonzero(steps[:, 1:] != steps[:, :-1], axis=1) >= FEWEST_TURNS
        yield from zip(
            columns[lively].tolist(), map(np.ndarray.tobytes, steps[lively]), strict=True
        )


def _units(values: Values, columns: Indices) -> Iterator[Values]:
    """`_unit` of some columns, a few at a time."""
    return (_unit(piece) for _, piece in _pieces(values, columns))


def _unit(values: Values) -> Values:
    values = about_mean(values)
    with np.errstate(over="ignore"):
        sizes = np.linalg.norm(values, axis=0)
    return np.asarray(values / np.where(sizes > 0, sizes, np.inf))


def _is_copy(x: Values, y: Values, simulated: bool, fewest: int = 0) -> bool:
    """Whether x is y rounded, clipped or, unless that is taken as `simulated`, in other units.

    Unless x and y are in proportion, it takes `fewest` values to tell.
    """
    known = np.isfinite(x) & np.isfinite(y)
    if known.sum() <= FEWEST_TURNS:
        return False
    x, y = x[known], y[known]
    with np.errstate(over="ignore"):
        if any(np.allclose(x, each, rtol=1e-6, atol=0) for each in (y, y.astype(np.float16))):
            return bool(np.ptp(y) > 0)
    r = float(np.prod(_unit(np.column_stack([x, y])), axis=1).sum())
    order = np.lexsort((y, x * np.sign(r)))
    gaps, borders, slack = np.diff(y[order]), np.diff(x[order]) != 0, 1e-5 * y.std()
    if not r or gaps.min() < -slack:
        return False
    steps = gaps > slack
    if not steps[~borders].any():  # y is a function of x, and a copy only if it loses little of it
        whole = len(x) >= fewest and (abs(r) > _ROUNDED or steps[borders].mean() > 0.9)
        return not simulated and (abs(r) > _SAME or bool(whole))
    # Here x is the coarser. So is a stimulus of a few levels that drives y far beyond its noise,
    # but that leaves y sparse between the levels.
    sizes, between = gaps[steps], borders[steps]
    widths = 2 * sizes / (np.roll(sizes, 1) + np.roll(sizes, -1))
    if not between.any() or np.median(widths[between]) > _USUAL_GAPS:
        return False
    if borders.sum() >= _FEW_LEVELS:
        return not simulated and len(x) >= fewest
    above = y[order][borders.argmax() + 1 :]
    common = np.mean(above <= above[0] + slack) >= 1 / 3
    return bool(steps[borders].all() and common and len(above) >= fewest)
