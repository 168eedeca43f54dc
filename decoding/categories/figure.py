"""A timeline of decoded against true labels."""

from textwrap import fill, shorten
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from encoding.figures import PLAIN_TEXT, StandaloneFigure
from streams.errors import InputError

if TYPE_CHECKING:
    from decoding.categories.scores import DecodedCategories

_DECODED, _PRESENT = "#1f5fa8", "#ffd9a8"
_MOST_ROWS = 60


def draw_timeline(
    result: "DecodedCategories", columns: list[int], run: int, chosen: bool
) -> Figure:
    """One row a category. `chosen` says that they were picked for their scores."""
    if not 0 < len(columns) <= _MOST_ROWS:
        raise InputError(
            f"a timeline shows 1 to {_MOST_ROWS} categories, not {len(columns)}; name some, or "
            "choose a `run` that has scored labels"
        )
    stream, truth = result.decoded[run], result.truth[run]
    values, edges = stream.read(), np.append(stream.times, float(stream.clock.stop))
    figure = StandaloneFigure(
        figsize=(10, 1.1 + 0.55 * len(columns)), dpi=110, layout="constrained"
    )
    rows = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    for axes, column in zip(rows, columns, strict=True):
        axes.stairs(truth[:, column], edges, fill=True, color=_PRESENT, label="Present")
        middles = (edges[:-1] + edges[1:]) / 2
        axes.plot(middles, values[:, column], color=_DECODED, lw=1, label="Decoded probability")
        axes.set(xlim=edges[[0, -1]], ylim=(0, 1.04), yticks=(0, 1))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        name = fill(shorten(result.names[column], 60, placeholder="..."), 30)
        axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9, **PLAIN_TEXT)
        score = f"AUC {result.auc[column]:.2f}\nq = {result.q[column]:.2g}"
        score = "not scored" if np.isnan(result.auc[column]) else score
        axes.text(1.01, 0.5, score, transform=axes.transAxes, va="center", fontsize=8)
    rows[-1].set_xlabel("Time of the stimulus (s)")
    scored = np.isfinite(result.auc).sum()
    title = f"The {len(columns)} most clearly decoded of {scored:,} categories" * chosen
    rows[0].set_title(title or " ", loc="left", fontsize=10)
    handles = rows[0].get_legend_handles_labels()
    figure.legend(*handles, loc="upper right", ncols=2, frameon=False, fontsize=9)
    return figure
