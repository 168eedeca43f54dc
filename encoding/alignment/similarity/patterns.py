"""Patterns of activity, one row a sample, read by blocks from wherever they are."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.chunked.labelled import without_labels
from streams.compute.algebra import zeroed
from streams.compute.devices import HOST, Array, Device, is_device_array, rows_of, to_host
from streams.compute.heap import release_freed
from streams.compute.memory import format_size, on_budget, with_room
from streams.compute.resident import Resident, fetch, resident_matrix
from streams.errors import InputError
from streams.matrices import Matrix, Values
from streams.sources import BLOCK_BYTES, DerivedSource, SlicedSource, Source, spans
from streams.stream import Stream

_CACHED_VALUES = 2**16
_TILE_SIDE, _LONGEST_SIDE = 1024, 4096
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
            values = [to_host(each) if is_device_array(each) else each for each in values]
        elif isinstance(values, np.ma.MaskedArray):
            values = np.where(values.mask, np.nan, values.data)
        elif hasattr(values, "iloc"):
            values = values.to_numpy(np.float64, na_value=np.nan)
        elif hasattr(values, "toarray"):
            values = values.toarray()
        return np.asarray(to_host(values), np.float64)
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
    device
        Where they are prepared, and left.
    """

    parts: Sequence[Matrix]
    name: str
    chosen: NDArray[np.intp] | None = None
    prepare: Callable[[Array], Array] | None = None
    device: Device = HOST

    @classmethod
    def of(cls, values: Any, name: str) -> "Patterns":
        """From an array, a tensor, a table, a Stream, or a list of Streams."""
        if isinstance(values, Patterns):
            return values
        if isinstance(values, str | os.PathLike | Mapping) or values is None:
            raise InputError(
                f"{name} must be an array with one row a sample, not a {type(values).__name__}"
            )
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
            parts = [Stream.from_array(without_labels(values), rate=1, name=name)]
        for part in parts:
            _require_held_out(part.source)
        if len(widths := sorted({part.width for part in parts})) > 1:
            raise InputError(f"the streams of {name} differ in their number of columns: {widths}")
        return cls(list(map(resident_matrix, parts)), name)

    def __len__(self) -> int:
        return sum(map(len, self.parts)) if self.chosen is None else len(self.chosen)

    @property
    def width(self) -> int:
        return self.parts[0].shape[1]

    def select(self, rows: NDArray[np.intp]) -> "Patterns":
        """Some of the samples, in rising order."""
        return replace(self, chosen=rows if self.chosen is None else self.chosen[rows])

    def pieces(self, start: int, stop: int, step: int) -> Iterator[tuple[int, Array]]:
        """Samples [start, stop) in small float64 pieces, each with the number of its first row.

        At most `step` samples are read at a time.
        """
        xp, done = self.device.xp, start
        small = max(1, self.device.tile(_CACHED_VALUES * self.device.is_host) // self.width)
        for block in self._blocks(start, stop, step if self.device.is_host else min(step, small)):
            for first, last in spans(0, block.shape[0], small):
                yield done + first, xp.astype(block[first:last, :], xp.float64)
            done += block.shape[0]

    def read(self, start: int, stop: int, dtype: Any) -> Array:
        """Samples [start, stop), prepared."""
        release_freed()
        device = self.device
        values = device.empty((stop - start, self.width), dtype)
        for first, piece in self.pieces(start, stop, stop - start):
            prepared, at = self.prepare(piece) if self.prepare else piece, first - start
            values[at : at + piece.shape[0], :] = (
                prepared if device.is_host else device.put(prepared, dtype)
            )
        return values

    def _blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        rows = np.arange(start, stop) if self.chosen is None else self.chosen[start:stop]
        for part in self.parts:
            at, end = np.searchsorted(rows, (0, len(part)))
            while at < end:
                until = min(end, np.searchsorted(rows, rows[at] + step))
                wanted, at = rows[at:until], until
                block = fetch(part, self.device, slice(int(wanted[0]), int(wanted[-1]) + 1))
                yield rows_of(block, wanted - wanted[0], self.device)
            rows = rows - len(part)


def comparing_on(
    device: str | Device, memory: str | float | None, sides: Sequence[Patterns]
) -> AbstractContextManager[Device]:
    """The device for some patterns. They go up to a card once, if a quarter of it holds them."""
    parts = (part for side in sides for part in side.parts)
    given = next((part.array for part in parts if isinstance(part, Resident)), None)
    width, count = sum(side.width for side in sides), len(sides[0])
    chosen = with_room(on_budget(device, memory, given), 256 * (width + count))
    return chosen.keeping(chosen.room // 2)


def spare_room(device: Device, otherwise: int) -> int:
    """The bytes of a card that its shelf and its tiles leave. The processor has `otherwise`."""
    if device.is_host:
        return otherwise
    return device.room - device.room // 8 - (device.shelf.used if device.shelf else 0)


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

    mean: Array
    reach: float
    """The largest distance of any value from its column's mean."""
    present: NDArray[np.bool_]
    device: Device

    def centred(self, piece: Array) -> Array:
        """A piece about the mean, within ±1 so that float32 neither overflows nor vanishes."""
        piece -= self.mean
        piece *= 1 / self.reach
        return zeroed(piece, ~self.present, self.device, axis=1)


def survey(patterns: Patterns, budget: int) -> Survey:
    """Find the means, and refuse patterns that have holes or that never change."""
    step = max(1, min(4 * BLOCK_BYTES, budget // 4) // (8 * patterns.width + 16))
    device, xp = patterns.device, patterns.device.xp
    origin = patterns.read(0, 1, np.float64)[0, :]
    known = ~xp.isnan(origin)
    present, total, low, high = to_host(known), *(xp.zeros_like(origin) for _ in range(3))
    for span in spans(0, len(patterns), step):
        for first, piece in patterns.pieces(*span, step):
            if xp.any(holes := xp.isfinite(piece) != known):
                raise _hole(patterns, first, to_host(holes), present)
            piece -= origin  # so that a constant column's mean is exact
            total += xp.sum(piece, axis=0)
            low, high = (
                xp.minimum(low, xp.min(piece, axis=0)),
                xp.maximum(high, xp.max(piece, axis=0)),
            )
    mean = total / len(patterns)
    reach = float(to_host(xp.maximum(high - mean, mean - low))[present].max(initial=0))
    if not reach:
        raise InputError(f"{patterns.name} is the same for every sample, so it resembles nothing")
    return Survey(origin + mean, reach, present, device)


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
    sides: Sequence[Patterns], budget: int, dtype: Any, reserved: int = 0
) -> Iterator[tuple[slice, slice, list[Array]]]:
    """The tiles on and above the diagonal of each side's Gram matrix, in float64 on their device.

    As many blocks of samples as there is room for are held while the later ones are read past
    them. `budget` is the host's, and `reserved` bytes of it are the caller's.
    """
    device = sides[0].device
    xp, count = device.xp, len(sides[0])
    width = sum(side.width for side in sides)
    row_bytes: int = width * np.dtype(dtype).itemsize
    free = budget - reserved - 32 * max(width, _CACHED_VALUES)

    def working(rows: int) -> int:
        # Bytes for the blocks being read (as stored, and converted), and for tiles of products.
        return rows * (2 * row_bytes + 8 * width) + 64 * rows**2

    step = min(count, math.isqrt(device.tile(_TILE_SIDE**2)), _LONGEST_SIDE)
    room = spare_room(device, free)
    while step > 1 and working(step) > min(free, room) // 2:
        step = (step + 1) // 2
    if working(step) > free // 2:
        raise too_small(budget, budget - free + 2 * working(step))
    capacity = max(
        1, min(room - working(step), _MOST_HELD if device.is_host else room) // (step * row_bytes)
    )
    blocks = [slice(*span) for span in spans(0, count, step)]
    for first, last in spans(0, len(blocks), capacity):
        held: list[tuple[slice, list[Array]]] = []
        for at, columns in enumerate(blocks[first:], first):
            right = [side.read(columns.start, columns.stop, dtype) for side in sides]
            if at < last:
                held.append((columns, right))
            for rows, left in held:
                pairs = zip(left, right, strict=True)
                yield rows, columns, [xp.astype(a @ b.T, xp.float64, copy=False) for a, b in pairs]
