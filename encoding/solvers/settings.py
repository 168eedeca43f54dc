"""A regressor as plain data, so that a saved model can be fitted again."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import numpy as np

from streams.errors import InputError
from streams.storage.records import encode, storable

OURS = {
    "RidgeCV": "encoding.solvers.ridge.estimators",
    "BandedRidgeCV": "encoding.solvers.ridge.estimators",
    "KernelRidgeCV": "encoding.solvers.kernel.estimator",
    "PoissonGLM": "encoding.solvers.glm.estimator",
    "GaussianReadout": "encoding.solvers.readout.engine",
    "BoostedVolterra": "encoding.solvers.volterra.estimator",
}
"""Each regressor's name in saved models, and the module that defines it today."""

_RESOURCES = ("device", "memory")


def is_ours(kind: type) -> bool:
    """Whether a regressor's class ships with calcarine."""
    return OURS.get(kind.__name__) == kind.__module__


@storable("regressor settings")
@dataclass(frozen=True, eq=False)
class RegressorSettings:
    """A class and its arguments. Where it ran is no part of them.

    Attributes
    ----------
    source : "calcarine", a module of scikit-learn, or "" for any other class.
    values : None if they are not plain data, and so were not saved.
    default : Whether it is what an Encoder takes when it is given none.
    """

    name: str
    source: str
    values: dict[str, Any] | None
    default: bool = False
    given: Any = field(default=None, repr=False, metadata={"stored": False})
    """The class and the arguments as they were given, until it is saved."""

    @classmethod
    def of(cls, kind: type, values: Mapping[str, Any]) -> "RegressorSettings":
        module = kind.__module__
        source = "calcarine" if is_ours(kind) else ""
        source = module if module.startswith("sklearn.") else source
        kept = {name: _unshared(each) for name, each in values.items() if name not in _RESOURCES}
        plain: dict[str, Any] | None = {name: _as_data(each) for name, each in kept.items()}
        try:
            encode(plain, lambda array: None)
        except InputError:
            plain = None
        return cls(kind.__name__, source, plain, given=(kind, kept))

    @property
    def is_lost(self) -> bool:
        """Whether its arguments were not saved, and no instance was given back."""
        return self.values is None and self.given is None

    def with_class(self, given: Any) -> "RegressorSettings":
        """With a user's class back or, if the arguments were not saved, an instance of it."""
        kind = given if isinstance(given, type) else type(given)
        if self.name not in (each.__name__ for each in kind.__mro__):
            raise InputError(f"the model was fitted by a {self.name}, not a {kind.__name__}")
        if self.values is None:
            return self if given is kind else replace(self, given=given)
        return self if self.source else replace(self, given=(kind, None))

    def make(self) -> Any:
        """An unfitted regressor."""
        if not isinstance(self.given, tuple | None):
            return self.given
        kind, values = self.given or (self._known_class(), None)
        if values is None and self.values is not None:
            values = {
                k: v.make() if isinstance(v, type(self)) else v for k, v in self.values.items()
            }
        if kind is None or values is None:
            raise InputError(
                f"the model does not keep {'the settings' if kind else 'the code'} of its "
                f"{self.name}; give an instance back with cal.load(path, regressor=...), or as "
                "Decoder(model, regressor=...)"
            )
        return kind(**values)

    def _known_class(self) -> type | None:
        """A file can name only our own regressors, and scikit-learn's."""
        if self.source == "calcarine" and self.name in OURS:
            return getattr(import_module(OURS[self.name]), self.name)
        if self.source.startswith("sklearn.") and "__" not in self.source:
            from sklearn.utils import all_estimators

            return dict(all_estimators()).get(self.name)
        return None


def _unshared(value: Any) -> Any:
    return copy(value) if isinstance(value, np.ndarray | list | dict) else value


def _as_data(value: Any) -> Any:
    if hasattr(value, "get_params") and not isinstance(value, type):
        return RegressorSettings.of(type(value), value.get_params(deep=False))
    return np.array(value) if hasattr(value, "to_numpy") else value  # as a table's column is
