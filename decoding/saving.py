"""Decoders on disk: a folder with `decoder.zarr`, and `model.zarr` if there is a model."""

from typing import Any

from encoding.model import Model
from streams.errors import InputError
from streams.storage.archive import save_archive
from streams.storage.files import PathLike, atomic, contents, refuse_existing

FORMAT = ("calcarine decoder", 1)
STATE, MODEL = "decoder.zarr", "model.zarr"


def save_decoder(path: PathLike, state: Any, overwrite: bool, model: Model | None = None) -> None:
    target = refuse_existing(path, overwrite)
    held = {each.name for each in contents(target)} if target.is_dir() else set()
    if held and (STATE not in held or held - {STATE, MODEL}):
        raise InputError(f"{path} holds more than a saved decoder, so it is not overwritten")
    with atomic(target, overwrite=overwrite) as draft:
        save_archive(draft / STATE, state, *FORMAT)
        if model is not None:
            model.save(draft / MODEL, updatable=False)
