"""The Matplotlib side of a flatmap: a figure outside pyplot, and the pictures in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from encoding.cortex.drawing.painter import Painter
from encoding.cortex.drawing.pixels import Canvas
from encoding.figures import PLAIN_TEXT, StandaloneFigure

# In inches. The resolution follows from the height in pixels, so text keeps its proportions.
_MAP_HEIGHT, _MARGIN, _TITLE_ROOM = 5.12, 0.08, 0.36
_NARROWEST = 4.5
# Maps shrink to keep a figure within this many map heights across.
_WIDEST = 2.4


class Picture(AxesImage):
    """An RGBA image that is copied, not resampled, when it is drawn at its own size."""

    painter: Painter

    def make_image(self, renderer: Any, magnification: float = 1.0, unsampled: bool = False) -> Any:
        pixels, box = np.asarray(self.get_array()), self.get_window_extent(renderer)
        own = Bbox.from_bounds(round(box.x0), round(box.y0), pixels.shape[1], pixels.shape[0])
        plain = magnification == 1 and not unsampled and self.get_alpha() is None
        if plain and pixels.shape[2:] == (4,) and np.allclose(box.extents, own.extents, atol=0.01):
            return pixels[::-1], own.x0, own.y0, None
        return super().make_image(renderer, magnification, unsampled)


def new_grid(
    canvas: Canvas, count: int, columns: int, *, titles: bool, legend: float, each: bool
) -> tuple[list[Axes], float]:
    """Axes in a new figure, with exactly one pixel for each of the canvas's.

    `legend` inches are left below `each` row, or only the last. Also returns how many times less
    high a map is than usual.
    """
    (height, width), rows = canvas.mask.shape, -(-count // columns)
    shrink = max(1.0, columns * canvas.aspect / _WIDEST)
    dpi = height * shrink / _MAP_HEIGHT
    side, below, above = (round(inches * dpi) for inches in (_MARGIN, legend, _TITLE_ROOM * titles))
    pitch_x, pitch_y = width + 2 * side, height + 2 * side + above + below * each
    # Room for the legend of a narrow map. Even sides suit video encoders.
    across = max(columns * pitch_x, round(_NARROWEST * dpi))
    across, up = (size + size % 2 for size in (across, rows * pitch_y + below * (not each)))
    first = (across - columns * pitch_x) // 2 + side
    # Matplotlib rounds a figure's size down, so it gets a sliver to spare.
    size = ((across + 1e-6) / dpi, (up + 1e-6) / dpi)
    figure, grid = StandaloneFigure(figsize=size, dpi=dpi, layout="none"), []
    for at in range(count):
        row, column = divmod(at, columns)
        left, bottom = first + column * pitch_x, up - row * pitch_y - side - above - height
        grid.append(figure.add_axes((left / across, bottom / up, width / across, height / up)))
    return grid, shrink


def painter_of(ax: Axes) -> Painter:
    """What painted the last picture on `ax`."""
    return [image for image in ax.images if isinstance(image, Picture)][-1].painter


def draw_picture(ax: Axes, painter: Painter, maps: Sequence[NDArray[Any]]) -> None:
    canvas, image = painter.canvas, painter.image(maps)
    left, right, bottom, top = canvas.extent
    picture = Picture(ax, origin="upper", extent=canvas.extent, interpolation="antialiased")
    picture.painter = painter
    picture.set_data(image)
    picture.set_clip_path(ax.patch)
    ax.add_image(picture)
    # The width is a whole number of pixels, so a pixel is a hair wider than it is high.
    aspect = (right - left) / (top - bottom) * image.shape[0] / image.shape[1]
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect=aspect)
    ax.set_axis_off()
    for x, y, side in canvas.marks if canvas.view.window is None else ():
        ax.text(x, y, "LR"[int(side)], color="0.35", size=9, ha="center", va="center", **PLAIN_TEXT)
