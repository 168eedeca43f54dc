"""What a job leaves in its output folder."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import calcarine as cal
from calcarine.jobs.output import Output
from calcarine.reports.assessment import Assessment, left_out
from encoding.loading import load
from encoding.model import Model
from encoding.results import STANDARD, Maps, Quantities, Result
from encoding.scores import Scores
from streams.channels import Channels
from streams.errors import InputError
from streams.geometry import Geometry
from streams.io.brain.maps import map_suffix, write_map
from streams.io.tables.table import read_table
from streams.storage.files import PathLike, atomic, existing
from streams.storage.fingerprints import fingerprint

MODEL, SUMMARY, TABLE, FLATMAP = "model.zarr", "summary.json", "scores.tsv", "flatmap.png"
ORDERS = "orders.png"
SEMANTICS = "semantics.json"
_FORMATS = {SUMMARY: "calcarine results", SEMANTICS: "calcarine semantics"}
"""By the name of the file that sums a folder up."""
_VERSION = 1


@dataclass(frozen=True, eq=False)
class StudyResult(Result):
    """A finished job.

    Attributes
    ----------
    folder : The output folder.
    summary : What its summary.json holds.
    scores : On the held-out runs. None if there are none, or if the job had nothing to do.
    maps : The columns of its scores.tsv, by name.
    added : The names of the runs that this job fitted.
    channels, quantities : What the maps are of, and what they hold.
    """

    folder: Path
    summary: dict[str, Any]
    scores: Scores | None = None
    maps: Maps = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    channels: Channels | None = None
    quantities: Quantities = field(default_factory=dict)

    @property
    def details(self) -> list[Any]:
        return [self.summary]

    @cached_property
    def model(self) -> Model:
        return load(self.folder / MODEL)

    @property
    def report(self) -> Path | None:
        """The HTML report of a fit."""
        path = self.folder / self.summary.get("report", "")
        return path if path.is_file() else None


def read_summary(folder: Path, name: str = SUMMARY) -> dict[str, Any] | None:
    """None unless `folder` is the output of a job."""
    try:
        summary = dict(json.loads((folder / name).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None
    if summary.get("format") != _FORMATS[name]:
        return None
    if summary.get("version") != _VERSION:
        raise InputError(f"{folder} was written by a later calcarine; upgrade")
    return summary


def claim(output: Output, overwrite: bool, name: str = SUMMARY) -> list[str]:
    """The files of an earlier output that are to be replaced."""
    if not output.taken:
        return []
    if (summary := read_summary(output.folder, name)) is None:
        raise FileExistsError(f"{output.folder} holds something else; choose a new or empty folder")
    if not overwrite:
        raise FileExistsError(f"{output.folder} exists; choose another name, or pass --overwrite")
    return list(summary["files"])


class Destination:
    """Where a job that fits no model writes, if anywhere. It is checked now, before any wait."""

    def __init__(self, folder: PathLike | None, overwrite: bool, name: str = SUMMARY) -> None:
        self.output = None if folder is None else Output(Path(folder))
        self.overwrite, self.name = overwrite, name
        if self.output:
            self._claim(self.output)

    def _claim(self, output: Output) -> list[str]:
        if (output.folder / MODEL).exists():
            raise FileExistsError(f"{output.folder} holds a model; choose another folder")
        return claim(output, self.overwrite, self.name)

    def fill(
        self, write: Callable[[Path], object], summary: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Make the folder of what `write` puts in a draft. Returns its summary, if it was made."""
        if self.output is None:
            return None
        with self.output.locked(), self.output.drafting(self._claim(self.output)) as draft:
            write(draft)
            return finish(draft, summary, self.name)

    def deliver(
        self,
        write: Callable[[Path], object],
        figures: dict[str, Any],
        key: str = "decoding",
        **about: Any,
    ) -> dict[str, Any]:
        """`fill`, with `figures` under `key` in the summary. Returns what is to be printed."""
        self.fill(write, {**outcome(Assessment()), **about, key: figures})
        return {**figures, "wrote": self.output.folder} if self.output else figures


