"""Does a repeated stimulus leak into held-out scores? Every feature space, on simulated nulls.

Each moment of each stimulus evokes a response of its own, as reliable as the noise is large, that
has nothing to do with any feature. An honest score is zero, and 5% of p-values fall below 0.05.
"""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from harness import Report, parser
from scipy.ndimage import gaussian_filter

import calcarine as cal

RUNS, SECONDS, FRAME_RATE, SOUND_RATE = 4, 120, 10, 8000
LAGS, DELAY = cal.Lags(1, 3), 2
WORDS = np.array(["".join(each) for each in product("bdgklmprst", "aeiou", "lnrs")])
# How many seconds an item lasts, and whether each run has them in a new order.
DESIGNS = {
    "repeated runs": (SECONDS // 2, False),
    "reshuffled clips": (10, True),
    "reshuffled images": (1, True),
    "added covariate": (10, True),
}
Maker = Callable[[np.random.Generator, int, int], Callable[[np.ndarray], Any]]


def vectors(rng: np.random.Generator, count: int, seconds: int) -> Callable[[np.ndarray], Any]:
    items = rng.standard_normal((count, seconds, 100))
    return lambda order: cal.Stream.from_array(np.concatenate(items[order]), 1)


def frames(rng: np.random.Generator, count: int, seconds: int) -> Callable[[np.ndarray], Any]:
    """Smooth colour noise, which is still if it lasts a second."""
    shape = (count, seconds * FRAME_RATE, 16, 16, 3)
    noise = gaussian_filter(rng.standard_normal(shape, "f4"), (0, 3, 1.5, 1.5, 0))
    noise = noise if seconds > 1 else noise[:, :1].repeat(FRAME_RATE, axis=1)
    items = (128 + 50 * noise / noise.std()).clip(0, 255).astype(np.uint8)
    return lambda order: cal.Stream.from_array(np.concatenate(items[order]), FRAME_RATE)


def sounds(rng: np.random.Generator, count: int, seconds: int) -> Callable[[np.ndarray], Any]:
    """Chords of eight wavering tones."""
    time, items = np.arange(seconds * SOUND_RATE) / SOUND_RATE, []
    for _ in range(count):
        knots = np.linspace(0, seconds, 8 * seconds + 1)
        loudness = [np.interp(time, knots, rng.exponential(size=len(knots))) for _ in range(8)]
        pitch = np.geomspace(200, 3000, 8) * rng.uniform(0.85, 1.15, 8)
        items.append(np.sum(loudness * np.sin(2 * np.pi * pitch[:, None] * time), 0, dtype="f4"))
    return lambda order: cal.Stream.from_array(
        np.concatenate([items[at] for at in order])[:, None], SOUND_RATE
    )


def tables(
    rng: np.random.Generator, count: int, seconds: int, kinds: int = len(WORDS)
) -> Callable[[np.ndarray], Any]:
    """Four words a second or, for an image, four labels at once."""
    labels = rng.choice(WORDS[:kinds], (count, 4 * seconds))
    within = np.sort(rng.uniform(0, seconds - 0.2, labels.shape)) * (seconds > 1)

    def table(order: np.ndarray) -> cal.EventTable:
        onsets = within[order] + seconds * np.arange(len(order))[:, None]
        return cal.EventTable(onsets.ravel(), 0.2, labels[order].ravel())

    return table


def _network() -> Any:
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 5, 4), torch.nn.ReLU())
    return cal.Network(layers.eval(), "1", size=16)


def _embedding(folder: Path) -> Any:
    values = np.random.default_rng(0).standard_normal((len(WORDS), 50)).round(3)
    lines = (" ".join([word, *map(str, row)]) for word, row in zip(WORDS, values, strict=True))
    (folder / "vectors.txt").write_text("\n".join(lines))
    return cal.WordEmbedding(folder / "vectors.txt")


def _row_means(block: np.ndarray) -> np.ndarray:
    return block.mean(axis=2).reshape(len(block), -1)


