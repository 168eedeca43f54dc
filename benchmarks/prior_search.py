"""Searching a prior of a million clips, and what indexing and projecting one costs.

The million clips are not movies: each is 64 random features, which a fitted model projects to 2,000
voxels. The search reads all 2,000, and cannot tell. Indexing and projecting are timed apart, on
H.264 files of generated scenes and 6,555 motion-energy filters, and scaled up from there.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from harness import Report, parser, timed

import calcarine as cal
from calcarine.demo.scenes import generate_scenes
from decoding.likelihood.calibration import Calibration
from decoding.reconstruction.choice import Evidence
from decoding.reconstruction.projection import Projection
from streams.compute.devices import to_host
from streams.sources import spans

PAPER_CLIPS = 18e6


def decoder_of(features, stimulus, voxels, rng, device):
    """A model of noise, with unit noise in every channel: only its size matters here."""
    noise = cal.Stream.from_array(rng.standard_normal((int(stimulus.duration), voxels), "f"), 1)
    encoder = cal.Encoder(features, cal.Lags(3, 6), cal.RidgeCV([10.0]))
    model, zeros = encoder.fit(cal.Run(stimulus, noise), device=device), np.zeros(voxels)
    known = Calibration(np.arange(voxels), zeros, np.eye(voxels, dtype="f"), zeros, False, zeros)
    decoder = cal.Decoder(model, voxels, device=device)
    decoder._calibration = known
    return decoder, noise


def search(report, folder, clips, volumes, voxels, rng, device):
    library = cal.Stream.from_array(rng.standard_normal((clips, 64), "f"), 1)
    stimulus = cal.Stream.from_array(rng.standard_normal((volumes, 64), "f"), 1)
    decoder, response = decoder_of(cal.Raw(), stimulus, voxels, rng, device)
    index = cal.Prior(library, index=folder).index(decoder.model)
    projection = Projection(decoder, index)
    evidence = Evidence.of(projection, cal.Run(stimulus, response), joint=True)
    process, resident = psutil.Process(), []

    def watch(*_):
        resident.append(process.memory_info().rss)

    seconds, (_, scores) = timed(lambda: evidence.search(100, progress=watch))
    peak = max(resident)

    # The bare product has its operand in memory as float32, and keeps nothing.
    put, rows = decoder.device.put, min(clips, 20_000)
    queries, tile = put(evidence.targets), put(projection.values(np.arange(rows)))
    bare = timed(lambda: to_host((queries @ tile.T)[:1, :1]), repeats=5)[0] * clips / rows
    report.row(
        f"top 100 of {clips:,} clips, {volumes} volumes x {voxels:,} voxels", f"{seconds:.1f} s"
    )
    name, ratio = f"  against the bare product (from {rows:,} rows), {bare:.1f} s", seconds / bare
    report.row(name, f"{ratio:.2f}x", "1.5x or less", ratio <= 1.5)
    report.row(
        "  the whole process's peak memory while searching",
        f"{peak / 1e6:.0f} MB",
        "under 2 GB",
        peak < 2e9,
    )
    some = evidence.targets[:: volumes // 4]
    blocks = (projection.values(np.arange(*span)) for span in spans(0, clips, 2048))
    plain = np.vstack([z @ some.T / np.sqrt(np.vecdot(z, z))[:, None] for z in blocks])
    best = -np.sort(-plain, axis=0)[:100].T
    error = np.abs(scores[:: volumes // 4] - best).max() / plain.std(axis=0).min()
    name = f"  worst score against a full sort, {len(some)} volumes"
    report.row(name, f"{error:.1g} SD", "exact", error < 1e-3)
    report.row("  scaled to 18 million clips", f"{seconds * PAPER_CLIPS / clips / 60:.1f} min")


def costs(report, folder, seconds, voxels, rng, device):
    frames = generate_scenes(seconds, rng, 15, 96)
    cal.write_video(folder / "clips.mp4", frames, 15)
    stimulus = cal.read_video(folder / "clips.mp4")[: 40 * 15]
    decoder, _ = decoder_of(cal.MotionEnergy.nishimoto(), stimulus, voxels, rng, device)
    prior = cal.Prior(folder / "clips.mp4", index=folder / "index")
    indexing, index = timed(lambda: prior.index(decoder.model, device=device))
    setting_up, projection = timed(lambda: Projection(decoder, index))
    # Ten copies make the work for each clip outweigh what is done once.
    projecting = timed(lambda: projection._write(index.shards * 10, lambda *_: None))[0] / 10
    report.row("setting up a decoder's projection", f"{setting_up:.1f} s")
    for name, time, pattern in (
        ("indexing 96 x 96 H.264 at 15 frames/s", indexing, "source-*/*/*"),
        (f"projecting to {voxels:,} voxels", projecting, "projection-*/shard-*/*"),
    ):
        size = sum(path.stat().st_size for path in index.folder.glob(pattern)) / len(index)
        report.row(name, f"{len(index) / time:,.0f} clips/s, {size / 1e3:.1f} kB a clip")
        hours = time / len(index) * PAPER_CLIPS / 3600
        report.row("  scaled to 18 million", f"{hours:.1f} h, {size * PAPER_CLIPS / 1e9:.0f} GB")


def main(argv=None):
    options = parser(__doc__).parse_args(argv)
    report, rng = Report("Prior search", options.quick), np.random.default_rng(0)
    clips, volumes, voxels, seconds = (
        (5000, 60, 50, 40) if options.quick else (10**6, 540, 2000, 1000)
    )
    with tempfile.TemporaryDirectory() as folder:
        search(report, Path(folder), clips, volumes, voxels, rng, options.device)
        costs(report, Path(folder), seconds, voxels, rng, options.device)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
