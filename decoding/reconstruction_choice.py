"""From responses to the clips that stand for each sample, and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from decoding.prior.library import Index
from decoding.prior.likeness import SAME, unit
from decoding.prior.projection import Projection
from decoding.prior.search import Tile, best_clips
from streams.progress import Progress
from streams.run import Run
from streams.sources import spans

Method = Literal["joint", "average", "map"]

_QUERIES_A_PASS = 4096
# Near-duplicates are dropped after the search, so it finds this many times more than are wanted.
_SPARE = 3
_SAME_SHOT_SECONDS = 3


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a run says of the clip at each sample: log p(run | z) = queries · z − penalty(z)."""

    projection: Projection
    queries: NDArray[np.float32]
    joint: bool
    informed: NDArray[np.bool_]
    """The samples whose strongest response was recorded."""

    @classmethod
    def of(cls, projection: Projection, run: Run, joint: bool) -> "Evidence":
        decoder, axes = projection.decoder, projection.axes
        dynamics, length = axes.dynamics, len(run.response)
        valid = np.ones(length, bool) if run.valid is None else run.valid
        y, nuisance = decoder.whitened(run), decoder.model.design.cleaning.nuisance(run)
        if decoder.calibration.shared and nuisance is None:
            y = y - axes.steady
        elif nuisance is None:
            nuisance = (valid / np.sqrt(valid.sum()))[:, None]
        y = y @ axes.rotation
        later = np.arange(length) + dynamics.first + dynamics.peak
        informed = (later >= 0) & (later < length) & valid[later % length]
        if joint:
            queries = dynamics.mean(y, valid, nuisance) / dynamics.uncertainty()
        else:
            queries = y[later % length] * informed[:, None] * dynamics.profile[dynamics.peak]
        return cls(projection, queries.astype(np.float32), joint, informed)

    def search(
        self,
        count: int,
        left_out: NDArray[np.bool_] | None = None,
        progress: Progress | None = None,
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The `count` likeliest clips at each sample, and their log likelihoods."""
        device = self.projection.decoder.device
        passes = [
            best_clips(self.queries[first:last], self._tiles(left_out, progress), count, device)
            for first, last in spans(0, len(self.queries), _QUERIES_A_PASS)
        ]
        clips, scores = zip(*passes, strict=True)
        return np.vstack(clips), np.vstack(scores)

    def _tiles(
        self, left_out: NDArray[np.bool_] | None, progress: Progress | None
    ) -> Iterator[Tile]:
        index, dynamics = self.projection.index, self.projection.axes.dynamics
        gain = 1 if self.joint else dynamics.profile[dynamics.peak] ** 2
        for done, (shard, clips, rows) in enumerate(index.by_shard(np.arange(len(index))), 1):
            # A shard may also hold clips of files that have since changed or gone.
            numbers = np.full(shard.shape[0], -1)
            numbers[rows] = clips if left_out is None else np.where(left_out[clips], -1, clips)
            penalties = self.projection.norms(shard)[int(self.joint)] * gain / 2
            penalties = np.where(numbers < 0, np.inf, penalties).astype(np.float32)
            yield Tile(numbers, self.projection.packed(shard), penalties)
            if progress:
                progress("Searching", done, len(index.shards))


def distinct(index: Index, ranked: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """The places in `ranked` of its best `count` clips that are no near-duplicate of a better one.

    Those are clips that look the same, or that lie within a few seconds in one movie.
    """
    ranked = ranked[ranked >= 0]
    marks, item, position = (
        unit(index.signatures[ranked]),
        index.item[ranked],
        index.position[ranked],
    )
    alike = marks @ marks.T > SAME
    if index.screen.frames_a_clip > 1:
        near = np.abs(position[:, None] - position) <= int(
            _SAME_SHOT_SECONDS * index.screen.clip_rate
        )
        alike |= near & (item[:, None] == item)
    free, kept = np.ones(len(ranked), bool), []
    for place in range(len(ranked)):
        if free[place] and len(kept) < count:
            kept.append(place)
            free &= ~alike[place]
    return np.array(kept, np.intp)


def choose(
    evidence: Evidence, count: int, left_out: NDArray[np.bool_] | None, progress: Progress | None
) -> tuple[NDArray[np.intp], NDArray[np.float32], NDArray[np.float32]]:
    """Clips, weights and log likelihoods, each (samples, count), padded with -1, 0 and -inf."""
    ranked, ranked_scores = evidence.search(_SPARE * count, left_out, progress)
    clips = np.full((len(ranked), count), -1, np.intp)
    weights, scores = np.zeros(clips.shape, "f"), np.full(clips.shape, -np.inf, "f")
    for sample, row in enumerate(ranked):
        places = distinct(evidence.projection.index, row, count)
        kept = slice(len(places))
        clips[sample, kept], scores[sample, kept] = row[places], ranked_scores[sample, places]
        weights[sample, kept] = _weigh(scores[sample, kept]) if evidence.joint else 1 / len(places)
    return clips, weights, scores


def _weigh(scores: NDArray[Any]) -> NDArray[Any]:
    weights = np.exp((scores - scores[0]) / (scores.std() or 1))
    return np.asarray(weights / weights.sum())
