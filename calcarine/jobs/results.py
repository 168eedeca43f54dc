"""What a job leaves in its output folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calcarine.jobs.assessment import Assessment, Maps
from calcarine.study.history import RunEntry
from encoding.cortex.flatmap import flatmap
from encoding.loading import load
from encoding.model import Model
from encoding.scores import Scores
from streams.channels import Channels
from streams.errors import InputError
from streams.files import PathLike, atomic, existing
from streams.geometry import Geometry
from streams.io.maps import map_suffix, write_map

MODEL, SUMMARY, TABLE, FLATMAP = "model.zarr", "summary.json", "scores.tsv", "flatmap.png"
ORDERS = "orders.png"
_FORMAT = {"format": "calcarine results", "version": 1}


@dataclass(frozen=True, eq=False)
class StudyResult:
    """A finished job.

    Attributes
    ----------
    folder : The output folder.
    summary : What its summary.json holds.
    scores : On the held-out runs. None if there are none, or if the job had nothing to do.
    maps : The columns of its scores.tsv, by name.
    added : The names of the runs that this job fitted.
    """

    folder: Path
    summary: dict[str, Any]
    scores: Scores | None = None
    maps: Maps = field(default_factory=dict)
    added: list[str] = field(default_factory=list)

    @cached_property
    def model(self) -> Model:
        return load(self.folder / MODEL)

    @property
    def report(self) -> Path | None:
        """The HTML report of a fit."""
        path = self.folder / self.summary.get("report", "")
        return path if path.is_file() else None


def read_summary(folder: Path) -> dict[str, Any] | None:
    """None unless `folder` is the output of a job."""
    try:
        summary = dict(json.loads((folder / SUMMARY).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None
    if summary.get("format") != _FORMAT["format"]:
        return None
    if summary.get("version") != _FORMAT["version"]:
        raise InputError(f"{folder} was written by a later calcarine; upgrade")
    return summary


def entries(summary: Mapping[str, Any] | None, key: str) -> list[RunEntry]:
    return [RunEntry(**entry) for entry in (summary or {}).get(key, [])]


def open_model(path: PathLike) -> tuple[Model, dict[str, Any] | None]:
    """From a saved model or a fit's output folder, with that folder's summary if there is one."""
    found = existing(path, "model")
    found = found / MODEL if (found / MODEL).is_dir() else found
    return load(found), read_summary(found.parent) if found.name == MODEL else None


def write_results(
    folder: Path,
    summary: Mapping[str, Any],
    found: Assessment,
    channels: Channels,
    picture: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Add the table, the maps, the pictures and, last, the summary, which is returned."""
    maps = found.maps
    if maps:
        write_map(folder / TABLE, np.array(list(maps.values())), channels, names=list(maps))
    for name, values in maps.items() if isinstance(channels, Geometry) else ():
        write_map(folder / f"{name}{map_suffix(channels)}", values, channels, names=[name])
    if picture and found.scores is not None:
        q = maps.get("q") if "fdr" in picture else None
        flatmap(found.scores, **picture, significance=q).savefig(folder / FLATMAP)
    elif picture and "cv_r2" in maps:
        options = {"label": "R² within the training runs", "vmin": 0, **picture}
        flatmap(maps["cv_r2"], channels=channels, **options).savefig(folder / FLATMAP)
    if found.orders is not None:
        found.orders.plot().savefig(folder / ORDERS, dpi=150)
    later = [summary["report"]] if "report" in summary else []
    files = sorted([SUMMARY, *later, *(path.name for path in folder.iterdir())])
    return write_summary(folder, {**_FORMAT, **outcome(found), **summary, "files": files})


def write_summary(folder: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    text = json.dumps(record, indent=2, ensure_ascii=False, default=str)
    with atomic(folder / SUMMARY, overwrite=True) as draft:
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
