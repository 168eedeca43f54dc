"""GIFTI files, read one data array at a time: nibabel decodes them all at once."""

import binascii
import math
import mmap
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels
from streams.errors import InputError
from streams.geometry import Vertices
from streams.io.binary import damaged, parsing
from streams.io.brain.scans import SIGNATURE, Scan, TimeStep, real_dtype, side_in_name

STRUCTURES = {"left": "CortexLeft", "right": "CortexRight"}
_MESH = ("NIFTI_INTENT_POINTSET", "NIFTI_INTENT_TRIANGLE")


@dataclass(frozen=True, slots=True)
class _DataArray:
    path: Path
    offset: int
    size: int
    encoding: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    column_major: bool

    @classmethod
    def of(cls, path: Path, element: ElementTree.Element) -> "_DataArray":
        from nibabel.nifti1 import data_type_codes

        fields = element.attrib
        order: Literal["<", ">"] = ">" if "big" in fields.get("Endian", "").lower() else "<"
        stored: Any = data_type_codes.dtype[fields["DataType"]]
        dtype = real_dtype(path, stored).newbyteorder(order)
        shape = tuple(int(fields[f"Dim{axis}"]) for axis in range(int(fields["Dimensionality"])))
        if fields["Encoding"] == "ExternalFileBinary":
            path = path.parent / fields["ExternalFileName"]
            offset = int(fields.get("ExternalFileOffset") or 0)
            size = math.prod(shape) * dtype.itemsize
        else:
            offset, size = map(int, element.findtext("Data", "").split())
        column_major = fields.get("ArrayIndexingOrder") == "ColumnMajorOrder"
        return cls(path, offset, size, fields["Encoding"], dtype, shape, column_major)

    def load(self) -> NDArray[Any]:
        """The values, as a matrix."""
        with parsing(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(self.size)
            if "Base64" in self.encoding:
                data = binascii.a2b_base64(data)
            if "GZip" in self.encoding:
                data = zlib.decompress(data, wbits=47)  # either of zlib's and gzip's headers
            if self.encoding == "ASCII":
                values = np.loadtxt(data.splitlines())  # a line is a row, whatever the order
            else:
                values = np.frombuffer(data, self.dtype)
            values = values.reshape(self.shape, order="F" if self.column_major else "C")
            return values.reshape(self.shape[0], -1)


class Gifti(Scan):
    """One data array a volume, or one array of (vertices, time)."""

    def __init__(self, path: Path) -> None:
        root = _outline(path)
        elements = root.findall("DataArray")
        intents = {element.get("Intent", "") for element in elements}
        if not elements or intents & set(_MESH):
            raise InputError(f"{path} holds a surface or nothing; give the file of values on it")
        if "NIFTI_INTENT_NODE_INDEX" in intents:
            raise InputError(f"{path} lists only some vertices; save it with a value for each")
        self.path, self.arrays = path, [_DataArray.of(path, element) for element in elements]
        shapes = sorted({(array.shape[0], math.prod(array.shape[1:])) for array in self.arrays})
        rows, columns = shapes[0]
        if len(shapes) > 1 or (columns > 1 and len(self.arrays) > 1):
            raise InputError(
                f"{path} has {len(self.arrays)} data arrays of shapes {shapes}; "
                "it needs one array a volume, or a single array of (vertices, time)"
            )
        self.read_whole = columns > 1
        self.time_first = columns > rows and _is_template(columns) and not _is_template(rows)
        if self.time_first:
            rows, columns = columns, rows
        self.shape, self.length = (rows,), columns * len(self.arrays)
        notes = _metadata(elements[0]) | _metadata(root)
        sides = {structure: side for side, structure in STRUCTURES.items()}
        self.side = sides.get(notes.get("AnatomicalStructurePrimary", ""), side_in_name(path))
        self.step, self.signed = notes.get("TimeStep", ""), notes.get("Writer") == SIGNATURE

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys([self.path, *(array.path for array in self.arrays)]))

    def channels(self, mask: NDArray[np.bool_]) -> Channels:
        return Vertices({self.side: mask})

    def time_step(self) -> TimeStep:
        try:
            return TimeStep(float(self.step), "s" if self.signed else "unknown", self.signed)
        except ValueError:
            return TimeStep(0)

    def read(self, start: int, stop: int, mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        if self.read_whole:
            matrix = self.arrays[0].load()
            series = matrix if self.time_first else matrix.T
            return np.ascontiguousarray(series[start:stop, mask], np.float32)
        values = np.empty((stop - start, np.count_nonzero(mask)), np.float32)
        for row, array in zip(values, self.arrays[start:stop], strict=True):
            row[:] = array.load()[:, 0][mask]
        return values


def read_mesh(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    """The points and the faces of a surface, twice as fast as nibabel reads them."""
    elements = {each.get("Intent"): each for each in _outline(path).findall("DataArray")[::-1]}
    if not elements.keys() >= set(_MESH):
        raise ValueError("it does not hold both points and triangles")
    points, faces = (_DataArray.of(path, elements[intent]).load() for intent in _MESH)
    return points, faces


def _outline(path: Path) -> ElementTree.Element:
    """The file's XML, with the offset and the size of each array's data in place of the data."""
    pieces, position = [], 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while (tag := text.find(b"<Data>", position)) >= 0:
            first = tag + len(b"<Data>")
            last = text.find(b"<", first)
            if last < 0:
                raise damaged(path, "it stops in the middle of a data array")
            pieces += [text[position:first], b"%d %d" % (first, last - first)]
            position = last
        pieces.append(text[position:])
    return ElementTree.fromstring(b"".join(pieces))


def _metadata(element: ElementTree.Element) -> dict[str, str]:
    return {
        entry.findtext("Name", "").strip(): entry.findtext("Value", "").strip()
        for entry in element.findall("MetaData/MD")
    }


def _is_template(vertices: int) -> bool:
    """Whether a subdivided icosahedron, such as fsaverage or fsLR, has so many vertices."""
    return vertices >= 642 and 10 * math.isqrt(vertices // 10) ** 2 + 2 == vertices
