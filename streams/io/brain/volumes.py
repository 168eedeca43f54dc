"""NIfTI and MGH files, which store one volume after the other."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.errors import InputError
from streams.geometry import Vertices, Voxels
from streams.io.binary import FileBytes, damaged
from streams.io.brain.scans import SIGNATURE, Scan, TimeStep, real_dtype, scaled, side_in_name
from streams.sources import spans

# Small enough that the voxels are picked out while they are still in the processor's cache.
_PIECE_BYTES = 2 * 2**20
_TIME_UNITS = {0: "unknown", 8: "s", 16: "ms", 24: "µs"}
_MGH_DATA = 284


class _Volumes(Scan):
    def __init__(self, content: FileBytes, header: Any, offset: int, shape: tuple[int, ...]):
        self.content, self.path, self.offset = content, content.path, offset
        self.compressed = content.compressed
        if min(shape, default=0) < 1:
            raise damaged(self.path, f"its header gives the shape {shape}")
        if sum(size > 1 for size in shape[3:]) > 1:
            raise InputError(f"{self.path} has shape {shape}; save one 4-D file a time series")
        self.shape, self.length = (*shape, 1, 1)[:3], math.prod(shape[3:])
        self.dtype = real_dtype(self.path, header.get_data_dtype())
        self.scale = header.get_slope_inter()
        self.affine = np.asarray(header.get_best_affine(), np.float64)
        self.end = offset + math.prod(shape) * self.dtype.itemsize
        content.require(self.end)

    def read(self, start: int, stop: int, mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        size, stride = mask.size, mask.size * self.dtype.itemsize
        places = np.arange(size).reshape(self.shape, order="F")[mask]
        values = np.empty((stop - start, len(places)), np.float32)
        for first, last in spans(start, stop, max(1, _PIECE_BYTES // stride)):
            piece = self.content.array(
                self.offset + first * stride, (last - first) * size, self.dtype
            )
            picked = piece.reshape(-1, size).take(places, axis=1)
            values[first - start : last - start] = scaled(picked, self.scale)
        return values


class Nifti(_Volumes):
    def __init__(self, content: FileBytes, header: Any) -> None:
        # Writers leave the sign of the third axis at 0 to mean 1.
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
        offset = max(int(header["vox_offset"]), header.single_vox_offset)
        super().__init__(content, header, offset, tuple(map(int, header.get_data_shape())))
        self.space = int(header["sform_code"] or header["qform_code"])
        unit = _TIME_UNITS.get(int(header["xyzt_units"]) & 56, "units that are not time")
        self.step = TimeStep(float(header["pixdim"][4]), unit, is_signed(header))

    def channels(self, mask: NDArray[np.bool_]) -> Channels:
        return Voxels(mask, self.affine, self.space)

    def time_step(self) -> TimeStep:
        return self.step


class Mgh(_Volumes):
    """FreeSurfer's format, in which a volume of N x 1 x 1 stands for a surface."""

    def __init__(self, content: FileBytes) -> None:
        from nibabel.freesurfer.mghformat import MGHHeader, header_dtype

        header: Any = MGHHeader(content.read(0, header_dtype.itemsize), check=False)
        super().__init__(content, header, _MGH_DATA, tuple(map(int, header["dims"])))
        if self.shape[1:] == (1, 1):
            self.shape = self.shape[:1]

    def channels(self, mask: NDArray[np.bool_]) -> Channels:
        if len(self.shape) == 1:
            return Vertices({side_in_name(self.path): mask})
        return Voxels(mask, self.affine, space=1)

    def time_step(self) -> TimeStep:
        """It follows the data, so a compressed file has to be inflated to find it."""
        footer = self.content.read(self.end, 4).ljust(4, b"\0")
        return TimeStep(float(np.frombuffer(footer, ">f4")[0]), "ms")


def is_signed(header: Any) -> bool:
    return bool(header["descrip"].item() == SIGNATURE.encode())