def mark_of(model: Model) -> str:
    """A short hash by which a result is known to come from this model, wherever either lies."""
    fitted = [(run.samples, run.stretches) for run in model.runs]
    scores = model.solution.cv_r2 if model.solution.splits_by_band else None  # as first released
    shapes = [(band.name, band.width, band.first, band.last) for band in model.design.bands]
    return fingerprint(fitted, shapes, model.solution.solver, scores)


def open_model(path: PathLike) -> tuple[Model, dict[str, Any] | None]:
    """From a saved model or a fit's output folder, with that folder's summary if there is one."""
    return load(_model_at(path)), summary_of(path)


def summary_of(model: PathLike) -> dict[str, Any] | None:
    found = _model_at(model)
    return read_summary(found.parent) if found.name == MODEL else None


def _model_at(path: PathLike) -> Path:
    found = existing(path, "model")
    return found / MODEL if (found / MODEL).is_dir() else found


def read_maps(folder: Path, summary: Mapping[str, Any]) -> Maps:
    if not summary["scores"]:
        return {}
    table = read_table(folder / TABLE, "table of scores", header=True)
    return {name: table.numbers(table.column(name)) for name in summary["scores"]}


def write_maps(
    folder: Path, found: Assessment, channels: Channels, picture: Mapping[str, Any] | None
) -> None:
    """The table of scores, a map of each of its columns, and the pictures."""
    maps = found.maps
    if maps:
        write_map(folder / TABLE, np.array(list(maps.values())), channels, names=list(maps))
    for name, values in maps.items() if isinstance(channels, Geometry) else ():
        write_map(folder / f"{name}{map_suffix(channels)}", values, channels, names=[name])
    if picture and found.scores is not None:
        q = maps.get("q") if "fdr" in picture else None
        cal.flatmap(found.scores, **picture, significance=q).savefig(folder / FLATMAP)
    elif picture and "cv_r2" in maps:
        options = {"label": STANDARD["cv_r2"].label, "vmin": 0, **picture}
        cal.flatmap(maps["cv_r2"], channels=channels, **options).savefig(folder / FLATMAP)
    for name, result in found.pictures.items():
        with left_out(name, found.findings):
            if (figure := result.plot()) is not None:
                figure.savefig(folder / name, dpi=150)
    if found.orders is not None:
        found.orders.plot().savefig(folder / ORDERS, dpi=150)


def finish(draft: Path, summary: Mapping[str, Any], name: str = SUMMARY) -> dict[str, Any]:
    """Add the summary, which lists the folder's files and so comes last."""
    files = sorted([name, *(path.name for path in draft.iterdir())])
    record = {"format": _FORMATS[name], "version": _VERSION, **summary, "files": files}
    return write_summary(draft, record, name)


def write_summary(folder: Path, record: Mapping[str, Any], name: str = SUMMARY) -> dict[str, Any]:
    text = json.dumps(record, indent=2, ensure_ascii=False, default=str)
    with atomic(folder / name, overwrite=True) as draft:
        draft.write_text(text + "\n", "utf-8")
    return dict(json.loads(text))


def outcome(found: Assessment) -> dict[str, Any]:
    return {"scores": figures(found.maps), "findings": found.findings}


def figures(maps: Maps) -> dict[str, dict[str, float]]:
    """Each map over the channels that have a value."""
    found = {}
    for name, values in maps.items():
        if len(kept := np.asarray(values, float)[np.isfinite(values)]):
            low, median, high = np.percentile(kept, [0, 50, 100]).tolist()
            found[name] = {
                "mean": float(kept.mean()),
                "median": median,
                "lowest": low,
                "highest": high,
                "channels": len(kept),
            }
    return found
