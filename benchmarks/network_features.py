"""Network features from files, against the bare network on tensors that are already in memory.

Both run the same layers of ResNet-18, with random weights. The bare network gets the faster of two
batch sizes, and does no decoding, scaling or pooling.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import Report, parser, timed
from PIL import Image

import calcarine as cal
from encoding.alignment.networks.backend import as_input
from encoding.alignment.networks.hub.vision import HubNetwork
from streams.frames import resize

LAYERS = ["stages.1", "stages.2", "stages.3"]


def scenes(count: int, side: int) -> np.ndarray:
    """Smooth colour with grain, which compresses about as photographs do."""
    rng = np.random.default_rng(0)
    smooth = resize(rng.integers(20, 220, (count, 12, 12, 3), dtype=np.uint8), (side, side))
    return np.minimum(smooth, 239) + rng.integers(16, size=(count, side, side, 1), dtype=np.uint8)


def main(argv: list[str] | None = None) -> int:
    options = parser(__doc__).parse_args(argv)
    count, side, repeats = (8, 64, 1) if options.quick else (96, 224, 3)
    report = Report(f"ResNet-18 on {count} frames of {side} x {side}", options.quick)
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], layer_type="basic"
    )
    network = HubNetwork(transformers.ResNetModel(config)).eval()
    space, frames = cal.Network(network, LAYERS), scenes(count, side)
    ready = as_input(frames, options.device)
    network.to(options.device, memory_format=torch.channels_last)

    def bare(batch: int) -> None:
        with torch.no_grad():
            for images in ready.split(batch):
                network(images).cpu()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(folder / f"{index}.jpg", quality=90)
        cal.write_video(folder / "movie.mp4", frames, 25)
        files = {
            "JPEG files": cal.read_images(folder),
            "a movie": cal.read_video(folder / "movie.mp4"),
        }
        jobs = {
            label: partial(np.asarray, space(stream, device=options.device))
            for label, stream in files.items()
        }
        jobs |= {batch: partial(bare, batch) for batch in (6, 32)}
        # In turns, so that a change in the machine's load touches all alike.
        rounds = [[timed(job)[0] for job in jobs.values()] for _ in range(repeats)]
    *ours, small, large = count / np.min(rounds, axis=0)
    best = max(small, large)
    report.row("The bare network on ready tensors", f"{best:.1f} frames/s")
    for label, speed in zip(files, ours, strict=True):
        figure = f"{speed:.1f} frames/s, {speed / best:.0%} of that"
        report.row(f"Three pooled layers from {label}", figure, "90%", speed >= 0.9 * best)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
