"""Keeping what a job makes within its budget: in memory up to a share, and then in files."""

import math

import numpy as np

from streams.compute.memory import OutOfMemoryError, format_size
from streams.compute.scratch import Scratch
from streams.compute.spool import job_budget
from streams.matrices import Matrix, NpyFile, copy_to_memory, write_npy

_SHARE = 1 / 8
# Less than this is lost in the interpreter's own memory, so no job is refused for it.
_NEGLIGIBLE = 2**25


class Stash:
    """Copies of lazy matrices, each read once and in order.

    Within a job they take at most an eighth of its budget, which `used` counts, and the others go
    to scratch files that last as long as they do.
    """

    def __init__(self) -> None:
        self.room, self.used, self._files = _SHARE * (job_budget() or math.inf), 0, 0
        self._scratch: Scratch | None = None

    def keep(self, matrix: Matrix) -> Matrix:
        """An array is in memory already, and stays as it is."""
        if isinstance(matrix, np.ndarray):
            return matrix
        if self.used + (size := matrix.dtype.itemsize * math.prod(matrix.shape)) <= self.room:
            self.used += size
            return copy_to_memory(matrix)
        self._scratch, self._files = self._scratch or Scratch(), self._files + 1
        write_npy(path := self._scratch.path / f"{self._files}.npy", matrix)
        return NpyFile(path, self._scratch)


def require(size: float, what: str, remedy: str, share: float = 1.0) -> None:
    """Refuse a step that needs `size` bytes at once, if that is over its `share` of the budget."""
    budget = job_budget()
    if budget is not None and size > max(share * budget, _NEGLIGIBLE):
        raise OutOfMemoryError(
            f"{what} needs {format_size(size / share)} of memory, but the budget is "
            f'{format_size(budget)}; pass memory="{format_size(1.02 * size / share)}" or more, '
            f"or {remedy}"
        )
