"""The many forms that a map comes in, as one value a vertex or as a volume on a known grid."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.freesurfer import holds_vertex_values, read_vertex_values
from encoding.cortex.surfaces.registration import Registration, register
from encoding.cortex.surfaces.surface import SIDES, Surface, Transform, side_in_header
from encoding.results import STANDARD, Quantity, Result
from streams.channels import Channels
from streams.compute.devices import to_host
from streams.errors import InputError
from streams.geometry import Geometry, Grayordinates, Vertices, Voxels
from streams.io.brain.cifti import cifti_channels
from streams.io.brain.formats import open_scan
from streams.io.brain.scans import side_in_name
from streams.storage.files import PathLike


@runtime_checkable
class HasCorrelations(Protocol):
    """Correlations from elsewhere, which are drawn as a model's scores are."""

    @property
    def r(self) -> Any: ...

    @property
    def channels(self) -> Channels | None: ...


class MainMap(NamedTuple):
    """What a flatmap draws of a result."""

    values: Any
    channels: Channels | None
    quantity: Quantity


def main_map(result: Any) -> MainMap | None:
    """None for what is no result, such as an array or a file."""
    if isinstance(result, Result):
        if (name := result.main_map) is None:
            raise InputError(f"a {type(result).__name__} has no map to draw; see its table or plot")
        quantity = result.quantities.get(name, Quantity(name))
        return MainMap(result.maps[name], result.channels, quantity)
    if isinstance(result, HasCorrelations):
        return MainMap(result.r, result.channels, STANDARD["r"])
    return None


def is_accuracy(values: Any) -> bool:
    return (found := main_map(values)) is not None and found.quantity.scale == "accuracy"


@dataclass(frozen=True, eq=False)
class Placed:
    """One value a vertex or, with a transform, one a voxel of its grid in C order."""

    values: NDArray[Any]
    transform: Transform | None = None


def place(
    values: Any, channels: Channels | None, surface: Surface, transform: Registration
) -> Placed:
    """Check that a map belongs on `surface`, and put it in the order that the samplers take."""
    if found := main_map(values):
        values, channels = found.values, found.channels if channels is None else channels
    name = "the map"
    if is_path(values):
        name, (values, channels) = str(values), read_map(values)
    if hasattr(values, "nifti_header"):
        channels = cifti_channels(values.header.matrix, name)
        values = numbers(values.dataobj, name).squeeze()
    if hasattr(values, "darrays"):
        values = {side_in_header(values): values}
    elif hasattr(values, "dataobj"):
        if not hasattr(values, "affine"):
            raise InputError(f"{name} is not a volume; pass its path, or values and channels=")
        volume = numbers(values.dataobj, name)
        header = getattr(values, "header", {})
        coded = header.get("sform_code", 1) or header.get("qform_code", 1)
        if values.affine is not None and not coded:
            _refuse_unoriented(name, surface, transform)
        return _volume(volume, values.affine, surface, transform, name)
    elif isinstance(values, tuple | list) and len(values) == 2 and not _is_number(values[0]):
        values = dict(zip(SIDES, values, strict=True))
    if isinstance(values, Mapping):
        return _hemispheres(values, surface, name)

    array = numbers(values, name)
    if array.ndim == 2 and 1 in array.shape:  # a column or a row
        array = array.ravel()
    if array.ndim >= 3:
        return _volume(array, None, surface, transform, name)
    if array.ndim != 1:
        raise InputError(
            f"the map has shape {array.shape}; a flatmap shows one value a vertex, or a 3-D volume"
        )
    if channels is not None and len(array) != len(channels):
        raise InputError(f"the map has {len(array)} values for {len(channels)} channels")
    if isinstance(channels, Grayordinates):
        array, channels = channels.cortex(array)
    if isinstance(channels, Voxels):
        if not channels.space:
            _refuse_unoriented(name, surface, transform)
        return _volume(channels.unmask(array), channels.affine, surface, transform, name)
    if isinstance(channels, Vertices):
        return _hemispheres(channels.unmask(array), surface, name)
    left, right = surface.counts()
    if len(array) != left + right:
        raise InputError(
            f"the map has {len(array)} values, but {surface.name} has {left} + {right} vertices; "
            'pass channels= for masked data, or {"left": values} for one hemisphere'
        )
    return Placed(array)


