"""An S1 volume to a PNG 1,024 pixels high: calcarine against pycortex.

    python benchmarks/flatmap.py

Each side runs in a fresh process, on a temporary copy of the subject and with empty caches, and
draws the data over curvature with a colour bar. Imports are not timed. pycortex needs Inkscape for
regions, so the comparison leaves them out, and calcarine's time with them is listed apart.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

TARGETS = {"first map": 5.0, "later maps": 3.0}
Draw = Callable[[Any, Path], None]


def _pycortex(folder: Path, rois: bool) -> Draw:
    import cortex
    import matplotlib.pyplot  # noqa: F401

    if Path(cortex.db.filestore) != folder / "db":
        raise RuntimeError(
            "pycortex's settings could not be redirected; its filestore is left alone"
        )

    def draw(volume: Any, path: Path) -> None:
        view = cortex.Volume(volume.T, "S1", "fullhead", cmap="RdBu_r", vmin=-2, vmax=2)
        cortex.quickflat.make_png(path, view, with_curvature=True, with_rois=rois, with_labels=rois)

    return draw


def _calcarine(folder: Path, rois: bool) -> Draw:
    import nibabel  # noqa: F401
    import scipy.sparse  # noqa: F401

    import encoding.cortex.figure  # noqa: F401
    from encoding.cortex.flatmap import flatmap

    def draw(volume: Any, path: Path) -> None:
        flatmap(volume, "S1", transform="fullhead", vmin=-2, vmax=2, rois=rois).savefig(path)

    return draw


def _time(side: Callable[[Path, bool], Draw], rois: bool, repeats: int) -> list[float]:
    """Seconds for the first map, and the median for later ones. Changes the environment."""
    from encoding.cortex.catalogue import open_surface

    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        subject: Any = open_surface("S1")
        unwanted = shutil.ignore_patterns("cache", "curvature*")
        shutil.copytree(subject.folder, folder / "db" / "S1", ignore=unwanted)
        (folder / "pycortex").mkdir()
        (folder / "pycortex" / "options.cfg").write_text(f"[basic]\nfilestore = {folder / 'db'}\n")
        os.environ.update(XDG_CONFIG_HOME=name, CALCARINE_CACHE=name, MPLBACKEND="agg")
        draw, seconds = side(folder, rois), []
        for volume in np.random.default_rng(0).standard_normal((1 + repeats, 100, 100, 31)):
            start = time.perf_counter()
            draw(volume, folder / "map.png")
            seconds.append(time.perf_counter() - start)
    return [seconds[0], statistics.median(seconds[1:])]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Time flatmaps against pycortex.")
    parser.add_argument("--repeats", type=int, default=5, help="how many later maps to time")
    repeats = parser.parse_args(argv).repeats
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        peer, ours, outlined = (
            pool.submit(_time, side, rois, repeats).result()
            for side, rois in ((_pycortex, False), (_calcarine, False), (_calcarine, True))
        )
    print(
        f"{'S1 volume to PNG':18}{'pycortex':>10}{'calcarine':>11}{'ratio':>8}{'target':>8}", end=""
    )
    print(f"{'with regions':>14}")
    missed = False
    for (name, target), theirs, mine, full in zip(
        TARGETS.items(), peer, ours, outlined, strict=True
    ):
        miss = theirs / mine < target
        missed |= miss
        times = f"{theirs:8.2f} s{mine:9.2f} s{theirs / mine:7.1f}x{target:7.0f}x{full:12.2f} s"
        print(f"{name:18}{times}{'  MISSED' * miss}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
