"""Reading a study file, and the Encoder that it describes."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from calcarine.study.kinds import (
    FEATURES,
    LAGS,
    LEARNT,
    PATHS,
    REGRESSORS,
    SettingError,
    advice,
    choose,
    make,
    requirement,
)
from calcarine.study.schema import FeatureTable, StudySettings
from encoding.encoder import Encoder
from encoding.features.base import FeatureSpace
from encoding.features.categories.space import FLAT, WORDNET
from encoding.lags import Delays
from encoding.loading import with_features
from encoding.model import Model
from streams.cleaning import usual_cleaning
from streams.compute.memory import parse_size
from streams.ephys.frames import SETTLE
from streams.errors import InputError
from streams.storage.files import PathLike, as_on_disk, existing
from streams.stream import Stream


@dataclass(frozen=True, eq=False)
class Study:
    """A study file that has been read and checked. Its data have not been looked at."""

    path: Path
    settings: StudySettings
    fitted_settle: float | None = None
    """The `usual_settle` of a fit that this study carries on from."""

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add the file's name to an error in one of its settings."""
        try:
            yield
        except SettingError as error:
            raise InputError(f"{self.path}: {error}") from None

    def resolve(self, path: str) -> Path:
        return as_on_disk(self.path.parent / Path(path).expanduser())

    @property
    def output(self) -> Path:
        return self.resolve(self.settings.output or f"{self.path.stem}-results")

    def kind(self, space: str) -> str:
        """A feature space's kind, which by default is its name."""
        given, key = self.settings.features[space].kind, f"features.{space}.kind"
        try:
            return choose(FEATURES, given or space, key)
        except SettingError:
            if given:
                raise
            raise SettingError(key, f"is missing; {advice(space, FEATURES)}") from None

    def features(self) -> dict[str, FeatureSpace]:
        return {name: self.space(name) for name in self.settings.features}

    def space(self, name: str) -> FeatureSpace:
        kind, options = self.kind(name), self.settings.features[name].options
        for key in options.keys() & PATHS.get(kind, ()):
            options[key] = self._located(key, options[key])
        space: FeatureSpace = make(FEATURES, kind, options, f"features.{name}", without=LEARNT)
        return space

    def _located(self, key: str, value: Any) -> Any:
        """A path from the study's folder, unless it is the name of a taxonomy or of a network."""
        if isinstance(value, list):
            return [self._located(key, each) for each in value]
        if not isinstance(value, str) or (
            key == "taxonomy" and value.casefold() in (WORDNET, FLAT)
        ):
            return value
        on_hub = key in ("name", "network") and not value.startswith((".", "~", "/"))
        return value if on_hub and not self.resolve(value).exists() else str(self.resolve(value))

    def with_files_here(self, model: Model) -> Model:
        """`model`, finding its word vectors and networks where this study has them."""
        with self.blamed():
            own = {n: self.space(n) for n in model.design.spaces if n in self.settings.features}
        movable = {
            name: space
            for name, space in own.items()
            if hasattr(space, "moved_to")
            and type(space) is type(model.design.spaces[name].features)
        }
        return with_features(model, movable, self.path)

    def lags(self) -> dict[str, Delays] | None:
        tables = self.settings.features
        if self.settings.lags is None and not any(table.lags for table in tables.values()):
            return None
        lags = {}
        for name, table in tables.items():
            key = f"features.{name}.lags"
            given, key = (table.lags, key) if table.lags else (self.settings.lags, "lags")
            if given is None:
                raise SettingError(key, f"is missing, and {name!r} has no lags of its own")
            lags[name] = make(
                LAGS, choose(LAGS, given.kind or "lags", f"{key}.kind"), given.options, key
            )
        return lags

    @property
    def usual_settle(self) -> float:
        """The default of `settle`: a dropped frame spoils as many samples as the lags reach."""
        reaches = (getattr(each, "last", 0) for each in (self.lags() or {}).values())
        return self.fitted_settle or max([SETTLE, *reaches])

    @property
    def _usual_regressor(self) -> str:
        if any(space.needs_readout for space in self.features().values()):
            return "gaussian_readout"
        return "ridge" if len(self.settings.features) == 1 else "banded_ridge"

    @property
    def regressor_kind(self) -> str:
        kind = self.settings.regressor.kind or self._usual_regressor
        return choose(REGRESSORS, kind, "regressor.kind")

    def regressor(self) -> Any:
        """None for an Encoder's default, which fits without importing scikit-learn."""
        kind, options = self.regressor_kind, self.settings.regressor.options
        if kind == self._usual_regressor and not options:
            return None
        ours = ("device", "memory", "cv", "bands")
        return make(REGRESSORS, kind, options, "regressor", without=ours)

    def encoder(self, response: Stream) -> Encoder:
        """The keys that a `[cleaning]` table leaves out go by the kind of `response`."""
        chosen = self.settings.cleaning.model_dump(exclude_unset=True)
        return Encoder(
            self.features(),
            self.lags(),
            self.regressor(),
            cleaning=replace(usual_cleaning(response.kind), **chosen) if chosen else None,
            standardize=self.settings.standardize,
            repeats=self.settings.repeats,
            nonlinearity=self.settings.nonlinearity,
        )


