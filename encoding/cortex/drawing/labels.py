"""Drawing regions: outlines, and names that keep clear of each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke
from matplotlib.text import Text

from encoding.cortex.drawing.regions import Region
from encoding.figures import PLAIN_TEXT

_LETTER_HEIGHT_MM = 7.5
_SMALLEST_POINTS, _LARGEST_POINTS = 4.5, 10.0
# Where a name may move when its region has no room, in units of its own width and height.
_NUDGES = np.array([[0, 0], [0, 0.6], [0, -0.6], [0.5, 0], [-0.5, 0], [0, 1.1], [0, -1.1]])


def draw_regions(ax: Axes, regions: Sequence[Region], named: bool = True) -> None:
    """White on a dark edge, which shows on any colour."""
    outlines = [region.outline for region in regions]
    points = float(np.clip(ax.bbox.height / ax.figure.dpi / 5, 0.6, 1.0))  # finer on small maps
    for colour, width in (((0, 0, 0, 0.5), 2.1 * points), ((1, 1, 1, 1), points)):
        ax.add_collection(LineCollection(outlines, colors=[colour], linewidths=width), False)
    if named:
        ax.add_artist(Labels(ax, [region for region in regions if len(region.places)]))


class Labels(Artist):
    """Names, placed anew at each drawing, so that they stay apart at any size and zoom.

    Small regions have the least choice, and so choose first. A name with no room is left out.
    """

    zorder = 3

    def __init__(self, ax: Axes, regions: Sequence[Region]) -> None:
        super().__init__()
        self.set_in_layout(False)
        self.ax, self.regions = ax, sorted(regions, key=lambda region: region.area)
        style: dict[str, Any] = {"color": "white", "weight": "bold", "ha": "center", "va": "center"}
        self.texts = [Text(text=region.name, **style, **PLAIN_TEXT) for region in self.regions]
        for text in self.texts:
            text.set_figure(ax.figure)
            text.set_transform(ax.transData)

    def get_children(self) -> list[Artist]:
        return list(self.texts)

    def draw(self, renderer: RendererBase) -> None:
        if not self.get_visible():
            return
        to_display, point = self.ax.transData, float(np.asarray(renderer.points_to_pixels(1.0)))
        letter = np.ptp(to_display.transform([[0.0, 0.0], [0.0, _LETTER_HEIGHT_MM]])[:, 1]) / point
        size = float(np.clip(letter, _SMALLEST_POINTS, _LARGEST_POINTS))
        halo = [withStroke(linewidth=size / 5, foreground=(0, 0, 0, 0.75))]
        view = self.ax.bbox
        taken = np.empty((0, 2, 2))  # the centre and the size of each name so far
        for region, text in zip(self.regions, self.texts, strict=True):
            text.set(fontsize=size, path_effects=halo, visible=True)
            box = np.array(text.get_window_extent(renderer).size) + size * point / 5
            centres = (to_display.transform(region.places) + _NUDGES[:, None] * box).reshape(-1, 2)
            apart = np.abs(centres[:, None] - taken[:, 0]) >= (box + taken[:, 1]) / 2
            in_view = (centres - box / 2 >= view.min) & (centres + box / 2 <= view.max)
            free = centres[apart.any(axis=2).all(axis=1) & in_view.all(axis=1)]
            text.set_visible(len(free) > 0)
            if len(free):
                taken = np.concatenate([taken, [[free[0], box]]])
                text.set_position(tuple(to_display.inverted().transform(free[0])))
                text.draw(renderer)
        self.stale = False
