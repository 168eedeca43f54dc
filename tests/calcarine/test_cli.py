import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import calcarine as cal


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "calcarine", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_ridge_fit_imports_only_what_it_uses(lab):
    imported = imported_by("fit", lab.study())
    assert (lab.out / "report.html").exists()
    assert not imported & {"sklearn", "pandas", "scipy.stats", "dask", "matplotlib.figure"}


def test_help_imports_nothing_heavy():
    imported = imported_by("--help")
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "sklearn", "dask", "matplotlib"}


def test_version(command):
    assert command("--version") == f"calcarine {cal.__version__}\n"


def test_fit_info_score_and_update(lab, command):
    mean = f"{lab.model(1, 2).score(lab.runs(10)).r.mean():.3f}"
    printed = command("fit", lab.study(), "--memory", "500MB", "--device", "cpu")
    assert mean in printed and f"Wrote {lab.out}" in printed
    assert mean in command("info", lab.out)
    assert "Lags(first=2, last=4" in command("info", lab.out / "model.zarr")
    assert mean in command("score", lab.out, lab.study(), "--out", lab.folder / "scored")
    assert (lab.folder / "scored/r.nii.gz").exists()
    assert "already has every run" in command("update", lab.study())
    lab.record(3)
    assert "(1 of the model's 3): run 3" in command("update", lab.study())
    printed = command("score", lab.out, lab.study(), "--out", lab.out, "--overwrite", code=1)
    assert "holds a model" in printed


def test_every_device_name_is_taken(lab, command):
    command("fit", lab.study("device = 'torch:cpu'"))
    command("score", lab.out, lab.study("device = 'cuda:99'"), "--device", "torch:cpu")
    assert '"cuda:99" was asked for' in command(
        "score", lab.out, lab.study(), "--device", "cuda:99", code=1
    )
    assert "Invalid value" in command("fit", lab.study(), "--device", "gpu", code=2)


def test_training_runs_are_not_scored(lab, command):
    command("fit", lab.study())
    lab.model(1, 2).save(lab.folder / "bare.zarr")
    for model in (lab.out, lab.folder / "bare.zarr"):
        assert "was fitted on" in command("score", model, lab.study(swap=("[10]", "[2]")), code=1)


def test_a_dry_run_prints_the_plan_and_writes_nothing(lab, command):
    printed = command("fit", lab.study(), "--dry-run", "--memory", "1GB")
    assert "120 samples in 2 runs x 4 columns x 10 targets" in printed and "of 1 GB" in printed
    assert "to fit    run 1; run 2\nheld out  run 10\n" in printed
    printed = command("fit", lab.study("regressor = 'kernel_ridge'"), "--dry-run")
    assert (
        "120 samples in 2 runs x 4 columns x 10 targets" in printed and "KernelRidgeCV" in printed
    )
    assert lab.leftovers() == []


def test_a_held_out_stimulus_that_does_not_suit_is_refused_before_the_fit(lab, command):
    for run, width in ((1, 2), (2, 2), (10, 3)):
        np.save(lab.folder / f"shown{run}.npy", np.random.default_rng(run).random((60, width)))
    own = "kind = 'raw'\nstimulus = { path = 'shown{run}.npy', tr = 2 }"
    printed = command("fit", lab.study(bottom=own), code=1)
    assert "shown10.npy gives other" in printed and "Fitting" not in printed


def test_an_error_names_options_as_the_command_spells_them(lab, command):
    printed = command("flatmap", lab.folder / "mask.nii.gz", "--out", lab.folder / "x.png", code=1)
    assert "--transform mni" in printed and "transform=" not in printed


