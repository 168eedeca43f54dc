"""A CUDA or ROCm card, or the processor, through torch."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

import array_api_compat
import numpy as np

from streams.compute.devices.base import Array, Device, to_host


@dataclass(frozen=True)
class Torch(Device):
    """Named "torch:" and then as torch names it, which is "cuda" for a ROCm card too."""

    name: str = "torch:cuda"

    @property
    def place(self) -> str:
        return self.name.partition(":")[2]

    @property
    def xp(self) -> Any:
        import array_api_compat.torch

        return array_api_compat.torch

    def put(self, values: Any, dtype: Any = None) -> Array:
        xp = self.xp
        if array_api_compat.is_cupy_array(values) and self.place != "cpu":
            values = xp.from_dlpack(values.copy() if min(values.strides, default=0) < 0 else values)
        elif not array_api_compat.is_torch_array(values):
            values = to_host(values)
            # The narrower of the two types crosses the bus.
            narrow = dtype is not None and np.dtype(dtype).itemsize <= values.itemsize
            values = np.asarray(values, np.dtype(dtype if narrow else values.dtype).name)
            uneven = any(step < 0 or step % values.itemsize for step in values.strides)
            if uneven or not values.flags.writeable:
                values = values.copy()  # a tensor cannot be read-only, reversed or a packed field
            values = xp.from_numpy(values)
        return values.detach().to(self.place, None if dtype is None else self.dtype(dtype))

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self.place)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype=self.dtype(dtype), device=self.place)

    def inverses(self, matrices: Array) -> Array:
        inverses, failed = self.xp.linalg.inv_ex(matrices)
        return inverses.masked_fill((failed != 0)[:, None, None], np.nan)

    @contextmanager
    def keeping(self, working: int = 0) -> Iterator[Self]:
        with self._full_precision(), super().keeping(working) as device:
            yield device

    def for_any_thread(self) -> Self:
        if self.place != "cuda":
            return self
        return replace(self, name=f"torch:cuda:{self.xp.cuda.current_device()}")

    def free_memory(self) -> int:
        if self.place == "cpu":
            return super().free_memory()
        self.take_from_cupy()
        cuda, place = self.xp.cuda, self.place
        unused = cuda.memory_reserved(place) - cuda.memory_allocated(place)
        return int(cuda.mem_get_info(place)[0] + unused)

    @contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except self.xp.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(str(error)) from error

    def obstacle(self) -> str | None:
        """Why this device cannot be used, if it cannot."""
        if find_spec("torch") is None:
            return "torch is not installed"
        if self.place == "cpu":
            return None
        count = self.xp.cuda.device_count() if self.xp.cuda.is_available() else 0
        if int(self.place.partition(":")[2] or 0) >= count:
            return f"torch finds {count} GPU{'s' * (count > 1)}" if count else "torch finds no GPU"
        return _failure(self)

    @contextmanager
    def _full_precision(self) -> Iterator[None]:
        """Under a caller's autocast or TF32, a job's products would keep two or three digits."""
        torch, kind = sys.modules.get("torch"), self.place.partition(":")[0]
        with ExitStack() as stack:
            if torch is not None:
                stack.enter_context(torch.autocast(kind, enabled=False))
                matmul = torch.backends.cuda.matmul
                # torch 2.9 added the first setting, and refuses to read the second after its use.
                precision = getattr(matmul, "fp32_precision", None)
                coarse = matmul.allow_tf32 if precision is None else precision == "tf32"
                if coarse and kind == "cuda":
                    matmul.allow_tf32 = False
                    stack.callback(setattr, matmul, "allow_tf32", True)
            yield

    def take_from_cupy(self) -> None:
        """Have CuPy hand back the memory that it keeps for reuse, as torch cannot take it."""
        if self.place != "cpu" and (cupy := sys.modules.get("cupy")) is not None:
            with suppress(RuntimeError):  # it may be unable to reach the card
                cupy.get_default_memory_pool().free_all_blocks()


@functools.cache
def _failure(device: Torch) -> str | None:
    """torch also finds a card that it has no kernels for, or that another process has taken."""
    try:
        matrix = device.put(np.eye(2, dtype=np.float32)) + 1
        to_host(matrix @ matrix)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        return f"torch cannot use its GPU ({cause})"
    return None
