"""The many forms that a map comes in, as one value a vertex or as a volume on a known grid."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surface import SIDES, Surface, Transform
from streams.channels import Channels
from streams.devices import to_host
from streams.errors import InputError
from streams.files import PathLike
from streams.geometry import Grayordinates, Vertices, Voxels, grid_difference
from streams.io.formats import open_scan


@runtime_checkable
class Scored(Protocol):
    """A correlation for each channel, as a model's scores have."""

    @property
    def r(self) -> Any: ...

    @property
    def channels(self) -> Channels | None: ...


@dataclass(frozen=True, eq=False)
class Placed:
    """One value a vertex or, with a transform, one a voxel of its grid in C order."""

    values: NDArray[Any]
    transform: Transform | None = None


def place(
    values: Any, channels: Channels | None, surface: Surface, transform: str | None
) -> Placed:
    """Check that a map belongs on `surface`, and put it in the order that the samplers take."""
    if isinstance(values, Scored):
        values, channels = values.r, values.channels if channels is None else channels
    name = "the map"
    if _is_path(values):
        name, (values, channels) = str(values), _read(values)
    if hasattr(values, "darrays"):
        values = {_side_of(values): values}
    elif hasattr(values, "dataobj"):
        if not hasattr(values, "affine"):
            raise InputError(f"{name} is not a volume; pass its path, or values and channels=")
        volume = _numbers(values.dataobj, name)
        return _volume(volume, values.affine, surface.transform(transform), name)
    elif isinstance(values, tuple | list) and len(values) == 2 and not _is_number(values[0]):
        values = dict(zip(SIDES, values, strict=True))
    if isinstance(values, Mapping):
        return _hemispheres(values, surface, name)

    array = _numbers(values, name)
    if array.ndim >= 3:
        return _volume(array, None, surface.transform(transform), name)
    if array.ndim != 1:
        raise InputError(
            f"the map has shape {array.shape}; a flatmap shows one value a vertex, or a 3-D volume"
        )
    if channels is not None and len(array) != len(channels):
        raise InputError(f"the map has {len(array)} values for {len(channels)} channels")
    if isinstance(channels, Grayordinates):
        array, channels = channels.cortex(array)
    if isinstance(channels, Voxels):
        grid = surface.transform(transform)
        return _volume(channels.unmask(array), channels.affine, grid, name)
    if isinstance(channels, Vertices):
        return _hemispheres(channels.unmask(array), surface, name)
    left, right = surface.counts()
    if len(array) != left + right:
        raise InputError(
            f"the map has {len(array)} values, but {surface.name} has {left} + {right} vertices; "
            'pass channels= for masked data, or {"left": values} for one hemisphere'
        )
    return Placed(array)


def _is_path(value: Any) -> bool:
    return isinstance(value, str) or hasattr(value, "__fspath__")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def _read(path: PathLike) -> tuple[NDArray[Any], Channels]:
    scan = open_scan(path, "map")
    if scan.length != 1:
        raise InputError(f"{path} holds {scan.length} maps, but a flatmap shows a single one")
    everything = np.ones(scan.shape, bool)
    return scan.read(0, 1, everything)[0], scan.channels(everything)


def _numbers(values: Any, name: str) -> NDArray[Any]:
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = to_host(values)
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"the values of {name} cannot be read ({error})") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _side_of(image: Any) -> str:
    """The hemisphere that a GIFTI image's header names."""
    for holder in (image, *image.darrays):
        side = holder.meta.get("AnatomicalStructurePrimary", "").lower().removeprefix("cortex")
        if side in SIDES:
            return str(side)
    return "unknown"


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
        if _is_path(part):
            what, (part, channels) = str(part), _read(part)
            if not isinstance(channels, Vertices) or not set(channels.masks) <= {side, "unknown"}:
                raise InputError(f"{what} is given as the {side} hemisphere, but is not one")
        part = _numbers(part.agg_data() if hasattr(part, "darrays") else part, what).squeeze()
        if part.shape != (count,):
            raise InputError(
                f"{what} has values of shape {part.shape}, but {surface.name} takes one for each "
                f"of its {count} {side} vertices; are they from another surface?"
            )
        parts.append(part)
    return Placed(np.concatenate(parts))


def _volume(volume: NDArray[Any], affine: Any, grid: Transform, name: str) -> Placed:
    """Without an affine, a volume is taken to have the axes of the transform's reference image."""
    from nibabel import orientations

    if volume.ndim < 3 or volume.size != np.prod(volume.shape[:3]):
        raise InputError(f"{name} has shape {volume.shape}; a flatmap shows a single 3-D volume")
    volume = volume.reshape(volume.shape[:3])
    if affine is not None:
        order = orientations.io_orientation(np.linalg.solve(grid.affine, affine))
        if np.isfinite(order).all():
            affine = affine @ orientations.inv_ornt_aff(order, volume.shape)
            volume = orientations.apply_orientation(volume, order)
    given = (volume.shape, grid.affine if affine is None else affine)
    if difference := grid_difference((grid.shape, grid.affine), given):
        advice = "Name the transform that was made for this scan"
        if affine is None and volume.shape[::-1] == grid.shape:
            advice = "Pass volume.T if it is in pycortex's z-y-x order"
        raise InputError(f"{name} is not on the grid of {grid.name}: it has {difference}. {advice}")
    return Placed(volume.ravel(), grid)
