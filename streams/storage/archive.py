"""Storable objects as Zarr folders: versioned, written atomically, and checked when read.

The group's attributes hold the object as JSON. Small arrays lie end to end in the byte array
`packed`. Each large one is an array of its own, chunked by rows, and stays on disk until it is
read. Zarr reads a lost chunk as zeros, so every chunk has a hash.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.spool import job_budget
from streams.errors import InputError
from streams.matrices import LazyMatrix, rows_a_block
from streams.sources import block_bytes, spans
from streams.storage.files import PathLike, atomic, contents, existing, refuse_existing
from streams.storage.fingerprints import fingerprint_blocks
from streams.storage.records import decode, encode

LARGE_BYTES = 2**20
_CHUNK_BYTES = 8 * 2**20
_LOADED_WHOLE_BYTES = 128 * 2**20


def save_archive(
    path: PathLike, value: Any, kind: str, version: int, *, overwrite: bool = False
) -> None:
    import zarr

    target = refuse_existing(path, overwrite)
    if target.is_dir() and contents(target) and _attributes(target).get("format") != kind:
        raise InputError(f"{path} is a folder, but not a {kind}, so it is not overwritten")
    with atomic(target, overwrite=overwrite) as draft:
        group = zarr.open_group(draft, mode="w")
        names: list[str] = []

        def write(name: str, array: Any) -> list[str]:
            rows = max(1, min(len(array), rows_a_block(array, min(_CHUNK_BYTES, block_bytes()))))
            chunks = (rows, *array.shape[1:])
            stored = group.create_array(
                name,
                shape=array.shape,
                dtype=array.dtype,
                chunks=chunks,
                compressors=None,
                config={"write_empty_chunks": True},
            )
            hashes = []
            for first, last in spans(0, len(array), rows):
                stored[first:last] = block = np.asarray(array[first:last], stored.dtype)
                hashes.append(fingerprint_blocks([block]))
            return hashes

        def put_array(array: Any) -> dict[str, Any]:
            size = int(np.prod(array.shape)) * array.dtype.itemsize
            # What a fit kept out of memory stays out of it when it is loaded.
            least = LARGE_BYTES // (8 if isinstance(array, LazyMatrix) else 1)
            if size >= least and len(array.shape) == 2 and array.dtype.kind == "f":
                names.append(f"array{len(names)}")
                return {"name": names[-1], "bytes": size, "hashes": write(names[-1], array)}
            place = {
                "at": packed.tell(),
                "shape": list(map(int, array.shape)),
                "dtype": array.dtype.str,
            }
            packed.write(np.asarray(array, array.dtype).tobytes() + bytes(-size % 16))
            return place

        with TemporaryFile(dir=draft) as packed:
            record = encode(value, put_array, own=True)
            packed.write(bytes(not packed.tell()))
            hashes = write("packed", _Bytes(packed))
        # Zarr would indent it, which takes many times the memory where there are thousands of runs.
        attributes = {"format": kind, "version": version, "record": record, "packed": hashes}
        described = json.loads((draft / "zarr.json").read_bytes()) | {"attributes": attributes}
        (draft / "zarr.json").write_text(json.dumps(described))


class _Bytes(LazyMatrix):
    """What has been written to a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.shape, self.dtype = file, (file.tell(),), np.dtype(np.uint8)

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        self.file.seek(start)
        return np.frombuffer(self.file.read(stop - start), np.uint8)


def _attributes(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "zarr.json").read_bytes())["attributes"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def load_archive(path: PathLike, kind: str, version: int, classes: Sequence[type] = ()) -> Any:
    folder = existing(path, kind)
    attributes = _attributes(folder)
    if attributes.get("format") != kind:
        raise InputError(f"{path} is not a {kind}, or its zarr.json is damaged")
    if attributes.get("version") != version:
        raise InputError(
            f"{path} is in format version {attributes.get('version')}, and this calcarine reads "
            f"version {version}; upgrade calcarine"
        )
    room = min(_LOADED_WHOLE_BYTES, (job_budget() or math.inf) / 8)

    def get_array(place: dict[str, Any]) -> Any:
        nonlocal room
        if "name" in place:
            array = _StoredArray(folder, place["name"], place["hashes"])
            room -= place["bytes"]
            return np.asarray(array) if room >= 0 else array
        size = math.prod(place["shape"]) * np.dtype(place["dtype"]).itemsize
        own = packed.read(place["at"], place["at"] + size, slice(None))
        return own.view(place["dtype"]).reshape(place["shape"])

    try:
        packed = _Packed(folder, "packed", attributes["packed"])
        return decode(attributes["record"], get_array, classes)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if str(folder) in str(error) and isinstance(error, InputError):
            raise
        raise InputError(f"{path} cannot be read: {error}") from error


class _StoredArray(LazyMatrix):
    def __init__(self, folder: Path, name: str, hashes: list[str]) -> None:
        import zarr

        self.folder, self.name, self.hashes = folder, name, hashes
        array = zarr.open_array(folder / name, mode="r")
        self.shape, self.dtype, self.rows = array.shape, np.dtype(array.dtype), array.chunks[0]
        if any(not folder.joinpath(name, self._key(i)).exists() for i in range(len(hashes))):
            raise self._damaged()

    def _key(self, chunk: int) -> str:
        return "/".join(["c", str(chunk), *"0" * (len(self.shape) - 1)])

    def _damaged(self) -> InputError:
        return InputError(
            f"{self.folder} is damaged, or was replaced after it was opened: part of {self.name} "
            "is missing or has changed"
        )

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        width = [len(range(size)[columns]) for size in self.shape[1:]]
        values = np.empty((stop - start, *width), self.dtype)
        for chunk in range(start // self.rows, (stop - 1) // self.rows + 1):
            first = chunk * self.rows
            block = self._chunk(chunk)[max(start - first, 0) : stop - first]
            values[max(first - start, 0) :][: len(block)] = block[:, columns] if width else block
        return values

    def _chunk(self, number: int) -> NDArray[Any]:
        shape = (min(self.rows, len(self) - number * self.rows), *self.shape[1:])
        file = self.folder / self.name / self._key(number)
        try:  # a chunk is its plain bytes, of which Zarr would make several copies
            block = np.fromfile(file, self.dtype, math.prod(shape)).reshape(shape)
        except (FileNotFoundError, ValueError) as error:
            raise self._damaged() from error
        if fingerprint_blocks([block]) != self.hashes[number]:
            raise self._damaged()
        return block


class _Packed(_StoredArray):
    """Its arrays are read in the order in which they lie, so it keeps the latest chunk."""

    latest: tuple[int, NDArray[Any]] | None = None

    def _chunk(self, number: int) -> NDArray[Any]:
        if self.latest is None or self.latest[0] != number:
            self.latest = number, super()._chunk(number)
        return self.latest[1]
