"""Simulated studies for interfaces.py, each held both in memory and in files."""

import itertools
import wave
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import synthetic

import calcarine as cal
from encoding.features.categories.wordnet import open_wordnet

RUNS, LAGS = 6, range(1, 5)
FRAME_RATE, SOUND_RATE = 15, 44_100
OUT = Path("out")
"""Where a job writes. It is removed before each timing."""

Job = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    """One job at one size, through each interface that it has."""

    size: str
    arrays: Job | None
    files: Job | None
    command: Sequence[Any]
    peer: tuple[str, Job] | None = None
    before: Job | None = None
    """Runs before each timing, off the clock."""


@dataclass(frozen=True, eq=False)
class Scale:
    """The small or the large inputs, and the folder that holds their files."""

    large: bool
    root: Path

    def __call__(self, small: Any, large: Any) -> Any:
        return large if self.large else small

    def folder(self, name: str) -> Path:
        (self.root / name).mkdir(parents=True)
        return self.root / name


@dataclass(frozen=True, eq=False)
class Part:
    """The stimuli or the responses of all runs. `entry` names their files in a study file."""

    size: str
    seconds: int
    in_memory: list[Any]
    paths: list[Path]
    read: Callable[[Path], Any]
    entry: str

    @classmethod
    def written(
        cls,
        size: str,
        seconds: int,
        values: list[Any],
        pattern: Path,
        write: Callable[[Path, Any], Any],
        read: Callable[[Path], Any],
        options: str = "",
    ) -> "Part":
        paths = [Path(str(pattern).format(run=run)) for run in range(1, RUNS + 1)]
        for path, each in zip(paths, values, strict=True):
            write(path, each)
        return cls(size, seconds, values, paths, read, f"{{ path = '{pattern}'{options} }}")


@dataclass(frozen=True, eq=False)
class Study:
    """The last run is held out. `settings` is the TOML for what `encoder` does."""

    folder: Path
    stimuli: Part
    responses: Part
    space: Any
    settings: str
    regressor: Any = None

    @property
    def encoder(self) -> cal.Encoder:
        return cal.Encoder(deepcopy(self.space), cal.Lags(LAGS[0], LAGS[-1]), self.regressor)

    @property
    def in_memory(self) -> list[cal.Run]:
        return list(map(cal.Run, self.stimuli.in_memory, self.responses.in_memory))

    def read(self) -> list[cal.Run]:
        parts = (map(part.read, part.paths) for part in (self.stimuli, self.responses))
        return list(map(cal.Run, *parts))

    def fit_and_score(self) -> Any:
        runs = self.read()
        return self.encoder.fit(runs[:-1]).score(runs[-1])

    def file(self, name: str = "study", top: str = "") -> Path:
        lines = [
            f"held_out = [{RUNS}]\nlags = [{LAGS[0]}, {LAGS[-1]}]",
            f"stimulus = {self.stimuli.entry}\nresponse = {self.responses.entry}",
        ]
        path = self.folder / f"{name}.toml"
        path.write_text("\n".join([*lines, top, self.settings]), "utf-8")
        return path

    @cached_property
    def fitted(self) -> Path:
        return cal.fit_study(self.file()).folder


def _read_npy(path: Path) -> cal.Stream:
    return cal.read_array(path, rate=1)


def arrays(pattern: Path, values: Sequence[Any]) -> Part:
    streams = [cal.Stream.from_array(each, 1) for each in values]
    seconds, width, options = len(values[0]), streams[0].width, ", rate = 1"
    return Part.written(f"{width:,}", seconds, streams, pattern, np.save, _read_npy, options)


def columns(folder: Path, seconds: int, width: int) -> Part:
    rng = np.random.default_rng(5)
    values = [synthetic.features(rng, seconds, width, decay=0.7) for _ in range(RUNS)]
    return arrays(folder / "x{run}.npy", values)


