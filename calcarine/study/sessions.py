"""Files of spikes that were sorted apart, as the sessions of one study."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from calcarine.study.inputs import Input
from calcarine.study.kinds import SettingError
from calcarine.study.spikes import SpikeFiles
from streams.channels import Channels, Units, matched_sessions
from streams.ephys.sessions import cells_of, with_units
from streams.ephys.spikes import Spikes
from streams.errors import InputError
from streams.storage.files import path_from

_SAY_WHICH = (
    "list the cells that were followed across sessions in `matches`, or set `sorting` to one name "
    "if all the files were sorted together"
)
_LOG = logging.getLogger("calcarine")


class SessionRun(Protocol):
    """What is needed of a run's files."""

    @property
    def response(self) -> Input: ...
    @property
    def labels(self) -> dict[str, Any]: ...
    @property
    def held_out(self) -> bool: ...


def match_sessions(
    runs: Sequence[SessionRun], files: SpikeFiles, folder: Path, like: Channels | None
) -> None:
    """Have `files` give one list of cells in all `runs`: that of a model `like`, if there is one.

    Files of one sorting are left as they are.
    """
    runs = [run for run in runs if run.response.kind == "spikes"]
    tables = {run.response.options.get("matches") for run in runs} - {None}
    if like is None:
        apart = bool(tables) or len({files.read(run.response).sorting for run in runs} - {None}) > 1
    else:
        apart = isinstance(like, Units) and bool(matched_sessions(like.sorting))
    if not runs or not apart:
        return
    key = f"{runs[0].response.table}.matches"
    if len(tables) > 1 or not all(isinstance(each, Path) for each in tables):
        raise SettingError(key, "should be the path of one table, for all the runs")
    matches, sessions = next(iter(tables), None), _sessions(runs, files, folder)
    first: dict[str, Spikes] = {}
    for run, session in zip(runs, sessions, strict=True):
        first.setdefault(session, files.read(run.response))
    named = cells_of(first, matches, complete=like is None)
    sorting = str(named[sessions[0]].sorting)
    if isinstance(like, Units):
        if conflict := like.conflict(sorting):
            raise InputError(f"the spikes are not the model's: {conflict}")
        sorting = like.sorting
    cells = [
        named[session]
        if (own := files.read(run.response)) is first[session]
        else cells_of({session: own}, matches, complete=False)[session]
        for run, session in zip(runs, sessions, strict=True)
    ]
    if like is None:
        names = list(dict.fromkeys(name for each in cells for name in each.names))
        fitted = {
            n for r, each in zip(runs, cells, strict=True) if not r.held_out for n in each.names
        }
    else:
        described = like.describe()
        names = list(dict.fromkeys(described.get("unit", described["name"]).tolist()))
        fitted = set(names)
    for run, each in zip(runs, cells, strict=True):
        if fitted and fitted.isdisjoint(each.names):
            advice = "hold out runs of every session" if run.held_out else "fit again to add it"
            raise SettingError(
                key,
                f"is needed: {each.name} has no cell that is fitted, as equal cluster numbers in "
                f"two sortings are not one cell. Either {advice}, or {_SAY_WHICH}",
            )
        if left_out := len(set(each.names) - set(names)):
            _LOG.warning(
                "%d units of %s are not in the model, and are left out.", left_out, each.name
            )
        files.matched[files.key(run.response)] = replace(with_units(each, names), sorting=sorting)


def _sessions(runs: Sequence[SessionRun], files: SpikeFiles, folder: Path) -> list[str]:
    """A name for each run's sorting, which does not depend on what other runs there are."""
    names, first = [], dict[str, Spikes]()
    for run in runs:
        told = (run.response.options.get("sorting"), *map(run.labels.get, ("session", "day")))
        name = next((str(each) for each in told if each is not None), None)
        name, spikes = name or path_from(folder, run.response.paths[0]), files.read(run.response)
        if (other := first.setdefault(name, spikes)).sorting != spikes.sorting:
            raise SettingError(
                f"{run.response.table}.sorting",
                f"is needed, as {other.name} and {spikes.name} are both of session {name}. Name "
                'what was sorted together, such as "day{day}", or "day{day}-run{run}"',
            )
        names.append(name)
    return names
