"""From a file's bytes to its text."""

import gzip
import io
from pathlib import Path

from streams.errors import InputError
from streams.files import composed


def text_lines(path: Path) -> list[str]:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the table in it")
    data = path.read_bytes()
    try:
        text = (gzip.decompress(data) if path.suffix.lower() == ".gz" else data).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8", or as UTF-8 TSV')
    # An accent can be spelt in two ways, which would make two event types of one.
    return io.StringIO(composed(text), newline=None).readlines()
