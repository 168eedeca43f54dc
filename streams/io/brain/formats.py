"""Telling the brain-imaging formats apart, by their first bytes."""

from typing import Any

from streams.errors import InputError
from streams.io.binary import FileBytes, damaged, parsing
from streams.io.brain.cifti import Cifti
from streams.io.brain.gifti import Gifti
from streams.io.brain.scans import Scan
from streams.io.brain.volumes import Mgh, Nifti
from streams.storage.files import PathLike, existing

_CIFTI_INTENTS = range(3000, 3100)


def open_scan(path: PathLike, what: str) -> Scan:
    """Read a file's header, and check that the data that it promises are there."""
    from nibabel.nifti1 import Nifti1Header
    from nibabel.nifti2 import Nifti2Header

    found = existing(path, what)
    if found.is_dir():
        raise InputError(f"{found} is a folder; give the {what} in it")
    with parsing(found):
        content = FileBytes(found)
        head = content.read(0, Nifti2Header.sizeof_hdr)
        if not head:
            raise damaged(found, "it is empty")
        header_types: list[Any] = [Nifti1Header, Nifti2Header]
        for header_type in header_types:
            size = header_type.sizeof_hdr
            if head[:4] in (size.to_bytes(4, "little"), size.to_bytes(4, "big")):
                if len(head) < size:
                    raise damaged(found, "it stops within its header")
                header = header_type(head[:size], check=False)
                if header["magic"] != header.single_magic:
                    raise InputError(f"{found} is a header without data; convert it to .nii")
                is_cifti = size == 540 and int(header["intent_code"]) in _CIFTI_INTENTS
                return Cifti(content, header) if is_cifti else Nifti(content, header)
        if head.startswith((1).to_bytes(4, "big")):
            return Mgh(content)
        if b"GIFTI" in head:
            if content.compressed:
                raise InputError(f"{found}: GIFTI files cannot be read compressed; unzip it first")
            return Gifti(found)
    raise InputError(
        f"{found} is not a NIfTI, MGH, GIFTI or CIFTI file: it starts with {head[:24]!r}. "
        "For arrays and tables, use read_array"
    )
