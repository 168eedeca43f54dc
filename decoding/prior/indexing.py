"""Bringing the index of one source up to date."""

import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.prior.items import Item, read_stills
from decoding.prior.likeness import LENGTH, signatures
from decoding.prior.screen import Screen
from decoding.prior.shards import DAMAGED, Part, Shard, read_npy
from encoding.features.function.space import Function, function_mark
from encoding.features.function.traits import known_by
from streams.compute.devices import Device
from streams.errors import InputError
from streams.matrices import write_npy
from streams.sources import BLOCK_BYTES, spans
from streams.storage.files import atomic
from streams.storage.fingerprints import fingerprint
from streams.stream import Stream

_VERSION = 3
_SHARD_CLIPS = 2048
_SHARD_VALUES = 2**25
# An interruption loses about this much work.
_SAVED_EVERY_SECONDS = 60
# To a model of movies, each still is shown for so many clips that the middle one sees no other.
_STILL_CLIPS = 7
_SIGNATURE_ROWS = 64


def index_folder(parent: Path, screen: Screen, device: Device) -> Path:
    """The folder for these features, whichever model asks.

    Settings do not say all: a function may be edited, or calcarine upgraded. So each folder keeps
    the features of a test card, and serves only models that compute the same.
    """
    layout = screen.layout
    spaces = list(screen.spaces.values())
    # A user's function can change without changing the test card's features, so key on it too.
    marks = [
        function_mark(s, screen.show(screen.test_card())) for s in spaces if isinstance(s, Function)
    ]
    shown = (layout.shape, layout.dtype, layout.rate, screen.clip_rate)
    key = fingerprint(_VERSION, list(map(known_by, spaces)), *shown, *marks)
    card = screen.features(screen.test_card(), range(2), device).astype(np.float64)
    for number in itertools.count():
        folder = parent / f"features-{key}-{number}"
        if not (folder / "card.npy").exists():
            with atomic(folder / "card.npy", overwrite=True) as draft:
                write_npy(draft, card)
        with suppress(*DAMAGED):
            kept = read_npy(folder / "card.npy", card.shape, np.float64)
            if np.allclose(kept, card, rtol=1e-3, atol=1e-3 * card.std()):
                break
    return folder


