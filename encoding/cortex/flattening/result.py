"""A flattened hemisphere: its distortion, its picture and its file."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.flattening.distortion import Distortion, flat_distortion
from encoding.cortex.flattening.topology import Mask
from encoding.cortex.surfaces.curvature import smooth_curvature
from encoding.cortex.surfaces.surface import OWN_FLAT_NAME, Mesh
from encoding.results import Quantities, Result, titled
from streams.errors import InputError
from streams.io.brain.scans import side_in_name
from streams.storage.files import PathLike, atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class FlatHemisphere(Result):
    """What `flatten_hemisphere` returns. Vertices keep their numbers."""

    points: NDArray[np.float32] = field(repr=False)
    """(vertices, 2), in millimetres. Those cut away lie on the nearest that was kept."""
    faces: NDArray[np.int32] = field(repr=False)
    """The patch's faces, all anticlockwise."""
    surface: Mesh = field(repr=False)
    """The folded surface, whole."""
    side: str
    wall: str
    """Where the medial wall came from, in words."""
    cuts: str
    """Where the cuts came from, in words."""

    quantities: ClassVar[Quantities] = {
        **titled(side="hemisphere", wall="medial wall", cuts="cuts"),
        **titled(vertices="vertices", kept="vertices kept"),
        **Distortion.quantities,
    }

    @property
    def kept(self) -> Mask:
        """Which vertices are on the map."""
        return Mesh(self.points, self.faces).used

    @cached_property
    def distortion(self) -> Distortion:
        return flat_distortion(self.surface.points, self.faces, self.points)

    def summary(self) -> dict[str, Any]:
        counts = {"vertices": len(self.points), "kept": int(self.kept.sum())}
        origins = {"side": self.side, "wall": self.wall, "cuts": self.cuts}
        return origins | counts | self.distortion._columns()

    def _columns(self) -> dict[str, Any]:
        return self.summary()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write GIFTI as pycortex's flat_lh.gii has it: every vertex, and the patch's faces."""
        from nibabel.gifti import gifti

        if not str(path).endswith(".gii"):
            raise InputError(f"{path}: a flat surface is saved as GIFTI; end its name in .gii")
        if side_in_name(Path(path)) not in (self.side, "unknown"):
            raise InputError(
                f"{path} is named as the other hemisphere, but this is the {self.side}"
            )
        about = gifti.GiftiMetaData(
            AnatomicalStructurePrimary=f"Cortex{self.side.title()}",
            GeometricType="Flat",
            Name=OWN_FLAT_NAME,
        )
        arrays = [
            gifti.GiftiDataArray(np.pad(self.points, ((0, 0), (0, 1))), "pointset", meta=about),
            gifti.GiftiDataArray(self.faces, "triangle"),
        ]
        with atomic(path, overwrite=overwrite) as draft:
            gifti.GiftiImage(darrays=arrays).to_filename(draft)

    def plot(self) -> "Figure":
        """The folds, the change of area and the distance error, on the flat map."""
        from matplotlib.tri import Triangulation

        from encoding.figures import StandaloneFigure

        x, y = self.points.T
        scores, mesh = self.distortion, Triangulation(x, y, self.faces)
        area, distance = np.log2(np.maximum(scores.area_ratios, 1e-9)), 100 * scores.distance_errors
        panels = [
            (np.sign(smooth_curvature(self.surface)), "Greys", -2, 3, "Sulci are dark"),
            (area, "RdBu_r", -1, 1, f"Area error {scores.area_error:.1%}"),
            (distance, "viridis", 0, 20, f"Distance error {scores.distance_error:.1%}"),
        ]
        figure = StandaloneFigure(figsize=(12, 5))
        figure.subplots_adjust(0.01, 0.04, 0.99, 0.87, wspace=0.04)
        labels = (None, "log₂ of flat over true area", "% of the mean distance")
        for axes, panel, label in zip(figure.subplots(1, 3), panels, labels, strict=True):
            values, colours, low, high, title = panel
            drawn = axes.tripcolor(
                mesh, np.nan_to_num(values), cmap=colours, vmin=low, vmax=high, shading="gouraud"
            )
            drawn.set_rasterized(True)
            axes.set(title=title, aspect="equal", xmargin=0.01, ymargin=0.01)
            axes.set_axis_off()
            bar = figure.colorbar(
                drawn, ax=axes, location="bottom", shrink=0.6, pad=0.03, label=label
            )
            bar.ax.set_visible(label is not None)
        figure.suptitle(
            f"{self.side.title()} hemisphere: {scores.flipped_faces} flipped faces, "
            f"{scores.overlap:.3%} overlap"
        )
        return figure
