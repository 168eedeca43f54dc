"""The demo's pictures: accuracy, and recovered retinotopy beside the planted truth."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Circle
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from calcarine.demo.anatomy import FOVEA_MM, Retinotopy
from encoding.cortex.drawing.labels import draw_regions
from encoding.cortex.flatmap import flatmap
from encoding.figures import StandaloneFigure
from streams.storage.files import atomic

PICTURES = ("accuracy.png", "retinotopy.png", "demo.png")

_TITLE = "Simulated data: a motion-energy model of a synthetic cortex watching a movie"
_STYLE: dict[Any, Any] = {"font.size": 9, "axes.titlesize": 9, "axes.titlepad": 3}
# Round the visual field from the left, through down, right and up.
_WHEEL = LinearSegmentedColormap.from_list(
    "polar angle", ["#17a589", "#1f3a93", "#d6336c", "#ffd43b", "#17a589"]
)
_R: dict[str, Any] = {"cmap": "inferno", "vmin": 0, "vmax": 0.8}
_ANGLE: dict[str, Any] = {"cmap": _WHEEL, "vmin": -np.pi, "vmax": np.pi}
_ECCENTRICITY: dict[str, Any] = {"cmap": "viridis", "vmin": 0, "vmax": 9}
_ZOOM_MM = 86
# In inches.
_WIDTH, _HEADING, _ACCURACY, _RETINOTOPY = 10.0, 0.4, 5.0, 3.75


@dataclass(frozen=True)
class Results:
    """One value a vertex. Only vertices whose `r` reaches `threshold` are drawn."""

    truth: Retinotopy
    r: NDArray[Any]
    centre: NDArray[Any]
    threshold: float


def draw_pictures(folder: Path, results: Results, dpi: int) -> None:
    """Write `PICTURES`, of which the last joins the other two."""
    accuracy, retinotopy = (_accuracy, _ACCURACY), (_retinotopy, _RETINOTOPY)
    for name, rows in zip(
        PICTURES, ([accuracy], [retinotopy], [accuracy, retinotopy]), strict=True
    ):
        with style.context(["default", _STYLE]), atomic(folder / name, overwrite=True) as draft:
            heights = [_HEADING, *(inches for _, inches in rows)]
            figure: Any = StandaloneFigure(figsize=(_WIDTH, sum(heights)), dpi=dpi)
            heading, *panels = figure.subfigures(len(heights), height_ratios=heights)
            heading.text(0.5, 0.45, _TITLE, size=12, ha="center", va="center")
            for panel, (draw, _) in zip(panels, rows, strict=True):
                draw(panel, results, pixels=round(6.4 * dpi))
            pixels, size = figure.canvas.print_to_buffer()
            # Without an alpha channel, the file is small enough for a README.
            image = Image.frombytes("RGBA", size, pixels).convert("RGB")
            notes = PngInfo()
            notes.add_text("Title", _TITLE)
            image.save(draft, dpi=(dpi, dpi), pnginfo=notes, optimize=True)


def _accuracy(panel: Any, results: Results, pixels: int) -> None:
    ax = panel.add_axes((0.02, 0.13, 0.96, 0.84))
    label = f"held-out r (shown from {results.threshold:.2f})"
    flatmap(results.r, ax=ax, threshold=results.threshold, label=label, height=pixels, **_R)
    draw_regions(ax, results.truth.regions)
    panel.text(0.02, 0.97, "Accuracy", size=10, weight="bold", va="top")
    for x, side in ((0.12, "left"), (0.88, "right")):
        ax.text(x, 0.1, f"{side} hemisphere", transform=ax.transAxes, ha="center", color="0.3")


def _retinotopy(panel: Any, results: Results, pixels: int) -> None:
    recovered = np.where(results.r >= results.threshold, results.centre, np.nan)
    halves: list[Any] = [("Polar angle", np.angle, _ANGLE), ("Eccentricity", np.abs, _ECCENTRICITY)]
    for left, (name, measure, scale) in zip((0.02, 0.515), halves, strict=True):
        panel.text(left, 0.97, name, size=10, weight="bold", va="top")
        maps = [("planted", results.truth.centre), ("recovered from the weights", recovered)]
        for shift, (title, centres) in zip((0, 0.237), maps, strict=True):
            ax = panel.add_axes((left + shift, 0.25, 0.228, 0.61))
            options = {"cyclic": scale is _ANGLE, "colorbar": False, "height": pixels, **scale}
            flatmap(measure(centres), ax=ax, title=title, **options)
            ax.set(xlim=(-_ZOOM_MM, _ZOOM_MM), ylim=(FOVEA_MM - _ZOOM_MM, FOVEA_MM + _ZOOM_MM))
            draw_regions(ax, results.truth.regions)
        _key(panel.add_axes((left + 0.1825, 0.055, 0.1, 0.135)), measure, scale)


def _key(ax: Axes, measure: Any, scale: dict[str, Any]) -> None:
    """The visual field as a disc, in the colours of the maps."""
    reach = _ECCENTRICITY["vmax"]
    axis = np.linspace(-reach, reach, 200)
    field = measure(axis - 1j * axis[:, None])
    disc = ax.imshow(field, extent=(-1, 1, -1, 1), interpolation="nearest", **scale)
    disc.set_clip_path(Circle((0, 0), 1, transform=ax.transData))
    ax.set_axis_off()
    small: dict[str, Any] = {"size": 8, "va": "center"}
    if scale is _ANGLE:
        ax.text(0, 1.3, "upper field", ha="center", **small)
        ax.text(0, -1.35, "lower field", ha="center", **small)
        ax.text(-1.15, 0, "left", ha="right", **small)
        ax.text(1.15, 0, "right", ha="left", **small)
    else:
        ax.text(0, 0, "0°", color="white", ha="center", **small)
        ax.text(1.15, 0, f"{reach}°", ha="left", **small)
