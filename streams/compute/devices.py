"""Where arithmetic runs. Numerical code is written once, against the array API standard."""

import functools
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError

Array: TypeAlias = NDArray[Any]
"""An array on any device. CuPy's arrays have NumPy's interface, so NumPy's type describes both."""


@dataclass(frozen=True)
class Device:
    """An array namespace, and the way into and out of its memory. This one is the CPU."""

    name: str = "cpu"
    automatic: bool = field(default=False, compare=False, repr=False, kw_only=True)
    """Whether "auto" fell back to the CPU, so that torch, which needs no CuPy, may use a GPU."""

    @property
    def xp(self) -> Any:
        return np

    @property
    def is_host(self) -> bool:
        return self.name == "cpu"

    def put(self, values: Any, dtype: Any = None) -> Array:
        """`values` on this device, as the NumPy `dtype` if one is given. May share memory."""
        return np.asarray(to_host(values), dtype=dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Zeros of a NumPy `dtype`, on this device."""
        return self.xp.zeros(shape, dtype=getattr(self.xp, np.dtype(dtype).name))

    def free_memory(self) -> int:
        import psutil

        return int(psutil.virtual_memory().available)

    @contextmanager
    def checked(self) -> Iterator[None]:
        """A scope in which a failed factorisation raises."""
        yield


@dataclass(frozen=True)
class Cuda(Device):
    """The current CUDA device, through CuPy."""

    name: str = "cuda"

    @property
    def xp(self) -> Any:
        import array_api_compat.cupy

        return array_api_compat.cupy

    def put(self, values: Any, dtype: Any = None) -> Array:
        import cupy

        return cupy.asarray(values, dtype=dtype)

    def free_memory(self) -> int:
        import cupy

        return int(cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    @contextmanager
    def checked(self) -> Iterator[None]:
        import cupyx

        # CuPy ignores cuSOLVER's status unless each thread asks for it.
        with cupyx.errstate(linalg="raise"):
            yield


def _why_no_cuda() -> str | None:
    if find_spec("cupy") is None:
        return "CuPy is not installed; install calcarine's `cuda12` or `cuda13` extra"
    try:
        import cupy

        if cupy.cuda.runtime.getDeviceCount() > 0:
            return None
    except (ImportError, RuntimeError) as error:
        return f"CuPy cannot reach a GPU ({error})"
    return "CuPy finds no GPU"


def resolve_device(device: "str | Device") -> Device:
    """The device that "auto", "cpu" or "cuda" stands for."""
    if isinstance(device, Device):
        return device
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f'device must be "auto", "cpu" or "cuda", not {device!r}')
    if device == "cpu":
        return Device()
    obstacle = _why_no_cuda()
    if obstacle is None:
        return Cuda()
    if device == "cuda":
        raise InputError(f'device="cuda" was asked for, but {obstacle}. device="cpu" needs no GPU')
    return Device(automatic=True)


def to_host(values: Any) -> NDArray[Any]:
    """`values` as a NumPy array, wherever they are."""
    if isinstance(values, np.ndarray):
        return np.asarray(values)
    if array_api_compat.is_cupy_array(values):
        values = values.get()
    elif type(values).__module__.startswith("array_api_strict"):
        values = values.to_device(type(values.device)())
    return np.asarray(values)


def add_up(terms: Iterable[Array]) -> Array:
    """The sum of one or more arrays, on their device."""
    return functools.reduce(operator.add, terms)
