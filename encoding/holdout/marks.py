"""A stimulus as a few numbers a frame: enough to know it again, whatever its features."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.columns import CLOCK_ROWS, scattered_bits, tells_time
from streams.clock import Clock
from streams.events import EventTable
from streams.matrices import Flattened, Matrix, as_matrix, row_blocks, rows_a_block
from streams.run import Identity, Stimulus
from streams.sources import DerivedSource, spans
from streams.storage.cache import CachedFeatures
from streams.storage.fingerprints import fingerprint_blocks
from streams.storage.records import storable
from streams.stream import Stream
from streams.thumbnails import SIDE, Thumbnails

Hashes = NDArray[np.uint64]

# Values come back exact but for rounding. Pictures and sound are compressed, and need more.
LOSSY = ("pictures", "sound")
EXACT_SUMS, _LOSSY_SUMS = 4, 12
_EXAMPLES, _EXAMPLE_COLUMNS = 128, 64
_BLOCK_BYTES = 2**22
PLAIN_COLUMNS, _FEWEST_STANDARD, _MOST_STANDARD_FRAMES = 4, 8, 50_000
_WIDEST_DESIGN, _WHOLE_ROWS = 256, 16

_SLOWEST_SOUND, _MOST_SOUND_CHANNELS = 2000, 24
_SOUND_RATE, _SOUND_BAND, _SOUND_SMOOTHING = 50, (150, 4000), 9


@storable("marks")
@dataclass(frozen=True, eq=False)
class Marks:
    """Times are in samples of the run's response.

    Attributes
    ----------
    kind : {"values", "pictures", "sound", "events", "declared"}
    sketches : (frames, sums) random sums of each frame or, for the last two kinds, its hash.
    seconds : How long a sample of the response lasts.
    start, step : When the first frame begins, and how long each lasts, unless there are `times`.
    times : (2, frames), when each begins and ends.
    examples : Some distinct frames, in some of their `width` columns. For events, how many bits
        each frame's labels carry.
    scattered : What one of its frames carries, if they are sparse.
    standard : If all its columns are centred, a few of them and then some sums, in standard units.
    """

    kind: str
    sketches: Matrix
    seconds: float = 1.0
    start: float = 0.0
    step: float = 1.0
    times: Matrix | None = None
    examples: Matrix | None = None
    width: int = 0
    scattered: float = 0.0
    standard: Matrix | None = None

    def __len__(self) -> int:
        return len(self.sketches)

    def extents(self, frames: NDArray[np.intp]) -> NDArray[np.float64]:
        """(2, frames): when they begin and end."""
        if self.times is not None:
            return np.asarray(self.times)[:, frames]
        return np.asarray(self.start + self.step * np.array([frames, frames + 1]))


def marker(stimulus: Stimulus, clock: Clock) -> Callable[[], Marks]:
    """What marks a stimulus. Made before features and called after, it decodes no video twice."""
    if isinstance(stimulus, EventTable):
        return partial(_of_events, stimulus, clock)
    kind, rate, thumbnails = "values", stimulus.rate, None
    if stimulus.ndim in (3, 4) and min(stimulus.shape[1:3]) >= SIDE:
        thumbnails = Thumbnails(stimulus.source)
        kind, matrix = "pictures", _kept(thumbnails)
    elif _is_sound(stimulus):
        bands = _SoundBands(stimulus)
        kind, matrix, rate = "sound", _kept(bands), rate / bands.hop
    else:
        matrix = as_matrix(stimulus)
    start, step = (stimulus.start - clock.start) * clock.rate, clock.rate / rate
    mark = _Once(partial(of_rows, matrix, kind, float(1 / clock.rate), float(start), float(step)))
    if thumbnails is not None:
        thumbnails.on_complete = mark
    return mark


class _Once:
    def __init__(self, mark: Callable[[], Marks]) -> None:
        self.marks: Callable[[], Marks] | Marks = mark

    def __call__(self) -> Marks:
        self.marks = marks = self.marks() if callable(self.marks) else self.marks
        return marks


def _is_sound(stream: Stream) -> bool:
    fast = stream.rate >= _SLOWEST_SOUND and stream.duration * _SOUND_RATE >= 2
    return fast and stream.width <= _MOST_SOUND_CHANNELS


def _kept(source: DerivedSource) -> Matrix:
    """Cached on disk if it comes from files, which take longer to decode than to hash."""
    stream = Stream(source, Fraction(1))
    return CachedFeatures(stream) if source.in_files else Flattened(stream)


def of_rows(
    matrix: Matrix, kind: str = "values", seconds: float = 1, start: float = 0, step: float = 1
) -> Marks:
    """The marks of a matrix with a row a frame, from one pass over it."""
    count, width = matrix.shape
    weights, columns = mixing(kind, width), _example_columns(width)
    sketches, shows = np.empty((count, weights.shape[1]), np.float32), np.ones(width, bool)
    rows = np.unique(np.linspace(0, count - 1, 4 * _EXAMPLES).astype(int))
    examples, scattered = [], 0.0
    size = rows_a_block(matrix, _BLOCK_BYTES) if isinstance(matrix, np.ndarray) else 0
    with np.errstate(invalid="ignore", over="ignore"):
        for first, last in spans(
            0, count, max(CLOCK_ROWS * (width <= _WIDEST_DESIGN), size or rows_a_block(matrix))
        ):
            block = matrix[first:last]
            if kind == "values" and not first:
                if width <= _WIDEST_DESIGN:
                    shows = ~tells_time(block[:CLOCK_ROWS])
                    weights = weights * shows[:, None]
                if 2 * np.count_nonzero(block[-1]) < width:
                    scattered = scattered_bits(block[:: -(-len(block) // _WHOLE_ROWS)])
            # In double precision, as a product's rounding depends on a row's place in its block.
            for low, high in spans(0, last - first, max(1, 2**16 // width)):
                sketches[first + low : first + high] = block[low:high] @ weights
            examples.append(block[np.ix_(rows[(rows >= first) & (rows < last)] - first, columns)])
        kept = np.nan_to_num(np.concatenate(examples).astype(np.float32), posinf=0, neginf=0)
    if not np.isfinite(sketches.sum(dtype=np.float64)):
        sketches[~np.isfinite(sketches)] = 0
    kept = distinct_rows(kept * shows[columns])
    standard = _standard(matrix) if kind == "values" and _is_centred(sketches, width) else None
    return Marks(kind, sketches, seconds, start, step, None, kept, width, scattered, standard)


def _is_centred(sketches: NDArray[np.float32], width: int) -> bool:
    """Exactly, as only preprocessing makes it."""
    if width < _FEWEST_STANDARD or not _FEWEST_STANDARD <= len(sketches) <= _MOST_STANDARD_FRAMES:
        return False
    spread = sketches.std(axis=0, dtype=np.float64)
    return bool(np.all(np.abs(sketches.mean(axis=0, dtype=np.float64)) < 1e-5 * spread))


def _standard(matrix: Matrix) -> NDArray[np.float32]:
    columns = _example_columns(matrix.shape[1])
    values = np.concatenate([block[:, columns] for block in row_blocks(matrix)], dtype=np.float64)
    values = np.nan_to_num(values / np.maximum(values.std(axis=0), 1e-300))
    plain = values[:, (2 * np.arange(PLAIN_COLUMNS) + 1) * len(columns) // (2 * PLAIN_COLUMNS)]
    return np.hstack([plain, values @ mixing("pictures", len(columns))], dtype=np.float32)


def _example_columns(width: int) -> NDArray[np.intp]:
    return np.unique(np.linspace(0, width - 1, _EXAMPLE_COLUMNS).astype(np.intp))


def of_some_sums(marks: Marks, sums: slice) -> Marks:
    """The marks of values, as if only the columns of some sums had been there."""
    used = mixing(marks.kind, marks.width)[:, sums].any(axis=1)
    examples = np.asarray(marks.examples)[:, np.asarray(used)[_example_columns(marks.width)]]
    sketches = np.asarray(marks.sketches)[:, sums]
    return replace(
        marks, sketches=sketches, examples=examples, width=int(used.sum()), standard=None
    )


def distinct_rows(rows: NDArray[np.float32], most: int = _EXAMPLES) -> NDArray[np.float32]:
    """At most so many, from all over `rows`."""
    first = np.sort(np.unique(hashed(*(rows + 0).view(np.uint32).T), return_index=True)[1])
    return np.asarray(rows[first[np.unique(np.linspace(0, len(first) - 1, most).astype(int))]])


@lru_cache(maxsize=16)
def mixing(kind: str, width: int) -> NDArray[np.float64]:
    """(width, sums). Saved models hold its products, so it is part of the stored format."""
    if kind == "sound" or width <= EXACT_SUMS:
        return np.eye(width)
    sums = _LOSSY_SUMS if kind == "pictures" else EXACT_SUMS
    # Not NumPy's generators, whose streams may change between its releases.
    uniform = hashed(np.arange(width * sums), 1).reshape(width, sums) / 2.0**63 - 1
    if kind == "pictures":
        return np.asarray(uniform * math.sqrt(3 / width))
    # Each sum has its own columns, so that a covariate at one end spoils only one of them.
    own = (np.arange(width) * sums // width)[:, None] == np.arange(sums)
    return np.asarray((uniform + np.sign(uniform) / 2) * own)


def varying(kind: str, sketches: NDArray[np.float32]) -> NDArray[np.float32]:
    """Pictures less an even grey, and other frames as they are."""
    if kind != "pictures":
        return sketches
    even = mixing(kind, SIDE**2).sum(axis=0).astype(np.float32)
    return np.asarray(sketches - np.outer(sketches @ even / (even @ even), even))


def contrast(kind: str, sketches: NDArray[np.float32]) -> NDArray[np.float32]:
    """The size of what is `varying` in each frame."""
    squares = np.square(varying(kind, sketches), dtype=np.float64)
    return np.asarray(np.sqrt(squares.mean(axis=1)), np.float32)


def hashed(*parts: Any) -> Hashes:
    """One hash of the whole numbers at each place of some arrays."""
    hashes = np.zeros(np.broadcast_shapes(*map(np.shape, parts)), np.uint64)
    for part in parts:
        hashes += np.asarray(part).astype(np.uint64, copy=False)
        hashes += np.uint64(0x632BE59BD9B4E019)
        for odd in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            hashes *= np.uint64(odd)
            hashes ^= hashes >> np.uint64(31)
    return hashes


class _SoundBands(DerivedSource):
    """Loudness in a few bands, smoothed so that it hardly matters where a frame begins."""

    def __init__(self, sound: Stream) -> None:
        self.hop = round(sound.rate / _SOUND_RATE)
        shape = (len(sound) // self.hop, _LOSSY_SUMS)
        super().__init__(sound.source, shape, np.float32, ("sound bands", sound.rate))
        edges = np.geomspace(*_SOUND_BAND, _LOSSY_SUMS + 1) * min(
            1, float(sound.rate) / 2 / _SOUND_BAND[1]
        )
        band = np.searchsorted(edges, np.fft.rfftfreq(self.hop, float(1 / sound.rate))) - 1
        self.bands = (band[:, None] == np.arange(_LOSSY_SUMS)).astype(np.float32) / self.hop**2

    def read(self, start: int, stop: int) -> NDArray[Any]:
        reach = _SOUND_SMOOTHING // 2
        power = np.zeros((stop - start + 2 * reach, _LOSSY_SUMS))
        low, high = max(0, start - reach), min(self.shape[0], stop + reach)
        for first, last in spans(low, high, max(1, self.parent.block // (4 * self.hop))):
            wave = self.parent.read(first * self.hop, last * self.hop)
            wave = wave.reshape(last - first, self.hop, -1).mean(axis=2, dtype=np.float32)
            power[first - start + reach : last - start + reach] = (
                np.abs(np.fft.rfft(wave)) ** 2 @ self.bands
            )
        window = np.hanning(_SOUND_SMOOTHING + 2)[1:-1]
        smooth = sum(weight * power[at : at + stop - start] for at, weight in enumerate(window))
        return np.asarray(smooth**0.25, np.float32)


def _text_hashes(labels: NDArray[Any]) -> Hashes:
    names, which = np.unique(labels, return_inverse=True)
    texts = (np.frombuffer(name.encode(errors="replace"), np.uint8) for name in names.tolist())
    return np.array([int(fingerprint_blocks([t])[-16:], 16) for t in texts], np.uint64)[which]


def _of_events(events: EventTable, clock: Clock) -> Marks:
    """A frame is all the events that begin together, and lasts until the next or longer."""
    rate = float(clock.rate)
    if not len(events):
        return Marks("events", np.zeros(0, np.uint64), 1 / rate, examples=np.zeros(0))
    heads = np.flatnonzero(np.diff(events.onset, prepend=-np.inf) > 1e-6)
    labels = _text_hashes(events.type)
    if not np.ptp(labels):  # events of one kind are told by their sizes and their rhythm
        waits = np.diff(events.onset, append=events.onset[-1])
        labels = hashed(
            *(np.floor(1000 * each + 0.371).astype(np.int64) for each in (waits, events.amplitude))
        )
    _, which, counts = np.unique(labels, return_inverse=True, return_counts=True)
    bits = np.add.reduceat(np.log2(np.maximum(len(heads) / counts[which], 1)), heads)
    begins, ends = events.onset[heads], np.maximum.reduceat(events.onset + events.duration, heads)
    ends[:-1] = np.maximum(ends[:-1], begins[1:])
    times = (np.array([begins, ends]) - float(clock.start)) * rate
    return Marks("events", np.add.reduceat(labels, heads), 1 / rate, times=times, examples=bits)


def of_identity(identity: Identity, clock: Clock) -> Marks:
    """What a user has declared, with a frame a response sample. Zero marks no identity."""
    sketches = np.zeros(clock.length, np.uint64)
    marks = Marks("declared", sketches, float(1 / clock.rate))
    if not isinstance(identity, EventTable):
        return replace(marks, sketches=_text_hashes(identity) * (identity != ""))
    edges = np.array([identity.onset, identity.onset + identity.duration]) - float(clock.start)
    firsts, lasts = np.floor(edges * float(clock.rate) + 1e-6).astype(int)
    for label, first, last in zip(_text_hashes(identity.type), firsts, lasts, strict=True):
        samples = np.arange(max(first, 0), min(max(last, first + 1), clock.length))
        sketches[samples] = hashed(label, samples - first)
    return marks