def place_beside(
    values: Any, channels: Channels | None, surface: Surface, transform: Registration
) -> Placed:
    """Place a mask or the like, which need not be of the `channels` that the main map is of."""
    if isinstance(getattr(values, "channels", None), Geometry):
        channels = None
    elif channels is not None and getattr(values, "ndim", 0) == 1 and len(values) != len(channels):
        channels = None if len(values) == sum(surface.counts()) else channels
    return place(values, channels, surface, transform)


def is_path(value: Any) -> bool:
    return isinstance(value, str) or hasattr(value, "__fspath__")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def read_map(path: PathLike) -> tuple[NDArray[Any], Channels]:
    if holds_vertex_values(file := Path(path).expanduser()):
        values = read_vertex_values(file)
        return values, Vertices({side_in_name(file): np.ones(len(values), bool)})
    scan = open_scan(path, "map")
    if scan.length != 1:
        raise InputError(f"{path} holds {scan.length} maps, but a flatmap shows a single one")
    everything = np.ones(scan.shape, bool)
    return scan.read(0, 1, everything)[0], scan.channels(everything)


def numbers(values: Any, name: str) -> NDArray[Any]:
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = to_host(values)
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"the values of {name} cannot be read ({error})") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _refuse_unoriented(name: str, surface: Surface, transform: Registration) -> None:
    """nibabel makes up an affine for a header that has none, and it may be the mirror image."""
    if transform is None or (isinstance(transform, str) and transform in surface.transforms()):
        return
    raise InputError(
        f"{name} does not say where its voxels are, or which side is left: its NIfTI file's "
        "sform_code and qform_code are both 0. Save that with the affine of its scan"
    )


def _hemispheres(given: Mapping[str, Any], surface: Surface, name: str) -> Placed:
    if list(given) == ["unknown"]:
        if np.shape(given["unknown"]) != (sum(surface.counts()),):
            raise InputError(
                f'{name} does not say which hemisphere it is; pass {{"left": ..., "right": ...}}'
            )
        return place(given["unknown"], None, surface, None)
    if not given or not set(given) <= set(SIDES):
        raise InputError(f'hemispheres are "left" and "right", not {list(given)}')
    parts = []
    for side, count in zip(SIDES, surface.counts(), strict=True):
        part, what = given.get(side, np.full(count, np.nan, np.float32)), f"the {side} of {name}"
        if is_path(part):
            what, (part, channels) = str(part), read_map(part)
            if not isinstance(channels, Vertices) or not set(channels.masks) <= {side, "unknown"}:
                raise InputError(f"{what} is given as the {side} hemisphere, but is not one")
        if hasattr(part, "darrays") and side_in_header(part) not in (side, "unknown"):
            raise InputError(f"{what} is given as the {side} hemisphere, but is not one")
        if not count:  # the surface lacks this hemisphere
            continue
        part = numbers(part.agg_data() if hasattr(part, "darrays") else part, what).squeeze()
        if part.shape != (count,):
            raise InputError(
                f"{what} has values of shape {part.shape}, but {surface.name} takes one for each "
                f"of its {count} {side} vertices; are they from another surface?"
            )
        parts.append(part)
    return Placed(np.concatenate(parts))


def _volume(
    volume: NDArray[Any], affine: Any, surface: Surface, transform: Registration, name: str
) -> Placed:
    volume, grid = register(volume, affine, surface, transform, name)
    return Placed(volume.ravel(), grid)
