"""A study's `flatmap` table, as the arguments of a picture."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import calcarine as cal  # the cortex loads on first use, and many studies have none
from calcarine.jobs.results import read_summary
from calcarine.study.file import Study
from calcarine.study.kinds import SettingError, arguments
from streams.channels import Channels
from streams.errors import InputError
from streams.storage.files import path_from

_SIGNS_OF_A_SURFACE = ("surfaces", "surf", "*flat*.gii", "*inflated*.gii", "*pial*.gii")


def flatmap_settings(study: Study, channels: Channels) -> dict[str, Any] | None:
    """The arguments of the flatmap, tried now so that a fault does not wait for the fit."""
    table, statistics = study.settings.flatmap, study.settings.statistics
    if table is None:
        return None
    with study.blamed():
        without = ("values", "channels", "ax", "surface", "transform", "significance")
        options = arguments(cal.flatmap, table.options, "flatmap", without=without)
        if "fdr" in options and not (statistics and statistics.permutations):
            raise SettingError("flatmap.fdr", "needs permutations; add a [statistics] table")
        options |= {k: _located(study, options[k]) for k in ("atlas", "alpha") if k in options}
        if isinstance(options.get("rois"), dict):
            options["rois"] = _located(study, options["rois"])
        try:
            here = study.path.parent.resolve()
            options |= placed(placement(study, here) or {}, here)
            cal.flatmap(np.zeros(len(channels)), channels=channels, **options)
        except InputError as error:
            raise SettingError("flatmap", f"cannot be drawn: {error}") from None
    return options


def placement(study: Study, output: Path) -> dict[str, Any] | None:
    """Where the study's maps lie, for its summary. Paths are from the `output` folder."""
    if (table := study.settings.flatmap) is None:
        return None
    folder = study.resolve(table.surface)
    here = table.surface != "fsaverage5" and any(any(folder.glob(s)) for s in _SIGNS_OF_A_SURFACE)
    return {
        "name": None if here else table.surface,
        "folder": path_from(output, folder.resolve()) if here else None,
        "flat": [path_from(output, study.resolve(path).resolve()) for path in table.flat],
        "coordinates": table.coordinates,
        "transform": table.transform,
    }


def placed(record: Mapping[str, Any], output: Path) -> dict[str, Any]:
    """The `surface` and the `transform` of a `placement`."""

    def found(path: str) -> Path:
        return Path(os.path.normpath(output.resolve() / path))

    flat = [found(path) for path in record["flat"]]
    surface = cal.read_surface(
        record["name"] or found(record["folder"]),
        flat=flat[0] if len(flat) == 1 else flat or None,
        coordinates=record["coordinates"],
    )
    return {"surface": surface, "transform": record["transform"]}


def placed_as_fitted(source: Path) -> dict[str, Any]:
    """As the fit in this folder was drawn, or nothing if it was not."""
    record = (read_summary(source) or {}).get("placement")
    return placed(record, source) if record else {}


def _located(study: Study, value: Any) -> Any:
    """With each text that names a file beside the study as that file."""
    if isinstance(value, dict):
        return {key: _located(study, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_located(study, each) for each in value]
    return (
        study.resolve(value) if isinstance(value, str) and study.resolve(value).is_file() else value
    )
