from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.signal import lfilter
from sklearn.decomposition import PCA

import calcarine as cal
from encoding.semantics import subjects
from encoding.semantics.sharpening import normal_equations
from encoding.semantics.subjects import Subject
from encoding.semantics.training import TrainingData
from streams.compute.devices import Device

WIDTH, CHANNELS = 40, 240
NAMES = [f"f{at}" for at in range(WIDTH)]
LAGS = cal.Lags(1, 2)


@cache
def stimulus(samples):
    """Correlated features, of mixed units and durations."""
    random = np.random.default_rng(0)
    sources = random.standard_normal((samples, WIDTH))
    sources = np.transpose(
        [
            lfilter([1 - r], [1, -r], x)
            for x, r in zip(sources.T, np.linspace(0, 0.6, WIDTH), strict=True)
        ]
    )
    mixed = sources + 0.5 * random.standard_normal((samples, 3)) @ random.standard_normal(
        (3, WIDTH)
    )
    return mixed / mixed.std(axis=0) * UNITS


UNITS = np.exp(np.random.default_rng(1).normal(0, 0.6, WIDTH))
PLANTED = np.random.default_rng(2).standard_normal((WIDTH, 2)) / UNITS[:, None]


def make_runs(seed, tuning="planted", samples=600, count=4, keep=slice(None), common=0.3):
    random, X = np.random.default_rng([seed, 7]), stimulus(samples)[:, keep]
    own, maps = random.standard_normal((WIDTH, CHANNELS)), random.standard_normal((2, CHANNELS))
    weights = {
        "planted": own / UNITS[:, None] * 0.7 + PLANTED @ maps,
        "isotropic": own,
        "mirror": stimulus(samples).T @ random.standard_normal((samples, CHANNELS)),
        "noise": 0 * own,
    }[tuning][keep]
    signal = lfilter([0, 1, 1], [1], X @ weights, axis=0)
    noise = random.standard_normal(signal.shape)
    noise += common * random.standard_normal((samples, 1)) * random.standard_normal(CHANNELS)
    Y = 0.8 * signal / max(signal.std(), 1e-9) + noise
    names = np.array(NAMES)[keep].tolist()
    pairs = zip(np.array_split(X, count), np.array_split(Y, count), strict=True)
    stream = cal.Stream.from_array
    return [cal.Run(stream(x, 1, channels=names), stream(y, 1)) for x, y in pairs], maps


def fit(*args, lags=LAGS, alphas=None, standardize=True, **kwargs):
    encoder = cal.Encoder(cal.Raw(), lags, cal.RidgeCV(alphas), standardize=standardize)
    return encoder.fit(make_runs(*args, **kwargs)[0])


def agreement(found, true):
    return np.cos(subspace_angles(found - found.mean(0), true - true.mean(0))).min()


@pytest.fixture(scope="module")
def models():
    return [fit(seed) for seed in range(3)]


@pytest.fixture(scope="module")
def space(models):
    return cal.SemanticSpace(models, n_components=5)


def test_components_are_the_pca_of_unit_weights(models):
    equal = replace(models[0].solution, cv_r2=np.full(CHANNELS, 0.2))
    model = replace(models[0], solution=equal)
    weights = model.weights().values * equal.scales[0][:, None]
    rows = (weights.mean(axis=0) / np.sqrt((weights**2).sum(axis=1).mean(axis=0))).T
    reference, found = PCA(3).fit(rows), cal.SemanticSpace(model, n_components=3)
    axes = found.components * equal.scales[0]
    assert np.abs(axes @ reference.components_.T) == pytest.approx(np.eye(3), abs=1e-3)
    assert found.explained == pytest.approx(reference.explained_variance_ratio_, rel=1e-4)
    scores = reference.transform(rows)
    expected = np.abs(scores / scores.std(axis=0)).T
    assert np.abs(found.project(model).values) == pytest.approx(expected, abs=2e-3)