def design_of(features: Sequence[Any]) -> np.ndarray:
    """All runs' lagged features, end to end."""
    return np.concatenate([synthetic.lagged(np.asarray(each), LAGS) for each in features])


def driven_by(features: Sequence[Any], channels: int, seed: int = 6) -> list[np.ndarray]:
    rng, design = np.random.default_rng(seed), design_of(features)
    strengths = 0.2 + synthetic.strengths(rng, channels)
    return np.split(synthetic.responses(rng, design - design.mean(axis=0), strengths), RUNS)


def features_of(space: Any, stimuli: Part) -> list[np.ndarray]:
    """On the responses' clock."""
    learnt = deepcopy(space).learn(stimuli.in_memory)  # a space may remember what it has read
    clock = cal.Stream.from_array(np.zeros((stimuli.seconds, 1)), 1).clock
    return [np.asarray(learnt.on_clock(each, clock, "cpu")) for each in stimuli.in_memory]


def volumes(folder: Path, values: Sequence[np.ndarray]) -> Part:
    """Uncompressed NIfTI files, in which a mask picks half the voxels."""
    import nibabel as nib

    (seconds, count), affine = values[0].shape, np.diag([3.0, 3, 3, 1])
    side = int(np.ceil((2 * count) ** (1 / 3)))
    mask = (np.arange(side**3) < count).reshape(side, side, side)
    nib.save(nib.Nifti1Image(np.uint8(mask), affine), folder / "mask.nii")

    def write(path: Path, response: np.ndarray) -> None:
        grid = np.zeros((*mask.shape, seconds), np.int16)
        grid[mask] = 1000 + 20 * response.T
        nib.save(nib.Nifti1Image(grid, affine), path)

    read = partial(cal.read_fmri, mask=folder / "mask.nii", tr=1)
    options = f", mask = '{folder / 'mask.nii'}', tr = 1"
    part = Part.written(
        f"{count:,}", seconds, list(values), folder / "bold{run}.nii", write, read, options
    )
    part.in_memory[:] = [
        cal.Stream.from_array(np.asarray(each), 1, channels=each.channels, kind="bold")
        for each in map(read, part.paths)
    ]
    return part


def movies(folder: Path, seconds: int, rows: int) -> Part:
    """H.264, in colour, with a natural spectrum."""
    count, width = seconds * FRAME_RATE, rows * 4 // 3
    grey = synthetic.drifting_scene(count + 50 * RUNS, rows, width).astype(np.uint8)
    tints = np.uint8(255 * np.linspace(0, 1, 101)[:, None] ** [0.8, 1, 1.3])
    streams = [
        cal.Stream.from_array(tints[grey[50 * run :][:count, ::flip]], FRAME_RATE)
        for run, flip in zip(range(RUNS), itertools.cycle([1, -1]))
    ]
    size, write = f"{RUNS * count:,} frames of {rows} x {width}", cal.write_video
    pattern = folder / "movie{run}.mp4"
    return Part.written(
        size, seconds, streams, pattern, partial(write, rate=FRAME_RATE), cal.read_video
    )


@cache
def movie(scale: Scale) -> Part:
    return movies(scale.folder("movies"), *scale((12, 48), (50, 120)))


@cache
def photographs(scale: Scale) -> Part:
    """JPEG files, shown one a second."""
    from PIL import Image

    count, side = scale((16, 64), (60, 160))
    scenes = (2.5 * synthetic.drifting_scene(3 * RUNS * count, side, side)).astype(np.uint8)
    images = np.moveaxis(scenes.reshape(3, RUNS, count, side, side), 0, -1).copy()

    def write(folder: Path, stream: cal.Stream) -> None:
        folder.mkdir()
        for number, image in enumerate(np.asarray(stream)):
            Image.fromarray(image).save(folder / f"{number}.jpg", quality=90)

    return Part.written(
        f"{RUNS * count:,} images of {side} x {side}",
        count,
        [cal.Stream.from_array(each, 1) for each in images],
        scale.folder("photographs") / "run{run}",
        write,
        partial(cal.read_images, rate=1),
        ", rate = 1",
    )


