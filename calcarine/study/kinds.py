"""What a study file can name, and making it from a table of settings.

A setting is an argument of the class or function, checked against its signature. So a public
feature space, regressor or reader joins the study file by one line here.
"""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

import calcarine
from streams.errors import InputError

FEATURES = {
    "raw": "Raw",
    "basis": "Basis",
    "events": "Events",
    "pixels": "Pixels",
    "lab": "Lab",
    "gabors": "Gabors",
    "motion_energy": "MotionEnergy",
    "nishimoto": "MotionEnergy.nishimoto",
    "network": "Network",
    "categories": "Categories",
    "word_embedding": "WordEmbedding",
    "cooccurrence": "Cooccurrence",
    "language_model": "LanguageModel",
    "word_rate": "WordRate",
    "spectrogram": "Spectrogram",
    "cochleagram": "Cochleagram",
    "envelope": "Envelope",
}
LEARNT = ("learnt", "digest", "module", "known", "projection", "keeps_maps")
"""Fields of feature spaces that a fit fills in."""
PATHS = {
    "network": ("network",),
    "categories": ("taxonomy", "wordnet"),
    "word_embedding": ("path",),
    "cooccurrence": ("corpus",),
    "language_model": ("name",),
}
"""The settings of feature spaces that may name files."""
WORD_SPACES = ("word_embedding", "cooccurrence", "language_model")
SOUND_SPACES = ("spectrogram", "cochleagram", "envelope")
REGRESSORS = {
    "ridge": "RidgeCV",
    "banded_ridge": "BandedRidgeCV",
    "gaussian_readout": "GaussianReadout",
    "kernel_ridge": "KernelRidgeCV",
    "boosted_volterra": "BoostedVolterra",
    "poisson_glm": "PoissonGLM",
}
LAGS = {"lags": "Lags", "basis": "LagBasis", "hrf": "HRF"}
READERS = {
    "fmri": "read_fmri",
    "events": "read_events",
    "video": "read_video",
    "images": "read_images",
    "array": "read_array",
    "spikes": "read_spikes",
    "trials": "read_trials",
    "factors": "read_factors",
    "signal": "read_signal",
    "labels": "read_labels",
    "words": "read_words",
    "audio": "read_audio",
}
ENDINGS = {
    "fmri": (".nii", ".nii.gz", ".gii", ".mgz", ".mgh"),
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".mpg", ".mpeg", ".ogv", ".wmv"),
    "images": (".zip", ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"),
    "array": (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".mat", ".zarr"),
    "spikes": (".nwb",),
    "words": (".textgrid", ".srt", ".vtt"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff"),
}
TIME_FILES = ("frame_times", "trial_table", "matches")
"""The settings of a response of spikes that name a further file."""
TABLE_READERS = {
    "events": "events",
    "categories": "labels",
    **dict.fromkeys([*WORD_SPACES, "word_rate"], "words"),
}
"""A table is an array, unless it is the stimulus of one of these kinds of feature space."""

_TOP_LEVEL = (
    *("output", "held_out", "lags", "regressor", "standardize", "repeats", "memory", "device"),
    *("stimulus", "response", "confounds", "censor", "trim", "exclude", "parts", "flatmap"),
    *("identity", "nonlinearity"),
)


class SettingError(InputError):
    """A fault in one setting. `key` is its dotted name, to which each outer table adds its own."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")
        self.key, self.problem = key, problem


def advice(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.casefold(), choices, n=1, cutoff=0.65)
    if close:
        return f"did you mean `{close[0]}`?"
    return f"choose from {', '.join(choices)}" if choices else "there are none here"


def unknown_key(name: str, known: Collection[str], table: str = "") -> SettingError:
    # TOML gives a key to the last table that was opened, however many blank lines come between.
    misplaced = "move it above the first [table] of the file" if name in _TOP_LEVEL else None
    key = f"{table}.{name}" if table else name
    return SettingError(key, f"is not a setting here; {misplaced or advice(name, known)}")


def choose(kinds: Mapping[str, str], given: str, key: str) -> str:
    """The kind that is meant by its name here or by its name in Python, in any letter case."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    for kind, public in kinds.items():
        if letters(given) in (letters(kind), letters(public)):
            return kind
    raise SettingError(key, f"cannot be {given!r}; {advice(given, kinds)}")


def maker(kinds: Mapping[str, str], kind: str) -> Callable[..., Any]:
    found: Any = calcarine
    for name in kinds[kind].split("."):
        found = getattr(found, name)
    return found  # type: ignore[no-any-return]


def arguments(
    function: Callable[..., Any],
    settings: Mapping[str, Any],
    table: str,
    *,
    without: Collection[str] = (),
) -> dict[str, Any]:
    """`settings`, once each is known to be an argument of `function` and of the right type."""
    parameters = dict(inspect.signature(function).parameters)
    if inspect.ismethod(function):  # a preset, which passes its settings on to its class
        return arguments(function.__self__, settings, table, without=without)  # type: ignore[arg-type]
    known = [name for name in parameters if name not in without]
    try:
        hints = get_type_hints(function.__init__ if inspect.isclass(function) else function)
    except NameError:  # it names a type that is only imported for type checkers
        hints = {name: each.annotation for name, each in parameters.items()}
    for name, value in settings.items():
        if name not in known:
            raise unknown_key(name, known, table)
        if fault := _type_fault(value, hints.get(name, Any)):
            raise SettingError(f"{table}.{name}", f"{fault}, not {value!r}")
    for name in known:
        if name not in settings and parameters[name].default is inspect.Parameter.empty:
            raise SettingError(f"{table}.{name}", "is missing")
    return dict(settings)


def make(
    kinds: Mapping[str, str],
    kind: str,
    settings: Mapping[str, Any],
    table: str,
    *,
    without: Collection[str] = (),
) -> Any:
    function = maker(kinds, kind)
    checked = arguments(function, settings, table, without=without)
    try:
        return function(**checked)
    except InputError as error:
        raise SettingError(table, f"cannot be used: {error}") from error


def requirement(message: str) -> str:
    """One of pydantic's messages, as the rest of a sentence that begins with the key."""
    text = (
        message.removeprefix("Value error, ").replace("a valid ", "a ").replace("a int", "an int")
    )
    return "should " + text.partition(" should ")[2] if " should " in text else text


def _type_fault(value: Any, hint: Any) -> str | None:
    if isinstance(hint, str) or hint is inspect.Parameter.empty:
        return None
    try:
        adapter = TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:
        return None
    fault = None
    for form in [tuple(value), value] if isinstance(value, list) else [value]:
        try:
            adapter.validate_python(form, strict=True)
        except ValidationError as error:
            first = error.errors()[0]
            listed = first["type"] in ("is_instance_of", "sequence_str", "tuple_type")
            fault = "should be a list" if listed else requirement(first["msg"])
        else:
            return None
    return fault
