"""Streaming encoding and decoding models for fMRI and electrophysiology.

Every public name is here, and its module is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from calcarine.imports import public_names, refuse_hidden_packages

__version__ = "0.1.0"

refuse_hidden_packages()

if TYPE_CHECKING:
    from calcarine.api import *  # noqa: F403

_MODULES = public_names()
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'calcarine' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
