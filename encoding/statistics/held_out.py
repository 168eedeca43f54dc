"""What the tests work on: held-out responses beside one prediction, wherever that came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.counts import Counted
from encoding.defaults.cleaning import default_cleaning
from encoding.design.recipe import Design, as_runs, channels_of
from encoding.holdout.record import none_seen
from encoding.model import Model
from encoding.pairing import Predicted
from encoding.scorer import Scorer
from encoding.scores import COUNT_METRICS, Paired, Scores, score
from encoding.solvers.noise import CountNoise
from encoding.statistics.validation import CrossValidation
from streams.channels import Channels
from streams.chunked.labelled import without_labels
from streams.cleaning import Cleaning
from streams.compute.devices import Device
from streams.compute.resident import resident_matrix
from streams.compute.stash import require
from streams.compute.work import HERE, Workspace
from streams.errors import InputError
from streams.matrices import Matrix
from streams.run import Run
from streams.stream import Stream

Prediction = Stream | NDArray[Any]
Predictor = Model | CrossValidation | Predicted | Prediction | Sequence[Prediction]
"""A model, a cross-validation, or predictions: one (samples, channels) array or Stream a run."""
Runs = Run | Sequence[Run] | None

# Run a's noise helps to predict run b just as b's helps to predict a, so a cross-validated score
# counts each chance agreement twice. For a linear model that at most doubles its variance.
_CROSS_VALIDATED_VARIANCE = 2.0
# The bytes of a held-out sample's marks, first showing and place among the blocks.
_EACH_SAMPLE = 130


@dataclass(frozen=True, eq=False)
class HeldOutPairs:
    """`inflation` is how much more a score varies than it would if predictions were fixed."""

    paired: Paired
    channels: Channels
    rate: float
    device: Device
    inflation: float = 1.0
    known: Scores | None = None
    counted: Counted | None = None
    """For one of the `COUNT_METRICS`. What has no noise of its own is taken to have Poisson's."""

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        runs: Runs,
        device: Device,
        memory: str | float | None,
        like: Predictor | None = None,
        metric: str = "r",
        work: Workspace = HERE,
        history: bool = True,
    ) -> "HeldOutPairs":
        """Samples that either `predictor` or `like` was trained on are left out.

        Plain predictions are cleaned as `like` cleans, or else as the responses ask. With
        `history`, a `metric` for counts is of the prediction that has seen the earlier spikes.
        """
        given = predictor.predicted.runs if isinstance(predictor, CrossValidation) else runs
        count = 0 if given is None else sum(len(run.response) for run in as_runs(given))
        require(_EACH_SAMPLE * count, f"resampling {count:,} samples", "pass fewer runs")
        own, other = _predicted(predictor, runs, device, like, work), None
        if isinstance(predictor, CrossValidation) and metric != "r":
            own = predictor.unscaled
        noise, history = own.noise or CountNoise(), history and own.with_history is not None
        if metric in COUNT_METRICS and history and own.with_history is not None:
            series, noise = own.with_history
            own = replace(own, predictions=[series])
        if isinstance(like, Model | CrossValidation):
            other = _predicted(like, runs or own.runs, device, None, work)
        if other and [len(each) for each in other.seen] == [len(each) for each in own.seen]:
            seen = [a | b for a, b in zip(own.seen, other.seen, strict=True)]
        else:
            seen = list(own.seen)
        setting = own.design.channels, float(own.design.rate), device
        known, inflation = None, 1.0
        if isinstance(predictor, CrossValidation):
            same = own is predictor.predicted and all(map(np.array_equal, seen, own.seen))
            known, inflation = predictor if same else None, _CROSS_VALIDATED_VARIANCE
        paired = known.paired if known else replace(own, seen=seen).paired(memory, device, work)
        counted = Counted(paired, noise, history) if metric in COUNT_METRICS else None
        return cls(paired, *setting, inflation, known, counted)

    def scores(self, work: Workspace = HERE) -> Scores:
        return self.known or score(self.paired, self.channels, device=self.device, work=work)

    def samples(self, seconds: float) -> int:
        """The samples in a block."""
        if not (isinstance(seconds, Real) and 0.5 < seconds * self.rate < np.inf):
            raise InputError(
                f"`block` must be at least one sample ({1 / self.rate:g} s) long, not {seconds!r}"
            )
        return round(seconds * self.rate)


