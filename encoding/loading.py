"""Opening a saved model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from encoding.features.base import FeatureSpace
from encoding.features.function.space import Function, with_function
from encoding.model import FORMAT, Model
from streams.errors import InputError
from streams.storage.archive import load_archive
from streams.storage.files import PathLike
from streams.storage.tags import MODULES


def load(
    path: PathLike,
    *,
    features: Mapping[str, Any] | None = None,
    regressor: Any = None,
    classes: Sequence[type] = (),
) -> Model:
    """Open a model that `Model.save` wrote. No code from it is run.

    Code is never stored, so what you wrote yourself is given again. Large arrays stay on disk, so
    leave the folder in place.

    Parameters
    ----------
    features : mapping
        By the feature space's name: its function, your own class of it, or the same kind of space
        if its word vectors or network have moved.
    regressor : class or instance
        Your own. The class of its predictor is found beside it. If its arguments are not plain
        data, and so were not saved, give an instance.
    classes : sequence of classes
        Any others of your own that the model holds.
    """
    inside = Path(path) / "model.zarr"  # as in the folder that `calcarine fit` writes
    given = own_classes(*(features or {}).values(), regressor, *classes)
    model: Model = load_archive(inside if inside.is_dir() else path, *FORMAT, given)
    if regressor is not None and (settings := model.solution.settings):
        fit = replace(model.solution, settings=settings.with_class(regressor))  # type: ignore[type-var]
        model = replace(model, solution=fit)
    return with_features(model, features or {}, path)


def own_classes(*given: Any) -> list[type]:
    return [each if isinstance(each, type) else type(each) for each in given if each is not None]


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
        return with_function(stored, given)
    if type(stored) in (given, type(given)) and type(stored).__module__ not in MODULES.values():
        return stored  # the user's own, which was opened with its class
    if type(given) is not type(stored) or not hasattr(stored, "moved_to"):
        raise InputError(
            f"{name} is a {type(stored).__name__}. `features` is for giving back a function, or a "
            "feature space of the same kind whose file or network has moved"
        )
    moved: FeatureSpace = stored.moved_to(given)
    return moved
