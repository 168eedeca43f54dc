import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import calcarine as cal
from calcarine.cli import app

STUDY = """
held_out = {held_out}
lags = [1, 1]
stimulus = "movie-{{run}}.mp4"

[response]
path = "response-{{run}}.npy"
rate = 1

[features.pixels]
kind = "pixels"
size = 4
"""


def command(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_prior_decode_and_reconstruct(tmp_path):
    rng = np.random.default_rng(0)
    fields, study = rng.normal(size=(16, 30)), tmp_path / "study.toml"
    (tmp_path / "clips").mkdir()
    for run in (1, 2, 3, 4):
        grid = rng.integers(40, 216, (200 if run == 4 else 50, 4, 4), np.uint8)
        name = "clips/a.mp4" if run == 4 else f"movie-{run}.mp4"
        cal.write_video(tmp_path / name, grid.repeat(4, axis=1).repeat(4, axis=2), 1)
        drive = np.roll(grid.reshape(-1, 16) - 128.0, 1, axis=0) @ fields
        if run < 4:
            np.save(tmp_path / f"response-{run}.npy", drive + rng.normal(0, 40, drive.shape))
    (tmp_path / "clips/bad.mp4").write_text("broken")
    study.write_text(STUDY.format(held_out=[3]))
    model, out = tmp_path / "fit", tmp_path / "seen"
    command("fit", study, "--out", model)

    options = ("--prior", tmp_path / "clips", "--out", out, "--dry-run")
    plans = [
        command("prior", model, tmp_path / "clips", "--dry-run"),
        command("decode", model, study, "--dry-run"),
        command("reconstruct", model, study, *options),
    ]
    assert ["200 new clips" in each for each in plans] == [True, False, True]
    assert ["measuring the noise" in each for each in plans] == [False, True, True]
    assert not out.exists()
    first, second = (command("prior", model, tmp_path / "clips") for _ in range(2))
    assert "newly indexed  200" in first and "newly indexed  0" in second and "bad.mp4" in second

    command("decode", model, study, "--out", tmp_path / "named")
    figures = json.loads((tmp_path / "named/summary.json").read_text())["decoding"]
    assert figures["accuracy"] > 0.9 and figures["chance"] == pytest.approx(1 / 49)

    priors = ("--prior", tmp_path / "clips", "--prior", tmp_path / "movie-3.mp4")
    command("reconstruct", model, study, *priors, "--out", out)
    figures = json.loads((out / "summary.json").read_text())["decoding"]["held-out-1"]
    assert figures["pixel_r"] > 0.7 and figures["excluded_clips"] == 50
    assert set(pd.read_table(out / "held-out-1.tsv").source) == {str(tmp_path / "clips/a.mp4")}
    assert len(cal.read_video(out / "held-out-1.mp4")) == 50
    assert "--overwrite" in command("reconstruct", model, study, *priors, "--out", out, code=1)
    study.write_text(STUDY.format(held_out=[]))
    assert "list some of its runs in `held_out`" in command("decode", model, study, code=1)


def test_a_model_that_saw_no_pictures_is_refused_before_indexing(tmp_path):
    rng, study = np.random.default_rng(0), tmp_path / "study.toml"
    for run in (1, 2, 3):
        np.save(tmp_path / f"sound-{run}.npy", x := rng.normal(size=(40, 3)))
        np.save(tmp_path / f"response-{run}.npy", x + rng.normal(size=x.shape))
    study.write_text(
        'held_out = [3]\nstimulus = {path = "sound-{run}.npy", rate = 1}\n'
        'response = {path = "response-{run}.npy", rate = 1}\nfeatures.sound.kind = "raw"\n'
    )
    command("fit", study, "--out", tmp_path / "fit")
    options = ("--prior", tmp_path / "sound-1.npy", "--out", tmp_path / "seen")
    output = command("reconstruct", tmp_path / "fit", study, *options, code=1)
    assert "no movie to write" in " ".join(output.split())
