"""Showing on a cluster's workers that no frame recurs, so that the client need read no marks.

A worker sorts each run's hashes, and another then compares one range of them across all runs.
"""

from collections.abc import Sequence

import numpy as np

from encoding.holdout.exact import Grid, recurrences
from encoding.holdout.marks import EXACT_SUMS, Marks
from encoding.holdout.matching import INNER, MOST_EXACT, chance_recurrences, exact_hashes
from encoding.holdout.shown import Shown
from streams.compute.work import Workspace
from streams.matrices import Matrix

_STAGE = "Looking for repeats"
# Fewer samples than this take the client less time than the steps would.
_FEWEST_SAMPLES = 10**6
_MOST_A_STEP = 2**23


def is_spread(samples: int, work: Workspace) -> bool:
    """Whether it is for workers to compare so many samples' marks."""
    return work.client is not None and work.folder is not None and samples >= _FEWEST_SAMPLES


def never_recurs(shown: Sequence[Shown], work: Workspace) -> bool:
    """Whether `Showings` would find no repeat. False if that is not known."""
    if not is_spread(sum(each.length for each in shown), work):
        return False
    if any(each.marks.keys() != shown[0].marks.keys() for each in shown):
        return False
    names = [name for name, marks in shown[0].marks.items() if isinstance(marks, Marks)]
    aliases = [{k: v for k, v in each.marks.items() if k not in names} for each in shown]
    return all(each == aliases[0] for each in aliases) and all(
        _is_new([each.marks[name] for each in shown], work) for name in names
    )


def _is_new(given: Sequence[Marks | str], work: Workspace) -> bool:
    marks = [each for each in given if isinstance(each, Marks)]
    forms = {(each.kind, each.width, each.standard is None) for each in marks}
    count, width = sum(map(len, marks)), marks[0].width
    if len(marks) < len(given) or forms != {("values", width, True)} or count <= MOST_EXACT:
        return False
    grid = Grid.of([each.sketches for each in marks])
    ranges = max(work.workers, -(-count // _MOST_A_STEP))
    # These are not kept, as their ranges depend on the cluster.
    files = work.on_scratch()
    steps = {str(run): (each.sketches, grid, ranges) for run, each in enumerate(marks)}
    found = files.map(_STAGE, _sorted_hashes, steps)
    counts = files.quiet.run("", _recurrences, [(found, at) for at in range(ranges)])
    tokens, inner = np.sum(counts, axis=0)
    return not tokens and (width < 2 * EXACT_SUMS or inner <= chance_recurrences(count))


def _sorted_hashes(sketches: Matrix, grid: Grid, ranges: int) -> Sequence[tuple[Matrix, list[int]]]:
    """Of the frames' cells and of their inner sums: a column, and where each range begins."""
    values, found = np.asarray(sketches), []
    edges = np.array([at * 2**64 // ranges for at in range(ranges)], np.uint64)
    for hashes in (grid.tokens([values]), exact_hashes([values], INNER)):
        hashes.sort()
        found.append((hashes[:, None], [*hashes.searchsorted(edges).tolist(), len(hashes)]))
    return found


def _recurrences(runs: list[list[tuple[Matrix, list[int]]]], at: int) -> list[int]:
    return [
        recurrences(
            np.concatenate([hashes[edges[at] : edges[at + 1]] for hashes, edges in kind])[:, 0]
        )
        for kind in zip(*runs, strict=True)
    ]
