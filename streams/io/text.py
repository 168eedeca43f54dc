"""From a file's bytes to its text."""

import gzip
from pathlib import Path

import webencodings

from streams.errors import InputError
from streams.files import composed
from streams.io.binary import parsing


def format_of(path: Path) -> str:
    """The ending of a name, in lower case and without ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, advice: str = "save it as UTF-8") -> str:
    """UTF-8, or the UTF-16 that Praat and Excel mark as such. Every line ends in a line feed."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the file in it")
    with parsing(path):
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    refusal = InputError(f"{path} is not UTF-8 text; {advice}")
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:
        raise refusal
    # An accent can be spelt in two ways, which would make two event types of one.
    return composed(text).replace("\r\n", "\n").replace("\r", "\n")
