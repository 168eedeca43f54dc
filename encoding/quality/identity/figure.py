"""The plot of a unit's fingerprint."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray

from encoding.figures import PLAIN_TEXT, StandaloneFigure

_FLAGGED = "#d1401f"


def draw(
    name: str,
    labels: list[str],
    same: NDArray[np.bool_],
    psths: NDArray[Any],
    rate: float,
    similarity: NDArray[Any],
    threshold: float,
) -> Figure:
    """Days that match are overlaid. Flagged days go beneath, where they hide nothing.

    `psths` is (days, bins), and `similarity` (days, 3): the lower bound, the value, the upper one.
    """
    days = np.arange(len(labels))
    height = max(3.0 if same.all() else 3.8, 1 + 0.2 * len(days))
    figure = StandaloneFigure(figsize=(9, height), dpi=150, layout="constrained")
    grid = figure.add_gridspec(1 if same.all() or not same.any() else 2, 2, width_ratios=(4, 1))
    top = bottom = figure.add_subplot(grid[0, 0])
    if grid.nrows == 2:
        bottom = figure.add_subplot(grid[1, 0], sharex=top, sharey=top)
        top.tick_params(labelbottom=False)
        top.set_title("Same cell", loc="left", fontsize=9)
    if not same.all():
        bottom.set_title("Flagged days", loc="left", fontsize=9, color=_FLAGGED)
    side = figure.add_subplot(grid[:, 1])
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(days)))
    colours[~same] = colormaps["YlOrRd"](np.linspace(0.85, 0.45, np.count_nonzero(~same)))
    times = (np.arange(psths.shape[1]) + 0.5) / rate
    for day in days:
        ax = top if same[day] else bottom
        ax.plot(times, psths[day], color=colours[day], linewidth=0.8)
        side.plot(similarity[day, ::2], (day, day), color=colours[day], linewidth=1.2)
        side.plot(similarity[day, 1], day, "o", color=colours[day], markersize=4)
    top.set(xlim=(0, len(times) / rate), ylabel="Spikes/s")
    bottom.set(xlabel="Time in the clip (s)", ylabel="Spikes/s")
    side.axvline(threshold, color="0.6", linestyle=":", linewidth=1)
    side.set_yticks(days, labels, **PLAIN_TEXT)
    side.set(xlim=(-0.6, 1.35), xticks=(0, 1), ylim=(len(days) - 0.5, -0.5), xlabel="Similarity")
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=8)
    title = f"Unit {name}: response to the same clip on {len(days)} days"
    figure.suptitle(title, fontsize=11, **PLAIN_TEXT)
    return figure
