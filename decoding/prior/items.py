"""The videos, images and streams that a prior is made of."""

import os
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal

from streams.clock import Number
from streams.errors import InputError
from streams.io.binary import parsing
from streams.io.images import IMAGE_ENDINGS, Images
from streams.io.video.frames import read_video
from streams.ordering import by_name
from streams.storage.fingerprints import fingerprint_file
from streams.stream import Stream

_VIDEO_ENDINGS = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".flv",
    ".wmv",
    ".ogv",
    ".mts",
    ".m2ts",
    ".3gp",
    ".y4m",
)
_BACKGROUND = 128


@dataclass(frozen=True, eq=False)
class Item:
    """One video, image or stream. `stamp` is quick to get, and changes if the content may have."""

    kind: Literal["video", "image", "stream"]
    name: str
    stamp: str
    archive: Path | None = None
    """The zip in which an image has its `name`."""
    stream: Stream | None = field(default=None, repr=False)

    @property
    def label(self) -> str:
        return self.name if self.archive is None else f"{self.archive}/{self.name}"

    @cached_property
    def content(self) -> str:
        """A hash, which tells a file that was only touched from one that has changed."""
        is_file = self.archive is None and self.stream is None
        return fingerprint_file(Path(self.name)) if is_file else self.stamp

    def movie(self, size: tuple[int, int]) -> Stream:
        return read_video(self.name, size=size) if self.stream is None else self.stream

    def check_unchanged(self) -> None:
        is_file = self.archive is None and self.stream is None
        if is_file and _stamp(Path(self.name)) != self.stamp:
            raise InputError(f"{self.name} changed while the prior was in use; try again")


def read_stills(items: Sequence[Item], size: tuple[int, int], rate: Number) -> Stream:
    """Images that are all files, or all in one zip."""
    source = Images(items[0].label, items[0].archive, [i.name for i in items], size, _BACKGROUND)
    return Stream.from_array(source.read(0, len(items)), rate, name=source.name)


def list_items(source: Path | Stream, skipped: dict[str, str]) -> list[Item]:
    """What a source holds now. What cannot even be listed is added to `skipped`."""
    if isinstance(source, Stream):
        content = source.fingerprint() or uuid.uuid4().hex
        return [Item("stream", source.name, content, stream=source)]
    items: list[Item] = []
    for path in _files(source, skipped) if source.is_dir() else [source]:
        ending = path.suffix.lower()
        try:
            if ending == ".zip":
                items += _members(path)
            elif ending in IMAGE_ENDINGS:
                items.append(Item("image", str(path), _stamp(path)))
            elif ending in _VIDEO_ENDINGS or path == source:
                items.append(Item("video", str(path), _stamp(path)))
        except (InputError, OSError) as error:
            skipped[str(path)] = str(error)
    return items


def _files(folder: Path, skipped: dict[str, str]) -> Iterator[Path]:
    def report(error: OSError) -> None:
        skipped[str(error.filename)] = str(error)

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=report, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # links may form a loop
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(_visible, names), key=by_name))


def _members(path: Path) -> list[Item]:
    with parsing(path), zipfile.ZipFile(path) as archive:
        return [
            Item("image", member.filename, f"{member.file_size} {member.CRC}", path)
            for member in sorted(archive.infolist(), key=lambda member: by_name(member.filename))
            if member.filename.lower().endswith(IMAGE_ENDINGS)
            and all(map(_visible, PurePosixPath(member.filename).parts))
        ]


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
