"""How well any model could do, from repeated showings of the same stimuli.

Signal is what two repeats share, so its power is their covariance, pooled over all pairs and over
the samples that both have. Without gaps that is Schoppe et al.'s (2016) estimate.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import reach_of
from encoding.design.recipe import as_runs, channels_of
from encoding.model import Model
from encoding.results import Quantities, Result, standard
from encoding.scores import Paired, block_values, by_channel, most_columns, scoring_on
from encoding.statistics.held_out import Prediction, as_matrices, pair_held_out, pair_plainly
from encoding.statistics.repeat_tables import RepeatTable, repeat_tables
from encoding.statistics.resampling import filled, left_out
from streams.channels import Channels, Columns
from streams.cleaning import Cleaning, kind_of
from streams.compute.devices import Array, Device, rows_of, to_host
from streams.compute.memory import on_budget
from streams.compute.resident import fetch
from streams.compute.spool import spooled
from streams.compute.stash import require
from streams.errors import InputError
from streams.matrices import Matrix, Values
from streams.run import Run
from streams.sources import spans

if TYPE_CHECKING:
    pass


# The bytes of a channel's sums for two repeats.
_EACH_PAIR = 200
_BOLD_DELAY = 5


@dataclass(frozen=True, eq=False)
class NoiseCeiling(Result):
    """One value a channel, NaN where a channel lacks two repeats that vary.

    Attributes
    ----------
    explainable_variance : The best R² to expect on a single repeat. By chance it can be negative.
    signal_power, noise_power : The variance that repeats share, and the rest, in cleaned units.
    cc_max : The best r to expect with the repeats' mean. NaN unless `signal_power` is positive.
    cc_abs, cc_norm : Given a model, its r with that mean, and `cc_abs / cc_max`.
    n_left_out : The samples that were not used, as they show what the model was trained on.
    """

    explainable_variance: Values
    signal_power: Values
    noise_power: Values
    cc_max: Values
    channels: Channels
    cc_abs: Values | None = None
    cc_norm: Values | None = None
    n_left_out: int = 0

    quantities: ClassVar[Quantities] = standard(
        "explainable_variance", "signal_power", "noise_power", "cc_max", "cc_abs", "cc_norm"
    )

    def __repr__(self) -> str:
        shown = {"explainable variance": self.explainable_variance, "CCmax": self.cc_max}
        shown |= {} if self.cc_norm is None else {"CCnorm": self.cc_norm}
        medians = [
            f"median {name} {np.nanmedian(values):.3f}, "
            for name, values in shown.items()
            if np.isfinite(values).any()
        ]
        sizes = f"{len(self.channels):,} channels{left_out(self.n_left_out)}"
        return f"NoiseCeiling({''.join(medians)}{sizes})"


@spooled
def noise_ceiling(
    repeats: Sequence[Run] | NDArray[Any],
    model: Model | Prediction | None = None,
    *,
    cleaning: Cleaning | None = None,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> NoiseCeiling:
    """Explainable variance, signal power and CCmax and, given a `model`, its CCnorm.

    Parameters
    ----------
    repeats : runs, or an array (repeats, samples, channels)
        Runs may repeat each other whole, or show their trials or clips in any order. An array may
        be CuPy's or a tensor, and may have gaps of NaN.
    model : Model, or a prediction (samples, channels)
        A Model needs runs, which it must not have been fitted on.
    cleaning : Cleaning
        For runs. By default the model's, or what suits the responses' `kind`.
    """
    if isinstance(repeats, Run) or (
        isinstance(repeats, Sequence) and all(isinstance(each, Run) for each in repeats)
    ):
        with scoring_on(device, memory) as chosen:
            return _of_runs(as_runs(repeats), model, cleaning, chosen, memory)
    if isinstance(model, Model) or cleaning is not None:
        raise InputError(
            "a Model or a `cleaning` needs the repeats as Runs; an array goes with a prediction"
        )
    array: Any = repeats if hasattr(repeats, "shape") else np.asarray(list(map(to_host, repeats)))
    if array.ndim != 3 or array.shape[0] < 2 or array.shape[1] < 3 or not array.shape[2]:
        raise InputError(
            "repeats must have shape (repeats, samples, channels), with at least 2 repeats of 3 "
            f"samples, not {tuple(array.shape)}"
        )
    prediction = None if model is None else as_matrices(model, [tuple(array.shape[1:])])[0]
    count, _, width = array.shape
    chosen = on_budget(device, memory, array)  # all is read once, so nothing need stay on a card
    sums = [
        _pooled(_array_blocks(array, prediction, slice(*span), chosen), chosen)
        for span in spans(0, width, most_columns(4 * count**2, chosen))
    ]
    return _result(np.hstack(sums), Columns(width, {}), model is not None)


def _of_runs(
    runs: list[Run], model: Any, cleaning: Cleaning | None, device: Device, memory: Any
) -> NoiseCeiling:
    tables = repeat_tables(runs, _delay(runs, model))
    if isinstance(model, Model):
        if cleaning not in (None, model.design.cleaning):
            raise InputError("a Model cleans as it was fitted; leave out `cleaning`")
        paired = pair_held_out(model, runs, device, memory)
    else:
        shapes = [(len(run.response), run.response.width) for run in runs]
        alike = len(tables) == 1 and tables[0].in_order and not isinstance(model, list | tuple)
        given = (
            [] if model is None else [as_matrices([model] * len(runs) if alike else model, shapes)]
        )
        paired = pair_plainly(runs, given, cleaning, device, memory)
    # Trials in shuffled order must all be read at once, so fewer channels are taken at a time.
    scattered = max(1 if each.in_order else each.runs.size for each in tables)
    width = most_columns(2 * max(scattered, *(2 * len(each.runs) ** 2 for each in tables)), device)
    sums = np.hstack(
        [
            sum(_pooled(_run_blocks(paired, table, columns, device), device) for table in tables)
            for columns in paired.column_blocks(width)
        ]
    )
    found = _result(sums, channels_of(runs[0].response), model is not None)
    return replace(found, n_left_out=paired.n_left_out)


def _delay(runs: list[Run], model: Any) -> int:
    """How many samples a response follows its stimulus by."""
    if isinstance(model, Model):
        reach = reach_of(model.design.bands).values()
        return (min(first for first, _ in reach) + max(last for _, last in reach)) // 2
    return round(_BOLD_DELAY * runs[0].response.rate) if kind_of(runs) == "bold" else 0


def _rows(length: int, repeats: int, columns: slice, device: Device) -> Iterator[tuple[int, int]]:
    step = block_values(device) // (4 * repeats * (columns.stop - columns.start))
    return spans(0, length, max(1, step))


def _array_blocks(
    array: Any, prediction: Matrix | None, columns: slice, device: Device
) -> Iterator[list[Array]]:
    for first, last in _rows(array.shape[1], array.shape[0], columns, device):
        block = array[:, first:last, columns]
        if isinstance(block, np.ma.MaskedArray):
            block = np.ma.filled(block.astype(np.float64), np.nan)
        blocks = [device.put(block, np.float64)]
        if prediction is not None:
            blocks.append(
                fetch(prediction, device, slice(first, last), columns, np.float64)[None, ...]
            )
        yield blocks


def _run_blocks(
    paired: Paired, table: RepeatTable, columns: slice, device: Device
) -> Iterator[list[Array]]:
    """Invalid samples are gaps, as are those that a repeat does not show."""
    baselines = [paired.baselines(series, columns) for series in range(len(paired.series))]
    xp, gap = device.xp, device.put(np.full((1, columns.stop - columns.start), np.nan))
    for first, last in _rows(table.runs.shape[1], len(table.runs), columns, device):
        runs, times = table.runs[:, first:last], table.times[:, first:last]
        # Each series is gathered run by run after the `gap`, and then laid out as the table is.
        gathered, layout, count = [[gap] for _ in paired.series], np.zeros(runs.shape, int), 1
        for run in np.flatnonzero(np.isin(paired.numbers, runs)):
            each = paired.inputs[run]
            at = times - each.first
            here = (runs == paired.numbers[run]) & (at >= 0) & (at < each.length)
            if each.valid is not None:
                here[here] = each.valid[at[here]]
            if not here.any():
                continue
            rows, order = np.unique(at[here], return_inverse=True)
            layout[here], count = count + order, count + len(rows)
            for parts, series, baseline in zip(gathered, paired.series, baselines, strict=True):
                own = series[run]
                values = own.read(int(rows[0]), int(rows[-1]) + 1, columns, np.float64, device)
                level = own.level(columns) - baseline[run] + 0 * own.summary.variance[columns]
                parts.append(rows_of(values, rows - rows[0], device))
                parts[-1] += device.put(level)
        wanted = device.put(layout.ravel())
        blocks = (xp.take(xp.concat(parts), wanted, axis=0) for parts in gathered)
        yield [xp.reshape(block, (*runs.shape, -1)) for block in blocks]


def _pooled(blocks: Iterable[list[Array]], device: Device) -> Values:
    """Sums that add over stimuli, (10, channels), from responses with gaps and any prediction.

    Each block is (repeats, samples, channels), though all repeats may share one prediction.
    `_result` names the rows.
    """
    xp = device.xp
    pairs: Any = 0.0
    singles: Any = 0.0
    shown: Any = 0.0
    origins: list[Array] = []
    for block in blocks:
        repeats = block[0].shape[0]
        require(_EACH_PAIR * repeats**2, f"pairing {repeats:,} repeats", "pass fewer of them")
        series = [by_channel(each, device) for each in block]
        seen = xp.isfinite(series[0])
        mask, gaps = xp.astype(seen, xp.float64), ~seen
        # Sums about a repeat's first value do not cancel, and are zero if it is constant.
        first = xp.argmax(xp.astype(seen, xp.int8), axis=2, keepdims=True)
        begun = xp.take_along_axis(seen, first, axis=2)
        firsts = (xp.take_along_axis(xp.broadcast_to(e, seen.shape), first, axis=2) for e in series)
        found = [xp.where(begun, each, xp.nan) for each in firsts]
        origins = [
            xp.where(xp.isnan(old), new, old)
            for old, new in zip(origins or found, found, strict=True)
        ]
        y, *predicted = (
            filled(e - o, gaps, 0.0, device) for e, o in zip(series, origins, strict=True)
        )
        pairs = pairs + xp.stack([mask @ mask.mT, y @ mask.mT, y @ y.mT])
        for each in predicted:
            singles = singles + xp.stack([xp.vecdot(each, other) for other in (mask, y, each)])
        depth = xp.sum(mask, axis=1)
        showing = xp.astype(depth > 0, xp.float64)
        shown = shown + xp.sum(xp.stack([showing / xp.clip(depth, min=1.0), showing]), axis=2)
    count, total, products = xp.unstack(pairs)
    freedom = xp.clip(count - 1, min=0.0)
    covariance = products - total * total.mT / (freedom + 1)
    own, own_freedom, own_total = map(xp.linalg.diagonal, (covariance, freedom, total))
    apart = device.put(1 - np.eye(count.shape[1]))
    scale = xp.sqrt(own_freedom / xp.where(own > 0, own, xp.inf))
    scales = scale[:, :, None] * scale[:, None, :] * apart
    varying = xp.where(scales > 0, freedom, 0.0)
    alone, with_y, squares = xp.unstack(singles) if predicted else [xp.zeros_like(own)] * 3
    level = alone / (own_freedom + 1)
    by_pair = xp.stack([covariance * apart, freedom * apart, covariance * scales, varying])
    by_repeat = xp.stack([own, own_freedom, with_y - level * own_total, squares - level * alone])
    return to_host(xp.concat([xp.sum(by_pair, axis=(2, 3)), xp.sum(by_repeat, axis=2), shown]))


def _result(sums: Values, channels: Channels, with_model: bool) -> NoiseCeiling:
    def positive(values: Values) -> Values:
        return np.where(values > 0, values, np.nan)

    shared, pairs, correlated, varying, squares, freedom, with_prediction, predicted = sums[:8]
    explainable = correlated / positive(varying)
    signal = shared / positive(pairs) + 0 * explainable
    noise = squares / positive(freedom) - signal
    of_mean = positive(signal + noise * sums[8] / positive(sums[9]))
    cc_max = np.sqrt(positive(signal) / of_mean)
    if not with_model:
        return NoiseCeiling(explainable, signal, noise, cc_max, channels)
    spread = np.sqrt(positive(freedom) * np.where(predicted <= 0, np.inf, predicted) * of_mean)
    cc_abs = with_prediction / spread
    return NoiseCeiling(explainable, signal, noise, cc_max, channels, cc_abs, cc_abs / cc_max)
