"""Responses as decoders take them: checked against the training channels, and cleaned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from encoding.defaults.cleaning import default_cleaning
from encoding.design.recipe import Design, channels_of
from streams.channels import Channels
from streams.cleaning import SHARED, Cleaned, Cleaning, baseline_group, nuisance_of, summarize
from streams.compute.devices import Device, to_host
from streams.compute.spool import brief_spool
from streams.compute.stash import Stash
from streams.errors import InputError
from streams.matrices import LazyMatrix, Matrix, MatrixSource, as_matrix, rows_a_block
from streams.run import Run
from streams.sources import spans
from streams.storage.records import storable
from streams.stream import Stream, streams_of
from streams.subjects import Subject, refuse_other_subjects, subjects_of

Response = Stream | Run
T = TypeVar("T")


def as_run(response: Response) -> Run:
    """A Run as it is, or a bare response as a Run whose stimulus is never looked at."""
    if isinstance(response, Run):
        return response
    if not isinstance(response := streams_of(response), Stream):
        raise TypeError(
            f"a response is a Stream or a Run, not a {type(response).__name__}; wrap an array with "
            "Stream.from_array(array, rate=...)"
        )
    return Run({}, response)


def check_alike(runs: Sequence[Run], channels: Channels, rate: Fraction) -> None:
    """Refuse, by name, a response with other channels or another rate than in training."""
    Design({}, Cleaning(None, "shared", False), rate, channels, {}).inputs(runs, Device())


class Picked(LazyMatrix):
    """Some `channels` of a response."""

    def __init__(self, response: Stream, channels: NDArray[np.intp]) -> None:
        self.whole, self.channels = as_matrix(response), channels
        self.shape, self.dtype = (len(response), len(channels)), self.whole.dtype

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        wanted = self.channels[columns]
        values = np.empty((stop - start, len(wanted)), self.dtype)
        with brief_spool().opened():
            for first, last in spans(start, stop, rows_a_block(self.whole)):
                values[first - start : last - start] = self.whole[first:last].take(wanted, axis=1)
        return values


def select(response: Stream, channels: NDArray[np.intp], stash: Stash) -> Stream:
    """A copy of some channels of a response."""
    return with_values(response, stash.keep(Picked(response, channels)))


def with_values(response: Stream, values: Matrix) -> Stream:
    """Other channels, on a response's clock and of its kind."""
    narrow = as_stream(values, response.rate, kind=response.kind, name=response.name)
    return replace(narrow, start=response.start)


def as_stream(values: Matrix, rate: Fraction, **options: Any) -> Stream:
    """A matrix that is in memory or in a stash's file."""
    if isinstance(values, np.ndarray):
        return Stream.from_array(values, rate, **options)
    described = Stream.from_array(values[:1], rate, **options)
    return replace(described, source=MatrixSource(values, described.name))


def as_frames(values: NDArray[Any], columns: Channels, like: Stream) -> Stream:
    """(samples, features) on the clock of `like`, shaped as images if the features are pixels."""
    table = columns.describe()
    if {"row", "column"} <= table.keys():
        rows, width = int(table["row"].max()) + 1, int(table["column"].max()) + 1
        planes, spare = divmod(len(columns), rows * width)
        if not spare and np.array_equal(table["row"], np.arange(rows).repeat(width * planes)):
            values = values.reshape(len(values), rows, width, *[planes] * ("plane" in table))
            values = values[..., 0] if values.ndim == 4 and planes == 1 else values
    return Stream.from_array(values, like.rate, start=like.start, channels=columns, name="decoded")


def flags(run: Run) -> NDArray[np.bool_]:
    """Which samples are valid."""
    return np.ones(len(run.response), bool) if run.valid is None else run.valid


def channel_flags(among: Any, count: int) -> NDArray[np.bool_]:
    """A user's choice of channels, by indices or flags. None means all."""
    allowed = np.full(count, among is None)
    picked = among if isinstance(among, slice) else to_host(() if among is None else among)
    if isinstance(picked, np.ndarray):
        # A region that was read from a file has its flags as the numbers 0 and 1.
        if count > 2 and picked.shape == (count,) and np.isin(picked, (0, 1)).all():
            picked = picked.astype(bool)
        picked = picked if picked.size else slice(0)
    try:
        allowed[picked] = True
    except IndexError as error:
        raise InputError(f"`among` must pick from the {count} channels: {error}") from None
    return allowed


def fitted(state: T | None, decoder: object) -> T:
    if state is None:
        raise InputError(f"this {type(decoder).__name__} is not fitted; call its `fit` first")
    return state


class Clean(LazyMatrix):
    """(samples, columns) on a run's clock, less its drift, its confounds and a baseline.

    The baseline is `level`, or without one the run's own mean. Invalid samples are zero.
    """

    def __init__(
        self,
        values: Matrix,
        run: Run,
        cleaning: Cleaning,
        level: NDArray[np.float64] | None,
        *,
        scale: bool = True,
    ) -> None:
        nuisance = nuisance_of(cleaning, run)
        self.summary = summary = summarize(values, run.valid, nuisance)
        if level is None and summary.count < 2:
            raise InputError(
                f"{run}: each run has its own baseline, so one sample alone cannot be decoded; "
                'pass the whole run, or fit with Cleaning(None, "shared", False)'
            )
        self.cleaner = Cleaned(values, summary, nuisance, cleaning.standardize and scale)
        self.shift = summary.mean - level if level is not None and nuisance is None else None
        self.valid, self.shape, self.dtype = run.valid, values.shape, np.dtype(np.float32)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        cleaned: NDArray[Any] = self.cleaner.read(start, stop, columns, np.float32)
        if self.shift is not None:
            cleaned += self.shift[columns].astype(np.float32)
        if self.valid is not None:
            cleaned[~self.valid[start:stop]] = 0
        return cleaned


