"""Writing a fit's report again, with other results."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from calcarine.jobs.job import Job
from calcarine.jobs.output import Output
from calcarine.jobs.placement import flatmap_settings
from calcarine.jobs.report.writing import fit_of, report_name, study_settings
from calcarine.jobs.results import (
    MODEL,
    SEMANTICS,
    mark_of,
    read_maps,
    read_summary,
    write_summary,
)
from calcarine.reports.assessment import Assessment
from calcarine.reports.content import content_of
from calcarine.reports.page import read_page, write_page
from calcarine.reports.sections import sections_of
from calcarine.reports.traces import Traces
from calcarine.study import history
from calcarine.study.file import Study
from encoding.loading import load
from encoding.model import Model
from encoding.scorer import Scorer
from streams.errors import InputError
from streams.storage.files import PathLike, existing, refuse_existing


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
    if (fit := read_summary(folder)) is None or not (folder / MODEL).is_dir():
        raise InputError(f"{folder} is not the output folder of `calcarine fit`")
    model = load(folder / MODEL)
    for source in _folders(list(results.values()) if isinstance(results, Mapping) else results):
        _refuse_foreign(source, folder, fit, model)
    added = sections_of(results, model)

    def content() -> dict[str, Any]:
        return _content(folder, model, added, keep, study) | ({"title": title} if title else {})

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


def _folders(results: Any) -> Iterator[Path]:
    if isinstance(results, str | Path):
        yield existing(results, "result")
    elif isinstance(results, list | tuple):
        for each in results:
            yield from _folders(each)


def _refuse_foreign(source: Path, folder: Path, fit: dict[str, Any], model: Model) -> None:
    """Another job's summary tells which models, or else which recordings, it was made from."""
    summary = read_summary(source) or read_summary(source, SEMANTICS) or {}
    ours, theirs = (
        {run.recording for key in ("fitted", "held_out") for run in history.entries(each, key)}
        for each in (fit, summary)
    )
    if "marks" in summary and mark_of(model) not in summary["marks"]:
        origin = "another model than the one now"
    elif "marks" not in summary and theirs and not ours & theirs:
        origin = "other recordings than those"
    else:
        return
    raise InputError(
        f"{source} was made from {origin} in {folder}; make it again from this study. To show it "
        "all the same, name its files and not the folder"
    )


def _content(
    folder: Path,
    model: Model,
    added: list[dict[str, Any]],
    keep: bool,
    study: Study | PathLike | None,
) -> dict[str, Any]:
    """The held-out responses are kept nowhere but in the page, so it is read back if it can be."""
    summary = read_summary(folder) or {}
    content = read_page(folder / summary["report"]) if "report" in summary else None
    earlier = content["sections"] if content and keep else []
    if content is None or study is not None:
        content = _afresh(folder, model, summary, None if study is None else Job.of(study, folder))
    return {**content, "sections": list({s["title"]: s for s in [*earlier, *added]}.values())}


def _afresh(folder: Path, model: Model, summary: dict[str, Any], job: Job | None) -> dict[str, Any]:
    found = Assessment(maps=read_maps(folder, summary))
    findings = [each for each in summary["findings"] if not each.startswith("The report")]
    summary = {**summary, "findings": findings}
    if job is None:
        content = content_of(fit_of(model, summary, found, None, summary["settings"]), {})
        note = "Made from the saved model and scores alone. `calcarine report --study` adds the "
        content["checks"].append(("note", note + "study's flatmap and its held-out responses."))
        return content
    history.refuse_other_settings(job.study, summary, folder, lambda: model)
    picture = flatmap_settings(job.study, model.channels)
    if (scored := history.entries(summary, "held_out")) and "r" in found.maps:
        _, runs, opened = job.to_score(folder)
        if [each.content for each in opened] != [each.content for each in scored]:
            raise InputError(
                f"{job.study.path} holds out other runs than {folder} was scored on; run "
                "`calcarine update`, which writes a new report"
            )
        found.traces = Traces.of(
            Scorer.of(model).score_paired(runs, **job.resources)[1], found.maps["r"]
        )
    fit = fit_of(model, summary, found, picture, study_settings(job.study))
    return content_of(fit, job.resources)
