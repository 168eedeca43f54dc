"""Pictures and sounds that come again after being compressed, scaled or cut elsewhere."""

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.distinctive import MOST_CONDITIONS
from streams.matrices import Indices
from streams.sources import spans

Sketches = NDArray[np.float32]

COMPRESSION = 0.02
"""Compression moves a thumbnail by less than this share of white."""
# Copies of stills and of clips differ by less than these shares of the usual distance between two
# frames. A match that has been found is extended with _GROWN times that tolerance.
_STILL, _MOVING, _GROWN = 0.1, 0.25, 1.4
_OF_CONTRAST = 0.12
_NEIGHBOURS, _INSTANTS = 24, 3
# A repeated stretch passes through this many frames that its run shows nowhere else.
_FEWEST_FRAMES = 6


def _distance(one: Sketches, other: Sketches) -> NDArray[np.float32]:
    return np.asarray(np.sqrt(np.mean((one - other) ** 2, axis=-1)))


def usual_distance(sketches: Sketches) -> float:
    """Between two frames that differ."""
    one, other = np.random.default_rng(0).integers(len(sketches), size=(2, 2048))
    distances = _distance(sketches[one], sketches[other])
    return float(np.median(distances[distances >= 0.1 * distances.mean()]))


def _near(
    points: Sketches, queries: Sketches, count: int, reach: float
) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """Pairs of a query and one of its nearest points within `reach`, and their distances."""
    from scipy.spatial import KDTree

    tree, pairs = KDTree(points, 32, compact_nodes=False, balanced_tree=False), []
    for first, last in spans(0, len(queries), 2**14):
        # Copies are mostly much nearer than `reach`, so far branches need not be searched.
        distances, found = tree.query(
            queries[first:last], count, eps=1.5, distance_upper_bound=reach * points.shape[1] ** 0.5
        )
        query, place = np.nonzero(np.isfinite(distances))
        pairs.append((first + query, found[query, place], distances[query, place]))
    query, point, distance = map(np.concatenate, zip(*pairs, strict=True))
    return query, point, distance


def still_reach(sketches: Sketches, contrast: Sketches, most: float) -> Sketches:
    """How far a copy of a picture may lie, among these `sketches`, for each `contrast`.

    Any two fine textures have about the same thumbnail, so faint ones must agree more closely.
    """
    usual = usual_distance(sketches) or np.inf
    return np.asarray(np.minimum(_OF_CONTRAST * contrast, min(_STILL * usual, most)))


def copies(known: Sketches, queries: Sketches, reach: Sketches) -> tuple[Indices, Indices]:
    """Pairs of a query and a known picture within that query's `reach`."""
    query, point, _ = _near(known[:, :8], queries[:, :8], _NEIGHBOURS, 1.3 * float(reach.max()))
    same = _distance(queries[query], known[point]) <= reach[query]
    return query[same], point[same]


def repeated_stills(
    sketches: Sketches, contrast: Sketches, shown: NDArray[np.bool_], most: float
) -> Indices | None:
    """For each `shown` frame, an earlier copy of it. None if frames do not change by jumps."""
    reach, steps = still_reach(sketches, contrast, most), _distance(sketches[1:], sketches[:-1])
    jumps = steps > 0.4 * usual_distance(sketches)
    if np.sum(steps[jumps]) < 0.7 * np.sum(steps[steps > reach.max() / 2]):
        return None
    cuts = np.append(True, steps > reach[1:])
    earlier = np.flatnonzero(cuts)[np.cumsum(cuts) - 1]
    heads = np.flatnonzero(cuts & shown)
    if not len(heads):
        return None
    query, point = copies(sketches[heads], sketches[heads], reach[heads])
    np.minimum.at(earlier, heads[query], heads[point])
    if np.sum(earlier[heads] == heads) <= MOST_CONDITIONS + 1:
        return None
    return np.where(shown, earlier, np.arange(len(earlier)))


