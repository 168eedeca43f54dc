"""Patterns of activity, one row a sample, read by blocks from wherever they are."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Array, Device, to_host
from streams.compute.memory import format_size
from streams.errors import InputError
from streams.matrices import Flattened, Values
from streams.sources import BLOCK_BYTES, DerivedSource, SlicedSource, Source, spans
from streams.stream import Stream

_CACHED_VALUES = 2**16
_TILE_SIDE = 1024
# Holding more than this saves few reads, and the products then take nearly all the time.
_MOST_HELD = 10**9


def detached(values: Any) -> Any:
    """A tensor as a NumPy array, whatever its device and gradient; anything else as it is."""
    if not hasattr(values, "detach"):
        return values
    values = values.detach().cpu()
    return (
        values.float() if values.is_floating_point() and values.element_size() < 4 else values
    ).numpy()


def as_numbers(values: Any, name: str) -> Values:
    """An array, tensor, table or nested list in memory, with NaN for what is masked or missing."""
    try:
        if isinstance(values, list | tuple):
            values = [detached(each) for each in values]
        elif isinstance(values, np.ma.MaskedArray):
            values = np.where(values.mask, np.nan, values.data)
        elif hasattr(values, "iloc"):
            values = values.to_numpy(np.float64, na_value=np.nan)
        elif hasattr(values, "toarray"):
            values = values.toarray()
        return np.asarray(to_host(detached(values)), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must hold only numbers, in rows of one length ({error}); take out any "
            "column of names, and pad what is missing with NaN"
        ) from None


@dataclass(frozen=True, eq=False)
class Patterns:
    """The samples of some streams end to end, each flattened.

    Attributes
    ----------
    chosen
        The samples to keep, in rising order; None keeps all.
    prepare
        Applied to each few rows, in float64, as they are read.
    """

    parts: Sequence[Stream]
    name: str
    chosen: NDArray[np.intp] | None = None
    prepare: Callable[[Values], Values] | None = None

    @classmethod
    def of(cls, values: Any, name: str) -> "Patterns":
        """From an array, a tensor, a table, a Stream, or a list of Streams."""
        if isinstance(values, Patterns):
            return values
        if isinstance(values, str | os.PathLike | Mapping) or values is None:
            raise InputError(
                f"{name} must be an array with one row a sample, not a {type(values).__name__}"
            )
        values = detached(values)
        listed = isinstance(values, list | tuple) and len(values) > 0
        if listed and all(isinstance(each, Stream) for each in values):
            parts = list(values)
        elif isinstance(values, Stream):
            parts = [values]
        elif listed and getattr(values[0], "ndim", 0) > 1:
            raise InputError(
                f"{name} is a list of arrays, which could be runs or samples; join runs with "
                "np.concatenate, or samples with np.stack"
            )
        else:
            if listed or hasattr(values, "iloc") or hasattr(values, "toarray"):
                values = as_numbers(values, name)
            parts = [Stream.from_array(values, rate=1, name=name)]
        for part in parts:
            _require_held_out(part.source)
        if len(widths := sorted({part.width for part in parts})) > 1:
            raise InputError(f"the streams of {name} differ in their number of columns: {widths}")
        return cls(parts, name)

    def __len__(self) -> int:
        return sum(map(len, self.parts)) if self.chosen is None else len(self.chosen)

    @property
    def width(self) -> int:
        return self.parts[0].width

    def select(self, rows: NDArray[np.intp]) -> "Patterns":
        """Some of the samples, in rising order."""
        return replace(self, chosen=rows if self.chosen is None else self.chosen[rows])

    def pieces(self, start: int, stop: int, step: int) -> Iterator[tuple[int, Values]]:
        """Samples [start, stop) in small float64 pieces, each with the number of its first row.

        At most `step` samples are read at a time.
        """
        done, small = start, max(1, _CACHED_VALUES // self.width)
        for block in self._blocks(start, stop, step):
            for first, last in spans(0, len(block), small):
                yield done + first, block[first:last].astype(np.float64)
            done += len(block)

    def read(self, start: int, stop: int, dtype: Any) -> NDArray[Any]:
        """Samples [start, stop), prepared."""
        values = np.empty((stop - start, self.width), dtype)
        for first, piece in self.pieces(start, stop, stop - start):
            prepared = self.prepare(piece) if self.prepare else piece
            values[first - start : first - start + len(piece)] = prepared
        return values

    def _blocks(self, start: int, stop: int, step: int) -> Iterator[NDArray[Any]]:
        rows = np.arange(start, stop) if self.chosen is None else self.chosen[start:stop]
        for part in self.parts:
            at, end = np.searchsorted(rows, (0, len(part)))
            while at < end:
                until = min(end, np.searchsorted(rows, rows[at] + step))
                wanted, at = rows[at:until], until
                block = Flattened(part)[int(wanted[0]) : int(wanted[-1]) + 1]
                yield block if len(block) == len(wanted) else block[wanted - wanted[0]]
            rows = rows - len(part)


def _require_held_out(source: Source) -> None:
    """Let the source of a network's features refuse the frames that it was aligned on."""
    first, last = 0, source.shape[0]
    while isinstance(source, DerivedSource):
        if hasattr(source, "refuse_seen"):
            source.refuse_seen(first, last)
        if isinstance(source, SlicedSource):
            first, last = first + source.first, last + source.first
        elif source.parent.shape[0] != source.shape[0]:  # resampled, so any frame may count
            first, last = 0, source.parent.shape[0]
        source = source.parent


