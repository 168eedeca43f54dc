"""xarray's objects: their values with time first, their clock and their channels."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streams.channels import Columns
from streams.clock import Number, exact, exact_rate
from streams.errors import InputError

_TIME_NAMES = ("time", "times", "t")
_SECONDS_IN = {
    name: Fraction(seconds)
    for names, seconds in {
        "s sec secs second seconds": "1",
        "ms msec millisecond milliseconds": "1e-3",
        "us µs microsecond microseconds": "1e-6",
        "ns nanosecond nanoseconds": "1e-9",
        "min minute minutes": "60",
        "h hour hours": "3600",
    }.items()
    for name in names.split()
}
# How far from an even grid a time may lie, in samples.
_JITTER = 0.25


class Unlabelled(NamedTuple):
    array: Any
    rate: Fraction
    start: Fraction
    channels: Columns | None
    name: str


def is_xarray(value: Any) -> bool:
    return hasattr(value, "dims") and hasattr(value, "coords")


def without_labels(values: Any) -> Any:
    """A DataArray's own array, for callers that go by the order of its axes. Others as they are."""
    return values.data if is_xarray(values) and hasattr(values, "variable") else values


def unlabelled(given: Any, rate: Number | str | None) -> Unlabelled:
    """A DataArray, or a Dataset whose variables are its channels. No values are read."""
    array = _one_array(given) if hasattr(given, "data_vars") else given
    name = "array" if array.name is None else str(array.name)
    time = _time_dimension(array, name, rate is not None)
    if array.chunks is None and ("source" in array.encoding or "chunks" in array.encoding):
        # Its file would otherwise be loaded whole.
        array = array.chunk(array.encoding.get("preferred_chunks") or {time: "auto"})
    array = array.transpose(time, ...)
    hertz, start = _clock(array, time, name, None if rate is None else exact_rate(rate))
    return Unlabelled(array.data, hertz, start, _channels(array), name)


def _one_array(dataset: Any) -> Any:
    variables = dict(dataset.data_vars)
    if len(variables) == 1:
        return next(iter(variables.values()))
    if {each.ndim for each in variables.values()} != {1} or len(dataset.dims) > 1:
        raise InputError(
            f"the Dataset holds {list(variables)}, which are not one series each; choose one, as "
            "in dataset[name]"
        )
    return dataset.to_dataarray("name")


def _time_dimension(array: Any, name: str, has_rate: bool) -> Any:
    along = {key: each for key, each in array.coords.items() if each.ndim == 1}
    found = [each for each in array.dims if str(each).lower() in _TIME_NAMES]
    found += [each.dims[0] for key, each in along.items() if _tells_time(key, each)]
    if found or (has_rate and array.ndim):
        return (found or array.dims)[0]
    raise InputError(
        f'{name} has the dimensions {array.dims}, and none is time; rename one to "time", or put '
        "it first and give Stream.from_array its `rate`"
    )


def _tells_time(key: Any, coordinate: Any) -> bool:
    return str(key).lower() in _TIME_NAMES or coordinate.dtype.kind in "mM"


def _clock(array: Any, time: Any, name: str, rate: Fraction | None) -> tuple[Fraction, Fraction]:
    along = (each for key, each in array.coords.items() if _tells_time(key, each))
    coordinate = next((each for each in along if each.dims == (time,)), None)
    if coordinate is None or not len(coordinate):
        if rate is None:
            raise InputError(f"{name} has no times along {time!r}; give it a `rate`")
        return rate, Fraction(0)
    start, times, rounding = _seconds(coordinate, name)
    count = np.arange(len(times))
    plain = coordinate.dtype.kind not in "mM" and "units" not in coordinate.attrs
    if rate is not None and plain and np.array_equal(times, count):  # it only counts the samples
        return rate, start / rate
    if rate is None and not times[-1] > 0:
        raise InputError(f"{name}: its times must rise; sort it, or give one sample its `rate`")
    found = rate or _simplest_rate(times, rounding)
    strays = ~(np.abs(times * float(found) - count) <= _JITTER + rounding * float(found))
    if strays.any() and rate is not None:
        raise InputError(
            f"{name}: its times do not step by {float(1 / rate):g} s; leave out `rate`, or "
            'give their unit, as in .attrs["units"] = "ms"'
        )
    if strays.any():
        steps = np.diff(times)
        at = int(np.argmax(np.abs(np.nan_to_num(steps - np.nanmedian(steps), nan=np.inf))))
        raise InputError(
            f"{name}: its times step by {steps[at]:g} s after sample {at}, and usually by "
            f"{np.nanmedian(steps):g} s; interpolate it to even times, or cut it into runs there"
        )
    return found, start


def _seconds(coordinate: Any, name: str) -> tuple[Fraction, NDArray[np.float64], float]:
    """The first time, each since then, and how finely they are stored. Dates count from 1970."""
    values = coordinate.to_numpy()
    if values.dtype.kind not in "mMiuf" or (values != values).any():
        raise InputError(f"{name}: its times must be seconds, durations or dates, and none missing")
    if values.dtype.kind in "mM":
        unit, ticks = np.datetime_data(values.dtype)[0], values.astype(np.int64)
        tick = _SECONDS_IN[unit]
        return int(ticks[0]) * tick, (ticks - ticks[0]) * float(tick), float(tick)
    unit = str(coordinate.attrs.get("units", "s")).partition(" since ")[0].strip().lower()
    if unit not in _SECONDS_IN:
        raise InputError(f'{name}: its times are in {unit!r}; give them in "s" or "ms"')
    scale, whole = _SECONDS_IN[unit], values.dtype.kind != "f"
    rounding = 0.0 if whole else float(np.spacing(np.abs(values).max()) * scale)
    start = Fraction(int(values[0])) if whole else exact(values[0])
    return start * scale, (values.astype(np.float64) - float(values[0])) * float(scale), rounding


def _simplest_rate(times: NDArray[np.float64], rounding: float) -> Fraction:
    """The rate in the fewest digits that gives these times about as well as any."""
    count = np.arange(len(times))
    measured = Fraction(len(times) - 1) / Fraction(times[-1])

    def error(rate: Fraction) -> float:
        return float(np.abs(times - count / float(rate)).max())

    allowed = 2 * error(measured) + min(rounding, 0.01 / float(measured)) + 1e-15 * times[-1]
    for digits in range(12):
        rate, period = (each.limit_denominator(10**digits) for each in (measured, 1 / measured))
        for simple in (rate, period and 1 / period):
            if simple and error(simple) <= allowed:
                return simple
    return measured


def _channels(array: Any) -> Columns | None:
    """The coordinates along the other dimension, whose own are the channels' names."""
    if array.ndim != 2:
        return None
    across, properties = array.dims[1], {}
    for key, each in array.coords.items():
        if each.dims == (across,):
            values = each.to_numpy()
            text = key == across or values.dtype.kind not in "biuf"
            values = np.array([str(value) for value in values]) if text else values
            properties["name" if key == across else str(key)] = values
    return Columns.of(**properties) if properties else None
