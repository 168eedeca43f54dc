"""The tuning of the best channels, gathered a few at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.reports.filters import leading_directions, linear_filters, quadratic_filters
from calcarine.reports.packing import Packed, pack, pack_floats, pack_rows
from calcarine.reports.panels import Panel, Reducer
from encoding.model import Model
from streams.compute.devices import Device
from streams.compute.memory import memory_budget
from streams.sources import spans

_VALUES, _BYTES_AT_A_TIME = 4_000_000, 2**27


def tuning_of(
    model: Model, channels: NDArray[np.intp], score: NDArray[Any], resources: Mapping[str, Any]
) -> list[Packed]:
    """A group of panels for each feature space, and others for what a slope does not show."""
    if not len(channels) or not model.solution.has_slopes:
        return []
    spaces = model.design.spaces
    room = _VALUES // len(channels) // len(spaces)
    reducers = [Reducer(space, model.rate, room) for space in spaces.values()]
    budget = min(_BYTES_AT_A_TIME, memory_budget(resources.get("memory"), Device()) // 8)
    size = 8 * sum(band.n_lags * band.width for band in model.design.bands)
    pieces = []
    for first, last in spans(0, len(channels), max(1, budget // size)):
        filters = linear_filters(model, channels[first:last], resources)
        pieces.append([reduce(each) for reduce, each in zip(reducers, filters, strict=True)])
    groups = []
    for (name, space), parts in zip(spaces.items(), zip(*pieces, strict=True), strict=True):
        own = space.band.categorical or space.band.scaling == "none"
        note = "Weights" if model.solution.is_linear else "Slopes at the mean stimulus"
        note += f", for one {'unit' if own else 'standard deviation'} of a feature."
        groups.append(_group(name, note, channels, parts))

    ranked = channels[np.argsort(-score[channels], kind="stable")]
    curved, filters, values = quadratic_filters(model, ranked)
    for name, reduce, each in zip(spaces, reducers, filters, strict=True) if len(curved) else ():
        note = "The kernel's leading eigenvector. With either sign, this pattern"
        group = _group(f"{name}, second order", note, curved, [reduce(each)])
        groups.append({**group, "effects": ["excites" if v > 0 else "suppresses" for v in values]})
    leading, filters = leading_directions(model, ranked)
    for name, reduce, each in zip(spaces, reducers, filters, strict=True) if len(leading) else ():
        note = "The pattern along which the prediction changes most, whether up or down."
        groups.append(_group(f"{name}, leading direction", note, leading, [reduce(each)]))
    return groups


def _group(
    name: str, note: str, channels: NDArray[np.intp], parts: Sequence[list[Panel]]
) -> Packed:
    panels = [_joined(pieces) for pieces in zip(*parts, strict=True)]
    return {"name": name, "note": note, "channels": pack(channels, "int32"), "panels": panels}


def _joined(pieces: Sequence[Panel]) -> Packed:
    first, values = pieces[0], np.concatenate([each.values for each in pieces])
    packed = {"kind": first.kind, "title": first.title, **first.axes}
    packed["values"] = pack_rows(values) if first.kind == "images" else pack_floats(values)
    if first.picks is not None:
        picks = np.concatenate([np.asarray(each.picks) for each in pieces])
        used, places = np.unique(picks, return_inverse=True)
        packed |= {"labels": first.labels[used].tolist(), "picks": pack(places, "int32")}
    return packed
