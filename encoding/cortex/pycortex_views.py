"""Maps as pycortex's own objects, for its WebGL viewer. The only place that imports pycortex."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.drawing.composites import RGB, Bivariate
from encoding.cortex.drawing.opacity import place_alpha, place_significant, uniform_alpha
from encoding.cortex.drawing.pixels import ribbon_sampler
from encoding.cortex.flatmap import place_parts
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.filestore import SubjectFolder, subject_folders, user_settings
from encoding.cortex.surfaces.registration import Registration
from encoding.cortex.surfaces.surface import Surface
from encoding.cortex.values import Placed
from streams.channels import Channels
from streams.errors import InputError, import_extra
from streams.storage.files import PathLike

_TWO_HUES = "BuOr_2D"  # pycortex's name for our default square


def to_pycortex(
    values: Any,
    surface: Surface | PathLike,
    *,
    transform: Registration = None,
    channels: Channels | None = None,
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cyclic: bool | None = None,
    alpha: Any = None,
    significance: Any = None,
    fdr: float = 0.05,
) -> Any:
    """A map as pycortex's `Volume` or `Vertex`, or their 2-D or RGB kinds, with `flatmap`'s scale.

    `surface` is a subject in pycortex's filestore, and the other arguments are those of `flatmap`.
    Volumes stay volumes under one of the subject's transforms, and are otherwise averaged through
    the ribbon at each vertex. With `alpha`, or colours that pycortex lacks, the result is RGB.
    """
    from encoding.cortex.drawing.palettes import choose_palette

    subject = open_surface(subject_folders().get(str(surface), surface))
    if not isinstance(subject, SubjectFolder):
        raise InputError(f"pycortex shows only subjects in its filestore, and not {subject.name}")
    layers, channels = place_parts(values, channels, subject, transform)
    palette = choose_palette(values, layers, cmap, vmin, vmax, cyclic)
    masks = {}
    if not isinstance(alpha, int | float | np.number | None):
        masks["alpha"] = place_alpha(alpha, fdr, channels, subject, transform)
    if significance is not None:
        masks["kept"] = place_significant(significance, fdr, channels, subject, transform)
    stays = isinstance(transform, str) and transform in subject.transforms()
    stays = stays and all(each.transform for each in (*layers, *masks.values()))

    def flat(placed: Placed, period: float | None = None) -> NDArray[np.float32]:
        if stays or placed.transform is None:
            return np.where(np.isfinite(placed.values), placed.values, np.nan).astype(np.float32)
        return ribbon_sampler(subject, placed.transform)(placed.values, period)

    maps = []
    for layer, scale in zip(layers, palette.scales, strict=True):
        data = flat(layer, scale.period)
        if scale.period:
            data = (data - scale.vmin) % scale.period + scale.vmin
        maps.append(np.where(flat(masks["kept"]) >= 0.5, data, np.nan) if "kept" in masks else data)

    with _pycortex(subject) as cortex:
        kind, grid = "Volume" if stays else "Vertex", layers[0].transform

        def view(data: NDArray[Any], **settings: Any) -> Any:
            if stays and grid:
                return cortex.Volume(
                    data.reshape(grid.shape).T, subject.name, transform, **settings
                )
            return cortex.Vertex(data, subject.name, **settings)

        limits = [{"vmin": scale.vmin, "vmax": scale.vmax} for scale in palette.scales]
        if alpha is None and isinstance(values, Bivariate):
            if values.cmap is None and cmap is None and not cyclic:
                x, y = (view(data, **limit) for data, limit in zip(maps, limits, strict=True))
                return getattr(cortex, f"{kind}2D")(x, y, cmap=_TWO_HUES)
        elif alpha is None and not isinstance(values, RGB):
            name = palette.scales[0].cmap.name
            if Path(cortex.options.config.get("webgl", "colormaps"), f"{name}.png").is_file():
                return view(maps[0], cmap=name, **limits[0])
        colours = palette.colours(maps)
        opacity = (
            flat(masks["alpha"])
            if "alpha" in masks
            else uniform_alpha(1 if alpha is None else alpha)
        )
        colours[:, 3] = np.rint(colours[:, 3] * np.nan_to_num(opacity) * np.isfinite(maps).all(0))
        *bands, solid = (view(band.copy(), vmin=0, vmax=255) for band in colours.T)
        return getattr(cortex, f"{kind}RGB")(*bands, alpha=solid)


@contextmanager
def _pycortex(subject: SubjectFolder) -> Iterator[Any]:
    """pycortex, with what it leaves behind removed afterwards.

    Importing it writes a settings file if there is none, and opening a subject adds a folder.
    """
    settings = user_settings()
    new = [p for p in (settings, settings.parent, subject.folder / "views") if not p.exists()]
    try:
        with redirect_stdout(io.StringIO()):
            cortex = import_extra("cortex", "cortex", "to_pycortex")
        if Path(cortex.db.filestore, subject.name).resolve() != subject.folder.resolve():
            raise InputError(
                f"pycortex looks for subjects in {cortex.db.filestore}, but {subject.name} is in "
                f"{subject.folder.parent}; set `filestore` under [basic] in {settings}"
            )
        yield cortex
    finally:
        for path in new:
            with suppress(OSError):
                path.unlink() if path == settings else path.rmdir()
