"""Subjects whose features differ, and models with more than one feature space."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import calcarine as cal
from encoding.features.words.space import numbered_columns
from encoding.semantics import mirrors
from encoding.semantics.subjects import Subject
from encoding.semantics.training import TrainingData
from streams.compute.devices import Device

SAMPLES, WIDTH, CHANNELS = 800, 60, 300


def unit(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def fit(features, response, lags=(1, 2)):
    def pieces(values):
        return [cal.Stream.from_array(part, 1) for part in np.split(values, 4)]

    stimuli = zip(*map(pieces, features.values()), strict=True)
    named = [dict(zip(features, each, strict=True)) for each in stimuli]
    spaces, shared = dict.fromkeys(features, cal.Raw()), cal.Cleaning(None, "shared", False)
    encoder = cal.Encoder(spaces, cal.Lags(*lags), cal.RidgeCV(), cleaning=shared)
    return encoder.fit(list(map(cal.Run, named, pieces(response))))


@pytest.mark.parametrize("others", [3, 40])
def test_a_response_to_another_space_is_no_component_and_hides_none(others, monkeypatch):
    monkeypatch.setattr(mirrors, "_SKETCH", 30)
    random = np.random.default_rng(others)
    meaning, causes = random.standard_normal((SAMPLES, WIDTH)), random.standard_normal((SAMPLES, 3))
    causes += unit(meaning @ random.standard_normal((WIDTH, 3)))
    sound = causes @ random.standard_normal((3, others)) + random.standard_normal((SAMPLES, others))
    planted = meaning @ random.standard_normal((WIDTH, 1))

    def subject(course):
        signal = unit(course @ random.standard_normal((course.shape[1], CHANNELS)))
        noise = random.standard_normal(signal.shape)
        return fit(
            {"meaning": meaning, "sound": sound}, lfilter([0, 0.3, 0.3], 1, signal, 0) + noise
        )

    for course, expected in ((sound, 0), (planted, 1)):
        group = [subject(course), subject(course)]
        for given in (group, group[0]):
            space = cal.SemanticSpace(given, "meaning", n_components=3, sharpen=False)
            assert space.test().n_significant == expected


def test_products_with_other_spaces_are_the_same_from_samples_and_from_moments():
    random = np.random.default_rng(0)
    features = {
        name: random.standard_normal((200, n)) for name, n in (("a", 9), ("b", 5), ("c", 2))
    }
    model = fit(features, response := random.standard_normal((200, 10)), (0, 0))
    subject = Subject.of("s", model, "b", None)
    runs = [
        cal.Run(
            {name: cal.Stream.from_array(x[at : at + 50], 1) for name, x in features.items()},
            cal.Stream.from_array(response[at : at + 50], 1),
        )
        for at in range(0, 200, 50)
    ]
    kept, given = TrainingData.kept(subject), TrainingData.of(subject, runs, Device())
    assert kept.cells and not given.cells
    centred = features["b"] - features["b"].mean(axis=0)
    for training in (kept, given):
        found = mirrors.StimulusScatter.of(training, np.arange(5), np.ones(5), Device())
        assert found.lasting == pytest.approx(centred.T @ centred, abs=1e-2)
        assert found.narrow * 2**0.5 == pytest.approx(centred.T @ unit(features["c"]), abs=1e-2)
        assert found.wide * 3 == pytest.approx(centred.T @ unit(features["a"]), abs=1e-2)


def test_items_and_maps_agree_in_sign_whatever_the_time_course():
    random = np.random.default_rng(0)
    features, axes = random.standard_normal((SAMPLES, 12)), np.eye(12)[:, :3]
    shapes = ([0, 2, -1], [0, 2, -1], [0, -1, 2])
    courses = [lfilter(b, 1, features @ axis) for b, axis in zip(shapes, axes.T, strict=True)]
    maps = random.standard_normal((3, CHANNELS)) * [[1.6], [1.2], [0.8]]
    response = np.transpose(courses) @ maps + random.standard_normal((SAMPLES, CHANNELS))
    space = cal.SemanticSpace(fit({"a": features}, response), n_components=3)
    assert space.sharpened
    assert np.corrcoef(space.tuning, space.components).diagonal(3).min() > 0.8


def with_features(model, features):
    """A stand-in for a model of these features, which would need a network to fit."""
    space = model.design.spaces["a"]
    space = replace(space, features=features, columns=numbered_columns("component", 6))
    return replace(model, design=replace(model.design, spaces={"a": space}))


def language_model(projection):
    return cal.LanguageModel("some/name", 2, components=6, digest="1", projection=projection)


BASIS = np.random.default_rng(0).standard_normal((17, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("first", "same", "other", "message"),
    [
        (*map(language_model, (BASIS, BASIS + 1e-4, BASIS[:, ::-1])), "the training stories"),
        (*(cal.Network("some/name", digest=digest) for digest in "112"), "other weights"),
    ],
)
def test_columns_of_the_same_names_must_mean_the_same(first, same, other, message):
    random = np.random.default_rng(0)
    features = random.standard_normal((200, 6))
    responses = features @ random.standard_normal((2, 6, 20)) + random.standard_normal((2, 200, 20))
    one, two = (fit({"a": features}, response, (0, 0)) for response in responses)
    space = cal.SemanticSpace([with_features(one, first), with_features(two, same)])
    assert space.explained == pytest.approx(cal.SemanticSpace([one, two]).explained)
    with pytest.raises(cal.InputError, match=message):
        cal.SemanticSpace([with_features(one, first), with_features(two, other)])
    with pytest.raises(cal.InputError, match=message):
        space.project(with_features(two, other))
