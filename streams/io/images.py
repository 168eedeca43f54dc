"""Still images, from a folder, a zip or a list of files."""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Number, exact, exact_rate
from streams.errors import InputError
from streams.frames import Listeners
from streams.io.binary import parsing
from streams.io.zips import ZipMembers
from streams.ordering import by_name
from streams.sources import Source
from streams.storage.files import PathLike, existing
from streams.storage.fingerprints import fingerprint, fingerprint_file
from streams.stream import Stream

IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".ppm", ".pgm")


def read_images(
    path: PathLike | Sequence[PathLike],
    rate: Number | str = 1,
    *,
    size: int | tuple[int, int] | None = None,
    start: Number = 0,
    background: int = 128,
) -> Stream:
    """Images as a lazy uint8 Stream of (images, height, width, 3), shown at `rate` a second.

    Parameters
    ----------
    path
        A folder or a zip, whose images are sorted by name with 2.png before 10.png, or a list of
        files in the order wanted. Subfolders count only if there is no image above them.
    size
        (height, width), or one number for both, to which each image is stretched.
    background
        The grey level, from 0 to 255, that shows through where an image is transparent.
    """
    sides = (size, size) if isinstance(size, int | np.integer) else size
    if sides is not None and (len(sides) != 2 or any(side < 1 or side % 1 for side in sides)):
        raise InputError(f"size must be a number of pixels, or (height, width), not {size!r}")
    if background not in range(256):
        raise InputError(f"background must be a grey level from 0 to 255, not {background!r}")
    sides = sides and (int(sides[0]), int(sides[1]))
    source = Images(*_listing(path), sides, int(background))
    return Stream(source, exact_rate(rate), exact(start, "start"))


def _listing(path: PathLike | Sequence[PathLike]) -> tuple[str, Path | None, list[str]]:
    """What to call the images, the zip that holds them if any, and their files in order."""
    if not isinstance(path, str | os.PathLike):
        files = [str(existing(file, "image")) for file in path]
        if not files:
            raise InputError("the list of images is empty; check the pattern that made it")
        return f"{files[0]} and {len(files) - 1} more", None, files
    found = existing(path, "folder or zip of images")
    if found.is_dir():
        names = [file.relative_to(found).as_posix() for file in found.rglob("*")]
        return str(found), None, [str(found / name) for name in _in_order(found, names)]
    if found.suffix.lower() in IMAGE_ENDINGS:
        return str(found), None, [str(found)]
    if found.suffix.lower() != ".zip" and not zipfile.is_zipfile(found):
        raise InputError(f"{found} is not a folder, a zip or an image; unpack it first")
    with parsing(found), zipfile.ZipFile(found) as archive:
        return str(found), found, _in_order(found, archive.namelist())


def _in_order(path: Path, names: list[str]) -> list[str]:
    images = [
        name
        for name in names
        if name.lower().endswith(IMAGE_ENDINGS)
        and not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(name).parts)
    ]
    if not images:
        raise InputError(
            f"{path} holds no images: no name in it ends in {', '.join(IMAGE_ENDINGS)}"
        )
    depth = min(name.count("/") for name in images)
    return sorted((name for name in images if name.count("/") == depth), key=by_name)


class Images(Source):
    seeks_rows = True

    def __init__(
        self,
        name: str,
        archive: Path | None,
        files: list[str],
        size: tuple[int, int] | None,
        background: int,
    ) -> None:
        self.name, self.archive, self.files = name, archive, files
        self.size, self.background, self.dtype = size, background, np.dtype(np.uint8)
        self.listeners = Listeners()
        with parsing(archive):
            self.members = ZipMembers(archive, files) if archive else None
        (first,) = (self._pixels(*opened) for opened in self._opened(0, 1))
        self.shape = (len(files), *first.shape)
        if size is None:
            # Headers are quick to read, but some do not say how the image is to be turned.
            for label, image in self._opened(1, len(files)):
                if sorted(image.size) != sorted(self.shape[1:3]):
                    raise self._odd_size(label, image.size[::-1])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        values = np.empty((stop - start, *self.shape[1:]), np.uint8)
        for at, (label, image) in enumerate(self._opened(start, stop)):
            pixels = self._pixels(label, image)
            if pixels.shape != self.shape[1:]:
                raise self._odd_size(label, pixels.shape)
            values[at] = pixels
        self.listeners.tell(start, values)
        return values

    def fingerprint(self) -> str:
        files = [self.archive] if self.archive else map(Path, self.files)
        content = [fingerprint_file(file) for file in files]
        return fingerprint("images", content, self.size, self.background)

    def _opened(self, start: int, stop: int) -> Iterator[tuple[str, Any]]:
        """Each image's name in messages, and the image with only its header read."""
        names = self.files[start:stop]
        if self.members is None:
            for name in names:
                with Path(name).open("rb") as file:
                    yield name, _open_image(name, file)
            return
        with parsing(self.archive), self.members.open() as archive:
            for number, name in enumerate(names, start):
                label = f"{self.archive}/{name}"
                yield label, _open_image(label, io.BytesIO(self.members.read(archive, number)))

    def _pixels(self, label: str, image: Any) -> NDArray[np.uint8]:
        from PIL import Image, ImageOps

        with parsing(label):
            # A camera's MPO file is a JPEG with a preview as its second frame.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise InputError(f"{label} has several frames; save one a file, or as a video")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode[0] in "IF":
                image = Image.fromarray(_eight_bits(label, np.asarray(image)))
            if image.has_transparency_data:
                behind = Image.new("RGBA", image.size, (*[self.background] * 3, 255))
                image = Image.alpha_composite(behind, image.convert("RGBA"))
            image = image.convert("RGB")
            if self.size:
                image = image.resize(self.size[::-1], Image.Resampling.LANCZOS)
            return np.asarray(image)

    def _odd_size(self, label: str, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"{label} is {shape[0]} x {shape[1]} pixels (height x width), but {self.files[0]} is "
            f"{self.shape[1]} x {self.shape[2]}; pass size=(height, width) to resize them all"
        )


def _open_image(label: str, file: Any) -> Any:
    from PIL import Image, UnidentifiedImageError

    with parsing(label):
        try:
            return Image.open(file)
        except UnidentifiedImageError:
            raise ValueError("it does not start as an image does") from None


def _eight_bits(label: str, grey: NDArray[Any]) -> NDArray[np.uint8]:
    """Pillow's own conversion clips 16-bit values instead of scaling them."""
    if grey.dtype.kind == "f" or grey.min() < 0 or grey.max() > 65535:
        raise InputError(f"{label} has {grey.dtype} pixels, with no set white; save it as a PNG")
    return ((grey.astype(np.uint32) + 128) // 257).astype(np.uint8)
