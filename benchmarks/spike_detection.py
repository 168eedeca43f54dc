"""Threshold detection on simulated voltage: 96 channels at 20 kHz, from an Open Ephys file.

    python benchmarks/spike_detection.py

The time covers opening the file, measuring the noise, filtering and detecting. The peer is the
plain way: SciPy's filter on the whole recording in memory, and NumPy for the crossings.
"""

import json
import sys
import tempfile
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, parser, timed
from scipy import signal

import calcarine as cal

RATE, CHANNELS, MICROVOLTS = 20_000, 96, 0.195
SPIKE = -80 * np.exp(-0.5 * (np.arange(-10, 11) / 2.5) ** 2)


def simulate(folder: Path, seconds: int, border: int) -> tuple[Path, Any]:
    """Write noise, a slow wave and spikes. Return the file, and (spikes, channels) peak samples."""
    rng, length = np.random.default_rng(0), seconds * RATE
    # About 20 spikes/s. Some lie within half a millisecond of every multiple of `border`.
    step = border / round(border / 1000)
    centres = np.round(np.arange(step, length - 50, step)).astype(int)
    planted = centres[:, None] + rng.integers(-10, 11, (len(centres), CHANNELS))
    values = 10 * rng.standard_normal((length, CHANNELS), np.float32)
    values += 300 * np.sin(2 * np.pi * 8 * np.arange(length, dtype=np.float32) / RATE)[:, None]
    for offset, height in enumerate(SPIKE, -10):
        values[planted + offset, np.arange(CHANNELS)] += height
    place = folder / "experiment1/recording1/continuous/array"
    place.mkdir(parents=True)
    np.round(values / MICROVOLTS).astype("<i2").tofile(place / "continuous.dat")
    np.save(place / "sample_numbers.npy", np.arange(length))
    channels = [
        {"channel_name": f"CH{at}", "bit_volts": MICROVOLTS, "units": "uV"}
        for at in range(CHANNELS)
    ]
    stream = {"folder_name": "array/", "sample_rate": RATE, "channels": channels}
    structure = json.dumps({"continuous": [stream], "events": []})
    (place.parents[1] / "structure.oebin").write_text(structure)
    return place / "continuous.dat", planted


def plain(path: Path, levels: Any = None) -> list[Any]:
    values = np.fromfile(path, "<i2").reshape(-1, CHANNELS).T * MICROVOLTS
    sections = signal.butter(3, (300, 6000), "bandpass", fs=RATE, output="sos")
    events = []
    for channel, trace in enumerate(values):
        filtered = signal.sosfiltfilt(sections, trace, padlen=2000)
        below = filtered < -3 * (filtered.std() if levels is None else levels[channel])
        events.append(1 + np.flatnonzero(below[1:] > below[:-1]))
    return events


def main(argv: Sequence[str] | None = None) -> int:
    options = parser(__doc__).parse_args(argv)
    seconds = 5 if options.quick else 60
    report = Report(f"{seconds} s of {CHANNELS} simulated channels at 20 kHz", options.quick)
    blank = np.broadcast_to(np.float32(0), (RATE, CHANNELS))
    border = cal.bandpass(cal.Stream.from_array(blank, RATE)).block
    with tempfile.TemporaryDirectory() as folder:
        path, planted = simulate(Path(folder), seconds, border)
        cal.read_voltage(folder)  # imports are not timed
        ours, spikes = timed(lambda: cal.detect_spikes(cal.read_voltage(folder)))
        theirs, _ = timed(lambda: plain(path))
        expected = plain(path, spikes.properties["noise"])
        tracemalloc.start()
        cal.detect_spikes(cal.read_voltage(folder))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    found = [np.round(spikes[name] * RATE).astype(int) for name in spikes.names]
    hits = np.column_stack(
        [
            np.searchsorted(events, peaks + 3) > np.searchsorted(events, peaks - 7)
            for events, peaks in zip(found, planted.T, strict=True)
        ]
    )
    at_border = np.abs((planted + border // 2) % border - border // 2) <= 10
    differing = sum(len(np.setxor1d(a, b)) for a, b in zip(found, expected, strict=True))
    total, speed = int(spikes.totals.sum()), seconds / ours
    report.row("calcarine", f"{ours:.2f} s, {speed:.0f}x real time", "10x", speed >= 10)
    report.row("SciPy on the whole recording", f"{theirs:.2f} s, {seconds / theirs:.0f}x real time")
    report.row("peak memory allocated", f"{peak / 1e6:.0f} MB")
    for name, some in (("planted spikes found", hits), ("those at chunk borders", hits[at_border])):
        report.row(name, f"{some.sum():,} of {some.size:,}", "99.9%", some.mean() >= 0.999)
    report.row("crossings of noise", f"{(total - hits.sum()) / CHANNELS / seconds:.1f}/s a channel")
    figure = f"{differing} of {total:,}"
    report.row(
        "events unlike SciPy's at the same thresholds", figure, "0.01%", differing <= total / 1e4
    )
    return report.status


if __name__ == "__main__":
    sys.exit(main())
