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
from streams.errors import InputError
from streams.matrices import as_matrix
from streams.run import Run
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


def select(response: Stream, channels: NDArray[np.intp]) -> Stream:
    """Some channels of a response, in memory."""
    values = np.concatenate([b.reshape(len(b), -1)[:, channels] for b in response.blocks()])
    narrow = Stream.from_array(values, response.rate, kind=response.kind, name=response.name)
    return replace(narrow, start=response.start)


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


def clean(
    values: NDArray[Any],
    run: Run,
    cleaning: Cleaning,
    level: NDArray[np.float64] | None,
    *,
    scale: bool = True,
) -> NDArray[np.float32]:
    """(samples, columns) on a run's clock, less its drift, its confounds and a baseline.

    The baseline is `level`, or without one the run's own mean. Invalid samples are zero.
    """
    nuisance = nuisance_of(cleaning, run)
    summary = summarize(values, run.valid, nuisance)
    if level is None and summary.count < 2:
        raise InputError(
            f"{run}: each run has its own baseline, so one sample alone cannot be decoded; pass "
            'the whole run, or fit with Cleaning(None, "shared", False)'
        )
    cleaner = Cleaned(values, summary, nuisance, cleaning.standardize and scale)
    cleaned = cleaner.read(0, len(values), slice(None), np.float32)
    if level is not None and nuisance is None:
        cleaned += (summary.mean - level).astype(np.float32)
    if run.valid is not None:
        cleaned[~run.valid] = 0
    return cleaned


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

    def read(self, run: Run) -> NDArray[Any]:
        """The used channels as they were recorded, (samples, used)."""
        self.check([run])
        return select(run.response, self.used).read()

    def __call__(self, run: Run) -> NDArray[np.float32]:
        """The used channels, cleaned and about their baseline."""
        values = self.read(run)
        if len(places := np.argwhere(~np.isfinite(values) & flags(run)[:, None])):
            sample, column = places[0]
            index, names = self.used[column], self.channels.describe().get("name")
            name = "" if names is None else f" ({names[index]})"
            raise InputError(
                f"{run}: channel {index}{name} is {values[sample, column]} at sample {sample}; "
                "leave the sample out with the Run's `valid`, or fit the decoder without that "
                "channel, through `among`"
            )
        return clean(values, run, self.cleaning, self.level)

    def spread_out(self, values: NDArray[Any]) -> NDArray[Any]:
        """(..., used) values as (..., channels), with NaN for the others."""
        full = np.full((*values.shape[:-1], len(self.channels)), np.nan, values.dtype)
        full[..., self.used] = values
        return full
