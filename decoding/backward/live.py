"""A backward model that runs as the samples arrive."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from decoding.backward.model import BackwardModel
from decoding.responses import Preparation, fitted, flags
from encoding.design.recipe import channels_of
from streams.compute.devices import Device, to_host
from streams.compute.stash import Stash
from streams.errors import InputError
from streams.matrices import LazyMatrix, Matrix, row_blocks, rows_a_block
from streams.run import Run
from streams.sources import spans
from streams.storage.records import storable
from streams.stream import Stream

# How many samples the training variance counts for, so that a run's first samples are not wild.
_TRAINING_WEIGHT = 20

_WORKING_COPIES = 8


class CausalCleaner:
    """Cleaning that uses only the past. How samples are cut into blocks does not matter.

    The baseline is the training level if runs share one, and otherwise a mean of the run so far.
    Where drift is removed, that mean forgets with a time constant of `drift` / 2π, which is a
    high-pass filter with its corner at that period. The scale is the run's spread so far.
    Missing values count for nothing, and come out at baseline.
    """

    def __init__(self, preparation: Preparation) -> None:
        from scipy.signal import lfilter

        drift, width = preparation.cleaning.drift, len(preparation.used)
        self._filter, self.level = lfilter, preparation.level
        self.decay = 1.0 if drift is None else math.exp(-2 * math.pi / (drift * preparation.rate))
        self.sums = np.zeros((1, 2, width))
        self.power = None
        if preparation.variance is not None:
            self.power = _TRAINING_WEIGHT * np.array([preparation.variance, np.ones(width)])

    def __call__(self, block: NDArray[Any]) -> NDArray[np.float64]:
        present = np.isfinite(block)
        values = np.where(present, block, 0).astype(np.float64)
        level = self.level
        if level is None:
            terms = np.stack([values, present], axis=1)
            sums, self.sums = self._filter([1.0], [1.0, -self.decay], terms, axis=0, zi=self.sums)
            level = sums[:, 0] / np.maximum(sums[:, 1], 1)
        values = (values - level) * present
        if self.power is not None:
            power = self.power + np.cumsum(np.stack([values**2, present], axis=1), axis=0)
            values *= np.sqrt(power[:, 1] / np.maximum(power[:, 0], np.finfo(float).tiny * 1e20))
            self.power = power[-1]
        return np.asarray(values)


@storable("live decoder")
@dataclass(eq=False)
class LiveDecoder(BackwardModel):
    """A `BackwardModel` whose cleaning is causal, so that it can take one sample at a time.

    It is fitted on responses that are cleaned just as they will be live. `start` opens a run, and
    `predict` gives the same values offline. With `Events()` as features, the largest of the
    values names the likeliest event type.
    """

    @property
    def delay(self) -> float:
        """Seconds from the end of a stimulus sample to the end of the response that decodes it."""
        state = fitted(self.state, self)
        return float(max(state.targets.last, 0) / state.preparation.rate)

    def start(self) -> "LiveRun":
        """Open a run. Nothing is carried over from any other."""
        return LiveRun(self)

    def _prepare(self, runs: list[Run]) -> Preparation:
        preparation = super()._prepare(runs)
        if not preparation.cleaning.standardize:
            return preparation
        # Invalid samples come out as zero.
        blocks = (each for run in runs for each in row_blocks(self._responses(preparation, run)))
        squares = sum(np.sum(block**2, axis=0, dtype=np.float64) for block in blocks)
        count = sum(int(flags(run).sum()) for run in runs)
        return replace(preparation, variance=np.asarray(squares) / count)

    def _responses(self, preparation: Preparation, run: Run, stash: Stash | None = None) -> Matrix:
        if run.confounds is not None:
            raise InputError(
                f"{run}: confounds are fitted to a whole run, which a live decoder cannot wait "
                "for; leave them out"
            )
        return _Causal(preparation, run)

    def _wanted(self, preparation: Preparation, run: Run, shown: Matrix) -> Matrix:
        return shown


class _Causal(LazyMatrix):
    """A run as a `CausalCleaner` gives it. A read that goes back starts the run again."""

    def __init__(self, preparation: Preparation, run: Run) -> None:
        self.preparation, self.values = preparation, preparation.recorded(run)
        self.valid, self.shape, self.dtype = flags(run), self.values.shape, np.dtype(np.float32)
        self.cleaner, self.done = CausalCleaner(preparation), 0

    def _next(self, stop: int) -> Iterator[tuple[int, NDArray[np.float64]]]:
        for first, last in spans(self.done, stop, max(1, rows_a_block(self) // _WORKING_COPIES)):
            block = np.where(self.valid[first:last, None], self.values[first:last], np.nan)
            self.done = last
            yield first, self.cleaner(block)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        if start < self.done:
            self.cleaner, self.done = CausalCleaner(self.preparation), 0
        deque(self._next(start), 0)
        values = np.empty((stop - start, self.shape[1]), self.dtype)
        for first, block in self._next(stop):
            values[first - start :][: len(block)] = block
        return values[:, columns]


class LiveRun:
    """One run of a `LiveDecoder`. `push` each sample as it arrives.

    Attributes
    ----------
    time : When the stimulus sample that was last decoded began, in seconds from the run's start.
    """

    def __init__(self, decoder: LiveDecoder) -> None:
        state = fitted(decoder.state, decoder)
        self._preparation, self._wait = state.preparation, max(state.targets.last, 0)
        self._clean = CausalCleaner(state.preparation)
        # One small product a sample is quicker on the CPU than the trip to a GPU.
        weights = replace(decoder, device="cpu").weights()[..., state.preparation.used]
        weights = np.pad(weights, ((0, self._wait - state.targets.last), (0, 0), (0, 0)))
        self._weights = weights.transpose(1, 0, 2).reshape(len(state.mean), -1)
        self._recent = np.zeros((len(weights), weights.shape[2]), weights.dtype)
        self._offset = state.decode(self._recent[:1], Device())[0]
        self._count = 0

    @property
    def time(self) -> float | None:
        decoded = self._count - 1 - self._wait
        return float(decoded / self._preparation.rate) if decoded >= 0 else None

    def push(self, sample: ArrayLike | Stream | None) -> NDArray[np.float64] | None:
        """Take the next sample, and return the features of `delay` seconds ago.

        A sample has one value a channel. NaN marks a missing value, and None a lost sample. The
        result is None until the delay has passed.
        """
        cleaned = self._clean(self._checked(sample))[0]
        self._recent[:-1] = self._recent[1:]
        self._recent[-1] = cleaned
        self._count += 1
        if self._count <= self._wait:
            return None
        return np.asarray(self._weights @ self._recent.ravel() + self._offset)

    def _checked(self, sample: ArrayLike | Stream | None) -> NDArray[Any]:
        channels, used = self._preparation.channels, self._preparation.used
        if sample is None:
            return np.full((1, len(used)), np.nan)
        if isinstance(sample, Stream) and (difference := channels.difference(channels_of(sample))):
            raise InputError(f"{sample.name} has other channels than in training: {difference}")
        values = to_host(sample)
        mask = getattr(channels, "mask", None)
        if mask is not None and values.shape == mask.shape:
            values = values[mask]
        if values.size != len(channels) or values.dtype.kind not in "biuf":
            raise InputError(
                f"sample {self._count} holds {values.dtype} values of shape {values.shape}, but "
                f"the decoder takes one number for each of its {len(channels)} channels"
            )
        return values.reshape(1, -1)[:, used]
