"""What a reader should know of the data before trusting the maps."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.reports.traces import Traces
from encoding.model import Model
from encoding.scorer import Scorer

Check = tuple[str, str]
"""A level, "good", "note" or "warning", and a sentence."""

_PREDICTED_R2, _TOO_GOOD_R, _FEW_SAMPLES, _MUCH = 0.02, 0.99, 50, 0.2


def checks_of(
    model: Model, maps: Mapping[str, NDArray[Any]], traces: Traces | None, plural: str
) -> Iterator[Check]:
    total = len(model.channels)
    faults = Counter(model.unfitted.values())
    if not faults:
        yield "good", f"All the {plural} vary, are finite, and were fitted."
    for reason, count in faults.items():
        yield "warning", f"Not fitted: {count:,} of {total:,} {plural}, which are {reason}."
    if model.solution.takes_runs or Scorer.of(model).knows_stimuli:
        runs = model.solution.earlier.recordings if model.solution.takes_runs else model.runs
        length = sum(run.samples for run in model.runs)
        yield _censored("training", length, sum(int(each.flags().sum()) for each in runs))
    if traces is not None:
        yield _censored("held-out", traces.length, traces.valid)
        if traces.valid < _FEW_SAMPLES:
            yield "warning", f"Only {traces.valid} samples are held out, so scores are rough."
    yield from _scores(model, maps, plural)
    yield from _penalties(model, plural)


def _censored(which: str, length: int, valid: int) -> Check:
    if length == valid:
        return "good", f"All {length:,} {which} samples are valid."
    level = "warning" if length - valid > _MUCH * length else "note"
    return level, f"Left out as invalid: {length - valid:,} of {length:,} {which} samples."


def _scores(model: Model, maps: Mapping[str, NDArray[Any]], plural: str) -> Iterator[Check]:
    if "r" not in maps:
        rough = " R² within the training runs is a little optimistic." * ("cv_r2" in maps)
        yield "warning", f"No held-out runs were scored.{rough}"
        return
    r = maps["r"]
    if unscored := int(np.sum(np.isnan(r) & (model.solution.faults == 0))):
        yield (
            "warning",
            f"Not scored: {unscored:,} of the fitted {plural}, which are constant or not finite in "
            "the held-out runs.",
        )
    if count := int(np.sum(r > _TOO_GOOD_R)):
        yield (
            "warning",
            f"Held-out r is above {_TOO_GOOD_R} in {count:,} of the {plural}, which noisy "
            "recordings seldom allow. Check that the response is not among the features.",
        )
    if "r2" in maps and np.isfinite(r).any() and not np.any(maps["r2"] > 0):
        yield (
            "warning",
            f"None of the {plural} is predicted better than by its mean. Check the lags, and that "
            "stimulus and response share a clock.",
        )


def _penalties(model: Model, plural: str) -> Iterator[Check]:
    """Noise rightly takes the largest penalty, so only predicted channels are counted."""
    grid = model.solution.offered_alphas  # the default follows the data, and is wide
    if grid is None or len(grid) < 2:
        return
    alpha = model.alpha[model.cv_r2 > _PREDICTED_R2]
    ends = {"smallest": np.min(grid), "largest": np.max(grid)}
    counts = {end: int(np.isclose(alpha, at, 1e-6, 0).sum()) for end, at in ends.items()}
    for end, count in counts.items():
        if count > _MUCH * len(alpha):
            yield (
                "warning",
                f"{count:,} of the {len(alpha):,} predicted {plural} took the {end} penalty on "
                f"offer, {ends[end]:.3g}. A wider range of `alphas` may fit them better.",
            )
    if len(alpha) and max(counts.values()) <= _MUCH * len(alpha):
        inside = len(alpha) - sum(counts.values())
        share = f"{inside:,} of the {len(alpha):,} predicted {plural}"
        yield "good", f"The penalty of {share} is inside the range on offer."
