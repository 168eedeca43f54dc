"""From the `device` that a user names to the one that a job runs on."""

import functools
import logging
import re
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import array_api_compat

from streams.compute.devices.base import Device
from streams.compute.devices.cuda import Cuda
from streams.compute.devices.tensors import Torch
from streams.errors import InputError

_NAMES = re.compile(r"auto|(torch:)?(cpu|cuda(:(0|[1-9][0-9]*))?)")
_LOG = logging.getLogger("calcarine")


def check_device_name(name: Any) -> str:
    """`name`, if it is one that `device=` takes. A `torch.device` stands for its own name."""
    text = str(name)
    if not _NAMES.fullmatch(text):
        raise InputError(
            'device must be "auto", "cpu", "cuda" or a card such as "cuda:1", with "torch:" before '
            f"it to compute with torch, not {name!r}"
        )
    return text


def resolve_device(device: "str | Device", given: Any = None) -> Device:
    """The device that a name stands for. A card is reached through CuPy, or else through torch.

    Under "auto" or "cuda", an array that is `given` on a card is worked on where it lies.
    """
    if isinstance(device, Device):
        return device if device.room else device.within()
    name = check_device_name(device)
    if name == "cpu":
        return Device()
    automatic, obstacles = name == "auto", []
    for candidate in _candidates(name, given):
        if (obstacle := candidate.obstacle()) is None:
            return replace(candidate, automatic=automatic).within()
        obstacles.append(obstacle)
    if not automatic:
        raise InputError(
            f'device="{name}" was asked for, but {", and ".join(obstacles)}. '
            'device="cpu" needs no GPU'
        )
    if find_spec("cupy") is not None and _has_driver():
        _warn_once(f"The processor is used, as {obstacles[0]}.")
    return Device(automatic=True)


def _candidates(name: str, given: Any) -> list[Cuda | Torch]:
    if name.startswith("torch:"):
        return [Torch(name)]
    card = "cuda" if name == "auto" else name
    if array_api_compat.is_torch_array(given) and given.is_cuda:
        return [Torch(f"torch:{given.device if card == 'cuda' else card}")]
    if array_api_compat.is_cupy_array(given) and card == "cuda":
        card = f"cuda:{given.device.id}"
    # Importing torch takes seconds, which a machine with no card is spared.
    with_torch = name != "auto" or "torch" in sys.modules or _has_driver()
    return [Cuda(card), Torch(f"torch:{card}")] if with_torch else [Cuda(card)]


@functools.cache
def _has_driver() -> bool:
    """NVIDIA's on any system, or AMD's ROCm."""
    return bool(shutil.which("nvidia-smi")) or any(
        Path("/dev", name).exists() for name in ("nvidiactl", "kfd")
    )


@functools.cache
def _warn_once(message: str) -> None:
    _LOG.warning(message)
