"""Strength curves, and the measures of a sweep against neural similarity."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from encoding.figures import PLAIN_TEXT, StandaloneFigure

_NORMS = {"linf": "L∞", "l2": "L2"}
_CONTROLS = {"shuffled": ("s", "#d1401f"), "random": ("^", "#e69f00")}
_LINE = "#1f4fd1"


def _tidy(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=8)


def draw_strength_curves(table: pd.DataFrame) -> Figure:
    """`table` is that of a `Robustness`."""
    attacked = table[table["epsilon"] > 0]
    norms = list(dict.fromkeys(attacked["norm"])) or ["linf"]
    figure = StandaloneFigure(figsize=(4 * len(norms), 3), dpi=150, layout="constrained")
    for ax, norm in zip(figure.subplots(1, len(norms), squeeze=False)[0], norms, strict=True):
        for steps, curve in attacked[attacked["norm"] == norm].groupby("steps"):
            curve = curve.sort_values("epsilon")
            ax.plot(curve["epsilon"], curve["accuracy"], "o-", markersize=4, label=f"{steps} steps")
        ax.axhline(table["accuracy"].iloc[0], color="0.3", linewidth=1, label="No attack")
        ax.axhline(table["chance"].iloc[0], color="0.6", linestyle=":", label="Chance")
        ax.set(xscale="log", ylim=(-0.03, 1.03), xlabel=f"ε ({_NORMS[norm]})", ylabel="Accuracy")
        ax.legend(frameon=False, fontsize=8)
        _tidy(ax)
    return figure


def draw_sweep(points: pd.DataFrame) -> Figure:
    """A column of panels a measure, and a row a `part`.

    `points` has a row for each network in each panel: `condition`, `ratio`, `part`, `y_name`,
    `x_name`, `x`, `y` and `chance`.
    """
    parts, names = (list(dict.fromkeys(points[key])) for key in ("part", "y_name"))
    size = (3.1 * len(names) + 1.7, 2.8 * len(parts) + 0.2)
    figure = StandaloneFigure(figsize=size, dpi=150, layout="constrained")
    grid = figure.add_gridspec(len(parts), len(names))
    ratios = sorted(points.loc[points["condition"] == "aligned", "ratio"].unique())
    shades = colormaps["viridis"](np.linspace(0.05, 0.9, len(ratios)))
    colours = dict(zip(ratios, shades, strict=True))
    tops: dict[str, Axes] = {}
    for (part, name), panel in points.groupby(["part", "y_name"], sort=False):
        ax = figure.add_subplot(grid[parts.index(part), names.index(name)], sharey=tops.get(name))
        tops.setdefault(name, ax)
        _draw_panel(ax, panel, colours)
        ax.set_xlabel(panel["x_name"].iloc[0], fontsize=9, **PLAIN_TEXT)
        ax.set_ylabel(name, fontsize=9, **PLAIN_TEXT)
        ax.set_title(part, loc="left", fontsize=9, **PLAIN_TEXT)
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside right center", frameon=False, fontsize=8)
    return figure


def _draw_panel(ax: Axes, panel: pd.DataFrame, colours: dict[float, Any]) -> None:
    panel = panel.dropna(subset=["x", "y"])
    aligned = panel[panel["condition"] == "aligned"].sort_values("x")
    for ratio, group in aligned.groupby("ratio"):
        ax.scatter(group["x"], group["y"], 22, [colours[ratio]], label=f"Ratio {ratio:g}", zorder=3)
    for condition, (marker, colour) in _CONTROLS.items():
        if len(group := panel[panel["condition"] == condition]):
            style: dict[str, Any] = {"marker": marker, "facecolors": "none", "edgecolors": colour}
            ax.scatter(group["x"], group["y"], 22, label=f"{condition.title()} control", **style)
    base = panel[panel["condition"] == "base"]
    ax.scatter(base["x"], base["y"], 90, "black", marker="+", label="Base network", zorder=4)
    if len(aligned) >= 9:
        sliding = aligned[["x", "y"]].rolling(len(aligned) // 3).mean()
        ax.plot(sliding["x"], sliding["y"], color=_LINE, linewidth=2, label="Sliding mean")
    notes = [f"chance {panel['chance'].mean():.2f}"] if len(panel) else []
    if len(aligned) >= 3 and np.ptp(aligned["x"]) and np.ptp(aligned["y"]):
        notes.insert(0, f"r = {np.corrcoef(aligned['x'], aligned['y'])[0, 1]:.2f}")
    ax.set_title(", ".join(notes), loc="right", fontsize=8, color="0.35")
    ax.xaxis.set_major_locator(MaxNLocator(4))
    _tidy(ax)
