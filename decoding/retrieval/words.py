"""Retrieval of words: which candidates lie nearest to the embedding decoded for each sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from decoding.backward.model import BackwardModel, backward_exposure
from decoding.cosines import level_and_spread, unit_rows
from decoding.responses import Response, as_run, fitted, flags
from decoding.targets import AT_ONCE
from encoding.design.recipe import as_runs, stimulus_for
from encoding.features.words.space import Words, WordSpace, as_words, require_words, word_positions
from encoding.features.words.vocabulary import VocabularySpace, bare
from encoding.holdout.showings import showings_of
from encoding.results import Quantities, Quantity, Result, titled
from streams.compute.devices import resolve_device, to_host
from streams.errors import InputError, check_count
from streams.run import Run
from streams.sources import spans

if TYPE_CHECKING:
    import pandas as pd

_TILE_VALUES = 2**22
_MOST_CANDIDATES = 100_000
_MOST_RANKS = 2**28


@dataclass(frozen=True, eq=False, repr=False)
class WordRetrieval(Result):
    """Where each spoken word ranked among the candidates, at the sample in which it was spoken.

    Summaries count each distinct word once, so that always answering "the" scores at chance.

    Attributes
    ----------
    run, time, word, rank : One value a spoken word. Rank 1 is the nearest candidate.
    percentile : The mean share of the other candidates that a word outranked.
    accuracy : How often it was among the `top`.
    chance_percentile, chance_accuracy : Their means with each run's words moved along to the times
        of its other words, which keeps the rate of speech as it was.
    p : The share of those shifts, and the truth, whose percentile was as high.
    n_skipped : Spoken words that are no candidates, or fall on no valid sample.
    """

    run: NDArray[np.intp]
    time: NDArray[np.float64]
    word: NDArray[np.str_]
    rank: NDArray[np.int64]
    n_candidates: int
    n_skipped: int
    top: int
    percentile: float
    accuracy: float
    chance_percentile: float
    chance_accuracy: float
    p: float
    n_left_out: int = 0
    """Samples that were not used, as they are of stories that were trained on."""

    quantities: ClassVar[Quantities] = {
        "run": Quantity("run"),
        "time": Quantity("time", "s"),
        **titled(word="word", rank="rank"),
    }

    def __repr__(self) -> str:
        return (
            f"WordRetrieval(percentile {self.percentile:.1%}, chance {self.chance_percentile:.1%}, "
            f"p {self.p:.2g}; {self.accuracy:.1%} in the top {self.top} of {self.n_candidates:,}, "
            f"chance {self.chance_accuracy:.1%}; {len(self.rank):,} words, "
            f"{self.n_skipped:,} skipped)"
        )


def decode_words(
    decoder: BackwardModel, response: Response, candidates: Words, top: int = 5
) -> "pd.DataFrame":
    """The `top` candidates for each valid sample of a response: time, rank, word and cosine.

    `decoder` is a BackwardModel of a word space. A Run's transcript is not looked at.
    """
    import pandas as pd

    check_count("top", top, 1)
    known, run = _Candidates(decoder, candidates), as_run(response)
    top, tables = min(top, len(known.words)), []
    for samples, scores in known.scores(run):
        best = np.argpartition(-scores, top - 1, axis=1)[:, :top]
        rows = np.arange(len(best))[:, None]
        best = best[rows, np.argsort(-scores[rows, best], axis=1, kind="stable")]
        columns = {
            "time": np.repeat(run.response.times[samples], top),
            "rank": np.tile(np.arange(1, top + 1), len(samples)),
            "word": known.words[best].ravel(),
            "cosine": scores[rows, best].ravel(),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def retrieve_words(
    decoder: BackwardModel,
    runs: Run | Sequence[Run],
    candidates: Words | None = None,
    *,
    top: int = 10,
    n_shifts: int = 999,
    seed: int = 0,
    allow_fitted: bool = False,
    repeats: str | None = None,
) -> WordRetrieval:
    """Rank the words of held-out `runs` among candidates, against the same words at wrong times.

    Parameters
    ----------
    decoder : BackwardModel
        Of a word space, fitted on other runs unless `allow_fitted`, and on other stories unless
        `repeats="apart"`.
    candidates : words
        By default those of the runs. Letter case and punctuation are ignored.
    """
    check_count("top", top, 1)
    check_count("n_shifts", n_shifts, 1)
    check_count("seed", seed, 0)
    find = partial(_retrieve, decoder, _space_of(decoder), candidates, top, n_shifts, seed)
    return backward_exposure(decoder).on_unseen(find, as_runs(runs), allow_fitted, repeats)


def _retrieve(
    decoder: BackwardModel,
    space: WordSpace,
    candidates: Words | None,
    top: int,
    n_shifts: int,
    seed: int,
    runs: list[Run],
) -> WordRetrieval:
    tables = [require_words(stimulus_for("features", run.stimulus), space) for run in runs]
    spoken = [word for table in tables for word in as_words(table)]
    known = _Candidates(decoder, spoken if candidates is None else candidates)
    parts, ranks, offsets = [], [], np.random.default_rng(seed).random((len(runs), n_shifts))
    # Runs of one story get the same shifts, as their responses are not independent.
    offsets = offsets[showings_of(runs, AT_ONCE, conditions=True).first_runs()]
    for index, (run, table) in enumerate(zip(runs, tables, strict=True)):
        which, clock = known.find(as_words(table)), run.response.clock
        seen, sample = (
            np.flatnonzero(known.seen(run)),
            np.floor(word_positions(space, table, clock)),
        )
        used = (which >= 0) & np.isin(sample, seen)
        present, column = np.unique(which[used], return_inverse=True)
        if len(seen) * len(present) > _MOST_RANKS:
            raise InputError(f"{run} has too many samples to rank at each; resample it to 10 Hz")
        ranks.append(np.concatenate([_ranks(s, present) for _, s in known.scores(run)]))
        row = np.searchsorted(seen, sample[used])
        parts.append((np.full(len(row), index), table.onset[used], which[used], row, column))
    run_of, time, which, row, column = (np.concatenate(part) for part in zip(*parts, strict=True))
    if not len(which):
        raise InputError(f"{runs[0]}: none of the runs' words is among the candidates")
    weights = 1 / np.bincount(which)[which]

    def ranks_at(turns: NDArray[np.float64]) -> NDArray[np.int64]:
        pairs = zip(parts, ranks, turns, strict=True)
        return np.concatenate([r[np.roll(p[3], int(t * len(p[3]))), p[4]] for p, r, t in pairs])

    def summary(rank: NDArray[np.int64]) -> NDArray[np.float64]:
        outranked = 1 - (rank - 1) / (len(known.words) - 1)
        return np.asarray(np.stack([outranked, rank <= top]) @ weights / weights.sum())

    rank = ranks_at(np.zeros(len(runs)))
    truth, null = summary(rank), np.array([summary(ranks_at(turns)) for turns in offsets.T])
    p = (1 + np.count_nonzero(null[:, 0] >= truth[0])) / (1 + n_shifts)
    counts = len(known.words), len(spoken) - len(rank), top
    (percentile, accuracy), (by_chance, right_by_chance) = (
        truth.tolist(),
        null.mean(axis=0).tolist(),
    )
    figures = (percentile, accuracy, by_chance, right_by_chance, float(p))
    return WordRetrieval(run_of, time, known.words[which], rank, *counts, *figures)


def _ranks(scores: NDArray[np.float32], columns: NDArray[np.intp]) -> NDArray[np.int32]:
    """(samples, columns): how many candidates scored at least as well as each of those."""
    ordered = np.sort(scores, axis=1)
    below = [line.searchsorted(row[columns]) for line, row in zip(ordered, scores, strict=True)]
    return np.asarray(scores.shape[1] - np.array(below), np.int32)


def _space_of(decoder: BackwardModel) -> WordSpace:
    if not isinstance(decoder, BackwardModel):
        raise TypeError(f"words are decoded by a BackwardModel, not a {type(decoder).__name__}")
    space = fitted(decoder.state, decoder).targets.features
    if not isinstance(space, WordSpace) or len(space.columns()) < 3:
        raise InputError(
            f"the decoder's features, {space!r}, do not tell words apart; fit a BackwardModel of "
            "a WordEmbedding, Cooccurrence or LanguageModel"
        )
    return space


class _Candidates:
    """Distinct words that have a vector, with the vectors that decoded samples are compared to."""

    def __init__(self, decoder: BackwardModel, words: Words) -> None:
        space, self.decoder = _space_of(decoder), decoder
        self.state, self.device = fitted(decoder.state, decoder), resolve_device(decoder.device)
        folded = np.unique(np.array([bare(word).lower() for word in as_words(words)], str))
        self.words = folded[folded != ""]
        if isinstance(space, VocabularySpace):
            self.words = self.words[space.knows(self.words)]
        if not 2 <= len(self.words) <= _MOST_CANDIDATES:
            raise InputError(
                f"{len(self.words):,} of the candidates are distinct words with a vector; give "
                f"from 2 to {_MOST_CANDIDATES:,}"
            )
        vectors = space.embed(self.words)
        centre, self.spread = level_and_spread(vectors)
        # Faster speech moves a sample along the mean vector, which says nothing about which words.
        self.rate = unit_rows((self.state.mean / self.spread)[None])[0]
        self.vectors = self.device.put(self._directions(vectors - centre))

    def _directions(self, values: NDArray[Any]) -> NDArray[np.float32]:
        scaled = values / self.spread
        return unit_rows(scaled - np.outer(scaled @ self.rate, self.rate))

    def find(self, words: list[str]) -> NDArray[np.intp]:
        """The number of each word, or −1."""
        numbers = {word: at for at, word in enumerate(self.words.tolist())}
        return np.array([numbers.get(bare(word).lower(), -1) for word in words], np.intp)

    def seen(self, run: Run) -> NDArray[np.bool_]:
        return self.state.targets.seen(flags(run))

    def scores(self, run: Run) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float32]]]:
        """Tiles of the samples that can be decoded, with their (samples, candidates) cosines."""
        decoded = np.asarray(self.decoder.predict(run))
        samples = np.flatnonzero(self.seen(run))
        if not len(samples):
            raise InputError(f"{run} is too short to decode: no valid response follows any sample")
        for first, last in spans(0, len(samples), max(1, _TILE_VALUES // len(self.words))):
            queries = self._directions(decoded[samples[first:last]] - self.state.mean)
            yield samples[first:last], to_host(self.device.put(queries) @ self.vectors.T)
