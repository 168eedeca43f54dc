"""Results back out as files, with the geometry that the data came in."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streams.channels import Channels, Columns
from streams.compute.devices import to_host
from streams.errors import InputError
from streams.geometry import Grayordinates, Vertices, Voxels
from streams.io.brain.scans import side_in_name
from streams.io.brain.writers import Layers, write_cifti, write_gifti, write_mgh, write_nifti
from streams.io.tables.writer import write_columns, write_table
from streams.matrices import write_npy
from streams.sources import spans
from streams.storage.files import PathLike, atomic
from streams.stream import Stream

_TABLES = (".tsv", ".csv", ".tsv.gz", ".csv.gz")
_HEMISPHERES = {"left": "_hemi-L", "right": "_hemi-R"}
_CHUNK_VALUES = 2**20

_BrainWriter = Callable[[Path, Layers, Any], None]


def map_suffix(channels: Any, series: bool = False) -> str:
    """The file ending that suits maps of these channels, or a time series of them."""
    return next(iter(_brain_formats(_described(channels), series)), ".npy" if series else ".tsv")


def write_map(
    path: PathLike,
    values: ArrayLike,
    channels: Any,
    *,
    names: Sequence[str] | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write one value a channel, or (maps, channels), and return the files written.

    The ending of `path` picks the format: .nii, .nii.gz or .mgz for voxels, .gii or .mgz for
    vertices, .dscalar.nii for grayordinates, and .tsv, .csv or .npy for any channels. Places
    outside the mask are NaN. Two hemispheres make two files, with _hemi-L and _hemi-R added.

    Parameters
    ----------
    channels
        A `Channels`, or what has one as its `channels`: a Stream, a Model, its scores.
    names
        One for each map, in the formats that can hold names: GIFTI, CIFTI and tables.
    """
    given, described = to_host(values), _described(channels)
    if given.dtype.kind not in "biuf" or given.ndim not in (1, 2) or not given.size:
        raise InputError(
            f"{path}: values must be numbers of shape (channels,) or (maps, channels), "
            f"not {given.dtype} of shape {given.shape}"
        )
    maps = np.atleast_2d(given)
    if described is None:
        described = Columns(channels.width if isinstance(channels, Stream) else maps.shape[1], {})
    if maps.shape[1] != len(described):
        raise InputError(
            f"{path}: values of shape {given.shape} do not fit {len(described)} channels, "
            "which must lie along the last axis"
        )
    if names is None:
        names = ["value"] if len(maps) == 1 else [f"map_{at}" for at in range(len(maps))]
    labels = [names] if isinstance(names, str) else list(map(str, names))
    if len(labels) != len(maps):
        raise InputError(f"{path}: {len(labels)} names for {len(maps)} maps")

    formats = _brain_formats(described, series=False)
    ending = _ending(path, [*formats, *_TABLES, ".npy"])
    if ending in formats:
        layers = Layers(len(maps), lambda: [maps], labels)
        return _write_brain(path, ending, formats[ending], layers, described, overwrite)
    with atomic(path, overwrite=overwrite) as draft:
        if ending == ".npy":
            write_npy(draft, given)
        else:
            table = {"channel": np.arange(len(described)), **described.describe()}
            table = {f"channel_{k}" if k in labels else k: column for k, column in table.items()}
            write_columns(draft, [*table, *labels], [*table.values(), *_numeric(maps)])
    return [_absolute(path)]


def write_stream(path: PathLike, stream: Stream, overwrite: bool = False) -> list[Path]:
    """Write a time series, and return the files written.

    The formats are those of `write_map`, with .dtseries.nii for grayordinates, and .zarr. NIfTI,
    .npy, .zarr and tables are written by blocks; the others hold the series in memory.
    """

    def flat_blocks() -> Any:
        return (block.reshape(len(block), -1) for block in stream.blocks())

    formats = _brain_formats(stream.channels, series=True)
    ending = _ending(path, [*formats, ".npy", ".zarr", *_TABLES])
    if ending in formats:
        layers = Layers(len(stream), flat_blocks, [], 1 / stream.rate, stream.start)
        return _write_brain(path, ending, formats[ending], layers, stream.channels, overwrite)
    with atomic(path, overwrite=overwrite) as draft:
        if ending == ".npy":
            write_npy(draft, stream)
        elif ending == ".zarr":
            _write_zarr(draft, stream)
        else:
            table = stream.channels.describe() if stream.channels else {}
            names = table.get("name", range(stream.width))
            samples = (sample for block in flat_blocks() for sample in _numeric(block))
            rows = ([time, *sample] for time, sample in zip(stream.times, samples, strict=True))
            write_table(draft, ["time", *map(str, names)], rows)
    return [_absolute(path)]


