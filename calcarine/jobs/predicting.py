"""Predicting a response from a saved model and stimulus files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calcarine.jobs import results
from calcarine.study.inputs import Input
from calcarine.study.kinds import FEATURES, SettingError
from streams.compute.devices import Device
from streams.errors import InputError
from streams.io.brain.maps import write_stream
from streams.storage.files import PathLike, refuse_existing


def predict_files(
    model: PathLike,
    stimuli: Sequence[str],
    out: PathLike,
    options: Mapping[str, Any],
    *,
    duration: float | None = None,
    space: str | None = None,
    overwrite: bool = False,
    device: str | Device = "auto",
) -> list[Path]:
    """Write the response predicted for `stimuli`: one path, or `name=path` for feature spaces.

    A file is read as the study read its like, unless the reader's `options` say otherwise.
    """
    refuse_existing(out, overwrite)
    loaded, summary = results.open_model(model)
    read = {}
    for name, path in _by_space(stimuli, list(loaded.design.spaces)).items():
        public = type(loaded.design.spaces[name].features).__name__
        use = next((kind for kind in FEATURES if FEATURES[kind] == public), "")
        before = (summary or {}).get("stimuli", {}).get(name, {})
        settings, reader = {}, before.get("reader")
        if before.get("ending") == path.suffix.lower():
            settings = {k: v for k, v in before["options"].items() if k != "start"}
        else:
            reader = None
        if "rate" in options:
            settings.pop("tr", None)
        try:
            read[name] = Input([path], reader, settings | dict(options), "stimulus", use).read()
        except SettingError as error:
            option = error.key.rpartition(".")[2]
            raise InputError(f"{path}: --{option} {error.problem.partition(';')[0]}") from None
    predicted = loaded.predict(read, duration=duration, space=space, device=device)
    return write_stream(out, predicted, overwrite)


def _by_space(stimuli: Sequence[str], spaces: Sequence[str]) -> dict[str, Path]:
    named, shared = {}, []
    for text in stimuli:
        name, _, path = text.partition("=")
        if path and name in spaces:
            named[name] = path
        else:
            shared.append(text)
    if len(shared) > 1 or (not shared and len(named) < len(spaces)):
        raise InputError(f"give one stimulus, or NAME=FILE for each of {', '.join(spaces)}")
    return {name: Path(named.get(name) or shared[0]).expanduser() for name in spaces}
