"""Whitening one band's frames, so that gradient descent finds weak and strong directions alike."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.scaling import all_scaled, feature_statistics
from streams.compute.devices import Array, Device, add_up, to_host
from streams.compute.memory import format_size
from streams.compute.resident import Resident, fetch, keep
from streams.compute.threads import side_by_side, steady_rounding
from streams.errors import InputError
from streams.matrices import LazyMatrix, Matrix
from streams.sources import BLOCK_BYTES, spans

COMPONENTS = 512
_TEMPER = 0.7
_PLACES = 512  # a sample comes from this many stretches of the runs
_PIECE_WORK, _PIECE_SIDE = 2**26, 128  # the least that repays a thread: products, and rows


@dataclass(frozen=True, eq=False)
class Frames:
    """One band's features without lags, centred, and scaled whatever their units."""

    design: LazyDesign
    index: int
    scale: NDArray[np.float64]

    @classmethod
    def of(cls, design: LazyDesign, index: int) -> "Frames":
        bands = all_scaled(design.bands)
        scale = feature_statistics(bands, design.recordings, True)[1][index]
        # In an update, the design has no place for a feature that did not vary at first.
        return cls(design, index, np.where(np.isfinite(design.scales[index]), scale, np.inf))

    @property
    def to_design(self) -> NDArray[np.float64]:
        """What turns filters on them into filters on the design's own columns."""
        scale = self.design.scales[self.index]
        return np.where(np.isfinite(scale), scale, 0) / self.scale

    @property
    def block(self) -> int:
        """Enough rows to repay reading the whitening basis."""
        width = len(self.scale)
        cached = min(4096, max(128, BLOCK_BYTES // (16 * width)))
        return self.design.resources.device.tile(cached * width) // width

    def read(self, run: int, start: int, stop: int) -> Array:
        """On the device. Rows outside the run rest at the mean."""
        return self._scaled(self.design.recordings[run].features[self.index], start, stop)

    def _scaled(self, matrix: Matrix, start: int, stop: int) -> Array:
        band = replace(self.design.bands[self.index], first=0, last=0)
        centre, dtype = self.design.centres[self.index], self.design.dtype
        device = self.design.resources.device
        frames = band.window(matrix, start, stop, centre, centre, dtype, device=device)
        frames *= device.put(1 / self.scale, dtype)
        return device.xp.astype(frames, device.xp.float32, copy=False)

    def sample(self, count: int, half: int | None = None) -> Iterator[Array]:
        """About `count` frames from all over the runs, by blocks. The two halves share none."""
        device = self.design.resources.device
        matrices = [each.features[self.index] for each in self.design.recordings]
        places = _PLACES if half is None else 2 * _PLACES
        stretches = list(self.design.blocks(-(-sum(map(len, matrices)) // places)))
        length, dtype = -(-count // _PLACES), np.result_type(*{each.dtype for each in matrices})
        chosen = stretches if half is None else stretches[half::2]
        for first, last in spans(0, len(chosen), -(-self.block // length)):
            rows: list[tuple[int, int, int]] = []
            for run, start, stop in chosen[first:last]:
                joined = rows and (rows[-1][0], rows[-1][2]) == (run, start)
                rows.append((run, rows.pop()[1] if joined else start, min(stop, start + length)))
            block = device.xp.concat(
                [fetch(matrices[run], device, slice(a, b), dtype=dtype) for run, a, b in rows]
            )
            block = self._scaled(Resident(block), 0, block.shape[0])  # the raw one is freed
            yield block


class Whitening(NamedTuple):
    """x ↦ gains · (basis x), for an orthonormal `basis` of (components, features).

    If `rest` is not zero the result stays in the features' own space, where all that lies outside
    the basis is multiplied by `rest`.
    """

    basis: Array
    gains: Array
    rest: float

    @property
    def width(self) -> int:
        return int(self.basis.shape[1 if self.rest else 0])

    def tempering(self) -> NDArray[np.float64]:
        """Gains on the whitened features that give strong components back most of their lead."""
        if self.rest:  # their spectrum is flat
            return np.ones(self.width)
        gains = np.asarray(to_host(self.gains), np.float64) ** -_TEMPER
        return np.asarray(gains / np.sqrt(np.mean(gains**2)))

    def on(self, device: Device) -> "Whitening":
        if not isinstance(self.basis, np.ndarray | LazyMatrix):
            return self
        # Rounding depends on the order in memory, which a file does not keep.
        basis = np.asarray(self.basis, order="F" if len(self.basis) == self.basis.shape[1] else "C")
        return Whitening(device.put(basis), device.put(self.gains), self.rest)

    def apply(self, frames: Array) -> Array:
        parts = _product(frames, self.basis.T)
        if not self.rest:
            return parts * self.gains
        return self.rest * frames + _product(parts * (self.gains - self.rest), self.basis)

    def fold(self, filters: Array) -> Array:
        """Filters on frames that give what `filters`, one a row, give on whitened frames."""
        return self.apply(filters) if self.rest else (filters * self.gains) @ self.basis

    def unfold(self, filters: Array) -> Array:
        """The inverse of `fold`, as far as the whitened frames have the filters' directions."""
        return Whitening(self.basis, 1 / self.gains, self.rest and 1 / self.rest).apply(filters)


class _Whitened(LazyMatrix):
    """A single run's frames, whitened in the same blocks however they are read, to round alike."""

    def __init__(self, frames: Frames, whitening: Whitening, height: int) -> None:
        self.frames, self.whitening = frames, whitening
        self.shape, self.dtype = (height, whitening.width), np.dtype(np.float32)
        self.latest: tuple[int, NDArray[np.float32]] | None = None

    def _block(self, first: int) -> Array:
        frames, design = self.frames, self.frames.design
        last, lag = min(first + frames.block, len(self)), design.bands[frames.index].last
        self.whitening = self.whitening.on(design.resources.device)
        return self.whitening.apply(frames.read(0, first - lag, last - lag))

    def kept(self) -> Matrix:
        """All of them, on the card's shelf."""
        device = self.frames.design.resources.device
        values = device.empty(self.shape, self.dtype)
        for first, last in spans(0, len(self), self.frames.block):
            values[first:last, :] = self._block(first)
        return keep(values, device)

    @steady_rounding()
    def read(self, start: int, stop: int, columns: slice) -> NDArray[np.float32]:
        block, values = self.frames.block, np.empty((stop - start, self.shape[1]), "f4")
        for first in range(start - start % block, stop, block):
            if self.latest is None or self.latest[0] != first:
                self.latest = first, to_host(self._block(first))
            low, high = max(first, start), min(first + block, stop)
            values[low - start : high - start] = self.latest[1][low - first : high - first]
        self.latest = self.latest if stop < len(self) else None
        return values[:, columns]


def whitened_frames(
    design: LazyDesign, whitenings: list[Whitening], heights: list[int]
) -> list[list[Matrix]]:
    """For each band and run, `heights` rows of them. The features are not read again."""
    size, folder = 4 * sum(heights) * sum(each.width for each in whitenings), design.work.folder
    if folder is not None:
        written = sum(file.stat().st_size for file in folder.glob("*-whitened-*/*"))
        if size > (free := shutil.disk_usage(folder).free + written):
            raise InputError(
                f"the whitened frames take {format_size(size)}, but {folder.parent} has "
                f"{format_size(free)} free; set CALCARINE_CACHE to a larger disk, or shrink the "
                "frames"
            )
    lazy = {}
    for index, whitening in enumerate(whitenings):
        frames = Frames.of(design, index)
        for run, height in enumerate(heights):
            own = replace(frames, design=design.only_run(run))
            lazy[f"whitened-{index}-{run}"] = _Whitened(own, whitening, height)
    shelf = design.resources.device.shelf
    if folder is None and shelf is not None and shelf.holds(size):
        copies = design.work.run("Whitening", _Whitened.kept, [(each,) for each in lazy.values()])
    else:
        copies = design.work.copy("Whitening", lazy)
    return [copies[first:last] for first, last in spans(0, len(copies), len(heights))]


def _product(left: Array, right: Array) -> Array:
    """left @ right on all cores, in pieces that the shapes choose, so that rounding is the same."""
    if not isinstance(left, np.ndarray):
        return left @ right
    result = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    # The longer side is cut, as each piece reads all of the other matrix.
    wide = right.shape[1] > len(left)
    cut, whole, out = (right.T, left.T, result.T) if wide else (left, right, result)
    rows = max(_PIECE_SIDE, len(cut) // 8, _PIECE_WORK // max(whole.size, 1))
    pieces = spans(0, len(cut), rows)
    side_by_side([partial(np.matmul, cut[a:b], whole, out[a:b]) for a, b in pieces])
    return result


def whitening_bytes(width: int, components: int | None) -> int:
    """The most that learning a whitening holds at once."""
    return 12 * width * min(width, 2 * (components or COMPONENTS)) // (1 + (width > 1024))


def whitened_width(width: int, components: int | None) -> int:
    """If frames that are wide enough to be cut turn out to allow it."""
    return components if components and width > 2 * components else width


@steady_rounding()
def learn_whitenings(
    design: LazyDesign, components: int | None, generator: np.random.Generator
) -> list[Whitening]:
    """Each band's, on the host."""
    bands = range(len(design.bands))
    return [learn_whitening(Frames.of(design, index), components, generator) for index in bands]


def learn_whitening(
    frames: Frames, components: int | None, generator: np.random.Generator
) -> Whitening:
    """Wide frames keep only `components` directions, if all the others are much fainter."""
    design, width = frames.design, len(frames.scale)
    device, rank = design.resources.device, components or COMPONENTS
    count = max(4 * rank, min(2**14, 2**28 // width))
    sketched = width > 2 * rank
    basis = _leading(frames, rank, count, generator) if sketched else None
    scatter: Any = 0.0
    powers, seen = [], 0
    # Variances are taken from other frames than chose the basis, which would overstate them.
    for block in frames.sample(count, 1) if sketched else frames.sample(4 * count):
        parts = block if basis is None else _product(block, basis.T)
        parts = device.xp.astype(parts, device.xp.float64)
        scatter = scatter + parts.T @ parts
        powers.append(device.xp.sum(device.xp.vecdot(block, block), dtype=device.xp.float64))
        seen += block.shape[0]
    scatter, power = to_host(scatter), float(to_host(add_up(powers)))
    variances, rotation = np.linalg.eigh(scatter / seen)
    variances, mean = np.maximum(variances, 0), power / seen / width or 1.0
    # The fewer the samples for each weight, the less a faint direction can be trusted.
    samples, columns = design.shape
    floor = mean * max(float(np.clip(columns / 1000, 1, 25)) * columns / samples, 1e-5)
    top = max(variances.max(initial=0), mean)
    unit = np.sqrt((top + floor) / top)
    turned = device.put(rotation.T, np.float32)
    rest = 0.0
    if basis is not None:
        turned = _product(turned, basis)
        left = max(0.0, mean * width - variances.sum()) / (width - len(variances))
        # White noise has a flat spectrum, in which no direction is less likely to matter.
        fall = 0.5 if variances.sum() > 0.8 * mean * width else 0.1
        # The basis starts with its faintest rows. A small sample's eigenvalues would be too low.
        faintest = scatter.diagonal()[: 1 + len(variances) // 4].mean() / seen
        if components is None or left > max(fall * faintest, 1e-6 * mean):
            rest = float(unit / np.sqrt(left + floor))
    return Whitening(to_host(turned), (unit / np.sqrt(variances + floor)).astype(np.float32), rest)


def _leading(frames: Frames, rank: int, count: int, generator: np.random.Generator) -> Array:
    """Orthonormal rows that nearly span the leading principal components: a randomised sketch."""
    device = frames.design.resources.device
    basis: Any = None
    for _ in range(2):
        sketch = device.zeros((rank, len(frames.scale)), np.float32)
        for block in frames.sample(count, 0):
            if basis is None:
                mix = device.put(generator.standard_normal((block.shape[0], rank)), np.float32)
            else:
                mix = _product(block, basis.T)
            for first, last in spans(0, block.shape[1], 8192):
                sketch[:, first:last] += _product(mix.T, block[:, first:last])
        basis = None  # its memory is needed
        basis = _orthonormal(sketch, device)
        rank = basis.shape[0]  # fewer, if the frames span fewer directions
    return cast(Array, basis)


def _orthonormal(rows: Array, device: Device) -> Array:
    """A basis of the rows' span, written over them. Their Gram matrix needs float64."""
    xp, pieces = device.xp, list(spans(0, rows.shape[1], 8192))

    def piece(first: int, last: int) -> Any:
        return xp.astype(rows[:, first:last], xp.float64)

    gram = to_host(add_up((part := piece(*span)) @ part.T for span in pieces))
    sizes, vectors = np.linalg.eigh(gram)
    kept = sizes > 1e-13 * sizes[-1]
    mix = device.put(vectors.T * (kept / np.sqrt(np.where(kept, sizes, 1)))[:, None])
    for first, last in pieces:
        rows[:, first:last] = xp.astype(_product(mix, piece(first, last)), xp.float32)
    return rows[min(int(np.sum(~kept)), len(kept) - 1) :, :]
