"""Frames through a network in batches, with the next ones decoded meanwhile.

torch is imported only once a network is opened, as every feature module loads with a saved model.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.seen import refuse_aligned
from encoding.features.framewise import FramewiseSource
from encoding.features.network.pooling import PooledLayer, Pooling, Tensor
from streams.channels import Columns
from streams.compute.devices import HOST, Array, Device, Torch, dtype_of, to_host
from streams.compute.sources import block_on, blocks_on
from streams.compute.threads import read_ahead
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
        super().__init__(stream, size, self._features, len(self.columns), recipe, HOST)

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

        values, place = np.empty((stop - start, self.shape[1]), self.dtype), self.place
        pixels = _HOST_BATCH_PIXELS if place.type == "cpu" else _DEVICE_BATCH_PIXELS
        batch = max(1, pixels // math.prod(self.size))
        # Frames are scaled where the network runs, unless Pillow can do it.
        by_torch = place.type != "cpu" or getattr(self.asked, "name", self.asked) == "torch:cpu"
        device = Torch(f"torch:{place}").within().for_any_thread() if by_torch else HOST
        for first, frames in self._decoded(start, stop, batch, device):
            out = values[first - start :]
            for a, b in spans(0, len(frames), batch):
                out[a:b] = to_host(self._of(frames[a:b], device))
                self._check_finite(np.isfinite(out[a:b]).all(axis=1), first + a)
        release(place)
        return values

    def _decoded(
        self, start: int, stop: int, batch: int, device: Device
    ) -> Iterator[tuple[int, Array]]:
        """Pieces of frames at the working size, each read while the one before is in use."""

        def decode(first: int, last: int) -> tuple[int, Array]:
            blocks = spans(first, last, block_on(device, self.parent))
            stored = blocks_on(device, self.parent, blocks, self.given_as)
            return first, device.xp.concat([resize(each, self.size, device) for each in stored])

        # The network waits idle while the first piece is decoded, so that piece is short.
        edge = min(start + batch, stop)
        rest = spans(edge, stop, batch * (_BATCHES_A_READ if device.is_host else 1))
        return read_ahead(partial(decode, *span) for span in [(start, edge), *rest])

    def gradient(self, weights: NDArray[Any]) -> NDArray[np.float32] | None:
        """Of `weights` · features, at each pixel of the first frame. None if torch has none."""
        from encoding.alignment.networks.backend import as_input, torch

        frame, place = self.frames.read(0, 1), self.place
        with torch.enable_grad():
            image = as_input(resize(frame, self.size), place).requires_grad_()
            # A copy, as a network may change its input in place.
            features = self._activations(image.clone())[0]
            if not features.requires_grad:
                return None
            (slope,) = torch.autograd.grad(features @ features.new_tensor(weights), image)
        values = slope.permute(0, 2, 3, 1).cpu().numpy()
        values = values if frame.shape[3:] == (3,) else values.sum(axis=3)
        # Scaling back stands for the transpose of scaling, but for a factor.
        return np.asarray(resize(values, frame.shape[1:3])[0])

    def _activations(self, images: Tensor) -> Tensor:
        from encoding.alignment.networks.backend import torch

        found = self.opened.reader(self.layers, str(self.place))(images)
        return torch.cat([layer(found[layer.name]) for layer in self.pooled], 1)

    def _features(self, frames: Array, device: Device) -> Array:
        from encoding.alignment.networks.backend import as_input, torch

        # Colour frames have had this check already.
        if frames.ndim == 3 and dtype_of(frames) != np.uint8 and abs(frames - 0.5).max() > 1:
            raise InputError(
                f"{self.name} has grey levels from {frames.min():g} to {frames.max():g}; "
                "give a network uint8, or floats from 0 to 1"
            )
        with torch.no_grad():
            return device.put(self._activations(as_input(frames, self.place)))
