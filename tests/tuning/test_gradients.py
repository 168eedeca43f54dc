"""The best stimulus of a network model, by backpropagation. The unit is simulated."""

import numpy as np
import pytest
import torch
from tiny_networks import convnet, pictures

import calcarine as cal
from encoding.tuning.experiments import best


def stream(values):
    return cal.Stream.from_array(values, 1)


@pytest.mark.parametrize(
    ("planes", "settings"),
    [((3,), {}), ((), {"field": (0.3, 0.5, 0.2), "width": 50}), ((3,), {"size": 8})],
)
def test_a_networks_gradient_is_the_slope_of_its_features(planes, settings):
    rng, space = np.random.default_rng(0), cal.Network(convnet()[:2], "norm", **settings)
    frame = rng.uniform(0.3, 0.7, (16, 16, *planes)).astype(np.float32)
    nudges = 0.1 * rng.normal(size=(30, *frame.shape)).astype(np.float32).clip(-2, 2)
    features = space(stream(np.r_[frame[None], frame + nudges])).read()
    weights = rng.normal(size=features.shape[1])
    expected = np.tensordot(nudges, space.gradient(frame, weights), frame.ndim)
    assert np.corrcoef(expected, (features[1:] - features[0]) @ weights)[0, 1] > 0.98


def fitted(network, **settings):
    frames = pictures(300)
    drive = cal.Network(convnet(), "last")(stream(frames)).read().reshape(300, 8, 4, 4)
    y = np.roll(drive[:, :, 1, 2] @ np.random.default_rng(0).normal(size=(8, 1)), 1, axis=0)
    bands = cal.Network(network, ["relu", "last"], grid=4).bands()
    return cal.Encoder(bands, cal.Lags(0, 1), cal.RidgeCV(), **settings).fit(
        cal.Run(stream(frames), stream(y))
    )


def found(model):
    return cal.probe(model, 0, experiments="best_stimulus").best_stimulus


@pytest.mark.parametrize("nonlinearity", [False, True])
def test_it_needs_no_differences_and_does_about_as_well(monkeypatch, nonlinearity):
    model = fitted(convnet(), nonlinearity=nonlinearity)
    with monkeypatch.context() as patch:
        patch.setattr(best, "backpropagated", lambda rig: lambda picture: None)
        slow = found(model)
    monkeypatch.delattr(best, "_gradient")
    quick = found(model)
    assert quick.history[0] == slow.history[0] < slow.response
    assert quick.response - quick.history[0] > 0.95 * (slow.response - slow.history[0])


class Detached(torch.nn.Module):
    def forward(self, images):
        return images.detach()


def test_a_network_that_passes_no_gradient_gets_differences():
    result = found(fitted(torch.nn.Sequential(Detached(), convnet())))
    assert result.response > result.history[0]
