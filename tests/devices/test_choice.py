"""Which device a name stands for, on machines that lack one thing or another."""

import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from tiny_networks import convnet, pictures

import calcarine as cal
from encoding.alignment.networks.backend import torch_device
from streams.compute.devices import Cuda, Torch, resolve_device
from streams.compute.devices.tensors import _failure
from streams.compute.memory import OutOfMemoryError

pytestmark = pytest.mark.usefixtures("torch_cards")

X = np.random.default_rng(0).normal(size=(60, 4))


def lose(library, monkeypatch):
    """As when CuPy is installed without CUDA's libraries, which it loads at their first use."""

    def fail(*_, **__):
        raise OSError(f"lib{library}.so: cannot open shared object file")

    cupy = sys.modules["cupy"]
    owner, name = {
        "nvrtc": (cupy.ndarray, "__add__"),
        "cublas": (cupy.ndarray, "__matmul__"),
        "cusolver": (cupy.linalg, "eigh"),
    }[library]
    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize(
    ("machine", "lost", "reason"),
    [
        ({"version": "13.6.0"}, None, "CuPy 13.6.0 is older than 14"),
        ({"cards": 0}, None, "CuPy finds no GPU"),
        *(({}, library, f"lib{library}.so") for library in ("nvrtc", "cublas", "cusolver")),
    ],
)
def test_auto_does_without_an_unusable_cupy_and_cuda_says_why(
    machine, lost, reason, install, monkeypatch, caplog, torch_cards
):
    install(**machine)
    monkeypatch.setattr("streams.compute.devices.choice._has_driver", lambda: True)
    if lost:
        lose(lost, monkeypatch)
    for _ in range(2):
        assert cal.RidgeCV().fit(X, X[:, 0]).score(X, X[:, 0]) > 0.99
    assert caplog.text.count(reason) == 1
    with pytest.raises(cal.InputError, match=f"{reason}.*torch finds no GPU"):
        cal.RidgeCV(device="cuda").fit(X, X[:, 0])
    torch_cards(1)
    assert resolve_device("auto") == resolve_device("cuda") == Torch("torch:cuda")


def test_auto_does_without_a_card_that_torch_finds_and_cannot_use(
    install, monkeypatch, torch_cards
):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    install(cards=0)
    torch_cards(1)
    monkeypatch.setattr("streams.compute.devices.tensors._failure", _failure.__wrapped__)
    monkeypatch.setattr(Torch, "put", fail)
    assert cal.RidgeCV().fit(X, X[:, 0]).score(X, X[:, 0]) > 0.99
    assert torch_device("auto").type == "cpu"
    with pytest.raises(cal.InputError, match=r"no kernel image is available\)"):
        cal.RidgeCV(device="cuda").fit(X, X[:, 0])


@pytest.mark.parametrize("regressor", [cal.RidgeCV, partial(cal.KernelRidgeCV, gamma="scale")])
def test_only_auto_leaves_a_fit_that_its_card_cannot_hold_to_the_processor(
    regressor, install, caplog
):
    install(memory=10e6)
    wide = np.random.default_rng(0).normal(size=(600, 700))
    found, expected = (regressor(device=d).fit(wide, wide[:, 0]) for d in ("auto", "cpu"))
    assert "cuda has too little free memory" in caplog.text
    np.testing.assert_array_equal(found.cv_r2_, expected.cv_r2_)
    run = cal.Run(*(cal.Stream.from_array(each, 1) for each in (wide, wide[:, :1])))
    assert cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor()).plan(run).device.is_host
    with pytest.raises(OutOfMemoryError, match="on cuda, which has room"):
        regressor(device="cuda").fit(wide, wide[:, 0])


def test_a_network_gets_the_memory_that_cupy_keeps_for_reuse(meter, torch_cards):
    torch_cards(1)
    torch_device("cpu")
    assert not meter.counts["releases"]
    torch_device("auto")
    assert meter.counts["releases"] == 1


