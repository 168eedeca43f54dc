"""The processor as a device, and what all devices have in common."""

import functools
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import array_api_compat
import numpy as np
from numpy.typing import NDArray

from streams.compute.devices.shelf import Shelf

Array: TypeAlias = NDArray[Any]
"""An array on any device. Only what the array API standard defines may be asked of it."""

_SAFE_SHARE = 0.8
# A card works on tiles of so small a share of its room that a dozen at once take an eighth.
_TILES_IN_ROOM, _LARGEST_TILE = 96, 2**27


@dataclass(frozen=True)
class Device:
    """An array namespace, and the way into and out of its memory. This one is the CPU.

    Any other is called a card.

    Attributes
    ----------
    automatic : Whether "auto" chose it, so that a network may run elsewhere.
    room : The bytes that a job may take on a card.
    shelf : What the job keeps there between its steps. See `streams.compute.resident`.
    """

    name: str = "cpu"
    automatic: bool = field(default=False, compare=False, repr=False, kw_only=True)
    room: int = field(default=0, compare=False, repr=False, kw_only=True)
    shelf: Shelf | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def xp(self) -> Any:
        return np

    @property
    def is_host(self) -> bool:
        return self.name == "cpu"

    def put(self, values: Any, dtype: Any = None) -> Array:
        """`values` on this device, as the NumPy `dtype` if one is given. May share memory."""
        return np.asarray(values if type(values) is np.ndarray else to_host(values), dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Zeros of a NumPy `dtype`, on this device."""
        return self.xp.zeros(shape, dtype=dtype if self.is_host else self.dtype(dtype))

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """As `zeros`, for an array that is about to be filled."""
        return np.empty(shape, dtype) if self.is_host else self.zeros(shape, dtype)

    def dtype(self, dtype: Any) -> Any:
        """A NumPy `dtype`, as this device's namespace knows it."""
        return getattr(self.xp, np.dtype(dtype).name)

    def inverses(self, matrices: Array) -> Array:
        """Of a stack of matrices, with no wait. A singular one gives values that are not finite."""
        xp = self.xp
        try:
            return xp.linalg.inv(matrices)
        except np.linalg.LinAlgError:
            if (count := matrices.shape[0]) == 1:
                return xp.full_like(matrices, xp.nan)
            return xp.concat([self.inverses(matrices[i : i + 1, ...]) for i in range(count)])

    def tile(self, cached: int) -> int:
        """How many numbers to work on at a time, where `cached` suit the processor's cache.

        A card idles between small operations, so it takes as many as its room allows.
        """
        return max(cached, min(self.room // (4 * _TILES_IN_ROOM), _LARGEST_TILE))

    def within(self, budget: int | None = None) -> Self:
        """With a safe share of a card's free memory as its `room`, or `budget` if that is less."""
        if self.is_host:
            return self
        room = int(_SAFE_SHARE * self.free_memory())
        return replace(self, room=room if budget is None else min(room, budget), shelf=None)

    @contextmanager
    def keeping(self, working: int = 0) -> Iterator[Self]:
        """This device with a `shelf`, in the room that tiles and `working` bytes leave.

        The arrays that are read meanwhile must not change. Afterwards the card holds none of them.
        """
        if self.is_host or self.shelf is not None:
            yield self
            return
        shelf = Shelf(self.room - self.room // 8 - working)
        try:
            yield replace(self, shelf=shelf)
        finally:
            shelf.clear()

    def for_any_thread(self) -> Self:
        """This device by a name that another thread can use: each has its own current card."""
        return self

    def free_memory(self) -> int:
        import psutil

        return int(psutil.virtual_memory().available)

    @contextmanager
    def checked(self) -> Iterator[None]:
        """A scope in which a failed factorisation raises NumPy's LinAlgError."""
        yield


HOST = Device()


def is_device_array(values: Any) -> bool:
    """Whether `values` are a CuPy array or a torch tensor."""
    if isinstance(values, np.ndarray):
        return False
    return bool(array_api_compat.is_cupy_array(values) or array_api_compat.is_torch_array(values))


def is_on_card(values: Any) -> bool:
    """Whether they are, and do not lie in the host's memory."""
    return is_device_array(values) and str(values.device) != "cpu"


def dtype_of(array: Any) -> np.dtype[Any]:
    """The NumPy type of an array on any device. bfloat16, which NumPy lacks, counts as float32."""
    if isinstance(array.dtype, np.dtype):
        return array.dtype
    return np.dtype(str(array.dtype).rpartition(".")[2].replace("bfloat16", "float32"))


def to_host(values: Any) -> NDArray[Any]:
    """`values` as a NumPy array, wherever they are."""
    if isinstance(values, np.ndarray):
        return np.asarray(values)
    if array_api_compat.is_cupy_array(values):
        values = values.get()
    elif array_api_compat.is_torch_array(values):
        values = values.float() if "bfloat16" in str(values.dtype) else values
        values = values.numpy(force=True)
    elif type(values).__module__.startswith("array_api_strict"):
        values = values.to_device(type(values.device)())
    return np.asarray(values)


def like(given: Any, values: Any) -> Any:
    """`values` as a CuPy array or a tensor, beside `given`, if that is one. Otherwise NumPy's."""
    if not is_device_array(given):
        return to_host(values)
    xp = array_api_compat.array_namespace(given)
    same = type(values) is type(given)
    return xp.asarray(values if same else to_host(values), device=given.device)


def rows_of(array: Array, rows: NDArray[np.integer], device: Device = HOST) -> Array:
    """`array[rows]` for ascending `rows`, with no copy if that is all of them."""
    return array if len(rows) == array.shape[0] else device.xp.take(array, device.put(rows), axis=0)


def with_rows(array: Array, rows: NDArray[np.integer], values: Array, device: Device) -> Array:
    """`array`, which may be overwritten, with `values` in its `rows`."""
    if device.is_host:
        array[rows] = values
        return array
    # The standard has no assignment by indices.
    source = np.arange(array.shape[0])
    source[rows] = array.shape[0] + np.arange(len(rows))
    return device.xp.take(device.xp.concat([array, values]), device.put(source), axis=0)


def add_up(terms: Iterable[Array]) -> Array:
    """The sum of one or more arrays, on their device."""
    return functools.reduce(operator.add, terms)
