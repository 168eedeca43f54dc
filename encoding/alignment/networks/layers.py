"""Reading named layers of a torch module, without running the layers after them."""

import difflib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from encoding.alignment.networks.backend import Tensor, evaluating, nn, require_module, torch
from streams.errors import InputError

OUTPUT = "output"
"""The name of what the whole network returns, unless one of its top parts has that name."""


class _Finished(BaseException):
    """Ends a forward pass. Not an Exception, so that no network's own handler catches it."""


class LayerReader:
    """Called with NCHW images, it returns each layer's activations by name, with their gradients.

    A layer's name is one from `network.named_modules()`, or an ending of just one of them, such
    as "stages.2"; "output" is what the network returns. A layer that runs several times needs a
    time step, counted from 0: "IT@0". The network's mode and device are left to the caller.
    """

    def __init__(self, network: nn.Module, layers: str | Sequence[str]) -> None:
        require_module(network)
        if isinstance(network, torch.jit.ScriptModule):
            raise InputError(
                "the layers of a TorchScript module cannot be read; give the module that it was "
                "made from"
            )
        self.network = network
        self.layers = (layers,) if isinstance(layers, str) else tuple(layers)
        self._places = {name: find_layer(network, name) for name in self.layers}
        self._checked, self._plain_order = False, any(map(_needs_plain_order, network.modules()))

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        if not self._checked:
            self._check(images[:1])
        found: dict[str, Tensor] = {}
        calls: Counter[str] = Counter()

        def keep(name: str, output: Any) -> None:
            calls[name] += 1
            if calls[name] - 1 != (self._places[name][1] or 0):
                return
            found[name] = _activations(name, output, len(images))
            if len(found) == len(self._places):
                raise _Finished
            found[name] = found[name].clone()  # a later ReLU or sum may work in place

        with self._watching(keep), suppress(_Finished):
            self.network(images.contiguous() if self._plain_order else images)
        return {name: found[name] for name in self.layers}

    def _check(self, image: Tensor) -> None:
        """One whole pass, to count how often each layer runs."""
        calls: Counter[str] = Counter()
        counting = self._watching(lambda name, _: calls.update([name]))
        with counting, evaluating(self.network), torch.no_grad():
            try:
                try:
                    self.network(image.clone())
                except RuntimeError:  # `view` fails on tensors whose colour is last in memory
                    calls.clear()
                    self._plain_order = True
                    self.network(image.clone(memory_format=torch.contiguous_format))
            except (TypeError, NotImplementedError) as error:
                raise InputError(
                    f"the network cannot be called with images alone ({error}); wrap it in a "
                    "module whose forward takes one NCHW tensor"
                ) from error
            except (RuntimeError, ValueError, AssertionError) as error:
                raise InputError(
                    f"the network cannot take RGB images of {image.shape[2]} x {image.shape[3]} "
                    f"pixels ({error}); give it the size that it was made for"
                ) from error
        for name, (_, step) in self._places.items():
            count, bare = calls[name], name.partition("@")[0]
            if not count:
                raise InputError(f"the layer {name!r} never runs; name one of its parts instead")
            if count > 1 if step is None else step >= count:
                raise InputError(
                    f"the layer {bare!r} runs {count} time{'s' * (count > 1)} for each image; "
                    f"choose a time step from '{bare}@0' to '{bare}@{count - 1}'"
                )
        self._checked = True

    @contextmanager
    def _watching(self, watch: Callable[[str, Any], None]) -> Iterator[None]:
        thread = threading.get_ident()

        def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread:  # others may be running the same network
                watch(name, output)

        with ExitStack() as hooks:
            for name, (module, _) in self._places.items():
                hooks.enter_context(module.register_forward_hook(partial(hook, name)))
            yield


def find_layer(network: nn.Module, layer: str) -> tuple[nn.Module, int | None]:
    """The module that `layer` names, and the time step if it gives one."""
    name, at, step = layer.partition("@") if isinstance(layer, str) else ("", "", "")
    if not name or (at and not step.isdecimal()):
        raise InputError(
            f"a layer is a name such as 'IT', or 'IT@0' for a time step, not {layer!r}"
        )
    modules = {OUTPUT: network, **dict(network.named_modules(remove_duplicate=False))}
    matches = [name] if name in modules else [key for key in modules if key.endswith(f".{name}")]
    if len(matches) > 1:
        raise InputError(f"{len(matches)} layers end in {name!r}, such as {matches[:3]}; name one")
    if not matches:
        near = difflib.get_close_matches(name, modules, 3, 0.7)
        raise InputError(
            f"the network has no layer {name!r}; its main ones are {main_layers(network)}"
            + (f", and the nearest names are {near}" if near else "")
        )
    module = modules[matches[0]]
    return (getattr(module, "each_step", module), int(step)) if at else (module, None)


def preset_layer(network: nn.Module, layer: str, preset: str | None) -> str:
    """The paper's preset takes a recurrent area at its first time step, unless one is named."""
    recurrent = hasattr(find_layer(network, layer)[0], "each_step")
    return f"{layer}@0" if preset and recurrent and "@" not in layer else layer


def main_layers(network: nn.Module) -> list[str]:
    """The names of a network's stages or blocks, from first to last."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    def open_up(prefix: str, module: nn.Module) -> list[str]:
        parts = {prefix + name: part for name, part in module.named_children() if size(part)}
        names = []
        for name, part in parts.items():
            # Wrappers hold nearly all the weights, and lists of blocks never run themselves.
            wrapper = size(part) > 0.8 * size(network) and any(map(size, part.children()))
            opened = wrapper or isinstance(part, nn.ModuleList | nn.ModuleDict)
            names += open_up(f"{name}.", part) if opened else [name]
        return names

    return open_up("", network) or [OUTPUT]


def _needs_plain_order(module: nn.Module) -> bool:
    """With colour last, torch 2.13's gradient of such a convolution corrupts the CPU's heap."""
    if not isinstance(module, nn.Conv2d) or module.kernel_size != (1, 1):
        return False
    return module.stride != (1, 1) and module.in_channels % 16 != 0


def _activations(name: str, output: Any, images: int) -> Tensor:
    """The first tensor that a layer returns: attention blocks, for one, add their weights."""
    while isinstance(output, Mapping | tuple | list) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    if not isinstance(output, Tensor) or output.shape[:1] != (images,):
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"the layer {name!r} returns {got} for {images} images, not one row an image; "
            "name the block that holds it"
        )
    return output
