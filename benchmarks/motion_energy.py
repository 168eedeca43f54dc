"""Motion energy against pymoten on its fastest back end: from frames, and from a video file.

    python benchmarks/motion_energy.py [--quick] [--device cuda] [--video FILE]

Every time includes building the filters and returning a NumPy array. The exit status is 1 if the
amplitudes disagree, or if the speed target is missed at full size.
"""

import contextlib
import io
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import moten
import numpy as np
from harness import Report, parser, timed
from numpy.typing import NDArray
from synthetic import drifting_scene

from encoding.features.motion_energy import MotionEnergy
from streams.compute.devices import resolve_device
from streams.io.video.frames import read_video, write_video
from streams.stream import Stream

RATE = 15
TARGETS = {"cpu": 25, "cuda": 10}
TOLERANCE = 1e-3
Values = NDArray[Any]


@dataclass(frozen=True)
class Peer:
    """One way of running pymoten, on float64 frames: its torch back ends take no others."""

    backend: str
    filters_a_batch: int
    frames_a_batch: int | None

    def __call__(self, space: MotionEnergy, frames: Values, rate: int = RATE) -> Values:
        backend = moten.set_backend(self.backend)
        try:
            pyramid = moten.get_default_pyramid(
                frames.shape[1:], rate, spatial_frequencies=space.spatial_frequencies
            )
            features = pyramid.project_stimulus_batched(
                backend.asarray(frames),
                batch_size=self.filters_a_batch,
                stimulus_batch_size=self.frames_a_batch,
            )
            return np.asarray(backend.to_numpy(features))
        finally:
            moten.set_backend("numpy")

    def from_file(self, space: MotionEnergy, path: Path, size: Sequence[int], rate: int) -> Values:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", DeprecationWarning)
            frames = moten.io.video2luminance(str(path), size=size)
        return self(space, frames, rate)


def fastest_peer(frames: Values, device: str, quick: bool) -> Peer:
    """The best back end, and then its best batch sizes."""
    backends = ["numpy", "torch"] if find_spec("torch") else ["numpy"]
    if "cuda" in device:
        backends = ["torch_cuda"]

    def seconds(peer: Peer) -> float:
        return timed(partial(peer, MotionEnergy(), frames), 1)[0]

    peers = [Peer(backend, 128, None) for backend in backends]
    for peer in peers:
        peer(MotionEnergy([2]), frames[:20])  # imports are not timed
    best = min(peers, key=seconds) if len(peers) > 1 else peers[0]
    if quick:
        return best
    sizes = itertools.product((128, 512, 1380), (None, 500))
    return min((Peer(best.backend, *size) for size in sizes), key=seconds)


def compare(
    report: Report,
    title: str,
    ours: Callable[[], Values],
    theirs: Callable[[], Values],
    target: int = 0,
    tolerance: float = TOLERANCE,
) -> None:
    repeats = 1 if report.quick else 2
    (seconds, found), (peer, expected) = timed(ours, repeats), timed(theirs, repeats)
    figure = f"{seconds:.3f} s, pymoten {peer:.2f} s: {peer / seconds:.1f}x"
    title = f"{title}, {found.shape[1]:,} filters"
    report.row(title, figure, f"{target}x" if target else "", peer >= target * seconds)
    error = np.linalg.norm(np.exp(found) - np.exp(expected)) / np.linalg.norm(np.exp(expected))
    report.row("  error of the amplitudes", f"{error:.1e}", f"{tolerance:g}", error <= tolerance)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--video", type=Path, help="a movie to time, instead of a generated one")
    options = arguments.parse_args(argv)
    device, quick = resolve_device(options.device), options.quick
    frames = drifting_scene(*((90, 32, 32) if quick else (9000, 96, 96)))
    short = frames[: len(frames) // 3]
    peer = fastest_peer(short.astype(float), options.device, quick)
    report = Report(f"Motion energy, beside {peer}", quick)

    def from_frames(space: MotionEnergy, frames: Values, target: int = 0) -> None:
        compare(
            report,
            "{:,} frames of {} x {}".format(*frames.shape),
            lambda: np.asarray(space(Stream.from_array(frames, rate=RATE), device=device)),
            partial(peer, space, frames.astype(float)),
            target,
        )

    from_frames(MotionEnergy(), frames, TARGETS["cuda" if "cuda" in options.device else "cpu"])
    from_frames(MotionEnergy.nishimoto(), drifting_scene(20, 64, 64) if quick else short)
    with tempfile.TemporaryDirectory() as folder:
        path = options.video or Path(folder) / "scene.mp4"
        if not options.video:
            scene = drifting_scene(*((20, 64, 64) if quick else (900, 360, 640)))
            write_video(path, ((2.55 * frame).astype(np.uint8) for frame in scene), RATE)
        video = read_video(path)
        size = read_video(path, size=32 if quick else 96).shape[1:3]
        space = MotionEnergy(size=size)
        compare(
            report,
            "video file, {:,} frames of {} x {}".format(*video.shape),
            lambda: np.asarray(space(read_video(path), device=device)),
            partial(peer.from_file, space, path, size, round(video.rate)),
            tolerance=0.02,  # the two scale and round pixels differently
        )
    return report.status


if __name__ == "__main__":
    sys.exit(main())
