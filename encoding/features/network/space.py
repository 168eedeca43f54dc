"""The layers of a vision network as features."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.seen import refuse_aligned
from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import distinct_names
from encoding.features.framewise import require_frames, working_shape
from encoding.features.maps import FeatureMap
from encoding.features.network.pooling import Pooling
from encoding.features.network.source import UNLESS_SHARED, NetworkSource
from streams.clock import Clock
from streams.compute.devices import Device
from streams.errors import InputError
from streams.frames import Size, checked_size
from streams.matrices import Matrix
from streams.run import Run
from streams.sources import DerivedSource, Source
from streams.storage.cache import CachedFeatures
from streams.storage.records import storable
from streams.stream import Stream

if TYPE_CHECKING:
    from encoding.alignment.networks.opened import OpenedNetwork


@storable("network")
@dataclass(frozen=True, repr=False)
class Network(FeatureSpace):
    """Each frame's activations in named layers of a network, pooled to a bounded width.

    With no `field`, an Encoder's default is a `GaussianReadout`: each channel finds its own.
    A fitted model keeps the network's name and a hash of its weights, and refuses other weights.

    Parameters
    ----------
    network : name, folder or torch module
        What `load_network` opens, or a module that takes RGB NCHW images from 0 to 1.
    layers : str or sequence of str, optional
        Names from `named_modules()`, or their endings; "IT@0" is a time step. By default the
        layer that was aligned, or else each of the network's stages.
    step : int, optional
        The time step of each layer that names none.
    size : int or (int, int), optional
        Rows, or (rows, columns), to scale frames to. By default those that the network was
        aligned at, or else at most 224 rows.
    grid : int, optional
        Average each channel over a grid of this many cells a side. By default the whole map if it
        fits `width`, or else the finest odd grid that does, and at least 3.
    width : int, optional
        The most columns a layer. One with more after pooling is projected at random to this many.
        By default 5,000, but a `GaussianReadout` gets maps of 3 to 8 cells a side, unprojected.
    field : (x, y, width), optional
        Weigh the cells by a Gaussian receptive field that all channels share, in frame heights
        from the top left corner.
    shared_images : bool
        Allow scores on images that the network was aligned on. Fitting on them is always allowed.
    """

    network: Any
    layers: str | Sequence[str] | None = None
    _: KW_ONLY
    step: int | None = None
    size: Size | None = None
    grid: int | None = None
    width: int | None = None
    field: Sequence[float] | None = None
    shared_images: bool = False
    band: str | None = None
    """Of `layers`, the only one to return: see `bands`."""
    digest: str | None = None
    keeps_maps: bool = False
    module: Any = dataclasses.field(default=None, compare=False, metadata={"stored": False})

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {}
        if not isinstance(self.network, str | os.PathLike):
            from encoding.alignment.networks.opened import OpenedNetwork

            opened = OpenedNetwork.copy_of(self.network)
            checked |= {"module": opened, "network": opened.name, "digest": opened.digest}
        elif self.network:
            path = Path(self.network).expanduser()
            local = path.exists() or str(self.network).startswith(("~", "."))
            if local or not isinstance(self.network, str):
                checked["network"] = str(path.absolute())
        elif self.digest is None:
            raise InputError("Network needs a network's name or folder, or a torch module")
        for key, least in (("step", 0), ("grid", 1), ("width", 1)):
            value: Any = getattr(self, key)
            if value is not None:
                if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
                    raise InputError(f"{key} must be a whole number from {least}, not {value!r}")
                checked[key] = int(value)
        if self.layers is not None:
            checked["layers"] = distinct_names(self.layers, "layers")
        if self.size is not None:
            checked["size"] = checked_size(self.size)
        if self.field is not None:
            checked["field"] = _checked_field(self.field)
        for key, value in checked.items():
            object.__setattr__(self, key, value)

    def __repr__(self) -> str:
        optional = ("layers", "step", "size", "grid", "width", "field", "shared_images", "band")
        given = [f"{k}={v!r}" for k in optional if (v := getattr(self, k)) != getattr(Network, k)]
        return f"Network({', '.join([repr(self.network or self.digest), *given])})"

    @property
    def costly(self) -> bool:
        return self.band is None  # bands share one entry of the cache

    def shares_scale(self, stimulus: Stimulus) -> bool:
        # Scaling each column would magnify rarely active units, and undo `field`'s weighting.
        alone = self.band is not None or len(self._layers()) == 1
        return alone or self.field is not None or bool(self.maps(stimulus))

    @property
    def needs_readout(self) -> bool:
        return self.field is None and self.grid != 1

    def with_maps(self) -> Self:
        return replace(self, keeps_maps=True)

    def maps(self, stimulus: Stimulus) -> tuple[FeatureMap, ...]:
        if not self.keeps_maps:
            return ()
        source = self._source(require_frames(stimulus, self), "cpu")
        maps = tuple(layer.map for layer in source.pooled)
        return maps if any(each.cells > 1 for each in maps) else ()

    def bands(self) -> dict[str, Self]:
        """A feature space for each layer, all from one pass through the network.

        Given these, an Encoder weighs the layers for each channel, within the training runs.
        """
        layers = self._layers()
        return {layer: replace(self, layers=layers, band=layer) for layer in layers}

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        """Fixes the defaults and the network's hash. Nothing is learnt from the frames."""
        shape = self._shape(require_frames(stimuli[0], self))
        size = self.size or self._opened().usual_size()[0] or shape[0]
        return replace(self, layers=self._layers(), size=size, digest=self._opened().digest)

    def moved_to(self, other: "Network") -> Self:
        """A copy that finds the same network where `other` does."""
        moved = replace(self, network=other.network, module=other.module)
        moved = replace(moved, shared_images=self.shared_images or other.shared_images)
        moved._opened()
        return moved

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        stream = require_frames(stimulus, self)
        source = self._source(stream, device)
        return Stream(source, stream.rate, stream.start, source.columns, chunk=stream.chunk)

    def _source(self, stream: Stream, device: str | Device) -> NetworkSource:
        layers = self._layers() if self.band is None else (self.band,)
        pooling = Pooling(self.grid, self.width, self.field, self.keeps_maps)
        shape, opened = self._shape(stream), self._opened()
        return NetworkSource(stream, shape, opened, layers, pooling, device, self.shared_images)

    def gradient(
        self, frame: NDArray[Any], weights: NDArray[Any], device: str | Device = "auto"
    ) -> NDArray[np.float32] | None:
        """The slope of `weights` · features at each pixel of a `frame`, up to a positive factor.

        None if the network's code passes no gradient.
        """
        return self._source(Stream.from_array(frame[None], 1), device).gradient(weights)

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        if self.band is None:
            return super().on_clock(stimulus, clock, device)
        whole = replace(self, band=None).on_clock(stimulus, clock, device)
        assert whole.channels is not None
        own = np.flatnonzero(whole.channels.describe()["layer"] == self.band)
        source = _Band(whole.source, CachedFeatures(whole), int(own[0]), len(own))
        return replace(whole, source=source, channels=self(stimulus, device=device).channels)

    def refuse_seen(self, stimulus: Stimulus, run: Run) -> None:
        if not self.shared_images and (opened := self._opened()).seen:
            frames = require_frames(stimulus, self)
            # Cached: recognising a frame needs it at full size, which can cost more than features.
            flags = CachedFeatures(opened.seen_flags(frames))
            seen = (flags.read(0, len(frames), slice(None))[:, 0] > 0) & _scored(frames, run)
            remedy = f"score other runs, leave those samples out with Run(valid=), {UNLESS_SHARED}"
            refuse_aligned(seen, f"{frames.name}, shown in {run}", remedy)

    def _opened(self) -> "OpenedNetwork":
        from encoding.alignment.networks.opened import open_named

        again = "cal.load(path, features={name: cal.Network(network)})"
        if self.module is None and not self.network:
            raise InputError(
                "the model was fitted with a torch module, which is never saved with it; give "
                f"that module, or the folder that save_network wrote, to {again}"
            )
        try:
            opened = self.module or open_named(self.network)
        except FileNotFoundError as error:
            if self.digest is None:
                raise
            raise InputError(f"{error}. If the model's network has moved, use {again}") from None
        if self.digest not in (None, opened.digest):
            raise InputError(
                f"{self.network or 'the module'} is not the network that was fitted with: its "
                f"weights differ. Give that one to {again}, or fit again"
            )
        return opened

    def _layers(self) -> tuple[str, ...]:
        layers = self.layers or self._opened().usual_layers()
        step = "" if self.step is None else f"@{self.step}"
        return distinct_names([name if "@" in name else name + step for name in layers], "layers")

    def _shape(self, stream: Stream) -> tuple[int, int]:
        aligned, most = self._opened().usual_size()
        return working_shape(stream, self.size or aligned, most)


