"""The cases of interfaces.py for the commands of electrophysiology."""

from functools import partial

import interfaces_studies as studies
import numpy as np
import pandas as pd
import spike_detection
from interfaces_studies import OUT, RUNS, Case, Scale, Study

import calcarine as cal

_WINDOW = (0.05, 0.15)
_TRIALS = f"""
stimulus = {{ path = "images.npy", rate = 1 }}
response = {{ path = "spikes.csv", trial_table = "trials.csv", window = {list(_WINDOW)} }}
features.raw = {{}}
"""


def detect(scale: Scale) -> Case:
    folder, seconds, out = scale.folder("voltage"), scale(1, 15), OUT / "spikes.h5"
    path, _ = spike_detection.simulate(folder, seconds, 2**14)
    voltage = cal.Stream.from_array(np.asarray(cal.read_voltage(folder)), spike_detection.RATE)
    return Case(
        f"{seconds} s x {voltage.width} channels",
        partial(cal.detect_spikes, voltage),
        lambda: cal.detect_spikes(cal.read_voltage(folder), out=out),
        ["detect", folder, "--out", out],
        ("SciPy, in memory", partial(spike_detection.plain, path)),
    )


def quality(scale: Scale) -> Case:
    folder, (images, repeats, units) = scale.folder("flashes"), scale((20, 6, 8), (400, 10, 100))
    rng, shown = np.random.default_rng(0), np.tile(np.arange(images), repeats)
    counts = rng.poisson(rng.gamma(2, 1, (images, units))[shown])
    trial, unit = (np.repeat(each.ravel(), counts.ravel()) for each in np.indices(counts.shape))
    times = (1 + trial / 4 + rng.uniform(*_WINDOW, len(trial))).round(5)
    onsets = 1 + np.arange(len(shown)) / 4
    pd.DataFrame({"time": times, "unit": unit}).to_csv(folder / "spikes.csv", index=False)
    pd.DataFrame({"onset": onsets, "image": shown}).to_csv(folder / "trials.csv", index=False)
    np.save(folder / "images.npy", rng.random((images, 4)))
    (folder / "study.toml").write_text(_TRIALS)

    def files() -> cal.SiteQuality:
        trials = cal.read_spikes(folder / "spikes.csv").trials(onsets, shown)
        return cal.site_quality(trials.rates(*_WINDOW))

    return Case(
        f"{len(shown):,} trials x {units} units",
        partial(cal.site_quality, counts.reshape(repeats, images, units)),
        files,
        ["quality", folder / "study.toml"],
        ("pandas, reading", partial(pd.read_csv, folder / "spikes.csv")),
    )


def probe(scale: Scale) -> Case:
    """One channel of a Volterra model of several cells."""
    folder, (side, cells) = scale.folder("probed"), scale((8, 1), (24, 8))
    frames = np.random.default_rng(0).integers(256, size=(RUNS, 300, 8, 8, 3), dtype=np.uint8)
    patches = frames[:, :, 3:5, 3:5].mean(axis=(2, 3)).astype(np.float32)
    frames = frames.repeat(side // 8, axis=2).repeat(side // 8, axis=3)
    stimuli = studies.arrays(folder / "x{run}.npy", frames)
    responses = studies.arrays(folder / "y{run}.npy", studies.driven_by(patches, cells))
    settings = "features.raw = {}\nregressor = { kind = 'boosted_volterra', max_rounds = 1 }"
    study = Study(folder, stimuli, responses, cal.Raw(), settings)
    model = cal.load(study.fitted)
    shown = cal.Stream.from_array(np.resize(frames, (5_000, *frames.shape[2:])), 1)
    return Case(
        f"{side} x {side} pixels",
        partial(cal.probe, model, 0),
        lambda: cal.probe(cal.load(study.fitted), 0).plot().savefig(OUT / "tuning.png"),
        ["probe", study.fitted, "--channel", 0, "--out", OUT / "probed"],
        ("predicting 5,000 frames", lambda: np.asarray(model.predict(shown))),
        before=OUT.mkdir,
    )


UNITS = {each.__name__: each for each in (detect, quality, probe)}
