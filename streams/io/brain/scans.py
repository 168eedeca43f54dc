"""What the brain-imaging formats have in common."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.errors import InputError

SIGNATURE = "calcarine"
"""Marks the files that we write, in whose headers a time step of 1 is no placeholder."""

_SIDES = {
    "left": re.compile(r"(^|[._-])(lh|L|[Ll]eft|hemi-l)([._-]|$)"),
    "right": re.compile(r"(^|[._-])(rh|R|[Rr]ight|hemi-r)([._-]|$)"),
}


@dataclass(frozen=True)
class TimeStep:
    """The time between volumes, as a header gives it."""

    value: float
    unit: str = "unknown"
    signed: bool = False
    """Whether the file carries `SIGNATURE`."""


class Scan(ABC):
    """A file of `length` volumes. It keeps where the values are, and never the values."""

    path: Path
    length: int
    shape: tuple[int, ...]
    """Of a volume, and so of a mask: (i, j, k) for voxels, and otherwise one axis."""
    seeks_columns: bool = False
    """Whether it costs less to read fewer channels."""
    read_whole: bool = False
    """Whether it costs no less to read fewer volumes."""
    compressed: bool = False
    """Whether its volumes must be inflated in order."""

    @abstractmethod
    def channels(self, mask: NDArray[np.bool_]) -> Channels:
        """What `volume[mask]` holds."""

    @abstractmethod
    def read(self, start: int, stop: int, mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        """`volume[mask]` for each of the volumes [start, stop)."""

    @abstractmethod
    def time_step(self) -> TimeStep: ...

    @property
    def files(self) -> list[Path]:
        """Every file that the values come from."""
        return [self.path]


def side_in_name(path: Path) -> str:
    """The hemisphere, by the naming habits of BIDS, FreeSurfer and the HCP, or "unknown"."""
    found = [side for side, pattern in _SIDES.items() if pattern.search(path.name)]
    return found[0] if len(found) == 1 else "unknown"


def real_dtype(path: Path, dtype: Any) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(dtype)
    if found.kind not in "iuf":
        raise InputError(f"{path} holds {found} values; save it with one real number a voxel")
    return found


def scaled(values: NDArray[Any], scale: tuple[float | None, float | None]) -> NDArray[Any]:
    """Stored values times a header's slope, plus its intercept."""
    slope, intercept = scale
    if slope is None or (slope == 1 and not intercept):
        return values
    return values.astype(np.float64) * slope + (intercept or 0.0)
