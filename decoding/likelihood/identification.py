"""Identification: which stimulus, of a set, caused each response."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammaln

from decoding.likelihood.candidates import Distinct, Signatures, complete
from decoding.likelihood.likelihood import Likelihood, clock_of
from decoding.prior.screen import Screen
from decoding.responses import flags
from encoding.design.bands import reach_of
from encoding.holdout.record import and_left_out
from encoding.holdout.showings import Showings
from encoding.holdout.shown import LazyShown
from encoding.model import Model
from encoding.results import Quantities, Quantity, Result
from streams.compute.devices import Array, Device, to_host
from streams.compute.memory import with_room
from streams.errors import InputError
from streams.events import EventTable
from streams.matrices import Matrix
from streams.run import Run, Stimuli
from streams.sources import spans
from streams.storage.cache import compute_cached
from streams.stream import Stream

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


Distractors = Stimuli | Run | Iterable[Stimuli | Run]

_TILE_VALUES = 2**23
_TILE_ROWS = 2048
_KEPT_SAMPLES = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Identification(Result):
    """Arrays have one value for each sample that was identified.

    Summaries count each distinct stimulus once, however often it was shown, so that always
    answering "blank screen" scores at chance.

    Attributes
    ----------
    run, time : Where the sample is; `time` is in seconds.
    stimulus : Which of the distinct stimuli was shown.
    choice : Which was picked, or −1 for a distractor.
    rank : 1 if the choice was right, and otherwise 1 + the wrong candidates that did as well.
    n_right : How many of the candidates count as right, given the tolerance.
    n_candidates : The distinct stimuli shown, and the `n_distractors`.
    n_excluded : Distractors that were left out because they were also shown.
    log_likelihood : (responses, stimuli at those same samples), for the first 2,000 samples.
    n_left_out : Samples that were not identified, as they show stimuli that were trained on.
    """

    run: NDArray[np.intp]
    time: NDArray[np.float64]
    stimulus: NDArray[np.intp]
    choice: NDArray[np.intp]
    rank: NDArray[np.int64]
    n_right: NDArray[np.int64]
    n_candidates: int
    n_distractors: int
    n_excluded: int
    tolerance: float
    log_likelihood: NDArray[np.float32]
    n_left_out: int = 0

    quantities: ClassVar[Quantities] = {
        "run": Quantity("run"),
        "time": Quantity("time", "s"),
        "rank": Quantity("rank of the stimulus shown"),
    }

    def _mean(self, values: NDArray[Any]) -> Any:
        return np.average(values, axis=-1, weights=1 / np.bincount(self.stimulus)[self.stimulus])

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.asarray(self.rank == 1)

    @property
    def accuracy(self) -> float:
        return float(self._mean(self.correct))

    @property
    def chance(self) -> float:
        """The accuracy of guessing."""
        return float(self._mean(self.n_right / self.n_candidates))

    def by_set_size(self, sizes: ArrayLike | None = None) -> "pd.DataFrame":
        """The expected accuracy, and chance, with the truth and `size` − 1 random wrong candidates.

        It is exact: the chance of drawing none of the candidates that outranked the truth.
        """
        import pandas as pd

        if sizes is None:
            sizes = np.unique(np.geomspace(2, self.n_candidates, 25).round().astype(int))
        sizes = np.atleast_1d(sizes)
        if sizes.dtype.kind not in "iu" or sizes.min() < 2 or sizes.max() > self.n_candidates:
            raise InputError(f"set sizes must be whole numbers from 2 to {self.n_candidates:,}")
        wrong = self.n_candidates - self.n_right
        drawn, beaten = np.minimum(sizes[:, None] - 1, wrong), wrong - (self.rank - 1)
        ways = gammaln(beaten + 1) - gammaln(np.maximum(beaten - drawn, 0) + 1)
        odds = np.exp(np.minimum(ways - gammaln(wrong + 1) + gammaln(wrong - drawn + 1), 0))
        columns = {
            "accuracy": self._mean(odds * (drawn <= beaten)),
            "chance": self._mean(self.n_right / (self.n_right + drawn)),
        }
        return pd.DataFrame(columns, index=pd.Index(sizes, name="size"))

    def plot(self) -> "Figure":
        """The likelihood matrix, beside accuracy against set size."""
        from decoding.figures import draw_identification

        within = f" within {self.tolerance:g} s" if self.tolerance else ""
        title = f"{self.accuracy:.1%} right{within} among {self.n_candidates:,}"
        return draw_identification(self.log_likelihood, self.by_set_size(), title)

    def __repr__(self) -> str:
        within = f" within {self.tolerance:g} s" if self.tolerance else ""
        return (
            f"Identification({self.accuracy:.1%} right{within} among {self.n_candidates:,}, chance "
            f"{100 * self.chance:.2g}%; median rank {np.median(self.rank):g}; "
            f"{len(self.rank):,} samples{and_left_out(self.n_left_out)})"
        )


def identify(
    decoder: Likelihood, runs: list[Run], tolerance: float, distractors: Distractors | None
) -> Identification:
    if not (isinstance(tolerance, Real) and 0 <= tolerance < np.inf):
        raise InputError(f"`tolerance` must be 0 or more seconds, not {tolerance!r}")
    design, device = decoder.model.design, decoder.device
    runs = list(map(design.without_gaps, runs))
    inputs = design.inputs(runs, device)
    signatures = Signatures(design.bands, [each.features for each in inputs])
    samples = [complete(design.bands, len(run.response)) for run in runs]
    valid = np.concatenate([flags(r)[s.start : s.stop] for r, s in zip(runs, samples, strict=True)])
    if not valid.any():
        raise InputError(f"{runs[0]}: no valid sample has all its lags inside its run")
    tiles = [tile for each in inputs for tile in _tiles(decoder, signatures, each.features)]
    predicted, marks = (np.concatenate(part) for part in zip(*tiles, strict=True))
    shown = Distinct(marks)
    # Every candidate loses the same baseline. Cleaning only the shown ones would favour them.
    baseline = predicted[valid].mean(axis=0) * (not decoder.calibration.shared)
    device = with_room(device, 4 * predicted.nbytes)
    xp, tile_values = device.xp, device.tile(_TILE_VALUES)
    candidates = device.put(predicted[shown.first] - baseline)
    pairs = list(zip(runs, samples, strict=True))
    responses = np.concatenate([decoder.whitened(r)[s.start : s.stop] for r, s in pairs])[valid]
    run_of = np.repeat(np.arange(len(runs)), [len(each) for each in samples])
    reach = min(math.floor(tolerance * design.rate + 1e-4), max(map(len, samples)))

    instants, stimulus = np.flatnonzero(valid), shown.of_instant[valid]
    rank, n_right, choice = np.empty((3, len(instants)), np.int64)
    truth, top = np.empty((2, len(instants)), np.float32)
    kept, observed = [], device.put(responses)
    for first, last in spans(0, len(instants), max(1, tile_values // len(predicted))):
        rows = slice(first, last)
        scores = _scores(observed[rows, :], candidates, device)
        right, once = _right(instants[rows], reach, run_of, shown)
        own = xp.take_along_axis(scores, device.put(right), axis=1)
        reached = to_host(xp.count_nonzero(scores >= xp.max(own, axis=1, keepdims=True), axis=1))
        own = to_host(own)
        truth[rows], n_right[rows] = own.max(axis=1), once.sum(axis=1)
        rank[rows] = 1 + reached - np.count_nonzero((own >= truth[rows, None]) & once, axis=1)
        choice[rows], top[rows] = (to_host(f(scores, axis=1)) for f in (xp.argmax, xp.max))
        if first < _KEPT_SAMPLES:
            head = scores[: min(last, _KEPT_SAMPLES) - first, :]
            kept.append(to_host(xp.take(head, device.put(stimulus[:_KEPT_SAMPLES]), axis=1)))

    added = excluded = 0
    needed = device.put(truth[:, None])
    for features, copied in _features_of(decoder, distractors, [i.shown for i in inputs]):
        for tile, marks in _tiles(decoder, signatures, features, tile_values // len(responses)):
            new, copied = ~shown.holds(marks) & ~copied[: len(tile)], copied[len(tile) :]
            added, excluded = added + int(new.sum()), excluded + int((~new).sum())
            if new.any():
                scores = _scores(observed, device.put(tile[new] - baseline), device)
                rank += to_host(device.xp.count_nonzero(scores >= needed, axis=1))
                choice[to_host(device.xp.max(scores, axis=1)) >= top] = -1
    if distractors is not None and not added + excluded:
        raise InputError(
            "the distractors hold no candidate: each must be longer than the model's lags, and a "
            "generator can be used only once"
        )
    if np.all(n_right == len(shown.first) + added):
        raise InputError(
            f"{runs[0]}: every candidate would count as right; pass runs that show several "
            "stimuli, a smaller `tolerance`, or `distractors`"
        )
    power = np.sum(responses[:_KEPT_SAMPLES] ** 2, axis=1, keepdims=True)
    return Identification(
        run_of[valid],
        np.concatenate([r.response.times[s.start : s.stop] for r, s in pairs])[valid],
        stimulus,
        choice,
        rank,
        n_right,
        len(shown.first) + added,
        added,
        excluded,
        float(tolerance),
        np.concatenate(kept) - power / 2,
    )


def _scores(responses: Array, candidates: Array, device: Device) -> Array:
    """−½‖y − ŷ‖², less the −½‖y‖² that all candidates share: (responses, candidates)."""
    return responses @ candidates.T - device.xp.vecdot(candidates, candidates) / 2


def _right(
    instants: NDArray[np.intp], reach: int, run_of: NDArray[np.intp], shown: Distinct
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """The stimuli shown within `reach` samples of each instant, in its run, and one flag each."""
    near = np.clip(instants[:, None] + np.arange(-reach, reach + 1), 0, len(run_of) - 1)
    near = np.where(run_of[near] == run_of[instants, None], near, instants[:, None])
    right = np.sort(shown.of_instant[near], axis=1)
    return right, np.diff(right, axis=1, prepend=-1) > 0


def _tiles(
    decoder: Likelihood, signatures: Signatures, features: Sequence[Matrix], rows: int = _TILE_ROWS
) -> Iterator[tuple[NDArray[np.float32], NDArray[np.float64]]]:
    """The whitened predictions and the signatures of a stimulus's complete instants."""
    samples = complete(decoder.model.design.bands, len(features[0]))
    for span in spans(samples.start, samples.stop, max(1, min(rows, _TILE_ROWS))):
        yield decoder.predict_features(features, *span), signatures(features, *span)


