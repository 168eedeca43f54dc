"""Runs from fMRIPrep's output, with their events from the raw BIDS folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Number, exact
from streams.errors import InputError
from streams.io.bids.confounds import read_censored, read_confounds
from streams.io.bids.files import Label, find_bids
from streams.io.brain.fmri import read_fmri
from streams.io.brain.formats import open_scan
from streams.io.brain.masks import resolve_masks
from streams.io.events import read_events
from streams.io.sidecars import read_json, sidecar_of
from streams.run import Run
from streams.storage.files import PathLike
from streams.stream import Stream


def read_bids(
    fmriprep: PathLike,
    subject: Label,
    task: str,
    *,
    space: str | None = None,
    sessions: Label | Sequence[Label] | None = None,
    raw: PathLike | None = None,
    entities: Mapping[str, Label] | None = None,
    mask: Any = None,
    confounds: Sequence[str] | None = None,
    censor: bool = True,
    max_displacement: float | None = None,
    type_column: str | None = "trial_type",
    amplitude_column: str | None = None,
    trim: bool = False,
) -> list[Run]:
    """A subject's runs of a task, in order, labelled with their `day` (the session) and `run`.

    Parameters
    ----------
    fmriprep
        fMRIPrep's output folder.
    space
        Such as "T1w", "fsaverage5" or "fsLR", or "native" for the scanner's. Needed if there are
        several.
    raw
        The BIDS folder with the events. By default the one that holds `derivatives/`, or that
        fMRIPrep links to.
    entities
        Further parts of the names to choose by, such as `{"res": 2}` or `{"acq": "fast"}`.
        "format" chooses among "volume", "gifti" and "cifti".
    mask
        By default, for volumes, the voxels that are in every run's brain mask.
    confounds
        Columns, as for `read_confounds`. An empty list removes none.
    censor, max_displacement
        Whether to leave out the volumes that `read_censored` flags.
    """
    found = find_bids(fmriprep, subject, task, space, sessions, raw, entities)
    if mask is None:
        mask = common_mask([run.mask for run in found if run.mask])
    runs = []
    for run in found:
        if run.events is None:
            raise InputError(f"{fmriprep} holds no events; give the raw BIDS folder as `raw`")
        bold = read_preprocessed(run.bold, mask)
        signals, valid = read_nuisance(run.confounds, bold, confounds, censor, max_displacement)
        events = read_events(run.events, type_column=type_column, amplitude_column=amplitude_column)
        runs.append(Run(events, bold, run.labels, valid=valid, confounds=signals, trim=trim))
    return runs


def read_preprocessed(
    path: PathLike | Sequence[PathLike],
    mask: Any = None,
    *,
    tr: Number | str | None = None,
    start: Number = 0,
) -> Stream:
    """As `read_fmri`, with the middle of each sample at the moment that its volume stands for.

    After slice-timing correction that moment is the sidecar's StartTime. Without it, it is the
    middle of the acquisition, which leaves out the silent DelayTime of sparse imaging.
    """
    bold = read_fmri(path, mask, tr=tr)
    first = path[0] if isinstance(path, Sequence) and not isinstance(path, str) else path
    sidecar = sidecar_of(Path(first))
    fields = read_json(sidecar)
    if "VolumeTiming" in fields:
        raise InputError(f"{sidecar} has a VolumeTiming; volumes must be evenly spaced in time")
    step, delay = 1 / bold.rate, exact(fields.get("DelayTime", 0), f"DelayTime in {sidecar}")
    moment = exact(fields.get("StartTime", (step - delay) / 2), f"StartTime in {sidecar}")
    return bold.starting_at(exact(start, "start") + moment - step / 2)


def read_nuisance(
    path: Path,
    response: Stream,
    columns: Sequence[str | int] | None,
    censor: bool,
    max_displacement: float | None,
) -> tuple[NDArray[np.float64] | None, NDArray[np.bool_]]:
    """A run's confounds and its valid samples, from one table."""
    censored = read_censored(path, max_displacement=max_displacement)
    if len(censored) != len(response):
        raise InputError(
            f"{path} has {len(censored)} rows, but {response.name} has {len(response)} samples; "
            "check that they are of one run"
        )
    wanted = columns is None or len(columns) > 0
    return read_confounds(path, columns) if wanted else None, ~(censored & censor)


def common_mask(masks: Sequence[Path]) -> Any:
    """An image of the voxels that are in all of `masks`, or None if there are none."""
    from nibabel.nifti1 import Nifti1Image

    if not masks:
        return None
    first = open_scan(masks[0], "brain mask")
    inside = np.all([resolve_masks(mask, [first])[0] for mask in masks], axis=0)
    voxels: Any = first.channels(inside)
    if not inside.any():
        raise InputError(f"no voxel is in all the brain masks, from {masks[0]} on; give a `mask`")
    return Nifti1Image(inside.astype(np.uint8), voxels.affine)
