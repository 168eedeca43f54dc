"""Whether a prediction follows the response better than chance: a block permutation test.

The statistic is s = Σ y·ŷ. Shuffling blocks of ŷ within a run gives its null distribution, with
whatever skew and tails the data have, but too narrow: it cuts the correlations that cross the
blocks' edges, and moves ŷ into the frequencies that cleaning took out of y. So the variance that s
really has is estimated from the two spectra and from how the two series overlap in time, and what
the shuffles lack is added as Gaussian noise. A stimulus that is shown again is shuffled as one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from encoding.design.extraction import extraction_stages
from encoding.design.plan import seconds_an_operation
from encoding.design.recipe import as_runs
from encoding.design.resources import Checkpoint, Resources
from encoding.model import Model
from encoding.results import Quantities, Result, standard
from encoding.scores import Paired, Span, block_values, by_channel, most_columns, scoring_on
from encoding.solvers.driver import content_of, takes_long
from encoding.statistics.held_out import HeldOutPairs, Predictor, Runs, q_values
from encoding.statistics.layers import LayerPiece, ShowingLayers
from encoding.statistics.overlap import Overlap, overlap_sums
from encoding.statistics.resampling import left_out
from encoding.statistics.validation import CrossValidation
from streams.channels import Channels
from streams.compute.devices import HOST, Array, Device, dtype_of, to_host
from streams.compute.progress import Progress
from streams.compute.spool import spooled
from streams.compute.stages import JobPlan, Stage, planned_by
from streams.compute.work import on_cluster
from streams.errors import InputError, check_count
from streams.matrices import Values
from streams.run import Run
from streams.sources import spans
from streams.storage.fingerprints import code_fingerprint, fingerprint

Series = Array
"""(channels, samples), in float32."""

# Blocks that change places with each other. The cost grows with the square of this.
_BLOCKS = 16
_LONGEST_PIECE = 2**16
_MOST_NEIGHBOURS = 6  # on either side; an even number
# What the spectra and overlaps of a value cost, in operations of a matrix product.
_EACH_VALUE = 5000


@dataclass(frozen=True, eq=False)
class Significance(Result):
    """One value a channel, NaN where a channel could not be fitted or scored.

    Attributes
    ----------
    p : The chance of so high an `r` if prediction and response were unrelated. One-sided.
    q : The smallest false discovery rate at which the channel counts (Benjamini-Hochberg).
    block : The blocks' typical length, in seconds.
    n_left_out : The samples that were not tested, as they show what the model was trained on.
    """

    r: NDArray[np.float64]
    p: NDArray[np.float64]
    q: NDArray[np.float64]
    channels: Channels
    n_permutations: int
    block: float
    n_left_out: int = 0

    quantities: ClassVar[Quantities] = standard("r", "p", "q")

    def significant(self, fdr: float = 0.05) -> NDArray[np.bool_]:
        return self.q <= fdr

    def __repr__(self) -> str:
        return (
            f"Significance({self.significant().sum():,} of {np.isfinite(self.p).sum():,} channels "
            f"at q ≤ 0.05, {self.n_permutations:,} permutations of {self.block:.3g} s blocks"
            f"{left_out(self.n_left_out)})"
        )


def _plan(model: Predictor, runs: Runs, n_permutations: int, device: Any, memory: Any) -> JobPlan:
    check_count("n_permutations", n_permutations, 1)
    resources = Resources.on(on_cluster(), device, memory)
    given = model.predicted.runs if isinstance(model, CrossValidation) else runs
    if given is None:
        raise InputError("pass the held-out runs as well, or the result of cross_validate")
    work, runs, stages = resources.work, as_runs(given), []
    if isinstance(model, Model):
        stages = extraction_stages(model.design, runs, resources.device, work)
    return JobPlan([*stages, permutation_stage(runs, n_permutations, resources)], work.workers)


def permutation_stage(runs: Sequence[Run], n_permutations: int, resources: Resources) -> Stage:
    """What testing these held-out runs would take, once they have been predicted."""
    lengths, width = [len(run.response) for run in runs], runs[0].response.width
    pace = seconds_an_operation(resources.work, resources.device, np.float32)
    columns = most_columns(_rows(max(lengths), n_permutations), resources.device)
    seconds = pace * _operations(lengths, width, n_permutations)
    note = f"{n_permutations:,} permutations of {width:,} channels"
    size = 4 * sum(lengths) * width
    return Stage("Permuting", math.ceil(width / columns), seconds, disk=size, note=note)


def _rows(longest: int, n_permutations: int) -> int:
    return max(min(longest, _LONGEST_PIECE), n_permutations // 2)


def _operations(lengths: Sequence[int], width: int, n_permutations: int) -> float:
    pieces = sum(math.ceil(length / _LONGEST_PIECE) for length in lengths)
    return width * (_EACH_VALUE * sum(lengths) + 3.0 * _BLOCKS**2 * n_permutations * pieces)


@planned_by(_plan)
@spooled
def permutation_test(
    model: Predictor,
    runs: Runs = None,
    *,
    n_permutations: int = 1000,
    block: float | None = None,
    seed: int = 0,
    device: str | Device = "auto",
    memory: str | float | None = None,
    checkpoint: Checkpoint = None,
    progress: Progress | None = None,
) -> Significance:
    """Test each channel's held-out correlation, allowing for autocorrelation.

    Parameters
    ----------
    model : Model, the result of `cross_validate`, or one prediction a run
    runs : the held-out runs, unless `model` is a cross-validation
    n_permutations : int
        No p-value is below 1 / (n_permutations + 1).
    block : float
        In seconds. By default a sixteenth of each run.
    checkpoint : folder or bool
        As for `Encoder.fit`. A step is a block of channels, which a cluster's workers share.
    """
    check_count("n_permutations", n_permutations, 1)
    check_count("seed", seed, 0)
    work = on_cluster(progress)
    with scoring_on(device, memory, work=work) as chosen:
        held = HeldOutPairs.of(model, runs, chosen, memory, work=work)
        resources = Resources(chosen, 0, checkpoint, progress, work.client, work.post)
        return _permuted(held, n_permutations, block, seed, resources)


def _permuted(
    held: HeldOutPairs, n_permutations: int, block: float | None, seed: int, resources: Resources
) -> Significance:
    paired, length = held.paired, None if block is None else held.samples(block)
    settings, origins = (n_permutations, length, seed, held.inflation), paired.origins
    test = _Test(paired.for_steps(), held.device, *settings)
    width, typical = resources.work.call(_Test.sizes, test)

    def name() -> str:
        matrices = [(each.values,) for series in paired.series for each in series]
        content = resources.work.run("Checking inputs", content_of, matrices)
        cleaning = [(i.group, i.valid, i.nuisance, i.standardize) for i in paired.inputs]
        code = code_fingerprint("streams", "encoding")
        return fingerprint(content, cleaning, paired.days, origins, settings, code)

    lengths = [each.count for each in paired.inputs]
    long = takes_long(_operations(lengths, paired.width, n_permutations), held.device)
    with resources.workspace(name, long) as work:
        steps = {f"{each.start}-{each.stop}": (test, each) for each in paired.column_blocks(width)}
        p = np.concatenate(work.map("Permuting", _Test.p_values, steps))
    r = held.scores(resources.work).r
    p[np.isnan(r)] = np.nan
    seconds = (length or typical) / held.rate
    return Significance(
        r, p, q_values(p), held.channels, n_permutations, seconds, paired.n_left_out
    )


@dataclass(frozen=True, eq=False)
class _Test:
    """What every block of channels needs. Its pieces are made where the device is."""

    paired: Paired
    device: Device
    n_permutations: int
    length: int | None
    seed: int
    inflation: float

    @cached_property
    def layers(self) -> ShowingLayers:
        return ShowingLayers(self.paired, self.device)

    @cached_property
    def pieces(self) -> list[LayerPiece]:
        return [
            piece
            for (layer, run), count in np.ndenumerate(self.layers.counts)
            for piece in self.layers.cut(run, layer, math.ceil(count / _LONGEST_PIECE))
        ]

    @cached_property
    def spectra(self) -> list["_Cosines"]:
        few = sum(not piece.layer for piece in self.pieces) < 3
        return [_Cosines(self.layers, piece, few) for piece in self.pieces]

    def sizes(self) -> tuple[int, int]:
        """How many channels to take at a time, and the samples in a typical block."""
        longest = max(piece.last - piece.first for piece in self.pieces)
        distinct = [piece.count for piece in self.pieces if not piece.layer]
        width = self.layers.most_columns(max(longest, self.n_permutations // 2))
        return width, math.ceil(np.median(distinct) / _BLOCKS)

    def p_values(self, columns: slice) -> Values:
        device, xp, layers = self.device, self.device.xp, self.layers
        null = _Null(self.n_permutations, columns.stop - columns.start, self.seed, device)
        read = layers.spans_for(self.pieces, _LONGEST_PIECE)
        blocks = _normalised(self.paired, columns, read, device)
        rotated, inflation = layers.rotated(blocks, self.pieces, columns)
        for cosines, series in zip(self.spectra, rotated, strict=True):
            if layers.rotation is not None:
                series = [each - xp.mean(each, axis=0) for each in series]
            y, predicted = (by_channel(xp.astype(each, xp.float32), device) for each in series)
            null.add(y, predicted, cosines.chance_variance(y, predicted), self.length)
        return null.p_values(self.inflation * inflation)


def _normalised(
    paired: Paired, columns: slice, pieces: list[Span], device: Device
) -> Iterator[list[Array]]:
    """Each piece about its own mean, weighted by day as `r` is."""
    power = [
        np.array([c.summary.variance[columns] * c.scale(columns) ** 2 for c in series])
        for series in paired.series[:2]
    ]
    measured, predicted = np.nan_to_num(power)
    gains = paired.gains(measured * paired.counts[:, columns], columns)
    # Heavily penalised predictions would underflow when squared.
    scale = 1 / np.sqrt(np.where(predicted.any(axis=0), predicted.max(axis=0), np.inf))
    for run, blocks in paired.blocks(columns, np.float64, pieces, device):
        for block, factor in zip(blocks, (gains[run], scale), strict=True):
            block -= device.xp.mean(block, axis=0)
            block *= device.put(factor)
        yield blocks


def _cosine_power(values: Series, device: Device) -> Series:
    """The squares of the orthonormal cosine transform."""
    if device.is_host:
        from scipy.fft import dct

        return np.asarray(dct(values, norm="ortho") ** 2)
    # Makhoul's (1980) reordering makes it the real and imaginary parts of a Fourier transform.
    xp, count = device.xp, values.shape[1]
    order = np.concatenate([np.arange(0, count, 2), np.arange(1, count, 2)[::-1]])
    turns = np.sqrt(2 / count) * np.exp(-0.5j * np.pi * np.arange(count // 2 + 1) / count)
    turns[0] /= np.sqrt(2)
    terms = xp.fft.rfft(xp.take(values, device.put(order), axis=1))
    terms = terms * device.put(turns, np.complex64)
    high = xp.flip(xp.imag(terms)[:, 1 : (count + 1) // 2], axis=1)
    return xp.concat([xp.real(terms), high], axis=1) ** 2


class _Cosines:
    """A piece's cosine transform, whose terms are nearly independent if noise is stationary.

    A cosine's power is estimated from its neighbours too: fewer at low frequencies, where spectra
    are steep, and none at the lowest unless the pieces are too `few` to average over.
    """

    def __init__(self, layers: ShowingLayers, piece: LayerPiece, few: bool) -> None:
        from scipy.fft import dct

        self.device = layers.device
        free, nuisance = np.ones(piece.count), layers.nuisance(piece)
        if nuisance is not None:
            free -= np.sum(dct(nuisance, axis=0, norm="ortho") ** 2, axis=1)
        free[0] = 0
        cosines = np.arange(min(len(free), 5 * _MOST_NEIGHBOURS))
        lowest = cosines[: 4 * _MOST_NEIGHBOURS, None]
        self.lowest = (np.abs(cosines - lowest) <= np.maximum(lowest // 4, few)).astype(np.float32)
        """The neighbours of the cosines that have fewer."""
        nearby = self._nearby(np.maximum(free, 0)[None], HOST)
        self.free = np.maximum(nearby, 1e-6).astype(np.float32)
        """How many of each cosine's neighbours cleaning has left."""

    def _nearby(self, values: Array, device: Device) -> Array:
        """Along each row, the sum of each value's neighbours and itself."""
        xp, (lowest, read), count = device.xp, self.lowest.shape, values.shape[1]
        edge = device.zeros((values.shape[0], _MOST_NEIGHBOURS), dtype_of(values))
        padded = xp.concat([edge, values, edge], axis=1)
        fours = padded[:, :-1] + padded[:, 1:]
        fours = fours[:, :-2] + fours[:, 2:]
        sums = padded[:, 2 * _MOST_NEIGHBOURS :]
        for first in range(0, 2 * _MOST_NEIGHBOURS, 4):
            sums = sums + fours[:, first : first + count]
        sums[:, :lowest] = values[:, :read] @ device.put(self.lowest.T, dtype_of(values))
        return sums

    def chance_variance(self, measured: Series, predicted: Series) -> Array:
        """Var Σ y·ŷ = Σ S(f) Ŷ(f)², where S is the power spectrum of y."""
        device = self.device
        spectrum = self._nearby(_cosine_power(measured, device), device) / device.put(self.free)
        return device.xp.vecdot(spectrum, _cosine_power(predicted, device))


