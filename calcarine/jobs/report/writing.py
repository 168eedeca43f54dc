"""The report in a fit's output folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calcarine.reports.assessment import Assessment, left_out
from calcarine.reports.content import ReportedModel, content_of
from calcarine.reports.page import write_page
from calcarine.reports.sections import sections_of
from calcarine.study.file import Study
from encoding.model import Model


def report_name(folder: Path, ours: Sequence[str]) -> str:
    """report.html, unless the user keeps a file of that name in the folder."""
    name, number = "report.html", 1
    while name not in ours and (folder / name).exists():
        name = f"report-{(number := number + 1)}.html"
    return name


def report_fit(
    folder: Path,
    model: Model,
    summary: Mapping[str, Any],
    study: Study,
    found: Assessment,
    picture: Mapping[str, Any] | None,
    resources: Mapping[str, Any],
) -> list[str]:
    """Add the report to an output, which no fault here can harm. Returns the faults."""
    faults: list[str] = []
    with left_out("The report", faults):
        fit = fit_of(model, summary, found, picture, study_settings(study))
        content = content_of(fit, resources)
        for title, result in found.results.items():
            with left_out(f"In the report, {title!r}", faults):
                content["sections"] += sections_of({title: result}, model)
        write_page(folder / summary["report"], content, overwrite=False)
    return faults


def study_settings(study: Study) -> dict[str, Any]:
    return study.settings.model_dump(exclude_defaults=True)


def fit_of(
    model: Model,
    summary: Mapping[str, Any],
    found: Assessment,
    picture: Mapping[str, Any] | None,
    settings: Mapping[str, Any],
) -> ReportedModel:
    fitted, held_out = ([each["name"] for each in summary[key]] for key in ("fitted", "held_out"))
    crossed = "folds" in summary
    return ReportedModel(
        model,
        summary["study"],
        found.maps,
        found.traces,
        fitted,
        fitted if crossed else held_out,
        picture,
        summary["findings"],
        {"Study file": settings},
        crossed,
        found.quantities,
    )
