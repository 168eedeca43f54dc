"""Predictions set against held-out responses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from encoding.design.baselines import group_means, group_sums
from encoding.design.observation import in_pieces, rows_in, spread
from encoding.design.recording import Inputs
from encoding.holdout.record import and_left_out
from encoding.notebook import distributions_table
from encoding.results import Maps, Quantities, Result, given_in_words, of_counts, of_space, standard
from streams.channels import Channels
from streams.cleaning import SHARED, Cleaned, summarize
from streams.compute.algebra import column_dots, zeroed
from streams.compute.devices import HOST, Array, Device, rows_of, to_host
from streams.compute.memory import on_budget
from streams.compute.work import HERE, Workspace
from streams.errors import InputError
from streams.matrices import Flattened, LazyMatrix, Matrix, Values, rows_a_block
from streams.sources import block_bytes, spans

BLOCK_VALUES = 2**20
_ON_CARD = 2**14, 2**25
_ROWS_AHEAD, _FEWEST_ROWS = 512, 1024
ScoreName = Literal["r", "r2", "bits_per_spike", "log_likelihood", "pseudo_r2"]
COUNT_METRICS = ("bits_per_spike", "log_likelihood", "pseudo_r2")
_NO_COUNTS = (
    "this model does not predict expected counts, so it has no likelihood; fit a PoissonGLM"
)

Span = tuple[int, int, int]
"""A run's number, and samples [first, last) of it."""


