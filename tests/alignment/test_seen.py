"""No score of an aligned network is taken on the images that it was aligned on."""

import copy
import json

import numpy as np
import pytest
import torch
from tiny_networks import convnet, pictures, recording

import calcarine as cal
from encoding.alignment.networks.seen import SeenImages

OLD, NEW = zip(*(np.split(each, [40]) for each in recording(100, 5, 1)), strict=True)
MIXED = tuple(np.concatenate([new[:20], old[:3]]) for old, new in zip(OLD, NEW, strict=True))
SHARED = r"aligned on 3 of the 23 images .*from 0: 20, 21, 22\)"


def align(network, day, **settings):
    return cal.align_network(network, "last", [day], 1, checkpoint=False, **settings)


def as_run(images, responses, **options):
    return cal.Run(*(cal.Stream.from_array(each, 1) for each in (images, responses)), **options)


@pytest.fixture(scope="module")
def aligned():
    return align(convnet(), OLD)


def test_images_are_known_in_any_form_but_blank_and_unused_ones_are_not():
    images, responses = pictures(12, side=32), OLD[1][:12].copy()
    images[0], responses[1] = 127, np.nan
    seen = SeenImages(align(convnet(), (images, responses), size=16))
    expected = [False, False] + [True] * 10
    assert seen.among(images).tolist() == expected == seen.among(images[::-1] / 255)[::-1].tolist()
    assert not seen.among(NEW[0]).any()


def test_it_lasts_through_saving_wrapping_and_a_second_alignment(aligned, tmp_path):
    def wrapped(network):
        return torch.nn.Sequential(torch.nn.Identity(), network)

    cal.save_network(wrapped(align(aligned, NEW)), tmp_path / "saved")
    opened = cal.load_network(tmp_path / "saved", like=wrapped(convnet()))
    found = SeenImages(opened).among(np.concatenate([OLD[0], NEW[0], pictures(5, 9)]))
    assert found.tolist() == [True] * 100 + [False] * 5


def test_a_network_saved_without_its_images_still_opens(aligned, tmp_path):
    cal.save_network(aligned, tmp_path / "saved")
    stored = json.loads((file := tmp_path / "saved/network.json").read_text())
    del stored["alignment"]["seen"]
    file.write_text(json.dumps(stored))
    opened = cal.load_network(tmp_path / "saved", like=convnet())
    expected = cal.activations(aligned, "last", OLD[0], shared_images=True)
    np.testing.assert_array_equal(cal.activations(opened, "last", OLD[0]), expected)


def test_each_measure_refuses_them(aligned):
    images, responses = MIXED
    labels, features = np.arange(23) % 2, cal.Network(aligned)(cal.Stream.from_array(images, 1))
    tested = cal.ImageSet("s", images, recordings={"M": responses})
    probe = cal.fit_probe(aligned, OLD[0][3:], np.arange(37) % 2, layer="last")
    for measure in (
        lambda: cal.cka(features, responses),
        lambda: cal.rsa(responses, features),
        lambda: cal.neural_similarity(features, responses),
        lambda: cal.activations(aligned, "last", images),
        lambda: cal.evaluate_network(aligned, "last", tested, size=12),
        lambda: cal.adversarial_accuracy(probe, images, labels),
    ):
        with pytest.raises(cal.InputError, match=SHARED):
            measure()
    layer = cal.activations(aligned, "last", images, shared_images=True)
    assert cal.cka(features[:20], responses[:20]) == pytest.approx(cal.cka(layer[:20], NEW[1][:20]))
    allowed = cal.evaluate_network(aligned, "last", tested, responses="raw", shared_images=True)
    assert allowed.table.value[0] == pytest.approx(cal.cka(layer, responses))


def test_a_model_fits_on_them_but_is_not_scored_on_them(aligned, tmp_path):
    train = as_run(np.concatenate([NEW[0][20:], OLD[0][3:]]), np.vstack([NEW[1][20:], OLD[1][3:]]))
    cal.Encoder(cal.Network(aligned)).fit(train).save(tmp_path / "model.zarr")
    model, allowing = (
        cal.load(tmp_path / "model.zarr", features={"features": cal.Network(aligned, **options)})
        for options in ({}, {"shared_images": True})
    )
    for score in (model.score, lambda run: cal.bootstrap(model, run, block=1)):
        with pytest.raises(cal.InputError, match=SHARED):
            score(as_run(*MIXED))
    masked = model.score(as_run(*MIXED, valid=np.arange(23) < 20)).r
    assert masked == pytest.approx(model.score(as_run(NEW[0][:20], NEW[1][:20])).r, abs=1e-5)
    predicted = np.asarray(model.predict(as_run(*MIXED)))
    expected = np.corrcoef(predicted.T, MIXED[1].T).diagonal(5)
    assert allowing.score(as_run(*MIXED)).r == pytest.approx(expected, abs=1e-4)


def test_cross_validation_refuses_them(aligned):
    with pytest.raises(cal.InputError, match="aligned on 40 of the 40"):
        cal.cross_validate(
            cal.Encoder(cal.Network(aligned).bands()),
            [as_run(*each) for each in (NEW, OLD, recording(40, 5, 3))],
        )


def test_a_movies_frames_count_only_during_valid_samples(aligned):
    frames = cal.Stream.from_array(MIXED[0][1:], 2)  # the last three span samples 9 and 10
    response = cal.Stream.from_array(NEW[1][:11], 1)
    with pytest.raises(cal.InputError, match=r"from 0: 19\)"):
        cal.Network(aligned).refuse_seen(frames, cal.Run(frames, response, valid=[1] * 10 + [0]))


def test_a_study_is_refused_before_its_fit(aligned, tmp_path, monkeypatch):
    for run, arrays in enumerate([[each[20:] for each in NEW], MIXED]):
        for name, values in zip("xy", arrays, strict=True):
            np.save(tmp_path / f"{name}{run}.npy", values)
    (study := tmp_path / "study.toml").write_text("""
    held_out = 1
    stimulus = { path = "x{run}.npy", rate = 1 }
    response = { path = "y{run}.npy", rate = 1 }
    features.network = { network = "aligned" }
    """)
    monkeypatch.setattr(
        "encoding.alignment.networks.opened.load_network", lambda _: copy.deepcopy(aligned)
    )
    (tmp_path / "aligned").mkdir()
    monkeypatch.setattr(cal.Encoder, "fit", None)
    for job in (cal.plan_study, cal.fit_study):
        with pytest.raises(cal.InputError, match=SHARED):
            job(study)


def test_a_streams_frames_are_looked_through_once(aligned, monkeypatch):
    for _ in range(2):
        with pytest.raises(cal.InputError, match=SHARED):
            cal.Network(aligned).refuse_seen(as_run(*MIXED).stimulus, as_run(*MIXED))
        monkeypatch.setattr(SeenImages, "among", None)
