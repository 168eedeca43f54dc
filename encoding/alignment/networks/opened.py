"""A network as a feature space holds it: private, hashed, and ready on each device."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.backend import USUAL_ROWS, as_input, copied, nn, torch
from encoding.alignment.networks.cornet import CORnetS
from encoding.alignment.networks.hub.vision import HubNetwork
from encoding.alignment.networks.layers import LayerReader, main_layers
from encoding.alignment.networks.saving import load_network, network_hash, origin_of
from encoding.alignment.networks.seen import SeenImages, alignment_of
from streams.errors import InputError
from streams.frames import Size
from streams.storage.fingerprints import code_fingerprint, file_stamp, fingerprint
from streams.stream import Stream

_PREPARING = threading.RLock()


class OpenedNetwork:
    """A network in evaluation mode that nobody else holds, so that its hash stays true."""

    def __init__(self, module: Any, name: str, ours: bool) -> None:
        self.module, self.name, self.ours = module.eval().requires_grad_(False), name, ours
        self.digest = fingerprint(type(module).__name__, network_hash(module))
        # Colour last is faster, but a user's own code may not work in that order.
        if type(module) in (HubNetwork, CORnetS):
            module.to(memory_format=torch.channels_last)
        self.seen = SeenImages(module)
        self._seen_in: dict[str, NDArray[np.bool_]] = {}
        self._placed: dict[str, Any] = {}
        self._traces: dict[Any, tuple[list[tuple[int, ...]], str]] = {}

    @classmethod
    def copy_of(cls, module: Any) -> "OpenedNetwork":
        if not isinstance(module, nn.Module):
            raise InputError(
                f"Network needs a name, a folder or a torch module, not a {type(module).__name__}"
            )
        return cls(copied(module).cpu().float(), origin_of(module) or "", ours=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_placed": {}}

    def usual_layers(self) -> list[str]:
        aligned = alignment_of(self.module).get("layer")
        return [aligned] if aligned else main_layers(self.module)

    def usual_size(self) -> tuple[Size | None, int]:
        """The size that it was aligned at, if any, and the most rows to use otherwise."""
        record = alignment_of(self.module)
        return record.get("settings", {}).get("size") or record.get("rows"), USUAL_ROWS

    def seen_in(self, frames: Stream) -> NDArray[np.bool_]:
        """Which frames it was aligned on. Each comparison asks, so the answer is kept."""
        if not self.seen:
            return np.zeros(len(frames), bool)
        if not (key := frames.source.fingerprint()):
            return self.seen.among(frames)
        if key not in self._seen_in:
            self._seen_in[key] = self.seen.among(frames)
        return self._seen_in[key]

    def seen_flags(self, frames: Stream) -> Stream:
        """`seen_in` as a column of a stream, which the cache of features can keep."""
        return frames.map_blocks(
            lambda block: self.seen.among(block)[:, None],
            sample_shape=(1,),
            recipe=self._seen_recipe,
        )

    @functools.cached_property
    def _seen_recipe(self) -> str:
        return fingerprint(
            self.seen.as_record(), code_fingerprint("encoding/alignment", "encoding/holdout")
        )

    def reader(self, layers: Sequence[str], device: str) -> Any:
        with _PREPARING:
            key = repr((layers, device))
            if key not in self._placed:
                if device not in self._placed:
                    on_host = device == "cpu"
                    self._placed[device] = (
                        self.module if on_host else copied(self.module).to(device)
                    )
                self._placed[key] = LayerReader(self._placed[device], layers)
            return self._placed[key]

    def trace(
        self, layers: Sequence[str], frame: tuple[int, int]
    ) -> tuple[list[tuple[int, ...]], str]:
        """Each layer's shape, and a hash that tells apart networks with the same weights."""
        with _PREPARING, torch.no_grad():
            if (layers, frame) not in self._traces:
                noise = np.random.default_rng(0).integers(256, size=(2, *frame, 3), dtype=np.uint8)
                read = self.reader(layers, "cpu")
                found, alone = (list(read(as_input(n)).values()) for n in (noise, noise[:1]))
                for name, pair, one in zip(layers, found, alone, strict=True):
                    if (pair[:1] - one).float().norm() > 0.01 * one.float().norm():
                        raise InputError(
                            f"the layer {name!r} is random, or depends on the other frames in its "
                            "batch; turn off the network's masking, noise or batch statistics"
                        )
                # Only what a user's own code returns can show that the code has changed.
                outputs = [] if self.ours else [each.float().numpy() for each in found]
                # Some settings, such as the number of attention heads, show in no layer's repr.
                settings = self.module.settings() if type(self.module) is HubNetwork else ""
                build = fingerprint(repr(self.module), settings, outputs)
                self._traces[layers, frame] = [tuple(each.shape[1:]) for each in found], build
            return self._traces[layers, frame]


def open_named(name: str) -> OpenedNetwork:
    """A network by its name or folder, opened again only if its files have changed."""
    path = Path(name)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stamps = tuple(file_stamp(file) for file in files if file.is_file())
    with _PREPARING:
        return _open_named(name, stamps)


@functools.lru_cache(maxsize=4)
def _open_named(name: str, _stamps: tuple[Any, ...]) -> OpenedNetwork:
    return OpenedNetwork(load_network(name), name, ours=True)
