"""The names and categories of images, in one spelling."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.similarity.patterns import detached
from streams.errors import InputError, first_true

Texts = NDArray[np.str_]


def as_texts(values: Iterable[Any]) -> Texts:
    """Names and labels in one spelling, so that 3, 3.0 and "3" are the same."""
    # HDF5 files give their text as bytes.
    given = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in detached(values))
    texts = (unicodedata.normalize("NFC", " ".join(str(value).split())) for value in given)
    return np.array([re.sub(r"^(-?\d+)\.0+$", r"\1", text) for text in texts], np.str_)


def checked_labels(labels: Any, count: int, name: str = "labels") -> NDArray[Any]:
    """One label an image, none of them missing."""
    values = np.asarray(detached(labels))
    if values.shape != (count,):
        raise InputError(
            f"{name}: {count} images need one label each, not an array of {values.shape}"
        )
    texts = as_texts(values)
    if (at := first_true(np.isin(texts, ["", "nan", "None", "<NA>"]))) is not None:
        raise InputError(f"{name}: image {at} has no label; give it one, or drop it")
    return texts if values.dtype.kind in "OS" else values


def commonest_share(labels: Any) -> float:
    return float(np.unique(labels, return_counts=True)[1].max() / len(labels))
