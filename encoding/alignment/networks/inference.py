"""Running a network over test images, in batches, leaving it as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.backend import (
    Tensor,
    as_input,
    copied,
    evaluating,
    nn,
    require_module,
    torch,
    torch_device,
)
from encoding.alignment.networks.images import check_range, image_stream
from encoding.alignment.networks.layers import LayerReader
from encoding.alignment.networks.seen import require_unseen
from streams.compute.devices import Device
from streams.errors import InputError
from streams.sources import spans
from streams.stream import Stream

# 32 images of 224 x 224, whose gradients through CORnet-S take about 3 GB.
_BATCH_PIXELS = 32 * 224**2


def batches(
    images: Stream, device: "torch.device", batch_size: int | None
) -> Iterator[tuple[slice, Tensor]]:
    """Each batch's place, and its NCHW images from 0 to 1."""
    if batch_size is None:
        pixels = _BATCH_PIXELS // (4 if device.type == "cpu" else 1)
        batch_size = max(1, pixels // (images.shape[1] * images.shape[2]))
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")
    for first, last in spans(0, len(images), batch_size):
        frames = images.read(first, last)
        check_range(frames, images.name)
        yield slice(first, last), as_input(frames, device)


@contextmanager
def running(network: nn.Module, device: str | Device) -> Iterator[tuple[nn.Module, "torch.device"]]:
    """The network in evaluation mode on the device; a copy of it, if it lives on another."""
    require_module(network)
    place = torch_device(device)
    homes = {tensor.device for tensor in (*network.parameters(), *network.buffers())}
    if [home.type for home in homes] == [place.type] and (place.index is None or place in homes):
        (place,) = homes  # which of several GPUs
    elif homes:
        network = copied(network).to(place)
    with evaluating(network), _full_precision():
        yield network, place


@contextmanager
def _full_precision() -> Iterator[None]:
    """By default a GPU rounds a convolution's input to 11 bits, which hides a weak attack."""
    cudnn: Any = torch.backends.cudnn
    newer = hasattr(cudnn, "conv")  # from torch 2.9
    owner = cudnn.conv if newer else cudnn
    name, exact = ("fp32_precision", "ieee") if newer else ("allow_tf32", False)
    before = getattr(owner, name)
    setattr(owner, name, exact)
    try:
        yield
    finally:
        setattr(owner, name, before)


def activations(
    network: nn.Module,
    layers: str | Sequence[str],
    images: Any,
    *,
    shared_images: bool = False,
    device: str | Device = "auto",
    batch_size: int | None = None,
) -> Any:
    """A layer's activations as (images, units), or a dict of them for a list of layers.

    Images are uint8, or floats from 0 to 1, as (images, rows, columns[, 3]). Those that the
    network was aligned on are refused unless `shared_images`, as an array that is scored later
    cannot say where it came from.
    """
    require_module(network)
    stream = image_stream(images)
    if not shared_images:
        require_unseen(network, stream, "this call")
    found: dict[str, NDArray[np.float32]] = {}
    with running(network, device) as (module, place), torch.no_grad():
        reader = LayerReader(module, layers)
        for rows, batch in batches(stream, place, batch_size):
            for name, values in reader(batch).items():
                if name not in found:
                    found[name] = np.empty((len(stream), values[0].numel()), np.float32)
                found[name][rows] = values.reshape(len(batch), -1).float().cpu().numpy()
    return found[layers] if isinstance(layers, str) else found
