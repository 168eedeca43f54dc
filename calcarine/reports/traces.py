"""The start of the held-out responses, beside their prediction, for the best channels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.reports.packing import Packed, pack_rows
from encoding.scores import BLOCK_VALUES, Paired, Span, block_values
from streams.compute.devices import HOST

DETAILED = 2000
"""How many channels have their tuning and their responses shown."""

_VALUES, _MOST_SAMPLES = 2_000_000, 20_000


def best_channels(score: NDArray[Any]) -> NDArray[np.intp]:
    """Those with the highest finite scores, in the channels' own order."""
    scored = np.flatnonzero(np.isfinite(score))
    return np.sort(scored[np.argsort(-score[scored], kind="stable")[:DETAILED]])


@dataclass(frozen=True, eq=False)
class Traces:
    """`measured` and `predicted` are (channels, samples), with NaN at invalid samples."""

    channels: NDArray[np.intp]
    measured: NDArray[Any]
    predicted: NDArray[Any]
    pieces: list[Span]
    length: int
    """Of all the held-out runs together."""
    valid: int

    @classmethod
    def of(cls, paired: Paired, score: NDArray[Any]) -> "Traces":
        """From the prediction that scoring made, so nothing is predicted twice."""
        channels = best_channels(score)
        pieces = _first_samples(paired, min(_MOST_SAMPLES, _VALUES // max(len(channels), 1)))
        edges = np.cumsum([0, *(last - first for _, first, last in pieces)])
        both = np.full((2, len(channels), edges[-1]), np.nan)
        values_a_block = min(BLOCK_VALUES, block_values(HOST))
        for columns in paired.column_blocks(max(1, values_a_block // int(np.diff(edges).max()))):
            low, high = np.searchsorted(channels, [columns.start, columns.stop])
            if low == high:
                continue
            columns = slice(channels[low], channels[high - 1] + 1)
            wanted, level = channels[low:high] - columns.start, paired.baselines(0, columns)
            levels = (level, level - paired.offsets(columns))
            blocks = paired.blocks(columns, np.float32, pieces)
            for (run, first, last), start, (_, series) in zip(pieces, edges, blocks, strict=False):
                valid = paired.inputs[run].valid
                rows = np.arange(last - first)[slice(None) if valid is None else valid[first:last]]
                present = paired.counts[run, channels[low:high]] > 0
                for out, block, baselines in zip(both, series, levels, strict=False):
                    values = block[:, wanted] + baselines[run, wanted]
                    out[low:high, start + rows] = np.where(present, values, np.nan).T
        length = sum(len(each.response) for each in paired.inputs)
        count = sum(each.count for each in paired.inputs)
        pieces = [
            (paired.numbers[run], paired.inputs[run].first + first, paired.inputs[run].first + last)
            for run, first, last in pieces
        ]
        return cls(channels, both[0], both[1], pieces, length, count)

    def packed(self, rate: float, names: list[str]) -> Packed | None:
        if not len(self.channels):
            return None
        return {
            "measured": pack_rows(self.measured),
            "predicted": pack_rows(self.predicted),
            "runs": [
                {"name": names[run], "first": first, "length": last - first}
                for run, first, last in self.pieces
            ],
            "rate": rate,
            "total": self.length,
        }


def _first_samples(paired: Paired, room: int) -> list[Span]:
    pieces = []
    for run, each in enumerate(paired.inputs):
        first = 0 if each.valid is None else int(each.valid.argmax())
        last = min(len(each.response), first + room)
        if last > first:
            pieces.append((run, first, last))
        room -= last - first
    return pieces
