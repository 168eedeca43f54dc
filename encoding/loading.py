"""Opening a saved model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from encoding.features.base import FeatureSpace
from encoding.features.function.space import Function
from encoding.model import FORMAT, Model
from streams.errors import InputError
from streams.storage.archive import load_archive
from streams.storage.files import PathLike


def load(path: PathLike, *, features: Mapping[str, Any] | None = None) -> Model:
    """Open a model that `Model.save` wrote. No code from it is run.

    Code is never stored, so a feature space made from a function needs that function again:
    `features={name: function}`. One whose word vectors or network have moved is given anew in the
    same way. Large arrays stay on disk, so leave the folder in place.
    """
    inside = Path(path) / "model.zarr"  # as in the folder that `calcarine fit` writes
    model: Model = load_archive(inside if inside.is_dir() else path, *FORMAT)
    return with_features(model, features or {}, path)


def with_features(model: Model, features: Mapping[str, Any], path: PathLike) -> Model:
    spaces = dict(model.design.spaces)
    for name, given in features.items():
        if name not in spaces:
            raise InputError(f"{path}: the feature spaces are {list(spaces)}, not {name!r}")
        space = restored_space(spaces[name].features, given, f"{path}: {name!r}")
        spaces[name] = replace(spaces[name], features=space)
    return replace(model, design=replace(model.design, spaces=spaces))


def restored_space(stored: FeatureSpace, given: Any, name: str) -> FeatureSpace:
    """A saved feature space, with the code or the file that was not saved with it."""
    if isinstance(stored, Function):
        return stored.with_function(given)
    if type(given) is not type(stored) or not hasattr(stored, "moved_to"):
        raise InputError(
            f"{name} is a {type(stored).__name__}. `features` is for giving back a function, or a "
            "feature space of the same kind whose file or network has moved"
        )
    moved: FeatureSpace = stored.moved_to(given)
    return moved
