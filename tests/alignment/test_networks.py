import json
import pathlib

import numpy as np
import pytest
import torch
from tiny_networks import convnet, hub_folder, pictures, recording, tensor
from torch import nn
from torch.nn import functional

import calcarine as cal
from encoding.alignment.networks.cornet import RecurrentArea
from encoding.alignment.networks.layers import LayerReader, main_layers

IMAGES = tensor(pictures(3, side=32))


@pytest.fixture(scope="module")
def cornet():
    torch.manual_seed(0)
    # In the images' order of memory, or each pass would copy all the weights.
    return cal.CORnetS().eval().to(memory_format=torch.channels_last)


def test_cornet_has_the_checkpoints_names_and_shapes(cornet):
    convolutions = {"V1.conv1": (64, 3, 7, 7), "V1.conv2": (64, 64, 3, 3)}
    norms = {"V1.norm1": 64, "V1.norm2": 64}
    for area, i, c, steps in (("V2", 64, 128, 2), ("V4", 128, 256, 4), ("IT", 256, 512, 2)):
        convolutions |= {f"{area}.conv_input": (c, i, 1, 1), f"{area}.skip": (c, c, 1, 1)}
        convolutions |= {f"{area}.conv1": (4 * c, c, 1, 1), f"{area}.conv3": (c, 4 * c, 1, 1)}
        convolutions[f"{area}.conv2"], norms[f"{area}.norm_skip"] = (4 * c, 4 * c, 3, 3), c
        for t in range(steps):
            norms |= {f"{area}.norm{k}_{t}": c if k == 3 else 4 * c for k in (1, 2, 3)}
    expected = {f"{name}.weight": shape for name, shape in convolutions.items()}
    for kind in ("weight", "bias", "running_mean", "running_var"):
        expected |= {f"{name}.{kind}": (width,) for name, width in norms.items()}
    expected |= {"decoder.linear.weight": (1000, 512), "decoder.linear.bias": (1000,)}
    found = {k: tuple(v.shape) for k, v in cornet.state_dict().items() if "num_batches" not in k}
    assert (len(convolutions), len(norms)) == (17, 29) and found == expected
    assert sum(each.numel() for each in cornet.parameters()) == 53_416_616
    assert main_layers(cornet) == ["V1", "V2", "V4", "IT", "decoder"]


