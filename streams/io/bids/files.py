"""Finding the files of runs by their names, in fMRIPrep's output and the raw BIDS folder."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from streams.errors import InputError, listed
from streams.io.sidecars import read_json, sidecar_of
from streams.ordering import natural_key, natural_order
from streams.storage.files import PathLike, composed, existing

Label = int | str
_FORMATS = {"nii.gz": "volume", "nii": "volume", "func.gii": "gifti", "dtseries.nii": "cifti"}
# These tell the files of one acquisition apart, and so are not in its raw file's name.
_DERIVED = ("space", "cohort", "res", "den", "hemi", "desc")
_NAME = re.compile(r"(?P<entities>(?:[a-z]+-[^_.]+_)+)(?P<suffix>[a-z]+)\.(?P<ending>.+)")
# Until version 20.2, fMRIPrep wrote the hemisphere last, with no suffix.
_OLD_GIFTI = re.compile(r"(_hemi-[LR])\.func\.gii$")


def label_of(text: Label) -> Label:
    """A label as it is compared: 1, "1" and "01" are one run."""
    if not isinstance(text, str):
        return text
    return int(text) if text.isascii() and text.isdigit() else composed(text)


@dataclass(frozen=True)
class BidsRun:
    """Where one run's files belong. Only a time series is known to be there."""

    labels: dict[str, Label]
    bold: list[Path]
    """One file, or the left and the right hemisphere."""
    sidecar: Path
    confounds: Path
    mask: Path | None
    events: Path | None
    """None if the raw folder is not known."""


class NoRunsError(InputError):
    """Nothing matches, or nothing does yet."""


def find_bids(
    fmriprep: PathLike,
    subject: Label,
    task: str,
    space: str | None,
    sessions: Label | Sequence[Label] | None,
    raw: PathLike | None,
    entities: Mapping[str, Label] | None,
    all_sessions: bool = True,
) -> list[BidsRun]:
    """The files of `read_bids`, by their names alone. It may insist on `all_sessions` asked for."""
    root = existing(fmriprep, "fMRIPrep folder")
    root = root / "fmriprep" if (root / "fmriprep").is_dir() else root
    series = _time_series(_subject_folder(root, subject))
    if not series:
        raise NoRunsError(f"{root} holds no preprocessed time series of subject {subject}")
    asked = {"task": task, "ses": sessions, "space": space, **(entities or {})}
    for key, value in asked.items():
        if value is not None:
            wanted = [value] if isinstance(value, int | str) else value
            series = _chosen(root, series, key, wanted, all_sessions)
    if "desc" not in asked:
        series = {p: e for p, e in series.items() if e["desc"] == "preproc"} or series
    if "echo" not in asked:  # fMRIPrep's combination of the echoes has no echo in its name
        series = {p: e for p, e in series.items() if "echo" not in e} or series
    # Runs may differ in phase-encoding direction. Anything else makes them other data.
    varying = {key for each in series.values() for key in each} - {"ses", "run", "dir", "hemi"}
    for key in sorted(varying, key=lambda key: (key != "space", key != "format", key)):
        if len(choices := _values(series, key)) > 1:
            how = "`space`" if key == "space" else f"`{key}` in `entities`"
            raise InputError(f"{root} has several kinds of run; choose {how}: {listed(choices)}")
    source = _raw_folder(root) if raw is None else existing(raw, "raw BIDS folder")
    runs: dict[str, BidsRun] = {}
    for path, found in series.items():
        if "hemi" in found and "hemi" not in asked:
            files = [path.with_name(re.sub("hemi-.", f"hemi-{s}", path.name)) for s in "LR"]
        else:
            files = [path]
        run = _run(files, found, source)
        if runs.setdefault(str(run.labels), run).bold != files:
            raise InputError(f"{path} and {runs[str(run.labels)].bold[0]} are one run; remove one")
    order = ("day", "run", "dir")
    return sorted(runs.values(), key=lambda r: natural_order(r.labels.get(k, "") for k in order))


def _entities(path: Path) -> tuple[dict[str, str], str, str]:
    """A name's entities, suffix and ending, which are empty if it is not a BIDS name."""
    match = _NAME.fullmatch(_OLD_GIFTI.sub(r"\1_bold.func.gii", path.name))
    if match is None:
        return {}, "", ""
    pairs = (part.partition("-") for part in match["entities"].split("_")[:-1])
    return {key: value for key, _, value in pairs}, match["suffix"], match["ending"]