def _features_of(
    decoder: Likelihood, stimuli: Distractors | None, shown: Sequence[LazyShown | None]
) -> Iterator[tuple[list[Matrix], NDArray[np.bool_]]]:
    """Each one's features, and which of its complete instants are copies of `shown` ones."""
    design = decoder.model.design
    for stimulus in each_stimulus(() if stimuli is None else stimuli, decoder.model):
        clock = clock_of(decoder, stimulus)
        own = LazyShown.of_stimuli(stimulus, clock, design.spaces)
        features = design.features(stimulus, clock, decoder.device)
        copied, known = np.zeros(clock.length, bool), [each.read() for each in shown if each]
        # Exact copies have equal features. Recompressed ones do not, and are found by their frames.
        if any(each.is_lossy for each in known):
            compute_cached(features)
            showings = Showings([*known, own.read()], reach_of(design.bands), len(known))
            copied = showings.repeated_whole()[showings.starts[-2] :]
        samples = complete(design.bands, clock.length)
        yield features, copied[samples.start : samples.stop]


def each_stimulus(stimuli: Distractors, model: Model) -> Iterator[Stimuli]:
    """One stimulus or many, one at a time. A Run stands for its stimulus."""
    kinds = (Stream, EventTable, Mapping, Run)
    single = isinstance(stimuli, (*kinds, str, np.ndarray)) or not isinstance(stimuli, Iterable)
    listed: Any = [stimuli] if single else stimuli
    for each in listed:
        if not isinstance(each, kinds):
            raise TypeError(
                f"expected stimuli as Streams, not a {type(each).__name__}; use a reader such as "
                "read_images(path) or read_video(path), or Stream.from_array(array, rate=...)"
            )
        if isinstance(each, Stream) and model.design.stimuli:
            yield Screen.of(model).paced(each)
        else:
            yield each.stimulus if isinstance(each, Run) else each
