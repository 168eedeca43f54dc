"""Small copies of the frames as features: luminance, and colour."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.framewise import (
    FramewiseSource,
    device_for,
    is_colour,
    require_frames,
    working_shape,
)
from streams.channels import Columns
from streams.compute.devices import Device
from streams.errors import InputError
from streams.frames import Size, checked_size, lab, luminance
from streams.storage.records import storable
from streams.stream import Stream

_DEFAULT_ROWS = 32


@dataclass(frozen=True)
class _PixelSpace(FeatureSpace):
    size: Size | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", checked_size(self.size))

    @property
    def costly(self) -> bool:
        return True  # the conversion is cheap, but decoding video is not

    def shares_scale(self, stimulus: Stimulus) -> bool:
        return True

    def _convert(
        self, stream: Stream, convert: Any, planes: tuple[str, ...], device: str | Device
    ) -> Stream:
        shape = working_shape(stream, self.size, _DEFAULT_ROWS)
        table = _pixel_table(shape, planes)
        source = FramewiseSource(
            stream, shape, convert, len(table), self, device_for(stream, device)
        )
        return Stream(source, stream.rate, stream.start, table, chunk=stream.chunk)


@storable("pixels")
@dataclass(frozen=True)
class Pixels(_PixelSpace):
    """The luminance of each pixel, row by row: CIE L*, from 0 to 100.

    Grey frames that are not uint8 are taken to be luminance already.

    Parameters
    ----------
    size : int or (int, int), optional
        Rows, or (rows, columns), to scale frames to. By default, at most 32 rows.
    """

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        return self._convert(require_frames(stimulus, self), luminance, ("L*",), device)


@storable("lab")
@dataclass(frozen=True)
class Lab(_PixelSpace):
    """The CIE L*, a* and b* of each pixel of sRGB frames, row by row.

    Parameters
    ----------
    size : int or (int, int), optional
        Rows, or (rows, columns), to scale frames to. By default, at most 32 rows.
    """

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        stream = require_frames(stimulus, self)
        if not is_colour(stream):
            raise InputError(f"Lab needs colour frames, but {stream.name} is grey; use Pixels()")
        return self._convert(stream, lab, ("L*", "a*", "b*"), device)


def _pixel_table(shape: tuple[int, int], planes: tuple[str, ...]) -> Columns:
    """Positions are those of pixel centres, in frame heights from the top left corner."""
    row, column, index = np.indices((*shape, len(planes))).reshape(3, -1)
    plane: NDArray[Any] = np.array(planes)[index]
    names = [f"{p} row {r} column {c}" for p, r, c in zip(plane, row, column, strict=True)]
    x, y = (column + 0.5) / shape[0], (row + 0.5) / shape[0]
    return Columns.of(name=names, x=x, y=y, row=row, column=column, plane=plane)