def scoring_on(
    device: str | Device, memory: str | float | None, given: Any = None, work: Workspace = HERE
) -> AbstractContextManager[Device]:
    """The device under a user's `memory`. What goes up to a card stays there while it has room."""
    chosen = work.call(on_budget, device, memory, given)
    return chosen.keeping(3 * chosen.room // 8)


def block_values(device: Device) -> int:
    """The numbers in a block. Sixteen blocks of float64 take at most half of a card's room."""
    if device.is_host:
        return min(BLOCK_VALUES, block_bytes() // 8)
    return int(np.clip(3 * device.tile(0) // 2, *_ON_CARD))


def most_columns(rows: int, device: Device) -> int:
    """How many channels to take together, if each needs `rows` numbers at once."""
    return max(1, int(block_values(device) // max(rows, _FEWEST_ROWS)))


def by_channel(block: Array, device: Device) -> Array:
    """(..., channels) as (channels, ...), with each channel's values together in memory."""
    xp, shape = device.xp, (block.shape[-1], *block.shape[:-1])
    return xp.reshape(xp.reshape(xp.moveaxis(block, -1, 0), (-1,)), shape)


class NoLikelihoodError(InputError, AttributeError):
    """A score for counts was asked of what has none. `hasattr` takes it as a no."""


@dataclass(frozen=True, eq=False)
class Scores(Result):
    """One value a channel, NaN where a channel could not be fitted or scored.

    Attributes
    ----------
    r : Pearson's correlation between predicted and cleaned responses.
    r2 : The share of the cleaned responses' variance that the predictions explain.
    r2_by_space : For several feature spaces, parts that add up to `r2`.
    n_samples : How many were scored.
    n_left_out : How many more were not, as they show stimuli that the model was trained on.
    repeats_checked : False for a model from a release that kept no record of those stimuli.
    log_likelihood : Of a model of counts, in nats. This and the next two use what is `given`.
    bits_per_spike : How far that is above the mean rate's, for each spike.
    pseudo_r2 : The share of the mean rate's deviance that the model explains.
    stimulus_bits_per_spike : From the stimulus alone, as `r` and `r2` always are.
    given : The stimulus alone or, for a model with spike history, the measured spikes too.
    """

    r: NDArray[np.float64]
    r2: NDArray[np.float64]
    channels: Channels
    n_samples: int
    r2_by_space: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    n_left_out: int = 0
    repeats_checked: bool = True
    counts: Maps = field(default_factory=dict)
    """The scores for counts by name, if there are any."""
    no_counts: str = _NO_COUNTS
    """Why there are none."""

    def _count_score(self, name: str) -> Values:
        if not self.counts:
            raise NoLikelihoodError(self.no_counts)
        return self.counts.get(name, self.counts["bits_per_spike"])

    @property
    def log_likelihood(self) -> Values:
        return self._count_score("log_likelihood")

    @property
    def bits_per_spike(self) -> Values:
        return self._count_score("bits_per_spike")

    @property
    def pseudo_r2(self) -> Values:
        return self._count_score("pseudo_r2")

    @property
    def stimulus_bits_per_spike(self) -> Values:
        return self._count_score("stimulus_bits_per_spike")

    @property
    def uses_history(self) -> bool:
        """Whether the scores for counts are given the measured spikes before each bin."""
        return "stimulus_bits_per_spike" in self.counts

    @property
    def given(self) -> str:
        return given_in_words(self.uses_history)

    @property
    def _samples(self) -> str:
        caveat = "" if self.repeats_checked else "; repeats cannot be checked"
        return f"{self.n_samples:,} samples{and_left_out(self.n_left_out)}{caveat}"

    @property
    def quantities(self) -> Quantities:
        parts = {f"r2_{s}": of_space("r2", s) for s in self.r2_by_space}
        counts = {name: of_counts(name, self.uses_history) for name in COUNT_METRICS if self.counts}
        return standard("r", "r2", *self.counts) | parts | counts

    @property
    def maps(self) -> Maps:
        parts = {f"r2_{name}": values for name, values in self.r2_by_space.items()}
        return {"r": self.r, "r2": self.r2, **parts, **self.counts}

    def __repr__(self) -> str:
        r = self.r[np.isfinite(self.r)]
        figures = f"mean r {r.mean():.3f}, best {r.max():.3f}, " if len(r) else ""
        sizes = f"{len(r):,} of {len(self.r):,} channels, {self._samples}"
        if self.counts and np.isfinite(self.bits_per_spike).any():
            bits = np.nanmedian(self.bits_per_spike)
            sizes += f"; median {bits:.3f} bits per spike given {self.given}"
        return f"{type(self).__name__}({figures}{sizes})"

    def _repr_html_(self) -> str:
        parts = [(f"R² of {name}", values) for name, values in self.r2_by_space.items()]
        parts += [(self.quantities[name].label, each) for name, each in self.counts.items()]
        scored = f"{np.isfinite(self.r).sum():,} of {len(self.r):,} channels"
        caption = f"{type(self).__name__}: {scored}, {self._samples}"
        return distributions_table(caption, [("r", self.r), ("R²", self.r2), *parts])


class ReadAhead(LazyMatrix):
    """A prediction, computed many samples at a time, because each call reads all the weights."""

    def __init__(self, matrix: Flattened, budget: int) -> None:
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype
        self.rows = min(_ROWS_AHEAD, rows_a_block(matrix, budget // 8))
        self.first, self.held = 0, np.empty((0, self.shape[1]), self.dtype)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        if stop - start >= self.rows:
            return self.matrix.read(start, stop, columns)
        if not self.first <= start < stop <= self.first + len(self.held):
            last = min(len(self), start + self.rows // (stop - start) * (stop - start))
            self.held = self.matrix.source.read_columns(start, last, slice(None))
            self.first = start
        values = self.held[start - self.first : stop - self.first, columns]
        if stop == len(self):
            self.held = self.held[:0].copy()
        return values


class Paired:
    """Runs' responses and one or more predictions of them, cleaned alike and read by blocks.

    `predictions[i][run]` is a lazy (samples, channels) matrix. Each is computed once. A run in
    which a unit is found or lost counts as several here, as `in_pieces` cuts it.
    """

    def __init__(
        self,
        inputs: Sequence[Inputs],
        predictions: Sequence[Sequence[Matrix]],
        days: Sequence[Any],
        budget: int,
        find_origins: Callable[[], list[NDArray[np.intp]]] | None = None,
        device: Device = HOST,
        work: Workspace = HERE,
    ) -> None:
        self.inputs, self.width = list(inputs), inputs[0].response.shape[1]
        self.n_left_out, self.checked, self._find_origins = 0, True, find_origins
        series = [[each.response for each in inputs], *predictions]
        size = sum(matrix.dtype.itemsize * np.prod(matrix.shape) for s in series for matrix in s)
        work = work.quiet
        work = work.on_scratch() if size > budget / 4 or work.client is not None else work
        self.series = _cleaned(self.inputs, series, budget, device, work)
        self.numbers = self._cut(device, work)
        """The runs' places among those that were given, of which some may have been left out."""
        self.days = np.unique([str(days[run]) for run in self.numbers], return_inverse=True)[1]
        self.groups = np.unique([each.group for each in self.inputs], return_inverse=True)[1]
        summaries = [each.summary for each in self.series[0]]
        self.counts = np.array([each.count * ~each.absent for each in summaries])
        """Valid samples, (runs, channels): zero where a run lacks the channel."""
        broken = [
            np.isnan(c.summary.variance) & (n > 0)
            for s in self.series
            for c, n in zip(s, self.counts, strict=True)
        ]
        self.usable = ~np.any(broken, axis=0) & self.counts.any(axis=0)

    def _cut(self, device: Device, work: Workspace) -> list[int]:
        """Put pieces in place of the runs that need it, and give the run that each is from."""
        pairs = zip(self.inputs, self.series[0], strict=True)
        cut = [in_pieces(whole, own.summary) for whole, own in pairs]
        parts = [(run, each) for run, own in enumerate(cut) for each in own]
        if len(parts) > len(cut):
            self.inputs = [each for _, each in parts]
            values = ([cast(Matrix, each.values) for each in own] for own in self.series)
            series = [[rows_in(i.piece, own[run], i.length) for run, i in parts] for own in values]
            self.series = _summarised(self.inputs, series, device, work)
        return [run for run, _ in parts]

    @cached_property
    def origins(self) -> list[NDArray[np.intp]] | None:
        """For each run, where among all samples each one's stimulus is first shown, if known."""
        return None if self._find_origins is None else spread(self._find_origins(), self.inputs)

    def for_steps(self) -> "Paired":
        """Without the runs that its `origins` come from, which a step need not be sent."""
        light = copy(self)
        light._find_origins = None
        return light

    def column_blocks(self, width: int) -> Iterator[slice]:
        return (slice(*span) for span in spans(0, self.width, width))

    def baselines(self, series: int, columns: slice) -> NDArray[np.float64]:
        """The mean of each run's group, (runs, channels)."""
        levels = np.array([each.level(columns) for each in self.series[series]])
        return group_means(levels, self.counts[:, columns], self.groups)

    def offsets(self, columns: slice) -> NDArray[np.float64]:
        """The error of a baseline that the model does predict, (runs, channels)."""
        shared = np.array([[each.group == SHARED] for each in self.inputs])
        return np.asarray(shared * (self.baselines(0, columns) - self.baselines(1, columns)))

    def gains(self, power: NDArray[np.float64], columns: slice) -> NDArray[np.float64]:
        """What gives each day unit variance, from the runs' sums of squares: (runs, channels)."""
        counts, power = (group_sums(each, self.days) for each in (self.counts[:, columns], power))
        return np.asarray(np.sqrt(counts / np.where(power > 0, power, np.inf))[self.days])

    def blocks(
        self,
        columns: slice,
        dtype: Any = np.float64,
        pieces: Sequence[Span] | None = None,
        device: Device = HOST,
        which: slice = slice(None),
    ) -> Iterator[tuple[int, list[Array]]]:
        """A run's number, and consecutive valid samples of the response and of each prediction.

        All are on `device`, about their baselines, and zero in a channel that the run lacks. There
        is one block for each of `pieces`, which by default cover the runs. `which` picks series.
        """
        baselines = [self.baselines(series, columns) for series in range(len(self.series))[which]]
        if pieces is None:
            step = max(1, block_values(device) // (columns.stop - columns.start))
            pieces = [
                (run, *span)
                for run, each in enumerate(self.inputs)
                for span in spans(0, len(each.response), step)
            ]
        for run, first, last in pieces:
            valid, absent = self.inputs[run].valid, self.counts[run, columns] == 0
            rows = None if valid is None else np.flatnonzero(valid[first:last])
            blocks = []
            for series, baseline in zip(self.series[which], baselines, strict=True):
                block = series[run].read(first, last, columns, dtype, device)
                block = block if rows is None else rows_of(block, rows, device)
                if (level := series[run].level(columns) - baseline[run]).any():
                    block += device.put(level, dtype)
                blocks.append(zeroed(block, absent, device, axis=1))
            yield run, blocks

    def cut(self, run: int, parts: int) -> list[Span]:
        """A run as consecutive pieces that share its valid samples evenly."""
        each = self.inputs[run]
        starts = np.arange(min(parts, each.count)) * each.count // min(parts, each.count)
        if each.valid is not None:
            starts = np.flatnonzero(each.valid)[starts]
        return [(run, *span) for span in pairwise([*starts.tolist(), len(each.response)])]


def _cleaned(
    inputs: Sequence[Inputs],
    series: Sequence[Sequence[Matrix]],
    budget: int,
    device: Device,
    work: Workspace,
) -> list[list[Cleaned]]:
    """The responses and then each prediction, computed once, with their summaries."""
    matrices, wanted = {}, {}
    for index, own in enumerate(series):
        for run, matrix in enumerate(own):
            matrices[name := f"{index}-{run}"] = matrix
            if not isinstance(matrix, np.ndarray) and (index or not matrix.seeks_columns):
                ahead = index and isinstance(matrix, Flattened)
                wanted[name] = ReadAhead(matrix, budget) if ahead else matrix  # type: ignore[arg-type]
    matrices |= zip(wanted, work.copy("Predicting", wanted), strict=True)
    held = [
        [matrices[f"{index}-{run}"] for run in range(len(inputs))] for index in range(len(series))
    ]
    return _summarised(inputs, held, device, work)


def _summarised(
    inputs: Sequence[Inputs], series: Sequence[Sequence[Matrix]], device: Device, work: Workspace
) -> list[list[Cleaned]]:
    steps = [
        (matrix, each.valid, each.nuisance, each.standardize and not index)
        for index, own in enumerate(series)
        for matrix, each in zip(own, inputs, strict=True)
    ]
    summaries = work.run("Summarising", partial(summarize, device=device), steps)
    cleaned = [Cleaned(step[0], own, *step[2:]) for step, own in zip(steps, summaries, strict=True)]
    return [cleaned[first:last] for first, last in spans(0, len(cleaned), len(inputs))]


def score(
    paired: Paired,
    channels: Channels,
    spaces: Sequence[str] = (),
    device: Device = HOST,
    work: Workspace = HERE,
) -> Scores:
    """Score the first prediction. Any others are its parts, one for each of `spaces`.

    For r each day's responses are brought to one variance, so that gain does not count as error.
    """
    light, blocks = paired.for_steps(), paired.column_blocks(most_columns(1, device))
    steps = [(light, columns, len(spaces), device) for columns in blocks]
    r, r2, *split = np.hstack(work.quiet.run("", _score_block, steps))
    n_samples = sum(each.count for each in paired.inputs)
    by_space = dict(zip(spaces, split, strict=True))
    return Scores(r, r2, channels, n_samples, by_space, paired.n_left_out, paired.checked)


def _score_block(paired: Paired, columns: slice, n_parts: int, device: Device) -> Values:
    """Some channels' r, R², and parts of R², as rows."""
    counts = paired.counts[:, columns]
    by_run, parts = np.zeros((3, *counts.shape)), np.zeros((n_parts, counts.shape[1]))
    for run, (y, predicted, *pieces) in paired.blocks(columns, device=device):
        pairs = [(y, y), (y, predicted), (predicted, predicted)]
        if pieces:
            against = 2 * y - predicted
            pairs += [(piece, against) for piece in pieces]
        sums = to_host(device.xp.stack([column_dots(*pair, device) for pair in pairs]))
        by_run[:, run] += sums[:3]
        parts += sums[3:]
    (yy, yp, pp), bias = by_run, counts * paired.offsets(columns) ** 2
    total = np.where(paired.usable[columns] & (yy.sum(axis=0) > 0), yy.sum(axis=0), np.nan)
    gain = paired.gains(yy, columns)
    spread = np.sqrt((counts * (gain > 0)).sum(axis=0) * pp.sum(axis=0))
    r = (gain * yp).sum(axis=0) / np.where(spread > 0, spread, np.inf) + 0 * total
    r2 = (2 * yp - pp - bias).sum(axis=0) / total
    return np.vstack([r, r2, (parts - bias.sum(axis=0) / max(n_parts, 1)) / total])
