"""A prior's clips as one decoder's whitened channels would respond to them, cached on disk."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.likelihood.likelihood import Likelihood
from decoding.prior.library import Index
from decoding.prior.shards import DAMAGED, Packed, Shard, read_npy
from decoding.reconstruction.posterior import Dynamics
from streams.compute.algebra import eigh
from streams.compute.devices import to_host
from streams.compute.memory import cache_limit, with_room
from streams.compute.progress import Progress
from streams.matrices import write_npy
from streams.sources import spans
from streams.storage.archive import load_archive, save_archive
from streams.storage.files import atomic
from streams.storage.fingerprints import fingerprint
from streams.storage.records import storable

_FORMAT = ("calcarine projection", 2)
_SAMPLED_CLIPS, _PROBED_CLIPS = 6000, 32
_MOST_PERSISTENT = 0.95


@storable("clip axes")
@dataclass(frozen=True, eq=False)
class Axes:
    """The principal directions of the prior's projections, about their `mean`."""

    mean: NDArray[np.float32]
    rotation: NDArray[np.float32]
    steady: NDArray[np.float32]
    """The whitened response to the mean clip, shown without end."""
    dynamics: Dynamics


class Projection:
    """z = Σ_l h[l] · (the whitened response l samples after a clip), on the `axes`.

    The profile h, of length one, is the time course that the channels' responses have most in
    common. A clip is shown alone, between features at their training mean, so this works for any
    model. For a linear one it is a single matrix product.
    """

    def __init__(self, decoder: Likelihood, index: Index, progress: Progress | None = None) -> None:
        self.decoder, self.index = decoder, index
        design = decoder.model.design
        self._used = [list(design.spaces).index(name) for name in index.screen.spaces]
        bands = [design.bands[place] for place in self._used]
        self._lags = range(min(b.first for b in bands), max(b.last for b in bands) + 1)
        pairs = zip(design.bands, decoder.model.solution.centres, strict=True)
        self._rests = [centre * (not band.categorical) for band, centre in pairs]
        self._centre = np.concatenate([self._rests[place] for place in self._used])

        pulses = self._pulses(index.features(self._spread(_PROBED_CLIPS), self._centre))
        left = np.linalg.svd(pulses.reshape(len(pulses), -1), full_matrices=False)[0][:, 0]
        self._profile = np.asarray(left * np.sign(left[np.argmax(np.abs(left))]), np.float64)
        # The cache knows a decoder by its predictions for a few clips, in every channel.
        clips = [shard.folder.name for shard in index.shards], index.shard, index.row
        key = fingerprint(_FORMAT, pulses, self._lags, decoder.autocorrelation, clips)
        self.folder = index.folder / f"projection-{key}"
        self.axes = self._axes()
        os.utime(self.folder)
        missing = [shard for shard in index.shards if not self._has(shard)]
        if missing:
            _make_room(self.folder, 2 * len(index) * len(decoder.channels))
            self._write(missing, progress or (lambda *_: None))

    def packed(self, shard: Shard) -> Packed:
        shape = (shard.shape[0], len(self.decoder.channels))
        return Packed.open(self.folder / shard.folder.name, shape)

    def norms(self, shard: Shard) -> NDArray[np.float32]:
        """Σ z² for each clip."""
        path = self.folder / shard.folder.name / "norms.npy"
        return read_npy(path, shard.shape[:1], np.float32)

    def values(self, clips: NDArray[Any]) -> NDArray[np.float32]:
        """z, (clips, directions)."""
        return self.index.gather(clips, self.packed)

    def _spread(self, count: int) -> NDArray[np.intp]:
        return np.unique(np.linspace(0, len(self.index) - 1, count).astype(np.intp))

    @cached_property
    def _resting(self) -> NDArray[np.float32]:
        return np.asarray(self.decoder.predict_features([rest[None] for rest in self._rests])[0])

    def _pulses(self, clips: NDArray[Any]) -> NDArray[np.float32]:
        """(lags, clips, channels): what each clip, given less the centre, adds at each lag."""
        gap, before = len(self._lags), max(0, -self._lags[0])
        start = before + self._lags[0]
        length = max(before, start) + len(clips) * gap
        features = [np.broadcast_to(rest, (length, len(rest))) for rest in self._rests]
        edges = np.cumsum(list(self.index.screen.widths.values()))[:-1]
        for place, values in zip(self._used, np.split(clips, edges, axis=1), strict=True):
            features[place] = features[place].copy()
            features[place][before::gap][: len(clips)] += values
        responses = self.decoder.predict_features(features, start, start + len(clips) * gap)
        return np.asarray((responses - self._resting).reshape(len(clips), gap, -1).swapaxes(0, 1))

    @cached_property
    def _filter(self) -> NDArray[np.float32] | None:
        """(features, channels), if the model is linear."""
        model = self.decoder.model
        if not model.solution.is_linear:
            return None
        parts = []
        for name in self.index.screen.spaces:
            band = model.design.spaces[name].band
            profile = self._profile[band.first - self._lags[0] :][: band.n_lags].astype(np.float32)
            weights = model.weights(
                name, channels=self.decoder.channels, device=self.decoder.device
            )
            parts.append(np.tensordot(profile, weights.values, 1))
        return self.decoder.whiten(np.vstack(parts))

    def _projector(self, rotation: Any = None) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """From features less the centre, to z before its mean is taken off."""
        put, profile = self.decoder.device.put, self._profile.astype(np.float32)
        if self._filter is not None:
            matrix = put(self._filter) if rotation is None else put(self._filter) @ put(rotation)
            return lambda clips: to_host(put(clips) @ matrix)

        def project(clips: NDArray[Any]) -> NDArray[Any]:
            pieces = spans(0, len(clips), max(1, 1024 // len(profile)))
            z = np.vstack([np.tensordot(profile, self._pulses(clips[a:b]), 1) for a, b in pieces])
            return z if rotation is None else z @ rotation

        return project

    def _axes(self) -> Axes:
        with suppress(*DAMAGED):
            kept: Axes = load_archive(self.folder / "axes.zarr", *_FORMAT)
            return kept
        index, project = self.index, self._projector()
        # Clips are drawn in pairs, which show how much of one lasts into the next.
        clips = self._spread(_SAMPLED_CLIPS // 2)
        clips = np.union1d(clips, np.minimum(clips + 1, len(index) - 1))
        blocks = (index.features(clips[a:b], self._centre) for a, b in spans(0, len(clips), 1024))
        z = np.vstack([project(block) for block in blocks])
        mean = z.mean(axis=0)
        z -= mean
        device = with_room(self.decoder.device, 2 * z.nbytes + 24 * z.shape[1] ** 2)
        placed = device.put(z)
        variances, directions = eigh(placed.T @ placed / len(z), device)
        rotation = np.ascontiguousarray(to_host(directions).T, np.float32)
        variances = np.maximum(variances, 1e-7 * variances[-1] + 1e-12)
        z = to_host(placed @ directions.T)
        z = z / np.sqrt(1 + variances, dtype=np.float32)  # axes weigh about alike
        pairs = np.flatnonzero((np.diff(clips) == 1) & (np.diff(index.item[clips]) == 0))
        alike = np.vdot(z[pairs], z[pairs + 1]) / max(1e-30, np.vdot(z[pairs], z[pairs]))
        persistence = np.clip([alike, self.decoder.autocorrelation[1]], 0, _MOST_PERSISTENT)
        # A frame that outlasts a response sample is that many times more persistent.
        persistence[0] = 1 - (1 - persistence[0]) * float(
            index.screen.clip_rate / index.screen.response_rate
        )
        dynamics = Dynamics(self._profile, self._lags[0], variances, *persistence.tolist())
        steady = np.asarray(self._resting + self._profile.sum() * mean, np.float32)
        axes = Axes(mean, rotation, steady, dynamics)
        shutil.rmtree(self.folder, ignore_errors=True)  # old projections used other axes
        save_archive(self.folder / "axes.zarr", axes, *_FORMAT, overwrite=True)
        return axes

    def _has(self, shard: Shard) -> bool:
        try:
            self.packed(shard)
            self.norms(shard)
        except DAMAGED:
            return False
        return True

    def _write(self, shards: list[Shard], progress: Progress) -> None:
        axes = self.axes
        project, mean = self._projector(axes.rotation), axes.mean @ axes.rotation
        for done, shard in enumerate(shards):
            progress("Projecting", done, len(shards))
            z = project(shard.features().values(about=self._centre)) - mean
            with atomic(self.folder / shard.folder.name, overwrite=True) as draft:
                Packed.of(z).write(draft)
                write_npy(draft / "norms.npy", np.vecdot(z, z))
        progress("Projecting", len(shards), len(shards))


def _make_room(folder: Path, size: int) -> None:
    """Remove the least recently used other projections beyond `CALCARINE_CACHE_LIMIT`."""
    room = cache_limit() - size
    with suppress(FileNotFoundError):  # another job is doing the same
        others = [other for other in folder.parent.glob("projection-*") if other != folder]
        for other in sorted(others, key=lambda path: -path.stat().st_mtime):
            room -= sum(file.stat().st_size for file in other.glob("*/codes.npy"))
            if room < 0:
                shutil.rmtree(other, ignore_errors=True)
