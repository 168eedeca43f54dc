"""Arrays as compact JSON. `assets/data.js` undoes this."""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Packed = dict[str, Any]

# Leaves four to five significant digits, at any magnitude.
_DROPPED_BITS = 8
_CODED_AT_ONCE = 2**16


def pack(array: NDArray[Any], dtype: str) -> Packed:
    """Byte by byte of the numbers, as their high bytes are alike and so compress well."""
    little = np.ascontiguousarray(array, np.dtype(dtype).newbyteorder("<"))
    planes = little.reshape(-1, 1).view(np.uint8).T
    data = base64.b64encode(zlib.compress(planes.tobytes(), 3)).decode()
    return {"dtype": dtype, "shape": list(array.shape), "data": data}


def pack_floats(values: NDArray[Any]) -> Packed:
    with np.errstate(over="ignore"):
        floats = np.array(values, np.float32)
    bits = floats.view(np.uint32)
    rounded = (bits + np.uint32(1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
    return pack(np.where(np.isfinite(floats), rounded.view(np.float32), floats), "float32")


def pack_rows(rows: NDArray[Any]) -> Packed:
    """A byte a value: 255 even steps over each row's own range, and zero for NaN."""
    flat = rows.reshape(len(rows), -1)
    parts = np.array_split(flat, min(len(flat), flat.size // _CODED_AT_ONCE + 1))
    codes, low, step = map(np.concatenate, zip(*map(_coded, parts), strict=True))
    return {
        "codes": pack(codes.reshape(rows.shape), "uint8"),
        "low": pack(low, "float64"),
        "step": pack(step, "float64"),
    }


def _coded(rows: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    rows = np.where(np.isfinite(rows), rows, np.nan)
    low, high = (np.nan_to_num(end.reduce(rows, axis=1)) for end in (np.fmin, np.fmax))
    step = (high - low) / 254
    rows -= low[:, None]
    rows /= np.where(step > 0, step, 1)[:, None]
    codes = np.nan_to_num(np.rint(rows, out=rows), copy=False, nan=-1) + 1
    return codes.astype(np.uint8), low, step


def pack_column(values: NDArray[Any]) -> Packed:
    """Numbers as they are, and anything else as codes for its distinct texts."""
    if values.dtype.kind in "iuf":
        return {"values": pack(values, "float64")}
    texts, codes = np.unique(values.astype(str), return_inverse=True)
    return {"values": pack(codes, "int32"), "texts": texts.tolist()}
