"""Motion energy against pymoten on its fastest back end: from frames, and from a video file.

    python benchmarks/motion_energy.py [--quick] [--device cuda] [--video FILE]

Every time includes building the filters and returning a NumPy array. The exit status is 1 if the
amplitudes disagree, or if the speed target is missed at full size.
"""

import argparse
import contextlib
import io
import itertools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import moten
import numpy as np
from numpy.typing import NDArray

from encoding.features.motion_energy import MotionEnergy
from streams.devices import resolve_device
from streams.io.video import read_video, write_video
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


def timed(job: Callable[[], Values], repeats: int) -> tuple[float, Values]:
    """The best time of several runs, and the result."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - began)
    return min(times), result


def fastest_peer(frames: Values, device: str, quick: bool) -> Peer:
    """The best back end, and then its best batch sizes."""
    backends = ["numpy", "torch"] if find_spec("torch") else ["numpy"]
    if device == "cuda":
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


def drifting_scene(count: int, rows: int, columns: int) -> Values:
    """Luminance from 0 to 100 with a natural (1/f) spectrum, seen through a wandering window."""
    rng = np.random.default_rng(0)
    side = 2 * max(rows, columns)
    radius = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    scene = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(side, side))) / radius)
    scene = np.clip(50 + 20 * (scene - scene.mean()) / scene.std(), 0, 100).astype(np.float32)
    corners = (side / 4 * (1 + np.sin(np.arange(count)[:, None] / [23, 37]))).astype(int)
    return np.stack([scene[y : y + rows, x : x + columns] for y, x in corners])


def compare(
    title: str, ours: Callable[[], Values], theirs: Callable[[], Values], repeats: int
) -> tuple[float, float]:
    """Print a row, and return the speed-up and the relative error of the amplitudes."""
    our_time, found = timed(ours, repeats)
    their_time, expected = timed(theirs, repeats)
    error = float(
        np.linalg.norm(np.exp(found) - np.exp(expected)) / np.linalg.norm(np.exp(expected))
    )
    ratio = their_time / our_time
    title = f"{title}, {found.shape[1]:,} filters"
    print(f"{title:<52}{their_time:9.2f} s{our_time:9.3f} s{ratio:8.1f}x{error:10.1e}", flush=True)
    return ratio, error


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=list(TARGETS), default="cpu")
    parser.add_argument("--quick", action="store_true", help="small sizes, and no speed target")
    parser.add_argument("--video", type=Path, help="a movie to time, instead of a generated one")
    options = parser.parse_args(argv)
    device, quick = resolve_device(options.device), options.quick
    frames = drifting_scene(*((90, 32, 32) if quick else (9000, 96, 96)))
    short = frames[: len(frames) // 3]
    peer, repeats = fastest_peer(short.astype(float), options.device, quick), 1 if quick else 2

    def from_frames(space: MotionEnergy, frames: Values) -> tuple[float, float]:
        return compare(
            "{:,} frames of {} x {}".format(*frames.shape),
            lambda: np.asarray(space(Stream.from_array(frames, rate=RATE), device=device)),
            partial(peer, space, frames.astype(float)),
            repeats,
        )

    print(f"pymoten's fastest set-up here: {peer}")
    if options.device == "cpu" and not find_spec("torch"):
        print("torch is not installed, so pymoten is slower than it can be")
    print(f"{'':<52}{'pymoten':>11}{'calcarine':>11}{'ratio':>9}{'error':>10}")
    ratio, error = from_frames(MotionEnergy(), frames)
    large = drifting_scene(20, 64, 64) if quick else short
    error = max(error, from_frames(MotionEnergy.nishimoto(), large)[1])

    with tempfile.TemporaryDirectory() as folder:
        path = options.video or Path(folder) / "scene.mp4"
        if not options.video:
            scene = drifting_scene(*((20, 64, 64) if quick else (900, 360, 640)))
            write_video(path, ((2.55 * frame).astype(np.uint8) for frame in scene), RATE)
        video = read_video(path)
        size = read_video(path, size=32 if quick else 96).shape[1:3]
        space = MotionEnergy(size=size)
        compare(
            "video file, {:,} frames of {} x {}".format(*video.shape),
            lambda: np.asarray(space(read_video(path), device=device)),
            partial(peer.from_file, space, path, size, round(video.rate)),
            repeats,
        )
    print("From a file the two scale and round pixels differently, so that error is not checked.")
    target = TARGETS[options.device]
    missed = not quick and ratio < target
    if not quick:
        print(f"Target of {target}x on the first row: {'MISSED' if missed else 'met'}")
    if not error <= TOLERANCE:
        print(f"The amplitudes differ by more than {TOLERANCE:g}")
        return 1
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
