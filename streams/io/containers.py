"""Files that hold arrays. Each is opened for one read and closed again."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from streams.errors import InputError
from streams.io.binary import damaged, parsing
from streams.io.zips import member_start

_MATLAB_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Container(ABC):
    path: Path

    @abstractmethod
    def keys(self) -> list[str]:
        """The names of its arrays of numbers. A file that is itself an array has only ""."""

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[Any]:
        """Something to slice, with the axes as they are stored."""

    def is_reversed(self) -> bool:
        """Whether users know the axes in the opposite order."""
        return False

    def is_read_whole(self, key: str) -> bool:
        """Whether opening the array loads all of it."""
        return False


class Npy(Container):
    def keys(self) -> list[str]:
        return [""]

    @contextmanager
    def open(self, key: str) -> Iterator[Any]:
        yield _mapped_npy(self.path, 0)


class Npz(Container):
    def keys(self) -> list[str]:
        with zipfile.ZipFile(self.path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
        return [name.removesuffix(".npy") for name in members]

    def _member(self, key: str) -> zipfile.ZipInfo:
        with zipfile.ZipFile(self.path) as archive:
            return archive.getinfo(f"{key}.npy")

    def is_read_whole(self, key: str) -> bool:
        return self._member(key).compress_type != zipfile.ZIP_STORED

    @contextmanager
    def open(self, key: str) -> Iterator[Any]:
        member = self._member(key)
        if self.is_read_whole(key):
            with zipfile.ZipFile(self.path) as archive, archive.open(member) as packed:
                _npy_header(packed, self.path)
                packed.seek(0)
                yield np.lib.format.read_array(packed, allow_pickle=False)
            return
        with self.path.open("rb") as file:
            start = member_start(file, member.header_offset)
        yield _mapped_npy(self.path, start)


class Hdf5(Container):
    def keys(self) -> list[str]:
        import h5py

        found = []

        def visit(name: str, node: Any) -> None:
            numeric = isinstance(node, h5py.Dataset) and node.dtype.kind in "biuf" and node.shape
            if numeric and self._offers(name, node):
                found.append(name)

        with h5py.File(self.path, "r") as file:
            file.visititems(visit)
        return found

    def _offers(self, name: str, dataset: Any) -> bool:
        return True

    @contextmanager
    def open(self, key: str) -> Iterator[Any]:
        import h5py

        with h5py.File(self.path, "r") as file:
            yield file[key]


class Matlab73(Hdf5):
    def is_reversed(self) -> bool:
        return True

    def _offers(self, name: str, dataset: Any) -> bool:
        # Text, empty matrices and the parts of cells and sparse matrices look like numbers too.
        kind = np.bytes_(dataset.attrs.get("MATLAB_class", b"")).decode()
        hidden = name.startswith("#") or "MATLAB_empty" in dataset.attrs
        return kind in _MATLAB_NUMBERS and not hidden


class Matlab5(Container):
    def keys(self) -> list[str]:
        from scipy.io import whosmat

        return [name for name, _, kind in whosmat(str(self.path)) if kind in _MATLAB_NUMBERS]

    def is_read_whole(self, key: str) -> bool:
        return True

    @contextmanager
    def open(self, key: str) -> Iterator[Any]:
        from scipy.io import loadmat, whosmat

        values = loadmat(str(self.path), variable_names=[key])[key]
        # MATLAB packs doubles that are whole numbers into integers, which would pass for counts.
        kind = next(kind for name, _, kind in whosmat(str(self.path)) if name == key)
        dtype = "bool" if kind == "logical" else kind
        yield values if values.dtype.kind == "c" else values.astype(dtype, copy=False)


class Zarr(Container):
    def _root(self) -> Any:
        import zarr

        return zarr.open(self.path, mode="r")

    def keys(self) -> list[str]:
        root = self._root()
        if hasattr(root, "shape"):
            return [""]
        arrays = [item for item in root.members(max_depth=None) if hasattr(item[1], "shape")]
        return sorted(name for name, node in arrays if node.dtype.kind in "biuf" and node.shape)

    @contextmanager
    def open(self, key: str) -> Iterator[Any]:
        yield self._root()[key] if key else self._root()


def open_container(path: Path) -> Container:
    """The format that a file's first bytes show, whatever its name."""
    if path.is_dir():
        if not any((path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup")):
            raise InputError(f"{path} is a folder but not a Zarr store; give an array's file")
        return Zarr(path)
    with parsing(path), path.open("rb") as file:
        head = file.read(16)
    if not head:
        raise damaged(path, "it is empty")
    if head.startswith(b"\x93NUMPY"):
        return Npy(path)
    if head.startswith(b"PK"):
        return Npz(path)
    import h5py

    if head.startswith(b"MATLAB"):
        # Some releases write 7.0 at the top of a 7.3 file.
        return Matlab73(path) if h5py.is_hdf5(path) else Matlab5(path)
    if h5py.is_hdf5(path):
        return Hdf5(path)
    raise InputError(
        f"{path} is not a NumPy, HDF5, MATLAB or Zarr file (it starts with {head!r}), nor named "
        "as a .tsv, .csv or .txt table; save it as one of these"
    )


def _npy_header(file: Any, path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled Python objects, which are never loaded as they can run code; "
            "save a rectangular array of numbers"
        )
    return shape, column_major, dtype


def _mapped_npy(path: Path, offset: int) -> Any:
    with path.open("rb") as file:
        file.seek(offset)
        shape, column_major, dtype = _npy_header(file, path)
        offset = file.tell()
    needed, size = offset + int(np.prod(shape)) * dtype.itemsize, path.stat().st_size
    if size < needed:
        raise damaged(path, f"it has {size:,} of {needed:,} bytes")
    return np.memmap(path, dtype, "r", offset, shape, "F" if column_major else "C")
