import json

import numpy as np
import pytest
from report_fits import content

import calcarine as cal
from calcarine.jobs.report import writing as report
from calcarine.reports.traces import Traces


def test_a_fit_and_an_update_each_write_the_report(lab):
    result = cal.fit_study(lab.study())
    found = content(result.report)
    assert result.report == lab.out / "report.html"
    np.testing.assert_allclose(found["maps"]["r"], result.scores.r, rtol=1e-4)
    lines = found["tuning"][0]["panels"]["By lag"]
    assert lines["labels"] == ["a", "b"]
    np.testing.assert_allclose(lines["values"], result.model.weights().values.T, rtol=1e-4)
    assert ["lags · first", "2"] in dict(found["settings"])["Study file"]
    lab.record(3)
    cal.update_study(lab.folder / "study.toml")
    assert [group["count"] for group in content(result.report)["runs"]] == [3, 1]


def test_results_are_added_without_the_recordings_and_kept(lab, command):
    study, decoded = lab.study(), lab.folder / "identified"
    before = content(cal.fit_study(study).report)
    command("decode", lab.out, study, "--out", decoded)
    (lab.folder / "bold").rename(lab.folder / "gone")
    cal.update_report(lab.out, {"Mine": {"accuracy": 0.5}})
    assert command("report", lab.out, decoded) == f"Wrote {lab.out / 'report.html'}\n"
    after = content(lab.out / "report.html")
    np.testing.assert_array_equal(after["traces"]["predicted"], before["traces"]["predicted"])
    assert list(after["sections"]) == ["Mine", "identified"]
    section = after["sections"]["identified"]
    accuracy = json.loads((decoded / "summary.json").read_bytes())["decoding"]["accuracy"]
    assert section["figures"][0] == ["accuracy", f"{accuracy:.4g}"]
    assert len(section["pictures"]) == len(section["tables"]) == 1
    assert not content(cal.update_report(lab.out, keep=False))["sections"]
    assert "not the output folder" in command("report", decoded, code=1)


def test_results_of_another_model_or_other_recordings_are_refused(lab, command):
    other, scored, decoded = (lab.folder / name for name in ("other", "scored", "decoded"))
    cal.fit_study(lab.study())
    cal.fit_study(lab.study("exclude = 2"), out=other)
    cal.score_study(other, lab.study(), out=scored)
    assert "made from another model" in command("report", lab.out, scored, code=1)
    command("report", lab.out, scored / "scores.tsv")
    lab.record(3, 4)
    elsewhere = lab.study("exclude = [1, 2, 10]", swap=("[10]", "[4]"))
    command("decode-categories", elsewhere, "--permutations", 1, "--out", decoded)
    with pytest.raises(cal.InputError, match="made from other recordings"):
        cal.update_report(lab.out, {"Categories": [decoded]})


def test_semantic_components_go_on_the_map(lab, command):
    result, folder = cal.fit_study(lab.study()), lab.folder / "semantics"
    command("semantics", lab.out, "--out", folder)
    command("report", lab.out, folder)
    section = content(result.report)["sections"]["semantics"]
    shown = {each["name"]: each["values"] for each in section["maps"]}
    expected = cal.SemanticSpace(result.model).project(result.model).values[0]
    np.testing.assert_allclose(shown["PC1"], expected, rtol=1e-3)
    assert "graph.png" in [each["name"] for each in section["pictures"]]


def test_no_fault_in_the_report_costs_the_fit_and_it_can_be_made_later(lab, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Traces, "of", lambda *_: 1 / 0)
        patch.setattr(report, "content_of", lambda *_: 1 / 0)
        result = cal.fit_study(lab.study())
    assert result.report is None and lab.leftovers() == ["study-results"]
    findings = json.loads((lab.out / "summary.json").read_bytes())["findings"]
    assert "The report could not be written (ZeroDivisionError" in findings[1]
    lab.assert_fitted_on(1, 2)
    found = content(cal.update_report(lab.out))
    np.testing.assert_allclose(found["maps"]["r"], result.scores.r, rtol=1e-4)
    assert found["traces"] is None and not found["findings"]
    found = content(cal.update_report(lab.out, study=lab.study()))
    r = np.corrcoef(found["traces"]["measured"][0], found["traces"]["predicted"][0])[0, 1]
    assert r == pytest.approx(result.scores.r[0], abs=0.01)
    lab.record(10, shown=11)
    with pytest.raises(cal.InputError, match="holds out other runs"):
        cal.update_report(lab.out, study=lab.study())


def test_a_users_own_report_in_an_older_output_is_left_alone(lab):
    summary = cal.fit_study(lab.study()).summary
    summary["files"].remove(summary.pop("report"))
    (lab.out / "summary.json").write_text(json.dumps(summary))
    (lab.out / "report.html").write_text("mine")
    assert cal.update_report(lab.out).name == "report-2.html"
    assert cal.fit_study(lab.study(), overwrite=True).report.name == "report-2.html"
    assert (lab.out / "report.html").read_text() == "mine"
