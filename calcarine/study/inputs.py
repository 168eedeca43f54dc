"""One input file, with its reader and that reader's settings."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calcarine.study.kinds import (
    ENDINGS,
    READERS,
    SOUND_SPACES,
    TABLE_READERS,
    TIME_FILES,
    SettingError,
    arguments,
    choose,
    maker,
)
from streams.clock import exact
from streams.errors import InputError
from streams.io.tables.table import is_table


@dataclass(frozen=True)
class Input:
    paths: Sequence[Path]
    reader: str | None
    options: dict[str, Any]
    table: str
    """Where its settings stand in the study file."""
    use: str = "response"
    """The kind of feature space that it is for, or "response"."""
    function: Callable[..., Any] | None = None
    """What reads it, if that is not one of READERS."""

    @property
    def files(self) -> list[Path]:
        times = (self.options.get(key) for key in TIME_FILES)
        return [*self.paths, *(each for each in times if isinstance(each, Path))]

    @property
    def kind(self) -> str:
        if self.reader is not None:
            return choose(READERS, self.reader, f"{self.table}.reader")
        name = self.paths[0].name.lower()
        if (
            self.options.keys() & {*TIME_FILES, "during", "sorting", "units"}
            or (self.paths[0] / "spike_times.npy").exists()
        ):
            return "spikes"
        if "factors" in self.options:
            return "factors"
        timed = is_table(self.paths[0]) and self.use == "basis" and "rate" not in self.options
        if timed or self.options.keys() & {"columns", "times", "max_gap"}:
            return "signal"
        if name.endswith(".nwb") and self.use != "response":
            return "trials"
        for reader, endings in ENDINGS.items():
            if name.endswith(endings):
                return "audio" if reader == "video" and self.use in SOUND_SPACES else reader
        if is_table(self.paths[0]):
            return TABLE_READERS.get(self.use, "array")
        if self.paths[0].is_dir() or not self.paths[0].exists():
            return "images"
        raise SettingError(
            f"{self.table}.reader",
            f"is needed, as the ending of {self.paths[0]} is unknown: {', '.join(READERS)}",
        )

    def read(self) -> Any:
        for path in self.paths:
            if not path.exists() and not path.is_symlink():
                raise FileNotFoundError(f"{path}: no such file, for `{self.table}`")
        function, options = self.function or maker(READERS, self.kind), dict(self.options)
        parameters = list(inspect.signature(function).parameters)
        if "tr" in options and "tr" not in parameters and "rate" in parameters:
            options["rate"] = self._rate(options.pop("tr"))
            if self.use == "response" and "kind" in parameters:
                options.setdefault("kind", "bold")  # a repetition time is a scanner's
        if len(self.paths) > 1 and self.kind not in ("fmri", "images"):
            raise SettingError(self.table, "should be one path: only hemispheres come in pairs")
        checked = arguments(function, options, self.table, without=parameters[:1])
        return function(self.paths[0] if len(self.paths) == 1 else list(self.paths), **checked)

    def _rate(self, tr: Any) -> Any:
        try:
            if "rate" not in self.options and not isinstance(tr, bool) and exact(tr) > 0:
                return 1 / exact(tr)
        except InputError:
            pass
        raise SettingError(f"{self.table}.tr", "should be seconds above 0, in place of `rate`")
