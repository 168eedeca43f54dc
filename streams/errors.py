"""The errors that users are meant to read."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Data or settings that cannot be used. The message says what, where, and what to do."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs the `{extra}` extra: run `pip install '.[{extra}]'` in "
            f"calcarine's folder ({error})"
        ) from error
