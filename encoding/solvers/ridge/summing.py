"""Summing the moments of every cell, in steps that a workspace runs."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.plan import Shape, Step
from encoding.design.recording import Recording
from encoding.solvers.ridge.moments import SPAN, Moments, Piece, accumulate, merge
from encoding.solvers.ridge.pooling import Cell
from encoding.solvers.ridge.problem import Problem
from encoding.solvers.ridge.solver import RidgePlan
from streams.compute.work import Workspace
from streams.sources import spans
from streams.storage.fingerprints import fingerprint


def summing_costs(shape: Shape, size: int, rows: int) -> tuple[Step, int, int, int]:
    """The step, its bytes, each target's bytes, and how many sums it keeps, `rows` at a time."""
    p, n_folds, longest = shape.columns, len(shape.folds), shape.longest_projected
    cells = max(shape.cells, n_folds)
    step = Step("Summing moments", 2.0 * shape.new_samples * p * (shape.targets + shape.features))
    each_target = size * (3 * rows + 3 * longest + (12 + 4 * n_folds + 2 * cells) * p)
    return (
        step,
        3 * size * max(rows, longest) * p,
        each_target,
        2 * (n_folds + cells) + shape.new_samples // SPAN,
    )


def _absences(recording: Recording) -> str:
    absent = recording.response.summary.absent
    return fingerprint(absent) if absent.any() else ""


def count_cells(recordings: Sequence[Recording], labels: Sequence[NDArray[Any]]) -> int:
    """As `Shape.cells`. Runs that lack different channels cannot share a cell."""
    kinds = [_absences(each) for each in recordings]
    if len(set(kinds)) == 1:
        return 0
    pairs = zip(kinds, labels, strict=True)
    return len({(kind, label) for kind, own in pairs for label in np.unique(own[own >= 0])})


def sum_moments(
    work: Workspace,
    plan: RidgePlan,
    problem: Problem,
    labels: Sequence[NDArray[Any]],
    earlier: list[Cell],
) -> list[Cell]:
    """Every cell's moments: those of `earlier`, with the runs that they lack added."""
    done = {run for cell in earlier for run in cell.moments.runs.tolist()}
    batches: dict[tuple[int, str], list[list[Piece]]] = defaultdict(lambda: [[]])
    for run, recording in enumerate(problem.recordings):
        if run in done:
            continue
        absences, flags = _absences(recording), recording.flags()
        # Equal spans, so that workers finish together.
        step = ceil(recording.length / ceil(recording.length / SPAN))
        for first, last in spans(0, recording.length, step):
            cell = np.where(flags[first:last], labels[run][first:last], -1)
            for label in np.flatnonzero(np.bincount(cell + 1)[1:]).tolist():
                batch, chosen = batches[label, absences], cell == label
                if batch[-1] and sum(len(each.chosen) for each in batch[-1]) + len(cell) > SPAN:
                    batch.append([])
                low, high = chosen.argmax(), len(chosen) - chosen[::-1].argmax()
                batch[-1].append(Piece(run, recording, first + low, chosen[low:high]))
    blocks = [slice(*span) for span in spans(0, plan.shape.targets, plan.block)]

    def with_gram(block: slice) -> bool:
        return plan.reads_once and block.start == 0  # otherwise XᵀX is applied pass by pass

    def name(key: tuple[int, str], block: slice, index: int = 0) -> str:
        return f"{key[0]}-{key[1]}-{index}-{block.start}-{block.stop}"

    common = (plan.rows, problem.device, problem.dtype)
    steps = {
        name(key, block, index): (pieces, problem.bands, block, with_gram(block), *common)
        for key, batch in batches.items()
        for index, pieces in enumerate(batch)
        for block in blocks
    }
    summed = dict(zip(steps, work.map("Summing moments", accumulate, steps), strict=True))
    cells = {(cell.label, cell.absences): cell for cell in earlier}
    merges = {}
    for key, batch in batches.items():
        for block in blocks:
            parts = [cells[key].moments] if key in cells else []
            parts += [summed[name(key, block, index)] for index in range(len(batch))]
            if len(parts) > 1:
                merges[name(key, block)] = (parts, block, with_gram(block), problem.device)
    summed.update(zip(merges, work.map("Merging moments", merge, merges), strict=True))
    for key in batches:
        head, *_ = parts = [summed[name(key, block)] for block in blocks]
        targets = [part.targets[0] for part in parts]
        cells[key] = Cell(*key, Moments(head.runs, head.counts, head.means, head.gram, targets))
    return [cells[key] for key in sorted(cells)]
