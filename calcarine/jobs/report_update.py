"""Writing a fit's report again, with other results."""

from pathlib import Path
from typing import Any

from calcarine.jobs.assessment import Assessment
from calcarine.jobs.fitting import Job
from calcarine.jobs.output import Output
from calcarine.jobs.placement import flatmap_settings
from calcarine.jobs.report import fit_of, report_name, study_settings
from calcarine.jobs.results import (
    MODEL,
    TABLE,
    entries,
    read_summary,
    write_summary,
)
from calcarine.jobs.scoring import runs_to_score
from calcarine.reports.content import content_of
from calcarine.reports.page import read_page, write_page
from calcarine.reports.sections import sections_of
from calcarine.reports.traces import Traces
from calcarine.study import history
from calcarine.study.file import Study
from encoding.loading import load
from streams.errors import InputError
from streams.files import PathLike, existing, refuse_existing
from streams.io.tables import read_table


def update_report(
    folder: PathLike,
    results: Any = (),
    *,
    keep: bool = True,
    study: Study | PathLike | None = None,
    title: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report of a fit's output folder again, with `results` as `report` takes them.

    Results that it already shows stay, unless one has the same title or `keep` is false. No
    recording is read, unless the fit's `study` is given: then the flatmap and the held-out
    responses are made afresh. With `out`, that file is written and the folder is left as it is.
    """
    output = Output(existing(folder, "output folder"))
    folder = output.folder
    if read_summary(folder) is None or not (folder / MODEL).is_dir():
        raise InputError(f"{folder} is not the output folder of `calcarine fit`")
    added = sections_of(results, load(folder / MODEL))

    def content() -> dict[str, Any]:
        return _content(folder, added, keep, study) | ({"title": title} if title else {})

    if out is not None:
        if refuse_existing(out, overwrite).is_dir():
            raise InputError(f"{out} is a folder; name a file, such as report.html")
        return write_page(out, content(), overwrite)
    with output.locked():
        written, summary = content(), read_summary(folder) or {}
        name = summary.get("report") or report_name(folder, summary["files"])
        if name not in summary["files"]:  # so that the next fit replaces it
            files = sorted([*summary["files"], name])
            write_summary(folder, {**summary, "report": name, "files": files})
        ours = read_page(folder / name) is not None
        return write_page(folder / Path(name).name, written, overwrite or ours)


def _content(
    folder: Path, added: list[dict[str, Any]], keep: bool, study: Study | PathLike | None
) -> dict[str, Any]:
    """The held-out responses are kept nowhere but in the page, so it is read back if it can be."""
    summary = read_summary(folder) or {}
    content = read_page(folder / summary["report"]) if "report" in summary else None
    earlier = content["sections"] if content and keep else []
    if content is None or study is not None:
        content = _afresh(folder, summary, None if study is None else Job.of(study, folder))
    return {**content, "sections": list({s["title"]: s for s in [*earlier, *added]}.values())}


def _afresh(folder: Path, summary: dict[str, Any], job: Job | None) -> dict[str, Any]:
    model, found = load(folder / MODEL), Assessment()
    findings = [each for each in summary["findings"] if not each.startswith("The report")]
    summary = {**summary, "findings": findings}
    if summary["scores"]:
        table = read_table(folder / TABLE, "table of scores", header=True)
        found.maps = {name: table.numbers(table.column(name)) for name in summary["scores"]}
    if job is None:
        content = content_of(fit_of(model, summary, found, None, summary["settings"]), {})
        note = "Made from the saved model and scores alone. `calcarine report --study` adds the "
        content["checks"].append(("note", note + "study's flatmap and its held-out responses."))
        return content
    history.refuse_other_settings(job.study, summary["settings"], folder)
    picture = flatmap_settings(job.study, model.channels)
    if (scored := entries(summary, "held_out")) and "r" in found.maps:
        _, runs, opened = runs_to_score(job, folder)
        if [each.content for each in opened] != [each.content for each in scored]:
            raise InputError(
                f"{job.study.path} holds out other runs than {folder} was scored on; run "
                "`calcarine update`, which writes a new report"
            )
        found.traces = Traces.of(model.pair(runs, **job.resources), found.maps["r"])
    fit = fit_of(model, summary, found, picture, study_settings(job.study))
    return content_of(fit, job.resources)
