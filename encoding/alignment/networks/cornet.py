"""CORnet-S (Kubilius et al. 2019), written from its published description."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from encoding.alignment.networks.backend import Normalise, Tensor, nn, torch
from streams.errors import InputError
from streams.storage.files import PathLike, existing

_EXPANSION = 4


class RecurrentArea(nn.Module):
    """A bottleneck block run `steps` times, with shared convolutions and a batch norm a step."""

    def __init__(self, inputs: int, channels: int, steps: int) -> None:
        super().__init__()
        wide, self.steps = _EXPANSION * channels, steps
        self.conv_input = nn.Conv2d(inputs, channels, 1, bias=False)
        self.skip = nn.Conv2d(channels, channels, 1, stride=2, bias=False)
        self.norm_skip = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, wide, 1, bias=False)
        self.conv2 = nn.Conv2d(wide, wide, 3, padding=1, bias=False)
        self.conv3 = nn.Conv2d(wide, channels, 1, bias=False)
        self.each_step = nn.Identity()  # where the state of one time step is read
        for step in range(steps):
            for place, width in enumerate((wide, wide, channels), 1):
                self.add_module(f"norm{place}_{step}", nn.BatchNorm2d(width))

    def forward(self, inputs: Tensor) -> Tensor:
        state: Tensor = self.conv_input(inputs)
        for step in range(self.steps):
            first, second, third = (self.get_submodule(f"norm{k}_{step}") for k in (1, 2, 3))
            shortcut = state if step else self.norm_skip(self.skip(state))
            state = first(self.conv1(state)).relu_()
            state = nn.functional.conv2d(state, self.conv2.weight, None, 1 if step else 2, 1)
            state = third(self.conv3(second(state).relu_()))
            state = self.each_step((state + shortcut).relu_())
        return state


class CORnetS(nn.Module):
    """CORnet-S with random weights: RGB NCHW images from 0 to 1 in, logits out.

    Its areas are V1, V2, V4 and IT, and the layer "IT@0" is IT at its first time step. The state
    dict has the names and shapes of the authors' checkpoint, which `from_checkpoint` opens.
    """

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.V1 = _in_turn(
            conv1=nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False),
            norm1=nn.BatchNorm2d(64),
            relu1=nn.ReLU(),
            pool=nn.MaxPool2d(3, stride=2, padding=1),
            conv2=nn.Conv2d(64, 64, 3, padding=1, bias=False),
            norm2=nn.BatchNorm2d(64),
            relu2=nn.ReLU(),
        )
        self.V2 = RecurrentArea(64, 128, steps=2)
        self.V4 = RecurrentArea(128, 256, steps=4)
        self.IT = RecurrentArea(256, 512, steps=2)
        self.decoder = _in_turn(
            avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), linear=nn.Linear(512, classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.decoder(self.IT(self.V4(self.V2(self.V1(self.normalise(images))))))
        return logits

    @classmethod
    def from_checkpoint(cls, path: PathLike) -> Self:
        """The network in the authors' `cornet_s-1d3f7974.pth`. Only tensors are read from it."""
        file = existing(path, "checkpoint")
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
            raise InputError(
                f"{file} is damaged, or holds more than tensors and plain data, and so was not "
                "opened; fetch CORnet-S's checkpoint again"
            ) from error
        weights = stored.get("state_dict", stored) if isinstance(stored, Mapping) else None
        if not isinstance(weights, Mapping):
            raise InputError(f"{file} holds no state dict; give CORnet-S's checkpoint")
        plain = {str(k).removeprefix("module."): weights[k] for k in weights}
        return cornet_from_weights(cls, plain, file)


N = TypeVar("N", bound=CORnetS)


def cornet_from_weights(kind: type[N], weights: Mapping[str, Any], where: PathLike) -> N:
    network = kind(len(weights.get("decoder.linear.bias", range(1000))))
    set_weights(network, weights, where)
    return network.eval()


def set_weights(network: nn.Module, weights: Mapping[str, Any], where: PathLike) -> None:
    """Give `network` these weights, which must be all of its own and no others."""
    # Older checkpoints do not count batches.
    wanted, given = (
        {k: tuple(getattr(v, "shape", ())) for k, v in each.items() if "num_batches" not in k}
        for each in (network.state_dict(), weights)
    )
    if odd := [key for key in wanted | given if wanted.get(key) != given.get(key)]:
        raise InputError(
            f"{where} does not hold the weights of a {type(network).__name__}: {len(odd)} differ, "
            f"such as {odd[0]}, which is {given.get(odd[0], 'missing')} there and "
            f"{wanted.get(odd[0], 'missing')} in the network"
        )
    network.load_state_dict(weights, strict=False)


def _in_turn(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(parts))
