"""Retrieval of passages: which stretch of a story, of all those given, goes with each response."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.backward.model import BackwardModel, backward_exposure
from decoding.cosines import level_and_spread, unit_rows
from decoding.decoder import Decoder
from decoding.likelihood.candidates import Distinct, Signatures
from decoding.likelihood.identification import Identification
from decoding.likelihood.likelihood import exposure_of
from decoding.responses import fitted, flags
from encoding.design.bands import Band
from encoding.design.recipe import as_runs, stimulus_for
from encoding.features.base import FeatureSpace
from encoding.features.words.space import WordRate, WordSpace
from streams.compute.devices import Device, resolve_device, to_host
from streams.errors import InputError
from streams.run import Run
from streams.sources import spans

_TILE_VALUES = 2**23
_KEPT_PASSAGES = 2000
# A rate that varies by less than this share of itself only shows rounding.
_EVEN = 1e-4

_Series = tuple[list[NDArray[Any]], list[NDArray[Any]], list[NDArray[Any]], list[NDArray[np.bool_]]]
"""By run: what the response gives, what the stimulus should give, its features, what is valid."""


def retrieve_passages(
    decoder: BackwardModel | Decoder,
    runs: Run | Sequence[Run],
    seconds: float = 20,
    *,
    word_rate: bool = False,
    allow_fitted: bool = False,
    repeats: str | None = None,
) -> Identification:
    """Cut held-out `runs` into passages, and pick for each response the passage that fits it best.

    A BackwardModel compares its decoded features with each passage's, and a Decoder the whitened
    response with each passage's prediction. Either way the score is a cosine, which the result
    holds in place of `log_likelihood`. Passages do not overlap, and a repeated one is one
    candidate. What is left at the end of a run, and passages with under half their samples valid,
    are not identified.

    Parameters
    ----------
    decoder : BackwardModel or Decoder
        Fitted on other runs, unless `allow_fitted`, and on other stories, unless `repeats="apart"`.
    seconds : float
        The length of a passage, rounded to whole samples.
    word_rate : bool
        Let the rate of speech count. It tells passages apart whatever they say, so by default it
        is taken out of word features, unless `WordRate` is all that the decoder has of the words.
    """
    runs = as_runs(runs)
    if not isinstance(decoder, BackwardModel | Decoder):
        raise TypeError(f"expected a BackwardModel or a Decoder, not a {type(decoder).__name__}")
    find = partial(_retrieve, decoder, seconds, word_rate)
    seen = exposure_of(decoder) if isinstance(decoder, Decoder) else backward_exposure(decoder)
    return seen.on_unseen(find, runs, allow_fitted, repeats)


def _retrieve(
    decoder: BackwardModel | Decoder, seconds: float, word_rate: bool, runs: list[Run]
) -> Identification:
    device, rate = resolve_device(decoder.device), float(runs[0].response.rate)
    if not (isinstance(seconds, Real) and 0.5 < seconds * rate < np.inf):
        raise InputError(f"a passage must last at least a sample, {1 / rate:g} s, not {seconds!r}")
    length = round(seconds * rate)
    series = _decoded if isinstance(decoder, BackwardModel) else _predicted
    found, expected, shown, valid = series(decoder, runs, device, word_rate)

    def cut(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        whole = np.concatenate([part[: len(part) // length * length] for part in parts])
        return whole.reshape(len(whole) // length, length * int(np.prod(whole.shape[1:])))

    asked = np.flatnonzero(2 * cut(valid).sum(axis=1) >= length)
    distinct = _distinct(cut(shown)) if len(asked) else None
    if distinct is None or len(distinct.first) < 2:
        raise InputError(
            f"{runs[0]}: the runs hold fewer than two different passages of {seconds:g} s; pass "
            "more runs, or fewer `seconds`"
        )
    queries = unit_rows(cut([x * v[:, None] for x, v in zip(found, valid, strict=True)])[asked])
    candidates = device.put(unit_rows(cut(expected)[distinct.first]))

    stimulus, kept = distinct.of_instant[asked], []
    rank, choice = np.empty((2, len(asked)), np.int64)
    for first, last in spans(0, len(asked), max(1, _TILE_VALUES // len(distinct.first))):
        scores = to_host(device.put(queries[first:last]) @ candidates.T)
        truth = np.take_along_axis(scores, stimulus[first:last, None], axis=1)
        rank[first:last], choice[first:last] = (scores >= truth).sum(axis=1), scores.argmax(axis=1)
        kept.append(scores[: max(0, _KEPT_PASSAGES - first), stimulus[:_KEPT_PASSAGES]])
    return Identification(
        run=cut([np.full(len(each), index) for index, each in enumerate(valid)])[asked, 0],
        time=cut([run.response.times for run in runs])[asked, 0],
        stimulus=stimulus,
        choice=choice,
        rank=rank,
        n_right=np.ones(len(asked), np.int64),
        n_candidates=len(distinct.first),
        n_distractors=0,
        n_excluded=0,
        tolerance=0.0,
        log_likelihood=np.concatenate(kept),
    )


def _decoded(decoder: BackwardModel, runs: list[Run], device: Device, word_rate: bool) -> _Series:
    state = fitted(decoder.state, decoder)
    expected = shown = [state.targets.of(run, device) for run in runs]
    centre, spread = level_and_spread(np.concatenate(shown))
    # Decoded features keep their shrinkage, so that those decoded best count most.
    found = [
        (np.asarray(decoder.predict(run)).reshape(each.shape) - state.mean) / spread
        for run, each in zip(runs, shown, strict=True)
    ]
    space = state.targets.features
    if not word_rate and _of_words({"features": space}):
        expected, slope = _at_even_rate("features", space, shown, runs, device)
        if len(slope) > 1:  # take the word rate's direction out of the decoded features too
            along = unit_rows((slope / spread)[None])
            found = [each - (each @ along.T) @ along for each in found]
    valid = [state.targets.seen(flags(run)) for run in runs]
    return found, [(each - centre) / spread for each in expected], shown, valid


def _predicted(decoder: Decoder, runs: list[Run], device: Device, word_rate: bool) -> _Series:
    design = decoder.model.design
    spaces = decoder.model.design.feature_spaces
    by_run = [design.features(run.stimulus, run.response.clock, device) for run in runs]
    features = {name: [np.asarray(each[at]) for each in by_run] for at, name in enumerate(spaces)}
    shown = [np.hstack(parts) for parts in zip(*features.values(), strict=True)]
    for name in [] if word_rate else _of_words(spaces):
        features[name] = _at_even_rate(name, spaces[name], features[name], runs, device)[0]
    # Not cleaned as this run's response is: that would tell its own passages from the others.
    expected = [
        decoder.predict_features([each[at] for each in features.values()], name=str(run))
        for at, run in enumerate(runs)
    ]
    return [decoder.whitened(run) for run in runs], expected, shown, [flags(run) for run in runs]


def _of_words(spaces: Mapping[str, FeatureSpace]) -> list[str]:
    """The names of the word spaces, if any of them holds more than the rate."""
    names = [name for name, space in spaces.items() if isinstance(space, WordSpace)]
    return [] if all(isinstance(spaces[name], WordRate) for name in names) else names


def _at_even_rate(
    name: str, space: Any, features: list[NDArray[Any]], runs: list[Run], device: Device
) -> tuple[list[NDArray[Any]], NDArray[Any]]:
    """Each run's features as if all samples had as many words, and what one more word adds."""
    counter = WordRate(at=space.at)
    counts = [
        np.asarray(counter.on_clock(stimulus_for(name, run.stimulus), run.response.clock, device))
        for run in runs
    ]
    level, spread = level_and_spread(np.concatenate(counts))
    if spread[0] < _EVEN * abs(level[0]):
        return features, np.zeros(features[0].shape[1])
    extra = [each - level for each in counts]
    products = sum(e[:, 0] @ each for e, each in zip(extra, features, strict=True))
    slope = products / (sum(map(len, counts)) * spread**2)
    evened = [(f - e * slope).astype(f.dtype) for e, f in zip(extra, features, strict=True)]
    return evened, slope


def _distinct(passages: NDArray[Any]) -> Distinct:
    signatures = Signatures([Band("passages", passages.shape[1])], [[passages]])
    return Distinct(signatures([passages], 0, len(passages)))
