"""Sources that are computed on a device: samples go up once, and only the results come down."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Array, Device, is_on_card, to_host
from streams.compute.threads import core_count, read_ahead
from streams.sources import ArraySource, DerivedSource, SlicedSource, Source, gather

_CACHED_VALUES = 2**20
# One core copies to a card at a fraction of the bus's speed.
_MOST_UPLOADS = 4


class DeviceSource(DerivedSource):
    """(samples, `width`) float32 values, which `device` computes from a parent's."""

    def __init__(
        self, parent: Source, length: int, width: int, recipe: Any, device: Device
    ) -> None:
        super().__init__(parent, (length, width), np.float32, recipe)
        self.device = device

    @abstractmethod
    def compute(self, start: int, stop: int, device: Device) -> Array:
        """Samples [start, stop), left on `device`, whose shelf keeps what is `fetch`ed."""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        most = stop - start if self.device.is_host else job_length(self.shape[1], self.device)
        with self.device.keeping() as device:
            return gather(lambda a, b: to_host(self.compute(a, b, device)), start, stop, most)


def job_length(values_a_sample: int, device: Device) -> int:
    """How many samples to work on at once."""
    return max(1, device.tile(_CACHED_VALUES) // values_a_sample)


def card_array(source: Source) -> Any:
    """The CuPy array or the tensor on a card that `source` wraps, or None if it wraps none."""
    if isinstance(source, SlicedSource):
        whole = card_array(source.parent)
        return None if whole is None else whole[source.first : source.first + source.shape[0]]
    return source.array if isinstance(source, ArraySource) and is_on_card(source.array) else None


def block_on(device: Device, source: Source) -> int:
    """How many of a source's samples `device` should be given at a time."""
    if device.is_host:
        return source.block
    tile = job_length(math.prod(source.shape[1:]), device)
    return min(tile, source.block) if card_array(source) is None else tile


def blocks_on(
    device: Device, source: Source, blocks: Iterable[tuple[int, int]], dtype: Any
) -> Iterator[Array]:
    """Each [start, stop) of `source`. A card gets them as `dtype`, ahead of their use."""
    if device.is_host:
        return (source.read(*block) for block in blocks)
    if (array := card_array(source)) is not None:
        return (device.put(array[start:stop], dtype) for start, stop in blocks)
    card = device.for_any_thread()

    def upload(start: int, stop: int) -> Array:
        return card.put(source.read(start, stop), dtype)

    threads = min(_MOST_UPLOADS, core_count()) if _is_in_memory(source) else 1
    return read_ahead((partial(upload, *block) for block in blocks), threads)


def _is_in_memory(source: Source) -> bool:
    if isinstance(source, SlicedSource):
        return _is_in_memory(source.parent)
    return isinstance(source, ArraySource) and isinstance(source.array, np.ndarray)
