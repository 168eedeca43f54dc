"""Writing values back into NIfTI, MGH, GIFTI and CIFTI files."""

import gzip
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.geometry import Grayordinates, Vertices, Voxels
from streams.io.brain.cifti import brain_axis
from streams.io.brain.gifti import STRUCTURES
from streams.io.brain.scans import SIGNATURE


@dataclass(frozen=True)
class Layers:
    """Values of shape (count, channels): named maps, or a series with `step` seconds between."""

    count: int
    blocks: Callable[[], Iterable[NDArray[Any]]]
    names: list[str]
    step: Fraction | None = None
    start: Fraction = Fraction(0)

    def whole(self) -> NDArray[np.float32]:
        return np.concatenate(list(self.blocks()), dtype=np.float32)

    @property
    def axis(self) -> tuple[int, ...]:
        """What it adds to a volume's shape: viewers expect a single map to be 3-D."""
        return (self.count,) if self.step or self.count > 1 else ()


def write_nifti(path: Path, layers: Layers, voxels: Voxels) -> None:
    """One volume at a time, as a series can be larger than memory."""
    from nibabel.nifti1 import Nifti1Header
    from nibabel.nifti2 import Nifti2Header

    shape = (*voxels.mask.shape, *layers.axis)
    header_type: Any = Nifti1Header if max(shape) < 2**15 else Nifti2Header
    header = header_type()
    header.set_data_shape(shape)
    header.set_data_dtype(np.float32)
    header.set_qform(voxels.affine, voxels.space)
    header.set_sform(voxels.affine, voxels.space)
    if not np.allclose(header.get_qform(), voxels.affine, atol=1e-3):
        header["qform_code"] = 0  # a quaternion cannot shear
    header.set_xyzt_units("mm", "sec" if layers.step else "unknown")
    header["pixdim"][4], header["toffset"] = float(layers.step or 0), float(layers.start)
    header["descrip"] = SIGNATURE
    compressed = path.suffix.lower() == ".gz"
    with gzip.open(path, "wb", compresslevel=1) if compressed else path.open("wb") as file:
        header.write_to(file)
        for block in layers.blocks():
            for values in block:
                file.write(voxels.unmask(values.astype(np.float32)).tobytes(order="F"))


def write_mgh(path: Path, layers: Layers, channels: Voxels | Vertices) -> None:
    from nibabel.freesurfer.mghformat import MGHImage

    if isinstance(channels, Voxels):
        volumes, affine = channels.unmask(layers.whole()), channels.affine
    else:
        (surface,) = channels.unmask(layers.whole()).values()
        volumes, affine = surface.T[:, None, None], np.eye(4)
    image: Any = MGHImage(volumes[..., 0] if layers.count == 1 else volumes, affine)
    image.header["tr"] = float(1000 * (layers.step or 0))
    image.to_filename(path)


def write_gifti(path: Path, layers: Layers, vertices: Vertices) -> None:
    from nibabel.gifti.gifti import GiftiDataArray, GiftiImage, GiftiMetaData

    ((side, surface),) = vertices.unmask(layers.whole()).items()
    if layers.step:
        timing = {"TimeStep": repr(float(layers.step))}
        arrays = [GiftiDataArray(row, "time series", meta=timing) for row in surface]
    else:
        named = zip(surface, layers.names, strict=True)
        arrays = [GiftiDataArray(row, meta={"Name": name}) for row, name in named]
    notes = {"Writer": SIGNATURE}
    if side in STRUCTURES:
        notes["AnatomicalStructurePrimary"] = STRUCTURES[side]
    path.write_bytes(GiftiImage(meta=GiftiMetaData(notes), darrays=arrays).to_bytes())


def write_cifti(path: Path, layers: Layers, grayordinates: Grayordinates) -> None:
    from nibabel.cifti2.cifti2 import Cifti2Image
    from nibabel.cifti2.cifti2_axes import ScalarAxis, SeriesAxis

    rows = (
        SeriesAxis(float(layers.start), float(layers.step), layers.count)
        if layers.step
        else ScalarAxis(layers.names)
    )
    image = Cifti2Image(layers.whole(), (rows, brain_axis(grayordinates)))
    intent = "ConnDenseSeries" if layers.step else "ConnDenseScalar"
    image.nifti_header.set_intent(intent, name=intent)
    image.nifti_header["descrip"] = SIGNATURE
    image.to_filename(path)
