"""The errors that users are meant to read."""

from collections.abc import Sequence
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line starts without NumPy
    import numpy as np
    from numpy.typing import NDArray


class InputError(ValueError):
    """Data or settings that cannot be used. The message says what, where, and what to do."""


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def first_true(flags: "NDArray[np.bool_]") -> int | None:
    """The place of the first flag that is set, for an error to point at."""
    return int(flags.argmax()) if flags.any() else None


def check_count(name: str, count: int, least: int) -> None:
    if not (isinstance(count, Integral) and count >= least):
        raise InputError(f"`{name}` must be a whole number of at least {least}, not {count!r}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs the `{extra}` extra: run `pip install '.[{extra}]'` in "
            f"calcarine's folder ({error})"
        ) from error