def spaces(folder: Path) -> dict[str, tuple[Callable[[], Any], Maker]]:
    return {
        "raw": (cal.Raw, vectors),
        "pixels": (partial(cal.Pixels, 8), frames),
        "lab": (partial(cal.Lab, 6), frames),
        "gabors": (partial(cal.Gabors, (0, 2, 4), (0, 45, 90, 135)), frames),
        "motion_energy": (partial(cal.MotionEnergy, spatial_frequencies=(0, 2)), frames),
        "network": (_network, frames),
        "function": (partial(cal.Function, _row_means), frames),
        "spectrogram": (partial(cal.Spectrogram, 24, 150, 3800), sounds),
        "events": (cal.Events, partial(tables, kinds=40)),
        "categories": (partial(cal.Categories, taxonomy="flat"), tables),
        "word_rate": (cal.WordRate, tables),
        "word_embedding": (partial(_embedding, folder), tables),
        "cooccurrence": (partial(cal.Cooccurrence, basis=50), tables),
        "language_model": (
            partial(cal.LanguageModel, "distilbert/distilgpt2", 1, 16, components=50),
            tables,
        ),
    }


def null_runs(maker: Maker, design: str, channels: int, seed: int) -> list[cal.Run]:
    """`RUNS` of the same items, and one more that has them in its first half and then new ones."""
    rng, (seconds, shuffled) = np.random.default_rng(seed), DESIGNS[design]
    count = SECONDS // seconds
    show = maker(rng, count + count // 2, seconds)
    evoked = rng.standard_normal((count + count // 2, seconds, channels), "f4")
    orders = [rng.permutation(count) if shuffled else np.arange(count) for _ in range(RUNS + 1)]
    orders[-1][count // 2 :] = count + np.arange(count // 2)
    runs = []
    for order in orders:
        response = rng.standard_normal((SECONDS, channels), "f4")
        response[DELAY:] += np.concatenate(evoked[order])[:-DELAY]
        speed = cal.Stream.from_array(rng.standard_normal((SECONDS, 1)), 1)
        stimuli = {"shown": show(order), "speed": speed}
        runs.append(cal.Run(stimuli, cal.Stream.from_array(response, 1, kind="bold")))
    return runs


def null_scores(
    space: Any, design: str, runs: list[cal.Run], repeats: str = "together"
) -> Iterator[Any]:
    """Permutation tests of a cross-validation, and of a model on the last run."""
    covariate = {"speed": cal.Raw()} if design == "added covariate" else {}
    regressor = cal.RidgeCV()  # one penalty, as the weighting of bands has no part in a leak
    encoder = cal.Encoder({"shown": space, **covariate}, LAGS, regressor, repeats=repeats)
    yield cal.permutation_test(cal.cross_validate(encoder, runs[:-1]), n_permutations=199)
    yield cal.permutation_test(encoder.fit(runs[:-1]), runs[-1], n_permutations=199)


def main(arguments: list[str] | None = None) -> int:
    options = parser(__doc__)
    options.add_argument("--only", nargs="*", help="feature spaces, as a study file names them")
    chosen = options.parse_args(arguments)
    logging.getLogger("calcarine").setLevel(logging.ERROR)
    report = Report("Mean r and share of p < 0.05: cross-validated | held-out run", chosen.quick)
    channels, seeds = (200, 1) if chosen.quick else (2500, 4)
    with tempfile.TemporaryDirectory() as folder:
        known = spaces(Path(folder))
        cells = [(name, design, "together") for name in chosen.only or known for design in DESIGNS]
        for name, design, repeats in [*cells, ("raw", "repeated runs", "apart")]:
            space, maker = known[name][0](), known[name][1]
            tests = [
                list(null_scores(space, design, null_runs(maker, design, channels, seed), repeats))
                for seed in range(seeds)
            ]
            r = np.mean([[each.r.mean() for each in pair] for pair in tests], axis=0)
            hits = np.mean([[np.mean(each.p < 0.05) for each in pair] for pair in tests], axis=0)
            figure = " | ".join(f"{a:+.3f} {b:5.1%}" for a, b in zip(r, hits, strict=True))
            if repeats == "apart":
                report.row(f'control: {name}, {design}, repeats="apart"', figure)
            else:
                met = r.max() < 0.02 and hits.max() <= 0.06
                report.row(f"{name}, {design}", figure, "r < 0.02, at most 6%", met)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