class Moved(LazyMatrix):
    """A matrix with `shift` added to each row, as `dtype`."""

    def __init__(self, matrix: Matrix, shift: NDArray[np.float64], dtype: Any) -> None:
        self.matrix, self.shift = matrix, shift
        self.shape, self.dtype = matrix.shape, np.dtype(dtype)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return np.asarray(self.matrix[start:stop, columns] + self.shift[columns], self.dtype)


class Joined(LazyMatrix):
    """Matrices end to end, with `before` rows of zeros first and a `gap` of them after each."""

    def __init__(self, parts: Sequence[Matrix], gap: int, before: int = 0) -> None:
        self.parts, self.dtype = parts, parts[0].dtype
        self.starts = np.cumsum([before, *(len(part) + gap for part in parts)])
        self.shape = (int(self.starts[-1]), parts[0].shape[1])

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        values = np.zeros((stop - start, len(range(self.shape[1])[columns])), self.dtype)
        low, high = np.searchsorted(self.starts, [start, stop - 1], "right").tolist()
        for index in range(max(low - 1, 0), high):
            part, at = self.parts[index], int(self.starts[index])
            first, last = max(start, at), min(stop, at + len(part))
            if first < last:
                values[first - start : last - start] = part[first - at : last - at, columns]
        return values


@storable("preparation")
@dataclass(frozen=True, eq=False)
class Preparation:
    """What a decoder carries to new responses: the `used` channels, and how they are cleaned."""

    channels: Channels
    rate: Fraction
    cleaning: Cleaning
    used: NDArray[np.intp]
    level: NDArray[np.float64] | None
    """The baseline of the used channels, if all runs share it."""
    variance: NDArray[np.float64] | None = None
    """Their variance in training, which a live decoder starts each run from."""
    subjects: tuple[Subject, ...] = ()

    @classmethod
    def learn(cls, runs: Sequence[Run], cleaning: Cleaning | None, among: Any) -> "Preparation":
        """Use the channels that vary, and are finite in every run."""
        response = runs[0].response
        check_alike(runs, channels_of(response), response.rate)
        cleaning = cleaning or default_cleaning(runs)
        everything = cls(channels_of(response), response.rate, cleaning, np.arange(0), None)
        summaries = [summarize(as_matrix(run.response), run.valid) for run in runs]
        variances = np.array([each.variance for each in summaries])
        usable = np.isfinite(variances).all(axis=0) & (variances > 0).any(axis=0)
        used = np.flatnonzero(usable & channel_flags(among, response.width))
        if not len(used):
            raise InputError(
                f"{response.name}: no channel to decode from both varies and is finite in every "
                "run; leave broken samples out with a Run's `valid`"
            )
        means = np.array([each.mean[used] for each in summaries])
        level = np.average(means, axis=0, weights=[each.count for each in summaries])
        shared = all(
            baseline_group(cleaning, run, index) == SHARED for index, run in enumerate(runs)
        )
        return replace(
            everything, used=used, level=level if shared else None, subjects=subjects_of(runs)
        )

    def check(self, runs: Sequence[Run]) -> None:
        refuse_other_subjects(runs, self.subjects, "decoder")
        check_alike(runs, self.channels, self.rate)

    def recorded(self, run: Run) -> Matrix:
        """The used channels as they were recorded, (samples, used)."""
        self.check([run])
        return Picked(run.response, self.used)

    def cleaned(self, run: Run, stash: Stash | None = None) -> Matrix:
        """The used channels, cleaned and about their baseline."""
        values = self.recorded(run)
        if not isinstance(as_matrix(run.response), np.ndarray):  # it is read twice
            values = stash.keep(values) if stash else np.asarray(values)
        cleaned = Clean(values, run, self.cleaning, self.level)
        if np.isnan(cleaned.summary.variance).any():
            self._refuse_missing(values, run)
        return cleaned

    def _refuse_missing(self, values: Matrix, run: Run) -> None:
        valid = flags(run)
        for first, last in spans(0, len(values), rows_a_block(values)):
            block = values[first:last]
            if len(places := np.argwhere(~np.isfinite(block) & valid[first:last, None])):
                row, column = places[0]
                index, names = self.used[column], self.channels.describe().get("name")
                name = "" if names is None else f" ({names[index]})"
                raise InputError(
                    f"{run}: channel {index}{name} is {block[row, column]} at sample "
                    f"{first + row}; leave the sample out with the Run's `valid`, or fit the "
                    "decoder without that channel, through `among`"
                )

    def __call__(self, run: Run) -> NDArray[np.float32]:
        """`cleaned`, in memory."""
        return np.asarray(self.cleaned(run))

    def spread_out(self, values: NDArray[Any]) -> NDArray[Any]:
        """(..., used) values as (..., channels), with NaN for the others."""
        full = np.full((*values.shape[:-1], len(self.channels)), np.nan, values.dtype)
        full[..., self.used] = values
        return full
