"""Flattening both hemispheres of pycortex's S1 with its own cuts, against its shipped flat maps.

    python benchmarks/flatten.py [--automatic] [--autoflatten PROGRAM --limit SECONDS]

Only the faces of the shipped maps are given to the optimiser. Both maps are scored by libigl's heat
geodesics on the mid surface, from the same 30 random vertices, none of them a landmark of ours.

autoflatten is installed apart (`pip install autoflatten` in another environment), and PROGRAM is
its command. It gets the same patch and surface, with S1's one pinhole filled. It cannot take
fsaverage5, whose cuts remove faces but not always vertices. If it is stopped at the limit, its
time is a lower bound. Without it, the speed target is judged against the fastest time that its
authors publish.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import igl
import numpy as np
from harness import Report, parser, timed
from nibabel.freesurfer import write_geometry

import calcarine as cal
from encoding.cortex.flattening.distortion import distance_errors
from encoding.cortex.flattening.landmarks import Landmarks
from encoding.cortex.flattening.metric import FaceMetric
from encoding.cortex.flattening.patch import sealed
from encoding.cortex.flattening.sources import find_files
from encoding.cortex.flattening.topology import Topology
from encoding.cortex.surfaces.surface import SIDES, Mesh

PUBLISHED_SECONDS = 180  # autoflatten's lean settings, in its benchmark/FINDINGS.md
SPEED_UP = 5


def distance_scores(points, faces, *maps):
    """The global distance error of each flat map, by geodesics that owe nothing to our code."""
    whole = Topology.of_manifold(points, faces)
    main = whole.keeping(whole.pieces == 0)
    patch, heat = main.compact(), igl.HeatGeodesicsData()
    unused = np.setdiff1d(
        np.arange(len(patch.points)), Landmarks(FaceMetric(sealed(main))).vertices
    )
    sources = np.random.default_rng(2027).choice(unused, 30, replace=False)
    igl.heat_geodesics_precompute(patch.points, patch.faces, heat)
    true = np.array([igl.heat_geodesics_solve(heat, source[None]) for source in sources])
    planes = (flat[main.used, :2] @ np.array([1, 1j]) for flat in maps)
    return [distance_errors(np.abs(z[sources, None] - z), true).mean() for z in planes]


def describe(error: float, other: cal.Distortion) -> str:
    return (
        f"distance {error:.2%}, area {other.area_error:.1%}, {other.flipped_faces} flipped, "
        f"overlap {other.overlap:.3%}"
    )


def run_autoflatten(program: str, limit: float, surface: Mesh, faces) -> tuple[float, bool, str]:
    """Seconds, whether it finished, and the last line that it printed."""
    whole = Topology.of_manifold(surface.points, faces)
    patch = whole.keeping(whole.pieces == 0)
    # It refuses pinholes, so their vertices are put back.
    kept = patch.used.copy()
    for hole in patch.borders[1:]:
        kept[surface.faces[np.isin(surface.faces, hole).sum(axis=1) >= 2]] = True
    vertices = np.flatnonzero(kept)
    rows = np.zeros(len(vertices), [("number", ">i4"), ("place", ">f4", 3)])
    rows["number"] = (vertices + 1) * np.where(np.isin(vertices, patch.borders[0]), -1, 1)
    rows["place"] = surface.points[vertices]
    with tempfile.TemporaryDirectory() as name:
        base, cut, log = (Path(name, file) for file in ("lh.fiducial", "lh.cut.patch.3d", "log"))
        write_geometry(base, surface.points, surface.faces)
        cut.write_bytes(np.array([-1, len(rows)], ">i4").tobytes() + rows.tobytes())
        command = [program, "flatten", str(cut), "--base-surface", str(base)]
        settings = os.environ | {"PYTHONUNBUFFERED": "1"}
        started, finished = time.perf_counter(), True
        with log.open("wb") as file:
            try:
                subprocess.run(
                    command, stdout=file, stderr=file, env=settings, timeout=limit, check=True
                )
            except subprocess.TimeoutExpired:
                finished = False
            except subprocess.CalledProcessError:
                sys.exit(f"autoflatten failed:\n{log.read_text(errors='replace')[-2000:]}")
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        return time.perf_counter() - started, finished, lines[-1]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--side", choices=SIDES, help="only this hemisphere")
    arguments.add_argument("--automatic", action="store_true", help="find the wall and the cuts")
    arguments.add_argument("--subject", default="S1", help="a pycortex subject, or fsaverage5")
    arguments.add_argument("--autoflatten", metavar="PROGRAM", help="time this program as well")
    arguments.add_argument("--limit", type=float, help="stop it then; by default, 6 times our time")
    options = arguments.parse_args(argv)
    subject = "fsaverage5" if options.quick else options.subject
    report = Report(f"Flattening {subject}", options.quick)
    for side in [options.side] if options.side else SIDES[: 1 if options.quick else 2]:
        files = find_files(subject, side)
        surface, shipped = files.read()[0], Mesh.read(files.flat)
        points, faces = surface.points, shipped.faces
        if options.automatic:
            seconds, found = timed(partial(cal.flatten_hemisphere, subject, side))
            (error,) = distance_scores(points, found.faces, found.points)
            figures = f"{describe(error, found.distortion)}, {seconds:.1f} s"
            flips = found.distortion.flipped_faces
            report.row(f"{side}: automatic wall and cuts", figures, "no flips", not flips)
            continue
        seconds, flat = timed(partial(cal.flatten, points, faces))
        maps = (flat.astype(np.float32), shipped.points)
        errors = distance_scores(points, faces, *maps)
        ours, theirs = (cal.flat_distortion(points, faces, each) for each in maps)
        report.row(f"{side}: shipped map", describe(errors[1], theirs))
        met = errors[0] <= errors[1] and not ours.flipped_faces
        report.row(f"{side}: calcarine", describe(errors[0], ours), "no worse, no flips", met)
        peer, note = PUBLISHED_SECONDS, "as published"
        if options.autoflatten:
            limit = options.limit or (SPEED_UP + 1) * seconds
            peer, finished, last = run_autoflatten(options.autoflatten, limit, surface, faces)
            note = "here" if finished else "here, when it was stopped unfinished"
            report.row(f"{side}: autoflatten's last line", last[:100])
        figures = f"{seconds:.1f} s; autoflatten {peer:.0f} s {note}: {peer / seconds:.1f}x"
        report.row(f"{side}: time", figures, f"{SPEED_UP}x", peer >= SPEED_UP * seconds)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
