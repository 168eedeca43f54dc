"""The members of a zip, read one at a time without its directory."""

import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

_FIELDS = ("header_offset", "compress_size", "file_size", "compress_type", "CRC", "flag_bits")
_ENCRYPTED = 1


def member_start(file: BinaryIO, header: int) -> int:
    """Where a member's bytes begin: after 30 that end with the lengths of its name and notes."""
    file.seek(header + 26)
    return int(header + 30 + sum(struct.unpack("<HH", file.read(4))))


class ZipMembers:
    """Where some members lie. `zipfile` would read the whole directory each time that it opens."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self.names = path, names
        self._list()

    def _version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _list(self) -> None:
        version = self._version()
        with zipfile.ZipFile(self.path) as archive:
            members = map(archive.getinfo, self.names)
            self.table = np.array([[getattr(each, name) for name in _FIELDS] for each in members])
        self.version = version

    def open(self) -> BinaryIO:
        if self.version != self._version():
            self._list()
        return self.path.open("rb")

    def read(self, file: BinaryIO, number: int) -> bytes:
        """A member, inflated and checked, from the `open` file."""
        member = zipfile.ZipInfo(self.names[number])
        for name, value in zip(_FIELDS, self.table[number].tolist(), strict=True):
            setattr(member, name, value)
        if member.flag_bits & _ENCRYPTED:
            raise ValueError(f"{member.filename} is encrypted")
        file.seek(member_start(file, member.header_offset))
        return zipfile.ZipExtFile(file, "r", member).read()
