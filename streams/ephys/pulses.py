"""When frames appeared, from the trace of a photodiode or a TTL line."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from streams.ephys.frames import LONGEST, SHORTEST, transfer_times
from streams.errors import InputError, first_true, listed
from streams.sources import spans
from streams.stream import Stream, streams_of

Edges = Literal["rising", "falling", "both"]

# A change counts once the trace is this share of the way from the threshold to the other level.
_HYSTERESIS = 0.5
# The two levels must lie this many of their own standard deviations apart. One Gaussian gives 2.6.
_CLEAR = 4.5
_LEVEL_BINS = 4096


def edge_times(
    trace: Stream,
    edges: Edges = "rising",
    *,
    channel: int | str | None = None,
    bit: int | None = None,
    threshold: float | None = None,
    debounce: float = 0.0,
) -> NDArray[np.float64]:
    """When a trace with two levels changes between them, in seconds on its clock.

    A change counts only if it goes well past the threshold, so noise on an edge does not double it.
    Its time is interpolated between samples. The trace is read a block at a time.

    Parameters
    ----------
    edges : {"rising", "falling", "both"}
    channel : int or str
        Which one, by position or by name, if the trace has several.
    bit : int
        Which line of a digital word, counted from 0.
    threshold : float
        By default midway between the two levels, which are measured.
    debounce : float
        Ignore dips that are shorter than this many seconds, as a flickering backlight makes.

    Examples
    --------
    >>> edge_times(Stream.from_array(np.array([0, 0, 5, 5, 0, 5]), rate=10))
    array([0.15, 0.45])
    """
    if edges not in get_args(Edges):
        raise InputError(f"edges must be one of {get_args(Edges)}, not {edges!r}")
    if not 0 <= debounce < np.inf:
        raise InputError(f"debounce must be 0 s or more, not {debounce!r}")
    line = _line(streams_of(trace), channel, bit)
    places, rising = _changes(line, *_levels(line, threshold))
    times = float(line.start) + places / float(line.rate)
    dips = np.flatnonzero(~rising[:-1] & (np.diff(times) < debounce))
    wanted = np.ones(len(times), bool) if edges == "both" else rising == (edges == "rising")
    wanted[dips] = wanted[dips + 1] = False
    return np.asarray(times[wanted])


def find_frames(
    trace: Stream, stimulus: Stream, edges: Edges = "rising", *, every: int = 1, **options: Any
) -> NDArray[np.float64]:
    """The time of each frame of a `stimulus`, from a photodiode's or a TTL line's `trace`.

    The result is what `spikes.run` takes. If edges are lacking, and the pauses account for exactly
    that many, those frames were skipped and their times are NaN. One more edge may mark the end.
    Any other mismatch is an error.

    Parameters
    ----------
    trace : Stream
        On the recording's clock. Slice it if it holds more than one showing.
    edges : {"rising", "falling", "both"}
        "both" is for a patch that is white and black in turn.
    every : int
        If only the first of each so many frames is marked. The others are interpolated.
    options
        As for `edge_times`.
    """
    if isinstance(every, bool) or not isinstance(every, int | np.integer) or every < 1:
        raise InputError(f"every must be a whole number of frames, 1 or more, not {every!r}")
    times, marked = edge_times(trace, edges, **options), stimulus.times[::every]
    period, count = float(every / stimulus.rate), len(marked)
    steps = np.diff(times) / period
    if len(times) not in (count, count + 1) and len(steps) and abs(np.median(steps) - 1) < 0.3:
        steps = np.round(steps / steps[abs(steps - 1) < 0.4].mean()).astype(int)
        if steps.min() > 0 and steps.sum() + 1 == count:
            times, found = np.full(count, np.nan), times
            times[np.r_[0, np.cumsum(steps)]] = found
    if len(times) not in (count, count + 1):
        apart = f", mostly {np.median(np.diff(times)):.4g} s apart" if len(times) > 1 else ""
        raise InputError(
            f"{trace.name} has {len(times)} {edges.replace('both', 'rising or falling')} edges"
            f"{apart}, but {stimulus.name} should give {count}, {period:.4g} s apart. Check "
            '`edges` ("both" if the patch alternates), `every` and `debounce`, and slice the trace '
            "to one showing"
        )
    if len(times) > count:
        _check_last_is_extra(times, period, trace.name)
    if every == 1:
        return times[:count]
    shown = np.isfinite(times[:count])
    try:
        return transfer_times(stimulus.times, marked[shown], times[:count][shown])
    except InputError as error:
        raise InputError(f"{trace.name}: {error}") from None


def _check_last_is_extra(times: NDArray[np.float64], period: float, name: str) -> None:
    """One edge too many may mark the end. Anywhere else it would shift frames by one."""
    steps = np.diff(times)[:-1] / period
    odd = (steps < SHORTEST) | ((steps > LONGEST) & (np.arange(len(steps)) == 0))
    if (at := first_true(odd)) is not None:
        raise InputError(
            f"{name} has one edge too many, and those at {times[at]:.4f} and {times[at + 1]:.4f} s "
            f"are not {period:.4g} s apart, so one of them may be no frame's. Slice the trace to "
            "the frames' own edges, or take them from edge_times"
        )


def _line(trace: Stream, channel: int | str | None, bit: int | None) -> Stream:
    """One channel, as float64."""
    if not isinstance(trace, Stream):
        raise TypeError(
            f"the trace must be a Stream, not a {type(trace).__name__}; open it with read_voltage, "
            "or Stream.from_array(array, rate=...)"
        )
    names = [] if trace.channels is None else list(trace.channels.describe().get("name", []))
    at = names.index(channel) if isinstance(channel, str) and channel in names else channel
    at = 0 if at is None and trace.width == 1 else at
    if not isinstance(at, int | np.integer) or not -trace.width <= at < trace.width:
        raise InputError(
            f"{trace.name} has {trace.width} channels; choose one with channel="
            + (f": {listed(list(map(str, names)))}" if names else ", counted from 0")
        )
    if bit is not None and (
        trace.dtype.kind not in "iu" or not 0 <= bit < 8 * trace.dtype.itemsize
    ):
        raise InputError(f"{trace.name} holds {trace.dtype}, which has no bit {bit}")

    def one(block: NDArray[Any]) -> NDArray[Any]:
        values = block.reshape(len(block), -1)[:, at]
        if not np.isfinite(values).all():
            raise InputError(f"{trace.name} has values that are not finite; fill them in")
        return values if bit is None else values >> bit & 1

    return trace.map_blocks(one, sample_shape=(), dtype=np.float64)


def _levels(line: Stream, threshold: float | None) -> tuple[float, float, float]:
    """The low level, the threshold and the high level. The split is Otsu's."""
    extremes = np.array([(block.min(), block.max()) for block in line.blocks()])
    lowest, highest = float(extremes.min()), float(extremes.max())
    if not lowest < (highest if threshold is None else threshold) <= highest:
        raise InputError(
            f"{line.name} runs from {lowest:g} to {highest:g}, and so has no edge"
            + ("" if threshold is None else f" through {threshold:g}")
        )
    counts = sum(np.histogram(b, _LEVEL_BINS, (lowest, highest))[0] for b in line.blocks())
    values = np.linspace(lowest, highest, _LEVEL_BINS)
    below, sums = np.cumsum(counts)[:-1], np.cumsum(counts * values)[:-1]
    above = len(line) - below
    low, high = sums / below, (counts @ values - sums) / above
    between = (below / len(line)) * (above / len(line)) * (high - low) ** 2
    if threshold is not None:
        at = int(np.clip(np.searchsorted(values, threshold) - 1, 0, len(low) - 1))
        return float(low[at]), threshold, float(high[at])
    at = int(between.argmax())
    within = counts @ (values - np.where(np.arange(_LEVEL_BINS) > at, high[at], low[at])) ** 2
    if high[at] - low[at] < _CLEAR * np.sqrt(within / len(line)):
        raise InputError(
            f"{line.name} does not keep to two clear levels, between {lowest:g} and {highest:g}; "
            "check the channel, or give a threshold="
        )
    return float(low[at]), float(low[at] + high[at]) / 2, float(high[at])


def _changes(
    line: Stream, low: float, threshold: float, high: float
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Each change's last crossing of the threshold, in samples, and whether it rises."""
    down, up = (threshold + _HYSTERESIS * (level - threshold) for level in (low, high))
    places, rising = [], []
    state, crossed = bool(line.read(0, 1)[0] >= threshold), np.zeros(1)
    for first, last in spans(0, len(line) - 1, line.block):
        values = line.read(first, last + 1)
        at = np.flatnonzero(np.diff(values >= threshold))
        share = (threshold - values[at]) / (values[at + 1] - values[at])
        crossed = np.r_[crossed[-1], first + at + share]
        clear = np.flatnonzero((values >= up) | (values <= down))
        states = np.r_[state, values[clear] >= up]
        changed = np.flatnonzero(np.diff(states))
        places.append(crossed[np.searchsorted(at, clear[changed])])
        rising.append(states[changed + 1])
        state = bool(states[-1])
    return np.concatenate(places), np.concatenate(rising)
