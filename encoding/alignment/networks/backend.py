"""torch, which is optional, and the way from our frames and devices to its own."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Device, Torch, check_device_name, dtype_of
from streams.errors import InputError, import_extra

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
else:
    torch = import_extra("torch", "torch", "Working with networks")
    Tensor, nn = torch.Tensor, torch.nn

__all__ = ["Tensor", "nn", "torch"]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
USUAL_ROWS = 224
"""Larger frames are scaled down to this unless a size is given."""


def torch_device(device: str | Device) -> "torch.device":
    """Where a network runs. torch needs no CuPy to reach a card, and only "auto" does without."""
    if isinstance(device, Device):
        automatic, name = device.automatic, device.name
    else:
        name = check_device_name(device)
        automatic = name == "auto"
    place = name.removeprefix("torch:")
    if not place.startswith("cuda"):
        place = "cuda" if automatic else "cpu"
    chosen = Torch(f"torch:{place}")
    if (obstacle := chosen.obstacle()) is None:
        chosen.take_from_cupy()
    elif not automatic:
        raise InputError(
            f'device="{name}" was asked for, but a network runs on torch, and {obstacle}. '
            'device="cpu" needs no GPU'
        )
    return torch.device("cpu" if obstacle else place)


def release(device: "torch.device") -> None:
    """Hand back the GPU memory that torch keeps for reuse, as CuPy cannot take it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def require_module(network: Any) -> None:
    if not isinstance(network, nn.Module):
        raise InputError(
            f"expected a torch module, not a {type(network).__name__}; "
            "open a named network with load_network"
        )


def as_input(frames: NDArray[Any] | Tensor, device: "torch.device | str" = "cpu") -> Tensor:
    """(n, rows, columns[, planes]) frames, uint8 or from 0 to 1, as RGB NCHW floats from 0 to 1.

    Colour stays last in memory, which is the order that convolutions are fastest in.
    """
    levels = dtype_of(frames) == np.uint8
    if not isinstance(frames, Tensor):
        frames = torch.from_numpy(np.array(frames, None if levels else np.float32))
    images = frames.to(device).reshape(*frames.shape[:3], -1).expand(-1, -1, -1, 3).contiguous()
    return (images / 255 if levels else images.float()).permute(0, 3, 1, 2)


def copied(network: nn.Module) -> nn.Module:
    """A copy that shares nothing with `network`, and has no gradients."""
    if isinstance(network, nn.DataParallel):
        raise InputError("the network is wrapped in DataParallel; give its `module` instead")
    # weight_norm, pruning and hooks that keep activations leave results of a pass on a module.
    results = [
        value
        for module in network.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    ]
    try:
        duplicate = copy.deepcopy(network, {id(each): each.detach().clone() for each in results})
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"the {type(network).__name__} cannot be copied ({str(error).split('.')[0]}); "
            "remove what it holds besides its layers and weights"
        ) from error
    duplicate.zero_grad()
    return duplicate


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """A scope without dropout or batch statistics, after which each part is as it was."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


class Normalise(nn.Module):
    """(images - mean) / std for each colour. It adds nothing to a state dict."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any = IMAGENET_MEAN, std: Any = IMAGENET_STD) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            tensor = torch.tensor(values, dtype=torch.float32).reshape(-1, 1, 1)
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std