class _Null:
    """The statistic of some channels, observed and permuted, summed piece by piece.

    Every block of channels draws the same permutations.
    """

    def __init__(self, count: int, width: int, seed: int, device: Device) -> None:
        self.count, self.device, self.generator = count, device, np.random.default_rng(seed)
        self.permuted: Array = device.zeros((count, width), np.float32)
        self.observed, self.variance, self.permuted_variance = (
            device.zeros((width,), np.float64) for _ in range(3)
        )
        self.overlap = Overlap.of_nothing(width)

    def add(self, measured: Series, predicted: Series, variance: Array, length: int | None) -> None:
        device, samples = self.device, measured.shape[1]
        length = length or math.ceil(samples / _BLOCKS)
        self.observed += device.xp.sum(measured * predicted, axis=1, dtype=device.xp.float64)
        self.variance += variance
        self.overlap += Overlap.of(
            to_host(overlap_sums(measured.T, predicted.T, device, skew=True))
        )
        for first, last in spans(0, samples, _BLOCKS * length):
            if last - first > length:
                self._shuffle(measured[:, first:last], predicted[:, first:last], length)

    def _shuffle(self, measured: Series, predicted: Series, length: int) -> None:
        """All blocks' inner products, then one product with the permutations' indicators."""
        xp, (width, samples) = self.device.xp, measured.shape
        blocks = math.ceil(samples / length)

        def stacked(values: Series) -> Array:
            padded = self.device.zeros((width, blocks * length), np.float32)
            padded[:, :samples] = values
            stack = xp.reshape(padded, (width, blocks, length))
            return stack - xp.mean(stack, axis=1, keepdims=True)  # so that the null's mean is zero

        products = xp.reshape(stacked(measured) @ stacked(predicted).mT, (width, blocks**2))
        # Hoeffding's formula for the variance over all permutations.
        self.permuted_variance += xp.vecdot(products, products) / (blocks - 1)
        orders = self.generator.permuted(np.tile(np.arange(blocks), (self.count, 1)), axis=1)
        units = self.device.put(np.eye(blocks, dtype=np.float32))
        for first, last in spans(0, self.count, block_values(self.device) // _BLOCKS**2):
            chosen = xp.take(units, self.device.put(orders[first:last].ravel()), axis=0)
            self.permuted[first:last, :] += xp.reshape(chosen, (last - first, -1)) @ products.T

    def p_values(self, inflation: Values | float) -> Values:
        """The share of permutations that reach the observed statistic, for each channel."""
        xp, put = self.device.xp, self.device.put
        sums = to_host(xp.stack([self.observed, self.variance, self.permuted_variance]))
        observed, variance = sums[0] / np.sqrt(inflation), sums[1] * self.overlap.inflation()
        lacking = np.sqrt(np.maximum(variance - sums[2], 0))
        # Normal quantiles, not random draws: all channels would share one sample's error.
        noise = ndtri((np.arange(self.count)[:, None] + 0.5) / self.count)
        null = self.permuted + put(noise, np.float32) * put(lacking, np.float32)
        reached = to_host(xp.sum(xp.astype(null >= put(observed, np.float32), xp.int32), axis=0))
        # Shuffles of so few blocks miss rare coinciding peaks, so their chance is a floor on p.
        least = self.overlap.tail(observed, variance)
        return np.asarray(np.maximum((1 + reached) / (1 + self.count), least))
