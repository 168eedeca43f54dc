"""An S1 volume to a PNG 1,024 pixels high: calcarine against pycortex.

    python benchmarks/flatmap.py

Each side runs in a fresh process, on a temporary copy of the subject and with empty caches, and
draws the data over curvature with a colour bar. Imports are not timed. pycortex needs Inkscape for
regions, so the comparison leaves them out, and calcarine's time with them is listed apart.
"""

import contextlib
import io
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, parser, timed

TARGETS = {"first map": 5.0, "later maps": 3.0}
Side = tuple[Callable[[Any, Path], None], Callable[[Any], Any]]
"""What saves a volume's picture, and what gives its values by pixel."""


def _pycortex(folder: Path, rois: bool, height: int) -> Side:
    import cortex
    import matplotlib.pyplot  # noqa: F401

    if Path(cortex.db.filestore) != folder / "db":
        raise RuntimeError(
            "pycortex's settings could not be redirected; its filestore is left alone"
        )

    def view(volume: Any) -> Any:
        return cortex.Volume(volume.T, "S1", "fullhead", cmap="RdBu_r", vmin=-2, vmax=2)

    def draw(volume: Any, path: Path) -> None:
        parts = {"with_curvature": True, "with_rois": rois, "with_labels": rois}
        cortex.quickflat.make_png(path, view(volume), height=height, **parts)

    return draw, lambda volume: cortex.quickflat.make_flatmap_image(view(volume), height)[0]


def _calcarine(folder: Path, rois: bool, height: int) -> Side:
    import nibabel  # noqa: F401
    import scipy.sparse  # noqa: F401

    import encoding.cortex.drawing.figure
    import encoding.cortex.drawing.labels
    import encoding.cortex.drawing.legends  # noqa: F401
    from encoding.cortex.drawing.pixels import canvas_of
    from encoding.cortex.flatmap import flatmap, sample
    from encoding.cortex.surfaces.catalogue import open_surface
    from encoding.cortex.values import place

    def draw(volume: Any, path: Path) -> None:
        options = {"vmin": -2, "vmax": 2, "rois": rois, "height": height}
        flatmap(volume, "S1", transform="fullhead", **options).savefig(path)

    def image(volume: Any) -> Any:
        s1 = open_surface("S1")
        by_pixel = sample(place(volume, None, s1, "fullhead"), s1, height)
        return canvas_of(s1, height).image(by_pixel, np.nan)

    return draw, image


def _time(
    side: Callable[[Path, bool, int], Side], rois: bool, height: int, repeats: int
) -> tuple[list[float], Any]:
    """Seconds for the first map, and the median for later ones; and the last map's values.

    Changes the environment.
    """
    from encoding.cortex.surfaces.catalogue import open_surface

    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        subject: Any = open_surface("S1")
        unwanted = shutil.ignore_patterns("cache", "curvature*")
        shutil.copytree(subject.folder, folder / "db" / "S1", ignore=unwanted)
        (folder / "pycortex").mkdir()
        (folder / "pycortex" / "options.cfg").write_text(f"[basic]\nfilestore = {folder / 'db'}\n")
        os.environ.update(XDG_CONFIG_HOME=name, CALCARINE_CACHE=name, MPLBACKEND="agg")
        draw, image = side(folder, rois, height)
        volumes = np.random.default_rng(0).standard_normal((1 + repeats, 100, 100, 31))
        seconds = [timed(partial(draw, volume, folder / "map.png"))[0] for volume in volumes]
        return [seconds[0], statistics.median(seconds[1:])], np.asarray(image(volumes[-1]))


def _movie(frames: int) -> float:
    """Frames a second, to MP4, of an S1 volume 512 pixels high with its regions."""
    import calcarine as cal

    volumes = np.random.default_rng(0).standard_normal((frames, 100, 100, 31), np.float32)
    with tempfile.TemporaryDirectory() as name:
        os.environ["CALCARINE_CACHE"] = name
        options = {"surface": "S1", "transform": "fullhead", "overwrite": True}
        stream, path = cal.Stream.from_array(volumes, rate=10), Path(name, "movie.mp4")
        cal.flatmap_movie(stream[:1], path, **options)
        return frames / timed(lambda: cal.flatmap_movie(stream, path, **options))[0]


def main(argv: Sequence[str] | None = None) -> int:
    quick = parser("Time flatmaps against pycortex.").parse_args(argv).quick
    report = Report("An S1 volume to a flatmap", quick)
    height, repeats = (64, 1) if quick else (1024, 5)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:

        def run(job: Callable[..., Any], *arguments: Any) -> Any:
            return pool.submit(job, *arguments).result()

        ours, image = run(_time, _calcarine, False, height, repeats)
        if quick:  # pycortex takes many seconds at any size
            report.row("first map", f"{ours[0]:.2f} s")
            return report.status
        peer, their_image = run(_time, _pycortex, False, height, repeats)
        outlined, _ = run(_time, _calcarine, True, height, repeats)
        for (name, target), theirs, mine, full in zip(
            TARGETS.items(), peer, ours, outlined, strict=True
        ):
            figure = f"{mine:.2f} s against {theirs:.2f} s: {theirs / mine:.1f}x"
            report.row(f"{name}, to PNG", figure, f"{target:g}x", theirs / mine >= target)
            report.row(f"{name}, with regions", f"{full:.2f} s")
        both = np.isfinite(image) & np.isfinite(their_image)
        r = np.corrcoef(image[both], their_image[both])[0, 1]
        shared = both.sum() / (np.isfinite(image) | np.isfinite(their_image)).sum()
        figure = f"r {r:.4f} over {shared:.1%} of the pixels"
        report.row("agreement with pycortex, on white noise", figure, "r > 0.99", r > 0.99)
        report.row("movie of 100 frames, 512 pixels high", f"{run(_movie, 100):.0f} frames/s")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
