"""A map summarised by region."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.atlases import (
    Atlas,
    Chosen,
    Parcel,
    are_masks,
    atlas_and_choice,
    labelled,
    pick,
)
from encoding.cortex.drawing.opacity import Tested, is_significant, place_significant
from encoding.cortex.membership import Membership, reordered
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.registration import Registration
from encoding.cortex.surfaces.surface import SIDES, Surface
from encoding.cortex.values import (
    Placed,
    is_path,
    main_map,
    numbers,
    place,
    read_map,
)
from streams.channels import Channels
from streams.errors import InputError
from streams.geometry import Voxels
from streams.io.brain.masks import channels_in
from streams.storage.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

Group = tuple[tuple[str, ...], NDArray[Any]]
"""A row's keys, and the places that it holds."""


def roi_table(
    values: Any,
    surface: Surface | PathLike | None = None,
    *,
    transform: Registration = None,
    channels: Channels | None = None,
    rois: Chosen = True,
    atlas: Any = None,
    by_hemisphere: bool = False,
    significance: Any = None,
    fdr: float = 0.05,
    cyclic: bool = False,
    vmin: float | None = None,
    vmax: float | None = None,
) -> "pd.DataFrame":
    """One row a region: the `count` of voxels or vertices with a value, and its `mean`, `median`,
    `std`, `min` and `max`. With `significance`, also how many are `significant`.

    The arguments are those of `flatmap`. Each voxel counts once, and belongs to a region of the
    surface if most of the ribbon that crosses it does. Masks and label volumes of the map's own
    voxels or channels need no surface. `cyclic` values get only the `mean` and `std` on the circle,
    whose full turn is from `vmin` to `vmax`.
    """
    import pandas as pd

    atlas, chosen = atlas_and_choice(atlas, rois)
    if found := main_map(values):
        values, channels = found.values, found.channels if channels is None else channels
    given = values
    values, channels = _with_channels(values, channels)
    direct = None
    if surface is None and transform is None and not by_hemisphere:
        direct = _without_surface(values, channels, atlas, chosen)
    if direct:
        array, groups = direct
        flags = None if significance is None else _flags(significance, fdr, channels, len(array))
    else:
        cortex = open_surface("fsaverage5" if surface is None else surface)
        placed, flags = place(given, channels, cortex, transform), None
        parcels = pick(Atlas(atlas, cortex, channels, transform).parcels(), chosen, "the atlas")
        if not parcels:
            raise InputError(
                f"{cortex.name} has no regions of its own; pass atlas=, or masks as rois="
            )
        array = placed.values
        groups = list(_groups(parcels, Membership(cortex, placed.transform), by_hemisphere))
        if significance is not None:
            tested = place_significant(significance, fdr, channels, cortex, transform)
            flags = _same_places(tested, placed) == 1

    summarise, figures = _summary, ["mean", "median", "std", "min", "max"]
    if cyclic:
        summarise, figures = _circular_summary(array, vmin, vmax), ["mean", "std"]
    rows, present = [], np.isfinite(array)
    for keys, members in groups:
        inside = members[present[members]]
        row = dict(zip(("roi", "hemisphere"), keys, strict=False), count=len(inside))
        if len(inside):
            row |= summarise(array[inside].astype(float))
        rows.append(row if flags is None else row | {"significant": int(flags[inside].sum())})
    keys = ("roi", "hemisphere")[: 1 + by_hemisphere]
    columns = [*keys, "count", *figures]
    table = pd.DataFrame(rows, columns=columns + ["significant"] * (flags is not None))
    return table.set_index(list(keys))


def _summary(values: NDArray[np.float64]) -> dict[str, Any]:
    std = values.std(ddof=1) if len(values) > 1 else np.nan
    ends = {"min": values.min(), "max": values.max()}
    return {"mean": values.mean(), "median": np.median(values), "std": std, **ends}


def _circular_summary(angles: NDArray[Any], vmin: float | None, vmax: float | None) -> Any:
    from scipy import stats

    from encoding.cortex.drawing.colours import choose_scale

    scale = choose_scale(angles, None, vmin, vmax, True, accuracy=False)
    turn = {"low": scale.vmin, "high": scale.vmax}
    return lambda part: {"mean": stats.circmean(part, **turn), "std": stats.circstd(part, **turn)}