def _described(channels: Any) -> Channels | None:
    found = getattr(channels, "channels", channels)
    if found is not None and not isinstance(found, Channels):
        raise InputError(
            f"a {type(channels).__name__} does not describe channels; pass the response's Stream, "
            "the Model, or their `channels`"
        )
    return found


def _brain_formats(channels: Channels | None, series: bool) -> dict[str, _BrainWriter]:
    """The writers for these channels by file ending, the most natural first."""
    mgh: dict[str, _BrainWriter] = {".mgz": write_mgh, ".mgh": write_mgh}
    if isinstance(channels, Voxels):
        return {".nii.gz": write_nifti, ".nii": write_nifti, **mgh}
    if isinstance(channels, Vertices):
        return {**dict.fromkeys((".func.gii", ".shape.gii", ".gii"), write_gifti), **mgh}
    if isinstance(channels, Grayordinates):
        return {".dtseries.nii" if series else ".dscalar.nii": write_cifti}
    return {}


def _ending(path: PathLike, endings: list[str]) -> str:
    name = Path(path).name.lower()
    # A volume under a CIFTI name would be refused by every viewer.
    is_cifti = name.endswith((".dscalar.nii", ".dtseries.nii"))
    for ending in endings:
        if name.endswith(ending) and not (is_cifti and ending == ".nii"):
            return ending
    raise InputError(f"{path}: for these channels, end the name in one of {', '.join(endings)}")


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def _numeric(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.uint8) if values.dtype == bool else values


def _write_brain(
    path: PathLike, ending: str, write: _BrainWriter, layers: Layers, channels: Any, overwrite: bool
) -> list[Path]:
    target = _absolute(path)
    files = {target: (layers, channels)}
    if isinstance(channels, Vertices) and len(channels.masks) > 1:
        if side_in_name(target) != "unknown":
            raise InputError(f"{path} names one hemisphere, but both are written; leave it out")
        stem, suffix = target.name[: -len(ending)], target.name[-len(ending) :]
        files = {
            target.with_name(stem + _HEMISPHERES.get(side, f"_{side}") + suffix): part
            for side, part in _by_surface(layers, channels).items()
        }
    # Neither hemisphere appears until both are written.
    with ExitStack() as stack:
        drafts = [stack.enter_context(atomic(file, overwrite=overwrite)) for file in files]
        for draft, part in zip(drafts, files.values(), strict=True):
            write(draft, *part)
    return list(files)


def _by_surface(layers: Layers, vertices: Vertices) -> dict[str, tuple[Layers, Vertices]]:
    counts = [np.count_nonzero(mask) for mask in vertices.masks.values()]
    parts = np.split(layers.whole(), np.cumsum(counts)[:-1], axis=1)
    return {
        side: (replace(layers, blocks=[part].copy), Vertices({side: mask}))
        for (side, mask), part in zip(vertices.masks.items(), parts, strict=True)
    }


def _write_zarr(path: Path, stream: Stream) -> None:
    import zarr

    # Wide streams are cut across their channels too, so that some can be read without the rest.
    sample = (min(stream.width, 4096),) if stream.ndim == 2 else stream.shape[1:]
    rows = min(len(stream), stream.block, max(1, _CHUNK_VALUES // int(np.prod(sample))))
    clock: dict[str, Any] = {"rate": str(stream.rate), "start": str(stream.start)}
    array = zarr.create_array(
        path, shape=stream.shape, dtype=stream.dtype, chunks=(rows, *sample), attributes=clock
    )
    for first, last in spans(0, len(stream), stream.block // rows * rows):
        array[first:last] = stream.read(first, last)
