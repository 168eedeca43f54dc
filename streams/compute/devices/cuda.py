"""An NVIDIA card, through CuPy."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, Self

import array_api_compat
import numpy as np

from streams.compute.devices.base import Array, Device, to_host

_EXTRA = "calcarine's `cuda12` or `cuda13` extra"


@dataclass(frozen=True)
class Cuda(Device):
    """The thread's current card as "cuda". "cuda:1" makes that card the current one."""

    name: str = "cuda"

    def _cupy(self) -> Any:
        import cupy

        index = self.name.partition(":")[2]
        if index and cupy.cuda.Device().id != int(index):
            cupy.cuda.Device(int(index)).use()
        return cupy

    @property
    def xp(self) -> Any:
        return _namespace(self._cupy())

    def put(self, values: Any, dtype: Any = None) -> Array:
        cupy = self._cupy()
        if array_api_compat.is_torch_array(values) and values.is_cuda:
            values = values.detach()
            values = cupy.from_dlpack(values.float() if "bfloat16" in str(values.dtype) else values)
        elif not array_api_compat.is_cupy_array(values):
            values = to_host(values)
            # The narrower of the two types crosses the bus.
            if dtype is not None and values.itemsize < np.dtype(dtype).itemsize:
                values = cupy.asarray(values)
        return cupy.asarray(values, dtype=dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self._cupy().empty(shape, dtype)

    def inverses(self, matrices: Array) -> Array:
        return self.xp.linalg.inv(matrices)

    def for_any_thread(self) -> Self:
        return replace(self, name=f"cuda:{self._cupy().cuda.Device().id}")

    def free_memory(self) -> int:
        cupy = self._cupy()
        return int(cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    @contextmanager
    def checked(self) -> Iterator[None]:
        import cupyx

        # CuPy ignores cuSOLVER's status unless each thread asks for it.
        with cupyx.errstate(linalg="raise"):
            yield

    def obstacle(self) -> str | None:
        """Why this card cannot be used, if it cannot."""
        if find_spec("cupy") is None:
            return f"CuPy is not installed; install {_EXTRA}"
        try:
            import cupy

            count = cupy.cuda.runtime.getDeviceCount()
        except (ImportError, RuntimeError, AttributeError) as error:
            return f"CuPy cannot reach a GPU ({error})"
        if int(self.name.partition(":")[2] or 0) >= count:
            return f"CuPy finds {count} GPU{'s' * (count > 1)}" if count else "CuPy finds no GPU"
        if int(cupy.__version__.partition(".")[0]) < 14:
            return f"CuPy {cupy.__version__} is older than 14; install {_EXTRA}"
        return _missing_library(self._cupy())


@functools.cache
def _missing_library(cupy: Any) -> str | None:
    """CuPy loads NVRTC, cuBLAS and cuSOLVER only when they are first used."""
    try:
        matrix = cupy.asarray(np.eye(2, dtype=np.float32)) + 1
        cupy.linalg.eigh(matrix @ matrix)[0].get()
    except Exception as error:  # each library, and each version, fails in a way of its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"CuPy cannot use CUDA's libraries ({cause}); {_EXTRA} installs them"
    return None


@functools.cache
def _namespace(cupy: Any) -> Any:
    import array_api_compat.cupy as standard

    def vecdot(left: Array, right: Array, /, *, axis: int = -1) -> Array:
        # The wrapper's own is a batch of 1 x n x 1 matrix products, which cuBLAS runs slowly.
        return cupy.sum(left * right, axis=axis)

    def clip(values: Array, /, min: Any = None, max: Any = None) -> Array:
        # The wrapper's own indexes by flags, and so waits.
        return cupy.clip(values, min, max)

    def reshape(values: Array, /, shape: tuple[int, ...]) -> Array:
        # The wrapper's own is three calls deep, which tells in a loop of small operations.
        return values.reshape(shape)

    return SimpleNamespace(**{**vars(standard), "vecdot": vecdot, "clip": clip, "reshape": reshape})