def test_a_planted_space_is_recovered_and_counted(space):
    units = UNITS[:, None]
    plain = agreement(space.components[:2].T * units, PLANTED * units)
    assert agreement(space.tuning[:2].T * units, PLANTED * units) > max(plain, 0.98)
    test = space.test()
    assert test.significant.tolist() == [True, True, False, False, False]
    assert test.ratios.shape == (3, 5) and np.all(
        (test.low < test.ratio) & (test.ratio < test.high)
    )
    assert repr(test).startswith("ComponentTest(2 of 5") and len(repr(space)) < 120


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({}, "moments"),
        ({"count": 1}, "moments"),
        ({"samples": 400, "lags": cal.Lags(0, 11)}, "dual"),
    ],
)
def test_one_subject_is_tested_on_other_stretches_and_channels(settings, solver):
    model = fit(0, **settings)
    assert model.solution.solver == solver
    test = cal.SemanticSpace(model, n_components=4).test()
    assert test.ratio[:2].min() > 1.5 * test.ratio[2:].max() and not test.significant[2:].any()
    # The dual fit's stretches have 100 samples for 480 columns, too few to be sure of anything.
    assert test.significant[:2].all() or solver == "dual"


@pytest.mark.parametrize("tuning", ["noise", "isotropic", "mirror"])
@pytest.mark.parametrize(("alphas", "standardize"), [(None, True), (None, False), ([1e5], True)])
def test_weights_that_only_mirror_the_stimulus_have_no_components(tuning, alphas, standardize):
    group = [fit(s, tuning, alphas=alphas, standardize=standardize, common=0.7) for s in range(2)]
    for given in (group, group[0]):
        assert cal.SemanticSpace(given, n_components=4, sharpen=False).test().n_significant == 0


def test_no_direction_is_special_where_features_and_weights_are_both_white():
    random = np.random.default_rng(0)
    X = random.standard_normal((4, 150, 30))
    Y = X @ random.standard_normal((30, 400)) + 3 * random.standard_normal((4, 150, 400))
    stream = cal.Stream.from_array
    runs = [cal.Run(stream(x, 1), stream(y, 1)) for x, y in zip(X, Y, strict=True)]
    assert cal.SemanticSpace(cal.Encoder(cal.Raw()).fit(runs)).test().ratio.max() < 1


def test_streaming_and_the_device_change_nothing(models, space, other_device, monkeypatch):
    asked, weights = [], cal.Model.weights

    def counted(self, *args, channels, **kwargs):
        asked.append(len(channels))
        return weights(self, *args, channels=channels, **kwargs)

    monkeypatch.setattr(cal.Model, "weights", counted)
    monkeypatch.setattr(subjects, "_CHANNELS_A_BLOCK", 50)
    streamed = cal.SemanticSpace(models, n_components=5, memory="0.3MB", device=other_device)
    assert max(asked) == 50
    assert streamed.items.to_numpy()[:, :2] == pytest.approx(
        space.items.to_numpy()[:, :2], abs=0.01
    )
    assert streamed.test().ratio == pytest.approx(space.test().ratio, rel=0.01)


def test_channels_are_chosen_by_cross_validation(models):
    among = np.arange(CHANNELS) % 2 == 0
    found = cal.SemanticSpace({"a": models[0]}, n_channels=30, channels=among)
    best = np.argsort(-np.where(among, models[0].cv_r2, -1))[:30]
    assert found.chosen["a"].tolist() == sorted(best)


def test_subjects_may_have_partly_different_features():
    group = [fit(0, keep=slice(0, 34)), fit(1, keep=slice(None, 5, -1))]
    found = cal.SemanticSpace(group, n_components=4)
    assert found.features["name"].tolist()[:34] == NAMES[:34] and found.features.shared.sum() == 28
    order = [NAMES.index(name) for name in found.items.index]
    units = UNITS[order, None]
    assert agreement(found.tuning[:2].T * units, PLANTED[order] * units) > 0.97
    assert agreement(found.components[:2].T * units, PLANTED[order] * units) > 0.9
    assert not found.test().significant[2:].any()


def test_a_new_subject_is_placed(space):
    maps = space.project(fit(9, keep=slice(4, None)))
    known = np.isfinite(maps.values[0])
    assert agreement(maps.values[:2, known].T, make_runs(9)[1][:, known].T) > 0.85
    assert maps.opacity.max() == 1 and not maps.opacity[~known].any()


