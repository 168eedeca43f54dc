"""What a study file may hold."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from calcarine.study.kinds import SettingError, unknown_key
from streams.cleaning import Baseline
from streams.compute.devices import check_device_name
from streams.errors import InputError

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


class IdentityTable(_Table):
    short = "label"
    label: str | None = None
    path: str | None = None
    column: str | None = None
    onsets: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.label is None) != bool(self.path) or bool(self.path) != bool(self.column):
            raise ValueError("should be the name of a label, or a table with `path` and `column`")
        return self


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
    drift: float | None = Field(default=None, gt=0)
    baseline: Baseline | None = None
    standardize: bool | None = None

    @field_validator("drift", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value


class FlatmapTable(_Open):
    short = "surface"
    surface: str = "fsaverage5"
    transform: str | list[list[float]] | None = None
    flat: Annotated[list[str], BeforeValidator(_several)] = Field(default_factory=list)
    coordinates: Literal["scanner", "tkr"] | None = None


class StatisticsTable(_Table):
    permutations: int = Field(default=1000, ge=0, le=1_000_000)
    resamples: int = Field(default=1000, ge=0, le=1_000_000)
    fdr: float = Field(default=0.05, gt=0, lt=1)
    confidence: float = Field(default=0.95, gt=0, lt=1)
    block: float | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0)
    noise_ceiling: bool = False
    partition: bool = False
    folds: int | None = Field(default=None, ge=2)
    by: str | None = None


def _selector(given: Any) -> Any:
    return given if isinstance(given, dict) else {"": given}


Selectors = Annotated[
    list[Annotated[dict[str, Labels], BeforeValidator(_selector), Field(min_length=1)]],
    BeforeValidator(_several),
]
"""Runs by their labels. A bare value is under the label "", which stands for the run's number."""


class StudySettings(_Table):
    """The whole file."""

    features: dict[str, FeatureTable] = Field(min_length=1)
    stimulus: FileTable = FileTable()
    response: FileTable = FileTable()
    confounds: ConfoundsTable | None = None
    censor: Samples = Field(default_factory=list)
    trim: bool = False
    parts: int | None = Field(default=None, ge=2, le=1000)
    runs: list[RunTable] = Field(default_factory=list)
    bids: BidsTable | None = None
    exclude: Selectors = Field(default_factory=list)
    held_out: Selectors = Field(default_factory=list)
    statistics: StatisticsTable | None = None
    lags: LagTable | None = None
    regressor: KindTable = KindTable()
    cleaning: CleaningTable = CleaningTable()
    standardize: bool = True
    repeats: Literal["together", "apart"] = "together"
    nonlinearity: bool = False
    identity: IdentityTable | None = None
    memory: str | None = None
    device: str = "auto"
    output: str | None = Field(None, min_length=1)
    flatmap: FlatmapTable | None = None

    @property
    def cross_validated(self) -> bool:
        return self.held_out == [{"": [CROSS_VALIDATION]}]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        try:
            check_device_name(self.device)
        except InputError as error:
            raise SettingError("device", str(error).removeprefix("device ")) from None
        for name in self.features:
            if not name.replace("-", "_").isidentifier():
                problem = "also names files: use a letter, then letters, digits, - and _"
                raise SettingError(f"features.{name}", problem)
        for number, run in enumerate(self.runs, 1):
            if unknown := sorted(run.stimuli.keys() - self.features.keys()):
                raise unknown_key(unknown[0], self.features, f"runs[{number}].stimuli")
        if self.cross_validated and any(run.held_out for run in self.runs):
            raise SettingError("held_out", "is by cross-validation, so no run can be `held_out`")
        if self.bids and (self.runs or self.response.path):
            raise SettingError("bids", "finds the runs; leave out [[runs]] and `response.path`")
        if not (self.bids or self.runs or self.response.path):
            raise SettingError("response", "is missing; give it, or [[runs]], or [bids]")
        return self