def test_a_fit_keeps_its_precision_under_autocast(monkeypatch):
    monkeypatch.setattr("encoding.solvers.ridge.planning._DOUBLE_BELOW", 0)
    expected = cal.RidgeCV(device="cpu").fit(X, X[:, 0]).predict(X)
    with torch.autocast("cpu"):
        found = cal.RidgeCV(device="torch:cpu").fit(X, X[:, 0]).predict(X)
        assert torch.is_autocast_enabled("cpu")
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_job_sets_a_callers_tf32_aside(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    matmul.allow_tf32 = True
    with Torch("torch:cuda").keeping():
        assert not matmul.allow_tf32
    assert matmul.allow_tf32


def test_torch_takes_a_field_of_packed_records():
    records = np.zeros(len(X), [("flag", "u1"), ("x", "f8", 4)])
    records["x"] = X
    np.testing.assert_array_equal(Torch("torch:cpu").put(records["x"]).numpy(), X)


def test_a_run_takes_its_flags_and_confounds_from_a_card(meter):
    stream, put, valid = cal.Stream.from_array(X, 1), Cuda().put, np.arange(len(X)) > 2
    run = cal.Run(stream, stream, valid=put(valid), confounds=put(X))
    np.testing.assert_array_equal(run.valid, valid)
    np.testing.assert_array_equal(run.confounds[valid], X[valid])


def test_the_extras_bring_a_recent_cupy_and_cudas_libraries():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for extra in ("cuda12", "cuda13"):
        (cupy,) = map(Requirement, project["optional-dependencies"][extra])
        assert "ctk" in cupy.extras and "14.0" in cupy.specifier and "13.6" not in cupy.specifier


def test_a_card_is_named_or_is_the_one_that_holds_the_data(meter):
    assert resolve_device("auto") == Cuda("cuda")
    given = resolve_device("cuda:1").put(X)
    assert given.device.id == 1 and resolve_device("cuda:0").put(X).device.id == 0
    assert resolve_device("auto", given) == resolve_device("cuda", given) == Cuda("cuda:1")
    with pytest.raises(cal.InputError, match="CuPy finds 2 GPUs"):
        resolve_device("cuda:2")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:01", "torch", "torch:auto", 0])
@pytest.mark.parametrize("choose", [resolve_device, torch_device])
def test_other_names_are_refused(choose, name):
    with pytest.raises(cal.InputError, match='a card such as "cuda:1"'):
        choose(name)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        *[("auto", "cuda"), ("cuda", "cuda"), ("cuda:1", "cuda:1"), ("torch:cuda:1", "cuda:1")],
        *[("cpu", "cpu"), ("torch:cpu", "cpu")],
    ],
)
def test_a_network_goes_where_it_is_sent(name, place, meter, torch_cards):
    torch_cards(2)
    assert str(torch_device(name)) == str(torch_device(resolve_device(name))) == place


def test_a_network_needs_no_cupy_to_reach_a_card(install, torch_cards):
    install(cards=0)
    chosen_without = resolve_device("auto")
    torch_cards(1)
    assert chosen_without.is_host
    assert {torch_device(each).type for each in (chosen_without, resolve_device("cuda"))} == {
        "cuda"
    }
    with pytest.raises(cal.InputError, match="torch finds 1 GPU"):
        torch_device("cuda:1")


def test_only_auto_lets_a_network_fall_back_to_the_processor(meter):
    frames = cal.Stream.from_array(pictures(60), 1)
    run = cal.Run(frames, cal.Stream.from_array(X, 1))
    encoder = cal.Encoder(cal.Network(convnet(), "head"), cal.Lags(0, 0))
    assert encoder.fit(run, device="auto").predict(frames).shape == X.shape
    for refused in (
        lambda: encoder.fit(run, device="cuda"),
        lambda: cal.Network(convnet(), "head")(frames, device="cuda:1"),
        lambda: cal.activations(convnet(), "head", frames, device=resolve_device("cuda")),
        lambda: cal.align_network(convnet(), "last", [(pictures(60), X)], 1, device="cuda"),
    ):
        with pytest.raises(cal.InputError, match="a network runs on torch, and torch finds no GPU"):
            refused()
