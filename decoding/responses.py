"""Responses as decoders take them: checked against the training channels, and cleaned."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design import Design, channels_of
from streams.channels import Channels
from streams.cleaning import Cleaned, Cleaning, summarize
from streams.devices import Device
from streams.errors import InputError
from streams.run import Run
from streams.stream import Stream

Response = Stream | Run


def as_run(response: Response) -> Run:
    """A Run as it is, or a bare response as a Run whose stimulus is never looked at."""
    if isinstance(response, Run):
        return response
    if not isinstance(response, Stream):
        raise TypeError(
            f"a response is a Stream or a Run, not a {type(response).__name__}; wrap an array with "
            "Stream.from_array(array, rate=...)"
        )
    return Run({}, response)


def check_alike(runs: Sequence[Run], channels: Channels, rate: Fraction) -> None:
    """Refuse, by name, a response with other channels or another rate than in training."""
    Design({}, Cleaning(None, "shared", False), rate, channels, {}).inputs(runs, Device())


def channel_name(channels: Channels, index: int) -> str:
    names = channels.describe().get("name")
    return f"channel {index}" + ("" if names is None else f" ({names[index]})")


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
    nuisance = cleaning.nuisance(run)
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


def require_finite(values: NDArray[Any], run: Run, chosen: NDArray[np.intp], advice: str) -> None:
    """`values` are the `chosen` channels of the run's response."""
    broken = ~np.isfinite(values)
    if run.valid is not None:
        broken[~run.valid] = False
    for sample, column in np.argwhere(broken)[:1]:
        raise InputError(
            f"{run}: {channel_name(channels_of(run.response), chosen[column])} is "
            f"{values[sample, column]} at sample {sample}; leave the sample out with the Run's "
            f"`valid`, or {advice}"
        )