def test_predict_reads_a_stimulus_as_the_study_did(lab, command):
    for path in (lab.folder / "events").iterdir():
        path.write_text(path.read_text().replace("trial_type", "object"))
    model = cal.fit_study(lab.study(bottom="stimulus.type_column = 'object'")).model
    events, out = lab.folder / "events/run-10.tsv", lab.folder / "predicted.nii.gz"
    command("predict", lab.out, f"events={events}", "--out", out, "--duration", 120)
    expected = model.predict(cal.read_events(events, type_column="object"), duration=120)
    np.testing.assert_allclose(
        nib.load(out).get_fdata().reshape(12, 60)[:10].T, expected, atol=1e-6
    )
    assert "--overwrite" in command("predict", lab.out, events, "--out", out, code=1)
    printed = command("predict", lab.out, events, "--out", out, "--overwrite", "--rate", 2, code=1)
    assert "--rate is not a setting here" in printed


@pytest.mark.parametrize("held_out", ["[10]", "'cross-validation'"])
def test_compare_finds_the_better_study(lab, command, held_out):
    swap = ("[10]", held_out)
    both = lab.study(swap=swap)
    one = lab.study(bottom="", name="one.toml", swap=swap)
    one.write_text(one.read_text().replace("events]", "a]\nkind = 'events'\ntypes = ['a']"))
    for study in (both, one) if held_out == "[10]" else ():
        command("fit", study)
    assert "Mean r of a, less that of b" in command(
        "compare", both, one, "--out", lab.out.with_name("c")
    )
    table = pd.read_csv(lab.out.with_name("c") / "scores.tsv", sep="\t")
    assert (table.low[3:6] > 0.1).all() and table.difference[:3].abs().max() < 0.05


def test_studies_of_other_recordings_are_not_compared(lab, command):
    studies = lab.study(), lab.study(name="other.toml", swap=("[10]", "[2]"))
    for study in studies:
        command("fit", study)
    assert "not scored on the same recordings" in command("compare", *studies, code=1)


def test_an_error_is_one_line_with_the_path_as_it_is(lab, command):
    lab.truncate("bold/run-2.nii.gz")
    last = command("fit", lab.study(), code=1).splitlines()[-1]
    assert last.startswith(f"Error: {lab.folder}/bold/run-2.nii.gz is truncated")
    assert command("fit", lab.folder / "[/x].toml", code=1).endswith(
        "x].toml: no such study file\n"
    )
    assert "is not a calcarine model" in command("info", lab.folder, code=1)
    assert "memory must be a size" in command(
        "fit", lab.study("exclude = 2"), "--memory", "x", code=1
    )


def test_a_scheduler_gives_the_same_model(lab, command):
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        command("fit", lab.study(), "--scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 3
    lab.assert_fitted_on(1, 2)


STATISTICS = "[features.again]\nkind = 'events'\n[statistics]\npermutations = 20\n"


def test_a_dry_run_lists_the_statistics(lab, command):
    printed = command("fit", lab.study(bottom=STATISTICS + "partition = true"), "--dry-run")
    assert "20 permutations of 10 channels" in printed and "3 fits" in printed
    study = lab.study(bottom=STATISTICS, swap=("[10]", "'cross-validation'"))
    stages = {each.name: each.steps for each in cal.plan(cal.fit_study, study).stages}
    assert stages == {"Cross-validating": 3, "Fitting": None, "Permuting": 1}
    assert lab.leftovers() == []


def test_a_study_s_folds_are_kept_beside_its_output(lab, monkeypatch):
    monkeypatch.setattr("encoding.solvers.driver._CHECKPOINT_ABOVE", 0)
    study, reports = lab.study(swap=("[10]", "'cross-validation'")), []

    def progress(*report):
        reports.append(report)
        if report == ("Cross-validating", 2, 3) and reports.count(report) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cal.fit_study(study, progress=progress)
    assert lab.leftovers() == ["study-results.checkpoint"]
    assert cal.fit_study(study, progress=progress).scores.r[:6].min() > 0.5
    assert [done for stage, done, _ in reports if stage == "Cross-validating"] == [0, 1, 2, 2, 3]
    assert lab.leftovers() == ["study-results"]
