import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from tiny_networks import convnet, hub_folder, pictures, tensor
from torch.nn import functional

import calcarine as cal
from encoding.features.network import source as network_source

IMAGES = pictures(300)


def stream(frames=IMAGES, rate=1):
    return cal.Stream.from_array(frames, rate=rate)


def layer(depth, images=IMAGES):
    with torch.no_grad():
        return convnet()[:depth](tensor(images))


def run(responses, frames=IMAGES):
    return cal.Run(stream(frames), stream(np.asarray(responses)))


def test_columns_are_the_pooled_layers_whatever_the_batch(monkeypatch):
    features = cal.Network(convnet(), ["norm", "head"], grid=2)(stream())
    expected = torch.cat([functional.avg_pool2d(layer(2), 4).flatten(1), layer(7)], 1)
    np.testing.assert_allclose(features, expected, atol=1e-5)
    monkeypatch.setattr(network_source, "_HOST_BATCH_PIXELS", 3 * 16**2)
    copied = pickle.loads(pickle.dumps(features))
    np.testing.assert_allclose(copied.read(7, 90), expected[7:90], atol=1e-5)
    assert features.channels.table.iloc[5].tolist() == [
        *("norm channel 1 row 0 column 1", "norm", 1, 0.75, 0.25)
    ]


@pytest.mark.parametrize("frames", [IMAGES, IMAGES[..., 0] / 255])
def test_torch_scales_frames_as_pillow_does(frames):
    space = cal.Network(convnet(), "head", size=12)
    by_torch, by_pillow = (space(stream(frames), device=d).read() for d in ("torch:cpu", "cpu"))
    np.testing.assert_allclose(by_torch, by_pillow, atol=1e-3)


def test_the_width_is_bounded_by_pooling_and_then_by_a_projection():
    assert cal.Network(convnet(), "early", width=300)(stream()).width == 6 * 7 * 7
    whole, narrow = (
        np.asarray(cal.Network(convnet(), "early", grid=8, width=width)(stream()))
        for width in (384, 150)
    )
    assert narrow.shape == (300, 150) and narrow.std(axis=0).min() > 0
    assert narrow.var(axis=0).sum() == pytest.approx(whole.var(axis=0).sum(), rel=0.15)
    assert cal.cka(whole, narrow) > 0.85


def test_a_field_weighs_cells_by_their_distance():
    found = cal.Network(convnet(), "late", grid=2, field=(0.75, 0.25, 0.5))(stream())
    weights = np.exp([[-0.5, 0], [-1, -0.5]])
    expected = functional.avg_pool2d(layer(4), 2).numpy() * weights
    np.testing.assert_allclose(found, expected.reshape(300, -1), atol=1e-5)


def test_grey_float_and_large_frames():
    space, grey = cal.Network(convnet(), "late"), IMAGES[..., 0]
    expected = layer(4, grey[..., None].repeat(3, axis=3)).flatten(1)
    for frames in (grey, grey[..., None], grey / 255):
        np.testing.assert_allclose(space(stream(frames)), expected, atol=1e-5)
    assert space.learn([stream(np.zeros((2, 448, 600), np.uint8))]).size == 224
    with pytest.raises(cal.InputError, match="from 0 to 1"):
        np.asarray(space(stream(grey.astype(float))))


def test_a_transformers_patches_are_pooled_as_a_map(tmp_path):
    hub_folder(tmp_path, "vit")
    frames = pictures(4, side=32)[:, :16]
    name = next(iter(cal.Network(tmp_path).bands()))
    features = cal.Network(tmp_path, name, grid=2)(stream(frames))
    network = cal.load_network(tmp_path)
    tokens = network.get_submodule(name)(network.normalise(tensor(frames)), None, True).detach()
    expected = tokens[:, 1:].reshape(4, 2, 2, 2, 8).mean(3).permute(0, 3, 1, 2)
    np.testing.assert_allclose(features, expected.flatten(1), atol=1e-5)


def test_a_time_step_is_chosen():
    shared = torch.nn.Conv2d(3, 3, 1)
    features = cal.Network(torch.nn.Sequential(shared, shared), "0", step=0)(stream())
    np.testing.assert_allclose(features, shared(tensor(IMAGES)).detach().flatten(1), atol=1e-5)


