"""The values that every channel has, each with a name in words and a colour scale."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.reports.packing import Packed, pack_floats
from encoding.model import Model
from encoding.solvers.kernel.function import KernelFit
from encoding.solvers.ridge.solution import Solution
from streams.channels import Channels
from streams.io.tables.cells import MISSING

Maps = dict[str, NDArray[Any]]

_TITLES = {
    "r": "Held-out r",
    "r2": "Held-out R²",
    "cv_r2": "R² within the training runs",
    "r_low": "r, lower bound",
    "r_high": "r, upper bound",
    "r2_low": "R², lower bound",
    "r2_high": "R², upper bound",
    "p": "p-value",
    "q": "q-value",
    "cc_norm": "r over its noise ceiling",
    "penalty": "Penalty",
}
_PREFIXES = {
    "r2_": "Held-out R²",
    "r_": "Held-out r",
    "penalty_": "Penalty",
    "unique_": "Unique R²",
}
_ACCURACY = re.compile(r"(r2?|cv_r2|cc|unique|shared)(_.*)?", re.DOTALL)
_LOGARITHMIC = re.compile(r"p|q|penalty(_.*)?", re.DOTALL)


def training_scores(model: Model) -> Maps:
    fit = model.solution if isinstance(model.solution, Solution) else model.regressor
    return {"cv_r2": fit.cv_r2} if isinstance(fit, Solution | KernelFit) else {}


def penalties_of(model: Model) -> Maps:
    """One for each feature space, if they differ."""
    if not isinstance(model.solution, Solution):
        return {"penalty": model.regressor.alpha} if isinstance(model.regressor, KernelFit) else {}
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


def title_of(name: str, model: Model) -> str:
    for prefix, title in _PREFIXES.items():
        if name.startswith(prefix) and (rest := name.removeprefix(prefix)) in model.design.spaces:
            return f"{title}: {rest}"
    if order := re.fullmatch(r"(r2?)_(\d+)", name):
        return f"{_TITLES[order[1]]} at order {order[2]}"
    return _TITLES.get(name, name)


def pack_maps(maps: Mapping[str, NDArray[Any]], model: Model) -> tuple[list[Packed], Packed]:
    """The maps, and the colour tables that they name."""
    from encoding.cortex.drawing.colours import choose_scale

    packed, colours = [], {}
    for name, given in maps.items():
        values = np.asarray(given, float)
        if not len(finite := values[np.isfinite(values)]):
            continue
        log = bool(_LOGARITHMIC.fullmatch(name) and finite.min() > 0)
        if log:
            low, high = np.log10([finite.min(), finite.max()]).tolist()
            cmap = "viridis_r" if name in ("p", "q") else "viridis"
            scale = choose_scale(finite, cmap, low, max(high, low + 1), False, accuracy=False)
        else:
            accuracy = bool(_ACCURACY.fullmatch(name))
            scale = choose_scale(finite, None, None, None, False, accuracy=accuracy)
        colours[scale.cmap.name] = _table(scale.cmap)
        packed.append(
            {
                "name": name,
                "title": title_of(name, model),
                "values": pack_floats(values),
                "log": log,
                "limits": [scale.vmin, scale.vmax],
                "colours": scale.cmap.name,
                "plotted": name in ("r", "r2", "cv_r2") or name.startswith("penalty"),
                "channels": len(finite),
                "mean": float(finite.mean()),
                "quantiles": np.percentile(finite, [0, 50, 95, 100]).tolist(),
            }
        )
    signed = choose_scale(np.zeros(1), "RdBu_r", -1, 1, False, accuracy=False)
    return packed, {**colours, "RdBu_r": _table(signed.cmap)}


def _table(cmap: Any) -> list[list[int]]:
    return list(cmap(np.linspace(0, 1, 256), bytes=True)[:, :3].tolist())
