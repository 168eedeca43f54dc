"""Test images, with whatever is known about them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.model_selection import StratifiedGroupKFold

from encoding.alignment.evaluation.behaviour import locate
from encoding.alignment.evaluation.choices import Choices, read_choices
from encoding.alignment.networks.images import check_range, image_hashes, image_stream
from encoding.alignment.networks.labels import as_texts, checked_labels
from encoding.alignment.similarity.rsa import as_matrix_of_pairs
from encoding.alignment.similarity.trials import checked_trials
from encoding.holdout.stills import copies_among, sketches_of
from streams.errors import InputError, first_true, listed
from streams.frames import Size, resize, shape_at
from streams.storage.fingerprints import fingerprint

_FOLDS = 5


class ImageSet:
    """Images to test a network on. Each measure is taken where its data are given.

    Parameters
    ----------
    name
        What the results call the set, such as "HVM" or "COCO".
    images : (images, rows, columns[, 3])
        uint8, or floats from 0 to 1; an array or a Stream. They are read into memory.
    recordings
        For each held-out animal, trials as (repeats, images, units), padded with NaN, or means as
        (images, units).
    dissimilarities
        For each animal or subject, an (images, images) matrix.
    labels : (images,)
        Categories, for the probe and for splitting the set. By default, those in `choices`.
    probe_images, probe_labels
        Other images, to fit the probe on. Without them it is cross-validated in five folds.
    groups : (images,)
        Images that must share a fold, such as views of one object. Exact copies always do.
    choices, names
        Two-choice trials as `read_choices` returns or takes them, or a dict of those by subject;
        and each image's name in them.
    """

    def __init__(
        self,
        name: str,
        images: Any,
        *,
        recordings: Mapping[str, ArrayLike] | None = None,
        dissimilarities: Mapping[str, ArrayLike] | None = None,
        labels: Any = None,
        probe_images: Any = None,
        probe_labels: Any = None,
        groups: Any = None,
        choices: Any = None,
        names: Iterable[Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise InputError('an image set takes its name first, as in ImageSet("COCO", images)')
        self.name = name
        self.images = np.asarray(image_stream(images, f"the images of {name!r}"))
        count = len(self.images)
        check_range(self.images, f"the images of {name!r}")
        self.hashes = image_hashes(self.images)
        self.recordings = {
            animal: checked_trials(trials, count, animal)
            for animal, trials in self._by_animal(recordings, "recordings").items()
        }
        self.dissimilarities = {
            animal: as_matrix_of_pairs(matrix, count)
            for animal, matrix in self._by_animal(dissimilarities, "dissimilarities").items()
        }
        self.names = as_texts(
            range(count) if names is None else checked_labels(as_texts(names), count)
        )
        self.labels = None if labels is None else as_texts(checked_labels(labels, count))
        self.groups = None if groups is None else as_texts(checked_labels(groups, count))
        self.choices = {} if choices is None else self._read(choices, names is not None)
        self.probe_images: NDArray[Any] | None = None
        self.probe_labels = as_texts([])
        if probe_images is not None or probe_labels is not None:
            self._take_probe_images(probe_images, probe_labels)
        if not (self.recordings or self.dissimilarities or self.labels is not None):
            raise InputError(
                f"{self} has nothing to measure; give recordings=, labels= or choices="
            )
        if self.labels is not None and self.probe_images is None:
            probe_folds(self, np.arange(count))

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"ImageSet({self.name!r}, {len(self)} images)"

    def _by_animal(self, values: Any, argument: str) -> dict[str, Any]:
        if values is not None and not isinstance(values, Mapping):
            raise InputError(f'{self}: give {argument} by animal, as {{"M1": array}}')
        return {str(animal): each for animal, each in (values or {}).items()}

    def _read(self, choices: Any, named: bool) -> dict[str, Choices]:
        if not named:
            raise InputError(f"{self}: give names=, each image's name in the table of trials")
        by_subject = isinstance(choices, Mapping) and not any(
            isinstance(each, list | tuple) or getattr(each, "ndim", 0) == 1
            for each in choices.values()
        )
        tables = choices if by_subject else {"": choices}
        found = {str(subject): read_choices(table) for subject, table in tables.items()}
        objects = (
            np.full(len(self), "", object) if self.labels is None else self.labels.astype(object)
        )
        for trials in found.values():
            shown = locate(trials.image, self.names, "images", trials)
            objects[shown] = np.where(objects[shown] == "", trials.target, objects[shown])
            if (at := first_true(objects[shown] != trials.target)) is not None:
                raise InputError(
                    f"{self}: the image '{trials.image[at]}' is labelled '{objects[shown[at]]}', "
                    f"but shows '{trials.target[at]}' in {trials.name}; check the order of names="
                )
        self.labels = as_texts(checked_labels(objects, len(self)))
        return found

    def _take_probe_images(self, images: Any, labels: Any) -> None:
        if images is None or labels is None or self.labels is None:
            raise InputError(f"{self}: probe_images= and probe_labels= need each other and labels=")
        self.probe_images = np.asarray(image_stream(images, f"the probe images of {self.name!r}"))
        check_range(self.probe_images, f"the probe images of {self.name!r}")
        self.probe_labels = as_texts(checked_labels(labels, len(self.probe_images)))
        if shared := images_in_common(self, self.probe_images):
            raise InputError(
                f"{self}: {len(shared)} test images, such as number {shared[0]}, are among the "
                "probe's; take them out of one, or give no probe_images, to cross-validate"
            )
        if unknown := sorted(set(self.labels.tolist()) - set(self.probe_labels.tolist())):
            raise InputError(f"{self}: no probe image shows {listed(unknown, 5)}; add some")

    def fingerprint(self) -> str:
        """A hash of everything in the set."""
        trials = {
            subject: [each.image, each.target, each.distractor, each.correct]
            for subject, each in self.choices.items()
        }
        return fingerprint({**vars(self), "images": self.images.shape, "choices": trials})


def resized_set(image_set: ImageSet, size: Size | None) -> ImageSet:
    """The same set, with images of that many rows, or (rows, columns)."""
    other = copy.copy(image_set)
    other.images = _resized(image_set.images, size)
    if image_set.probe_images is not None:
        other.probe_images = _resized(image_set.probe_images, size)
    return other


def images_in_common(image_set: ImageSet, images: NDArray[Any]) -> list[int]:
    """The numbers of the set's images that are among `images`, or are copies of them."""
    sketches = (sketches_of(image_stream(each)) for each in (images, image_set.images))
    shared = set(np.flatnonzero(copies_among(*sketches)).tolist())
    for shape in {image_set.images.shape[1:3], images.shape[1:3]}:
        own, given = (image_hashes(x, shape) for x in (image_set.images, images))
        shared.update(np.flatnonzero(np.isin(own, given)).tolist())
    return sorted(shared)


