"""Every kind of thing that users store: how it was made, and how it is used.

`write` runs only under the calcarine that wrote the files. `use` runs under that one and under
today's, and must give the same values. Run 3 is scored, and run 4 is added.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import inputs
import numpy as np
from inputs import arrays

import calcarine as cal


def training(run, count=3):
    return [run(seed) for seed in (0, 1, 2, 5, 6, 7)[:count]]


def used(model, run):
    scores = model.score(run(3))
    found = {"predicted": model.predict(run(3)), "r": scores.r, "r2": scores.r2}
    if getattr(model.solution, "history", None) is not None:
        updated = model.update(run(4))
        found |= {"updated": updated.predict(run(3)), "updated cv_r2": updated.cv_r2}
    return found


@dataclass
class Model:
    encoder: Callable
    run: Callable = arrays
    features: dict | None = None
    updatable: bool = True
    runs: int = 3

    def write(self, path):
        self.encoder().fit(training(self.run, self.runs)).save(path, updatable=self.updatable)

    def use(self, path):
        return used(cal.load(path, features=self.features), self.run)


@dataclass
class Decoder:
    fit: Callable
    run: Callable
    decode: Callable

    def write(self, path):
        self.fit(training(self.run)).save(path)

    def use(self, path):
        return self.decode(cal.load_decoder(path), self.run(3), path)


@dataclass
class Other:
    write: Callable
    use: Callable


@dataclass
class Study:
    name: str
    text: str

    def write(self, path):
        path.mkdir()
        (path / "study.toml").write_text("held_out = [3]\n" + self.text, "utf-8")
        for seed in range(5) if self.name == "movies" else ():
            cal.write_video(path / f"{seed}.mp4", np.asarray(inputs.images(seed).stimulus), 1)
        inputs.write_runs(self.name, path, range(4))
        cal.fit_study(path / "study.toml")
        for pattern in ("*.npy", "*.nii", "*.tsv"):
            for file in path.glob(pattern):
                file.unlink()

    def use(self, path):
        study, folder = path / "study.toml", path / "study-results"
        inputs.write_runs(self.name, path, range(4))
        found = {"scored": cal.score_study(folder, study).scores.r}
        found["report"] = cal.update_report(folder, title="Again").is_file()
        found["idle"] = len(cal.update_study(study).added)
        inputs.write_runs(self.name, path, range(5))
        updated = cal.update_study(study)
        found |= {"added": len(updated.added), "updated r": updated.scores.r}
        return found | {"updated cv_r2": updated.model.cv_r2}


def raw(*lags, **settings):
    return lambda: cal.Encoder(cal.Raw(), *(make() for make in lags), **settings)


def fitted_by(regressor, **settings):
    return lambda: cal.Encoder(cal.Raw(), cal.Lags(0, 1), regressor(**settings))


def described(channels):
    return Model(raw(), lambda seed: arrays(seed, count=30, channels=channels()))


def linear_regressor():
    from sklearn.linear_model import Ridge

    return Ridge(3.0)


def change(block):
    return np.diff(block, axis=0, prepend=block[:1])


def word_spaces():
    taxonomy = cal.Taxonomy.from_mapping(inputs.TAXONOMY)
    company = cal.Cooccurrence(basis=4, window=2)
    spaces = {"labels": cal.Categories(taxonomy), "rate": cal.WordRate(), "company": company}
    return cal.Encoder(spaces, cal.Lags(2, 4))


def cleaned(*settings):
    encoder = lambda: cal.Encoder(cal.Raw(), cleaning=cal.Cleaning(*settings))  # noqa: E731
    return Model(encoder, partial(arrays, count=60))


def identified(decoder, run, path):
    found = decoder.identify(run)
    return {
        "whitened": decoder.whitened(run),
        "predicted": decoder.predict(run),
        "rank": found.rank,
    }


def backward(decoder, run, path):
    return {"decoded": decoder.predict(run.response), "r": decoder.score(run).r}


def live(decoder, run, path):
    started = decoder.start()
    pushed = [started.push(sample) for sample in np.asarray(run.response)]
    return backward(decoder, run, path) | {"pushed": pushed[10:]}


def classified(decoder, run, path):
    return {"p": decoder.predict_proba(run.response), "accuracy": decoder.score(run).accuracy}


def categorised(decoder, run, path):
    return {
        "p": decoder.predict_proba(run.response),
        "auc": decoder.score(run, n_permutations=20).auc,
    }


def pixel_decoder(runs):
    return cal.Decoder(cal.Encoder(cal.Pixels(2)).fit(runs)).fit(runs)


def reconstructed(path):
    prior = cal.Prior(inputs.images(8).stimulus, index=path / "index")
    decoder = cal.load_decoder(path / "decoder")
    return {"frames": decoder.reconstruct(inputs.images(3).response, prior, top=3, size=4).frames}


def write_prior(path):
    pixel_decoder(training(inputs.images)).save(path / "decoder")
    reconstructed(path)


def network():
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))


def write_network(path):
    import torch

    torch.manual_seed(0)
    run = inputs.images(0)
    recordings = [(np.asarray(run.stimulus), np.asarray(run.response))]
    cal.save_network(cal.align_network(network(), "1", recordings, steps=2), path)


def use_network(path):
    opened = cal.load_network(path, like=network())
    values = cal.Network(opened, ["3"], size=16)(inputs.images(3).stimulus)
    model = cal.Encoder(cal.Network(opened, ["3"], size=16), cal.Lags(0, 0)).fit(inputs.images(1))
    try:
        model.score(inputs.images(0))
    except cal.InputError:
        return {"values": values, "knows its images": True}
    return {"values": values, "knows its images": False}


def fixed_network():
    import torch

    made, rng = network(), np.random.RandomState(0)
    for weights in made.parameters():
        weights.data = torch.tensor(np.float32(rng.randint(-8, 8, weights.shape) / 32))
    return made


def recorded(seed):
    run = inputs.images(seed)
    return np.asarray(run.stimulus), np.round(64 * np.asarray(run.response)) / 64


def resumed(path):
    """The checkpoint is of a finished training, so a second call only reads it."""
    tuned = cal.align_network(fixed_network(), "1", [recorded(0)], steps=2, checkpoint=path)
    return {"weights": tuned[0].weight.detach()}


def swept(path):
    images, responses = recorded(1)
    tested = cal.ImageSet("test", images, recordings={"area": responses})
    settings = {"ratios": [1], "seeds": 1, "controls": (), "attacks": (), "steps": 2}
    sweep = cal.sweep_alignment(fixed_network(), "1", [recorded(0)], [tested], path, **settings)
    return {"values": sweep.table["value"]}


def write_space(path):
    def wider(seed):
        run = inputs.events(seed)
        y = np.asarray(run.response)
        y = np.hstack([y, y + np.roll(y, 1, axis=1)])
        return cal.Run(run.stimulus, cal.Stream.from_array(y, 0.5, kind="bold"))

    model = word_spaces().fit(training(wider))
    model.save(path / "model", updatable=False)
    cal.SemanticSpace(model, "labels", n_components=3).save(path / "space")


def use_space(path):
    space = cal.SemanticSpace.load(path / "space")
    maps = space.project(cal.load(path / "model"))
    return {"places": space.project(["dog", "bus"]), "maps": maps.values}


def borrowed_spaces(folder):
    """Those that need files, which format-1-meaning.zip has."""
    shutil.unpack_archive(Path(__file__).with_name("format-1-meaning.zip"), folder)
    return {
        "vectors": cal.WordEmbedding(folder / "vectors.txt"),
        "language": cal.LanguageModel(folder / "language"),
        "frames": cal.Network(folder / "network", width=4),
    }


def meaning(seed):
    run = inputs.images(seed)
    words = cal.EventTable(np.arange(30), 1, np.random.RandomState(seed).choice(inputs.WORDS, 30))
    return cal.Run({"vectors": words, "language": words, "frames": run.stimulus}, run.response)


def write_meaning(path):
    cal.Encoder(borrowed_spaces(path / "files")).fit(training(meaning)).save(path / "model")
    shutil.rmtree(path / "files")


def use_meaning(path):
    return used(cal.load(path / "model", features=borrowed_spaces(path / "files")), meaning)


SCANNER = partial(arrays, count=80, rate=0.5, delay=2, units="scanner")
COUNTS = partial(arrays, count=240, rate=20, delay=2, units="counts")
WIDE = partial(arrays, count=16, width=60)
SMALL = partial(arrays, count=40)
GUESSED = partial(inputs.events, kind=None)
MASK = np.ones(3, bool)

KINDS = {
    # Solvers and regressors.
    "moments": Model(raw(lambda: cal.Lags(0, 2))),
    "dual": Model(raw(), WIDE),
    "primal": Model(raw(), partial(arrays, count=8, width=26), runs=6),
    "one run": Model(raw(lambda: cal.Lags(0, 1)), runs=1),
    "float32": Model(raw(), partial(arrays, units="float32")),
    "not updatable": Model(raw(), updatable=False),
    "iterative": Model(fitted_by(lambda: cal.RidgeCV(solver="iterative")), SMALL),
    "no intercept": Model(fitted_by(lambda: cal.RidgeCV([1, 100], fit_intercept=False))),
    "kernel": Model(fitted_by(lambda: cal.KernelRidgeCV()), SMALL),
    "nystrom": Model(fitted_by(lambda: cal.KernelRidgeCV("poly", degree=2, n_centers=10)), SMALL),
    "volterra": Model(fitted_by(lambda: cal.BoostedVolterra(n_units=2, max_rounds=2))),
    "scikit-learn": Model(fitted_by(linear_regressor), SMALL),
    # Lags and cleaning that were chosen from the values.
    "guessed scanner units": Model(raw(), SCANNER),
    "guessed scanner units at 1 Hz": Model(raw(), partial(SCANNER, rate=1)),
    "guessed counts": Model(raw(), COUNTS),
    "guessed short counts": Model(raw(), partial(COUNTS, count=60)),
    "guessed float counts": Model(raw(), partial(COUNTS, units="float counts")),
    "guessed signal": Model(raw(), partial(arrays, rate=64, delay=3)),
    "guessed trials": Model(raw(), SMALL),
    # Those that were asked for.
    "bold": Model(raw(), partial(SCANNER, kind="bold")),
    "untidy": Model(raw(), inputs.untidy),
    "hrf": Model(raw(lambda: cal.HRF()), SCANNER),
    "smooth lags": Model(raw(lambda: cal.Lags(-1, 2, smoothness=1))),
    "haemodynamic lags": Model(raw(lambda: cal.Lags(0, 8, haemodynamic=True)), SCANNER),
    "shared baseline": cleaned(None, "shared", False),
    "standardized days": cleaned(None, "day", True),
    "fast drift": cleaned(30, "run", False),
    "uneven features": Model(raw(), inputs.uneven),
    "unscaled features": Model(raw(standardize=False), inputs.uneven),
    "repeats together": Model(raw(), inputs.repeating),
    "repeats apart": Model(raw(repeats="apart"), inputs.repeating),
    # Channels.
    "named": described(lambda: cal.Columns.of(name=list("abcdef"), depth=np.arange(6.0))),
    "voxels": described(lambda: cal.Voxels(np.ones((1, 2, 3), bool), inputs.GRID)),
    "vertices": described(lambda: cal.Vertices({"left": MASK, "right": MASK})),
    "grayordinates": described(
        lambda: cal.Grayordinates({"cortex_left": np.arange(6)}, {"cortex_left": 8})
    ),
    # Feature spaces.
    "raw frames": Model(raw(), partial(inputs.images, side=4)),
    "pixels and lab": Model(
        lambda: cal.Encoder({"a": cal.Pixels(2), "b": cal.Lab(1)}), inputs.images
    ),
    "gabors": Model(lambda: cal.Encoder(cal.Gabors((0, 1), (0, 90))), inputs.images),
    "motion energy": Model(
        lambda: cal.Encoder(cal.MotionEnergy((0, 1), (0, 2), (0, 180)), cal.Lags(0, 1)),
        inputs.movie,
    ),
    "spectrogram": Model(lambda: cal.Encoder(cal.Spectrogram(6), cal.Lags(0, 0.1)), inputs.sound),
    "events": Model(lambda: cal.Encoder(cal.Events()), inputs.events),
    "words": Model(word_spaces, inputs.events),
    "function": Model(
        lambda: cal.Encoder(cal.Function(change, past=1, version=1)), features={"features": change}
    ),
    "vectors and networks": Other(write_meaning, use_meaning),
    # Decoders.
    "decoder": Decoder(lambda runs: cal.Decoder(raw()().fit(runs)).fit(runs), SCANNER, identified),
    "linear gaussian": Decoder(
        lambda runs: cal.LinearGaussian(pixel_decoder(runs), 3).fit(runs),
        inputs.images,
        lambda decoder, run, path: {"images": decoder.reconstruct(run.response)},
    ),
    "backward": Decoder(lambda runs: cal.BackwardModel().fit(runs), arrays, backward),
    "backward guessed": Decoder(lambda runs: cal.BackwardModel().fit(runs), SCANNER, backward),
    "live": Decoder(lambda runs: cal.LiveDecoder(lags=cal.Lags(0, 0.1)).fit(runs), COUNTS, live),
    "live guessed": Decoder(lambda runs: cal.LiveDecoder().fit(runs), SCANNER, live),
    "classifier": Decoder(lambda runs: cal.Classifier().fit(runs), inputs.events, classified),
    "classifier guessed": Decoder(lambda runs: cal.Classifier().fit(runs), GUESSED, classified),
    "categories guessed": Decoder(
        lambda runs: cal.CategoryDecoder(
            cal.Categories(cal.Taxonomy.from_mapping(inputs.TAXONOMY))
        ).fit(runs),
        GUESSED,
        categorised,
    ),
    # The rest.
    "prior": Other(write_prior, reconstructed),
    "aligned network": Other(write_network, use_network),
    "alignment checkpoint": Other(resumed, resumed),
    "sweep": Other(swept, swept),
    "semantic space": Other(write_space, use_space),
    "spikes.h5": Other(
        lambda path: inputs.spikes(0).save(path),
        lambda path: {"counts": cal.read_spikes(path).bin(2, 0, 10)},
    ),
    "bold study": Study(
        "bold",
        'stimulus = "run{run}.tsv"\n'
        'response = { path = "run{run}.nii", mask = "mask.nii", tr = 2 }\n'
        'confounds = { path = "confounds{run}.tsv", columns = ["trans_x"] }\n'
        "[features.events]\n",
    ),
    "counts study": Study(
        "counts",
        'stimulus = { path = "x{run}.npy", rate = 20 }\n'
        'response = { path = "y{run}.npy", rate = 20 }\n'
        "[features.raw]\n",
    ),
    "movie study": Study(
        "movies",
        'stimulus = "{run}.mp4"\n'
        'response = { path = "y{run}.npy", rate = 1 }\n'
        "[features.pixels]\nsize = 2\n",
    ),
}