def _with_channels(values: Any, channels: Channels | None) -> tuple[Any, Channels | None]:
    """A file or a volume as values with their own channels. Anything else is left as it is."""
    if is_path(values):
        return read_map(values)
    is_volume = hasattr(values, "dataobj") and getattr(values, "affine", None) is not None
    if is_volume and values.ndim >= 3 and np.prod(values.shape[3:]) == 1:
        voxels = Voxels(np.ones(values.shape[:3], bool), values.affine)
        return numbers(values.dataobj, "the map").ravel(), voxels
    return values, channels


def _at_channels(other: Any, channels: Channels | None, what: str) -> NDArray[Any] | None:
    """The values that a volume has at the map's voxels. None unless both are of voxels."""
    if not isinstance(channels, Voxels):
        return None
    if isinstance(other, np.ndarray) and other.shape == channels.mask.shape:
        return numbers(other, what)[channels.mask]
    values, own = _with_channels(other, None)
    if not isinstance(own, Voxels):
        return None
    volume = reordered(values, own.grid, channels.grid)
    if volume is None:
        raise InputError(
            f"{what} is not on the grid of the map; resample it, or pass surface= and transform="
        )
    return np.asarray(volume[channels.mask.ravel()])


def _same_places(tested: Placed, placed: Placed) -> NDArray[Any]:
    own, wanted = tested.transform, placed.transform
    values = tested.values if own == wanted else None
    if values is None and own and wanted:
        values = reordered(tested.values, (own.shape, own.affine), (wanted.shape, wanted.affine))
    if values is None:
        raise InputError("significance= must be of the same voxels or vertices as the map")
    return values


def _without_surface(
    values: Any, channels: Channels | None, masks: Any, chosen: bool | Sequence[str]
) -> tuple[NDArray[Any], list[Group]] | None:
    """The values and each region's channels, if the regions are of the channels themselves."""
    if not hasattr(values, "ndim") or hasattr(values, "dataobj"):
        return None
    array, parcels = numbers(values, "the map"), []
    if channels is not None and array.ndim == 1 and len(array) != len(channels):
        raise InputError(f"the map has {len(array)} values for {len(channels)} channels")
    if not are_masks(masks):
        labels = _at_channels(masks, channels, "the atlas") if array.ndim == 1 else None
        if isinstance(masks, np.ndarray) and masks.shape == array.shape:
            labels = numbers(masks, "the atlas").ravel()
        if labels is None:
            return None
        parcels, masks = labelled(Placed(labels), {}), {}
    for name, mask in masks.items():
        if isinstance(mask, np.ndarray) and mask.shape == array.shape:
            flags = np.nan_to_num(mask)
        elif isinstance(channels, Voxels) and array.ndim == 1:
            flags = channels_in(mask, channels, "the map")
        else:
            return None
        parcels.append(Parcel(str(name), np.flatnonzero(flags)))
    return array.ravel(), [((p.name,), p.members) for p in pick(parcels, chosen, "the atlas")]


def _flags(test: Any, fdr: float, channels: Channels | None, count: int) -> NDArray[np.bool_]:
    q, own = (test.q, test.channels) if isinstance(test, Tested) else (test, None)
    if (at_voxels := _at_channels(q, channels, "significance=")) is not None:
        q = at_voxels
    elif is_path(q):
        q, own = read_map(q)
    q = numbers(q, "significance").ravel()
    if len(q) != count or (own and channels and channels.difference(own)):
        raise InputError("significance= must be of the same channels as the map")
    return is_significant(q, fdr)


def _groups(parcels: Sequence[Parcel], places: Membership, by_hemisphere: bool) -> Iterator[Group]:
    for parcel in parcels:
        if not by_hemisphere:
            yield (parcel.name,), places.of(parcel)
        for side in SIDES if by_hemisphere else ():
            yield (parcel.name, side), places.of(parcel, side)
