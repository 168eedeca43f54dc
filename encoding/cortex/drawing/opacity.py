"""How solid each place is drawn: as the user says, or by its significance."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.registration import Registration
from encoding.cortex.surfaces.surface import Surface
from encoding.cortex.values import Placed, main_map, place_beside
from streams.channels import Channels
from streams.errors import InputError
from streams.geometry import Geometry

# What falls short of significance must not pass for significant.
_MOST_IF_NOT_SIGNIFICANT = 0.5


@runtime_checkable
class Tested(Protocol):
    """A q-value for each channel, as the result of a permutation test has."""

    @property
    def q(self) -> Any: ...

    @property
    def channels(self) -> Channels | None: ...


def place_significant(
    test: Any, fdr: float, channels: Channels | None, surface: Surface, transform: Registration
) -> Placed:
    """1 where a test or a map of q-values is significant, 0 where not, and NaN where untested."""
    q = _place_q(test, fdr, channels, surface, transform)
    return Placed(np.where(np.isnan(q.values), np.nan, is_significant(q.values, fdr)), q.transform)


def is_significant(q: NDArray[Any], fdr: float) -> NDArray[np.bool_]:
    _check_fdr(fdr)
    if q.dtype == bool:
        raise InputError("significance= takes a test or its q-values; pass flags as alpha=")
    _check_fractions(q, "a q-value")
    return q <= fdr


def place_alpha(
    alpha: Any, fdr: float, channels: Channels | None, surface: Surface, transform: Registration
) -> Placed:
    """A map of opacities. Those of a test fall with the square of log q, once q passes `fdr`."""
    if isinstance(alpha, Tested):
        q = _place_q(alpha, fdr, channels, surface, transform)
        faded = _MOST_IF_NOT_SIGNIFICANT * (np.log(np.maximum(q.values, fdr)) / np.log(fdr)) ** 2
        return Placed(np.where(q.values <= fdr, 1, faded), q.transform)
    placed = place_beside(alpha, channels, surface, transform)
    _check_fractions(placed.values, "alpha")
    return placed


def uniform_alpha(alpha: float) -> NDArray[np.float32]:
    if np.isnan(alpha):
        raise InputError("alpha must lie between 0 and 1, but is NaN")
    opacity = np.array([alpha], np.float32)
    _check_fractions(opacity, "alpha")
    return opacity


def _place_q(
    test: Any, fdr: float, channels: Channels | None, surface: Surface, transform: Registration
) -> Placed:
    _check_fdr(fdr)
    if isinstance(test, int | float):
        raise InputError(f"significance= takes a test or its q-values; pass {test:g} as fdr=")
    if isinstance(test, Tested):
        own = test.channels if isinstance(test.channels, Geometry) else channels
        return place_beside(test.q, own, surface, transform)
    if main_map(test):
        raise InputError("significance= takes the result of permutation_test, not scores")
    return place_beside(test, channels, surface, transform)


def _check_fdr(fdr: float) -> None:
    if not 0 < fdr < 1:
        raise InputError(f"fdr must lie between 0 and 1, not {fdr!r}")


def _check_fractions(values: NDArray[Any], what: str) -> None:
    if len(outside := values[(values < 0) | (values > 1)]):
        raise InputError(f"{what} must lie between 0 and 1, but holds {outside[0]:g}")
