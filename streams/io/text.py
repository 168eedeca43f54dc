"""From a file's bytes to its text."""

import gzip
from itertools import islice
from pathlib import Path
from typing import Any

import webencodings

from streams.errors import InputError
from streams.io.binary import parsing
from streams.storage.files import composed

# As a table, so much text takes some 20 GB of memory.
_MOST_BYTES = 10**9


def format_of(path: Path) -> str:
    """The ending of a name, in lower case and without ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, advice: str = "save it as UTF-8") -> str:
    """UTF-8, or the UTF-16 that Praat and Excel mark as such. Every line ends in a line feed."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the file in it")
    data = _bytes_of(path)
    refusal = InputError(f"{path} is not UTF-8 text; {advice}")
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:
        raise refusal
    # An accent can be spelt in two ways, which would make two event types of one.
    return composed(text).replace("\r\n", "\n").replace("\r", "\n")


def _bytes_of(path: Path) -> bytes:
    if path.stat().st_size <= _MOST_BYTES:
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with parsing(path), opener(path, "rb") as file:
            pieces = iter(lambda: file.read(2**20), b"")
            data = b"".join(islice(pieces, _MOST_BYTES // 2**20 + 1))
        if len(data) <= _MOST_BYTES:
            return data
    raise InputError(
        f"{path} holds over {_MOST_BYTES / 1e9:g} GB of text; save its numbers as a .npy or HDF5 "
        "array, or split it by run"
    )
