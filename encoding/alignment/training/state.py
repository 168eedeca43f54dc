"""Checkpoints of an alignment, from which it carries on exactly."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from encoding.alignment.networks.backend import Tensor
from encoding.alignment.networks.saving import read_tensors, write_tensors
from encoding.alignment.training.validation import Validation
from streams.errors import InputError
from streams.storage.files import PathLike, atomic, cache_folder

SECONDS_BETWEEN = 60.0


def _file_of(place: PathLike | bool | None, key: str) -> Path | None:
    if not isinstance(place, bool | None):
        return Path(place).expanduser().absolute() / "checkpoint.safetensors"
    return None if place is False else cache_folder() / "alignment" / f"{key}.safetensors"


def holds(place: PathLike | bool | None, key: str) -> bool:
    """Whether there is a checkpoint of this `key`."""
    if (file := _file_of(place, key)) is None or not file.exists():
        return False
    try:
        notes = read_tensors(file)[1]
    except InputError:
        return False
    return isinstance(notes, dict) and notes.get("key") == key


class Checkpoint:
    """The present and the best weights, the optimiser and the history, under a key of their inputs.

    `place` is a folder, False for nowhere, or else the cache until the training is done.
    """

    def __init__(
        self,
        place: PathLike | bool | None,
        key: str,
        validation: Validation,
        optimiser: Any,
        scaler: Any,
    ) -> None:
        self.key, self.optimiser, self.scaler = key, optimiser, scaler
        self.validation, self.parts = validation, validation.losses
        self.file, self.kept = _file_of(place, key), not isinstance(place, bool | None)
        if self.file and self.kept:
            self.file.parent.mkdir(parents=True, exist_ok=True)
        self.saved_at = time.monotonic()

    def restore(self) -> list[dict[str, float]]:
        """The history of the steps already taken, whose state is put back."""
        if self.file is None or not self.file.exists():
            return []
        try:
            tensors, notes = read_tensors(self.file)
        except InputError:
            raise InputError(f"{self.file} is damaged; delete it to start afresh") from None
        if not self._is_ours(notes):
            if not self.kept:
                return []
            raise InputError(
                f"{self.file} belongs to an alignment with another network, other recordings or "
                "other settings; name another folder, or delete it to start afresh"
            )
        state: dict[int, dict[str, Tensor]] = {}
        for name in [name for name in tensors if name.startswith("optimiser.")]:
            _, index, kind = name.split(".")
            state.setdefault(int(index), {})[kind] = tensors.pop(name)
        best = [name for name in tensors if name.startswith("best.")]
        if "validation" in notes:
            weights = {name.removeprefix("best."): tensors.pop(name) for name in best}
            self.validation.restore(notes["validation"], weights)
        self.parts.load_state_dict(tensors)
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": state})
        for parameter, averages in self.optimiser.state.items():
            # A fused optimiser needs its running averages laid out like the weight.
            for kind in [kind for kind in averages if averages[kind].ndim > 1]:
                averages[kind] = parameter.detach().clone().copy_(averages[kind])
        if notes["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(notes["scaler"])
        history: list[dict[str, float]] = notes["history"]
        return history

    def _is_ours(self, notes: Any) -> bool:
        if not isinstance(notes, dict) or notes.get("key") != self.key:
            return False
        # Rounding differs between devices, so these cannot be part of the key.
        then, now = np.array(notes.get("start", [])), np.array(self.parts.start)
        return then.shape == now.shape and np.abs(then - now).sum() <= 0.01 * np.abs(now).sum()

    def save_if_due(self, history: list[dict[str, float]]) -> None:
        if time.monotonic() - self.saved_at >= SECONDS_BETWEEN:
            self._save(history)

    def finish(self, history: list[dict[str, float]]) -> None:
        if self.kept:
            self._save(history)
        elif self.file is not None:
            self.file.unlink(missing_ok=True)

    def _save(self, history: list[dict[str, float]]) -> None:
        if self.file is None:
            return
        tensors = dict(self.parts.state_dict())
        tensors |= {f"best.{name}": value for name, value in self.validation.best.items()}
        for index, averages in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{index}.{kind}": value for kind, value in averages.items()}
        notes = {"key": self.key, "history": history, "scaler": self.scaler.state_dict()}
        notes |= {"start": self.parts.start, "validation": self.validation.as_record()}
        with atomic(self.file, overwrite=True) as draft:
            write_tensors(tensors, draft, notes)
        self.saved_at = time.monotonic()
