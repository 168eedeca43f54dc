import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import calcarine as cal
from calcarine.jobs.output import Output
from calcarine.jobs.placement import placed_as_fitted


def test_a_study_gives_what_python_gives(lab):
    result = cal.fit_study(lab.study())
    expected = lab.model(1, 2).score(lab.runs(10))
    assert expected.r[:6].min() > 0.7 > 0.4 > expected.r[6:].max()
    np.testing.assert_allclose(result.scores.r, expected.r, atol=1e-5)
    np.testing.assert_allclose(result.model.score(lab.runs(10)).r2, expected.r2, atol=1e-5)
    table = pd.read_csv(lab.out / "scores.tsv", sep="\t")
    np.testing.assert_allclose(table.r, expected.r, atol=1e-5)
    volume = nib.load(lab.out / "r.nii.gz").get_fdata()
    np.testing.assert_allclose(volume.ravel(), [*expected.r, np.nan, np.nan], atol=1e-5)
    summary = json.loads((lab.out / "summary.json").read_bytes())
    assert summary["scores"]["r"]["mean"] == pytest.approx(expected.r.mean(), abs=1e-5)
    assert lab.leftovers() == ["study-results"]


def test_only_our_own_output_is_overwritten_and_only_when_asked(lab):
    cal.fit_study(lab.study("statistics.resamples = 0"))
    (lab.out / "figures").mkdir()
    (lab.out / "figures/mine.txt").write_text("mine")
    lab.truncate("bold/run-2.nii.gz")
    with pytest.raises(FileExistsError, match="--overwrite"):  # before any file is opened
        cal.fit_study(lab.study())
    with pytest.raises(FileExistsError, match="holds something else"):
        cal.fit_study(lab.study(), out=lab.folder / "bold", overwrite=True)
    cal.fit_study(lab.study("exclude = 2"), overwrite=True)
    lab.assert_fitted_on(1)
    assert (lab.out / "figures/mine.txt").read_text() == "mine"
    assert not (lab.out / "p.nii.gz").exists()


def damage_inside(lab):
    content = bytearray((lab.folder / "bold/run-2.nii.gz").read_bytes())
    content[-400:-100] = bytes(300)
    (lab.folder / "bold/run-2.nii.gz").write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lab: lab.truncate("bold/run-10.nii.gz"), "run-10.nii.gz is truncated"),
        (damage_inside, "run-2.nii.gz is truncated or corrupt"),
        (
            lambda lab: lab.image(np.ones((3, 3, 2)), "mask.nii.gz"),
            "mask.nii.gz is not on the grid",
        ),
        (
            lambda lab: lab.image(np.ones((2, 3, 2, 40)), "bold/run-2.nii.gz"),
            "run-2.nii.gz.*run-02.tsv begin after the response ends",
        ),
        (
            lambda lab: shutil.copy(
                lab.folder / "bold/run-1.nii.gz", lab.folder / "bold/run-10.nii.gz"
            ),
            "run 1 and run 10 hold the same recording",
        ),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_left(lab, long_fits, spoil, message):
    spoil(lab)
    with pytest.raises(cal.InputError, match=message):
        cal.fit_study(lab.study())
    assert lab.leftovers() == []


@pytest.fixture
def long_fits(monkeypatch):
    """Every fit counts as long enough to keep its steps."""
    monkeypatch.setattr("encoding.solvers.driver._CHECKPOINT_ABOVE", 0)


def carries_on(lab):
    """Whether the same call finds the fitting already done."""
    first = {}
    cal.fit_study(lab.study(), progress=lambda stage, *steps: first.setdefault(stage, steps))
    lab.assert_fitted_on(1, 2)
    assert lab.leftovers() == ["study-results"]
    return first["Fitting"][0] == first["Fitting"][1]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_fit_carries_on(lab, long_fits):
    code = (
        "import os, sys, calcarine as cal, encoding.solvers.driver\n"
        "encoding.solvers.driver._CHECKPOINT_ABOVE = 0\n"
        "kill = lambda stage, *_: stage == 'Scoring' and os.kill(os.getpid(), 9)\n"
        "cal.fit_study(sys.argv[1], progress=kill)"
    )
    assert subprocess.run([sys.executable, "-c", code, lab.study()]).returncode == -9
    assert lab.leftovers() == ["study-results.checkpoint"]
    assert carries_on(lab)