def _subject_folder(root: Path, subject: Label) -> Path:
    folders = {each.name[4:]: each for each in root.glob("sub-*") if each.is_dir()}
    name = str(subject).removeprefix("sub-")
    alike = [name] if name in folders else [n for n in folders if label_of(n) == label_of(name)]
    if len(alike) != 1:
        raise NoRunsError(f"{root} has no subject {name!r}; it has {listed(sorted(folders))}")
    return folders[alike[0]]


def _time_series(folder: Path) -> dict[Path, dict[str, str]]:
    series = {}
    for path in sorted([*folder.glob("func/sub-*"), *folder.glob("ses-*/func/sub-*")]):
        found, suffix, ending = _entities(path)
        if suffix == "bold" and ending in _FORMATS:
            series[path] = {"space": "native", "desc": "preproc", **found}
            series[path]["format"] = _FORMATS[ending]
    return series


def _values(series: Mapping[Path, Mapping[str, str]], key: str) -> list[str]:
    found = {each.get(key, "none") for each in series.values()}
    return sorted(found, key=natural_key)


def _chosen(
    root: Path, series: dict[Path, dict[str, str]], key: str, wanted: Sequence[Label], every: bool
) -> dict[Path, dict[str, str]]:
    labels = [label_of(str(value).removeprefix(f"{key}-")) for value in wanted]
    choices = _values(series, key)
    absent = [label for label in labels if label not in map(label_of, choices)]
    if len(absent) == len(labels) or (absent and every):
        raise NoRunsError(f"{root} has no such run with {key} in {absent}: only {listed(choices)}")
    return {p: e for p, e in series.items() if label_of(e.get(key, "none")) in labels}


def _run(files: list[Path], found: dict[str, str], raw: Path | None) -> BidsRun:
    path = files[0]
    own = {k: v for k, v in _entities(path)[0].items() if k not in (*_DERIVED, "echo")}
    stem = "_".join(f"{key}-{value}" for key, value in own.items())
    tables = [f"{stem}_desc-confounds_{suffix}.tsv" for suffix in ("timeseries", "regressors")]
    mask = None
    if found["format"] == "volume":
        place = re.sub(r"(_echo-[^_]+)|(_desc-[^_]+)?_bold\..+", "", path.name)
        mask = _first(path.with_name(f"{place}_desc-brain_mask.nii{z}") for z in (".gz", ""))
    names = {"day": "ses", "run": "run", "dir": "dir"}
    labels = {name: label_of(own[key]) for name, key in names.items() if key in own}
    labels.setdefault("run", 1)
    events = None if raw is None else _events(raw, own, stem)
    return BidsRun(
        labels, files, sidecar_of(path), _first(map(path.with_name, tables)), mask, events
    )


def _first(paths: Iterable[Path]) -> Path:
    """The first that exists, or else the first."""
    return min(paths, key=lambda path: not path.exists())


def _events(raw: Path, own: dict[str, str], stem: str) -> Path:
    """The nearest table that applies by BIDS's inheritance principle, or the run's own name."""
    parts = [f"{key}-{own[key]}" for key in ("sub", "ses") if key in own] + ["func"]
    # Some versions of fMRIPrep write run-01 as run-1.
    mine = {key: label_of(value) for key, value in own.items()}
    for depth in range(len(parts), -1, -1):
        tables = {p: _entities(p)[0] for p in raw.joinpath(*parts[:depth]).glob("[!.]*_events.tsv")}
        apply = {
            path: len(found)
            for path, found in sorted(tables.items())
            if found and all(mine.get(key) == label_of(value) for key, value in found.items())
        }
        best = [path for path, count in apply.items() if count == max(apply.values())]
        if len(best) > 1:
            raise InputError(f"both {best[0]} and {best[1]} apply to {stem}; remove one")
        if best:
            return best[0]
    return raw.joinpath(*parts, f"{stem}_events.tsv")


def _raw_folder(root: Path) -> Path | None:
    links = read_json(root / "dataset_description.json").get("DatasetLinks")
    linked = [root / str(links["raw"])] if isinstance(links, dict) and "raw" in links else []
    above = [each.parent for each in (root, *root.parents[:2]) if each.name == "derivatives"]
    candidates = [*above, *linked, root / "sourcedata" / "raw", root / "sourcedata"]
    return next((folder for folder in candidates if any(folder.glob("sub-*"))), None)
