"""The values that every channel has, each with a name in words and a colour scale."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.reports.packing import Packed, pack_floats
from encoding.model import Model
from encoding.results import Maps, Quantities, Quantity, quantity_named
from streams.channels import Channels
from streams.compute.devices import to_host
from streams.errors import InputError
from streams.io.tables.cells import MISSING

_PLOTTED = ("r", "r2", "cv_r2")


def training_scores(model: Model) -> Maps:
    return {} if model.solution.cv_r2 is None else {"cv_r2": model.cv_r2}


def penalties_of(model: Model) -> Maps:
    """One for each feature space, if they differ."""
    if model.solution.alpha is None:
        return {}
    if np.ptp(model.solution.band_weights, axis=1).any():
        with np.errstate(divide="ignore"):
            return {f"penalty_{name}": each for name, each in model.band_alphas.items()}
    return {"penalty": model.alpha}


def maps_in(columns: list[str], rows: Any, channels: Channels) -> Maps:
    """The numbers of a table that lists just these channels, as `scores.table` does."""
    if len(rows) != len(channels) or len(set(columns)) < len(columns):
        return {}
    described = {"channel": np.arange(len(channels)), **channels.describe()}
    if not described.keys() <= set(columns):
        return {}
    maps = {}
    for at, name in enumerate(columns):
        texts = [str(row[at]) for row in rows]
        if name in described:
            if texts != list(map(str, described[name].tolist())):
                return {}
            continue
        try:
            maps[name] = np.array(["nan" if t.casefold() in MISSING else t for t in texts], float)
        except ValueError:  # a column of text would be lost
            return {}
    return maps


def checked_map(name: str, values: Any, channels: Channels) -> NDArray[Any]:
    array = to_host(values)
    if array.shape != (len(channels),) or array.dtype.kind not in "biuf":
        raise InputError(
            f"the map {name!r} must hold a number for each of the {len(channels):,} "
            f"channels, but it is {array.dtype} of shape {array.shape}"
        )
    return array


def heading(name: str, quantity: Quantity | None) -> str:
    """A title's first word gets a capital, unless it is a symbol such as r, or a bare name."""
    label = name if quantity is None else quantity.label
    return label if label == name else re.sub("^[a-z](?=[a-z])", lambda at: at[0].upper(), label)


def pack_maps(maps: Maps, quantities: Quantities, model: Model) -> tuple[list[Packed], Packed]:
    """The maps, and the colour tables that they name. `quantities` has those from results."""
    from encoding.cortex.drawing.colours import choose_scale

    packed, colours = [], {}
    for name, given in maps.items():
        values = np.asarray(given, float)
        if not len(finite := values[np.isfinite(values)]):
            continue
        quantity = quantities.get(name) or quantity_named(name, model.design.spaces)
        log = bool(quantity.scale in ("log", "p") and finite.min() > 0)
        if log:
            low, high = np.log10([finite.min(), finite.max()]).tolist()
            cmap = "viridis_r" if quantity.scale == "p" else "viridis"
            scale = choose_scale(finite, cmap, low, max(high, low + 1), False, accuracy=False)
        else:
            accuracy = quantity.scale == "accuracy"
            scale = choose_scale(finite, None, None, None, False, accuracy=accuracy)
        colours[scale.cmap.name] = _table(scale.cmap)
        packed.append(
            {
                "name": name,
                "title": heading(name, quantity),
                "values": pack_floats(values),
                "log": log,
                "limits": [scale.vmin, scale.vmax],
                "colours": scale.cmap.name,
                "plotted": name in _PLOTTED or quantity.scale == "log",
                "channels": len(finite),
                "mean": float(finite.mean()),
                "quantiles": np.percentile(finite, [0, 50, 95, 100]).tolist(),
            }
        )
    signed = choose_scale(np.zeros(1), "RdBu_r", -1, 1, False, accuracy=False)
    return packed, {**colours, "RdBu_r": _table(signed.cmap)}


def _table(cmap: Any) -> list[list[int]]:
    return list(cmap(np.linspace(0, 1, 256), bytes=True)[:, :3].tolist())