@dataclass(frozen=True)
class Survey:
    """What one pass over patterns finds. Columns that are NaN throughout are not `present`."""

    mean: Values
    reach: float
    """The largest distance of any value from its column's mean."""
    present: NDArray[np.bool_]

    def centred(self, piece: Values) -> Values:
        """A piece about the mean, within ±1 so that float32 neither overflows nor vanishes."""
        piece -= self.mean
        piece *= 1 / self.reach
        piece[:, ~self.present] = 0
        return piece


def survey(patterns: Patterns, budget: int) -> Survey:
    """Find the means, and refuse patterns that have holes or that never change."""
    step = max(1, min(4 * BLOCK_BYTES, budget // 4) // (8 * patterns.width + 16))
    origin = patterns.read(0, 1, np.float64)[0]
    present = ~np.isnan(origin)
    total, low, high = np.zeros((3, patterns.width))
    for span in spans(0, len(patterns), step):
        for first, piece in patterns.pieces(*span, step):
            if (holes := np.isfinite(piece) != present).any():
                raise _hole(patterns, first, holes, present)
            piece -= origin  # so that a constant column's mean is exact
            total += piece.sum(axis=0)
            np.minimum(low, piece.min(axis=0), out=low)
            np.maximum(high, piece.max(axis=0), out=high)
    mean = total / len(patterns)
    reach = float(np.maximum(high - mean, mean - low)[present].max(initial=0))
    if not reach:
        raise InputError(f"{patterns.name} is the same for every sample, so it resembles nothing")
    return Survey(origin + mean, reach, present)


def _hole(
    patterns: Patterns, first: int, holes: NDArray[np.bool_], present: NDArray[np.bool_]
) -> InputError:
    row, column = np.argwhere(holes)[0]
    row = first + row if present[column] else 0
    row = row if patterns.chosen is None else patterns.chosen[row]
    return InputError(
        f"{patterns.name} is NaN or infinite at sample {row}, column {column}; drop that sample or "
        "that column (a column that is NaN throughout is left out for you)"
    )


def too_small(budget: int, needed: int) -> InputError:
    return InputError(
        f"memory is {format_size(budget)}, but these data need {format_size(1.05 * needed)}; "
        "raise memory="
    )


def gram_tiles(
    sides: Sequence[Patterns], device: Device, budget: int, dtype: Any, reserved: int = 0
) -> Iterator[tuple[slice, slice, list[Array]]]:
    """The tiles on and above the diagonal of each side's Gram matrix, in float64 on `device`.

    As many blocks of samples as `budget` allows are held while the later ones are read past them.
    `reserved` bytes of it are the caller's.
    """
    xp, count = device.xp, len(sides[0])
    width = sum(side.width for side in sides)
    row_bytes: int = width * np.dtype(dtype).itemsize
    free = budget - reserved - 32 * max(width, _CACHED_VALUES)

    def working(rows: int) -> int:
        # Bytes for the blocks being read (as stored, and converted), and for tiles of products.
        return rows * (2 * row_bytes + 8 * width) + 64 * rows**2

    step = min(count, _TILE_SIDE)
    while step > 1 and working(step) > free // 2:
        step = (step + 1) // 2
    if working(step) > free // 2:
        raise too_small(budget, budget - free + 2 * working(step))
    capacity = max(1, min(free - working(step), _MOST_HELD) // (step * row_bytes))
    blocks = [slice(*span) for span in spans(0, count, step)]
    for first, last in spans(0, len(blocks), capacity):
        held: list[tuple[slice, list[Array]]] = []
        for at, columns in enumerate(blocks[first:], first):
            right = [device.put(side.read(columns.start, columns.stop, dtype)) for side in sides]
            if at < last:
                held.append((columns, right))
            for rows, left in held:
                pairs = zip(left, right, strict=True)
                yield rows, columns, [xp.astype(a @ b.T, xp.float64, copy=False) for a, b in pairs]
