"""The graph, the flatmap and the test's plot. The first two share their colours and legend."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patheffects import withStroke
from matplotlib.textpath import text_to_path
from numpy.typing import NDArray

from encoding.cortex.drawing.composites import RGB
from encoding.cortex.flatmap import flatmap
from encoding.features.categories.taxonomy import Taxonomy
from encoding.figures import PLAIN_TEXT, StandaloneFigure
from encoding.semantics.layout import main_parents, tree_layout
from encoding.semantics.maps import ComponentMaps, component_names
from streams.matrices import Values

if TYPE_CHECKING:
    import pandas as pd

LIMIT = 2.0
"""The standard deviations at which a colour is full or absent."""
_SIDE, _LEGEND_ROW, _DPI = 10.0, 0.3, 150
_FONT, _LONGEST_NAME, _LEGEND_LETTERS = 8.5, 24, 48
_SENSE = re.compile(r"\.([nv])\.\d\d$")
_AROUND = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)])


def colours(values: NDArray[Any]) -> Values:
    """(places, 3) for up to three components in red, green and blue. Zero is grey."""
    padded = np.pad(values, [(0, 0), (0, 3 - values.shape[1])])
    return np.asarray(np.clip(0.5 + padded / (2 * LIMIT), 0, 1))


def draw_graph(items: "pd.DataFrame", taxonomy: Taxonomy | None, labels: int) -> Figure:
    values, below = items.to_numpy(), _LEGEND_ROW * (items.shape[1] + 1)
    figure = StandaloneFigure(figsize=(_SIDE, _SIDE + below), dpi=_DPI, layout="none")
    ax = figure.add_axes((0, below / (_SIDE + below), 1, _SIDE / (_SIDE + below)))
    strength = np.linalg.norm(values, axis=1) / np.sqrt(values.shape[1])
    if taxonomy is None or not any(taxonomy.parents.values()):
        points, interest = _plane(ax, items), strength
    else:
        columns = [taxonomy.column(name) for name in items.index]
        places = tree_layout(parents := main_parents(taxonomy), taxonomy.order)
        _draw_links(ax, taxonomy, parents, places)
        # Names go to the heads of large branches, and to the most extreme categories.
        kinds = taxonomy.closure.sum(axis=0)[columns]
        children = np.bincount(parents + 1, minlength=len(parents) + 1)[1:][columns]
        points, interest = places[columns], strength + 0.2 * np.log(kinds * (1 + children) ** 2)
    ax.set(xlim=(-1.08, 1.08), ylim=(-1.08, 1.08))
    ax.set_axis_off()
    area = np.clip(50_000 / len(values), 8, 200) * (0.45 + 0.55 * np.minimum(strength, 2))
    x, y = points.T
    ax.scatter(x, y, s=area, c=colours(values), edgecolors="0.25", linewidths=0.25, zorder=2)
    order = np.argsort(-interest, kind="stable")
    names = [_short(items.index[at]) for at in order]
    _draw_labels(ax, points[order], np.sqrt(area[order]) / 2, names, labels)
    _draw_legend(figure, list(items.columns), items)
    return figure


def draw_flatmap(
    maps: ComponentMaps,
    numbers: Sequence[int],
    items: "pd.DataFrame | None",
    options: Mapping[str, Any],
) -> Figure:
    names = component_names(numbers)
    red, green, blue = colours(maps.values[np.array(numbers) - 1].T).T
    options = {"alpha": maps.opacity, **options}
    legend = options.pop("colorbar", True) and options.get("ax") is None
    shown = RGB(red, green, blue, vmin=0, vmax=1)
    figure = flatmap(shown, channels=maps.channels, colorbar=False, **options)
    if legend:
        # Whole pixels, so that the picture is still copied and not resampled.
        (across, up), added = figure.bbox.size, round(_LEGEND_ROW * (len(names) + 1) * figure.dpi)
        box = figure.axes[0].get_position(original=True)
        figure.set_size_inches(across / figure.dpi, (up + added) / figure.dpi)
        bottom, height = (box.y0 * up + added) / (up + added), box.height * up / (up + added)
        figure.axes[0].set_position((box.x0, bottom, box.width, height))
        _draw_legend(figure, names, items)
    return figure


def draw_test(
    explained: Values, stimulus: Values, significant: NDArray[np.bool_], held_out: str
) -> Figure:
    figure = StandaloneFigure(figsize=(6, 3.6), dpi=_DPI, layout="constrained")
    ax, numbers = figure.add_subplot(), np.arange(1, len(explained) + 1)
    ax.plot(numbers, 100 * stimulus, "s-", color="0.55", label="best axis of the stimulus")
    ax.plot(numbers, 100 * explained, "o-", color="C3", mfc="white", label="component")
    ax.plot(numbers[significant], 100 * explained[significant], "o", c="C3", label="significant")
    ax.set(xlabel="component", ylabel="variance explained (%)", title=f"Held out: {held_out}")
    ax.set_ylim(bottom=0)
    ax.locator_params("x", integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return figure


def _plane(ax: Axes, items: "pd.DataFrame") -> Values:
    """Items where the first two components put them, or in order along a single one."""
    points = items.to_numpy()[:, :2]
    if points.shape[1] == 1:
        points = np.column_stack([points, np.argsort(np.argsort(points[:, 0]))])
    low, size = points.min(axis=0), np.ptp(points, axis=0)
    for name, (x, y, turn) in zip(items.columns, [(0, -1.05, 0), (-1.05, 0, 90)], strict=False):
        ax.text(x, y, f"{name} →", rotation=turn, ha="center", va="center", color="0.4")
    return np.asarray(1.9 * (points - low) / np.where(size > 0, size, 1) - 0.95)


def _draw_links(ax: Axes, taxonomy: Taxonomy, parents: NDArray[np.intp], places: Values) -> None:
    links = np.array([(at, up) for at, ups in taxonomy.parents.items() for up in ups], np.intp)
    links = links.reshape(-1, 2)
    main = parents[links[:, 0]] == links[:, 1]
    for chosen, grey in ((~main, "0.9"), (main, "0.62")):
        lines = list(places[links[chosen]])
        ax.add_collection(LineCollection(lines, colors=grey, linewidths=0.5, zorder=1))


def _draw_labels(ax: Axes, points: Values, radii: Values, names: list[str], most: int) -> None:
    """Name the points in turn, each on its first side that is free of earlier names."""
    font = FontProperties(size=_FONT)
    pixel, centres = _DPI / 72, ax.transData.transform(points)
    taken = np.zeros((0, 4))  # centres and half sizes of names, and of the points that they name
    for name, point, centre, radius in zip(names[: 8 * most], points, centres, radii, strict=False):
        if len(taken) >= 2 * most:
            break
        width = text_to_path.get_text_width_height_descent(name, font, False)[0]
        half = pixel * np.array([0.52 * width + 1.5, 0.7 * _FONT])
        own = np.array([*centre, radius * pixel, radius * pixel])
        shifts = _AROUND * (half + radius * pixel / np.linalg.norm(_AROUND, axis=1)[:, None])
        gaps = np.abs((centre + shifts)[:, None] - taken[:, :2]) - half - taken[:, 2:]
        inside = (centre + shifts - half >= ax.bbox.min) & (centre + shifts + half <= ax.bbox.max)
        free = (gaps.max(axis=2) > 0).all(axis=1) & inside.all(axis=1)
        hidden = (np.abs(centre - taken[:, :2]) < taken[:, 2:] + own[2:]).all(axis=1).any()
        if hidden or not free.any():
            continue
        covered = (np.abs((centre + shifts)[:, None] - centres) < half).all(axis=2).sum(axis=1)
        shift = shifts[np.where(free, covered, np.inf).argmin()]
        taken = np.vstack([taken, own, [*(centre + shift), *half]])
        ax.annotate(
            name,
            tuple(point),
            tuple(shift / pixel),
            textcoords="offset points",
            ha="center",
            va="center",
            fontproperties=font,
            path_effects=[withStroke(linewidth=2, foreground="white")],
            **PLAIN_TEXT,
        )
    x, y = ax.transData.inverted().transform(taken[::2, :2]).T
    sizes = (2 * taken[::2, 2] / pixel) ** 2
    ax.scatter(x, y, s=sizes, c="none", edgecolors="black", linewidths=0.8, zorder=2.5)


def _draw_legend(figure: Figure, names: list[str], items: "pd.DataFrame | None") -> None:
    """At the foot of the figure, a bar for each component, between the items at its ends."""
    across, up = figure.get_size_inches()
    letters = int(_LEGEND_LETTERS * across / _SIDE)
    for row, name in enumerate(names):
        bottom = _LEGEND_ROW * (len(names) - row) / up
        bar = figure.add_axes((0.41, bottom, 0.18, 0.6 * _LEGEND_ROW / up))
        ramp = np.outer(np.linspace(-LIMIT, LIMIT, 128), np.eye(3)[row])
        bar.imshow(colours(ramp)[None], aspect="auto", extent=(-LIMIT, LIMIT, 0, 1))
        bar.text(0, 0.45, name, ha="center", va="center", color="white", weight="bold", size=_FONT)
        bar.spines[:].set_visible(False)
        bar.set(xticks=[], yticks=[])
        if name == names[-1]:
            bar.set_xticks([-LIMIT, 0, LIMIT], [f"−{LIMIT:g} SD", "0", f"+{LIMIT:g} SD"])
            bar.tick_params(length=2, pad=1, labelsize=_FONT - 1)
        for sign, side in ((-1, "right"), (1, "left")) if items is not None else ():
            assert items is not None
            ends = (sign * items[name]).nlargest(min(12, max(1, len(items) // 2))).index
            words = list(dict.fromkeys(map(_short, ends)))
            fitting = np.cumsum([len(word) + 2 for word in words]) <= letters
            text = ", ".join(words[: max(1, fitting.sum())])
            bar.text(
                1.08 * sign * LIMIT, 0.45, text, ha=side, va="center", size=_FONT, **PLAIN_TEXT
            )


def _short(name: str) -> str:
    """polar_bear.n.01 is "polar bear", and walk.v.01 "to walk"."""
    if sense := _SENSE.search(name):
        name = "to " * (sense[1] == "v") + name[: sense.start()].replace("_", " ")
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
