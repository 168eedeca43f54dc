"""A timeline of decoded against true labels."""

from textwrap import fill, shorten

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from encoding.figures import PLAIN_TEXT, StandaloneFigure
from streams.errors import InputError
from streams.stream import Stream

_DECODED, _PRESENT = "#1f5fa8", "#ffd9a8"
_MOST_ROWS = 60


def draw_timeline(
    stream: Stream, truth: NDArray[np.bool_], columns: list[tuple[int, str, str]], title: str
) -> Figure:
    """One row for each of `columns`: a category's place, its name, and its score in words."""
    if not 0 < len(columns) <= _MOST_ROWS:
        raise InputError(
            f"a timeline shows 1 to {_MOST_ROWS} categories, not {len(columns)}; name some, or "
            "choose a `run` that has scored labels"
        )
    values, edges = stream.read(), np.append(stream.times, float(stream.clock.stop))
    figure = StandaloneFigure(
        figsize=(10, 1.1 + 0.55 * len(columns)), dpi=110, layout="constrained"
    )
    rows = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    for axes, (column, name, score) in zip(rows, columns, strict=True):
        axes.stairs(truth[:, column], edges, fill=True, color=_PRESENT, label="Present")
        middles = (edges[:-1] + edges[1:]) / 2
        axes.plot(middles, values[:, column], color=_DECODED, lw=1, label="Decoded probability")
        axes.set(xlim=edges[[0, -1]], ylim=(0, 1.04), yticks=(0, 1))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        name = fill(shorten(name, 60, placeholder="..."), 30)
        axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9, **PLAIN_TEXT)
        axes.text(1.01, 0.5, score, transform=axes.transAxes, va="center", fontsize=8)
    rows[-1].set_xlabel("Time of the stimulus (s)")
    rows[0].set_title(title or " ", loc="left", fontsize=10)
    handles = rows[0].get_legend_handles_labels()
    figure.legend(*handles, loc="upper right", ncols=2, frameon=False, fontsize=9)
    return figure
