"""The stimulus itself as features."""

from dataclasses import dataclass, replace

import numpy as np

from encoding.features.base import FeatureSpace, Stimulus, flatten
from encoding.features.checks import require_stream
from streams.channels import Channels, Columns
from streams.compute.devices import Device, resolve_device
from streams.compute.sources import card_array
from streams.sources import ArraySource
from streams.storage.records import storable
from streams.stream import Stream


@storable("raw")
@dataclass(frozen=True)
class Raw(FeatureSpace):
    """The stimulus flattened: one column for each value of a sample, in C order.

    Use it for features that you have computed yourself. Values that float32 would round (float64
    and wide integers) are given as float64, so that a small signal on a large offset survives.
    """

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        stream = require_stream(stimulus, self)
        dtype = np.result_type(stream.dtype, np.float32)
        channels = _named_channels(stream)
        if stream.ndim == 2 and stream.dtype == dtype:
            return replace(stream, channels=channels, kind="signal")
        if stream.dtype == dtype and (array := card_array(stream.source)) is not None:
            flat = resolve_device("auto", array).xp.reshape(array, (len(stream), -1))
            source = ArraySource(flat, stream.name)
            return replace(stream, source=source, channels=channels, kind="signal")
        return stream.map_blocks(
            flatten, sample_shape=(stream.width,), dtype=dtype, channels=channels, recipe=self
        )

    def shares_scale(self, stimulus: Stimulus) -> bool:
        return require_stream(stimulus, self).ndim > 2


def _named_channels(stream: Stream) -> Channels:
    """The stream's own channels. Where they have no names, columns are named by number."""
    known = stream.channels
    if known is not None and (not isinstance(known, Columns) or "name" in known.properties):
        return known
    names = np.arange(stream.width).astype(f"U{len(str(stream.width))}")
    if known is not None:
        return Columns.of(name=names, **known.properties)
    if stream.ndim not in (3, 4):
        return Columns.of(name=names)
    places = np.indices(stream.shape[1:], np.int32).reshape(-1, stream.width)
    return Columns.of(name=names, **dict(zip(("row", "column", "plane"), places, strict=False)))
