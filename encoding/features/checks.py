"""Checks of the stimuli and settings that feature spaces are given."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from encoding.features.base import FeatureSpace
from streams.errors import InputError
from streams.events import EventTable
from streams.stream import Stream, streams_of


def require_events(stimulus: Any, need: str, *, or_raw: bool = True) -> EventTable:
    """`stimulus`, if it is a table of events. `need` says who needs which kind."""
    if isinstance(stimulus, EventTable):
        return stimulus
    found = f"the Stream {stimulus.name}" if isinstance(stimulus, Stream) else repr(stimulus)[:200]
    advice = "; for columns that are already on a clock, use Raw()" if or_raw else ""
    raise InputError(f"{need}, not {found}{advice}")


def require_stream(stimulus: Any, space: FeatureSpace) -> Stream:
    """`stimulus`, if it is samples on a clock."""
    if isinstance(stream := streams_of(stimulus), Stream):
        return stream
    who = type(space).__name__
    if isinstance(stimulus, EventTable):
        raise InputError(
            f"{stimulus.name} is a table of events, but {who} needs a Stream such as a movie; "
            "use Events() for this stimulus"
        )
    raise InputError(
        f"{who} needs a Stream, not a {type(stimulus).__name__}; "
        "wrap an array with Stream.from_array(array, rate=...), or open a movie with read_video"
    )


def distinct_names(values: Any, what: str) -> tuple[str, ...]:
    """One name or several, as a tuple in which none is repeated."""
    several = isinstance(values, Iterable) and not isinstance(values, str)
    names = tuple(str(value) for value in (values if several else [values]))
    if not names or len(set(names)) < len(names):
        raise InputError(f"{what} must list at least one name, and each only once, not {names}")
    return names


def distinct_numbers(values: Any, what: str, below: float = math.inf) -> tuple[float, ...]:
    """One number or several, each from zero up to `below`, as a tuple in which none is repeated."""
    try:
        numbers = tuple(float(value) for value in np.atleast_1d(values))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or len(set(numbers)) < len(numbers) or not all(0 <= n < below for n in numbers):
        span = "0 or more" if below == math.inf else f"from 0 to under {below:g}"
        raise InputError(f"{what} must list different numbers, each {span}, not {values!r}")
    return numbers


def spatial_frequencies(values: Any) -> tuple[float, ...]:
    frequencies = distinct_numbers(values, "spatial_frequencies")
    if not any(frequencies):
        raise InputError(
            "spatial_frequencies needs one above 0, as 0 only adds a Gaussian to each other scale"
        )
    return frequencies
