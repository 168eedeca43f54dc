"""Flatmaps: one value a vertex or voxel, drawn on flattened cortex."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.atlases import Atlas, atlas_and_choice
from encoding.cortex.drawing.composites import parts_of
from encoding.cortex.drawing.opacity import place_alpha, place_significant, uniform_alpha
from encoding.cortex.drawing.pixels import blends, canvas_of, sampler_for
from encoding.cortex.drawing.regions import Zoom, regions_of, zoomed
from encoding.cortex.drawing.views import FLAT, View
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.registration import Registration
from encoding.cortex.surfaces.surface import Surface
from encoding.cortex.values import Placed, main_map, place
from streams.channels import Channels
from streams.errors import InputError
from streams.storage.files import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure

_HEIGHTS = range(64, 8193)


def flatmap(
    values: Any,
    surface: Surface | PathLike = "fsaverage5",
    *,
    transform: Registration = None,
    channels: Channels | None = None,
    cmap: "str | Colormap | None" = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cyclic: bool | None = None,
    threshold: float | None = None,
    alpha: Any = 1.0,
    significance: Any = None,
    fdr: float = 0.05,
    interpolate: bool | None = None,
    label: str | None = None,
    title: str | None = None,
    rois: bool | Sequence[str] | Mapping[str, Any] = True,
    atlas: Any = None,
    roi_labels: bool = True,
    view: str | Sequence[str] = "flat",
    hemisphere: str | None = None,
    zoom: Zoom = None,
    curvature: bool = True,
    colorbar: bool = True,
    height: int = 1024,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw a map on flattened cortex, over its curvature. NaN is transparent.

    Parameters
    ----------
    values
        A model's scores; an array with `channels`; one value a vertex, left then right;
        `{"left": ..., "right": ...}`; a 3-D array in nibabel's axis order; a nibabel image; or the
        path of a NIfTI, GIFTI or CIFTI file. `RGB` and `Bivariate` hold several of these.
    surface
        "fsaverage5", a pycortex or FreeSurfer subject's name or folder, or from `read_surface`.
    transform
        For volumes: the name of a pycortex transform, whose grid the volume must be on; "scanner"
        if the volume's own affine aligns it with the subject's anatomy; a 4 x 4 affine from its
        millimetres to the anatomy's; or "mni" for a volume in MNI space on fsaverage.
    cmap, vmin, vmax
        By default the limits leave out 0.5% of the values at each end. They are symmetric for
        values of both signs, and start at zero for scores.
    cyclic
        Whether the values are angles, with `vmax - vmin` a full turn. True by default for the
        colour maps "twilight", "twilight_shifted" and "hsv".
    threshold
        Hide values below this; on a scale that reaches below zero, those of smaller magnitude.
    alpha
        Opacity from 0 to 1: a number, or a map in any form that `values` can take. With the
        result of `permutation_test`, what is not significant fades away.
    significance, fdr
        Show only where the result of `permutation_test`, or a map of q-values, is at most `fdr`.
    interpolate
        Whether to blend between vertices. By default, done on coarse meshes such as fsaverage5,
        unless all the values are whole numbers.
    rois
        Whether to outline the regions; the names of some; or masks by name, in any form that
        `values` can take.
    atlas
        Regions other than the subject's own: an annotation's name or files, a CIFTI label file, a
        pycortex overlay, masks by name, or a map of whole numbers.
    roi_labels
        Whether to name the regions.
    view
        "flat", or the inflated cortex from one or more of "lateral", "medial", "dorsal", "ventral",
        "posterior" and "anterior". "inflated" is the first two.
    hemisphere
        Show only the "left" or the "right".
    zoom
        Fill the picture with the regions of these names, or with (left, right, bottom, top).
    curvature
        Whether to shade the sulci.
    height
        Of the cortex, in pixels.
    ax
        Axes to draw on, in place of a new figure. Their coordinates are flat millimetres.
    """
    from encoding.cortex.drawing import figure, labels, legends, palettes
    from encoding.cortex.drawing.painter import Painter
    from encoding.figures import PLAIN_TEXT

    if not isinstance(height, int | np.integer) or height not in _HEIGHTS:
        raise InputError(f"height must be {_HEIGHTS[0]} to {_HEIGHTS[-1]} pixels, not {height!r}")
    cortex, seen = open_surface(surface), View.of(view, hemisphere)
    layers, channels = place_parts(values, channels, cortex, transform)
    palette = palettes.choose_palette(values, layers, cmap, vmin, vmax, cyclic, label)
    atlas, chosen = atlas_and_choice(atlas, rois)
    atlas = Atlas(atlas, cortex, channels, transform)
    seen = zoomed(seen, zoom, atlas)
    canvas = canvas_of(cortex, height, seen)
    regions = regions_of(cortex, canvas, chosen, atlas)

    opacity = None
    if not isinstance(alpha, int | float | np.number | None):
        weights = place_alpha(alpha, fdr, channels, cortex, transform)
        opacity = np.nan_to_num(sample(weights, cortex, height, interpolate, view=seen))
    elif alpha is not None and alpha != 1:
        opacity = uniform_alpha(float(alpha))
    if significance is not None:
        flags = place_significant(significance, fdr, channels, cortex, transform)
        kept = sample(flags, cortex, height, blends(layers[0], interpolate), view=seen) >= 0.5
        opacity = kept.astype(np.float32) if opacity is None else kept * opacity
    samplers = [sampler_for(layer, cortex, height, interpolate, seen) for layer in layers]
    painter = Painter(canvas, samplers, palette, threshold, opacity, curvature)

    shrink = 1.0
    if ax is None:
        room = legends.legend_inches(values) * colorbar
        (ax,), shrink = figure.new_grid(canvas, 1, 1, titles=bool(title), legend=room, each=True)
    figure.draw_picture(ax, painter, [layer.values for layer in layers])
    if regions:
        labels.draw_regions(ax, regions, named=roi_labels)
    if colorbar:
        legends.draw_legend(ax, palette, canvas.aspect, shrink)
    if title:
        ax.set_title(title, y=1.0, **PLAIN_TEXT)
    return ax.figure.figure


def place_parts(
    values: Any, channels: Channels | None, surface: Surface, transform: Registration
) -> tuple[list[Placed], Channels | None]:
    """The one, two or three maps in `values`, and the channels that bare arrays are of."""
    parts, given = parts_of(values), channels
    if channels is None:
        channels = next((found.channels for found in map(main_map, parts) if found), None)
    return [
        place(part, given if main_map(part) else channels, surface, transform) for part in parts
    ], channels


def sample(
    placed: Placed,
    surface: Surface,
    height: int,
    interpolate: bool | None = None,
    period: float | None = None,
    view: View = FLAT,
) -> NDArray[np.float32]:
    """A map's value at each pixel of `canvas_of(surface, height, view)`, in its mask's order."""
    return sampler_for(placed, surface, height, interpolate, view)(placed.values, period)
