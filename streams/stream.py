"""Stream: a lazy, chunked array with time first, on an exact clock."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels, Columns
from streams.chunked.graphs import DaskSource, is_dask
from streams.chunked.labelled import is_xarray, unlabelled
from streams.chunked.lazy import as_dask
from streams.chunked.source import in_its_chunks
from streams.clock import Clock, Number, exact, exact_rate
from streams.compute.devices import is_on_card, to_host
from streams.compute.spool import in_one_pass
from streams.errors import InputError
from streams.signals.stamps import on_even_clock
from streams.sources import (
    ArraySource,
    FilteredSource,
    MappedSource,
    SlicedSource,
    Source,
    gather,
    spans,
)
from streams.storage.fingerprints import fingerprint

if TYPE_CHECKING:
    import dask.array

T = TypeVar("T")
Kind = Literal["signal", "bold", "counts", "trials"]


@dataclass(frozen=True, eq=False)
class Stream:
    """Samples in time, read or computed only when they are asked for.

    Sample k covers `[start + k / rate, start + (k + 1) / rate)` seconds. `np.asarray(stream)`
    gives the values, and `stream.data` the same as a Dask array. Chunking never changes a result.

    Attributes
    ----------
    rate, start : Fraction
        In Hz and in seconds.
    channels : Channels or None
        What the flattened columns are, where that is known.
    kind : {"signal", "bold", "counts", "trials"}
        What a reader or the user says that a response is, which gives its default lags and
        cleaning. For a "signal" a fit measures them.
    """

    source: Source
    rate: Fraction
    start: Fraction = Fraction(0)
    channels: Channels | None = None
    kind: Kind = "signal"
    chunk: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.shape or 0 in self.shape:
            raise InputError(f"{self.name} holds no samples: its shape is {self.shape}")
        if self.dtype.kind not in "biuf":
            raise InputError(f"{self.name} must hold real numbers, not {self.dtype}")
        if self.kind not in get_args(Kind):
            raise InputError(f"kind must be one of {get_args(Kind)}, not {self.kind!r}")
        if self.chunk is not None and self.chunk < 1:
            raise InputError(f"a chunk must hold at least one sample, not {self.chunk}")
        if self.channels is not None and len(self.channels) != self.width:
            raise InputError(
                f"{self.name} has {self.width} channels, but {len(self.channels)} are described"
            )

    @classmethod
    def from_array(
        cls,
        array: Any,
        rate: Number | str | None = None,
        *,
        start: Number | None = None,
        channels: Channels | Sequence[str] | None = None,
        kind: Kind | None = None,
        chunk: int | None = None,
        name: str | None = None,
    ) -> "Stream":
        """Wrap a NumPy, memory-mapped, Zarr, HDF5, Dask or CuPy array, or a tensor, with no copy.

        Time comes first, and `start` is 0 unless given. An xarray DataArray or Dataset needs no
        `rate`: its "time" coordinate gives that and the start, and its other coordinates describe
        the channels.

        `kind` says what a response is: "bold" for fMRI, "counts" for spikes, or "trials" for one
        row a trial. Without it, a fit measures the lags and the cleaning that it is not given.
        """
        source: Source
        if is_xarray(array):
            array, rate, first, described, called = unlabelled(array, rate)
            start, name = first if start is None else start, name or called
            channels = described if channels is None else channels
        elif rate is None:
            raise TypeError("from_array needs the array's `rate`, in samples a second")
        if hasattr(array, "columns") and hasattr(array, "to_numpy"):  # a table
            channels = [str(column) for column in array.columns] if channels is None else channels
            values = array.to_numpy()
            array = values.astype(float) if values.dtype == object else values
        if isinstance(array, np.ma.MaskedArray):
            array = np.where(array.mask, np.float32(np.nan), array.data)
        if MappedSource.accepts(array):
            source = MappedSource(array, name or str(array.filename))
        elif is_dask(array):
            source = DaskSource(array, name or "array")
        else:
            lazy = getattr(array, "chunks", None) is not None or hasattr(array, "read_direct")
            if not (lazy or is_on_card(array)):
                array = to_host(array)
            source = in_its_chunks(ArraySource(array, name or "array"), array)
        if channels is not None and not isinstance(channels, Channels):
            channels = Columns.of(name=list(channels))
        first = exact(0 if start is None else start, "start")
        return cls(source, exact_rate(rate), first, channels, kind or "signal", chunk)

    @classmethod
    def from_samples(
        cls,
        values: Any,
        times: Any,
        *,
        rate: Number | str | None = None,
        max_gap: float | None = None,
        channels: Channels | Sequence[str] | None = None,
        name: str | None = None,
    ) -> "Stream":
        """A signal with its own time stamps, such as position or pupil size, on an even clock.

        Each value holds until the next stamp, and each even sample is the mean over its time.
        It is NaN in a gap, and a Run marks the response's samples there invalid.

        Parameters
        ----------
        values : array or table, (samples,) or (samples, columns)
            NaN where nothing was measured, as in a blink.
        times : array, (samples,)
            In seconds on the recording's clock, in order. See `transfer_times` for another clock.
        rate : float
            Of the result. By default the stamps' usual rate.
        max_gap : float
            Stamps that are more seconds apart than this have a gap between them. By default five
            usual steps. Give `np.inf` for a signal that is logged only when it changes.

        Examples
        --------
        >>> np.asarray(Stream.from_samples([1, 2, 3, 4], [0, 1, 2, 5], max_gap=2)).ravel()
        array([ 1.,  2.,  3., nan, nan,  4.])
        """
        if np.ndim(values) == 1:
            values = np.asanyarray(values)[:, None]
        given = cls.from_array(values, 1, channels=channels, name=name or "signal")
        source, clock = on_even_clock(given.source, times, rate, max_gap)
        return cls(source, clock.rate, clock.start, given.channels)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def width(self) -> int:
        """The number of values in a sample."""
        return math.prod(self.shape[1:])

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def clock(self) -> Clock:
        return Clock(self.rate, self.start, len(self))

    @property
    def duration(self) -> float:
        return float(self.clock.duration)

    @property
    def times(self) -> NDArray[np.float64]:
        """When each sample begins, in seconds."""
        return self.clock.times

    @property
    def block(self) -> int:
        """Samples in a chunk."""
        return self.chunk or self.source.block

    @property
    def data(self) -> "dask.array.Array":
        """The values as a Dask array, chunked in time. Each task reads its own samples."""
        return as_dask(self.source, self.chunk)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        values = self.read()
        # Sources may hand out their own buffers, which the caller is free to change.
        shared = not values.flags.owndata or not values.flags.writeable
        return np.array(values, dtype=dtype, copy=True if shared else None)

    def __getitem__(self, samples: slice) -> "Stream":
        """Consecutive samples, which keep their times."""
        if not isinstance(samples, slice) or samples.step not in (None, 1):
            raise TypeError("a Stream takes a slice such as [10:200]; index np.asarray(stream)")
        first, last, _ = samples.indices(len(self))
        source = SlicedSource(self.source, first, max(0, last - first))
        return replace(self, source=source, start=self.start + first / self.rate)

    def __repr__(self) -> str:
        return (
            f"Stream({self.name!r}, shape={self.shape}, {self.dtype}, {float(self.rate):g} Hz, "
            f"{float(self.start):g} to {float(self.clock.stop):g} s, {self.kind})"
        )

    def read(
        self, start: int = 0, stop: int | None = None, columns: slice | None = None
    ) -> NDArray[Any]:
        """Samples [start, stop), flattened if `columns` are chosen. Do not change the result."""
        stop = len(self) if stop is None else stop
        if not 0 <= start < stop <= len(self):
            raise IndexError(f"{self.name} has {len(self)} samples; cannot read {start} to {stop}")
        if columns is None:
            return gather(self.source.read, start, stop, self.chunk or stop - start)
        whole = self.source.seeks_columns and self.chunk is None
        return gather(
            lambda first, last: self.source.read_columns(first, last, columns),
            start,
            stop,
            stop - start if whole else self.block,
        )

    def blocks(self) -> Iterator[NDArray[Any]]:
        """The chunks, in order."""
        return in_one_pass(self.read(*span) for span in spans(0, len(self), self.block))

    def rechunk(self, samples: int) -> "Stream":
        return replace(self, chunk=samples)

    def starting_at(self, start: Number) -> "Stream":
        """The same samples, with the first at `start` seconds."""
        return replace(self, start=exact(start, "start"))

    def map_blocks(
        self,
        function: Callable[[NDArray[Any]], NDArray[Any]],
        *,
        sample_shape: tuple[int, ...],
        dtype: Any = np.float32,
        channels: Channels | None = None,
        margin: tuple[int, int] = (0, 0),
        recipe: Any = None,
    ) -> "Stream":
        """Apply `function` lazily to runs of consecutive samples.

        `margin` is the number of (past, future) samples that each result depends on. `recipe` is
        plain data that identifies the function; without one the result is never cached.
        """
        source = FilteredSource(self.source, function, sample_shape, dtype, recipe, margin)
        return Stream(source, self.rate, self.start, channels, chunk=self.chunk)

    def fingerprint(self) -> str | None:
        """A hash of the values and the clock, or None if an unnamed function computes them."""
        content = self.source.fingerprint()
        return content and fingerprint(content, self.rate, self.start)


def streams_of(given: T) -> T:
    """`given`, with each xarray object in it as a Stream. It may be a mapping of stimuli."""
    if is_xarray(given):
        return cast(T, Stream.from_array(given))
    if isinstance(given, Mapping) and any(map(is_xarray, given.values())):
        made = {id(each): streams_of(each) for each in given.values()}
        return cast(T, {name: made[id(each)] for name, each in given.items()})
    return given
