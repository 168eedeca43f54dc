"""The base task, which keeps what a network knew: classification, or else distillation."""

import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from encoding.alignment.networks.backend import USUAL_ROWS, Tensor, as_input, torch
from encoding.alignment.networks.labels import checked_labels
from encoding.alignment.training.augmentation import crop_and_mirror
from encoding.alignment.training.data import Population, batch_at, checked_images
from encoding.alignment.training.settings import Training
from streams.errors import InputError
from streams.frames import shape_at
from streams.io.images import IMAGE_ENDINGS, read_images
from streams.storage.files import existing
from streams.storage.fingerprints import fingerprint
from streams.stream import Stream

ImageBatch = tuple[Tensor, Tensor | None]
"""NCHW images from 0 to 1, and their classes unless the task is distillation."""


class BaseTask:
    """`base` is as `align_network` takes it. Without one, the recordings' images are distilled."""

    def __init__(self, base: Any, recordings: Sequence[Population], training: Training) -> None:
        self.training, self.labels, self.dataset = training, None, None
        self.images = [recording.images for recording in recordings]
        if isinstance(base, str | os.PathLike):
            shape = shape_at(training.size or USUAL_ROWS, self.images[0].shape[1:3])
            self.dataset = ClassFolders(existing(base, "folder of classes"), shape)
        elif isinstance(base, np.ndarray | Stream):
            self.images = [checked_images(base, training.size, "base")]
        elif isinstance(base, tuple) and len(base) == 2:
            self.images = [checked_images(base[0], training.size, "base")]
            self.labels = checked_labels(base[1], len(self.images[0]), "base")
        elif hasattr(base, "__getitem__") and hasattr(base, "__len__") and len(base):
            self.dataset = base
        elif base is not None:
            raise InputError(
                "base must be images, (images, classes), a folder with a subfolder for each class, "
                f"or a torch Dataset of (image, class), not a {type(base).__name__}"
            )
        self.classifies = self.dataset is not None or self.labels is not None
        if not self.classifies and min(map(len, self.images)) < 2:
            raise InputError("base needs at least two images")

    def check(self, outputs: int) -> None:
        """Refuse classes that are not the network's own."""
        if isinstance(self.dataset, ClassFolders) and self.dataset.classes != outputs:
            raise InputError(
                f"{self.dataset.folder} has {self.dataset.classes} subfolders of images, but the "
                f"network has {outputs} classes; it needs one for each, in order of name"
            )
        if self.labels is not None:
            check_classes(self.labels, outputs)

    def fingerprint(self) -> str:
        if self.dataset is None:
            return fingerprint(self.images, self.labels)
        # A data set may be far too large to read, so a few of its items stand for it.
        places = np.linspace(0, len(self.dataset) - 1, 4).astype(int).tolist()
        items = [_Seeded(self.dataset)[place, 0] for place in places]
        return fingerprint(len(self.dataset), [(image.numpy(), int(k)) for image, k in items])

    def batches(self, first: int, device: "torch.device", workers: int) -> Iterator[ImageBatch]:
        """The batch of each step from `first` on."""
        steps, size, seed = self.training.steps, self.training.base_batch, self.training.seed
        if self.dataset is not None:
            keys = (
                [(row, hash((seed, step, row)) % 2**32) for row in rows.tolist()]
                for step in range(first, steps)
                for _, rows in [batch_at(step, [len(self.dataset)], size, (seed, 2))]
            )
            loader = torch.utils.data.DataLoader(
                _Seeded(self.dataset), batch_sampler=keys, num_workers=workers
            )
            yield from ((images.to(device), classes.to(device)) for images, classes in loader)
            return
        for step in range(first, steps):
            index, rows = batch_at(step, list(map(len, self.images)), size, (seed, 2))
            images = as_input(self.images[index][rows], device)
            classes = None if self.labels is None else torch.tensor(self.labels[rows]).to(device)
            yield crop_and_mirror(images, np.random.default_rng([seed, 3, step])), classes


def check_classes(classes: Any, outputs: int) -> None:
    if classes.dtype.kind not in "iu" or classes.min() < 0 or classes.max() >= outputs:
        raise InputError(
            f"base: classes must be whole numbers from 0 to {outputs - 1}, the network's own; "
            "leave them out to distil on these images instead"
        )


class _Seeded(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """A data set asked for (row, seed), so that its random crops are the same after resuming."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int]:
        row, seed = key
        before = random.getstate()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            try:
                item = self.dataset[row]
            finally:
                random.setstate(before)
        image = item[0] if isinstance(item, tuple | list) and len(item) == 2 else None
        rgb = isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3
        if image is None or not rgb or image.min() < -0.1 or image.max() > 1.1:
            raise InputError(
                f"base: item {row} is not (image, class) with a (3, rows, columns) tensor from 0 "
                "to 1; leave normalising to the network"
            )
        return image.float(), int(item[1])


class ClassFolders:
    """Images laid out as ImageNet's are, as random mirrored crops of one shape."""

    def __init__(self, folder: Path, shape: tuple[int, int]) -> None:
        listings = [
            sorted(
                str(file)
                for file in part.iterdir()
                if file.suffix.lower() in IMAGE_ENDINGS and not file.name.startswith(".")
            )
            for part in (sorted(folder.iterdir()) if folder.is_dir() else [])
            if part.is_dir() and not part.name.startswith(".")
        ]
        self.items = [(file, index) for index, files in enumerate(listings) for file in files]
        self.folder, self.shape, self.classes = folder, shape, sum(map(bool, listings))
        if not self.items or self.classes < len(listings):
            raise InputError(
                f"{folder} needs a subfolder of images for each class; to distil on images "
                "without classes, pass base=read_images(folder, size=...)"
            )

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        file, index = self.items[row]
        image = as_input(np.asarray(read_images(file, size=self.shape)))
        return crop_and_mirror(image, np.random.default_rng(random.getrandbits(64)))[0], index
