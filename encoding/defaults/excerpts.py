"""Bounded samples of the training runs, which do not depend on the order that those come in."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from encoding.design.recording import Inputs
from streams.matrices import Indices, Matrix, Values, rows_a_block

_TELLING_VALUES, _TELLING_ROWS, _TELLING_COLUMNS = 2**12, 64, 32
# Samples between two rows that are quicker to read than to skip.
_LONGEST_GAP, _GAP_BYTES = 512, 2**20


def valid_rows(run: Inputs) -> Indices:
    """The places of a run's valid samples."""
    return np.arange(len(run.response)) if run.valid is None else np.flatnonzero(run.valid)


def read_excerpt(matrix: Matrix, rows: Indices, most_columns: int, dtype: Any = float) -> Values:
    """Ascending `rows` of a matrix, in the same few columns of any matrix of its width."""
    width = matrix.shape[1]
    columns: Any = slice(None)
    if width > most_columns:  # at random, as even steps can keep to one edge of a volume
        columns = np.sort(np.random.default_rng(0).choice(width, most_columns, replace=False))
    if isinstance(matrix, np.ndarray):
        whole = isinstance(columns, slice)
        return np.asarray(matrix[rows] if whole else matrix[np.ix_(rows, columns)], dtype)
    gap = min(_LONGEST_GAP, rows_a_block(matrix, _GAP_BYTES))
    return np.asarray(matrix.pick(rows, columns, gap), dtype)


def in_own_order(runs: Sequence[Inputs]) -> list[Inputs]:
    """The longest runs first, and those of one length in an order that their content gives."""

    def place(run: Inputs) -> tuple[int, bytes]:
        count = max(_TELLING_ROWS, _TELLING_VALUES // run.response.shape[1])
        head = read_excerpt(run.response, valid_rows(run)[:count], _TELLING_COLUMNS)
        steps = (head[1:] > head[:-1]).view(np.int8) - (head[1:] < head[:-1]).view(np.int8)
        turns = steps[1:] * steps[:-1]  # the same under any offset, scale or dtype
        return -run.count, hashlib.sha256(turns.tobytes()).digest()

    return sorted(runs, key=place)


def about_mean(values: Values) -> Values:
    """Columns less their means: exactly zero in one that is constant, and where one is missing."""
    known = np.isfinite(values)
    if known.all():
        values = values - values[:1]
        return np.asarray(values - values.sum(axis=0) / max(len(values), 1))
    values = np.where(known, values, 0)
    values = known * (values - values[known.argmax(axis=0), np.arange(values.shape[1])])
    return np.asarray(known * (values - values.sum(axis=0) / np.maximum(known.sum(axis=0), 1)))