def probe_folds(
    image_set: ImageSet, rows: NDArray[np.intp]
) -> list[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """(fit, test) numbers of images among `rows`, the same for every network."""
    assert image_set.labels is not None
    labels = image_set.labels[rows]
    keys = [image_set.hashes, *([] if image_set.groups is None else [image_set.groups])]
    groups = _joined(keys)[rows]
    fewest, rarest = min((len(set(groups[labels == each])), each) for each in set(labels))
    if fewest >= 2:
        splitter = StratifiedGroupKFold(min(_FOLDS, fewest), shuffle=True, random_state=0)
        folds = list(splitter.split(rows, labels, groups))
        if all(set(labels[fit]) == set(labels) for fit, _ in folds):
            return [(rows[fit], rows[test]) for fit, test in folds if len(test)]
    raise InputError(
        f"{image_set}: '{rarest}' has too few distinct images or groups ({fewest}) to "
        "cross-validate a probe; drop that category, or give probe_images="
    )


def as_image_sets(image_sets: ImageSet | Sequence[ImageSet]) -> list[ImageSet]:
    sets = list(image_sets) if isinstance(image_sets, list | tuple) else [image_sets]
    checked = [each for each in sets if isinstance(each, ImageSet)]
    if not sets or len(checked) < len(sets):
        raise InputError("give the test images as ImageSet(name, images, ...), or a list of those")
    if len({each.name for each in checked}) < len(checked):
        raise InputError(f"each image set needs a name of its own, but these are {checked}")
    return checked


def _resized(images: NDArray[Any], size: Size | None) -> NDArray[Any]:
    scaled = resize(images, shape_at(size, images.shape[1:3]))
    if scaled is images or scaled.dtype == np.uint8:
        return scaled
    return np.clip(scaled, 0, 1, out=scaled)  # the filter overshoots at edges


def _joined(keys: Sequence[Any]) -> NDArray[np.intp]:
    """A number for each image, shared by those that any chain of equal keys links."""
    codes = [np.unique(key, return_inverse=True)[1] for key in keys]
    groups, before = np.arange(len(codes[0])), None
    while before is None or (groups != before).any():
        before = groups
        for code in codes:
            lowest = np.full(len(code), len(code))
            np.minimum.at(lowest, code, groups)
            groups = lowest[code]
    return groups