def read_study(study: Study | PathLike) -> Study:
    """Read and check a study file. An error names the file and the key."""
    if isinstance(study, Study):
        return study
    path = existing(study, "study file")
    try:
        found = Study(path, StudySettings.model_validate(_read_toml(path)))
    except ValidationError as error:
        raise InputError(f"{path}: {_explained(error)}") from None
    with found.blamed():
        found = _with_bands(found)
        found.features(), found.lags(), found.regressor()
        try:
            parse_size(found.settings.memory or "1GB")
        except InputError as error:
            raise SettingError("memory", f"cannot be used: {error}") from None
    return found


def _with_bands(study: Study) -> Study:
    """With a feature space for each layer of a network that has `bands = true`."""
    features, parts = {}, {}
    for name, table in study.settings.features.items():
        options = table.options
        split = study.kind(name) == "network" and options.pop("bands", False)
        layers = options.get("layers")
        if split not in (True, False) or (split and not isinstance(layers, list)):
            raise SettingError(f"features.{name}.bands", "should be true, with a list of `layers`")
        own: dict[str, Any] = {
            "kind": study.kind(name),
            "lags": table.lags,
            "stimulus": table.stimulus,
        }
        made = {name: options}
        if split and isinstance(layers, list):
            made = {re.sub(r"\W", "_", f"{name}_{k}"): {**options, "band": k} for k in layers}
        for part, settings in made.items():
            if part in features or (split and part in study.settings.features):
                raise SettingError(f"features.{name}", f"makes a second space named {part!r}")
            features[part], parts[part] = FeatureTable.model_construct(**own, **settings), name
    runs = [
        run.model_copy(
            update={"stimuli": {p: run.stimuli[n] for p, n in parts.items() if n in run.stimuli}}
        )
        for run in study.settings.runs
    ]
    return replace(
        study, settings=study.settings.model_copy(update={"features": features, "runs": runs})
    )


def _read_toml(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the study file in it")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        escaped = "\\" in str(error) or "hex" in str(error)
        hint = "; write paths with /, or in 'single quotes'" if escaped else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from None


def _explained(error: ValidationError) -> SettingError:
    first = error.errors()[0]
    key = "".join(f"[{p + 1}]" if isinstance(p, int) else f".{p}" for p in first["loc"] if p != "")
    inner = first.get("ctx", {}).get("error")
    if isinstance(inner, SettingError):
        return SettingError(f"{key}.{inner.key}".lstrip("."), inner.problem)
    if first["type"] in ("missing", "too_short"):
        return SettingError(key[1:], "is missing" if first["type"] == "missing" else "is empty")
    if key == ".runs":
        return SettingError("runs", "is a list of tables; write [[runs]] above each run")
    problem = requirement(first["msg"]).replace("dictionary", "table")
    return SettingError(key[1:], f"{problem}, not {first['input']!r}")
