"""The plot of a unit's fingerprint."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from encoding.figures import PLAIN_TEXT, StandaloneFigure

if TYPE_CHECKING:
    from encoding.quality.identity.days import Fingerprints

_FLAGGED = "#d1401f"


def draw(prints: "Fingerprints", unit: int) -> Figure:
    """Days that match are overlaid. Flagged days go beneath, where they hide nothing."""
    days, same = np.arange(len(prints.days)), prints.same[:, unit]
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
    times = (np.arange(prints.psths.shape[1]) + 0.5) / prints.rate
    for day in days:
        ax = top if same[day] else bottom
        ax.plot(times, prints.psths[day, :, unit], color=colours[day], linewidth=0.8)
        bounds = (prints.low[day, unit], prints.high[day, unit])
        side.plot(bounds, (day, day), color=colours[day], linewidth=1.2)
        side.plot(prints.similarity[day, unit], day, "o", color=colours[day], markersize=4)
    top.set(xlim=(0, len(times) / prints.rate), ylabel="Spikes/s")
    bottom.set(xlabel="Time in the clip (s)", ylabel="Spikes/s")
    side.axvline(prints.threshold, color="0.6", linestyle=":", linewidth=1)
    verdicts = zip(prints.days, prints.verdict[:, unit], strict=True)
    side.set_yticks(days, [f"{day}: {verdict}" for day, verdict in verdicts], **PLAIN_TEXT)
    side.set(xlim=(-0.6, 1.35), xticks=(0, 1), ylim=(len(days) - 0.5, -0.5), xlabel="Similarity")
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=8)
    title = f"Unit {prints.names[unit]}: response to the same clip on {len(days)} days"
    figure.suptitle(title, fontsize=11, **PLAIN_TEXT)
    return figure
