"""The cleaning of responses when none is given: what their kind implies, or else what they need.

Drift and each run's baseline are both a few slow signals. Taking them out of the responses takes
them out of the features too, so they go where they hold more of the responses than the features
could account for. Only shares of variance are compared, which no offset, scale or dtype changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from encoding.defaults.excerpts import about_mean, in_own_order, read_excerpt, valid_rows
from encoding.design.recording import Inputs
from encoding.features.events import Events
from streams.cleaning import Cleaning, can_remove_drift, drift_signals, kind_of, usual_cleaning
from streams.clock import Clock
from streams.compute.devices import Device
from streams.events import EventTable
from streams.matrices import Indices, Matrix, Values, as_matrix
from streams.resampling import resample
from streams.run import Run, Stimulus
from streams.stream import Stream

_ROWS, _COLUMNS = 128, 128
_MOST_ROWS, _FEWEST_RUNS = 1024, 8
_MOST_COSINES, _FEWEST_SIGNALS = 12, 8
_STRETCHES = 5
# Thresholds on the share of the variance that a step of cleaning would remove.
_SLIGHT, _MUCH, _NEARLY_ALL = 0.05, 0.25, 0.9


@dataclass(frozen=True, eq=False)
class _Excerpt:
    """Some `rows` of a run of `length` samples."""

    length: int
    rows: Indices
    features: Values
    response: Values


def default_cleaning(runs: Sequence[Run]) -> Cleaning:
    """The cleaning that suits `runs` where there is no model. Stimuli stand in for features."""
    if not measures_cleaning(runs):
        return usual_cleaning(kind_of(runs))
    return measure_cleaning(runs, _plainly(runs))[0]


def measure_cleaning(runs: Sequence[Run], inputs: Sequence[Inputs]) -> tuple[Cleaning, str]:
    """The cleaning that `runs`, whose features are in `inputs`, show a need of, and why."""
    excerpts = _excerpts(inputs)
    rate, period = float(runs[0].response.rate), Cleaning().drift
    assert period is not None
    if _all_between_runs(excerpts):
        return Cleaning(None, "day", False), "measured: the features differ mostly between runs"
    if all(can_remove_drift(run, period) for run in runs) and _drifts(excerpts, period * rate):
        return Cleaning(period, "run", False), "measured: the responses drift"
    own, reason = _own_baselines(excerpts)
    return Cleaning(None, "run" if own else "day", False), f"measured: no drift, and {reason}"


def measures_cleaning(runs: Sequence[Run]) -> bool:
    """Whether the responses' kind leaves their cleaning open."""
    return kind_of(runs) not in ("bold", "counts")


def _plainly(runs: Sequence[Run]) -> list[Inputs]:
    """The runs with their stimuli as features, or for events their commonest types."""
    named = [r.stimulus if isinstance(r.stimulus, Mapping) else {"": r.stimulus} for r in runs]
    tables = [each for own in named for each in own.values() if isinstance(each, EventTable)]
    types, counts = np.unique([kind for table in tables for kind in table.type], return_counts=True)
    common = types[np.argsort(-counts, kind="stable")[:_COLUMNS]].tolist()

    def on_clock(stimulus: Stimulus, clock: Clock) -> Matrix:
        if isinstance(stimulus, Stream):
            return as_matrix(resample(stimulus, clock))
        if not common:
            return np.zeros((clock.length, 1))
        return as_matrix(Events(common).on_clock(stimulus, clock, Device()))

    inputs = []
    for run, own in zip(runs, named, strict=True):
        features = [on_clock(own[name], run.response.clock) for name in sorted(own)]
        inputs.append(Inputs(str(run), features, as_matrix(run.response), "", run.valid))
    return inputs


def _excerpts(inputs: Sequence[Inputs]) -> list[_Excerpt]:
    """Samples from all over each of some runs, far enough apart to be nearly independent."""
    excerpts: list[_Excerpt] = []
    alike = len({tuple(each.shape[1] for each in run.features) for run in inputs}) == 1
    for run in in_own_order(inputs):
        if len(excerpts) >= _FEWEST_RUNS and sum(len(e.rows) for e in excerpts) >= _MOST_ROWS:
            break
        rows = valid_rows(run)
        if len(rows) > _ROWS:  # jittered, so as not to beat with a rhythm
            places = np.arange(_ROWS) + np.random.default_rng(0).random(_ROWS)
            rows = rows[np.unique((places * len(rows) / _ROWS).astype(int))]
        shown = [read_excerpt(each, rows, _COLUMNS) for each in run.features if alike]
        features = np.hstack([np.zeros((len(rows), 1)), *shown])
        response = read_excerpt(run.response, rows, _COLUMNS)
        excerpts.append(_Excerpt(len(run.response), rows, features, response))
    return excerpts


