"""When the frames of a stimulus were really shown, on the clock of the recording."""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.clock import Clock
from streams.errors import InputError, first_true
from streams.events import EventTable
from streams.io.frame_times import read_frame_times
from streams.signals.bins import FrameBins
from streams.storage.files import PathLike
from streams.stream import Stream

SETTLE = 0.3
"""Seconds for which a response is taken to remember a frame that went wrong."""

# In frame periods. 24 frames/s on a 60 Hz screen alternates between 0.8 and 1.2, and is on time.
SHORTEST, LONGEST = 0.6, 1.4
_RATE_TOLERANCE = 0.02
_LARGEST_DRIFT = 0.01


@dataclass(frozen=True, eq=False)
class FrameTimes:
    """One bin for each frame of a stimulus.

    A frame's bin runs from its own time to the next frame's, so drift never adds up. A frame that
    stayed on too long is counted for one period only. A skipped frame, whose time is NaN, keeps
    its row and gets the time at which it was due.
    """

    bins: FrameBins
    irregular: NDArray[np.bool_]
    """Frames that were skipped, held, or cut short."""
    period: float

    @classmethod
    def of(cls, stimulus: Stream, times: ArrayLike | PathLike) -> "FrameTimes":
        """`times` is when each frame appeared, and optionally when the last one ended.

        A single number is when the first frame appeared, and the rest follow at the nominal rate.
        A path is a table or an array of the times.
        """
        if not isinstance(stimulus, Stream):
            raise InputError(
                f"the stimulus must be a Stream, not a {type(stimulus).__name__}; open it with "
                "read_video, or wrap an array with Stream.from_array(array, rate=...)"
            )
        if isinstance(times, str | os.PathLike):
            given = read_frame_times(times)
            try:
                return cls.of(stimulus, given)
            except InputError as error:
                raise InputError(f"{times}: {error}") from None
        count, period = len(stimulus), float(1 / stimulus.rate)
        given = np.array(times, np.float64)
        if given.ndim == 0:
            given = given + period * np.arange(count + 1)
        if given.size != max(given.shape) or given.size not in (count, count + 1):
            raise InputError(
                f"{stimulus.name} has {count} frames, but the frame times have shape "
                f"{given.shape}; give one time a frame, with NaN for a frame that was skipped, "
                "or slice the stimulus if it was cut short"
            )
        given = given.ravel()
        shown = np.flatnonzero(~np.isnan(given))
        if not len(shown) or np.isinf(given).any():
            raise InputError(f"the frame times of {stimulus.name} must be finite, in seconds")
        steps = np.diff(given[shown])
        if (at := first_true(steps <= 0)) is not None:
            raise InputError(
                f"{stimulus.name}: frame {shown[at + 1]} is at {given[shown[at + 1]]:g} s, no "
                f"later than frame {shown[at]} at {given[shown[at]]:g} s; frame times must rise"
            )
        if len(steps):
            period = _measured_period(steps / np.diff(shown), period, stimulus.name)
        frames = np.arange(count + 1)
        beyond = frames - np.clip(frames, shown[0], shown[-1])
        edges = np.interp(frames, shown, given[shown]) + period * beyond
        lengths = np.diff(edges) / period
        held = lengths > LONGEST
        stops = np.where(held, edges[:-1] + period, edges[1:])
        irregular = held | (lengths < SHORTEST) | np.isnan(given[:count])
        return cls(FrameBins(edges[:-1], stops), irregular, period)

    def events(self, events: EventTable, clock: Clock) -> EventTable:
        """Those of the recording's `events` that have begun by the end, on the frames' `clock`."""
        shown, own = self.bins.starts, clock.times

        def moved(times: NDArray[np.float64]) -> NDArray[np.float64]:
            beyond = times - np.clip(times, shown[0], shown[-1])
            return np.asarray(np.interp(times, shown, own) + beyond)

        kept = events.onset < self.bins.extent[1]
        onset, end = moved(events.onset[kept]), moved((events.onset + events.duration)[kept])
        what = events.type[kept], events.amplitude[kept]
        return EventTable(onset, end - onset, *what, name=events.name)

    def valid(self, settle: float) -> NDArray[np.bool_]:
        """False at each irregular frame, and for the `settle` seconds in which lags reach it."""
        if not 0 <= settle < np.inf:
            raise InputError(f"settle must be 0 s or more, not {settle!r}")
        frames = np.arange(len(self.irregular))
        latest = np.maximum.accumulate(np.where(self.irregular, frames, -np.inf))
        return np.asarray(frames - latest > round(settle / self.period))


def _measured_period(steps: NDArray[np.float64], nominal: float, name: str) -> float:
    on_time = steps[(steps > SHORTEST * nominal) & (steps < LONGEST * nominal)]
    period = float(on_time.mean() if 2 * len(on_time) >= len(steps) else np.median(steps))
    # A few frames cannot show their rate more finely than they jitter.
    if abs(period / nominal - 1) > max(_RATE_TOLERANCE, 0.5 / len(steps)):
        cause = "milliseconds" if 900 < period / nominal < 1100 else "samples, or another unit"
        advice = f"they look like {cause}; give seconds"
        raise InputError(
            f"{name} has a frame every {nominal:.4g} s, but its frame times step by {period:.4g}: "
            + (advice if not 0.1 < period / nominal < 10 else "correct the stimulus's rate")
        )
    return period


def transfer_times(times: ArrayLike, sent: ArrayLike, received: ArrayLike) -> NDArray[np.float64]:
    """`times` on one machine's clock, as they are on another's. All are in seconds.

    `sent` and `received` are the same synchronising pulses on the two clocks. Times are
    interpolated between pulses, and follow the mean drift beyond them. NaN stays NaN.
    """
    values = np.asarray(times, np.float64)
    here, there = (np.sort(np.asarray(each, np.float64).ravel()) for each in (sent, received))
    if len(here) != len(there) or len(here) < 2 or not np.isfinite([here, there]).all():
        raise InputError(
            f"{len(here)} pulses were sent and {len(there)} received; give the same two or more "
            "pulses on both clocks, as finite times"
        )
    steps, their_steps = np.diff(here), np.diff(there)
    # A pulse may be logged a few milliseconds late, but a lost one moves the rest by a whole step.
    slack = _LARGEST_DRIFT * steps + np.minimum(0.02, 0.4 * np.median(steps))
    if (at := first_true((np.abs(their_steps - steps) > slack) | (steps == 0))) is not None:
        raise InputError(
            f"pulses {at} and {at + 1} were sent {steps[at]:g} s apart but received "
            f"{their_steps[at]:g} s apart; check that both are in seconds, and that no pulse was "
            "lost or doubled"
        )
    slope = (there[-1] - there[0]) / (here[-1] - here[0])
    beyond = values - np.clip(values, here[0], here[-1])
    return np.asarray(np.interp(values, here, there) + slope * beyond)
