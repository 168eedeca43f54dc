"""From responses to the clips that stand for each sample, and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from decoding.cosines import unit_rows
from decoding.prior.library import Index
from decoding.prior.likeness import SAME
from decoding.prior.search import Tile, best_clips
from decoding.reconstruction.projection import Projection
from decoding.responses import flags
from streams.cleaning import nuisance_of
from streams.compute.progress import Progress
from streams.run import Run
from streams.sources import spans

Method = Literal["joint", "average", "map"]

_QUERIES_A_PASS = 4096
# Near-duplicates are dropped after the search, so it finds this many times more than are wanted.
_SPARE = 3
_SAME_SHOT_SECONDS = 3
_WEIGHED_AT_ONCE = 8192
# λ, as a share of a clip's ‖z‖². It spreads the weight, so that clips' own details average out.
_RIDGE = 0.3


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a run says of the clip at each sample.

    If `joint`, each of the `targets` is the posterior mean of z, given the whole run. Otherwise it
    is the one response that the clip drives most.
    """

    projection: Projection
    targets: NDArray[np.float32]
    joint: bool
    informed: NDArray[np.bool_]
    """The samples whose strongest response was recorded."""

    @classmethod
    def of(cls, projection: Projection, run: Run, joint: bool) -> "Evidence":
        decoder, axes = projection.decoder, projection.axes
        dynamics, length, valid = axes.dynamics, len(run.response), flags(run)
        y, nuisance = decoder.whitened(run), nuisance_of(decoder.model.design.cleaning, run)
        if decoder.calibration.shared and nuisance is None:
            y = y - axes.steady
        elif nuisance is None:
            nuisance = (valid / np.sqrt(valid.sum()))[:, None]
        y = y @ axes.rotation
        later = np.arange(length) + dynamics.first + dynamics.peak
        informed = (later >= 0) & (later < length) & valid[later % length]
        if joint:
            return cls(projection, dynamics.mean(y, valid, nuisance), joint, informed)
        return cls(projection, y[later % length] * informed[:, None], joint, informed)

    def search(
        self,
        count: int,
        left_out: NDArray[np.bool_] | None = None,
        progress: Progress | None = None,
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The `count` best clips at each sample, and their scores.

        If `joint`, a score is the target's length along the clip's z, since a clip's size is left
        to its weight. Otherwise it is the log likelihood, up to a constant for each sample.
        """
        device = self.projection.decoder.device
        passes = [
            best_clips(self.targets[first:last], self._tiles(left_out, progress), count, device)
            for first, last in spans(0, len(self.targets), _QUERIES_A_PASS)
        ]
        clips, scores = zip(*passes, strict=True)
        return np.vstack(clips), np.vstack(scores)

    def _tiles(
        self, left_out: NDArray[np.bool_] | None, progress: Progress | None
    ) -> Iterator[Tile]:
        index, dynamics = self.projection.index, self.projection.axes.dynamics
        gain = float(dynamics.profile[dynamics.peak])
        for done, (shard, clips, rows) in enumerate(index.by_shard(np.arange(len(index))), 1):
            # A shard may also hold clips of files that have since changed or gone.
            numbers = np.full(shard.shape[0], -1)
            numbers[rows] = clips if left_out is None else np.where(left_out[clips], -1, clips)
            norms = self.projection.norms(shard)
            if self.joint:
                gains, penalties = 1 / np.sqrt(np.where(norms > 0, norms, 1)), 0 * norms
            else:
                gains, penalties = np.full_like(norms, gain), norms * gain**2 / 2
            penalties[numbers < 0] = np.inf
            yield Tile(numbers, self.projection.packed(shard), gains, penalties)
            if progress:
                progress("Searching", done, len(index.shards))


def distinct(index: Index, ranked: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """The places in `ranked` of its best `count` clips that are no near-duplicate of a better one.

    Those are clips that look the same, or that lie within a few seconds in one movie.
    """
    ranked = ranked[ranked >= 0]
    marks, item, position = (
        unit_rows(index.signatures[ranked]),
        index.item[ranked],
        index.position[ranked],
    )
    alike = marks @ marks.T > SAME
    if index.screen.frames_a_clip > 1:
        near = np.abs(position[:, None] - position) <= int(
            _SAME_SHOT_SECONDS * index.screen.clip_rate
        )
        alike |= near & (item[:, None] == item)
    free = np.ones(len(ranked), bool)
    kept: list[int] = []
    for place in range(len(ranked)):
        if free[place] and len(kept) < count:
            kept.append(place)
            free &= ~alike[place]
    return np.array(kept, np.intp)


def choose(
    evidence: Evidence, count: int, left_out: NDArray[np.bool_] | None, progress: Progress | None
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Clips and their weights, each (samples, count): best first, and padded with -1 and 0."""
    ranked, _ = evidence.search(_SPARE * count, left_out, progress)
    clips = np.full((len(ranked), count), -1, np.intp)
    for row, candidates in zip(clips, ranked, strict=True):
        places = distinct(evidence.projection.index, candidates, count)
        row[: len(places)] = candidates[places]
    weights = (clips >= 0).astype(np.float32)
    if evidence.joint:
        for first, last in spans(0, len(clips), max(1, _WEIGHED_AT_ONCE // count)):
            vectors = evidence.projection.values(clips[first:last].clip(0).ravel())
            for sample, z in enumerate(np.split(vectors, last - first), first):
                used = clips[sample] >= 0
                weights[sample, used] = mixture(z[used], evidence.targets[sample])
        order = np.argsort(-weights, axis=1, kind="stable")
        clips = np.take_along_axis(np.where(weights > 0, clips, -1), order, 1)
        weights = np.take_along_axis(weights, order, 1)
    return clips, weights / weights.sum(axis=1, keepdims=True)


def mixture(vectors: NDArray[Any], target: NDArray[Any]) -> NDArray[np.float64]:
    """The w ≥ 0 that minimise ‖w · vectors − target‖² + λ‖w‖². All ones, if none would be used."""
    from scipy.optimize import nnls

    gram = (vectors @ vectors.T).astype(np.float64)
    root = np.linalg.cholesky(gram + (_RIDGE * gram.diagonal().mean() or 1) * np.eye(len(gram)))
    weights = nnls(root.T, np.linalg.solve(root, vectors @ target))[0]
    return np.asarray(weights / weights.max() if weights.any() else np.ones(len(gram)))
