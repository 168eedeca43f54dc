"""Prior: a library of clips, and its index for one set of features."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.prior.indexing import INDEXING, Indexer, index_folder
from decoding.prior.items import Item, list_items
from decoding.prior.likeness import occurs_in
from decoding.prior.screen import Screen
from decoding.prior.shards import Packed, Part, Shard
from encoding.model import Model
from streams.compute.devices import Device, resolve_device
from streams.compute.progress import Progress
from streams.compute.stages import JobPlan, planned_by
from streams.compute.work import on_cluster
from streams.errors import InputError
from streams.storage.files import PathLike, cache_folder, existing
from streams.storage.fingerprints import fingerprint
from streams.stream import Stream

_LOG = logging.getLogger("calcarine")

Sources = PathLike | Stream | Sequence[PathLike | Stream]


class Prior:
    """A library of videos or images from which stimuli are reconstructed.

    It is indexed when it is first used with a model's features. Each later use looks at the files
    again, and indexes only those that are new or changed. The sources are never written to.

    Parameters
    ----------
    sources : path, Stream, or a list of them
        Folders (with their subfolders), zips of images, videos, images, or streams.
    index : folder, optional
        Where to keep the index. By default in calcarine's cache.
    """

    def __init__(self, sources: Sources, *, index: PathLike | None = None) -> None:
        listed = [sources] if isinstance(sources, str | os.PathLike | Stream) else list(sources)
        if not listed:
            raise InputError("a Prior needs at least one folder, file or stream")
        found: list[Path | Stream] = []
        for source in listed:
            if not isinstance(source, str | os.PathLike | Stream):
                raise TypeError(
                    f"a Prior takes paths or streams, not a {type(source).__name__}; wrap an "
                    "array with Stream.from_array(array, rate=...)"
                )
            is_stream = isinstance(source, Stream)
            found.append(source if is_stream else existing(source, "prior").resolve())  # type: ignore[arg-type]
        self.sources = list(dict.fromkeys(found))
        self.folder = None if index is None else Path(index).expanduser().absolute()

    def __repr__(self) -> str:
        return f"Prior({[s.name if isinstance(s, Stream) else str(s) for s in self.sources]})"

    def _listed(
        self, parent: Path, screen: Screen, skipped: dict[str, str]
    ) -> Iterator[tuple[str, Path, list[Item]]]:
        """Each source's name, the folder of its index, and what it holds."""
        for source in self.sources:
            items = list_items(
                screen.paced(source) if isinstance(source, Stream) else source, skipped
            )
            key = str(source) if isinstance(source, Path) else (source.name, items[0].stamp)
            yield source.name, parent / f"source-{fingerprint(key)}", items

    @property
    def _root(self) -> Path:
        return self.folder or cache_folder() / "priors"

    def _plan(self, model: Model, device: str | Device) -> JobPlan:
        screen, work = Screen.of(model), on_cluster()
        chosen = work.call(resolve_device, device)
        parent = work.call(index_folder, self._root, screen, chosen, False)
        stages = [
            Indexer(folder, screen, chosen, {}, lambda _: None, work).stage(items, name)
            for name, folder, items in self._listed(parent, screen, {})
        ]
        return JobPlan(stages, work.workers)

    @planned_by(_plan)
    def index(
        self, model: Model, *, device: str | Device = "auto", progress: Progress | None = None
    ) -> "Index":
        """Bring the index for `model`'s features up to date. An interrupted call carries on.

        With a dask.distributed Client in scope, its workers do so, on their `device`.
        """
        import filelock

        screen, root = Screen.of(model), self._root
        root.mkdir(parents=True, exist_ok=True, mode=0o700 if self.folder is None else 0o777)
        work = on_cluster(progress, root)
        chosen = work.call(resolve_device, device)
        parent = work.call(index_folder, root, screen, chosen)
        skipped: dict[str, str] = {}
        listings = list(self._listed(parent, screen, skipped))
        total, done, added = sum(len(items) for _, _, items in listings), 0, 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(INDEXING, done, total)

        found: dict[str, tuple[Item, list[tuple[Shard, int, Part]]]] = {}
        for _, folder, items in listings:
            with filelock.FileLock(f"{folder}.lock"):
                indexer = Indexer(folder, screen, chosen, skipped, advance, work)
                for item, parts in indexer.update(items):
                    found.setdefault(item.stamp if item.stream else item.label, (item, parts))
            added += indexer.added
        reasons = [
            f"{name}: {why.removeprefix(name).lstrip(': ')}" for name, why in skipped.items()
        ]
        if not found:
            raise InputError(
                f"{self!r} holds no usable video or image" + "".join(f". {r}" for r in reasons[:3])
            )
        for reason in reasons[:10]:
            _LOG.warning("Skipped %s", reason)
        if len(reasons) > 10:
            _LOG.warning("Skipped %d more files; see the index's `skipped`", len(reasons) - 10)
        return Index.of(parent, screen, list(found.values()), skipped, added)


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    """A prior's clips as they were when it was last looked at. `len` counts them.

    Clips are numbered by item and then by time, whatever the order in which they were indexed.

    Attributes
    ----------
    skipped : The files that could not be read, each with the reason.
    added : How many clips had to be indexed this time.
    """

    folder: Path
    screen: Screen
    items: list[Item]
    skipped: dict[str, str]
    added: int
    shards: list[Shard]
    item: NDArray[np.int32]
    """For each clip, its place in `items`. `position` is its number within that item."""
    position: NDArray[np.int32]
    shard: NDArray[np.int32]
    """For each clip, its place in `shards`. `row` is its row there."""
    row: NDArray[np.int32]

    @classmethod
    def of(
        cls,
        folder: Path,
        screen: Screen,
        found: Sequence[tuple[Item, list[tuple[Shard, int, Part]]]],
        skipped: dict[str, str],
        added: int,
    ) -> "Index":
        shards: dict[Shard, int] = {}
        table = [
            (number, part.first, shards.setdefault(shard, len(shards)), row, part.count)
            for number, (_, parts) in enumerate(found)
            for shard, row, part in parts
        ]
        *starts, counts = np.array(table, np.int32).T
        item, first, shard, row = (np.repeat(each, counts) for each in starts)
        within = (np.arange(len(item)) - np.repeat(counts.cumsum() - counts, counts)).astype("i4")
        items, places = [each for each, _ in found], (item, first + within, shard, row + within)
        return cls(folder, screen, items, skipped, added, list(shards), *places)

    def __len__(self) -> int:
        return len(self.item)

    def __repr__(self) -> str:
        sizes = f"{len(self):,} clips from {len(self.items):,} sources"
        return f"Index({sizes}, {self.screen.width:,} features, {len(self.skipped):,} skipped)"

    def describe(self, clip: int) -> tuple[str, float]:
        """The file that a clip comes from, and the second at which it begins."""
        start = int(self.position[clip]) / self.screen.clip_rate
        return self.items[self.item[clip]].label, float(start)

    def by_shard(self, clips: NDArray[Any]) -> Iterator[tuple[Shard, NDArray[Any], NDArray[Any]]]:
        """Each shard that holds some of `clips`, where those are in `clips`, and their rows."""
        order = np.argsort(self.shard[clips], kind="stable")
        numbers, starts = np.unique(self.shard[clips][order], return_index=True)
        for number, places in zip(numbers, np.split(order, starts[1:]), strict=False):
            yield self.shards[number], places, self.row[clips[places]]

    def gather(
        self, clips: NDArray[Any], matrix: Callable[[Shard], Packed], about: Any = 0
    ) -> NDArray[np.float32]:
        """The rows of `clips` in a matrix that each shard has."""
        pieces = [
            (at, matrix(shard).values(rows, about)) for shard, at, rows in self.by_shard(clips)
        ]
        values = np.empty((len(clips), pieces[0][1].shape[1]), np.float32)
        for places, piece in pieces:
            values[places] = piece
        return values

    def features(self, clips: NDArray[Any], about: Any = 0) -> NDArray[np.float32]:
        """(clips, features), less `about`."""
        return self.gather(np.asarray(clips), Shard.features, about)

    @cached_property
    def signatures(self) -> NDArray[np.int8]:
        marks = np.empty((len(self), self.shards[0].signatures().shape[1]), np.int8)
        for shard, places, rows in self.by_shard(np.arange(len(self))):
            marks[places] = shard.signatures()[rows]
        return marks

    def occurring_in(self, shown: Stream, clips: Any = None) -> NDArray[np.bool_]:
        """Which of `clips` occur in `shown`.

        By default all are tried, and a match's neighbours count too, as they may overlap it.
        """
        if clips is not None:
            return occurs_in(shown, self.signatures[clips], self.screen)
        found = occurs_in(shown, self.signatures, self.screen)
        if self.screen.frames_a_clip == 1:
            return found
        follows = self.item[1:] == self.item[:-1]
        beside = np.r_[False, found[:-1] & follows] | np.r_[found[1:] & follows, False]
        return np.asarray(found | beside)
