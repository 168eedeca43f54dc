"""Use calcarine with none of its extras, in the current folder. Any that are installed are hidden.

`test_package.py` runs this on the source tree, and `make test-install` on a wheel.
"""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

OPTIONAL = {"cortex", "cupy", "neo", "praatio", "pynwb", "safetensors", "torch", "transformers"}


class WithoutExtras(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in OPTIONAL else super().find_spec(name, path, target)


def assert_names_extra(extra, call, *arguments):
    try:
        call(*arguments)
    except ModuleNotFoundError as error:
        assert f"`{extra}` extra" in str(error), error
    else:
        raise AssertionError(f"{call}{arguments} needs no extra")


def check_core(cal, np):
    values = np.random.default_rng(0).standard_normal((60, 3))
    stream = cal.Stream.from_array(values, 1)
    cal.Encoder(cal.Raw()).fit(cal.Run(stream, cal.Stream.from_array(2 * values, 1))).save(
        "model.zarr"
    )
    np.testing.assert_allclose(cal.load("model.zarr").predict(stream), 2 * values, atol=0.1)
    assert abs(cal.cka(values, 2 * values) - 1) < 1e-6


def check_names(cal):
    for name in cal.__all__:
        try:
            getattr(cal, name)
        except ModuleNotFoundError:
            assert_names_extra("torch", getattr, cal, name)


def check_calls(cal, np):
    import h5py

    with h5py.File("cells.nwb", "w") as file:
        file.attrs["nwb_version"] = "2.8.0"
    Path("voltage.rhd").touch()
    frames = cal.Stream.from_array(np.zeros((2, 32, 32, 3), np.uint8), 1)
    words = cal.EventTable([0.0], type=["word"])
    assert_names_extra("ephys", cal.read_spikes, "cells.nwb")
    assert_names_extra("ephys", cal.read_trials, "cells.nwb")
    assert_names_extra("ephys", cal.read_voltage, "voltage.rhd")
    assert_names_extra("cortex", cal.read_surface, "S1")
    assert_names_extra("cortex", cal.to_pycortex, np.zeros(3), "S1")
    assert_names_extra("torch", lambda: cal.Network("microsoft/resnet-18")(frames))
    assert_names_extra("torch", lambda: cal.LanguageModel("openai-community/gpt2")(words))


def check_commands(np):
    from typer.testing import CliRunner

    from calcarine.cli import app

    np.save("frames.npy", np.zeros((30, 32, 32, 3), np.uint8))
    np.save("cells.npy", np.random.default_rng(0).random((30, 2)))
    studies = {
        "network": ("frames.npy", "cells.npy", 'network = "microsoft/resnet-18"'),
        "raw": ("frames.npy", "cells.nwb", ""),
    }
    for kind, (stimulus, response, settings) in studies.items():
        Path(f"{kind}.toml").write_text(
            f'stimulus = {{path = "{stimulus}", rate = 1}}\n'
            f'response = {{path = "{response}", rate = 1}}\n[features.{kind}]\n{settings}'
        )
    commands = {
        "fit network.toml": "`torch` extra",
        "fit raw.toml": "`ephys` extra",
        "align CORnet-S --layer IT --images frames.npy --responses cells.npy --out a": "`torch`",
        "flatten S1 --out flat": "`cortex` extra",
        "flatmap cells.npy --surface S1 --out map.png": "`cortex` extra",
        "demo --device cuda": "`cuda12` or `cuda13` extra",
    }
    for command, expected in commands.items():
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 1 and expected in result.output, (command, result.output)
    assert "demo" in CliRunner().invoke(app, "--help").output


if __name__ == "__main__":
    sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutExtras

    import numpy

    import calcarine
    from encoding.cortex.surfaces import filestore

    filestore._filestores = list  # pycortex keeps S1 outside its package
    check_core(calcarine, numpy)
    check_names(calcarine)
    check_calls(calcarine, numpy)
    check_commands(numpy)
