"""Many maps in one figure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from encoding.cortex.drawing.composites import RGB, Bivariate, for_each_part
from encoding.cortex.flatmap import flatmap, place_parts
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.surface import Surface
from encoding.cortex.values import Placed, is_accuracy
from streams.errors import InputError
from streams.storage.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from encoding.cortex.drawing.palettes import Palette

_MOST_PANELS = 100
_POOLED_VALUES = 200_000  # of each map, for the limits that they share


def flatmap_panels(
    maps: Any,
    surface: Surface | PathLike = "fsaverage5",
    *,
    titles: Sequence[str] | None = None,
    columns: int | None = None,
    shared: bool = True,
    colorbar: bool = True,
    height: int = 512,
    **options: Any,
) -> "Figure":
    """Draw maps in a grid. `figure.axes` holds one axes for each.

    Parameters
    ----------
    maps
        Maps by title, or a sequence of them such as a (maps, channels) array.
    shared
        Whether all have the same colour scale, and one legend.
    height
        Of each map, in pixels.
    options
        Those of `flatmap`, for every panel.
    """
    from encoding.cortex.drawing import figure, legends
    from encoding.figures import PLAIN_TEXT

    if hasattr(maps, "columns"):  # a table, with a column for each map
        maps = dict(maps.items())
    if isinstance(maps, Mapping):
        titles, maps = list(map(str, maps)) if titles is None else titles, maps.values()
    several = isinstance(maps, Iterable) and not isinstance(maps, str)
    maps = list(islice(maps, _MOST_PANELS + 1)) if several else []
    if not 0 < len(maps) <= _MOST_PANELS:
        raise InputError(f"give a list of 1 to {_MOST_PANELS} maps; flatmap_movie shows more")
    if columns is not None and columns < 1:
        raise InputError(f"columns must be 1 or more, not {columns}")
    if "ax" in options or "title" in options:
        raise InputError("panels make their own axes, and take titles= in place of title=")
    names, cortex = for_each_part(titles, len(maps), "titles"), open_surface(surface)
    if shared:
        maps, options = _on_one_scale(maps, cortex, options)

    # The layout follows from the shape of one map.
    trial = flatmap(maps[0], cortex, colorbar=False, height=height, **options)
    canvas = figure.painter_of(trial.axes[0]).canvas
    if columns is None:
        columns = len(maps) if len(maps) * canvas.aspect < 4.5 else math.isqrt(len(maps) - 1) + 1
    columns = min(columns, len(maps))
    room = colorbar * max(map(legends.legend_inches, maps))
    grid, shrink = figure.new_grid(
        canvas, len(maps), columns, titles=any(names), legend=room, each=not shared
    )
    for ax, name, values in zip(grid, names, maps, strict=True):
        flatmap(values, cortex, ax=ax, colorbar=False, height=height, **options)
        ax.set_title("" if name is None else name, y=1.0, pad=4, size="medium", **PLAIN_TEXT)
        palette = figure.painter_of(ax).palette
        if colorbar and not shared:
            legends.draw_legend(ax, palette, canvas.aspect, shrink)
    if colorbar and shared:
        # It belongs to the last panel, and stands under the middle of the figure.
        last = grid[-1].get_position()
        middle = (0.5 - last.x0) / last.width
        legends.draw_legend(grid[-1], palette, canvas.aspect, shrink, middle, columns)
    return grid[0].figure.figure


def _on_one_scale(
    maps: list[Any], surface: Surface, options: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    composite = isinstance(maps[0], RGB | Bivariate)
    if len({type(each) if isinstance(each, RGB | Bivariate) else None for each in maps}) > 1:
        raise InputError("maps of one, two and three values have no one scale; pass shared=False")
    pooled = []
    for values in maps:
        layers, _ = place_parts(values, options.get("channels"), surface, options.get("transform"))
        finite = (layer.values[np.isfinite(layer.values)] for layer in layers)
        pooled.append([part[:: 1 + len(part) // _POOLED_VALUES] for part in finite])
    # The scale starts at zero only if all maps are scores, so any other map decides it.
    leader = next((each for each in maps if not is_accuracy(each)), maps[0])
    layers = [Placed(np.concatenate(parts)) for parts in zip(*pooled, strict=True)]
    palette = fixed_palette(leader, layers, options)
    if not composite:
        return maps, options | scale_options(palette)
    lows, highs = zip(*((scale.vmin, scale.vmax) for scale in palette.scales), strict=True)
    alike = {"vmin": lows, "vmax": highs, "labels": leader.labels}
    alike |= {"cmap": leader.cmap} if isinstance(leader, Bivariate) else {}
    return [replace(each, **alike) for each in maps], options


def fixed_palette(values: Any, layers: Sequence[Placed], options: Mapping[str, Any]) -> "Palette":
    """The palette that `flatmap` would choose with these options."""
    from encoding.cortex.drawing.palettes import choose_palette

    settings = {key: options.get(key) for key in ("cmap", "vmin", "vmax", "cyclic", "label")}
    return choose_palette(values, layers, **settings)


def scale_options(palette: "Palette") -> dict[str, Any]:
    """The options that make `flatmap` use this palette of one scale, whatever the values."""
    (scale,), (label,) = palette.scales, palette.labels
    limits = {"vmin": scale.vmin, "vmax": scale.vmax}
    return {"cmap": scale.cmap, "cyclic": scale.cyclic, "label": label or "", **limits}
