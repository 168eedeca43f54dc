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
from encoding.scores import BLOCK_VALUES, Paired
from encoding.statistics.held_out import Prediction, as_matrices, pair_held_out, pair_plainly
from encoding.statistics.repeat_tables import RepeatTable, repeat_tables
from encoding.statistics.resampling import left_out
from streams.channels import Channels, Columns
from streams.cleaning import Cleaning, kind_of
from streams.compute.devices import Device
from streams.errors import InputError
from streams.matrices import Matrix, Values
from streams.run import Run
from streams.sources import spans

if TYPE_CHECKING:
    pass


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
        have gaps of NaN.
    model : Model, or a prediction (samples, channels)
        A Model needs runs, which it must not have been fitted on.
    cleaning : Cleaning
        For runs. By default the model's, or what suits the responses' `kind`.
    """
    if isinstance(repeats, Run) or (
        isinstance(repeats, Sequence) and all(isinstance(each, Run) for each in repeats)
    ):
        return _of_runs(as_runs(repeats), model, cleaning, device, memory)
    if isinstance(model, Model) or cleaning is not None:
        raise InputError(
            "a Model or a `cleaning` needs the repeats as Runs; an array goes with a prediction"
        )
    array: Any = repeats if hasattr(repeats, "shape") else np.asarray(repeats)
    if array.ndim != 3 or array.shape[0] < 2 or array.shape[1] < 3 or not array.shape[2]:
        raise InputError(
            "repeats must have shape (repeats, samples, channels), with at least 2 repeats of 3 "
            f"samples, not {array.shape}"
        )
    prediction = None if model is None else as_matrices(model, [array.shape[1:]])[0]
    count, _, width = array.shape
    sums = [
        _pooled(_array_blocks(array, prediction, slice(*span)))
        for span in spans(0, width, _width(count))
    ]
    return _result(np.hstack(sums), Columns(width, {}), model is not None)


def _of_runs(
    runs: list[Run], model: Any, cleaning: Cleaning | None, device: str | Device, memory: Any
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
        paired = pair_plainly(runs, given, cleaning, memory)
    # Trials in shuffled order must all be read at once, so fewer channels are taken at a time.
    scattered = max(1 if each.in_order else each.runs.size for each in tables)
    width = min(_width(max(len(each.runs) for each in tables)), BLOCK_VALUES // (2 * scattered))
    sums = np.hstack(
        [
            np.sum([_pooled(_run_blocks(paired, table, columns)) for table in tables], axis=0)
            for columns in paired.column_blocks(max(width, 1))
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


def _width(repeats: int) -> int:
    return int(np.clip(BLOCK_VALUES // (4 * repeats**2), 1, 1024))


def _rows(length: int, repeats: int, columns: slice) -> Iterator[tuple[int, int]]:
    return spans(0, length, max(1, BLOCK_VALUES // (2 * repeats * (columns.stop - columns.start))))


def _array_blocks(array: Any, prediction: Matrix | None, columns: slice) -> Iterator[list[Values]]:
    for first, last in _rows(array.shape[1], len(array), columns):
        block = np.ma.filled(np.ma.asarray(array[:, first:last, columns], np.float64), np.nan)
        predicted = 0.0 if prediction is None else prediction[first:last, columns]
        yield [block, predicted + np.zeros_like(block)]


def _run_blocks(paired: Paired, table: RepeatTable, columns: slice) -> Iterator[list[Values]]:
    """Invalid samples are gaps, as are those that a repeat does not show."""
    places = {number: place for place, number in enumerate(paired.numbers)}
    baselines = [paired.baselines(series, columns) for series in range(len(paired.series))]
    for first, last in _rows(table.runs.shape[1], len(table.runs), columns):
        runs, times = table.runs[:, first:last], table.times[:, first:last]
        blocks = np.zeros((2, *runs.shape, columns.stop - columns.start))
        blocks[0] = np.nan
        for number in places.keys() & set(np.unique(runs).tolist()):
            run, here = places[number], runs == number
            if (valid := paired.inputs[run].valid) is not None:
                here[here] = valid[times[here]]
            rows = times[here]
            for block, series, baseline in zip(blocks, paired.series, baselines, strict=False):
                if len(rows):
                    own = series[run]
                    values = own.read(rows.min(), rows.max() + 1, columns, np.float64)
                    level = own.level(columns) - baseline[run] + 0 * own.summary.variance[columns]
                    block[here] = values[rows - rows.min()] + level
        yield list(blocks)


def _pooled(blocks: Iterable[list[Values]]) -> Values:
    """Sums that add over stimuli, (10, channels), from responses and predictions with gaps.

    Each block is (repeats, samples, channels). `_result` names the rows.
    """
    pairs: Any = 0.0
    singles: Any = 0.0
    shown: Any = 0.0
    origins = None
    for block in blocks:
        y, predicted = (np.ascontiguousarray(each.transpose(2, 0, 1)) for each in block)
        seen = np.isfinite(y)
        if origins is None:
            origins = np.full((2, *y.shape[:2], 1), np.nan)
        for origin, values in zip(origins, (y, predicted), strict=True):
            # Sums about a repeat's first value do not cancel, and are zero if it is constant.
            found = np.take_along_axis(np.where(seen, values, np.nan), seen.argmax(2)[..., None], 2)
            np.copyto(origin, found, where=np.isnan(origin))
        y, predicted = np.where(seen, [y, predicted] - origins, 0)
        mask, depth = seen.astype(np.float64), seen.sum(axis=1)
        pairs += np.array([mask @ mask.mT, y @ mask.mT, y @ y.mT])
        singles += np.array([np.vecdot(predicted, other) for other in (mask, y, predicted)])
        shown += np.array([np.sum((depth > 0) / np.maximum(depth, 1), 1), np.sum(depth > 0, 1)])
    count, total, products = pairs
    freedom = np.maximum(count - 1, 0)
    covariance = products - total * total.mT / np.maximum(count, 1)
    own, own_freedom, own_total = (np.diagonal(m, 0, 1, 2) for m in (covariance, freedom, total))
    apart = 1 - np.eye(count.shape[1])
    scale = np.sqrt(own_freedom / np.where(own > 0, own, np.inf))
    scales = scale[:, :, None] * scale[:, None, :] * apart
    level = singles[0] / (own_freedom + 1)
    by_pair = [covariance * apart, freedom * apart, covariance * scales, freedom * (scales > 0)]
    by_repeat = [own, own_freedom, singles[1] - level * own_total, singles[2] - level * singles[0]]
    return np.vstack([np.sum(by_pair, axis=(2, 3)), np.sum(by_repeat, axis=2), shown])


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
