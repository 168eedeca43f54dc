"""Networks give the same features and take the same steps on a GPU. These need torch, not CuPy."""

import numpy as np
import pytest
import torch
from tiny_networks import convnet, hub_folder, pictures, recording, tensor

import calcarine as cal
from encoding.alignment.training import state as training_state

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU"),
]

IMAGES, RESPONSES = recording(96, 7, 1)
DAYS = [(IMAGES, RESPONSES, np.arange(96) % 2), recording(70, 12, 2)]


def align(device, **options):
    return cal.align_network(convnet(), "last", DAYS, 6, batch=32, device=device, **options)


def similarities(network):
    return [step["cka"] for step in network.alignment["history"]]


@pytest.mark.parametrize("kind", ["module", "resnet", "vit"])
def test_features_agree_with_the_cpu(kind, tmp_path):
    if kind != "module":
        hub_folder(tmp_path, kind)
    network = convnet() if kind == "module" else tmp_path
    space = cal.Network(network, grid=2, width=20, field=(0.4, 0.5, 0.3))
    frames = cal.Stream.from_array(pictures(40, side=32), 1)
    on_cpu, on_gpu = (np.asarray(space(frames, device=device)) for device in ("cpu", "cuda"))
    # By default torch's convolutions on a GPU round their inputs to 10 bits.
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.01 * np.abs(on_cpu).max())


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
@pytest.mark.parametrize("mixed", [False, True])
def test_alignment_steps_agree_with_the_cpu(optimiser, mixed):
    options = {"optimiser": optimiser, "learning_rate": 0.003}
    on_cpu, on_gpu = align("cpu", **options), align("cuda", mixed_precision=mixed, **options)
    np.testing.assert_allclose(similarities(on_gpu), similarities(on_cpu), atol=0.03)
    with torch.no_grad():
        start, expected, found = (each[:5](tensor(IMAGES)) for each in (convnet(), on_cpu, on_gpu))
    assert (found - expected).norm() < 0.3 * (start - expected).norm()


def test_an_interrupted_run_carries_on(monkeypatch):
    monkeypatch.setattr(training_state, "SECONDS_BETWEEN", 0)
    seen = []

    def stop(stage, done, total):
        seen.append(done)
        if seen == [0, 1, 2, 3]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        align("cuda", progress=stop)
    resumed = align("cuda", progress=stop)
    assert seen == [0, 1, 2, 3, 3, 4, 5, 6]
    np.testing.assert_allclose(similarities(resumed), similarities(align("cuda")), atol=0.01)
