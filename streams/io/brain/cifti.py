"""CIFTI-2 files, which store one grayordinate's whole series after the other."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels, Columns
from streams.errors import InputError
from streams.geometry import Grayordinates
from streams.io.binary import FileBytes, damaged, mapped_block, parsing
from streams.io.brain.scans import Scan, TimeStep, real_dtype, scaled
from streams.io.brain.volumes import is_signed
from streams.sources import spans

_PREFIX = "CIFTI_STRUCTURE_"
_EXTENSION_CODE = 32
# Few enough values that turning them over stays in the processor's cache.
_PIECE_VALUES = 2**18


class Cifti(Scan):
    """Read from the bare header: nibabel's loader refuses the HCP's voxel sizes of zero."""

    seeks_columns = True

    def __init__(self, content: FileBytes, header: Any) -> None:
        self.path = content.path
        if content.compressed:
            raise InputError(f"{self.path}: CIFTI files cannot be read compressed; unzip it first")
        shape = tuple(map(int, header.get_data_shape()[4:]))
        if len(shape) != 2:
            raise InputError(f"{self.path} has {len(shape)} CIFTI axes; a time series has two")
        self.length, self.shape = shape[0], shape[1:]
        self.offset, self.scale = int(header["vox_offset"]), header.get_slope_inter()
        self.dtype = real_dtype(self.path, header.get_data_dtype())
        content.require(self.offset + shape[0] * shape[1] * self.dtype.itemsize)
        self.matrix = matrix = self._matrix(content, type(header))
        self.everything = cifti_channels(matrix, str(self.path))
        if len(self.everything) != shape[1]:
            raise damaged(self.path, f"it describes {len(self.everything)} of {shape[1]} channels")
        series, self.step = matrix.get_index_map(0), TimeStep(0)
        if series.series_unit == "SECOND":
            seconds = series.series_step * 10.0**series.series_exponent
            self.step = TimeStep(seconds, "s", is_signed(header))

    def _matrix(self, content: FileBytes, header_type: Any) -> Any:
        header = header_type.from_fileobj(io.BytesIO(content.read(0, self.offset)), check=False)
        for extension in header.extensions:
            if extension.get_code() == _EXTENSION_CODE:
                return extension.get_content().matrix
        raise damaged(self.path, "it lacks the CIFTI description of its axes")

    def channels(self, mask: NDArray[np.bool_]) -> Channels:
        if isinstance(self.everything, Grayordinates):
            return self.everything.select(mask)
        return Columns.of(name=self.everything.describe()["name"][mask])

    def time_step(self) -> TimeStep:
        return self.step

    def read(self, start: int, stop: int, mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        rows = np.flatnonzero(mask)
        values = np.empty((stop - start, len(rows)), np.float32)
        with parsing(self.path):
            stored = np.memmap(self.path, self.dtype, "r", self.offset, (mask.size, self.length))
        for first, last in spans(0, mask.size, max(1, _PIECE_VALUES // (stop - start))):
            low, high = np.searchsorted(rows, [first, last])
            if low < high:
                piece = mapped_block(stored, range(first, last), slice(start, stop))
                values[:, low:high] = scaled(piece[mask[first:last]], self.scale).T
        return values


def cifti_channels(matrix: Any, name: str) -> Channels:
    """The grayordinates or the parcels along the second axis of nibabel's CIFTI matrix."""
    axis = matrix.get_index_map(1)
    if axis.indices_map_to_data_type == "CIFTI_INDEX_TYPE_PARCELS":
        return Columns.of(name=[parcel.name for parcel in axis.parcels])
    if axis.indices_map_to_data_type != "CIFTI_INDEX_TYPE_BRAIN_MODELS":
        raise InputError(f"{name} has neither grayordinates nor parcels along its second axis")
    structures, meshes, grid = {}, {}, None
    for model in sorted(axis.brain_models, key=lambda model: model.index_offset):
        structure = model.brain_structure.removeprefix(_PREFIX).lower()
        if model.model_type == "CIFTI_MODEL_TYPE_SURFACE":
            structures[structure] = np.array(list(model.vertex_indices), np.intp)
            meshes[structure] = int(model.surface_number_of_vertices)
        else:
            structures[structure] = np.array(list(model.voxel_indices_ijk), np.intp)
            transform = axis.volume.transformation_matrix_voxel_indices_ijk_to_xyz
            affine = np.array(transform.matrix, np.float64)
            affine[:3] *= 10.0 ** (transform.meter_exponent + 3)
            grid = (tuple(map(int, axis.volume.volume_dimensions)), affine)
    return Grayordinates(structures, meshes, grid)


def brain_axis(channels: Grayordinates) -> Any:
    """The inverse of `cifti_channels`, as one of nibabel's axes."""
    from nibabel.cifti2.cifti2_axes import BrainModelAxis

    table = channels.describe()
    shape, affine = channels.grid or (None, None)
    return BrainModelAxis(
        np.strings.add(_PREFIX, np.strings.upper(table["structure"])),
        np.column_stack([table[axis] for axis in "ijk"]),
        table["vertex"],
        affine,
        shape,
        {_PREFIX + name.upper(): size for name, size in channels.meshes.items()},
    )