@dataclass
class Indexer:
    """Indexes what is new or changed, and drops the shards that hold nothing current."""

    folder: Path
    screen: Screen
    device: Device
    skipped: dict[str, str]
    advance: Callable[[int], None]
    """Called with each number of items that have been dealt with."""
    added: int = 0
    shards: list[Shard] = field(default_factory=list)
    _pending: list[tuple[Part, NDArray[Any], NDArray[np.int8]]] = field(default_factory=list)
    _pending_clips: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    def update(self, items: Sequence[Item]) -> list[tuple[Item, list[tuple[Shard, int, Part]]]]:
        """Each complete item, with its parts in order and the shard and row where each begins."""
        self._open()
        known = self._parts(items)
        try:
            for (kind, _), group in itertools.groupby(items, lambda i: (i.kind, i.archive)):
                members = list(group)
                todo = [item for item in members if not _complete(known[item])]
                self.advance(len(members) - len(todo))
                if kind == "image":
                    self._add_stills(todo)
                    continue
                for item in todo:
                    self._add_movie(item, sum(part.count for _, _, part in known[item]))
                    self.advance(1)
        finally:
            self._save()
        known = self._parts(items)
        current = {shard for parts in known.values() for shard, _, _ in parts}
        for shard in set(self.shards) - current:
            shutil.rmtree(shard.folder, ignore_errors=True)
        return [(item, parts) for item, parts in known.items() if _complete(parts)]

    def _open(self) -> None:
        for folder in sorted([*self.folder.glob("shard-*"), *self.folder.glob(".partial-*")]):
            if shard := Shard.open(folder, self.screen.width):
                self.shards.append(shard)
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def _parts(self, items: Sequence[Item]) -> dict[Item, list[tuple[Shard, int, Part]]]:
        """For each item, the unbroken run of its current parts from its first clip."""
        stored: dict[tuple[str, int], list[tuple[Shard, int, Part]]] = {}
        for shard in self.shards:
            rows = itertools.accumulate((part.count for part in shard.parts), initial=0)
            for row, part in zip(rows, shard.parts, strict=False):
                stored.setdefault((part.label, part.first), []).append((shard, row, part))
        known: dict[Item, list[tuple[Shard, int, Part]]] = {}
        for item in items:
            known[item], done = [], 0
            while found := [p for p in stored.get((item.label, done), []) if _is_of(p[2], item)]:
                known[item].append(found[0])
                done += found[0][2].count
        return known

    @property
    def _capacity(self) -> int:
        return max(16, min(_SHARD_CLIPS, _SHARD_VALUES // self.screen.width))

    def _add_movie(self, item: Item, done: int) -> None:
        # Only reading is guarded: a full disk is not the movie's fault.
        for piece in self._pieces(item, done):
            self._keep(*piece)

    def _pieces(self, item: Item, done: int) -> Iterator[tuple[Part, NDArray[Any], NDArray[Any]]]:
        screen = self.screen
        try:
            if item.stream is None and not screen.pictures:
                raise InputError(_NO_PICTURES)
            movie = item.movie(screen.size) if item.stream is None else item.stream
            if not (total := screen.clips_in(movie)):
                raise InputError(f"it is shorter than a clip, {float(1 / screen.clip_rate):g} s")
            for first, last in spans(done, total, self._capacity):
                part = Part(item.label, item.stamp, item.content, first, last - first, total)
                yield part, *self._measure(movie, range(first, last))
        except (InputError, OSError) as error:
            if item.stream is not None:
                raise
            self.skipped[item.label] = str(error)

    def _add_stills(self, items: Sequence[Item]) -> None:
        screen = self.screen
        if not screen.pictures:
            self.skipped.update(dict.fromkeys((item.label for item in items), _NO_PICTURES))
            return
        hold = 1 if screen.frames_a_clip == 1 else _STILL_CLIPS
        step = max(1, min(self._capacity // hold, BLOCK_BYTES // (3 * math.prod(screen.size))))
        for first, last in spans(0, len(items), step):
            if read := self._readable(items[first:last]):
                frames = np.concatenate([pixels for _, pixels in read])
                movie = Stream.from_array(frames, screen.clip_rate / hold, name=read[0][0][0].label)
                features, marks = self._measure(movie, range(len(frames) * hold))
                for number, item in enumerate(item for batch, _ in read for item in batch):
                    row = slice(number * hold + hold // 2, number * hold + hold // 2 + 1)
                    part = Part(item.label, item.stamp, item.content, 0, 1, 1)
                    self._keep(part, features[row], marks[row])
            self.advance(last - first)

    def _readable(self, items: Sequence[Item]) -> list[tuple[Sequence[Item], NDArray[Any]]]:
        """Batches and their pixels. A batch that fails is halved until the bad image is alone."""
        try:
            return [(items, read_stills(items, self.screen.size, 1).read())]
        except (InputError, OSError) as error:
            if len(items) == 1:
                self.skipped[items[0].label] = str(error)
                return []
        return self._readable(items[: len(items) // 2]) + self._readable(items[len(items) // 2 :])

    def _measure(self, movie: Stream, clips: range) -> tuple[NDArray[Any], NDArray[np.int8]]:
        """The clips' features, and the signatures of their middle frames."""
        middles = ((np.array(clips) + 0.5) * float(self.screen.frames_a_clip)).astype(np.intp)
        marks = np.zeros((len(clips), LENGTH), np.int8)
        screen, seen = self.screen, np.zeros(len(clips), bool)
        fewest_rows = min(_SIGNATURE_ROWS, screen.size[0]) if screen.pictures else 0

        def watch(numbers: NDArray[np.intp], frames: NDArray[Any]) -> None:
            low, high = np.searchsorted(middles, [numbers[0], numbers[-1] + 1])
            if high > low and (not screen.pictures or frames.shape[1] >= fewest_rows):
                seen[low:high] = True
                marks[low:high] = signatures(frames[middles[low:high] - numbers[0]], self.screen)

        features = screen.features(movie, clips, self.device, watch)
        if not seen.all():  # the features were computed from smaller frames
            shown = screen.show(movie, watch, held=math.ceil(screen.frames_a_clip))
            first, last = middles[[0, -1]] + math.ceil(screen.frames_a_clip)
            for span in spans(first, last + 1, shown.block):
                shown.read(*span)
        return features, marks

    def _keep(self, part: Part, features: NDArray[Any], marks: NDArray[np.int8]) -> None:
        self._pending.append((part, features, marks))
        self._pending_clips += part.count
        self.added += part.count
        overdue = time.monotonic() - self._saved_at > _SAVED_EVERY_SECONDS
        if overdue or self._pending_clips >= self._capacity:
            self._save()

    def _save(self) -> None:
        if self._pending:
            parts, features, marks = zip(*self._pending, strict=True)
            self._pending, self._pending_clips = [], 0
            self.shards.append(
                Shard.write(self.folder, parts, np.vstack(features), np.vstack(marks))
            )
        self._saved_at = time.monotonic()


_NO_PICTURES = "the model was not fitted on pictures; give the prior streams like its stimulus"


def _is_of(part: Part, item: Item) -> bool:
    try:
        return part.stamp == item.stamp or part.content == item.content
    except OSError:
        return False


def _complete(parts: Sequence[tuple[Shard, int, Part]]) -> bool:
    return bool(parts) and sum(part.count for _, _, part in parts) == parts[0][2].total
