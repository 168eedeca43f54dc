"""Colour bars and squares. They stand below the axes, and so never on the cortex."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from encoding.cortex.drawing.colours import BARE_GREY, ColourScale
from encoding.cortex.drawing.composites import Bivariate
from encoding.cortex.drawing.palettes import Palette
from encoding.figures import PLAIN_TEXT

# As shares of the height of a whole flatmap.
_GAP, _BAR_HEIGHT, _BAR_LENGTH, _SQUARE = 0.02, 0.03, 0.58, 0.19
_TICKS: dict[str, Any] = {"length": 2.5, "width": 0.6, "pad": 2}


def legend_inches(values: object) -> float:
    """The room that a legend needs below a map of the usual height."""
    return 1.5 if isinstance(values, Bivariate) else 0.66


def draw_legend(
    ax: Axes,
    palette: Palette,
    aspect: float,
    size: float = 1.0,
    middle: float = 0.5,
    across: int = 1,
) -> None:
    """For axes `aspect` times as wide as high, and `size` times less high than a whole flatmap.

    The legend is centred on `middle`, and may spread over `across` such axes.
    """
    if palette.square is not None:
        side = _SQUARE * size
        box = (middle - side / aspect / 2, -_GAP * size - side, side / aspect, side)
        _draw_square(ax.inset_axes(box), palette)
        return
    count = len(palette.scales)
    length = min(_BAR_LENGTH * size / aspect / count**0.5, 0.75 * across / count)
    for at, (scale, label) in enumerate(zip(palette.scales, palette.labels, strict=True)):
        left = middle + (at - (count - 1) / 2) * 1.3 * length - length / 2
        box = (left, -(_GAP + _BAR_HEIGHT) * size, length, _BAR_HEIGHT * size)
        bar = ax.figure.colorbar(
            ScalarMappable(Normalize(scale.vmin, scale.vmax), scale.cmap),
            cax=ax.inset_axes(box),
            orientation="horizontal",
            ticks=_locator(5 if count == 1 else 3),
        )
        bar.ax.tick_params(**_TICKS)
        bar.ax.spines["outline"].set_linewidth(0.6)
        if scale.cyclic:
            ticks, names = _angles(scale, 5)
            bar.set_ticks(ticks, labels=names)
        if label:
            bar.set_label(label, labelpad=2, **PLAIN_TEXT)


def _draw_square(ax: Axes, palette: Palette) -> None:
    x, y = palette.scales
    extent = (x.vmin, x.vmax, y.vmin, y.vmax)
    ax.set_facecolor((BARE_GREY / 255,) * 3)
    ax.imshow(np.asarray(palette.square), origin="lower", extent=extent, aspect="auto")
    ax.tick_params(**_TICKS)
    ax.spines[:].set_linewidth(0.6)
    for axis, scale, label in zip((ax.xaxis, ax.yaxis), (x, y), palette.labels, strict=True):
        axis.set_major_locator(_locator(3))
        if scale.cyclic:
            axis.set_ticks(*_angles(scale, 3))
        axis.set_label_text(label or "", **PLAIN_TEXT)
        axis.labelpad = 2


def _locator(most: int) -> MaxNLocator:
    return MaxNLocator(most, steps=[1, 2, 2.5, 5, 10])


def _angles(scale: ColourScale, count: int) -> tuple[list[float], list[str]]:
    ticks = np.linspace(scale.vmin, scale.vmax, count).tolist()
    return ticks, [_angle(tick) for tick in ticks]


def _angle(value: float) -> str:
    """Multiples of a quarter of π by name, and any other number as it is."""
    quarters = round(4 * value / np.pi)
    text = f"{value:.4g}"
    if quarters and abs(value - quarters * np.pi / 4) < 1e-6:
        top, bottom = (quarters / 4).as_integer_ratio()
        text = {1: "", -1: "-"}.get(top, str(top)) + ("π" if bottom == 1 else f"π/{bottom}")
    return text.replace("-", "−")
