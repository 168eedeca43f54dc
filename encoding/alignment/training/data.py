"""Recordings, checked and dealt into batches. A batch depends only on the seed and the step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.backend import USUAL_ROWS
from encoding.alignment.networks.labels import checked_labels
from encoding.alignment.similarity.scales import on_scale
from encoding.alignment.training.settings import Training
from streams.errors import InputError
from streams.frames import Size, resize, shape_at
from streams.run import Run
from streams.sources import ArraySource, gather
from streams.storage.fingerprints import fingerprint
from streams.stream import Stream

FEWEST_IMAGES = 8


@dataclass(frozen=True, eq=False)
class Population:
    """One population's responses, (kept images, units), to `images[rows]`."""

    images: NDArray[np.uint8]
    rows: NDArray[np.intp]
    responses: NDArray[np.float32]
    labels: NDArray[Any] | None

    def fingerprint(self) -> str:
        return fingerprint(self.images, self.rows, self.responses, self.labels)


def checked_recordings(recordings: Any, training: Training) -> list[Population]:
    if not isinstance(recordings, Sequence) or not recordings:
        raise InputError("recordings must be a list of (images, responses), one for each session")
    checked = []
    for index, given in enumerate(recordings):
        name, valid, confounds = f"recording {index}", None, None
        if isinstance(given, Run):
            _check_paired(given, name)
            valid, confounds = given.valid, given.confounds
            given = (given.stimulus, given.response)
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise InputError(
                f"{name} must be (images, responses) or (images, responses, labels); even a "
                "single recording goes in a list: [(images, responses)]"
            )
        images = checked_images(given[0], training.size, name)
        rows, responses = _usable(_unmasked(given[1]), len(images), valid, name)
        if confounds is not None:
            signals = confounds[rows] - confounds[rows].mean(axis=0)
            responses = responses - signals @ np.linalg.lstsq(signals, responses, rcond=None)[0]
        labels = None
        if len(given) == 3 and given[2] is not None:
            labels = checked_labels(given[2], len(images), name)[rows]
            labels = labels if labels.dtype.kind in "iub" else labels.astype(str)
        rng = np.random.default_rng([training.seed, 0, index])
        if training.control == "shuffled":
            responses = rng.permutation(responses)
        elif training.control == "random":
            responses = rng.standard_normal(responses.shape)
        scaled = np.asarray(on_scale(responses, training.responses), np.float32)
        checked.append(Population(images, rows, scaled, labels))
    return checked


def _check_paired(run: Run, name: str) -> None:
    images, responses = run.stimulus, run.response
    if not isinstance(images, Stream) or (images.rate, len(images)) != (
        responses.rate,
        len(responses),
    ):
        raise InputError(
            f"{name} ({run}) must have one image for each response, at the same times; pair them "
            "yourself, and give (images, responses)"
        )


def checked_images(images: Any, size: Size | None, name: str) -> NDArray[np.uint8]:
    """uint8 frames at the size to train at. An array that has that size is not copied."""
    if not isinstance(images, Stream | np.ndarray):
        try:
            images = np.asarray(images)
        except ValueError:
            raise InputError(f"{name}: the images differ in size; resize them first") from None
    source = images.source if isinstance(images, Stream) else ArraySource(images)
    shape = source.shape
    if (
        source.dtype != np.uint8
        or len(shape) < 3
        or shape[3:] not in ((), (1,), (3,))
        or 0 in shape
    ):
        raise InputError(
            f"{name}: images must be uint8, (images, rows, columns[, 3]), not {source.dtype} "
            f"{shape}; put colour last and scale to 0-255, or open files with read_images"
        )
    wanted = shape_at(size or min(USUAL_ROWS, shape[1]), shape[1:3])
    if isinstance(images, np.ndarray) and wanted == shape[1:3]:
        return images
    return gather(lambda a, b: resize(source.read(a, b), wanted), 0, shape[0], source.block)


def _unmasked(responses: Any) -> NDArray[Any]:
    if np.ma.isMaskedArray(responses) and responses.dtype.kind in "biuf":
        responses = np.ma.filled(responses.astype(np.float64), np.nan)
    return np.asarray(responses)


def _usable(
    responses: NDArray[Any], images: int, valid: Any, name: str
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The images that have responses, and their responses from the units that vary."""
    if (
        responses.ndim not in (1, 2)
        or len(responses) != images
        or responses.dtype.kind not in "biuf"
    ):
        advice = "transpose them" if responses.shape[1:] == (images,) else "average any repeats"
        raise InputError(
            f"{name} has {images} images, so its responses must be numbers of shape ({images}, "
            f"units), not {responses.dtype} {responses.shape}; {advice}"
        )
    values = responses.reshape(images, -1).astype(np.float64)
    finite = np.isfinite(values)
    rows = np.flatnonzero(finite.any(axis=1) & (True if valid is None else valid))
    units = np.flatnonzero(finite[rows].any(axis=0))
    values = values[np.ix_(rows, units)]
    if len(places := np.argwhere(~np.isfinite(values))):
        row, unit = places[0]
        raise InputError(
            f"{name}: unit {units[unit]} has no response to image {rows[row]}, though others do; "
            "units that saw different images belong in different recordings"
        )
    if len(rows) < FEWEST_IMAGES:
        raise InputError(f"{name} has responses to {len(rows)} images; it needs {FEWEST_IMAGES}")
    varying = np.ptp(values, axis=0) > 0
    if not varying.any():
        raise InputError(f"{name}: no unit's response varies between images")
    return rows, values[:, varying]


def batch_at(
    step: int, lengths: Sequence[int], batch: int, seed: Sequence[int]
) -> tuple[int, NDArray[np.intp]]:
    """A set's index and some of its rows. Each pass deals out all the whole batches of each set."""
    counts = [max(1, length // batch) for length in lengths]
    turn, place = divmod(step, sum(counts))
    batches = [(index, at) for index, count in enumerate(counts) for at in range(count)]
    index, at = batches[np.random.default_rng([*seed, turn]).permutation(len(batches))[place]]
    order = np.random.default_rng([*seed, turn, index + 1]).permutation(lengths[index])
    return index, np.sort(order[at * batch : (at + 1) * batch])
