"""Multi-unit events in raw voltage: band-pass filtering, and crossings of a threshold."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.compute.progress import Progress
from streams.compute.threads import side_by_side
from streams.ephys.saved import read_saved, write_spikes
from streams.ephys.spikes import Spikes
from streams.ephys.store import Batch, SpikeStore
from streams.errors import InputError
from streams.matrices import transposed
from streams.sources import ArraySource, spans
from streams.storage.files import PathLike, refuse_existing
from streams.stream import Stream

SPIKE_BAND = (300.0, 6000.0)

_ORDER = 3
# A chunk's margin lets the filter's response fall to this, far below float32's rounding.
_DECAY = 1e-12
_CACHED_VALUES = 2**17
_NOISE_PIECES, _NOISE_PIECE_SECONDS = 100, 0.25
_MAD_OF_UNIT_NOISE = 0.6744897501960817


def _checked(voltage: Stream) -> Stream:
    if not isinstance(voltage, Stream):
        raise TypeError(
            f"voltage must be a Stream, not a {type(voltage).__name__}; open it with "
            "read_voltage(path), or Stream.from_array(array, rate=...)"
        )
    return voltage


def bandpass(voltage: Stream, low: float = SPIKE_BAND[0], high: float = SPIKE_BAND[1]) -> Stream:
    """`voltage` between `low` and `high` Hz, lazily, with no delay and no seams.

    The filter is a third-order Butterworth, run forwards and then backwards.
    """
    from scipy import signal

    rate = float(_checked(voltage).rate)
    if not 0 < low < high < rate / 2:
        raise InputError(
            f"{voltage.name} is sampled at {rate:g} Hz, so a band must lie between 0 and "
            f"{rate / 2:g} Hz, and not from {low:g} to {high:g} Hz"
        )
    zeros, poles, gain = signal.butter(_ORDER, (low, high), "bandpass", fs=rate, output="zpk")
    margin = math.ceil(math.log(_DECAY) / math.log(np.abs(poles).max()))
    return voltage.map_blocks(
        _ZeroPhase(signal.zpk2sos(zeros, poles, gain), margin, voltage.name),
        sample_shape=voltage.shape[1:],
        channels=voltage.channels,
        margin=(margin, margin),
        recipe=("bandpass", float(low), float(high), rate),
    )


@dataclass(frozen=True, eq=False)
class _ZeroPhase:
    sections: NDArray[np.float64]
    margin: int
    name: str

    def __call__(self, block: NDArray[Any]) -> NDArray[Any]:
        from scipy.signal import sosfiltfilt

        columns = block.reshape(len(block), -1)
        _require_finite(columns, self.name)
        traces, padding = transposed(columns), min(self.margin, len(block) - 1)
        filtered = np.empty(traces.shape, np.float32)

        def filter_some(rows: tuple[int, int]) -> None:
            some = traces[slice(*rows)].astype(np.float64)
            some -= some[:, :1].copy()  # so that a dead channel gives exactly zero
            filtered[slice(*rows)] = sosfiltfilt(self.sections, some, padlen=padding)

        groups = spans(0, len(traces), max(1, _CACHED_VALUES // len(block)))
        list(side_by_side([functools.partial(filter_some, rows) for rows in groups]))
        return transposed(filtered).reshape(block.shape)


def _require_finite(columns: NDArray[Any], name: str) -> None:
    if not np.isfinite(columns).all():
        channel = np.flatnonzero(~np.isfinite(columns).all(axis=0))[0]
        raise InputError(
            f"{name}: channel {channel} has values that are not finite; fill them in, or leave "
            "that channel out"
        )


def noise_levels(voltage: Stream, method: str = "sd") -> NDArray[np.float64]:
    """Each channel's standard deviation, or the estimate of it that spikes do not inflate.

    A recording longer than 25 s is sampled at 100 evenly spaced places.
    """
    if method not in ("sd", "mad"):
        raise InputError(f'noise must be "sd", "mad" or a level for each channel, not {method!r}')
    length, piece = len(voltage), math.ceil(_NOISE_PIECE_SECONDS * voltage.rate)
    if length <= _NOISE_PIECES * piece:
        pieces = list(spans(0, length, piece))
    else:
        starts = np.linspace(0, length - piece, _NOISE_PIECES).astype(int).tolist()
        pieces = [(start, start + piece) for start in starts]
    means, spreads = np.zeros((2, len(pieces), voltage.width))
    for at, (first, last) in enumerate(pieces):
        block = voltage.read(first, last).reshape(last - first, -1)
        _require_finite(block, voltage.name)
        if method == "mad":
            spreads[at] = np.median(np.abs(block - np.median(block, axis=0)), axis=0)
        else:
            means[at], spreads[at] = block.mean(0, dtype=float), block.var(0, dtype=float)
    if method == "mad":
        return np.asarray(np.median(spreads, axis=0) / _MAD_OF_UNIT_NOISE)
    weights = np.diff(pieces)[:, 0] / np.diff(pieces).sum()
    return np.asarray(np.sqrt(weights @ (spreads + (means - weights @ means) ** 2)))


def detect_spikes(
    voltage: Stream,
    threshold: float = -3.0,
    *,
    band: tuple[float, float] | None = SPIKE_BAND,
    noise: Literal["sd", "mad"] | ArrayLike = "sd",
    dead_time: float = 0.0,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Spikes:
    """Multi-unit events: each falling edge through `threshold` standard deviations.

    An event is at the first sample beyond the threshold. Each channel is a unit, whose `noise` and
    `threshold` are in `census()`, in the voltage's units. A flat channel is silent.

    Parameters
    ----------
    threshold : float
        A positive one finds rising edges.
    band : (float, float) or None
        In Hz. None if the voltage is filtered already, and so is centred on zero.
    noise : {"sd", "mad"} or array
        How to measure the standard deviation, or its value for each channel.
    dead_time : float
        Ignore a crossing that follows another on its channel within this many seconds.
    out : path
        Write events to this HDF5 file as they are found. Otherwise each takes 12 bytes of memory.
    """
    if not 0 < abs(threshold) < np.inf or not 0 <= dead_time <= 0.1:
        raise InputError(
            "threshold is in standard deviations, such as -3, and dead_time in seconds, such as "
            f"0.001; they cannot be {threshold!r} and {dead_time!r}"
        )
    if out is not None:
        refuse_existing(out, overwrite)
    filtered = _checked(voltage) if band is None else bandpass(voltage, *band)
    levels = noise_levels(filtered, noise) if isinstance(noise, str) else np.asarray(noise, float)
    if levels.shape not in ((), (voltage.width,)) or not (levels >= 0).all():
        raise InputError(
            f"{voltage.name} has {voltage.width} channels; give `noise` one level for all, or one "
            "for each, and none below zero"
        )
    levels = np.broadcast_to(levels, voltage.width).copy()
    described = {} if voltage.channels is None else voltage.channels.describe()
    names = tuple(map(str, described.get("name", range(voltage.width))))
    span = (float(voltage.start), float(voltage.clock.stop))
    properties = {"noise": levels, "threshold": threshold * levels}
    limits = np.where(levels > 0, abs(threshold) * levels, np.inf)
    batches = _crossings(filtered, limits, threshold < 0, round(dead_time * voltage.rate), progress)
    if out is not None:
        path = write_spikes(out, batches, names, span, properties, (), overwrite)
        return read_saved(path, Spikes)
    times, units = zip(*((times, units.astype(np.int32)) for times, units in batches), strict=True)
    store = SpikeStore.scan(
        ArraySource(np.concatenate(times)), ArraySource(np.concatenate(units)), 1
    )
    return Spikes(store, np.arange(len(names)), names, voltage.name, span, properties)


def _crossings(
    filtered: Stream, limits: NDArray[Any], falling: bool, dead: int, progress: Progress | None
) -> Iterator[Batch]:
    """Each block carries over its last sample and its last crossings, so borders hide nothing."""
    width, blocks = filtered.width, list(spans(0, len(filtered), filtered.block))
    before, latest = np.ones(width, bool), np.full(width, -dead - 1)
    limits = limits.astype(np.result_type(filtered.dtype, np.float32))
    for done, (first, last) in enumerate(blocks, 1):
        block = filtered.read(first, last).reshape(last - first, width)
        _require_finite(block, filtered.name)
        beyond = block < -limits if falling else block > limits
        edges = beyond > np.vstack([before, beyond[:-1]])
        samples, units = np.divmod(np.flatnonzero(edges) + first * width, width)
        before = beyond[-1]
        if dead and len(samples):
            order = np.argsort(units, kind="stable")
            by_unit, opens = samples[order], np.diff(units[order], prepend=-1) > 0
            kept = np.empty(len(order), bool)
            kept[order] = (
                by_unit - np.where(opens, latest[units[order]], np.roll(by_unit, 1)) > dead
            )
            np.maximum.at(latest, units, samples)
            samples, units = samples[kept], units[kept]
        yield float(filtered.start) + samples / float(filtered.rate), units
        if progress is not None:
            progress("detecting spikes", done, len(blocks))
