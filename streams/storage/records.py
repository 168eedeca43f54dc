"""Objects as plain data: JSON and arrays, never code.

Saved models, checkpoints and cache keys all go through here. The tag of a storable class and the
names of its fields are part of the stored format.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from streams.errors import InputError
from streams.storage.tags import MODULES

T = TypeVar("T")

_CLASSES: dict[str, type] = {}


class Extensible:
    """A base that users may subclass. Their attributes can be saved, but not their code."""


def storable(tag: str) -> Callable[[type[T]], type[T]]:
    """Let a dataclass be stored under `tag`, which `streams.storage.tags` must list.

    A field with `metadata={"stored": False}` is left out, and so must have a default.
    """

    def register(cls: type[T]) -> type[T]:
        _CLASSES[tag] = cls
        return cls

    return register


def encode(value: Any, put_array: Callable[[Any], Any], own: bool = False) -> Any:
    """`value` as JSON-ready data. Each array is replaced by what `put_array` returns for it.

    A user's `own` classes can be saved, but make no cache key, which would miss their code.
    """
    inner = partial(encode, put_array=put_array, own=own)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Fraction):
        return {"fraction": str(value)}
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, tuple | range):
        return {"tuple": inner(list(value))}
    if isinstance(value, Mapping):
        return {"items": [inner([key, item]) for key, item in value.items()]}
    for tag, cls in _CLASSES.items():
        if type(value) is cls:
            names = [f.name for f in dataclasses.fields(cls) if f.metadata.get("stored", True)]
            fields = {name: inner(getattr(value, name)) for name in names}
            return {"type": tag, "fields": fields}
    if own and isinstance(value, Extensible):
        skipped = {f.name for f in _fields(value) if not f.metadata.get("stored", True)}
        state = {f.name: getattr(value, f.name) for f in _fields(value)} | vars(value)
        fields = {name: inner(each) for name, each in state.items() if name not in skipped}
        return {"own": type(value).__qualname__, "fields": fields}
    if isinstance(value, np.ndarray) and value.dtype.kind in "UOT":
        return {"texts": inner(value.tolist())}
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return {"array": put_array(value)}
    raise InputError(f"a {type(value).__name__} cannot be stored: only plain data can")


def _fields(value: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()


def _own_class(name: str, classes: Sequence[type]) -> type:
    """One that was given, or that is defined beside one."""
    beside = (getattr(sys.modules.get(each.__module__), name, None) for each in classes)
    for each in (*classes, *beside):
        named = isinstance(each, type) and each.__name__ == name.rpartition(".")[2]
        if each and named and issubclass(each, Extensible):
            return each
    raise InputError(
        f"it holds your own {name}, whose code is never saved; give the class back, as in "
        "cal.load(path, features={name: Space}, regressor=Regressor) or `classes=[...]`"
    )


def decode(data: Any, get_array: Callable[[Any], Any], classes: Sequence[type] = ()) -> Any:
    """The inverse of `encode`, given any `classes` of the user's own."""
    inner = partial(decode, get_array=get_array, classes=classes)
    match data:
        case list():
            return [inner(item) for item in data]
        case {"float": text}:
            return float(text)
        case {"fraction": text}:
            return Fraction(text)
        case {"tuple": items}:
            return tuple(inner(items))
        case {"items": items}:
            return dict(inner(items))
        case {"texts": items}:
            return np.array(inner(items))
        case {"array": reference}:
            return get_array(reference)
        case {"own": name, "fields": fields}:
            kind = _own_class(name, classes)
            value = object.__new__(kind)  # type: ignore[var-annotated]
            for key, item in fields.items():  # whole arrays, as the class's code expects
                whole = decode(item, lambda each: np.asarray(get_array(each)), classes)
                object.__setattr__(value, key, whole)
            return value
        case {"type": tag, "fields": fields}:
            if tag not in _CLASSES and tag in MODULES:
                import_module(MODULES[tag])
            if tag not in _CLASSES:
                raise InputError(f"it holds a {tag!r}, which this calcarine does not know")
            return _CLASSES[tag](**{key: inner(item) for key, item in fields.items()})
    return data
