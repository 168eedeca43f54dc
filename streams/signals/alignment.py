"""Putting what was recorded beside a response on that response's clock."""

import math
from dataclasses import replace

import numpy as np

from streams.clock import Clock
from streams.errors import InputError
from streams.signals.bins import Bins, EvenBins, FrameBins
from streams.signals.retimed import Retimed, is_stamped
from streams.sources import SlicedSource
from streams.stream import Stream

# Stamps in milliseconds make a signal look both slower and longer than this.
_SLOW_SECONDS, _TIMES_LONGER = 0.5, 300


def frames_of(response: Stream) -> FrameBins | None:
    """When each sample was recorded, if the response is counted by a stimulus's frames."""
    source, first = response.source, 0
    while isinstance(source, SlicedSource):
        first += source.first
        source = source.parent
    bins = getattr(source, "bins", None)
    if not isinstance(bins, FrameBins):
        return None
    return FrameBins(*bins.edges(first, first + len(response)))


def is_on_recording_clock(stream: Stream) -> bool:
    """Whether it has time stamps, and has not been put on a stimulus's frames yet."""
    source = stream.source
    while source is not None and not isinstance(getattr(source, "bins", None), FrameBins):
        source = getattr(source, "parent", None)  # type: ignore[assignment]
    return source is None and is_stamped(stream.source)


def beside(signal: Stream, response: Stream) -> Stream:
    """A `signal` on the recording's clock, over the time of the `response` and on its clock.

    It keeps its own rate, unless the response is counted by frames: it is then averaged over each.
    """
    frames, clock = frames_of(response), response.clock
    if frames is None:
        if signal.start == clock.start and abs(signal.clock.stop - clock.stop) < 1 / signal.rate:
            return signal
        clock = Clock(signal.rate, clock.start, math.ceil(clock.duration * signal.rate))
    bins = EvenBins(clock) if frames is None else frames
    _check_overlap(signal, response, bins)
    source, measured = signal.source, EvenBins(signal.clock)
    if type(source) is Retimed and isinstance(source.bins, EvenBins) and source.bins == measured:
        retimed = Retimed(source.parent, source.measured, bins)  # so it is averaged only once
    else:
        retimed = Retimed(source, measured, bins)
    return replace(signal, source=retimed, rate=clock.rate, start=clock.start)


def _check_overlap(signal: Stream, response: Stream, bins: Bins | EvenBins) -> None:
    (start, stop), (first, last) = bins.extent, EvenBins(signal.clock).extent
    slow = 1 / signal.rate > _SLOW_SECONDS and last - first > _TIMES_LONGER * (stop - start)
    if slow or min(stop, last) - max(start, first) < (stop - start) / 2:
        raise InputError(
            f"{signal.name} runs from {first:.7g} to {last:.7g} s, but {response.name} was "
            f"recorded from {start:.7g} to {stop:.7g} s. Check that both are in seconds and on one "
            "clock, and cut the response to the time that the signal covers"
        )


def refuse_two_clocks(stimulus: Stream, response: Stream) -> None:
    """Counts by frame are on the frames' clock. Trimming must not pair them with the other one."""
    if (frames := frames_of(response)) is None:
        return
    (start, stop), (first, last) = frames.extent, EvenBins(stimulus.clock).extent
    apart = np.abs(frames.starts - response.times).max() > frames.width
    if apart and first <= start + frames.width and stop - frames.width <= last:
        raise InputError(
            f"{stimulus.name} runs from {first:.7g} to {last:.7g} s, and the frames were shown "
            f"from {start:.7g} to {stop:.7g} s. If it is on the recording's clock, give it as "
            "`spikes.run(..., signals={name: stream})` or make it with Stream.from_samples. If it "
            "is on the frames' own clock, cut it to their length"
        )
