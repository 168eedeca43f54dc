"""Images as networks' tests take them, and a hash to know each one again by."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.similarity.patterns import detached
from streams.chunked.labelled import without_labels
from streams.errors import InputError
from streams.frames import resize
from streams.storage.fingerprints import fingerprint_blocks
from streams.stream import Stream


def image_stream(images: Any, name: str = "images") -> Stream:
    """Images as a Stream of (images, rows, columns[, 3])."""
    if isinstance(images, str | os.PathLike):
        raise InputError(f"{name} must be an array or a Stream; open {images} with read_images")
    if isinstance(images, list | tuple) and len({np.shape(image) for image in images}) > 1:
        raise InputError(f"{name} differ in size; scale them to one, as read_images(size=) does")
    if not isinstance(images, Stream):
        images = Stream.from_array(detached(without_labels(images)), rate=1, name=name)
    if images.ndim not in (3, 4) or images.shape[3:] not in ((), (1,), (3,)):
        raise InputError(
            f"{images.name} must be (images, rows, columns, 3) or (images, rows, columns), not "
            f"{images.shape}; put colour last, with no alpha"
        )
    if images.ndim == 3 and images.shape[2] in (3, 4) and images.shape[1] > 4:
        raise InputError(
            f"{images.name} has the shape {images.shape}, which is one colour image; give a batch "
            "of one, as image[None]"
        )
    stream: Stream = images
    return stream


def check_range(frames: NDArray[Any], name: str) -> None:
    if frames.dtype != np.uint8 and not 0 <= frames.min() <= frames.max() <= 1:
        raise InputError(
            f"{name} are {frames.dtype} from {frames.min():g} to {frames.max():g}; give "
            "uint8, or floats from 0 to 1, and leave normalisation to the network"
        )


def _as_levels(frames: NDArray[Any]) -> NDArray[np.uint8]:
    if frames.dtype == np.uint8:
        return frames
    return np.asarray(np.rint(np.nan_to_num(frames).clip(0, 1) * 255.0), np.uint8)


def image_hashes(images: Any, shape: tuple[int, int] | None = None) -> list[str]:
    """A hash of each image, scaled to `shape`: the same in grey, RGB, uint8 and floats."""
    hashes = []
    stream = image_stream(images)
    for block in stream.blocks():
        for image in resize(_as_levels(block), shape or block.shape[1:3]):
            rgb = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
            hashes.append(fingerprint_blocks([rgb]))
    return hashes
