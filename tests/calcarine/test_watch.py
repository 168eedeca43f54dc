import numpy as np
import pytest

import calcarine as cal
from calcarine.jobs.output import Output
from calcarine.jobs.watch import Skipped


@pytest.fixture
def watch(lab, monkeypatch):
    """Watches while each of `steps` happens between two looks, and lists what was reported."""

    def run(*steps, settle=0):
        waiting = iter(steps)
        monkeypatch.setattr(
            "calcarine.jobs.watch.sleep", lambda _: (next(waiting) or (lambda: None))()
        )
        events = cal.watch_study(lab.study(), settle=settle, checks=len(steps) + 1)
        return [(e.name, e.reason) if isinstance(e, Skipped) else e.added for e in events]

    return run


def test_runs_are_added_once_and_across_restarts(lab, watch):
    assert watch(None, lambda: lab.record(3), None, None) == [["run 1", "run 2"], ["run 3"]]
    assert watch(None, None) == []
    lab.record(4)
    assert watch(None) == [["run 4"]]
    lab.assert_fitted_on(1, 2, 3, 4)
    assert lab.leftovers() == ["study-results"]


def test_a_run_waits_until_its_files_are_there_and_still(lab, watch):
    cal.fit_study(lab.study())
    lab.record(3)
    assert watch(None, None, settle=1000) == []
    assert watch(lambda: lab.record(3, shown=7), lambda: lab.record(3)) == []
    (lab.folder / "events/run-03.tsv").unlink()
    assert watch(None, None) == []
    assert watch(lambda: lab.record(3), None) == [["run 3"]]


def test_a_bad_run_is_reported_once_and_tried_again_when_it_changes(lab, watch):
    cal.fit_study(lab.study())
    lab.record(3, 4, 5)
    lab.truncate("bold/run-3.nii.gz")
    with (lab.folder / "events/run-04.tsv").open("a") as file:
        file.write("\n50\t2\tunheard of")
    cut, odd, added, mended = watch(None, None, lambda: lab.record(3), None)
    assert cut[0] == "run 3" and "run-3.nii.gz is truncated" in cut[1]
    assert odd[0] == "run 4" and "unheard of" in odd[1]
    assert (added, mended) == (["run 5"], ["run 3"])
    lab.assert_fitted_on(1, 2, 5, 3)


def test_a_held_out_run_is_scored_when_it_comes(lab, watch):
    (lab.folder / "bold/run-10.nii.gz").unlink()
    assert watch(None, lambda: lab.record(10), None) == [["run 1", "run 2"], []]
    scores = np.genfromtxt(lab.out / "scores.tsv", names=True)["r"]
    np.testing.assert_allclose(scores, lab.model(1, 2).score(lab.runs(10)).r, atol=1e-5)


def test_watching_waits_for_another_job_and_refuses_other_settings(lab, watch, command):
    with Output(lab.out).locked():
        assert watch(None, None) == []
    cal.fit_study(lab.study(swap=("[2, 4]", "[2, 6]")))
    assert "`features.events.lags` is" in command("watch", lab.study(), "--checks", 2, code=1)


def test_the_command_stops_after_its_checks(lab, command):
    printed = command("watch", lab.study(), "--checks", 2, "--interval", 0, "--settle", 0)
    assert "run 1; run 2" in printed
    lab.assert_fitted_on(1, 2)


def test_a_regressor_that_takes_no_more_runs_is_not_watched(lab, command):
    printed = command("watch", lab.study("regressor = 'kernel_ridge'"), "--checks", 2, code=1)
    assert "an exact kernel_ridge takes no more runs" in printed


@pytest.mark.parametrize(
    ("regressor", "said"),
    [
        ("{ kind = 'kernel_ridge', n_centers = 20 }", "Runs were added later"),
        ("{ kind = 'boosted_volterra', order = 1, n_units = 4 }", "not a fresh fit"),
    ],
)
def test_nonlinear_models_take_runs_and_say_how(lab, command, regressor, said):
    study = lab.study(f"regressor = {regressor}")
    command("fit", study)
    lab.record(3)
    assert said in " ".join(command("update", study).split())
    lab.record(4)
    assert "run 4" in command("watch", study, "--checks", 2, "--interval", 0, "--settle", 0)
    model = cal.load(lab.out / "model.zarr")
    assert len(model.runs) == 4 and model.score(lab.runs(10)).r[:6].min() > 0.6
    assert said in (lab.out / "report.html").read_text("utf-8")
