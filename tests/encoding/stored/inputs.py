"""Simulated runs for the stored files. Each seed has stimuli of its own.

The stored results belong to these values, so never change one. They come from NumPy's generator
of fixed streams.
"""

import os
from pathlib import Path

import nibabel as nib
import numpy as np

import calcarine as cal

WORDS = ["dog", "cat", "rat", "car", "bus", "van"]
TAXONOMY = {word: ["animal" if at < 3 else "vehicle"] for at, word in enumerate(WORDS)}
GRID = np.diag([3.0, 3, 3, 1])


def respond(causes, rng, delay=0):
    """Six channels, each a fixed mixture of the causes `delay` samples before, with noise."""
    causes = causes.reshape(len(causes), -1) * 1.0
    causes = (causes - causes.mean(axis=0)) / causes.std()
    mixing = np.random.RandomState(99).randn(causes.shape[1], 6) / np.sqrt(causes.shape[1])
    return np.roll(causes @ mixing, delay, axis=0) + 0.5 * rng.randn(len(causes), 6)


def drifting(values):
    return 1000 + 10 * values + np.linspace(0, 30, len(values))[:, None]


UNITS = {
    "signal": lambda values, rng: values + rng.randn(6),
    "scanner": lambda values, rng: drifting(values),
    "counts": lambda values, rng: rng.poisson(np.exp(values.clip(-3, 2))),
    "float counts": lambda values, rng: 1.0 * rng.poisson(np.exp(values.clip(-3, 2))),
    "float32": lambda values, rng: np.float32(values),
}


def arrays(seed, *, count=120, width=3, rate=1, delay=0, units="signal", **described):
    rng = np.random.RandomState(seed)
    x = rng.randn(count, width)
    y = UNITS[units](respond(x, rng, delay), rng)
    x = np.float32(x) if units == "float32" else x
    response = cal.Stream.from_array(y, rate, **described)
    return cal.Run(cal.Stream.from_array(x, rate), response, {"day": seed // 2})


def uneven(seed):
    """A feature that is nearly silent in the first runs, a rare binary one, and a constant one."""
    rng = np.random.RandomState(seed)
    x = rng.randn(120, 5)
    x[:, 2] *= 1e-5 if seed < 3 else 1e-3
    x[:, 3], x[:, 4] = np.arange(120) == 10 + 7 * seed, 2
    return cal.Run(cal.Stream.from_array(x, 1), cal.Stream.from_array(respond(x, rng), 1))


def untidy(seed):
    """Censored samples, confounds, a channel that one run lacks, and a constant one."""
    rng, run = np.random.RandomState(100 + seed), arrays(seed, count=80, rate=0.5, delay=2)
    confounds, y = rng.randn(80, 2), drifting(np.asarray(run.response))
    y += 5 * confounds[:, :1]
    y[:, 4], y[:, 5] = np.nan if seed == 1 else y[:, 4], 7
    response = cal.Stream.from_array(y, 0.5, kind="bold")
    return cal.Run(run.stimulus, response, valid=rng.rand(80) > 0.1, confounds=confounds)


def repeating(seed):
    """The first two runs show one stimulus."""
    x = np.asarray(arrays(max(seed, 1)).stimulus)
    y = respond(x, np.random.RandomState(200 + seed))
    return cal.Run(cal.Stream.from_array(x, 1), cal.Stream.from_array(y, 1))


def pictures(count, rng, side=16):
    coarse = rng.randint(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return coarse.repeat(side // 4, axis=1).repeat(side // 4, axis=2)


def images(seed, side=16):
    rng = np.random.RandomState(seed)
    shown = pictures(30, rng, side)
    y = respond(shown[:, :: side // 2, :: side // 2, 1], rng)
    return cal.Run(cal.Stream.from_array(shown, 1), cal.Stream.from_array(y, 1))


def movie(seed):
    rng = np.random.RandomState(seed)
    contrast = rng.rand(30)
    frames = 128 + contrast.repeat(6)[:, None, None, None] * (pictures(180, rng) - 128.0)
    y = cal.Stream.from_array(respond(contrast, rng, 1), 1)
    return cal.Run(cal.Stream.from_array(np.uint8(frames), 6), y)


def sound(seed):
    """Noise of changing loudness with no high frequencies, so that the upper bands are empty."""
    rng = np.random.RandomState(seed)
    loudness, spectrum = rng.rand(60), np.fft.rfft(rng.randn(6000))
    spectrum[1000:] = 0
    wave = np.fft.irfft(spectrum) * np.interp(np.arange(6000) / 100, np.arange(60), loudness)
    y = cal.Stream.from_array(respond(loudness, rng), 10)
    return cal.Run(cal.Stream.from_array(wave / 4, 1000), y)


def events(seed, kind="bold"):
    """Blocks of 6 s, with responses 4 s later in scanner units."""
    rng = np.random.RandomState(seed)
    shown = rng.permutation(24) % 6
    y = drifting(respond(np.eye(6)[shown].repeat(3, axis=0), rng, 2))
    table = cal.EventTable(6 * np.arange(24), 6, np.array(WORDS)[shown])
    return cal.Run(table, cal.Stream.from_array(y, 0.5, kind=kind))


def spikes(seed):
    rng = np.random.RandomState(seed)
    return cal.Spikes.from_times(np.sort(rng.uniform(0, 10, 200)), rng.randint(3, size=200))


def write_runs(name, folder, seeds):
    """A study's recordings and stimuli, with fixed times. Its movies are among the stored files."""
    for seed in seeds:
        if name == "bold":
            run = events(seed)
            rows = [
                f"{at}\t6\t{word}"
                for at, word in zip(run.stimulus.onset, run.stimulus.type, strict=True)
            ]
            _text(folder / f"run{seed}.tsv", ["onset\tduration\ttrial_type", *rows])
            motion = np.random.RandomState(seed).randint(100, size=72)
            _text(folder / f"confounds{seed}.tsv", ["trans_x", *map(str, motion)])
            volumes = np.int16(np.asarray(run.response)).T.reshape(1, 2, 3, -1)
            nib.Nifti1Image(volumes, GRID).to_filename(folder / f"run{seed}.nii")
            nib.Nifti1Image(np.ones((1, 2, 3), np.uint8), GRID).to_filename(folder / "mask.nii")
        elif name == "counts":
            run = arrays(seed, count=240, rate=20, delay=2, units="counts")
            np.save(folder / f"x{seed}.npy", np.int16(100 * np.asarray(run.stimulus)))
            np.save(folder / f"y{seed}.npy", np.int16(run.response))
        else:
            np.save(folder / f"y{seed}.npy", np.int16(100 * np.asarray(images(seed).response)) / 64)
    for file in folder.glob("*.*"):
        os.utime(file, (1.7e9, 1.7e9))


def _text(path: Path, lines):
    path.write_bytes("\n".join(lines).encode())
