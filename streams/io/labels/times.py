"""When each row of a table of labels begins, and how long it lasts."""

import re

import numpy as np
from numpy.typing import NDArray

from streams.clock import Number, exact_rate
from streams.errors import InputError, first_true, listed
from streams.io.tables.cells import named_unit, time_name
from streams.io.tables.table import Table
from streams.io.tables.times import DURATIONS, OFFSETS, ONSETS, column_seconds

Seconds = NDArray[np.float64]
ONSET, OFFSET = time_name(ONSETS), time_name(OFFSETS)
DURATION = time_name([*DURATIONS, "length"])
SECOND = re.compile(r"sec|secs|second|seconds")
COUNTER = re.compile(r"(frame|sample|volume|scan|tr)(_index|_number|_no)?")
_STEP = re.compile(f"{time_name(['time', 'timestamp', 't']).pattern}|{SECOND.pattern}")


def row_times(
    table: Table, rate: Number | str | None, first: int | None, spare: list[int]
) -> tuple[Seconds, Seconds]:
    """Each row's onset and duration."""
    step = None if rate is None else float(1 / exact_rate(rate))
    start, second, counter = (table.one_like(pattern) for pattern in (ONSET, SECOND, COUNTER))
    end, lasts = table.one_like(OFFSET), table.one_like(DURATION)
    if start is None and second is not None and (np.modf(table.numbers(second))[0] != 0).any():
        start = second  # times, and not a count of seconds
    if start is None and second is None and (end is not None or lasts is not None):
        raise InputError(f"{table.path} says when labels end, but has no `onset` in seconds")
    ending = end if lasts is None else lasts
    if ending is not None:
        _refuse_unclear_units(table, start, ending, step)
    if start is not None and first is not None:
        raise InputError(
            f"{table.where(0, start) if len(table) else table.path} holds times, which first= does "
            "not shift; leave it out, or name the column `second` or `frame` if it is a count"
        )
    if start is not None:
        onset = column_seconds(table, start)
        table.require_finite(onset, start, "give the row a time, or delete it")
    elif second is not None:
        onset = _counted(table, second, first)
    elif step is None:
        lack = "a `time` column, or `onset`" if counter is None else "`onset`"
        raise InputError(
            f"{table.path} gives no times: {table.contents}. Pass rate=, in rows or frames a "
            f"second, or add {lack} and `duration`, in seconds"
        )
    elif counter is not None:
        onset = _counted(table, counter, first) * step
    else:
        if numeric := [at for at in spare if has_numbers(table, at)]:
            raise InputError(
                f"{table.where(0, numeric[0])} may hold times; if so, name it `onset`, `offset` or "
                "`frame`. If each row is one sample, delete it"
            )
        table.require_every_row()
        onset = np.arange(len(table), dtype=np.float64) * step
    if lasts is not None:
        duration, column = np.nan_to_num(column_seconds(table, lasts), posinf=-np.inf), lasts
    elif end is not None:
        duration, column = column_seconds(table, end) - onset, end
        table.require_finite(duration, end, "say when the label ends")
    else:
        return onset, _steps(table, onset, step, start)
    if (row := first_true(duration < 0)) is not None:
        raise InputError(f"{table.where(row, column)}: a label cannot last {duration[row]:g} s")
    return onset, duration


def has_numbers(table: Table, column: int) -> bool:
    return any(re.fullmatch(r"[-+]?[\d.,:]*\d", cell) for cell in set(table.texts(column)))


def _refuse_unclear_units(table: Table, start: int | None, ending: int, step: float | None) -> None:
    names = [(table.names or [])[at] for at in (start, ending) if at is not None]
    if step is not None:
        raise InputError(
            f"{table.path}: rate= is for rows of one frame each, but {listed(names)} give "
            "intervals; write those in seconds, and leave rate= out"
        )
    units = {named_unit(name) for name in names}
    if units == {"ms", None}:
        raise InputError(
            f"{table.path}: only one of {listed(names)} names its unit; end the other's name in "
            "_ms or _s"
        )


def _counted(table: Table, column: int, first: int | None) -> Seconds:
    numbers = table.numbers(column)
    table.require_finite(numbers, column, "number the row, or delete it")
    if first is None and len(numbers) and numbers.min() == 1:
        raise InputError(
            f"{table.where(int(numbers.argmin()), column)}: the count starts at 1. Pass first=1 "
            "if the run begins there, or first=0 if it begins at 0"
        )
    return numbers - (first or 0)


def _steps(table: Table, onset: Seconds, step: float | None, start: int | None) -> Seconds:
    """How long rows without an end last. A time may have several rows, a label in each.

    `start` is the column of times, unless the rows are counted.
    """
    times, place = np.unique(onset, return_inverse=True)
    gaps = np.diff(times)
    even = len(gaps) > 0 and gaps.max() < 1.1 * gaps.min()  # as rounded times are
    if step is not None or not len(times):
        return np.full(len(onset), step or 0.0)
    if start is None and not (even and len(gaps) > 1 and gaps[0] > 1):
        return np.ones(len(onset))
    # Trials begin at even intervals too, and do not last until the next.
    if even and start is not None and start in table.like(_STEP):
        return np.asarray(np.append(gaps, gaps.mean())[place])
    cause = "the times are not evenly spaced" if len(gaps) and not even else "no row has an end"
    raise InputError(
        f"{table.path}: {cause}, so it is unclear how long a row lasts; add a column `duration` "
        "or `offset`, or pass rate= if each lasts 1 / rate s"
    )
