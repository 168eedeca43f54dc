"""Events from BIDS tables."""

import numpy as np

from streams.errors import InputError, first_true
from streams.events import EventTable
from streams.io.tables.table import Table, read_table
from streams.storage.files import PathLike

_BIDS_TYPE = "trial_type"


def read_events(
    path: PathLike, *, type_column: str | None = _BIDS_TYPE, amplitude_column: str | None = None
) -> EventTable:
    """The events of a table with the columns `onset` and `duration`, in seconds.

    A duration of n/a makes an impulse. Events whose type is blank or n/a have the type "n/a".

    Parameters
    ----------
    type_column
        The column that names each event's type. With None, all are of the type "event".
    amplitude_column
        A column of numbers that scale the events. By default each has amplitude 1.
    """
    table = read_table(path, "events file")
    at = table.column("onset", ". Events need `onset` and `duration`, in seconds")
    onset = table.numbers(at)
    table.require_finite(onset, at, "give the event an onset, or delete its row")

    at = table.column("duration", ". Add one in seconds, with 0 for impulses")
    duration = table.numbers(at)
    duration[np.isnan(duration)] = 0
    if (row := first_true((duration < 0) | np.isinf(duration))) is not None:
        raise InputError(f"{table.where(row, at)}: an event cannot last {duration[row]:g} s")

    amplitude = np.ones(len(onset))
    if amplitude_column is not None:
        at = table.column(amplitude_column)
        amplitude = table.numbers(at)
        table.require_finite(amplitude, at, "give the event an amplitude, or 0 to leave it out")

    types = _types(table, type_column, others=2 + (amplitude_column is not None))
    return EventTable(onset, duration, types, amplitude, name=str(table.path))


def _types(table: Table, name: str | None, others: int) -> str | list[str]:
    # BIDS lets the type be left out. With columns to spare, one of them more likely holds it.
    if name is None or (name == _BIDS_TYPE and table.width == others):
        return "event"
    at = table.column(name, ". Name one with type_column=, or pass None for a single type")
    return ["n/a" if text.casefold() in ("", "n/a") else text for text in table.texts(at)]
