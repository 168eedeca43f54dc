"""Runs' samples laid out as (repeats, distinct samples), whatever order they were shown in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from encoding.holdout.showings import first_showings
from streams.errors import InputError
from streams.matrices import Indices
from streams.run import Run


@dataclass(frozen=True, eq=False)
class RepeatTable:
    """Sample `times[j, s]` of run `runs[j, s]` is showing j of stimulus s. Gaps have run -1."""

    runs: Indices
    times: Indices

    @property
    def in_order(self) -> bool:
        """Whether consecutive stimuli lie together in the runs."""
        return bool(np.all((self.times == np.arange(self.times.shape[1])) | (self.runs < 0)))


def repeat_tables(runs: Sequence[Run], delay: int) -> list[RepeatTable]:
    """One table for each set of runs that share stimuli.

    Runs that are repeated whole are set side by side. Otherwise each sample goes by what was shown
    `delay` samples before it, and what is shown only once is left out.
    """
    named = [run.stimulus for run in runs if isinstance(run.stimulus, Mapping)]
    names = sorted({name for each in named for name in each}) or ["stimulus"]
    trials = runs[0].response.kind != "bold"  # a BOLD sample mixes conditions, and is no trial
    shown = [first_showings(runs, {name: (0, 0)}, conditions=True, trials=trials) for name in names]
    if len(named) == len(runs) and not any(named) and all(run.identity is None for run in runs):
        shown = [[np.arange(len(run.response)) for run in runs]]  # nothing tells them apart
    groups = _whole_runs([np.column_stack(each) for each in zip(*shown, strict=True)])
    if all(len(group) > 1 for group in groups):
        return [_table({run: np.arange(len(shown[0][run])) for run in own}, 1) for own in groups]
    # A plain covariate that all runs share must not make them repeats of each other.
    origins = shown[0] if len(names) == 1 else first_showings(runs)
    labels = [own[: max(len(own) - delay, 0)] if delay >= 0 else own[-delay:] for own in origins]
    counts = np.bincount(np.concatenate(labels))
    for index, own in enumerate(labels):
        if not np.any(counts[own] > 1):
            raise InputError(
                f"no other run shows the stimulus of run {index} ({runs[index]}), and it repeats "
                "nothing itself; leave it out or, if it is a repeat in all but name, say what "
                "each run shows with Run(..., identity=...)"
            )
    tables = (_table({run: labels[run] for run in own}, 2) for own in _linked(labels, counts))
    return [RepeatTable(each.runs, each.times + max(delay, 0)) for each in tables]


def _whole_runs(origins: list[Indices]) -> list[list[int]]:
    """Runs that show the same, but that some may have stopped early."""
    groups: dict[bytes, list[list[int]]] = {}
    for run in sorted(range(len(origins)), key=lambda run: -len(origins[run])):
        own = origins[run]
        alike = groups.setdefault(own[0].tobytes(), [])
        same = [group for group in alike if np.array_equal(origins[group[0]][: len(own)], own)]
        if same:
            same[0].append(run)
        else:
            alike.append([run])
    return [group for alike in groups.values() for group in alike]


def _linked(labels: list[Indices], counts: Indices) -> list[list[int]]:
    """The runs, in sets that have no stimulus in common."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    run = np.repeat(np.arange(len(labels)), [len(each) for each in labels])
    shows = csr_array(
        (np.ones(len(run)), (run, np.concatenate(labels))), (len(labels), len(counts))
    )
    count, group = connected_components(shows @ shows.T, directed=False)
    return [np.flatnonzero(group == each).tolist() for each in range(count)]


def _table(labels: dict[int, Indices], fewest: int) -> RepeatTable:
    """Of the labels that occur at least `fewest` times."""
    runs = np.repeat(list(labels), [len(each) for each in labels.values()])
    times = np.concatenate([np.arange(len(each)) for each in labels.values()])
    joined = np.concatenate(list(labels.values()))
    _, stimulus, counts = np.unique(joined, return_inverse=True, return_counts=True)
    order = np.argsort(stimulus, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    # The table has as many rows as the second commonest stimulus has showings: a row needs two
    # stimuli to have a variance, and the commonest is often a blank.
    depth, column = np.sort(counts)[-2:][0], np.cumsum(counts >= fewest) - 1
    kept = (rank < depth) & (counts[stimulus] >= fewest)
    table = np.full((2, depth, column[-1] + 1), -1)
    table[:, rank[kept], column[stimulus[kept]]] = runs[kept], times[kept]
    return RepeatTable(*table)