def test_an_area_follows_its_description_at_each_step():
    torch.manual_seed(0)
    area = RecurrentArea(3, 4, steps=2).eval()
    weights = area.state_dict()
    for name in (name for name in weights if "norm" in name and "num" not in name):
        weights[name].uniform_(0.5, 1.5)

    def block(x, conv, norm, **options):
        parts = [weights[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias")]
        x = functional.conv2d(x, weights[f"{conv}.weight"], **options)
        return functional.batch_norm(x, *parts)

    states = [functional.conv2d(IMAGES, weights["conv_input.weight"])]
    for t in range(2):
        x = block(states[-1], "conv1", f"norm1_{t}").relu()
        x = block(x, "conv2", f"norm2_{t}", padding=1, stride=2 - t).relu()
        shortcut = states[-1] if t else block(states[-1], "skip", "norm_skip", stride=2)
        states.append((block(x, "conv3", f"norm3_{t}") + shortcut).relu())
    found = LayerReader(area, ["output@0", "output@1", "output"])(IMAGES)
    torch.testing.assert_close(list(found.values()), [states[1], states[2], states[2]])


def test_cornet_takes_the_papers_steps_on_its_first_step_of_it(cornet):
    images, responses = recording(8, 5, 0)
    session = [(images, responses, ["face", "boat"] * 4)]
    options = {"base": (images, np.arange(8)), "base_batch": 2, "checkpoint": False}
    tuned = cal.align_network(cornet, "IT", session, 1, preset="paper", size=33, **options)
    assert tuned.alignment["layer"] == "IT@0"
    assert tuned.alignment["history"][0].keys() == {"cka", "labels", "base"}
    assert tuned.decoder.linear.weight.shape == (1002, 512)
    assert not torch.equal(tuned.V1.conv1.weight, cornet.V1.conv1.weight)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_checkpoint_in_the_authors_layout_opens(cornet, monkeypatch, cache):
    weights = {f"module.{k}": v for k, v in cornet.state_dict().items() if "num_batches" not in k}
    fetched = []

    def download(url, file, hash_prefix, progress):
        fetched.append(hash_prefix)
        torch.save({"epoch": 43, "state_dict": weights}, file, _use_new_zipfile_serialization=False)

    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    network = cal.load_network("CORnet-S")
    (cache / "networks/cornet_s-1d3f7974.pth").unlink()
    assert fetched == ["1d3f7974"] and not network.training
    with torch.no_grad():
        assert torch.equal(network(IMAGES[:1]), cornet(IMAGES[:1]))


def test_a_checkpoint_with_code_or_other_weights_is_refused(tmp_path):
    torch.save({"state_dict": Touch(tmp_path / "ran")}, tmp_path / "code.pth")
    with pytest.raises(cal.InputError, match="more than tensors"):
        cal.load_network(tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()
    torch.save(convnet().state_dict(), tmp_path / "other.pth")
    with pytest.raises(cal.InputError, match=r"V1\.conv1\.weight, which is missing"):
        cal.load_network(tmp_path / "other.pth")
    with pytest.raises(FileNotFoundError):
        cal.load_network(str(tmp_path / "absent"))


def test_layers_are_read_before_later_ones_change_them_and_the_rest_is_not_run():
    network, calls = convnet(), []
    reader = LayerReader(network, ["late", "norm"])
    reader(IMAGES)
    network.head.register_forward_hook(lambda *_: calls.append(1))
    found = reader(IMAGES)
    assert torch.equal(found["norm"], network[:2](IMAGES)) and found["norm"].min() < 0
    assert torch.equal(found["late"], network[:4](IMAGES)) and not calls
    assert not network.late._forward_hooks


def test_a_narrow_strided_shortcut_gets_colour_first():
    colour_last = IMAGES.contiguous(memory_format=torch.channels_last)
    for stride in (1, 2):
        found = LayerReader(nn.Conv2d(3, 4, 1, stride), "output")(colour_last)["output"]
        assert found.is_contiguous() == (stride == 2)


def test_a_layer_that_runs_twice_needs_a_step():
    shared = nn.Conv2d(3, 3, 1)
    network = nn.Sequential(shared, shared)
    assert torch.equal(LayerReader(network, "0@0")(IMAGES)["0@0"], shared(IMAGES))
    for layer in ("0", "0@2"):
        with pytest.raises(cal.InputError, match="from '0@0' to '0@1'"):
            LayerReader(network, layer)(IMAGES)
    with pytest.raises(cal.InputError, match=r"nearest names are \['early'\]"):
        LayerReader(convnet(), "erly")


@pytest.mark.parametrize("kind", ["resnet", "vit", "clip"])
def test_a_hub_model_is_normalised_and_survives_saving(kind, tmp_path):
    model = hub_folder(tmp_path / "hub", kind)
    network = cal.load_network(tmp_path / "hub")
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.3, 0.4]])[..., None, None]
    outputs = getattr(model, "vision_model", model)(pixel_values=(IMAGES - mean) / std)
    expected = outputs.pooler_output if kind == "clip" else outputs.logits
    torch.testing.assert_close(network(IMAGES), expected)
    assert network(tensor(pictures(3, side=48))).shape == expected.shape
    cal.save_network(network, tmp_path / "saved")
    assert {file.suffix for file in (tmp_path / "saved").iterdir()} == {".json", ".safetensors"}
    assert torch.equal(cal.load_network(tmp_path / "saved")(IMAGES), network(IMAGES))


def test_a_hub_model_that_lacks_weights_is_refused(tmp_path):
    hub_folder(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "depths": [1, 2]}))
    with pytest.raises(cal.InputError, match="lacks"):
        cal.load_network(tmp_path)


def test_a_hub_model_cannot_call_for_kernels_or_other_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = hub_folder(tmp_path, "clip")
    file, expected = tmp_path / "config.json", cal.load_network(tmp_path)(IMAGES)
    config = json.loads(file.read_text())
    kernels = dict.fromkeys(["attn_implementation", "experts_implementation"], "no such kernel")
    vision = config["vision_config"] | kernels
    file.write_text(json.dumps(config | kernels | {"vision_config": vision}))
    assert torch.equal(cal.load_network(tmp_path)(IMAGES), expected)
    quantised = {"quantization_config": {"quant_method": "fp8"}}
    for extra, message in [
        ({"transformers_weights": "adapter_model.bin"}, "sets transformers_weights"),
        (quantised, "sets quantization_config"),
        ({"text_config": config["text_config"] | quantised}, "sets quantization_config"),
    ]:
        file.write_text(json.dumps(config | extra))
        with pytest.raises(cal.InputError, match=message):
            cal.load_network(tmp_path)
    file.write_text(json.dumps(config))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(cal.InputError, match="safetensors"):
        cal.load_network(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(cal.InputError, match="is an adapter"):
        cal.load_network(tmp_path)


def test_a_module_of_ones_own_needs_its_code_and_nothing_is_overwritten(tmp_path):
    folder = tmp_path / "network"
    cal.save_network(convnet(1), folder)
    assert torch.equal(cal.load_network(folder, like=convnet(2))(IMAGES), convnet(1)(IMAGES))
    with pytest.raises(cal.InputError, match="like=module"):
        cal.load_network(folder)
    with pytest.raises(FileExistsError):
        cal.save_network(convnet(), folder)
    with pytest.raises(FileExistsError, match="not a saved network"):
        cal.save_network(convnet(), tmp_path, overwrite=True)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(cal.InputError, match="not those that were saved"):
        cal.load_network(folder, like=convnet())
