"""Fitting one encoder several times, with its features computed once."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from encoding.encoder import Encoder, setting_of
from encoding.features.base import Stimulus, WrappedSpace
from streams.clock import Clock
from streams.compute.devices import Device
from streams.compute.memory import on_budget
from streams.compute.scratch import Scratch
from streams.io.arrays import read_array
from streams.matrices import Flattened, write_npy
from streams.sources import ArraySource
from streams.stream import Stream


@dataclass(frozen=True, eq=False)
class _Remembered(WrappedSpace):
    """A feature space that keeps its results on disk for as long as it learns nothing new."""

    scratch: Scratch
    known: dict[tuple[int, Clock], Stream] = field(default_factory=dict)

    def learn(self, stimuli: Sequence[Stimulus]) -> Any:
        learnt = self.space.learn(stimuli)
        return self if learnt is self.space else learnt

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        key = (id(stimulus), clock)
        if key not in self.known:
            stream = self.space.on_clock(stimulus, clock, device)
            if not isinstance(stream.source, ArraySource):
                path = self.scratch.path / f"{id(self)}-{len(self.known)}.npy"
                write_npy(path, Flattened(stream))
                # Not a map, which stays open: macOS lets a process open only 256 files.
                stored = read_array(path, stream.rate).source
                stored.name = stream.name
                stream = replace(stream, source=stored)
            self.known[key] = stream
        return self.known[key]


def checked_encoder(encoder: Encoder) -> Encoder:
    if not isinstance(encoder, Encoder):
        raise TypeError(f"expected an Encoder to fit, not a {type(encoder).__name__}")
    return encoder


def for_refitting(encoder: Encoder) -> Encoder:
    """A copy whose fits share their features."""
    shared, scratch = copy(encoder), Scratch()
    shared.features = {
        name: space if space.costly else _Remembered(space, scratch)  # costly ones are cached
        for name, space in encoder.features.items()
    }
    return shared


def device_of(encoder: Encoder, device: str | Device | None, memory: str | float | None) -> Device:
    return on_budget(device or setting_of(encoder, "device") or "auto", memory)
