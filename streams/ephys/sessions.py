"""Sessions that were sorted apart, and which of their units are the same cell."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streams.channels import matched_sorting
from streams.ephys.spikes import Spikes
from streams.ephys.trains import unit_name
from streams.ephys.trials import as_labels
from streams.errors import InputError, listed
from streams.io.tables.cells import MISSING
from streams.io.tables.table import read_table
from streams.storage.files import PathLike

Matches = PathLike | Mapping[Any, Mapping[Any, Any]] | Any
_COLUMNS = ("cell", "session", "unit")
_LOG = logging.getLogger("calcarine")


def match_units(sessions: Mapping[Any, Spikes], matches: Matches = None) -> dict[Any, Spikes]:
    """Give sessions that were sorted apart one list of units, so that one model fits them all.

    Each unit is a cell of its own, named "session:unit", unless `matches` says otherwise. It is NaN
    in the sessions that lack it, and so is fitted and scored only on those that have it.

    Parameters
    ----------
    sessions : mapping of Spikes, by the session's name
    matches : path, DataFrame or mapping
        A table with the columns `cell`, `session` and `unit`, in which rows with one `cell` are
        the same neuron. Or `{cell: {session: unit}}`.

    Returns
    -------
    dict of Spikes, under the same keys

    Examples
    --------
    >>> days = {day: Spikes.from_times({3: [1.0], 7: [2.0]}) for day in ("mon", "tue")}
    >>> match_units(days, {"a": {"mon": 3, "tue": 7}})["tue"].names
    ('a', 'mon:7', 'tue:3')
    """
    named = cells_of(sessions, matches)
    names = list(dict.fromkeys(name for spikes in named.values() for name in spikes.names))
    return {session: with_units(spikes, names) for session, spikes in named.items()}


def cells_of(
    sessions: Mapping[Any, Spikes], matches: Matches = None, *, complete: bool = True
) -> dict[Any, Spikes]:
    """Each session's units, named by cell. Unless `complete`, the table may have other sessions."""
    if not isinstance(sessions, Mapping) or not all(
        isinstance(s, Spikes) for s in sessions.values()
    ):
        raise TypeError('give each session a name, as in {"day1": read_spikes(...), ...}')
    by_name = {_plain(session): spikes for session, spikes in sessions.items()}
    if len(by_name) < len(sessions):
        raise InputError(f"the sessions {listed(list(map(str, sessions)))} need distinct names")
    cells: dict[tuple[str, str], str] = {}
    taken, unknown = set(), []
    for where, cell, session, unit in _rows(matches):
        if session not in by_name:
            unknown.append(session)
        elif unit not in by_name[session].names:
            raise InputError(
                f"{where}: session {session} has no unit {unit}; it has "
                f"{listed(by_name[session].names)}"
            )
        if cells.setdefault((session, unit), cell) != cell:
            other = cells[session, unit]
            raise InputError(f"{where}: unit {unit} of session {session} is cell {other} already")
        if (cell, session) in taken:
            raise InputError(f"{where}: cell {cell} has a unit in session {session} already")
        taken.add((cell, session))
    if unknown and complete:
        if len(unknown) == len(cells):
            raise InputError(
                f"the matches are of the sessions {listed(sorted(set(unknown)))}, but those given "
                f"are {listed(list(by_name))}"
            )
        _LOG.warning(
            "The matches of %s are not used: no such session.", listed(sorted(set(unknown)))
        )
    found, sorting = {}, matched_sorting({k: each.sorting for k, each in by_name.items()})
    for key, (session, spikes) in zip(sessions, by_name.items(), strict=True):
        if spikes.observed:  # what `absent="nan"` added is no unit of this sorting
            spikes = spikes.select(np.array([o is None or len(o) > 0 for o in spikes.observed]))
        names = tuple(cells.get((session, unit), f"{session}:{unit}") for unit in spikes.names)
        found[key] = replace(spikes, names=names, sorting=sorting)
    return found


def with_units(spikes: Spikes, units: Sequence[str | int]) -> Spikes:
    """As `select`, but a unit that is not here was never observed, and so counts as NaN."""
    names, own = list(map(unit_name, units)), set(spikes.names)
    absent = [name for name in names if name not in own]
    if not 0 < len(absent) < len(names):
        return spikes.select(names)
    return replace(
        spikes,
        codes=np.r_[spikes.codes, min(0, spikes.codes.min()) - 1 - np.arange(len(absent))],
        names=(*spikes.names, *absent),
        properties={},
        observed=(
            *(spikes.observed or [None] * len(spikes.names)),
            *[np.zeros((0, 2))] * len(absent),
        ),
    ).select(names)


def _plain(name: Any) -> str:
    """7, 7.0 and "07" are one name."""
    text = str(as_labels(np.array([unit_name(name)]))[0])
    return str(int(text)) if text.isascii() and text.isdigit() else text


def _rows(matches: Matches) -> Iterator[tuple[str, str, str, str]]:
    """Where each match stands, and its cell, session and unit."""
    rows: list[tuple[Any, ...]] = []
    if isinstance(matches, str | os.PathLike):
        table = read_table(matches, "table of matches", header=True)
        at = [
            table.column(name, ". Matches need `cell`, `session` and `unit`") for name in _COLUMNS
        ]
        places = [table.where(row, at[2]) for row in range(len(table))]
        rows = list(zip(places, *map(table.texts, at), strict=True))
    elif isinstance(matches, Mapping) and all(isinstance(m, Mapping) for m in matches.values()):
        rows = [("matches", c, *pair) for c, own in matches.items() for pair in own.items()]
    elif not isinstance(matches, Mapping) and set(_COLUMNS) <= set(getattr(matches, "columns", ())):
        rows = [(f"matches, row {k}", *r) for k, *r in matches[list(_COLUMNS)].itertuples()]
    elif matches is not None:
        raise InputError(
            "matches must be a table with the columns `cell`, `session` and `unit`, or "
            "{cell: {session: unit}}"
        )
    for where, *given in rows:
        cell, session, unit = (str(as_labels(np.array([unit_name(each)]))[0]) for each in given)
        if any(each.casefold() in MISSING for each in (cell, session, unit)):
            raise InputError(f"{where}: a match needs a cell, a session and a unit; delete the row")
        yield where, cell, _plain(session), unit