def _predicted(
    predictor: Predictor, runs: Runs, device: str | Device, like: Predictor | None, work: Workspace
) -> Predicted:
    if isinstance(predictor, Predicted):
        return predictor
    if isinstance(predictor, CrossValidation):
        if runs is not None and len(as_runs(runs)) != len(predictor.predicted.runs):
            raise InputError("a cross-validation brings its own held-out runs; leave out `runs`")
        return predictor.predicted
    if isinstance(like, CrossValidation) and not isinstance(predictor, Model):
        matrices = as_matrices(predictor, _shapes(like.predicted.runs))
        return replace(like.predicted, predictions=[matrices], noise=None, with_history=None)
    if runs is None:
        raise InputError("pass the held-out runs as well, or the result of cross_validate")
    runs = as_runs(runs)
    if isinstance(predictor, Model):
        return held_out_from(predictor, runs, device, work)
    matrices = as_matrices(predictor, _shapes(runs))
    if isinstance(like, Model):
        return Predicted(like.design, runs, [matrices], none_seen(runs))
    return _plainly(runs, [matrices], None)


def _shapes(runs: Sequence[Run]) -> list[tuple[int, int]]:
    return [(len(run.response), run.response.width) for run in runs]


def held_out_from(
    model: Model, runs: list[Run], device: str | Device, work: Workspace = HERE
) -> Predicted:
    """Unlike a score, a statistic has no meaning on the training runs."""
    Scorer.of(model).refuse_fitted(runs, "the statistics would not be held-out; pass other runs")
    return Scorer.of(model).predicted(runs, device=device, work=work)


def pair_held_out(
    model: Model, runs: list[Run], device: Device, memory: str | float | None
) -> Paired:
    """Runs of which nothing is new to the model are missing; `numbers` lists the others."""
    return held_out_from(model, runs, device).paired(memory, device)


def pair_plainly(
    runs: list[Run],
    predictions: list[list[Matrix]],
    cleaning: Cleaning | None,
    device: Device,
    memory: str | float | None,
) -> Paired:
    """The runs' cleaned responses beside predictions that no Model made."""
    return _plainly(runs, predictions, cleaning).paired(memory, device)


def _plainly(
    runs: list[Run], predictions: list[list[Matrix]], cleaning: Cleaning | None
) -> Predicted:
    response = runs[0].response
    cleaning = cleaning or default_cleaning(runs)
    design = Design({}, cleaning, response.rate, channels_of(response), {})
    return Predicted(design, runs, predictions, none_seen(runs))


def as_matrices(predictions: Any, shapes: Sequence[tuple[int, ...]]) -> list[Matrix]:
    """One prediction a run, each checked against its response's shape."""
    listed = list(predictions) if isinstance(predictions, list | tuple) else [predictions]
    for each in listed:
        if not hasattr(each, "shape"):
            raise TypeError(
                "expected a fitted Model, the result of cross_validate, or predictions as arrays "
                f"or Streams, not a {type(each).__name__}"
            )
    if len(listed) != len(shapes):
        raise InputError(f"{len(shapes)} runs need one prediction each, not {len(listed)} in all")
    matrices = [
        resident_matrix(p if isinstance(p, Stream) else Stream.from_array(without_labels(p), 1))
        for p in listed
    ]
    for run, (matrix, shape) in enumerate(zip(matrices, shapes, strict=True)):
        if matrix.shape != shape:
            raise InputError(
                f"the prediction for run {run} has shape {matrix.shape}, but its response has "
                f"{shape}, as (samples, channels)"
            )
    return matrices


def q_values(p: NDArray[np.float64]) -> NDArray[np.float64]:
    """Benjamini and Hochberg's, among the channels that have a p-value."""
    from scipy.stats import false_discovery_control

    q, tested = np.full(len(p), np.nan), np.isfinite(p)
    if tested.any():
        q[tested] = false_discovery_control(p[tested])
    return q
