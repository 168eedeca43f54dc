"""Frames through a network in batches, with the next ones decoded meanwhile.

torch is imported only once a network is opened, as every feature module loads with a saved model.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.seen import refuse_aligned
from encoding.features.framewise import FramewiseSource
from encoding.features.network.pooling import PooledLayer, Pooling
from streams.channels import Columns
from streams.compute.devices import Device
from streams.errors import InputError
from streams.frames import resize
from streams.sources import spans
from streams.storage.fingerprints import code_fingerprint
from streams.stream import Stream

if TYPE_CHECKING:
    from encoding.alignment.networks.opened import OpenedNetwork

# A batch's activations should stay in the processor's cache, whereas a GPU wants much at once.
_HOST_BATCH_PIXELS, _DEVICE_BATCH_PIXELS = 2**18, 2**23
_BATCHES_A_READ = 8
UNLESS_SHARED = "or use Network(..., shared_images=True) if it need not be"


class NetworkSource(FramewiseSource):
    """(frames, columns): the pooled layers side by side."""

    def __init__(
        self,
        stream: Stream,
        size: tuple[int, int],
        opened: "OpenedNetwork",
        layers: tuple[str, ...],
        pooling: Pooling,
        device: str | Device,
        shared_images: bool,
    ) -> None:
        from encoding.alignment.networks.backend import torch_device

        torch_device(device)  # a wrong one fails here, and not at the first read
        self.opened, self.layers, self.asked = opened, layers, device
        self.frames, self.shared_images = stream, shared_images
        shapes, build = opened.trace(layers, size)
        self.pooled = [
            PooledLayer(*each, size, pooling) for each in zip(layers, shapes, strict=True)
        ]
        tables = [layer.describe() for layer in self.pooled]
        self.columns = Columns.of(**{k: np.concatenate([t[k] for t in tables]) for k in tables[0]})
        code = code_fingerprint("encoding/alignment")
        recipe = ("network", opened.digest, build, code, layers, size, vars(pooling))
        super().__init__(stream, size, self._features, len(self.columns), recipe, Device())

    @property
    def place(self) -> Any:
        """Found anew where it is read, as a cluster's workers may have GPUs that we lack."""
        from encoding.alignment.networks.backend import torch_device

        return torch_device(self.asked)

    def refuse_seen(self, first: int, last: int) -> None:
        """Called before these samples are compared with anything, as by `cka`."""
        if not self.shared_images:
            seen = self.opened.seen_in(self.frames[first:last])
            refuse_aligned(seen, self.name, f"leave them out, {UNLESS_SHARED}")

    def read(self, start: int, stop: int) -> NDArray[Any]:
        from encoding.alignment.networks.backend import release

        values = np.empty((stop - start, self.shape[1]), self.dtype)
        pixels = _HOST_BATCH_PIXELS if self.place.type == "cpu" else _DEVICE_BATCH_PIXELS
        batch = max(1, pixels // math.prod(self.size))
        for first, frames in self._decoded(start, stop, batch):
            out = values[first - start :]
            for a, b in spans(0, len(frames), batch):
                self._compute(frames[a:b], out[a:b], first + a)
        release(self.place)
        return values

    def _decoded(self, start: int, stop: int, batch: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """Pieces of frames at the working size, each read while the one before is in use."""

        def decode(first: int, last: int) -> tuple[int, NDArray[Any]]:
            pieces = spans(first, last, self.parent.block)
            return first, np.concatenate([resize(self.parent.read(*p), self.size) for p in pieces])

        # The network waits idle while the first piece is decoded, so that piece is short.
        edge = min(start + batch, stop)
        ready = decode(start, edge)
        with ThreadPoolExecutor(1) as decoder:
            for span in spans(edge, stop, _BATCHES_A_READ * batch):
                coming = decoder.submit(decode, *span)
                yield ready
                ready = coming.result()
        yield ready

    def _features(self, frames: NDArray[Any]) -> NDArray[Any]:
        from encoding.alignment.networks.backend import as_input, torch

        # Colour frames have had this check already.
        if frames.ndim == 3 and frames.dtype != np.uint8 and np.abs(frames - 0.5).max() > 1:
            raise InputError(
                f"{self.name} has grey levels from {frames.min():g} to {frames.max():g}; "
                "give a network uint8, or floats from 0 to 1"
            )
        with torch.no_grad():
            place = self.place
            found = self.opened.reader(self.layers, place.type)(as_input(frames, place))
            return torch.cat([layer(found[layer.name]) for layer in self.pooled], 1).cpu().numpy()
