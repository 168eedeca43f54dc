"""The cases of interfaces.py that fit a study: each kind of model, and each feature space."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import interfaces_studies as studies
import numpy as np
import pandas as pd
from interfaces_studies import LAGS, OUT, RUNS, Case, Job, Part, Scale, Study

import calcarine as cal


def _fitting(study: Study, size: str, arrays: Job, peer: tuple[str, Job]) -> Case:
    return Case(size, arrays, study.fit_and_score, ["fit", study.file(), "--out", OUT], peer)


def _regression(
    scale: Scale,
    name: str,
    shape: tuple[int, int, int],
    regressor: Any,
    settings: str,
    peer: tuple[str, Callable[[Any, Any], Any]],
    counts: bool = False,
) -> Case:
    """`shape` is a run's samples, the features and the channels."""
    folder, (seconds, width, channels) = scale.folder(name), shape
    stimuli = studies.columns(folder, seconds, width)
    driven = studies.driven_by(stimuli.in_memory, channels)
    if counts:
        draw = np.random.default_rng(5).poisson
        driven = [draw(np.exp(0.5 * y / y.std(axis=0))).astype(np.float32) for y in driven]
    responses = studies.arrays(folder / "y{run}.npy", driven)
    X = studies.design_of(stimuli.in_memory)
    X /= X.std(axis=0)
    Y, n = np.concatenate(responses.in_memory), seconds * (RUNS - 1)
    study = Study(folder, stimuli, responses, cal.Raw(), settings, regressor)

    def bare() -> Any:
        return regressor.fit(X[:n], Y[:n], groups=np.arange(n) // seconds).predict(X[n:])

    size = f"{n:,} x {X.shape[1]:,} x {channels:,}"
    return _fitting(study, size, bare, (peer[0], partial(peer[1], X[:n], Y[:n])))


_MOMENTS = "XᵀX and XᵀY", lambda X, Y: (X.T @ X, X.T @ Y)
_RAW = "features.raw = {}\n"


def ridge_wide(scale: Scale) -> Case:
    shape = scale((150, 20, 300), (300, 500, 8_000))
    return _regression(scale, "wide", shape, cal.RidgeCV(), _RAW, _MOMENTS)


def ridge_long(scale: Scale) -> Case:
    shape = scale((2_000, 10, 20), (30_000, 150, 120))
    return _regression(scale, "long", shape, cal.RidgeCV(), _RAW, _MOMENTS)


def banded_ridge(scale: Scale) -> Case:
    folder, (seconds, channels) = scale.folder("banded"), scale((100, 200), (200, 2_000))
    rng, widths = np.random.default_rng(4), scale((20, 5), (300, 40))
    wide, narrow = (
        studies.arrays(
            folder / f"x{width}-{{run}}.npy",
            [studies.synthetic.features(rng, seconds, width) for _ in range(RUNS)],
        )
        for width in widths
    )
    responses = studies.arrays(folder / "y{run}.npy", studies.driven_by(narrow.in_memory, channels))
    settings = (
        f"features.a.kind = 'raw'\nfeatures.b = {{ kind = 'raw', stimulus = {narrow.entry} }}"
    )
    both = Part(
        wide.size,
        seconds,
        [],
        list(zip(wide.paths, narrow.paths, strict=True)),
        lambda paths: dict(zip("ab", map(wide.read, paths), strict=True)),
        wide.entry,
    )
    study = Study(folder, both, responses, {"a": cal.Raw(), "b": cal.Raw()}, settings)
    X = np.hstack([studies.design_of(part.in_memory) for part in (wide, narrow)])
    X /= X.std(axis=0)
    Y, n = np.concatenate(responses.in_memory), seconds * (RUNS - 1)
    regressor = cal.BandedRidgeCV(bands=[len(LAGS) * width for width in widths])

    def bare() -> Any:
        return regressor.fit(X[:n], Y[:n], groups=np.arange(n) // seconds).predict(X[n:])

    size, peer = f"{n:,} x {X.shape[1]:,} x {channels:,}", partial(_MOMENTS[1], X[:n], Y[:n])
    return _fitting(study, size, bare, (_MOMENTS[0], peer))


def kernel_ridge(scale: Scale) -> Case:
    from sklearn.kernel_ridge import KernelRidge

    shape = scale((80, 10, 50), (400, 25, 1_000))
    peer = "scikit-learn, one penalty", KernelRidge(kernel="rbf").fit
    settings = _RAW + "regressor = { kind = 'kernel_ridge', gamma = 'scale' }"
    return _regression(scale, "kernel", shape, cal.KernelRidgeCV(gamma="scale"), settings, peer)


def boosted_volterra(scale: Scale) -> Case:
    from sklearn.neural_network import MLPRegressor

    shape = scale((400, 5, 2), (3_000, 40, 8))
    network = MLPRegressor(hidden_layer_sizes=64, early_stopping=True, random_state=0)
    settings = _RAW + "regressor = 'boosted_volterra'"
    peer = "scikit-learn's MLP", network.fit
    return _regression(scale, "volterra", shape, cal.BoostedVolterra(), settings, peer)


def poisson_glm(scale: Scale) -> Case:
    shape = scale((2_000, 10, 10), (10_000, 40, 40))
    settings = _RAW + "regressor = 'poisson_glm'"
    return _regression(scale, "glm", shape, cal.PoissonGLM(), settings, _MOMENTS, counts=True)


def _features(
    scale: Scale,
    kind: str,
    space: Any,
    stimuli: Part,
    peer: tuple[str, Job],
    settings: str = "",
    regressor: Any = None,
) -> Case:
    """On arrays the features alone are timed. The fits are to 100 channels of noise."""
    folder, shape = scale.folder(kind), (RUNS, stimuli.seconds, 100)
    noise = np.random.default_rng(3).standard_normal(shape, np.float32)
    responses = studies.arrays(folder / "y{run}.npy", noise)
    study = Study(folder, stimuli, responses, space, f"[features.{kind}]\n{settings}", regressor)
    return _fitting(study, stimuli.size, partial(studies.features_of, space, stimuli), peer)


def decoding_alone(movies: Part) -> tuple[str, Job]:
    import av

    def decode() -> None:
        for path in movies.paths:
            with av.open(path) as file:
                file.streams.video[0].thread_type = "AUTO"
                for _ in file.decode(video=0):
                    pass

    return "decoding the video", decode


def _of_movies(kind: str, make: Callable[[], Any], scale: Scale) -> Case:
    movies = studies.movie(scale)
    # The small frames are too coarse for the finest filters.
    size = {"size": 64} if kind == "nishimoto" and not scale.large else {}
    settings = "size = 64" if size else ""
    return _features(scale, kind, make(**size), movies, decoding_alone(movies), settings)


def _reading(tables: Part) -> list[pd.DataFrame]:
    return [pd.read_csv(path, sep="\t") for path in tables.paths]


def _counting(tables: Part) -> tuple[str, Job]:
    def count() -> Any:
        return [pd.crosstab(each.onset // 1, each.iloc[:, 2]) for each in _reading(tables)]

    return "pandas, counting", count


def events(scale: Scale) -> Case:
    names = [f"type {number}" for number in range(scale(4, 40))]
    shape = scale((100, 0.5), (2_000, 10))
    tables = studies.tables(scale.folder("tables"), "trial_type", names, *shape)
    return _features(scale, "events", cal.Events(), tables, _counting(tables))


def categories(scale: Scale) -> Case:
    labels = studies.labels(scale)
    return _features(scale, "categories", cal.Categories(), labels, _counting(labels))


def word_rate(scale: Scale) -> Case:
    stories = studies.stories(scale)
    peer = "pandas, reading", partial(_reading, stories)
    return _features(scale, "word_rate", cal.WordRate(), stories, peer)


def word_embedding(scale: Scale) -> Case:
    path, stories = studies.word_vectors(scale), studies.stories(scale)
    peer = "pandas, reading the vectors", partial(pd.read_csv, path, sep=" ", header=None)
    space = cal.WordEmbedding(path)
    space.columns()  # a process indexes the file once, and no column should pay for another
    return _features(scale, "word_embedding", space, stories, peer, f"path = '{path}'")


def cooccurrence(scale: Scale) -> Case:
    stories, path = studies.stories(scale), scale.root / "corpus.txt"
    spoken = np.concatenate([each.type for each in stories.in_memory])
    count = scale(10_000, 2_000_000)
    lines = np.random.default_rng(2).choice(spoken.astype(object), (count // 20, 20))
    path.write_text("\n".join(map(" ".join, lines)), "utf-8")
    peer = "counting the words", lambda: Counter(path.read_text("utf-8").split())
    space, settings = cal.Cooccurrence(path, basis=250), f"corpus = '{path}'\nbasis = 250"
    return _features(scale, "cooccurrence", space, stories, peer, settings)


def language_model(scale: Scale) -> Case:
    import torch
    import transformers

    folder, stories = studies.language_network(scale), studies.stories(scale)
    network = transformers.AutoModel.from_pretrained(folder)
    tokens = torch.ones(sum(map(len, stories.in_memory)) // 120, 120, dtype=torch.long)
    peer = "torch, one pass", torch.no_grad()(lambda: [network(t) for t in tokens.split(8)][:0])
    space, settings = cal.LanguageModel(str(folder), 4), f"name = '{folder}'\nlayer = 4"
    return _features(scale, "language_model", space, stories, peer, settings)


def _of_sounds(kind: str, make: Callable[[], Any], scale: Scale) -> Case:
    from scipy import signal

    sounds, size = studies.sounds(scale), studies.SOUND_RATE // 40

    def transform() -> None:
        for each in sounds.in_memory:
            signal.spectrogram(np.asarray(each), nperseg=size, noverlap=size * 3 // 5, nfft=1152)

    return _features(scale, kind, make(), sounds, ("SciPy's spectrogram", transform))


def basis(scale: Scale) -> Case:
    places = studies.columns(scale.folder("places"), scale(200, 20_000), 2)
    space, values = cal.Basis(n=(8, 8)), np.concatenate(places.in_memory)
    peer = "a histogram", partial(np.histogram2d, *values.T, 8)
    return _features(scale, "basis", space, places, peer, "n = [8, 8]")


def network(scale: Scale, kind: str = "network") -> Case:
    import torch

    folder, images = studies.vision_network(scale), studies.photographs(scale)
    module = cal.load_network(folder).to(memory_format=torch.channels_last)
    ready = torch.from_numpy(np.concatenate(images.in_memory)).permute(0, 3, 1, 2) / 255
    peer = "torch, on tensors", torch.no_grad()(lambda: [module(t) for t in ready.split(16)])
    space = cal.Network(str(folder), "stages.3")
    settings = f"network = '{folder}'\nlayers = 'stages.3'"
    ridge = kind == "network"  # otherwise the default, which is the readout
    settings += "\nkind = 'network'" + "\n[regressor]\nkind = 'ridge'" * ridge
    return _features(scale, kind, space, images, peer, settings, cal.RidgeCV() if ridge else None)


def gaussian_readout(scale: Scale) -> Case:
    return network(scale, "gaussian_readout")


MODELS = {
    each.__name__: each
    for each in (ridge_wide, ridge_long, banded_ridge, kernel_ridge, poisson_glm, boosted_volterra)
}
_OF_MOVIES = {
    "pixels": cal.Pixels,
    "lab": cal.Lab,
    "gabors": cal.Gabors,
    "motion_energy": cal.MotionEnergy,
    "nishimoto": cal.MotionEnergy.nishimoto,
}
_OF_SOUNDS = {
    "spectrogram": cal.Spectrogram,
    "cochleagram": cal.Cochleagram,
    "envelope": cal.Envelope,
}
_OTHERS = events, categories, word_rate, word_embedding, cooccurrence, language_model, basis
FEATURES = {
    **{kind: partial(_of_movies, kind, make) for kind, make in _OF_MOVIES.items()},
    **{each.__name__: each for each in (network, gaussian_readout, *_OTHERS)},
    **{kind: partial(_of_sounds, kind, make) for kind, make in _OF_SOUNDS.items()},
}