def _all_between_runs(excerpts: list[_Excerpt]) -> bool:
    """Whether a baseline for each run would leave next to nothing of the features."""
    _, shares, chance = _between([each.features for each in excerpts])
    return bool(max(shares.mean(), chance) > _NEARLY_ALL)


def _drifts(excerpts: list[_Excerpt], period: float) -> bool:
    """Whether signals slower than `period` samples hold too much of the responses."""
    bases = {}
    for each in excerpts:
        cosines = min(int(2 * each.length / period), _MOST_COSINES)
        if len(each.rows) >= 4 * (cosines + 2):
            bases[each] = np.linalg.qr(about_mean(drift_signals(each.rows, each.length, cosines)))[
                0
            ]
    if not bases:
        return False

    def slow_part(blocks: list[Values]) -> tuple[Values, Values]:
        """(signals, columns) in the columns' SDs, and its share of each column's variance."""
        blocks = [about_mean(block) for block in blocks]
        part = np.vstack([b.T @ block for b, block in zip(bases.values(), blocks, strict=True)])
        total = _power(np.vstack(blocks))
        return part[:, total > 0] / np.sqrt(total[total > 0]), _shares(_power(part), total)

    responses, shares = slow_part([each.response for each in bases])
    features, feature_shares = slow_part([each.features for each in bases])
    chance = len(responses) / sum(len(each.rows) - 1 for each in bases)
    # In the channels that show it most, as air and dead channels have no drift.
    share, lost = float(np.quantile(shares, 0.75)), float(feature_shares.mean())
    if share < chance * (1 + 4 * np.sqrt(2 / len(responses))) + _SLIGHT or lost > _NEARLY_ALL:
        return False
    if _odds(share) > 3 * _odds(max(chance, lost)):
        return lost < 0.5 or not _predicted(responses, features)
    return lost < 0.5 and len(responses) >= _FEWEST_SIGNALS and not _predicted(responses, features)


def _own_baselines(excerpts: list[_Excerpt]) -> tuple[bool, str]:
    """Whether each run needs a baseline of its own, and why."""
    responses, features = [e.response for e in excerpts], [e.features for e in excerpts]
    if len(excerpts) == 1:
        count = max(1, min(_STRETCHES, len(responses[0]) // 4))
        _, shares, chance = _between(np.array_split(responses[0], count))
        slow = _between(np.array_split(features[0], count))[1].mean()
        if slow > _MUCH + chance and _odds(shares.mean()) < 2 * _odds(slow):
            return False, "the one run's level moves no more than its features do"
        return True, "one run cannot show that runs share a level"
    levels, shares, chance = _between(responses)
    means, feature_shares, _ = _between(features)
    if feature_shares.max() > _MUCH + 2 * chance and _predicted(levels, means):
        return False, "the features predict the runs' means"
    # Means that agree far better than chance were taken out run by run.
    if feature_shares.mean() > _MUCH and chance / 4 < shares.mean() < 1.5 * chance:
        return False, "the runs share one level"
    return True, "the features do not account for the runs' means"


def _between(
    parts: list[Values],
) -> tuple[Values, Values, float]:
    """The parts' means in SDs, their share of each column's variance, and that share by chance."""
    counts = np.array([len(each) for each in parts])
    values = about_mean(np.concatenate(parts))
    means = np.add.reduceat(values, np.cumsum(counts) - counts) / counts[:, None]
    total = _power(values)
    scaled = means[:, total > 0] / np.sqrt(total[total > 0] / len(values))
    return scaled, _shares(counts @ means**2, total), (len(parts) - 1) / max(len(values) - 1, 1)


def _predicted(levels: Values, means: Values) -> bool:
    """Whether ridge on the features' slow `means` predicts response `levels` that it leaves out."""
    count = len(levels)
    if count < 4 or not levels.any() or not np.ptp(means, axis=0).any():
        return False
    levels = levels - levels.mean(axis=0)
    vectors, sizes, _ = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)
    errors = []
    for penalty in np.mean(sizes**2) * np.logspace(-2, 1, 4):
        shrunk = vectors * sizes**2 / (sizes**2 + penalty)
        leverage = 1 / count + np.sum(shrunk * vectors, axis=1, keepdims=True)
        errors.append(np.sum(((levels - shrunk @ (vectors.T @ levels)) / (1 - leverage)) ** 2))
    return bool(min(errors) < (1 - max(0.1, 3 / count)) * np.sum(levels**2))


def _power(values: Values) -> Values:
    return np.asarray(np.einsum("ij,ij->j", values, values))


def _shares(part: Values, total: Values) -> Values:
    """For the columns that vary. A single zero if none does."""
    return part[total > 0] / total[total > 0] if total.any() else np.zeros(1)


def _odds(share: float) -> float:
    return share / max(1 - share, 1e-12)