@cache
def sounds(scale: Scale) -> Part:
    seconds, rng = scale(20, 300), np.random.default_rng(7)
    values = [rng.integers(-9999, 9999, seconds * SOUND_RATE, np.int16) for _ in range(RUNS)]

    def write(path: Path, stream: cal.Stream) -> None:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, SOUND_RATE, 0, "NONE", ""))
            file.writeframes(np.asarray(stream).tobytes())

    streams = [cal.Stream.from_array(each, SOUND_RATE) for each in values]
    size, pattern = f"{RUNS * seconds // 60} min at 44.1 kHz", scale.folder("sounds") / "{run}.wav"
    return Part.written(size, seconds, streams, pattern, write, cal.read_audio)


def tables(folder: Path, column: str, names: Sequence[str], seconds: int, rate: float) -> Part:
    """About `rate` events a second. A name's frequency falls with its rank, as words' do."""
    rng, count = np.random.default_rng(8), int(seconds * rate)
    shares = 1 / np.arange(3, len(names) + 3)
    found = []
    for _ in range(RUNS):
        onsets = np.sort(rng.uniform(0, seconds - 1, count)).round(3)
        chosen = rng.choice(names, count, p=shares / shares.sum())
        found.append(cal.EventTable(onsets, np.full(count, 0.25), chosen))

    def write(path: Path, table: cal.EventTable) -> None:
        frame = pd.DataFrame({"onset": table.onset, "duration": table.duration, column: table.type})
        frame.to_csv(path, sep="\t", index=False)

    read = {"trial_type": cal.read_events, "label": cal.read_labels, "word": cal.read_words}[column]
    size = f"{RUNS * count:,} {column.replace('trial_type', 'event')}s"
    return Part.written(size, seconds, found, folder / "table{run}.tsv", write, read)


@cache
def labels(scale: Scale) -> Part:
    senses = open_wordnet().names("n")[5000:30000:50][: scale(20, 250)]
    return tables(scale.folder("labels"), "label", senses, *scale((60, 1), (300, 8)))


def vocabulary(scale: Scale) -> list[str]:
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    words = map("".join, itertools.product(syllables, repeat=3))
    return list(itertools.islice(words, scale(500, 50_000)))


@cache
def stories(scale: Scale) -> Part:
    return tables(scale.folder("stories"), "word", vocabulary(scale), *scale((60, 2), (400, 3)))


@cache
def word_vectors(scale: Scale) -> Path:
    """A GloVe file."""
    rng, path = np.random.default_rng(9), scale.root / "vectors.txt"
    numbers = np.array([f"{value:.5f}" for value in rng.normal(size=999)], object)
    rows = (
        f"{word} {' '.join(rng.choice(numbers, scale(20, 300)))}\n" for word in vocabulary(scale)
    )
    path.write_text("".join(rows), "utf-8")
    return path


@cache
def vision_network(scale: Scale) -> Path:
    """A ResNet with random weights: ResNet-18 at half its width, or a far smaller one."""
    import torch
    import transformers

    torch.manual_seed(0)
    width, folder = scale(8, 32), scale.root / "resnet"
    config = transformers.ResNetConfig(
        embedding_size=width,
        hidden_sizes=[width << stage for stage in range(4)],
        depths=[scale(1, 2)] * 4,
        layer_type="basic",
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    settings = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.25, 0.25, 0.25]}'
    (folder / "preprocessor_config.json").write_text(settings)
    return folder


def language_network(scale: Scale) -> Path:
    """A GPT-2 with random weights, and a token for each word."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    folder, words = scale.root / "gpt", ["[UNK]", *vocabulary(scale)]
    tokenizer = Tokenizer(models.WordLevel({w: at for at, w in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"n_embd": scale(32, 256), "n_layer": 4, "n_head": 4, "vocab_size": len(words)}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2Model(config).save_pretrained(folder)
    return folder