@pytest.mark.parametrize(("samples", "baseline"), [(600, "shared"), (60, "run")])
def test_sharpening_recovers_the_products_of_responses_that_it_never_reads(samples, baseline):
    runs = make_runs(0, samples=samples, count=2)[0]
    spaces = {"a": cal.Raw(), "b": lambda x: np.tanh(x)}
    cleaning = cal.Cleaning(None, baseline, False)
    model = cal.Encoder(spaces, cal.Lags(0, 0), cleaning=cleaning).fit(runs)
    subject, channels = Subject.of("s", model, "a", None), np.flatnonzero(model.cv_r2 > 0)
    scores = np.random.default_rng(0).standard_normal((len(channels), 1))
    training = TrainingData.kept(subject)
    gram, crossed = normal_equations(training, channels, scores, PLANTED[:, :1], Device())

    def centred(parts):
        parts = [part - part.mean(axis=0) * (baseline == "run") for part in map(np.asarray, parts)]
        return np.concatenate(parts) - np.concatenate(parts).mean(axis=0)

    X, Y = centred(run.stimulus for run in runs), centred(run.response for run in runs)
    assert training.spread() == pytest.approx(Y.std(axis=0), rel=1e-3)
    rest = Y - centred(model.predict(run, space="b") for run in runs)
    loadings = (
        np.column_stack([scores, np.ones(len(scores))]) * subject.merit[channels, None] ** 0.5
    )
    course = (rest / Y.std(axis=0))[:, channels] @ np.linalg.pinv(loadings)[0]
    gain = (X @ PLANTED[:, 0]) @ course / np.sum((X @ PLANTED[:, 0]) ** 2)
    assert gram / gain**2 == pytest.approx(X.T @ X, rel=2e-3, abs=0.05)
    assert crossed[:, 0] / gain == pytest.approx(
        X.T @ course, rel=2e-3, abs=1e-3 * np.abs(X.T @ course).max()
    )


def test_saving_keeps_everything_but_the_test(space, models, tmp_path):
    space.save(tmp_path / "space.zarr")
    loaded = cal.SemanticSpace.load(tmp_path / "space.zarr")
    assert repr(loaded) == repr(space) and loaded.ends().equals(space.ends())
    np.testing.assert_array_equal(loaded.project(models[1]), space.project(models[1]))
    with pytest.raises(cal.InputError, match="build it again"):
        loaded.test()
    with pytest.raises(FileExistsError):
        space.save(tmp_path / "space.zarr")


def test_a_model_without_its_training_data_takes_the_runs(models, tmp_path):
    models[0].save(tmp_path / "m.zarr", updatable=False)
    bare, runs = cal.load(tmp_path / "m.zarr"), make_runs(0)[0]
    assert not cal.SemanticSpace(bare).sharpened
    with pytest.raises(cal.InputError, match="runs="):
        cal.SemanticSpace(bare).test()
    for others in (runs[:2], runs[::-1]):
        with pytest.raises(cal.InputError, match="not those"):
            cal.SemanticSpace(bare, runs=others)
    given, kept = cal.SemanticSpace(bare, runs=runs), cal.SemanticSpace(models[0])
    assert given.tuning[:2] == pytest.approx(kept.tuning[:2], abs=1e-3 * np.abs(kept.tuning).max())
    assert given.test().significant[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_components": 0}, "n_components"),
        ({"min_r2": 0.99}, "gives 0 channels"),
        ({"channels": np.ones(3, bool)}, "mask over its 240"),
        ({"channels": {"nobody": [1]}}, "the subjects are"),
        ({"lags": cal.Lags(5, 6)}, "none within"),
        ({"space": "words"}, "feature spaces"),
        ({"words": ["a", "b"]}, "word features"),
        ({"memory": "10kB"}, "budget"),
    ],
)
def test_bad_settings_are_named(models, settings, message):
    with pytest.raises(cal.InputError, match=message):
        cal.SemanticSpace(models, **settings)


def test_a_subject_cannot_be_held_out_from_itself(models):
    with pytest.raises(cal.InputError, match="the same model"):
        cal.SemanticSpace([models[0], models[0]])


def test_only_the_chosen_lags_are_averaged(models):
    late = cal.SemanticSpace(models[0], n_components=1, lags=cal.Lags(2, 2))
    scale, merit = models[0].solution.scales[0], np.maximum(models[0].cv_r2, 0)
    rows = models[0].weights().values[1] * scale[:, None]
    axis = np.linalg.eigh(np.cov(rows / np.linalg.norm(rows, axis=0), aweights=merit))[1][:, -1]
    assert abs(late.components[0] * scale @ axis) == pytest.approx(1, abs=1e-4)
    assert not late.sharpened
