"""The index on disk: folders of a few thousand clips, which hold JSON and plain arrays."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.prior.likeness import LENGTH
from streams.matrices import write_npy
from streams.storage.files import atomic

_STEPS = 32767


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix in 16 bits: `codes · scale + centre`, with a scale and a centre for each column.

    This is as small as float16, cannot overflow, and converts to float32 several times faster.
    """

    codes: NDArray[np.int16]
    centre: NDArray[np.float64]
    scale: NDArray[np.float64]

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Packed":
        low, high = values.min(axis=0), values.max(axis=0)
        centre = low / 2 + high / 2
        scale = np.maximum(high - centre, centre - low) / _STEPS
        steps = values - centre
        steps /= np.where(scale > 0, scale, 1)
        return cls(np.rint(steps, out=steps).astype(np.int16), centre, scale)

    @classmethod
    def open(cls, folder: Path, shape: tuple[int, int]) -> "Packed":
        """Raises OSError, EOFError or ValueError if the files are missing or damaged."""
        codes = read_npy(folder / "codes.npy", shape, np.int16)
        return cls(codes, *np.array(read_npy(folder / "scales.npy", (2, shape[1]), np.float64)))

    def write(self, folder: Path) -> None:
        folder.mkdir()
        write_npy(folder / "codes.npy", self.codes)
        write_npy(folder / "scales.npy", np.array([self.centre, self.scale], np.float64))

    def values(self, rows: Any = slice(None), about: Any = 0) -> NDArray[np.float32]:
        """Some rows, less `about`, which is taken off before any precision is lost."""
        values: NDArray[np.float32] = self.codes[rows].astype(np.float32)
        values *= self.scale.astype(np.float32)
        values += (self.centre - about).astype(np.float32)
        return values


DAMAGED = (OSError, EOFError, ValueError, TypeError)


def read_npy(path: Path, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    if not isinstance(values, np.ndarray) or (values.shape, values.dtype) != (shape, dtype):
        raise ValueError(f"{path} holds another array than it should")
    return np.asarray(values)


@dataclass(frozen=True)
class Part:
    """Clips [first, first + count) of the `total` in one item, as it was when it was indexed."""

    label: str
    stamp: str
    content: str
    first: int
    count: int
    total: int


@dataclass(frozen=True, eq=False)
class Shard:
    """The features and signatures of its parts' clips, in order. It never changes once written."""

    folder: Path
    parts: list[Part]
    shape: tuple[int, int]

    @classmethod
    def write(
        cls, parent: Path, parts: Sequence[Part], features: NDArray[Any], marks: NDArray[np.int8]
    ) -> "Shard":
        folder = parent / f"shard-{uuid.uuid4().hex}"
        with atomic(folder) as draft:
            Packed.of(features).write(draft)
            write_npy(draft / "signatures.npy", marks)
            (draft / "parts.json").write_text(json.dumps([astuple(p) for p in parts]), "ascii")
        return cls(folder, list(parts), (len(features), features.shape[1]))

    @classmethod
    def open(cls, folder: Path, width: int) -> "Shard | None":
        """None if it is damaged."""
        try:
            parts = [Part(*row) for row in json.loads((folder / "parts.json").read_bytes())]
            shard = cls(folder, parts, (sum(part.count for part in parts), width))
            shard.features()
            shard.signatures()
        except DAMAGED:
            return None
        return shard

    def features(self) -> Packed:
        return Packed.open(self.folder, self.shape)

    def signatures(self) -> NDArray[np.int8]:
        return read_npy(self.folder / "signatures.npy", (self.shape[0], LENGTH), np.int8)
