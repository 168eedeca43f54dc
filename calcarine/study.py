"""The study file: what it may hold, and the Encoder that it describes."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)

from calcarine.study_kinds import (
    FEATURES,
    LAGS,
    REGRESSORS,
    SettingError,
    choose,
    make,
    requirement,
    unknown_key,
)
from encoding.encoder import Encoder
from encoding.features.base import FeatureSpace
from encoding.lags import Delays
from streams.cleaning import Baseline, Cleaning
from streams.errors import InputError
from streams.files import PathLike, existing
from streams.memory import parse_size
from streams.stream import Stream

CROSS_VALIDATION = "cross-validation"


def _label(value: Any) -> int | str:
    if hasattr(value, "isoformat"):  # TOML has dates, and a day is often one
        return str(value.isoformat())
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError("should be a whole number or a name")
    return value


def _several(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Label = Annotated[int | str, PlainValidator(_label)]
Labels = Annotated[list[Label], BeforeValidator(_several), Field(min_length=1)]
Samples = list[Annotated[int, Field(ge=0)]]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)
    short: ClassVar[str | None] = None
    """The key that a bare value stands for, where one can replace the whole table."""

    @model_validator(mode="before")
    @classmethod
    def _as_table(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            if cls.short is None:
                raise ValueError("should be a table")
            return {cls.short: given}
        for name in given if cls.model_config["extra"] == "forbid" else ():
            if name not in cls.model_fields:
                raise unknown_key(name, cls.model_fields)
        return given


class _Open(_Table):
    """A table whose other keys are the arguments of what it names."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class FileTable(_Open):
    short = "path"
    path: Annotated[list[str], BeforeValidator(_several)] = Field(default_factory=list)
    reader: str | None = None


class ConfoundsTable(_Table):
    short = "path"
    path: str | None = None
    columns: list[Label] | None = None
    censor: bool = True
    max_displacement: float | None = Field(None, gt=0)


class KindTable(_Open):
    short = "kind"
    kind: str | None = None


def _lag_table(given: Any) -> Any:
    if isinstance(given, str | dict):
        return given
    if not isinstance(given, list) or len(given) != 2:
        raise ValueError('should be [first, last] in seconds, "hrf", or a table')
    return {"first": given[0], "last": given[1]}


LagTable = Annotated[KindTable, BeforeValidator(_lag_table)]


class FeatureTable(KindTable):
    lags: LagTable | None = None
    stimulus: FileTable | None = None


class RunTable(_Table):
    run: Label | None = None
    day: Label | None = None
    labels: dict[str, Label] = Field(default_factory=dict)
    stimulus: FileTable = FileTable()
    stimuli: dict[str, FileTable] = Field(default_factory=dict)
    response: FileTable = FileTable()
    confounds: ConfoundsTable | None = None
    censor: Samples = Field(default_factory=list)
    trim: bool | None = None
    held_out: bool = False


class BidsTable(_Table):
    fmriprep: str
    subject: Label
    task: str
    space: str | None = None
    sessions: Labels | None = None
    raw: str | None = None
    entities: dict[str, Label] = Field(default_factory=dict)


class CleaningTable(_Table):
    drift: float | None = Field(None, gt=0)
    baseline: Baseline | None = None
    standardize: bool | None = None

    @field_validator("drift", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value


class FlatmapTable(_Open):
    short = "surface"
    surface: str = "fsaverage5"
    transform: str | None = None


def _selector(given: Any) -> Any:
    return given if isinstance(given, dict) else {"": given}


class Settings(_Table):
    """The whole file."""

    features: dict[str, FeatureTable] = Field(min_length=1)
    stimulus: FileTable = FileTable()
    response: FileTable = FileTable()
    confounds: ConfoundsTable | None = None
    censor: Samples = Field(default_factory=list)
    trim: bool = False
    runs: list[RunTable] = Field(default_factory=list)
    bids: BidsTable | None = None
    exclude: Annotated[
        list[Annotated[dict[str, Labels], BeforeValidator(_selector)]], BeforeValidator(_several)
    ] = Field(default_factory=list)
    held_out: Annotated[
        list[Annotated[dict[str, Labels], BeforeValidator(_selector)]], BeforeValidator(_several)
    ] = Field(default_factory=list)
    lags: LagTable | None = None
    regressor: KindTable = KindTable()
    cleaning: CleaningTable = CleaningTable()
    standardize: bool = True
    memory: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    output: str | None = Field(None, min_length=1)
    flatmap: FlatmapTable | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.features:
            if not name.replace("-", "_").isidentifier():
                problem = "also names files: use a letter, then letters, digits, - and _"
                raise SettingError(f"features.{name}", problem)
        for number, run in enumerate(self.runs, 1):
            for name in run.stimuli.keys() - self.features.keys():
                raise unknown_key(name, self.features, f"runs[{number}].stimuli")
        if self.bids and (self.runs or self.response.path):
            raise SettingError("bids", "finds the runs; leave out [[runs]] and `response.path`")
        if not (self.bids or self.runs or self.response.path):
            raise SettingError("response", "is missing; give it, or [[runs]], or [bids]")
        return self


@dataclass(frozen=True, eq=False)
class Study:
    """A study file that has been read and checked. Its data have not been looked at."""

    path: Path
    settings: Settings

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add the file's name to an error in one of its settings."""
        try:
            yield
        except SettingError as error:
            raise InputError(f"{self.path}: {error}") from None

    def resolve(self, path: str) -> Path:
        return self.path.parent / Path(path).expanduser()

    @property
    def output(self) -> Path:
        return self.resolve(self.settings.output or f"{self.path.stem}-results")

    def kind(self, space: str) -> str:
        """A feature space's kind, which by default is its name."""
        return choose(
            FEATURES, self.settings.features[space].kind or space, f"features.{space}.kind"
        )

    def features(self) -> dict[str, FeatureSpace]:
        return {
            name: make(FEATURES, self.kind(name), t.options, f"features.{name}", without=["learnt"])
            for name, t in self.settings.features.items()
        }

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

    def regressor(self) -> Any:
        table = self.settings.regressor
        default = "ridge" if len(self.settings.features) == 1 else "banded_ridge"
        kind = choose(REGRESSORS, table.kind or default, "regressor.kind")
        ours = ("device", "memory", "cv", "bands")
        return make(REGRESSORS, kind, table.options, "regressor", without=ours)

    def encoder(self, response: Stream) -> Encoder:
        """Cleaning that the study leaves open is what suits `response`."""
        chosen = self.settings.cleaning.model_dump(exclude_unset=True)
        return Encoder(
            self.features(),
            self.lags(),
            self.regressor(),
            cleaning=replace(Cleaning.default_for(response), **chosen),
            standardize=self.settings.standardize,
        )


def read_study(study: Study | PathLike) -> Study:
    """Read and check a study file. An error names the file and the key."""
    if isinstance(study, Study):
        return study
    path = existing(study, "study file")
    try:
        found = Study(path, Settings.model_validate(_read_toml(path)))
    except ValidationError as error:
        raise InputError(f"{path}: {_explained(error)}") from None
    with found.blamed():
        found.features(), found.lags(), found.regressor()
        try:
            parse_size(found.settings.memory or "1GB")
        except InputError as error:
            raise SettingError("memory", f"cannot be used: {error}") from None
    return found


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
