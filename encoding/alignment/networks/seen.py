"""The images that a network was aligned on, on which no score of it is held out.

An image is known by a hash of it at the size that it was trained at. So its original is known
again too, in any order and beside any responses. A sketch tells scaled or recompressed copies.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.images import image_hashes, image_stream
from encoding.holdout.stills import copies_among, sketches_of
from streams.errors import InputError

_DIGITS = 16


def alignment_of(network: Any) -> dict[str, Any]:
    """What `align_network` recorded, which is nothing for a network that it has not tuned."""
    record = vars(network).get("alignment")
    return record if isinstance(record, dict) else {}


class SeenImages:
    """Hashes of images, by the (rows, columns) at which they were trained on."""

    def __init__(self, network: Any) -> None:
        """Those of `network`, and of any aligned network that it wraps."""
        self._hashes: dict[tuple[int, int], set[str]] = {}
        self._sketches: set[tuple[float, ...]] = set()
        for module in network.modules():
            for entry in alignment_of(module).get("seen", ()):
                self._add(tuple(entry["shape"]), entry["hashes"])
                self._sketches.update(map(tuple, entry.get("sketches", ())))

    def __bool__(self) -> bool:
        return bool(self._hashes)

    def _add(self, shape: Any, hashes: Iterable[str]) -> None:
        self._hashes.setdefault(shape, set()).update(each[-_DIGITS:] for each in hashes)

    def remember(self, images: NDArray[np.uint8], rows: NDArray[np.intp]) -> None:
        # Blank screens occur in every session and leak nothing, so they are not recorded.
        hashes = image_hashes(images)
        shown = (row for row in rows if (images[row] != images[row, 0, 0]).any())
        self._add(images.shape[1:3], (hashes[row] for row in shown))
        sketches = sketches_of(image_stream(images))[rows].astype(float).round(5)
        self._sketches.update(map(tuple, sketches.tolist()))

    def as_record(self) -> list[dict[str, Any]]:
        """Plain data, for the network's `alignment`."""
        record: list[dict[str, Any]] = [
            {"shape": list(k), "hashes": sorted(v)} for k, v in self._hashes.items()
        ]
        if record:
            record[0]["sketches"] = sorted(map(list, self._sketches))
        return record

    def among(self, images: Any) -> NDArray[np.bool_]:
        """For each of `images`, whether it was seen."""
        stream = image_stream(images)
        seen = np.zeros(len(stream), bool)
        for shape, known in self._hashes.items():
            seen |= [each[-_DIGITS:] in known for each in image_hashes(stream, shape)]
        if self._sketches:
            seen |= copies_among(np.array(sorted(self._sketches), np.float32), sketches_of(stream))
        return seen


def refuse_aligned(seen: NDArray[np.bool_], name: str, remedy: str) -> None:
    """`seen` marks the images of `name` that the network was aligned on."""
    if numbers := np.flatnonzero(seen).tolist():
        some = ", ".join(map(str, numbers[:8])) + " and more" * (len(numbers) > 8)
        raise InputError(
            f"the network was aligned on {len(numbers):,} of the {len(seen):,} images of {name} "
            f"(counting from 0: {some}), so no score on them "
            f"is held out; {remedy}"
        )


def require_unseen(network: Any, images: Any, name: str) -> None:
    """The check of every function that takes `shared_images`."""
    remedy = "leave them out, or pass shared_images=True if it need not be"
    refuse_aligned(SeenImages(network).among(images), name, remedy)
