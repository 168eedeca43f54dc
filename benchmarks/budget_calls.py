"""Every public call that takes `memory`, on simulated data of any shape, for budget.py."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import calcarine as cal

Job = Callable[..., Any]
"""Takes `memory`. Its inputs were made beforehand."""

LAGS, CLEANING = cal.Lags(0, 1), cal.Cleaning(None, "run", False)
_TEST_SHARE = 0.25
_STUDY = """
held_out = {{ part = "test" }}
stimulus = {{ path = "{{part}}-{{run}}-x.npy", rate = 1 }}
response = {{ path = "{{part}}-{{run}}-y.npy", rate = 1 }}
lags = [0, {last}]
[features.raw]
"""


def taking_memory() -> set[str]:
    """The public functions, classes and methods that have a `memory` parameter."""

    def takes(call: Any) -> bool:
        try:
            return "memory" in inspect.signature(call).parameters
        except (TypeError, ValueError):
            return False

    found = set()
    for name in cal.__all__:
        value = getattr(cal, name)
        members = inspect.getmembers(value) if inspect.isclass(value) else []
        found |= {name} if takes(value) else set()
        found |= {f"{name}.{own}" for own, each in members if own[0] != "_" and takes(each)}
    return found - {"Plan", "Plan.of", "Stage"}  # their `memory` is an estimate, and not a budget


@dataclass(frozen=True)
class Size:
    """Each run has `samples`, and each space `features`. Some runs lack `absent` channels."""

    runs: int = 4
    samples: int = 200
    spaces: int = 1
    features: int = 8
    channels: int = 40
    absent: int = 0


@dataclass(frozen=True)
class Data:
    """Training and held-out runs of one size, and what is made from them before any measure."""

    size: Size
    folder: Path

    def _arrays(self, count: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        size, rng, made = self.size, np.random.default_rng(seed), []
        width = size.spaces * size.features
        for run in range(count):
            x = rng.standard_normal((size.samples, width), np.float32)
            y = rng.standard_normal((size.samples, size.channels), np.float32)
            y += x[:, np.arange(size.channels) % min(width, 4)]
            y[:, np.flatnonzero(rng.random(size.absent) < 0.25 * (run > 0))] = np.nan
            made.append((x, y))
        return made

    @cached_property
    def arrays(self) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
        held_out = max(2, int(_TEST_SHARE * self.size.runs))
        return {"train": self._arrays(self.size.runs, 0), "test": self._arrays(held_out, 1)}

    def _run(self, x: np.ndarray, y: np.ndarray) -> cal.Run:
        parts = enumerate(np.split(x, self.size.spaces, axis=1))
        stimuli = {f"s{index}": cal.Stream.from_array(part, 1) for index, part in parts}
        return cal.Run(stimuli, cal.Stream.from_array(y, 1))

    @cached_property
    def train(self) -> list[cal.Run]:
        return [self._run(*each) for each in self.arrays["train"]]

    @cached_property
    def test(self) -> list[cal.Run]:
        return [self._run(*each) for each in self.arrays["test"]]

    def encoder(self, regressor: Any = None, spaces: int | None = None) -> cal.Encoder:
        features = {f"s{index}": cal.Raw() for index in range(spaces or self.size.spaces)}
        return cal.Encoder(features, LAGS, regressor, cleaning=CLEANING)

    @cached_property
    def model(self) -> cal.Model:
        return self.encoder().fit(self.train)

    @cached_property
    def whole(self) -> tuple[np.ndarray, np.ndarray]:
        """X and Y of all training runs, with nothing missing."""
        x, y = map(np.concatenate, zip(*self.arrays["train"], strict=True))
        return x, np.nan_to_num(y, copy=False)

    @cached_property
    def spiking(self) -> list[cal.Run]:
        """The training runs and then one more, with counts."""
        pairs = [*self.arrays["train"], self.arrays["test"][0]]
        return [self._run(x, np.floor(np.abs(y))) for x, y in pairs]

    @cached_property
    def glm(self) -> cal.Model:
        encoder = cal.Encoder(self.encoder().features, LAGS, cal.PoissonGLM([100], history=2))
        return encoder.fit(self.spiking[:-1])

    def single(self, part: str, labelled: bool = False) -> list[cal.Run]:
        """Runs with one stimulus, which if `labelled` is a few columns of 0 and 1.

        A decoder refuses held-out runs that lack its channels, so those lack none.
        """
        stream = partial(cal.Stream.from_array, rate=1)
        return [
            cal.Run(
                stream((x[:, :4] > 0.5).astype(np.float32) if labelled else x),
                stream(np.nan_to_num(y) if part == "test" else y),
            )
            for x, y in self.arrays[part]
        ]

    def study(self, name: str, last: int = 1) -> Path:
        for part, arrays in self.arrays.items():
            for run, pair in enumerate(arrays):
                for letter, values in zip("xy", pair, strict=True):
                    if not (path := self.folder / f"{part}-{run}-{letter}.npy").exists():
                        np.save(path, values)
        (path := self.folder / f"{name}.toml").write_text(_STUDY.format(last=last))
        return path


def _estimator(make: Callable[..., Any], X: np.ndarray, Y: np.ndarray) -> Job:
    return lambda memory: make(memory=memory).fit(X, Y)


def _banded(data: Data) -> Job:
    count = max(2, data.size.spaces)
    widths = [len(each) for each in np.array_split(data.whole[0][0], count)]
    return _estimator(partial(cal.BandedRidgeCV, widths), *data.whole)


def _hierarchical(data: Data) -> Job:
    X, Y = data.whole
    return _estimator(cal.HierarchicalDecoder, Y, X[:, :4] > 0.5)


def _backward(kind: type, method: str, data: Data) -> Job:
    return partial(getattr(kind(cal.Raw(), LAGS, cleaning=CLEANING), method), data.single("train"))


def _categories(data: Data) -> Job:
    decoder = cal.CategoryDecoder(cal.Raw(), LAGS, cleaning=CLEANING)
    return partial(decoder.fit, data.single("train", labelled=True))


def _decode_categories(data: Data) -> Job:
    runs = data.single("train", labelled=True), data.single("test", labelled=True)
    options = {"lags": LAGS, "cleaning": CLEANING, "n_permutations": 100}
    return partial(cal.decode_categories, *runs, features=cal.Raw(), **options)


def _partition(data: Data) -> Job:
    """Of two spaces, since the fits double with each one."""
    encoder = cal.Encoder({"a": cal.Raw(), "b": cal.Raw()}, LAGS, cleaning=CLEANING)

    def halved(x: np.ndarray, y: np.ndarray) -> cal.Run:
        a, b, response = (cal.Stream.from_array(each, 1) for each in (*np.hsplit(x, 2), y))
        return cal.Run({"a": a, "b": b}, response)

    train, test = ([halved(*each) for each in arrays] for arrays in data.arrays.values())
    return partial(cal.partition_variance, encoder, train, test)


def _ceiling(data: Data) -> Job:
    first = data.train[0].stimulus
    return partial(cal.noise_ceiling, [cal.Run(first, run.response) for run in data.train])


def _fitted_study(data: Data, name: str, last: int = 1) -> Path:
    path = data.study(name, last)
    if not (data.folder / name).exists():
        cal.fit_study(path, out=data.folder / name)
    return path


def _score_study(data: Data) -> Job:
    study = _fitted_study(data, "scored")
    return partial(cal.score_study, data.folder / "scored" / "model.zarr", study)


def _compare_studies(data: Data) -> Job:
    studies = data.study("a"), data.study("b", 0)
    for study in studies:
        cal.fit_study(study, overwrite=True)
    return partial(cal.compare_studies, *studies)


def _growing(call: Callable[..., Any], data: Data, **options: Any) -> Job:
    """A study that has been fitted without its last training run."""
    study, out = data.study(call.__name__), data.folder / call.__name__
    last = list(data.folder.glob(f"train-{data.size.runs - 1}-?.npy"))
    hidden = [path.rename(path.with_suffix(".later")) for path in last]
    cal.fit_study(study, out=out, overwrite=True)
    for path in hidden:
        path.rename(path.with_suffix(".npy"))
    return partial(call, study, out=out, **options)


def _watch(data: Data) -> Job:
    watch = _growing(cal.watch_study, data, interval=0.01, settle=0, checks=2)
    return lambda memory: list(watch(memory=memory))


CALLS: dict[str, Callable[[Data], Job]] = {
    "Encoder.fit": lambda d: partial(d.encoder().fit, d.train),
    "Encoder.extract": lambda d: partial(d.encoder().extract, d.train),
    "Encoder.plan": lambda d: partial(d.encoder().plan, d.train),
    "Model.score": lambda d: partial(d.model.score, d.test),
    "Model.update": lambda d: partial(d.model.update, d.test),
    "Model.weights": lambda d: partial(d.model.weights, "s0"),
    "RidgeCV": lambda d: _estimator(cal.RidgeCV, *d.whole),
    "BandedRidgeCV": _banded,
    "KernelRidgeCV": lambda d: _estimator(
        partial(cal.KernelRidgeCV, gamma="scale", n_centers=100), *d.whole
    ),
    "BoostedVolterra": lambda d: _estimator(
        partial(cal.BoostedVolterra, n_units=4, max_rounds=1), d.whole[0], d.whole[1][:, :2]
    ),
    "PoissonGLM": lambda d: _estimator(cal.PoissonGLM, d.whole[0], np.floor(np.abs(d.whole[1]))),
    "Model.simulate": lambda d: partial(d.glm.simulate, d.spiking[-1], seed=0),
    "time_rescaling": lambda d: partial(cal.time_rescaling, d.glm, d.spiking[-1]),
    "cross_validate": lambda d: partial(cal.cross_validate, d.encoder(), d.train, folds=2),
    "partition_variance": _partition,
    "permutation_test": lambda d: partial(
        cal.permutation_test, d.model, d.test, n_permutations=200
    ),
    "bootstrap": lambda d: partial(cal.bootstrap, d.model, d.test, n_resamples=200),
    "compare": lambda d: partial(
        cal.compare, d.model, d.encoder(spaces=1).fit(d.train[:-1]), d.test, n_resamples=200
    ),
    "noise_ceiling": _ceiling,
    "Decoder.fit": lambda d: partial(cal.Decoder(d.model).fit, d.train),
    "BackwardModel.fit": partial(_backward, cal.BackwardModel, "fit"),
    "BackwardModel.cross_validate": lambda d: partial(
        _backward(cal.BackwardModel, "cross_validate", d), folds=2
    ),
    "LiveDecoder.fit": partial(_backward, cal.LiveDecoder, "fit"),
    "LiveDecoder.cross_validate": lambda d: partial(
        _backward(cal.LiveDecoder, "cross_validate", d), folds=2
    ),
    "HierarchicalDecoder": _hierarchical,
    "CategoryDecoder.fit": _categories,
    "decode_categories": _decode_categories,
    "SemanticSpace": lambda d: partial(
        cal.SemanticSpace, d.model, "s0", n_components=2, runs=d.train
    ),
    "cka": lambda d: partial(cal.cka, *d.whole),
    "rdm": lambda d: partial(cal.rdm, d.whole[1]),
    "rsa": lambda d: partial(cal.rsa, *d.whole),
    "neural_similarity": lambda d: partial(cal.neural_similarity, *d.whole),
    "report": lambda d: partial(
        cal.report, d.model, d.test, d.folder / "report.html", overwrite=True
    ),
    "plan_study": lambda d: partial(cal.plan_study, d.study("planned")),
    "fit_study": lambda d: partial(cal.fit_study, d.study("fitted"), overwrite=True),
    "score_study": _score_study,
    "compare_studies": _compare_studies,
    "update_study": partial(_growing, cal.update_study),
    "watch_study": _watch,
}
"""What makes each call's job."""
