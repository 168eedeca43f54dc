"""Families of overlapping bumps on the interval from 0 to 1."""

import math
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError

Shape = Literal["spline", "raised_cosine", "log_cosine", "circular"]

STRETCH = 50.0
"""Log cosines are evenly spaced in log(1 + STRETCH x)."""


def check_family(shape: Any, n: Any) -> None:
    if shape not in get_args(Shape):
        raise InputError(f"shape must be one of {get_args(Shape)}, not {shape!r}")
    fewest = 4 if shape in ("spline", "circular") else 2
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < fewest:
        raise InputError(f"a {shape} basis needs a whole number n of {fewest} or more, not {n!r}")


def bumps(shape: Shape, n: int, x: NDArray[Any], stretch: float = STRETCH) -> NDArray[np.float64]:
    """(len(x), n) values of `n` functions. Beyond 0 and 1 they hold still, or wrap if circular.

    - "spline": cubic B-splines with even knots, which sum to one.
    - "circular": the same, with 1 joined to 0.
    - "raised_cosine": ½ + ½ cos(π d / 2) where |d| < 2, and d counts spacings from the centre.
      The first centre is at 0 and the last at 1.
    - "log_cosine": raised cosines of log(1 + stretch x), narrow at 0 and wide at 1.

    NaN gives a row of NaN.
    """
    x = np.where(np.isfinite(x), x, np.nan).astype(np.float64)[:, None]
    if shape == "circular":
        return _cubic((x * n - np.arange(n) + n / 2) % n - n / 2)
    x = np.clip(x, 0, 1)
    if shape == "spline":
        return _cubic(x * (n - 3) + 1 - np.arange(n))
    if shape == "log_cosine":
        x = np.log1p(stretch * x) / math.log1p(stretch)
    distance = np.clip(x * (n - 1) - np.arange(n), -2, 2)
    return np.asarray(0.5 + 0.5 * np.cos(np.pi / 2 * distance))


def _cubic(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    """The cubic B-spline on whole-number knots, centred on zero."""
    far, near = (np.maximum(reach - np.abs(distance), 0) for reach in (2, 1))
    return np.asarray((far * far * far - 4 * near * near * near) / 6)


def over_lags(shape: Shape, n: int, n_lags: int) -> NDArray[np.float64]:
    """(n_lags, n) functions of consecutive lags. With no more lags than `n`, one for each lag.

    Log cosines are stretched less where they would otherwise be closer than one lag.
    """
    if n_lags <= n:
        return np.eye(n_lags)
    stretch = STRETCH
    while stretch > 1e-3 and ((1 + stretch) ** (1 / (n - 1)) - 1) / stretch * (n_lags - 1) < 1:
        stretch *= 0.9
    x = np.linspace(0, 1, n_lags, endpoint=shape != "circular")
    return bumps(shape, n, x, stretch)
