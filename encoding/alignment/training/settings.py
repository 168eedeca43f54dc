"""The settings of `align_network`, and the paper's values of them."""

from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from encoding.alignment.similarity.scales import Scale
from streams.errors import InputError
from streams.frames import Size, checked_size

_Positive = Annotated[float, Field(gt=0)]
_NotNegative = Annotated[float, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]

_SGD_RATE = 0.02

PAPER: dict[str, Any] = {
    "steps": 26_400,
    "batch": 128,
    "base_batch": 128,
    "optimiser": "sgd",
    "learning_rate": 1e-3,
    "clip": None,
    "weight_decay": 1e-4,
    "base_weight": 1.0,
    "schedule": "constant",
    "batch_statistics": True,
    "neural_delay": 2_500 / 26_400,
    "debiased": False,
    "responses": "raw",
    "validation": 0.0,
    "size": 224,
    "image_degrees": 8.0,
    "shift": 0.5,
    "rotation": 0.5,
    "scale": 0.1,
    "shear": 1.0,
}
"""Dapello et al. (2023), as their code has it."""


@dataclass(frozen=True)
class Training:
    """docs/alignment.md describes each field."""

    steps: Annotated[int, Field(ge=0)] = 300
    batch: Annotated[int, Field(ge=8)] = 32
    base_batch: Annotated[int, Field(ge=2)] = 8
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: _Positive = 3e-4
    clip: _Positive | None = 1.0
    weight_decay: _NotNegative = 0.0
    schedule: Literal["linear", "constant"] = "linear"
    frozen: str | None = None
    # With stored statistics, channels drift in mean and gain. The layer then loses
    # dimensions, and carries over less well to new recordings.
    batch_statistics: bool = True
    neural_ratio: _Share = 1.0
    neural_delay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    label_loss: bool = True
    base_weight: _NotNegative = 0.25
    debiased: bool = True
    responses: Scale = "standardized"
    control: Literal["shuffled", "random"] | None = None
    validation: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    size: Size | None = None
    image_degrees: _Positive = 8.0
    shift: _NotNegative = 0.25
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.5
    scale: Annotated[float, Field(ge=0, lt=1)] = 0.05
    shear: Annotated[float, Field(ge=0, le=45)] = 0.0
    mixed_precision: bool | None = None
    seed: Annotated[int, Field(ge=0)] = 0

    @classmethod
    def of(cls, preset: str | None, settings: dict[str, Any]) -> "Training":
        """The preset's values under those given, checked."""
        if preset not in (None, "paper"):
            raise InputError(f'the only preset is "paper", not {preset!r}')
        kinds: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        chosen = dict(PAPER) if preset else {}
        for name, given in settings.items():
            if name not in kinds:
                raise InputError(f"{name!r} is not a setting; choose from {', '.join(kinds)}")
            value = given.item() if isinstance(given, np.generic) else given
            if name == "size":
                chosen[name] = None if value is None else checked_size(value)
                continue
            try:
                adapter: Any = TypeAdapter(kinds[name], config=ConfigDict(allow_inf_nan=False))
                chosen[name] = adapter.validate_python(value, strict=True)
            except ValidationError as error:
                need = error.errors()[0]["msg"].removeprefix("Input ")
                raise InputError(f"{name} {need}, not {given!r}") from None
        usual = PAPER["optimiser"] if preset else cls.optimiser
        if chosen.get("optimiser", usual) != usual and "learning_rate" not in settings:
            chosen["learning_rate"] = cls.learning_rate if preset else _SGD_RATE
        training = cls(**chosen)
        if training.shift >= training.image_degrees / 2:
            raise InputError(
                f"a shift of {training.shift:g}° would move images {training.image_degrees:g}° "
                "high out of view; both are in degrees of visual angle"
            )
        return training

    def as_key(self) -> dict[str, Any]:
        """What names a checkpoint or a sweep. Those of the first release had no `validation`."""
        return {k: v for k, v in asdict(self).items() if k != "validation" or v}

    def rate_at(self, step: int) -> float:
        """The learning rate: constant, or up over a twentieth of the steps and down over half."""
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * min(1, 20 * (step + 1) / self.steps, 2 - 2 * step / self.steps)
