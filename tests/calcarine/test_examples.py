import re
import runpy
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import calcarine as cal
from docs import material as made

ROOT = Path(__file__).parents[2]
FERRETS = "a1_ferret_harper2016"


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def figures_after(label, printed):
    line = next(line for line in printed.splitlines() if line.strip().startswith(label))
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", line)]


def test_every_example_has_a_test():
    tests = [path.read_text("utf-8") for path in ROOT.glob("tests/*/test_*.py")]
    runners = [text for text in tests if "runpy.run_path" in text and "examples" in text]
    for script in ROOT.glob("examples/*.py"):
        assert any(re.search(rf'["/]{script.name}"', text) for text in runners), script.name


def test_haxby(data):
    figures = main_of("haxby.py")()
    assert figures["Python"] >= 0.18
    assert figures["command line"] == pytest.approx(figures["Python"], abs=1e-4)
    assert abs(figures["shuffled"]) < 0.03


def test_prf(data):
    figures = main_of("prf.py")(shuffles=3)
    assert figures["command line"] == pytest.approx(figures["Python"], abs=1e-3)
    assert max(map(abs, figures["shuffled mean"])) < 0.44
    assert min(figures["Python"]) >= 0.88


def test_place_cells(data, tmp_path):
    bits = main_of("place_cells.py")([str(data), "--out", str(tmp_path / "out")])
    np.testing.assert_allclose(bits["study file"].mean(), bits["Python"].mean(), atol=0.05)
    assert bits["Python"].mean() > 0.6
    assert bits["shifted"].mean() < 0.1


def test_auditory_on_simulated_units(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for sound in (0, 1, 2, 7, 12, 17):
        loud = rng.random(500) < 0.3
        with wave.open(str(made.place(tmp_path / f"{FERRETS}/sound{sound:02}.wav")), "wb") as file:
            file.setparams((1, 2, 40_000, 0, "NONE", ""))
            file.writeframes(np.int16(rng.normal(0, 30 + 3000 * loud.repeat(400))).tobytes())
        for unit, repeat in np.ndindex(2, 4):
            times = 10 * (np.arange(500).repeat(rng.poisson(2 * loud)) + 1 + unit)
            rows += [(unit, sound, repeat, time + 10 * rng.random()) for time in times]
    columns = dict(zip(("unit", "sound", "repeat", "time_ms"), np.transpose(rows), strict=True))
    np.savez(tmp_path / f"{FERRETS}/spikes.npz", **columns)
    figures = main_of("auditory.py")([str(tmp_path), "--out", str(tmp_path / "out")])
    assert figures["study file"] == pytest.approx(figures["Python"], abs=1e-4)
    assert figures["Python"] > 0.7
    assert abs(figures["other sounds"]) < 0.1


def test_complex_cell_on_a_simulated_one(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    bars = rng.choice([-1.0, 1.0], (18 * 300, 3))
    spikes = rng.poisson(np.roll(bars[:, 0] - bars[:, 1], 4) ** 2)
    path = made.place(tmp_path / "v1_rust2005/544l029.p21_stc.mat")
    savemat(path, {"stim": bars, "spikes_per_frm": spikes[None] + 0.0})
    monkeypatch.setenv("CALCARINE_DATA", str(tmp_path))
    figures = main_of("complex_cell.py")(["--out", str(tmp_path / "out")])
    assert figures["study file"] == pytest.approx(figures["order 2"], abs=1e-3)
    assert figures["order 2"] > 0.7
    assert max(abs(figures["order 1"]), abs(figures["other bars"])) < 0.1


def test_align_v4_on_simulated_days(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    counts = {"190923": 20, "190925": 20, "210224": 20, "210225": 20, "190927": 960}
    for seed, (day, count) in enumerate(counts.items()):
        images, causes = made.patches(count, seed, side=64)
        made.write_images(day, images)
        np.save(made.place(f"v4_cowley2023/responses_{day}.npy"), made.respond(causes, seed).T)
        shutil.make_archive(f"v4_cowley2023/images_{day}", "zip", day)
    made.write_vision_network("tiny")
    main_of("align_v4.py")([".", "--network", "tiny", "--steps", "3"])
    printed = capsys.readouterr().out
    assert "900 images to fit, 60 to test" in printed
    assert min(figures_after(name, printed)[1] for name in ("unaligned", "aligned")) > 0.3
    assert cal.load_network("aligned").alignment["layer"].endswith("stages.2")


def test_site_quality_on_simulated_sites(tmp_path, capsys):
    rng = np.random.default_rng(0)
    trials = made.repeats_of(rng.normal(size=(60, made.N_CHANNELS)), 0, count=8)
    np.save(made.place(tmp_path / "v4_cowley2023/trials_210325.npy"), trials.T)
    shown = np.arange(120) % 6
    evoked = (np.arange(1000) >= 600) * 0.03 * shown[:, None]
    np.savez(
        made.place(tmp_path / "it_zhang2011/rasters.npz"),
        raster=rng.random((120, 1000)) < 0.01 + evoked,
        neuron=np.arange(120) // 60,
        object=np.array(["car", "face", "hand"])[shown // 2],
        position=np.array(["upper", "lower"])[shown % 2],
    )
    main_of("site_quality.py")([str(tmp_path)])
    included = re.findall(r"(\d+) included", capsys.readouterr().out)
    assert included == [str(made.N_CHANNELS), "0", "2", "0"]


def test_gallery(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    assert main_of("gallery.py")([str(tmp_path / "gallery"), "--height", "128"]) == 0
    drawn = sorted((tmp_path / "gallery").iterdir())
    shown = re.findall(r"\(gallery/(.*?)\)", (ROOT / "docs/gallery.md").read_text("utf-8"))
    assert [path.name for path in drawn] == sorted(shown)
    for path in drawn:
        with Image.open(path) as picture:
            coloured = np.ptp(np.asarray(picture), axis=2) > 40
        assert coloured.mean() > 0.005, path.name
