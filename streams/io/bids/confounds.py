"""Nuisance regressors and censored volumes, from motion files and fMRIPrep's tables."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.io.tables.cells import plain
from streams.io.tables.table import Table, read_table
from streams.storage.files import PathLike

# fMRIPrep's names today, and before its version 1.2.
_MOTION = (
    ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"),
    ("X", "Y", "Z", "RotX", "RotY", "RotZ"),
)
_TISSUES = ("white_matter", "WhiteMatter", "csf")
_DISPLACEMENT = ("framewise_displacement", "FramewiseDisplacement")
_FMRIPREP_ONLY = (*_DISPLACEMENT, "global_signal", "std_dvars", "a_comp_cor_00", "cosine00")
_OUTLIERS = ("non_steady_state_outlier*", "NonSteadyStateOutlier*", "motion_outlier*")


def read_confounds(
    path: PathLike, columns: str | Sequence[str | int] | None = None
) -> NDArray[np.float64]:
    """Nuisance regressors, as (time, confounds).

    `columns` are names, patterns such as "a_comp_cor_0[0-4]", or positions from 0. By default they
    are all of a table's, except for fMRIPrep's, whose hundreds of columns would remove the signal
    too: of those, the six motion parameters and the means of white matter and CSF. A derivative has
    no first value, and is given its second.
    """
    table = read_table(path, "confounds file")
    if columns is None:
        chosen = _default_columns(table)
    else:
        wanted = [columns] if isinstance(columns, str) else columns
        chosen = list(dict.fromkeys(at for item in wanted for at in _named(table, item)))
    values = table.series(chosen)
    if len(values) > 1:
        values[0] = np.where(np.isnan(values[0]), values[1], values[0])
    for at, column in zip(chosen, values.T, strict=True):
        table.require_finite(column, at, "fill it in, or leave this confound out with columns=")
    return values


def read_censored(path: PathLike, *, max_displacement: float | None = None) -> NDArray[np.bool_]:
    """One flag a volume, True for those that fMRIPrep marks as unsteady or as motion outliers.

    Volumes whose framewise displacement is above `max_displacement` mm are flagged too.
    """
    table = read_table(path, "confounds file")
    outliers = [at for pattern in _OUTLIERS for at in _matching(table, pattern)]
    censored: NDArray[np.bool_] = np.any(table.series(outliers) > 0, axis=1)
    if max_displacement is not None:
        (at, *_) = _present(table, _DISPLACEMENT) or [table.column(_DISPLACEMENT[0])]
        censored |= table.numbers(at) > max_displacement
    return censored


def _default_columns(table: Table) -> list[int]:
    if not _present(table, _FMRIPREP_ONLY):
        return table.value_columns
    for names in _MOTION:
        if len(motion := _present(table, names)) == len(names):
            return motion + _present(table, _TISSUES)
    raise InputError(
        f"{table.path} looks like fMRIPrep's but lacks its six motion parameters; "
        f"choose with columns=: {table.contents}"
    )


def _present(table: Table, names: Sequence[str]) -> list[int]:
    return [at for name in names if (at := table.find(name)) is not None]


def _matching(table: Table, pattern: str) -> list[int]:
    return [
        at
        for at, name in enumerate(table.names or [])
        if any(fnmatchcase(form, pattern.casefold()) for form in (name.casefold(), plain(name)))
    ]


def _named(table: Table, item: str | int) -> list[int]:
    if not isinstance(item, str):
        if not 0 <= item < table.width:
            raise InputError(f"{table.path} has columns 0 to {table.width - 1}, so no {item}")
        return [item]
    is_pattern = any(sign in item for sign in "*?[")
    return (_matching(table, item) if is_pattern else []) or [table.column(item)]