def _scored(frames: Stream, run: Run) -> NDArray[np.bool_]:
    """Which frames were shown during a valid sample of the response."""
    clock = run.response.clock
    valid = np.ones(clock.length, bool) if run.valid is None else run.valid
    before = np.concatenate([[0], np.cumsum(valid)])
    times = float(frames.start - clock.start) + np.arange(len(frames) + 1) / float(frames.rate)
    edges = (times * float(clock.rate)).round(6).clip(0, clock.length)
    first, last = np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int)
    return np.asarray(before[last] > before[first])


def _checked_field(field: Any) -> tuple[float, ...]:
    values = np.asarray(field)
    if values.shape == (3,) and values.dtype.kind in "iuf":
        x, y, width = map(float, values)
        if 0 <= x <= 10 and 0 <= y <= 1 and 0 < width < np.inf:
            return x, y, width
    raise InputError(
        "field must be (x, y, width) in frame heights from the top left corner, such as "
        f"(0.5, 0.5, 0.3) for the middle of a square frame, not {field!r}"
    )


class _Band(DerivedSource):
    """Consecutive columns of another source, read through its cache."""

    def __init__(self, parent: Source, cached: Matrix, first: int, width: int) -> None:
        super().__init__(parent, (parent.shape[0], width), parent.dtype, ("band", first))
        self.cached, self.columns = cached, slice(first, first + width)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.asarray(self.cached[start:stop, self.columns])
