"""Category labels by time, from tables."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from streams.clock import Number
from streams.errors import InputError
from streams.events import EventTable
from streams.io.labels.times import COUNTER, DURATION, OFFSET, ONSET, SECOND, has_numbers, row_times
from streams.io.tables.cells import MISSING
from streams.io.tables.table import Table, read_table
from streams.io.tables.times import (
    refuse_several_runs,
)
from streams.storage.files import PathLike

Marks = NDArray[np.bool_]

_ASIDE = re.compile(r"|unnamed_0|index|(note|comment|remark)s?")
_LABEL = re.compile(r"(labels?|category|categories|synsets?|tags?|trial_type)_?\d*")
_PRESENT = re.compile(r"(is_)?present|presence|visible|value")
_RUN = re.compile(r"(run|session|movie|video|story)(_id|_name|_number|_no)?")
_SENSE = re.compile(r"\S+\.[nv]\.\d+")
_YES = {"true", "yes", "y", "x"}
_NO = {"false", "no", "n", ""}
SEPARATORS = ";,|"


def read_labels(
    path: PathLike,
    *,
    label_column: str | Sequence[str] | None = None,
    rate: Number | str | None = None,
    first: int | None = None,
    separators: str = SEPARATORS,
) -> EventTable:
    """What is present when, as events whose types are the labels.

    A row has an `onset` with a `duration` or an `offset`, or else it is one step of a `time`,
    `second` or `frame` column. It names its labels, any number in a cell, or else there is a
    column of 0 and 1 for each category.

    Parameters
    ----------
    label_column
        The column or columns of labels, if their names do not show it.
    rate
        Rows a second, for a table of frames, or one without times.
    first
        The number of the run's first frame or second, where a table could count from 0 or 1.
    separators
        The characters that come between the labels in a cell.
    """
    table = read_table(path, "labels file")
    if table.names is None:
        raise InputError(f"{table.path} has no header row; add one, such as onset,duration,label")
    indicators = _indicator_columns(table) if label_column is None else {}
    columns = list(indicators) or _label_columns(table, label_column)
    # A category may be called "stop" or "frame" without being a time.
    names = [f"{name} (labels)" if at in columns else name for at, name in enumerate(table.names)]
    spare = [at for at in _other_columns(table) if at not in columns]
    onset, duration = row_times(replace(table, names=names), rate, first, spare)
    if not len(table):
        return EventTable([], name=str(table.path))
    refuse_several_runs(table, [at for at in table.like(_RUN) if at in spare], onset)
    present = _presence(table, spare)
    found: list[tuple[int, str, bool]] = []
    for column in columns:
        if indicators:
            marks = indicators[column]
            # A category that is never marked stays known, as an event of no amplitude.
            marked = np.flatnonzero(marks).tolist() or [0]
            found += [(row, table.names[column], marks[row]) for row in marked]
        else:
            texts, which = table.distinct(column)
            named = [split_labels(text, separators) for text in texts]
            found += [
                (row, label, present[row]) for row, at in enumerate(which) for label in named[at]
            ]
    rows = [row for row, _, _ in found]
    labels, amplitudes = [label for _, label, _ in found], [mark for _, _, mark in found]
    return EventTable(onset[rows], duration[rows], labels, amplitudes, name=str(table.path))


def _other_columns(table: Table) -> list[int]:
    """Those whose names are not of times, row numbers or notes."""
    known = (ONSET, OFFSET, DURATION, SECOND, COUNTER, _ASIDE)
    named = {at for pattern in known for at in table.like(pattern)}
    return [at for at in range(table.width) if at not in named]


def _indicator_columns(table: Table) -> dict[int, Marks]:
    """The categories of a table that has a column of 0 and 1 for each. Otherwise none."""
    others = _other_columns(table)
    if set(others) <= set(table.like(_LABEL)):
        return {}
    timelike = [at for like in (ONSET, OFFSET, SECOND, COUNTER) for at in table.like(like)]
    found = {}
    for column in sorted(others + timelike * (len(table) > 2)):
        if (marks := _marks(table, column)) is not None:
            found[column] = marks
        elif column in others:
            return {}
    return found


def _label_columns(table: Table, named: str | Sequence[str] | None) -> list[int]:
    if named is not None:
        return [table.column(name) for name in ([named] if isinstance(named, str) else named)]
    if found := table.like(_LABEL):
        return found
    others = _other_columns(table)
    if len(others) == 1 and not has_numbers(table, others[0]):
        return others
    texts = [at for at in others if _marks(table, at) is None]
    cause = ""
    if texts:
        column = texts[0]
        row = next(row for row, cell in enumerate(table.texts(column)) if _mark(cell) is None)
        cause = f"; {table.where(row, column)} has {table.row(row)[column]!r}"
    raise InputError(
        f"{table.path}: it is unclear which columns hold the labels, as {table.contents}. Name "
        f"them with label_column=, or give each category a column of 0 and 1{cause}"
    )


def _presence(table: Table, spare: list[int]) -> Marks:
    """A long table has a row for every time and category, and a column that says which apply."""
    for column in (at for at in table.like(_PRESENT) if at in spare):
        # Beside `trial_type`, BIDS keeps trigger codes in `value`.
        codes = column == table.find("value") and table.find("trial_type") is not None
        if not codes and any(table.texts(column)) and (marks := _marks(table, column)) is not None:
            return marks
    return np.ones(len(table), bool)


def _mark(cell: str) -> bool | None:
    if (text := cell.casefold()) in _YES or text in _NO:
        return text in _YES
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return None


def _marks(table: Table, column: int) -> Marks | None:
    """A column of 0 and 1, or None if it holds anything else."""
    texts, which = table.distinct(column)
    meanings = list(map(_mark, texts))
    return None if None in meanings else np.array(meanings, bool)[which]


def split_labels(cell: str, separators: str) -> list[str]:
    """The labels in a cell, which may be written as Python prints a list."""
    as_list = cell.startswith("[") and cell.endswith("]")
    parts = [cell[1:-1] if as_list else cell]
    for separator in (*separators, "\n"):  # spreadsheets list things on lines of one cell
        parts = [piece for part in parts for piece in part.split(separator)]
    labels = []
    for part in parts:
        words = [word.strip("'\"") if as_list else word for word in part.split()]
        labels += words if all(map(_SENSE.fullmatch, words)) else [" ".join(words)]
    return [label for label in dict.fromkeys(labels) if label.casefold() not in MISSING]
