"""Objects as plain data: JSON and arrays, never code.

Saved models, checkpoints and cache keys all go through here. The tag of a storable class and the
names of its fields are part of the stored format.
"""

import dataclasses
from collections.abc import Callable, Mapping
from fractions import Fraction
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from streams.errors import InputError
from streams.storage.tags import MODULES

T = TypeVar("T")

_CLASSES: dict[str, type] = {}


def storable(tag: str) -> Callable[[type[T]], type[T]]:
    """Let a dataclass be stored under `tag`, which `streams.storage.tags` must list.

    A field with `metadata={"stored": False}` is left out, and so must have a default.
    """

    def register(cls: type[T]) -> type[T]:
        _CLASSES[tag] = cls
        return cls

    return register


def encode(value: Any, put_array: Callable[[Any], Any]) -> Any:
    """`value` as JSON-ready data. Each array is replaced by what `put_array` returns for it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Fraction):
        return {"fraction": str(value)}
    if isinstance(value, list):
        return [encode(item, put_array) for item in value]
    if isinstance(value, tuple | range):
        return {"tuple": encode(list(value), put_array)}
    if isinstance(value, Mapping):
        return {"items": [encode([key, item], put_array) for key, item in value.items()]}
    for tag, cls in _CLASSES.items():
        if type(value) is cls:
            names = [f.name for f in dataclasses.fields(cls) if f.metadata.get("stored", True)]
            fields = {name: encode(getattr(value, name), put_array) for name in names}
            return {"type": tag, "fields": fields}
    if isinstance(value, np.ndarray) and value.dtype.kind in "UOT":
        return {"texts": encode(value.tolist(), put_array)}
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return {"array": put_array(value)}
    raise InputError(f"a {type(value).__name__} cannot be stored: only plain data can")


def decode(data: Any, get_array: Callable[[Any], Any]) -> Any:
    """The inverse of `encode`."""
    match data:
        case list():
            return [decode(item, get_array) for item in data]
        case {"float": text}:
            return float(text)
        case {"fraction": text}:
            return Fraction(text)
        case {"tuple": items}:
            return tuple(decode(items, get_array))
        case {"items": items}:
            return dict(decode(items, get_array))
        case {"texts": items}:
            return np.array(decode(items, get_array))
        case {"array": reference}:
            return get_array(reference)
        case {"type": tag, "fields": fields}:
            if tag not in _CLASSES and tag in MODULES:
                import_module(MODULES[tag])
            if tag not in _CLASSES:
                raise InputError(f"it holds a {tag!r}, which this calcarine does not know")
            return _CLASSES[tag](**{key: decode(item, get_array) for key, item in fields.items()})
    return data
