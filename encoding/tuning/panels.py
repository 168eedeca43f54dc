"""Figures with a panel for each of a few channels."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.model import Model
from streams.channels import Channels
from streams.errors import InputError, listed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_USUAL, _MOST, _COLUMNS = 12, 100, 4


def names_of(channels: Channels) -> list[str]:
    return [str(each) for each in channels.describe().get("name", range(len(channels)))]


def merit_of(model: Model, otherwise: NDArray[Any]) -> NDArray[np.float64]:
    """What channels are ranked by: their scores within the training runs, if there are any."""
    scores = model.solution.cv_r2
    return np.asarray(otherwise if scores is None or np.isnan(scores).all() else scores, float)


def chosen(channels: Channels, given: Any, merit: NDArray[Any], usual: int = _USUAL) -> list[int]:
    """The places of channels `given` by name or by position, or else of the best."""
    if given is None:
        best = np.argsort(-np.nan_to_num(merit, nan=-np.inf), kind="stable")[:usual]
        return [int(at) for at in best if np.isfinite(merit[at])] or [0]
    names, places = names_of(channels), []
    for each in [given] if np.ndim(given) == 0 else list(given):
        if each not in (names if isinstance(each, str) else range(len(names))):
            raise InputError(
                f"there is no channel {each!r}; give a position, or one of {listed(names)}"
            )
        places.append(names.index(each) if isinstance(each, str) else int(each))
    if not 0 < len(places) <= _MOST:
        raise InputError(f"a figure shows 1 to {_MOST} channels, not {len(places)}")
    return places


def panels(
    channels: Channels, places: list[int], rows_each: int = 1
) -> tuple["Figure", Iterator[tuple[int, list[Any]]]]:
    """A figure, and each channel's place with its axes, of which the first has its name."""
    from encoding.figures import PLAIN_TEXT, StandaloneFigure

    columns = min(len(places), _COLUMNS)
    rows, names = math.ceil(len(places) / columns), names_of(channels)
    size = (max(4.5, 3.0 * columns), 2.2 * rows * rows_each + 0.4)
    figure = StandaloneFigure(figsize=size, layout="constrained")
    grid, found = figure.add_gridspec(rows * rows_each, columns), []
    for number, place in enumerate(places):
        row, column = divmod(number, columns)
        axes = [figure.add_subplot(grid[row * rows_each + k, column]) for k in range(rows_each)]
        axes[0].set_title(names[place], fontsize="medium", **PLAIN_TEXT)
        found.append((place, axes))
    return figure, iter(found)