@pytest.mark.parametrize(
    ("fault", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left"), 1)]
)
def test_an_interrupted_fit_carries_on(lab, command, monkeypatch, long_fits, fault, code):
    def fail(*arguments, **settings):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr("calcarine.jobs.results.write_map", fail)
        assert "same command carries on" in command("fit", lab.study(), code=code)
    assert lab.leftovers() == ["study-results.checkpoint"]
    assert carries_on(lab)


def test_interrupting_the_report_keeps_the_fit(lab, command, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("calcarine.jobs.report.writing.content_of", interrupt)
        assert "report was interrupted" in command("fit", lab.study())
    lab.assert_fitted_on(1, 2)
    command("report", lab.out)
    assert (lab.out / "report.html").exists()


def test_an_output_that_was_being_replaced_is_put_back(lab):
    cal.fit_study(lab.study())
    (lab.folder / "study-results.checkpoint/draft").mkdir(parents=True)
    lab.out.rename(lab.folder / "study-results.checkpoint/previous")
    assert cal.update_study(lab.study()).added == []
    lab.assert_fitted_on(1, 2)


def test_one_job_at_a_time_writes_an_output(lab):
    with Output(lab.out).locked(), pytest.raises(cal.InputError, match="another job is writing"):
        cal.fit_study(lab.study())
    assert lab.leftovers() == []


def test_an_update_needs_neither_old_recordings_nor_the_old_place(lab):
    cal.fit_study(lab.study())
    old = lab.folder
    lab.folder = Path(shutil.copytree(old, old.with_name("moved"), copy_function=shutil.copyfile))
    shutil.rmtree(old)
    lab.record(3)
    (lab.folder / "bold/run-1.nii.gz").unlink()
    result = cal.update_study(lab.study())
    assert result.added == ["run 3"]
    assert cal.update_study(lab.study()).added == []
    lab.record(1)
    lab.assert_fitted_on(1, 2, 3)
    np.testing.assert_allclose(result.scores.r, lab.model(1, 2, 3).score(lab.runs(10)).r, atol=1e-4)


def test_an_update_does_not_open_old_runs(lab, monkeypatch):
    cal.fit_study(lab.study())
    lab.record(3)
    read, real = [], cal.read_fmri
    monkeypatch.setattr(
        cal, "read_fmri", lambda path, mask: read.append(path.name) or real(path, mask)
    )
    cal.update_study(lab.study())
    assert read == ["run-3.nii.gz", "run-10.nii.gz"]


def test_listed_runs_are_known_by_their_files_and_not_their_places(lab):
    def listing(*runs):
        entries = [
            f"[[runs]]\nresponse = 'bold/run-{run}.nii.gz'\nstimulus = 'events/run-{run:02}.tsv'"
            for run in runs
        ]
        return lab.study(bottom="\n".join(entries), swap=("held_out = [10]", ""))

    cal.fit_study(listing(1))
    assert cal.update_study(listing(2)).added == ["bold/run-2.nii.gz"]
    assert cal.update_study(listing(10, 2, 1)).added == ["bold/run-10.nii.gz"]
    lab.assert_fitted_on(1, 2, 10)


def test_a_renamed_run_is_not_added_twice_and_a_changed_one_is_refused(lab):
    cal.fit_study(lab.study())
    (lab.folder / "bold/run-2.nii.gz").rename(lab.folder / "bold/run-12.nii.gz")
    (lab.folder / "events/run-02.tsv").rename(lab.folder / "events/run-12.tsv")
    assert cal.update_study(lab.study()).added == []
    with pytest.raises(cal.InputError, match=r"run 12 cannot be scored.* \(run 2\)"):
        cal.update_study(lab.study(swap=("[10]", "[10, 12]")))
    lab.record(1, shown=99)
    with pytest.raises(cal.InputError, match=r"run 1 .* have changed since"):
        cal.update_study(lab.study())
    lab.record(1, 2)
    lab.assert_fitted_on(1, 2)


def test_an_update_refuses_other_settings(lab):
    with pytest.raises(cal.InputError, match="run `calcarine fit` first"):
        cal.update_study(lab.study())
    cal.fit_study(lab.study())
    for change, key in [
        ({"swap": ("[2, 4]", "[2, 6]")}, "features.events.lags"),
        ({"bottom": "types = ['a']"}, "features.events"),
        ({"top": "regressor.alphas = [1]"}, "regressor.alphas"),
        ({"top": "cleaning.drift = false"}, "cleaning.drift"),
        ({"top": "confounds = 'motion.txt'"}, "confounds"),
        ({"swap": ("mask =", "tr = 3\nmask =")}, "response.tr"),
    ]:
        with pytest.raises(cal.InputError, match=f"`{key}` is .* was fitted with it"):
            cal.update_study(lab.study(**change))
    same = lab.study("memory = '1GB'", swap=("[2, 4]", "{ first = 2.0, last = 4 }"))
    assert cal.update_study(same).added == []
    assert cal.update_study(lab.study("regressor.solver = 'auto'")).added == []
    summary = json.loads((lab.out / "summary.json").read_bytes())
    summary["settings"] |= {"regressor.tol": 0.001, "regressor.device": "auto"}  # as 0.1.0 wrote
    (lab.out / "summary.json").write_text(json.dumps(summary))
    assert cal.update_study(lab.study()).added == []


def test_statistics_add_columns_and_maps(lab):
    lab.record(10, 11, shown=10)
    more = "types = ['a']\n[features.b]\nkind = 'events'\ntypes = ['b']"
    top = "statistics = { permutations = 200, noise_ceiling = true, partition = true }"
    result = cal.fit_study(lab.study(top, more, swap=("[10]", "[10, 11]")))
    maps, test = result.maps, lab.runs(10, 11)
    np.testing.assert_array_equal(
        maps["p"], cal.permutation_test(result.model, test, n_permutations=200).p
    )
    assert (maps["q"][:6] < 0.05).all() and (maps["q"][6:] < 0.05).sum() < 2
    assert (maps["r_low"] < maps["r"]).all() and (maps["r"] < maps["r_high"]).all()
    assert maps["cc_norm"][:6].min() > 0.9
    assert maps["unique_events"][:3].min() > 0.3 > 0.1 > maps["unique_events"][3:].max()
    assert all((lab.out / f"{name}.nii.gz").exists() for name in maps)


def test_cross_validation_scores_every_run_and_the_model_has_them_all(lab):
    result = cal.fit_study(lab.study(swap=("[10]", "'cross-validation'")))
    expected = cal.cross_validate(cal.Encoder(cal.Events(), cal.Lags(2, 4)), lab.runs(1, 2, 10))
    np.testing.assert_allclose(result.maps["r"], expected.r, atol=1e-5)
    lab.assert_fitted_on(1, 2, 10)
    lab.record(11)
    assert list(cal.update_study(lab.folder / "study.toml").maps) == ["cv_r2"]


def test_one_recording_is_cut_into_parts_and_needs_no_rate_for_images(lab, command):
    random = np.random.default_rng(0)
    images = random.integers(256, size=(60, 2, 2), dtype=np.uint8)
    (lab.folder / "images").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(lab.folder / f"images/{number}.png")
    np.save(lab.folder / "cells.npy", images.reshape(60, 4).T + 20 * random.normal(size=(4, 60)))
    text = """
    parts = 3
    held_out = { part = 3 }
    stimulus = "images"
    response = { path = "cells.npy", time_axis = 1 }
    features.pixels = {}
    """
    result = cal.fit_study(lab.study(text=text))
    shown = cal.read_images(lab.folder / "images")
    cells = cal.read_array(lab.folder / "cells.npy", 1, time_axis=1)
    *train, test = (cal.Run(shown[at : at + 20], cells[at : at + 20]) for at in (0, 20, 40))
    expected = cal.Encoder(cal.Pixels()).fit(train).score(test).r
    assert expected.min() > 0.8
    np.testing.assert_allclose(result.scores.r, expected, atol=1e-5)
    halves = lab.study(text=text, swap=("= 3", "= 2"))
    assert "was fitted on" in command("score", lab.out, halves, code=1)
    with pytest.raises(cal.InputError, match="time_axis` is needed"):
        cal.plan_study(lab.study(text=text + "trim = true", swap=(", time_axis = 1", "")))


def test_another_regressor_is_fitted_and_saved(lab):
    result = cal.fit_study(lab.study("regressor = { kind = 'kernel_ridge', kernel = 'rbf' }"))
    assert result.scores.r[:6].min() > 0.6
    np.testing.assert_allclose(result.model.score(lab.runs(10)).r, result.scores.r, atol=1e-5)
    assert result.maps["cv_r2"][:6].min() > 0.3 > result.maps["cv_r2"][6:].max()


def test_a_boosted_study_reports_prediction_by_order(lab):
    for run in (1, 2):
        shown = np.random.default_rng(run).standard_normal((600, 2))
        np.save(lab.folder / f"shown{run}.npy", shown)
        noise = np.random.default_rng(10 + run).standard_normal(600)
        np.save(lab.folder / f"cell{run}.npy", np.c_[shown[:, 0] + 3 * shown[:, 1] ** 2, noise])
    text = """
    held_out = 2
    stimulus = { path = "shown{run}.npy", rate = 60 }
    response = { path = "cell{run}.npy", rate = 60 }
    regressor = { kind = "boosted_volterra", max_rounds = 1 }
    features.raw = {}
    """
    result = cal.fit_study(lab.study(text=text))
    assert result.maps["r_1"][0] < 0.5 and result.maps["r_2"][0] == result.scores.r[0] > 0.95
    assert "a constant was found for 1 of 2 channels" in result.summary["findings"][0]
    assert "orders.png" in result.summary["files"] and "r2_1" in result.summary["scores"]


def test_a_study_learns_an_output_nonlinearity(lab):
    for run in (1, 2):
        shown = np.random.default_rng(run).standard_normal((600, 2))
        np.save(lab.folder / f"shown{run}.npy", shown)
        np.save(lab.folder / f"cell{run}.npy", np.maximum(shown - 0.5, 0))
    text = """
    held_out = 2
    lags = [0, 0]
    nonlinearity = true
    stimulus = { path = "shown{run}.npy", rate = 60 }
    response = { path = "cell{run}.npy", rate = 60 }
    features.raw = {}
    """
    result = cal.fit_study(lab.study(text=text))
    assert result.scores.r.min() > 0.98 and cal.load(lab.out).nonlinearity.bent.all()
    assert "report.html" in result.summary["files"]


def test_surfaces_give_two_maps_and_a_flatmap(lab):
    random, kept = np.random.default_rng(0), np.arange(10242) < 20
    vertices = cal.Vertices({"left": kept, "right": kept})
    cal.write_map(lab.folder / "mask.shape.gii", np.ones(40), vertices)
    for run in (1, 2):
        values = random.standard_normal((12, 40))
        np.save(lab.folder / f"shown{run}.npy", values[:, :1])
        stream = cal.Stream.from_array(values, 0.5, channels=vertices)
        cal.write_stream(lab.folder / f"run{run}.func.gii", stream)
    text = """
    held_out = 2
    lags = [0, 0]
    flatmap.height = 64
    stimulus = { path = "shown{run}.npy", rate = 0.5 }
    response.path = ["run{run}_hemi-L.func.gii", "run{run}_hemi-R.func.gii"]
    response.mask = ["mask_hemi-L.shape.gii", "mask_hemi-R.shape.gii"]
    features.raw = {}
    """
    cal.fit_study(lab.study(text=text))
    left, right = (nib.load(lab.out / f"r_hemi-{side}.func.gii").agg_data() for side in "LR")
    assert left[0] == pytest.approx(1, abs=1e-3) and np.isnan(right[20:]).all()
    assert (lab.out / "flatmap.png").read_bytes().startswith(b"\x89PNG")
    assert placed_as_fitted(lab.out)["surface"].name == "fsaverage5"
    with pytest.raises(cal.InputError, match="`flatmap` cannot be drawn"):
        cal.fit_study(lab.study(text=text + "flatmap.zoom = 'V1'"), out=lab.folder / "unfitted")
    assert not (lab.folder / "unfitted").exists()
