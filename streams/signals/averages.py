"""Averaging a signal in time, and functions that must be applied before that."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.clock import Clock
from streams.signals.bins import EvenBins
from streams.signals.retimed import Retimed, Rewrapped
from streams.sources import FilteredSource, SlicedSource, Source
from streams.stream import Stream


def averaged(stream: Stream, clock: Clock) -> Stream:
    """The mean of `stream` over each sample of `clock`. Its ends hold beyond it."""
    if clock == stream.clock:
        return stream
    source = Retimed(stream.source, EvenBins(stream.clock), EvenBins(clock), holds=True)
    return Stream(source, clock.rate, clock.start, stream.channels, chunk=stream.chunk)


def mapped_beneath(
    stream: Stream,
    function: Callable[[NDArray[Any]], NDArray[Any]],
    channels: Channels,
    recipe: Any,
) -> Stream:
    """A `function` of each sample, applied to those that were measured before any are averaged."""

    def mapped(source: Source) -> Source:
        if isinstance(source, SlicedSource):
            return SlicedSource(mapped(source.parent), source.first, source.shape[0])
        if isinstance(source, Rewrapped):
            return source.over(mapped(source.parent))
        return FilteredSource(source, function, (len(channels),), np.float32, recipe)

    return replace(stream, source=mapped(stream.source), channels=channels, kind="signal")
