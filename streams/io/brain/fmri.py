"""Functional MRI from NIfTI, MGH, GIFTI and CIFTI files."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.chunked.source import ChunkedSource
from streams.clock import Number, exact
from streams.errors import InputError
from streams.geometry import Vertices
from streams.io.brain.formats import open_scan
from streams.io.brain.masks import resolve_masks
from streams.io.brain.repetition import repetition_time
from streams.io.brain.scans import Scan
from streams.sources import Source
from streams.storage.files import PathLike
from streams.storage.fingerprints import fingerprint, fingerprint_file
from streams.stream import Stream


def read_fmri(
    path: PathLike | Sequence[PathLike],
    mask: Any = None,
    *,
    tr: Number | str | None = None,
    start: Number = 0,
    trials: bool = False,
) -> Stream:
    """One run, as a lazy float32 Stream of (time, channels).

    Parameters
    ----------
    path
        A NIfTI, MGH/MGZ, GIFTI or CIFTI time series, or a (left, right) pair of surface files.
    mask
        The channels to keep: a path, a nibabel image or a boolean array on the data's grid. For two
        hemispheres, a pair of them. By default all are kept.
    tr
        Seconds between volumes. By default a BIDS sidecar's, or else the header's.
    start
        When the first volume begins, in seconds on the stimulus's clock.
    trials
        Each volume is one trial's estimate, not a time point: the rate is 1, and by default no
        lag is used.
    """
    if trials and tr is not None:
        raise InputError("trials have no repetition time; leave out `tr`")
    scans = [open_scan(file, "fMRI file") for file in _files(path)]
    if len(scans) == 2:
        _check_hemispheres(*scans)
    if scans[0].length == 1:
        raise InputError(f"{scans[0].path} holds a single volume; give the run's time series")
    masks = resolve_masks(mask, scans)
    steps = [repetition_time(scan, 1 if trials else tr) for scan in scans]
    if steps[0] != steps[-1]:
        raise InputError(
            f"{scans[0].path} has a repetition time of {float(steps[0]):g} s, but "
            f"{scans[1].path} of {float(steps[1]):g} s; check that they are one run, or pass tr="
        )
    channels: Channels = (
        Vertices({"left": masks[0], "right": masks[1]})
        if len(scans) == 2
        else scans[0].channels(masks[0])
    )
    source: Source = _Masked(scans, masks)
    if any(scan.compressed for scan in scans):
        source = ChunkedSource(source, [1], spooled=False)
    first = exact(start, "start")
    return Stream(source, 1 / steps[0], first, channels, "trials" if trials else "bold")


def _files(path: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    files = path if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    if len(files) not in (1, 2) or not all(isinstance(file, str | os.PathLike) for file in files):
        raise InputError(
            "read_fmri takes the path of one run, or a (left, right) pair of paths. "
            "Call it once for each run, and save an image that is in memory first"
        )
    return files


def _check_hemispheres(left: Scan, right: Scan) -> None:
    for side, scan in (("left", left), ("right", right)):
        channels = scan.channels(np.ones(scan.shape, bool))
        if not isinstance(channels, Vertices):
            raise InputError(
                f"{scan.path} is not one hemisphere's surface data, so it cannot be half of a "
                "pair; call read_fmri once for each run"
            )
        (found,) = channels.masks
        if found not in (side, "unknown"):
            raise InputError(
                f"{scan.path} is a {found} hemisphere, but is given as the {side} one; "
                "pass the pair as (left, right)"
            )
    if left.length != right.length:
        raise InputError(
            f"{left.path} has {left.length} volumes but {right.path} has {right.length}; "
            "give the two hemispheres of one run"
        )


class _Masked(Source):
    """The channels that masks keep of one scan or two, side by side."""

    def __init__(self, scans: list[Scan], masks: list[NDArray[np.bool_]]) -> None:
        self.scans, self.masks = scans, masks
        self.name = " and ".join(str(scan.path) for scan in scans)
        self.shape = (scans[0].length, sum(int(np.count_nonzero(mask)) for mask in masks))
        self.dtype = np.dtype(np.float32)
        self.seeks_columns = len(scans) == 1 and scans[0].seeks_columns

    @property
    def block(self) -> int:
        return self.shape[0] if any(scan.read_whole for scan in self.scans) else super().block

    def read(self, start: int, stop: int) -> NDArray[Any]:
        pairs = zip(self.scans, self.masks, strict=True)
        parts = [scan.read(start, stop, mask) for scan, mask in pairs]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        if not self.seeks_columns or (columns.step or 1) < 0:
            return super().read_columns(start, stop, columns)
        chosen = np.zeros_like(self.masks[0])
        chosen[np.flatnonzero(self.masks[0])[columns]] = True
        return self.scans[0].read(start, stop, chosen)

    def fingerprint(self) -> str:
        files = [fingerprint_file(file) for scan in self.scans for file in scan.files]
        return fingerprint("fmri", files, self.masks)