def test_bands_share_one_cached_pass_and_each_unit_finds_its_layer(monkeypatch):
    frames, compute = [], network_source.NetworkSource._features

    def counted(self, batch, device):
        frames.append(len(batch))
        return compute(self, batch, device)

    monkeypatch.setattr(network_source.NetworkSource, "_features", counted)
    rng = np.random.default_rng(0)
    parts = [functional.avg_pool2d(layer(1), 4), functional.avg_pool2d(layer(5), 2)]
    units = np.stack([p.flatten(1).numpy() @ rng.normal(size=p[0].numel()) for p in parts], axis=1)
    data = run(units / units.std(axis=0) + 0.05 * rng.normal(size=units.shape))
    bands = cal.Network(convnet(), ["early", "last"], grid=2).bands()
    model = cal.Encoder(bands).fit(data)
    assert model.score(data, allow_fitted=True).r.min() > 0.99 and sum(frames) == 300
    sizes = np.array([np.abs(model.weights(name).values).mean(axis=(0, 1)) for name in bands])
    assert sizes.argmax(axis=0).tolist() == [0, 1]


def test_a_movie_reaches_a_slower_clock_the_same_in_bands():
    movie, space = stream(rate=10), cal.Network(convnet(), ["early", "late"], grid=1)
    clock = stream(np.zeros((30, 1))).clock
    parts = [np.asarray(band.on_clock(movie, clock, "cpu")) for band in space.bands().values()]
    np.testing.assert_allclose(np.hstack(parts), cal.resample(space(movie), clock), atol=1e-5)


def test_a_saved_model_finds_its_network_and_refuses_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub_folder(tmp_path / "network")
    data = run(IMAGES[:, :, :, 0].mean(axis=(1, 2))[:, None])
    model = cal.Encoder(cal.Network("network", "stages.0")).fit(data)
    model.save("model.zarr")
    expected, path = np.asarray(model.predict(stream())), tmp_path / "model.zarr"
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_allclose(cal.load(path).predict(stream()), expected, rtol=1e-5)
    (tmp_path / "network").rename(tmp_path / "moved")
    with pytest.raises(cal.InputError, match="has moved"):
        cal.load(path).predict(stream())
    hub_folder(tmp_path / "network", seed=1)
    with pytest.raises(cal.InputError, match="not the network that was fitted with"):
        cal.load(path).predict(stream())
    moved = cal.load(path, features={"features": cal.Network(tmp_path / "moved")})
    np.testing.assert_allclose(moved.predict(stream()), expected, rtol=1e-5)


def test_a_module_is_copied_and_must_be_given_back(tmp_path):
    module = convnet().train()
    model = cal.Encoder(cal.Network(module, "late")).fit(run(layer(4)[:, 0, 0]))
    assert module.training
    module.late.weight.data += 1
    np.testing.assert_allclose(model.predict(stream()), layer(4)[:, 0, 0], atol=0.01)
    model.save(tmp_path / "model.zarr")
    with pytest.raises(cal.InputError, match="never saved"):
        cal.load(tmp_path / "model.zarr").predict(stream())
    with pytest.raises(cal.InputError, match="weights differ"):
        cal.load(tmp_path / "model.zarr", features={"features": cal.Network(module)})
    again = cal.load(tmp_path / "model.zarr", features={"features": cal.Network(convnet())})
    np.testing.assert_allclose(again.predict(stream()), model.predict(stream()), atol=1e-5)


def test_the_same_weights_under_other_code_are_cached_apart():
    first, second = convnet(), convnet()
    second.last.forward = torch.tanh
    keys = {cal.Network(each, "last")(stream()).source.fingerprint() for each in (first, second)}
    assert len(keys) == 2


def test_the_same_weights_under_another_configuration_are_cached_apart(tmp_path):
    hub_folder(tmp_path, "vit")
    file, keys = tmp_path / "config.json", set()
    for heads in (2, 4):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"num_attention_heads": heads}))
        keys.add(cal.Network(tmp_path, "output")(stream()).source.fingerprint())
    assert len(keys) == 2


class Flatten(torch.nn.Module):
    def forward(self, values):
        return values.view(len(values), -1)


def test_a_module_that_uses_view_works_and_one_that_mixes_frames_is_refused():
    features = cal.Network(torch.nn.Sequential(convnet()[:4], Flatten()), "output")(stream())
    np.testing.assert_allclose(features, layer(4).flatten(1), atol=1e-5)
    mixing = torch.nn.Sequential(torch.nn.BatchNorm2d(3, track_running_stats=False))
    with pytest.raises(cal.InputError, match="other frames in its batch"):
        cal.Network(mixing)(stream())


def test_an_aligned_network_brings_its_layer_and_size():
    tuned = cal.align_network(convnet(), "late", [(IMAGES, IMAGES[:, 0, 0])], steps=1)
    learnt = cal.Network(tuned).learn([stream(pictures(2, side=64))])
    assert (learnt.layers, learnt.size) == (("late",), 16)


@pytest.mark.parametrize(
    "settings", [{"grid": 0}, {"width": 1.5}, {"layers": []}, {"field": (56, 56, 20)}, {"size": 0}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(cal.InputError, match=next(iter(settings))):
        cal.Network("some/name", **settings)


def test_the_module_loads_without_torch():
    code = "import sys, encoding.features.network.space; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
