"""Opening a saved model."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import encoding.features
import encoding.solvers
from encoding.features.function import Function
from encoding.model import FORMAT, Model
from streams.archive import load_archive
from streams.errors import InputError
from streams.files import PathLike


def import_stored_classes() -> None:
    """Importing a class is what lets it be read back."""
    import_module("streams.geometry")
    for package in (encoding.features, encoding.solvers):
        for module in pkgutil.iter_modules(package.__path__):
            import_module(f"{package.__name__}.{module.name}")


def load(path: PathLike, *, features: Mapping[str, Callable[..., Any]] | None = None) -> Model:
    """Open a model that `Model.save` wrote. No code from it is run.

    Code is never stored, so a feature space made from a function needs that function again:
    `features={name: function}`. Large arrays stay on disk, so leave the folder in place.
    """
    import_stored_classes()
    inside = Path(path) / "model.zarr"  # as in the folder that `calcarine fit` writes
    model: Model = load_archive(inside if inside.is_dir() else path, *FORMAT)
    spaces = dict(model.design.spaces)
    for name, function in (features or {}).items():
        stored = spaces[name].features if name in spaces else None
        if not isinstance(stored, Function):
            made = [key for key, space in spaces.items() if isinstance(space.features, Function)]
            raise InputError(
                f"{path}: the feature spaces made from functions are {made}, not {name!r}"
            )
        spaces[name] = replace(spaces[name], features=stored.with_function(function))
    return replace(model, design=replace(model.design, spaces=spaces))
