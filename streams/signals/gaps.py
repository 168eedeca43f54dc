"""Gaps in a signal, such as blinks. They are filled in for the sums' sake, and never fitted."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Clock
from streams.signals.retimed import Rewrapped, is_stamped
from streams.sources import SlicedSource, Source, spans
from streams.stream import Stream

Flags = NDArray[np.bool_]

# An array without stamps is looked at only if it could be behaviour, and so is quick to read.
_WIDEST, _FASTEST = 256, 5000
_ROUNDING = 1e-6


class Bridged(Rewrapped):
    """In each of the (n, 2) `gaps`, the sample before it. At the very start, the one after."""

    def __init__(self, parent: Source, gaps: NDArray[np.intp]) -> None:
        super().__init__(parent, parent.shape, parent.dtype, ("bridged", gaps))
        self.gaps = gaps

    def read(self, start: int, stop: int) -> NDArray[Any]:
        rows, values = np.arange(start, stop), np.array(self.parent.read(start, stop))
        first, last = self.gaps[np.searchsorted(self.gaps[:, 0], rows, "right") - 1].T
        if (inside := (first <= rows) & (rows < last)).any():
            donors, which = np.unique(np.where(first, first - 1, last)[inside], return_inverse=True)
            values[inside] = self.parent.pick(donors)[which].reshape(-1, *self.shape[1:])
        return values


def stretches(flags: Flags) -> NDArray[np.intp]:
    """(n, 2): where each stretch of True starts and stops."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def flags_of(pairs: NDArray[Any], length: int) -> Flags:
    """True in any of the (n, 2) stretches, which may overlap and pass the ends."""
    opened, closed = (np.bincount(each, minlength=length + 1) for each in pairs.clip(0, length).T)
    return np.asarray(np.cumsum(opened - closed)[:-1] > 0)


def _moved(pairs: NDArray[np.intp], source: Clock, target: Clock) -> NDArray[np.intp]:
    """The samples of `target` that stretches of `source` overlap."""
    offset, step = (source.start - target.start) * target.rate, target.rate / source.rate
    first, last = float(offset) + float(step) * pairs.T
    return np.column_stack([np.floor(first + _ROUNDING), np.ceil(last - _ROUNDING)]).astype(np.intp)


def _known_gaps(stream: Stream) -> NDArray[np.intp] | None:
    source, first = stream.source, 0
    while isinstance(source, SlicedSource):
        first += source.first
        source = source.parent
    if not isinstance(source, Bridged):
        return None
    gaps = (source.gaps - first).clip(0, len(stream))
    return np.asarray(gaps[gaps[:, 0] < gaps[:, 1]])


def bridged(stream: Stream, clock: Clock, valid: Flags | None = None) -> Stream:
    """`stream` with its gaps filled in and remembered.

    Any NaN is a gap in a signal with time stamps. In another it is one only where the samples of
    `clock` are not `valid`, and is otherwise left to be refused.
    """
    if stream.dtype.kind != "f" or _known_gaps(stream) is not None:
        return stream
    missing = np.zeros(len(stream), bool)
    if is_stamped(stream.source):
        for first, last in spans(0, len(stream), stream.block):
            block = stream.read(first, last).reshape(last - first, -1)
            missing[first:last] = ~np.isfinite(block).all(axis=1)
    elif valid is not None and not valid.all() and _is_quick(stream):
        suspect = flags_of(_moved(stretches(~valid), clock, stream.clock), len(stream))
        if len(rows := np.flatnonzero(suspect)):
            missing[rows] = ~np.isfinite(stream.source.pick(rows, gap=stream.block)).all(axis=1)
    if not missing.any() or missing.all():
        return stream
    return replace(stream, source=Bridged(stream.source, stretches(missing)))


def all_bridged(stimuli: Any, clock: Clock) -> Any:
    """A stimulus or a mapping of them, with each Stream `bridged`."""
    if isinstance(stimuli, Mapping):
        return {name: all_bridged(each, clock) for name, each in stimuli.items()}
    return bridged(stimuli, clock) if isinstance(stimuli, Stream) else stimuli


def _is_quick(stream: Stream) -> bool:
    small = stream.ndim <= 2 and stream.width <= _WIDEST and stream.rate <= _FASTEST
    return small and not stream.source.computed


def in_gaps(stimulus: Any, clock: Clock, lags: range = range(1)) -> Flags | None:
    """The samples of `clock` that see a `bridged` gap at any of the `lags`. None if it has none."""
    gaps = _known_gaps(stimulus) if isinstance(stimulus, Stream) else None
    if gaps is None:
        return None
    return flags_of(
        _moved(gaps, stimulus.clock, clock) + np.array([lags[0], lags[-1]]), clock.length
    )
