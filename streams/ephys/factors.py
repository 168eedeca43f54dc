"""Tables with a row for each trial, and a column for each factor of an experiment."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, first_true, listed
from streams.events import EventTable
from streams.io.tables.cells import MISSING
from streams.io.tables.table import read_table
from streams.io.tables.times import column_seconds
from streams.storage.files import PathLike

Factors = dict[str, NDArray[np.str_]]
"""Each trial's level of each factor. It is empty where the trial has none."""

_ONSETS = ("onset", "start_time")


def is_trial_table(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | Mapping) or hasattr(given, "columns")


def onsets_and_factors(given: Any) -> tuple[NDArray[np.float64], Factors]:
    """From a path, a DataFrame or a mapping of columns. All but `onset` are factors."""
    if isinstance(given, str | os.PathLike):
        table = read_table(given, "table of trials", header=True)
        found = [at for at in map(table.find, _ONSETS) if at is not None]
        at = found[0] if found else table.column("onset", ". Trials need an `onset` in seconds")
        onsets = column_seconds(table, at)
        table.require_finite(onsets, at, "give the trial an onset, or delete its row")
        others = [(name, k) for k, name in enumerate(table.names or []) if k != at and name]
        return onsets, {name: _levels(table.texts(k)) for name, k in others}
    columns = {str(name): np.asarray(given[name]) for name in given}
    if (key := next((name for name in _ONSETS if name in columns), None)) is None:
        raise InputError(
            f"a table of trials needs a column `onset`, beside {listed(list(columns))}"
        )
    onsets = columns.pop(key).astype(np.float64)
    if uneven := [name for name, each in columns.items() if each.shape != onsets.shape]:
        raise InputError(
            f"there are {onsets.size} onsets, but {uneven[0]!r} has shape "
            f"{columns[uneven[0]].shape}"
        )
    return onsets, {name: _levels(each.tolist()) for name, each in columns.items()}


def _levels(values: Sequence[Any]) -> NDArray[np.str_]:
    """7 and 7.0 are one level. "none" is a level, as it often names a blank condition."""

    def level(value: Any) -> str:
        text = "" if value is None else str(value)
        whole, _, decimals = text.partition(".")
        if whole.removeprefix("-").isdigit() and not decimals.strip("0"):
            return whole
        return "" if text.casefold() in MISSING - {"none"} else text

    return np.array([level(value) for value in values], str)


def factor(factors: Factors, name: str) -> NDArray[np.str_]:
    """One factor's levels, by its name in any letter case. Every trial must have one."""
    alike = [key for key in factors if key.casefold() == name.casefold()]
    if not alike:
        raise InputError(
            f"the trials have no factor {name!r}; they have {listed(list(factors)) or 'none'}"
        )
    levels = factors[name if name in factors else alike[0]]
    if (at := first_true(levels == "")) is not None:
        raise InputError(f"trial {at} has no {name!r}; give it one, or leave that trial out")
    return levels


def combined(factors: Factors, names: Sequence[str]) -> NDArray[np.str_]:
    """Each trial's combination of some factors, such as "car, upper"."""
    levels = zip(*(factor(factors, name) for name in names), strict=True)
    return np.array([", ".join(each) for each in levels], str)


def as_events(factors: Factors, terms: str | Sequence[str], name: str = "trials") -> EventTable:
    """For each term, an event at each trial's number. "a:b" is the interaction of two factors."""
    terms = [terms] if isinstance(terms, str) else list(terms)
    if not terms:
        raise InputError(f"name one of the trials' factors, or more: {listed(list(factors))}")
    types = [
        np.char.add(f"{term}=", combined(factors, [term] if term in factors else term.split(":")))
        for term in terms
    ]
    numbers = np.tile(np.arange(len(types[0])), len(types))
    return EventTable(numbers, 1.0, np.concatenate(types), name=name)


def read_factors(path: PathLike, factors: str | Sequence[str]) -> EventTable:
    """Some `factors` of a table of trials, as the stimulus of a run with one row a trial.

    `Events()` makes a column of each level, such as "object=car". "object:position" has a level
    for each combination of two factors.
    """
    found = onsets_and_factors(path)[1]
    with naming(path):
        return as_events(found, factors, str(path))


@contextmanager
def naming(table: Any) -> Iterator[None]:
    """Errors name the `table`, if it is a file."""
    try:
        yield
    except InputError as error:
        if not isinstance(table, str | os.PathLike):
            raise
        raise InputError(f"{table}: {error}") from None
