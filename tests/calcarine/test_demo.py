import json

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from report_fits import content

from calcarine.demo import run_demo
from calcarine.demo.anatomy import plant_retinotopy
from calcarine.demo.movie import PIXELS, RATE
from calcarine.demo.responses import drive
from encoding.cortex.surfaces.catalogue import open_surface
from streams.io.video.frames import read_video


def test_the_demo_recovers_what_it_plants_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "demo.png").write_text("an earlier picture")
    steps = {}
    summary = run_demo(
        tmp_path,
        quick=True,
        device="cpu",
        overwrite=True,
        progress=lambda stage, done, total: steps.update({stage: (done, total)}),
    )
    assert json.loads(json.dumps(summary))["simulated"] is True
    assert summary["visual_r"] > 0.2
    assert summary["r_by_area"]["V1"] > summary["r_by_area"]["V3"] > summary["r_by_area"]["higher"]
    assert abs(summary["noise_r"]) < 0.02
    assert summary["centre_r"] > 0.6
    decoded = summary["reconstruction"]
    assert decoded["feature_r"] > decoded["feature_chance"] + 0.1
    assert decoded["pixel_r"] > decoded["pixel_chance"] + 0.1
    assert len(read_video(tmp_path / "reconstruction.mp4")) == 40 * RATE
    assert steps["Simulating"] == (3, 3)

    bold = np.array(nib.load(tmp_path / "simulated/run-1_hemi-L.func.gii").agg_data())
    assert bold.shape == (10242, 60)
    assert bold.mean() == pytest.approx(1000, abs=5)
    for path in summary["pictures"]:
        with Image.open(path) as picture:
            assert picture.info["Title"].startswith("Simulated")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    page = content(tmp_path / "fit/report.html")
    assert page["title"].startswith("Simulated") and page["views"][0]["name"] == "Flatmap"
    assert [len(each["pictures"]) for each in page["sections"].values()] == [1, 1]


def test_the_demo_replaces_nothing_unasked(tmp_path):
    (tmp_path / "study.toml").write_text("mine")
    with pytest.raises(FileExistsError, match=r"study\.toml exists"):
        run_demo(tmp_path, quick=True)
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


def test_the_planted_maps_follow_the_anatomy():
    truth = plant_retinotopy()
    x, y, z = open_surface("fsaverage5").ribbon()[0].points[truth.visual].T
    centre, size, v1 = (a[truth.visual] for a in (truth.centre, truth.size, truth.area == 0))
    assert (centre.real * x < 0).all()  # contralateral
    assert y.max() < -45  # occipital
    assert z[centre.imag > 0].mean() < z[centre.imag < 0].mean() - 15  # the upper field is ventral
    assert np.corrcoef(np.abs(centre[v1]), y[v1])[0, 1] > 0.8  # the fovea is at the pole
    assert np.corrcoef(np.abs(centre[v1]), size[v1])[0, 1] > 0.9


def test_a_flash_at_the_top_right_drives_the_fields_there_five_seconds_later():
    frames = np.full((40 * RATE, PIXELS, PIXELS), 128, np.uint8)
    at = PIXELS // 3
    frames[10 * RATE : 11 * RATE : 2, at - 2 : at + 2, -at - 2 : -at + 2] = 255
    truth = plant_retinotopy()
    signal = drive(frames, truth)
    volume, vertex = np.unravel_index(signal.argmax(), signal.shape)
    assert volume == 7  # 14 to 16 s
    assert abs(truth.centre[truth.visual][vertex] - (3.3 + 3.3j)) < 1


def test_a_study_of_the_users_own_is_never_overwritten(tmp_path):
    (tmp_path / "study.toml").write_text("held_out = 1")
    with pytest.raises(FileExistsError, match="is not the demo's"):
        run_demo(tmp_path, overwrite=True)
