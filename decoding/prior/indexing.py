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
from streams.compute.stages import Stage
from streams.compute.work import HERE, Workspace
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
# Each step on a cluster writes shards of its own, and a search slows if they are very small.
_FEWEST_CLIPS, _STEPS_A_WORKER = 256, 4
_TIMED_CLIPS = 8

INDEXING = "Indexing"
Wanted = tuple[Item, int, int | None]
"""An item, and its clips [first, last). None is its end."""
_Indexed = tuple[Part, NDArray[Any], NDArray[np.int8]]


def index_folder(parent: Path, screen: Screen, device: Device, create: bool = True) -> Path:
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
            if not create:
                break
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
    work: Workspace = HERE
    added: int = 0
    shards: list[Shard] = field(default_factory=list)
    _pending: list[_Indexed] = field(default_factory=list)
    _pending_clips: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    def update(self, items: Sequence[Item]) -> list[tuple[Item, list[tuple[Shard, int, Part]]]]:
        """Each complete item, with its parts in order and the shard and row where each begins."""
        todo = self._lacking(items, tidy=True)
        if self.work.client is None:
            self.advance(len(items) - len(todo))
            self._add(todo)
        else:
            steps = [(self._helper(), each) for each in self._in_steps(todo)]
            for skipped, added in self.work.run(INDEXING, Indexer._add, steps):
                self.skipped |= skipped
                self.added += added
            self._open(tidy=True)
        known = self._parts(items)
        current = {shard for parts in known.values() for shard, _, _ in parts}
        for shard in set(self.shards) - current:
            shutil.rmtree(shard.folder, ignore_errors=True)
        return [(item, parts) for item, parts in known.items() if _complete(parts)]

    def stage(self, items: Sequence[Item], name: str) -> Stage:
        """What `update` would take. Its time is that of a few clips of each kind, scaled."""
        steps = self._in_steps(self._lacking(items, tidy=False))
        todo, clips, seconds = [each for step in steps for each in step if each[2]], 0, 0.0
        for stills in (False, True):
            if own := [each for each in todo if (each[0].kind == "image") == stills]:
                count = sum((last or 0) - first for _, first, last in own)
                seconds += count * self.work.call(Indexer._pace, self._helper(), own[:_TIMED_CLIPS])
                clips += count
        size, note = clips * (2 * self.screen.width + LENGTH), f"{clips:,} new clips"
        return Stage(f"{INDEXING} ({name})", len(steps), seconds, disk=size, note=note)

    def _pace(self, todo: Sequence[Wanted]) -> float:
        """The seconds that a clip takes, or NaN if these cannot be read. Nothing is written."""
        item, first, last = todo[0]
        for count in (1, _TIMED_CLIPS):  # the first opens files and networks
            started = time.perf_counter()
            if item.kind == "image":
                alike = [each for each, _, _ in todo[:count] if each.archive == item.archive]
                pieces = list(self._stills(alike))
            else:
                pieces = list(self._pieces(item, first, min(first + count, last or 0)))
        return (time.perf_counter() - started) / (sum(each[0].count for each in pieces) or math.nan)

    def _helper(self) -> "Indexer":
        """For a step, which knows of no other shard."""
        return Indexer(self.folder, self.screen, self.device, {}, lambda _: None)

    def _lacking(self, items: Sequence[Item], tidy: bool) -> list[Wanted]:
        self._open(tidy)
        return [
            (item, sum(part.count for _, _, part in parts), None)
            for item, parts in self._parts(items).items()
            if not _complete(parts)
        ]

    def _in_steps(self, todo: Sequence[Wanted]) -> list[list[Wanted]]:
        """Long movies in pieces, and short ones together. An unreadable one has no clips."""
        movies = [item for item, _, _ in todo if item.kind != "image"]
        count = min(len(movies), _STEPS_A_WORKER * self.work.workers)
        groups = [movies[at::count] for at in range(count)]
        counted = self.work.quiet.run("", _count_clips, [(self.screen, each) for each in groups])
        totals = dict(zip(itertools.chain(*groups), itertools.chain(*counted), strict=True))
        # Steps finish in any order, so an interruption can leave gaps.
        kept, pieces = self._stored(), list[tuple[Item, int, int]]()
        for item, done, _ in todo:
            for first, last in list(spans(done, totals.get(item, 1), self._capacity)) or [(0, 0)]:
                parts = (part for _, _, part in kept.get((item.label, first), []))
                if not any(_is_of(part, item) and part.count == last - first for part in parts):
                    pieces.append((item, first, last))
        share = sum(last - first for _, first, last in pieces) // self.work.workers
        most = min(max(share // _STEPS_A_WORKER, _FEWEST_CLIPS), self._capacity)
        steps, clips = list[list[Wanted]](), most
        for item, first, last in pieces:
            if clips >= most:
                steps.append([])
                clips = 0
            steps[-1].append((item, first, last or None))
            clips += last - first
        return steps

    def _add(self, todo: Sequence[Wanted]) -> tuple[dict[str, str], int]:
        """Returns `skipped` and `added`."""
        try:
            for (kind, _), group in itertools.groupby(todo, lambda w: (w[0].kind, w[0].archive)):
                if kind == "image":
                    for piece in self._stills([item for item, _, _ in group]):
                        self._keep(*piece)
                    continue
                for wanted in group:
                    # Only reading is guarded: a full disk is not the movie's fault.
                    for piece in self._pieces(*wanted):
                        self._keep(*piece)
                    self.advance(1)
        finally:
            self._save()
        return self.skipped, self.added

    def _open(self, tidy: bool) -> None:
        self.shards = []
        for folder in sorted([*self.folder.glob("shard-*"), *self.folder.glob(".partial-*")]):
            if shard := Shard.open(folder, self.screen.width):
                self.shards.append(shard)
            elif tidy:
                shutil.rmtree(folder, ignore_errors=True)

    def _stored(self) -> dict[tuple[str, int], list[tuple[Shard, int, Part]]]:
        """Every part, by its item's label and its first clip."""
        stored: dict[tuple[str, int], list[tuple[Shard, int, Part]]] = {}
        for shard in self.shards:
            rows = itertools.accumulate((part.count for part in shard.parts), initial=0)
            for row, part in zip(rows, shard.parts, strict=False):
                stored.setdefault((part.label, part.first), []).append((shard, row, part))
        return stored

    def _parts(self, items: Sequence[Item]) -> dict[Item, list[tuple[Shard, int, Part]]]:
        """For each item, the unbroken run of its current parts from its first clip."""
        known: dict[Item, list[tuple[Shard, int, Part]]] = {}
        stored = self._stored()
        for item in items:
            known[item], done = [], 0
            while found := [p for p in stored.get((item.label, done), []) if _is_of(p[2], item)]:
                known[item].append(found[0])
                done += found[0][2].count
        return known

    @property
    def _capacity(self) -> int:
        return max(16, min(_SHARD_CLIPS, _SHARD_VALUES // self.screen.width))

    def _pieces(self, item: Item, done: int, stop: int | None) -> Iterator[_Indexed]:
        try:
            movie, total = _opened(self.screen, item)
            for first, last in spans(done, min(stop or total, total), self._capacity):
                part = Part(item.label, item.stamp, item.content, first, last - first, total)
                yield part, *self._measure(movie, range(first, last))
        except (InputError, OSError) as error:
            if item.stream is not None:
                raise
            self.skipped[item.label] = str(error)

    def _stills(self, items: Sequence[Item]) -> Iterator[_Indexed]:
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
                    yield part, features[row], marks[row]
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


def _opened(screen: Screen, item: Item) -> tuple[Stream, int]:
    """A movie, and how many clips it has."""
    if item.stream is None and not screen.pictures:
        raise InputError(_NO_PICTURES)
    movie = item.movie(screen.size) if item.stream is None else item.stream
    if not (total := screen.clips_in(movie)):
        raise InputError(f"it is shorter than a clip, {float(1 / screen.clip_rate):g} s")
    return movie, total


def _count_clips(screen: Screen, movies: Sequence[Item]) -> list[int]:
    counts = [0] * len(movies)
    for at, item in enumerate(movies):
        with suppress(InputError, OSError):  # the step that indexes it says why
            counts[at] = _opened(screen, item)[1]
    return counts


def _is_of(part: Part, item: Item) -> bool:
    try:
        return part.stamp == item.stamp or part.content == item.content
    except OSError:
        return False


def _complete(parts: Sequence[tuple[Shard, int, Part]]) -> bool:
    return bool(parts) and sum(part.count for _, _, part in parts) == parts[0][2].total
