"""Where a band's whitened frames lie: on the device, in the host's memory, or in files."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streams.compute.devices import Array, Device
from streams.compute.resident import Resident
from streams.errors import InputError
from streams.matrices import Matrix, NpyFile, rows_a_block
from streams.sources import spans


class FramesInMemory:
    """The runs end to end on a `device`, from their `firsts` rows."""

    def __init__(self, runs: Sequence[Matrix], firsts: list[int], device: Device) -> None:
        self.values = device.empty((sum(map(len, runs)), runs[0].shape[1]), np.float32)
        self.device = device
        for first, run in zip(firsts, runs, strict=True):
            if isinstance(run, Resident):
                self.values[first : first + len(run), :] = device.put(run.array)
                continue
            for start, stop in spans(0, len(run), rows_a_block(run)):
                self.values[first + start : first + stop, :] = device.put(run[start:stop])

    def read(self, rows: Array) -> Array:
        """(batches, rows × segments, features), for `rows` of (batches, rows, segments)."""
        xp = self.device.xp
        values = xp.take(self.values, xp.reshape(rows, (-1,)), axis=0)
        return xp.reshape(values, (rows.shape[0], -1, values.shape[1]))


class FramesOnDisk:
    """Plain reads, as the pages of a memory map would count against the budget."""

    def __init__(self, runs: Sequence[Matrix], firsts: list[int]) -> None:
        self.files = [run for run in runs if isinstance(run, NpyFile)]
        self.width, self.firsts = runs[0].shape[1], firsts
        self.headers = [np.load(each.path, mmap_mode="r").offset for each in self.files]

    def read(self, rows: NDArray[np.intp]) -> Array:
        values = np.empty((*rows.shape, self.width), np.float32)
        segment = np.empty((rows.shape[1], self.width), np.float32)
        runs = np.searchsorted(self.firsts, rows[:, 0], side="right") - 1
        for run in set(runs.ravel().tolist()):
            with self.files[run].path.open("rb", buffering=0) as file:
                for batch, place in np.argwhere(runs == run).tolist():
                    row = int(rows[batch, 0, place]) - self.firsts[run]
                    file.seek(self.headers[run] + 4 * row * self.width)
                    if file.readinto(segment.data) != segment.nbytes:
                        raise InputError(f"{file.name} was cut short while in use; fit again")
                    values[batch, :, place] = segment
        return values.reshape(len(rows), -1, self.width)