def repeated_clips(
    sketches: Sketches,
    run: NDArray[np.integer],
    new: NDArray[np.bool_],
    stride: int,
    most: float,
    since: int = 0,
    shortest: int = 0,
) -> Indices:
    """For each `new` frame, an earlier one if it lies in a clip that is shown again.

    Short windows of frames `stride` apart are looked up, each match is followed both ways for as
    long as it holds, and those that could be chance are dropped. Only runs `since` that one are
    looked up, for clips of at least `shortest` frames.
    """
    count, span = len(sketches), stride * (_INSTANTS - 1)
    reach = min(_MOVING * usual_distance(sketches), most)
    starts = np.flatnonzero((run[:-span] == run[span:]) & (new[:-span] | new[span:]))
    if len(starts) < 2 or not reach:
        return np.arange(count)
    steps = np.append(0, _distance(sketches[1:], sketches[:-1]) * (run[1:] == run[:-1]))
    keys = np.diff(np.cumsum(steps, dtype=np.float64) // reach, prepend=0) > 0
    columns = np.array_split(np.arange(sketches.shape[1]), _INSTANTS)
    windows = np.hstack([sketches[:, own][starts + at * stride] for at, own in enumerate(columns)])
    anchors = np.flatnonzero(keys[starts] & (run[starts] >= since))
    anchors = anchors[np.diff(starts[anchors] // max(span, shortest // 2), prepend=-1) > 0]
    if not len(anchors):
        return np.arange(count)
    query, point, distance = _near(windows, windows[anchors], _NEIGHBOURS, reach)
    pairs = np.sort([starts[anchors[query]], starts[point]], axis=0)
    apart = (pairs[1] - pairs[0] > 2 * span) | (run[pairs[0]] != run[pairs[1]])
    for at in range(0, span + 1, stride):
        apart &= _distance(*sketches[pairs + at]) <= reach
    # Of the neighbouring frames of one showing, the nearest is the one in step.
    order = np.flatnonzero(apart)[np.lexsort((point[apart], query[apart]))]
    showing = np.cumsum(np.diff(query[order] * 2 * count + starts[point[order]], prepend=-9) > span)
    order = order[np.lexsort((distance[order], showing))]
    best = order[np.diff(showing, prepend=-1) > 0]
    earlier, later = pairs[:, best[np.argsort(distance[best], kind="stable")]]
    return _followed(sketches, run, new, keys, earlier, later, reach, shortest)


def _followed(
    sketches: Sketches,
    run: NDArray[np.integer],
    new: NDArray[np.bool_],
    keys: NDArray[np.bool_],
    earlier: Indices,
    later: Indices,
    reach: float,
    shortest: int,
) -> Indices:
    found, free = np.arange(len(sketches)), new.copy()
    ends = [_end_of_match(sketches, run, earlier, later, way, _GROWN * reach) for way in (-1, 1)]
    clips = np.unique(np.array([*ends, later - earlier]), axis=1)
    passed = np.append(0, np.cumsum(keys))
    clips = clips[:, passed[clips[1] + 1] - passed[clips[0]] >= _FEWEST_FRAMES]
    clips = clips[:, clips[1] - clips[0] >= shortest]
    if not clips.size:
        return found
    passed = np.append(0, np.cumsum(_rarity(sketches, run, keys, np.unique(run[clips[0]]), reach)))
    evidence = passed[clips[1] + 1] - passed[clips[0]]
    for at in np.argsort(-evidence, kind="stable")[: np.sum(evidence >= _FEWEST_FRAMES)]:
        first, last, shift = clips[:, at]
        frames = first + np.flatnonzero(free[first : last + 1])
        found[frames], free[frames] = frames - shift, False
    return found


def _end_of_match(
    sketches: Sketches,
    run: NDArray[np.integer],
    earlier: Indices,
    later: Indices,
    way: int,
    reach: float,
) -> Indices:
    """The last frame, going one `way` from each of `later`, that still matches."""
    ends, shifts = later.copy(), later - earlier
    going, joined = np.arange(len(later)), np.arange(len(later))
    # A match that runs into the start of another in step with it ends where that one does.
    order = np.lexsort((way * later, shifts))
    following = np.full(len(later), -1)
    following[order[:-1]] = np.where(np.diff(shifts[order]) == 0, order[1:], -1)
    while len(going):
        met = (following[going] >= 0) & (ends[going] == later[following[going]])
        joined[going[met]] = following[going[met]]
        going = going[~met]
        pair = np.array([ends[going], ends[going] - shifts[going]])
        inside = ((pair + way >= 0) & (pair + way < len(run))).all(axis=0)
        going, pair = going[inside], pair[:, inside]
        holds = (run[pair] == run[pair + way]).all(axis=0)
        going = going[holds & (_distance(*sketches[pair + way]) <= reach)]
        ends[going] += way
    return ends[roots(joined)]


def roots(parents: Indices) -> Indices:
    """Where each chain of `parents` ends."""
    while not np.array_equal(further := parents[parents], parents):
        parents = further
    return parents


def _rarity(
    sketches: Sketches,
    run: NDArray[np.integer],
    keys: NDArray[np.bool_],
    wanted: NDArray[np.integer],
    reach: float,
) -> NDArray[np.float64]:
    """For each key frame of the `wanted` runs, one over the number like it in its run, or 0."""
    rarity = np.zeros(len(run))
    for first, last in np.searchsorted(run, np.transpose([wanted, wanted + 1])):
        frames = first + np.flatnonzero(keys[first:last])
        alike = np.bincount(_near(sketches[frames], sketches[frames], _NEIGHBOURS, reach)[0])
        rarity[frames] = (alike < _NEIGHBOURS) / alike
    return rarity
