"""Simulated viewers of a labelled film, whose tuning is known.

The categories are WordNet's. The film is clips of 10 to 20 s, each of a kind of scene that favours
some categories, and a few categories are far commoner than the rest. In the planted space a
category lies a random step away from its parents.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.signal import fftconvolve, lfilter
from scipy.sparse import csr_array

import calcarine as cal
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.features.categories.wordnet import open_wordnet

TR, RUN_SECONDS = 2, 600
SHARES = np.array([0.4, 0.27, 0.2, 0.13])
"""Of the shared signal's variance, by dimension."""
OWN_SHARE = 0.5
"""Of a vertex's signal, the part that is its own and no one else's."""
RESPONSIVE, BEST_CEILING = 0.35, 0.4
"""The share of vertices that the film drives, and the most of their variance that it drives."""
COMMON_NOISE, NOISE_MEMORY = 0.2, 0.3
"""The share of noise that a subject's vertices have in common, and its correlation over a TR."""
_SCENES, _LABELS_A_CLIP, _NOISE_SOURCES = 40, 10, 5
_RESPONSE = np.array([0, 0.2, 0.8, 0.8, 0.35, 0.05, -0.08, -0.08, -0.04])


def wordnet_taxonomy(count: int) -> cal.Taxonomy:
    """The things and the verbs that have most kinds, which are the familiar ones."""
    wordnet = open_wordnet()
    every = cal.Taxonomy.from_mapping(
        wordnet.with_hypernyms(wordnet.names("n") + wordnet.names("v"))
    )
    kinds = every.closure.sum(axis=0)
    things = every.closure[:, [every.column("object.n.01")]].toarray()[:, 0] > 0
    verbs = np.array([".v." in name for name in every.names])
    picked = [
        every.names[at]
        for among, share in ((things, 0.84), (verbs, 0.15))
        for at in np.argsort(-kinds * among, kind="stable")[: round(share * count)]
    ]
    return cal.Taxonomy.from_wordnet(picked)


def film(taxonomy: cal.Taxonomy, runs: int, random: np.random.Generator) -> list[cal.EventTable]:
    closure, names = taxonomy.closure, np.array(taxonomy.names)
    popularity = 1 / (random.permutation(len(names)) + 10)
    taste = (
        closure @ random.standard_normal((len(names), _SCENES)) / np.sqrt(closure.sum(1))[:, None]
    )
    chances = (popularity[:, None] * np.exp(1.5 * taste)).T
    edges = []
    for _ in range(runs):
        starts = np.cumsum([0, *random.integers(10, 21, RUN_SECONDS // 10)])
        edges.append(np.append(starts[starts < RUN_SECONDS - 5], RUN_SECONDS))
    # A category is on the list because the film shows it, if only once.
    clips = sum(len(each) - 1 for each in edges)
    leaves = np.flatnonzero(closure.sum(axis=0) == 1)
    cameos = iter(np.array_split(random.permutation(leaves), clips))
    tables = []
    for each in edges:
        rows = []
        for start, length in zip(each[:-1], np.diff(each), strict=True):
            chance = chances[random.integers(_SCENES)]
            drawn = random.choice(len(names), _LABELS_A_CLIP, False, chance / chance.sum())
            for label in np.union1d(drawn, next(cameos)):
                lasts = random.integers(3, length + 1)
                rows.append((start + random.integers(length - lasts + 1), lasts, names[label]))
        tables.append(cal.EventTable(*map(np.array, zip(*rows, strict=True))))
    return tables


@dataclass(frozen=True, eq=False)
class World:
    taxonomy: cal.Taxonomy
    tables: list[cal.EventTable]
    seed: int

    @classmethod
    def of(cls, taxonomy: cal.Taxonomy, runs: int, seed: int) -> "World":
        return cls(taxonomy, film(taxonomy, runs, np.random.default_rng([seed, 0])), seed)

    @cached_property
    def labels(self) -> np.ndarray:
        """(samples, categories): the share of each sample in which a category, or a kind, shows."""
        seconds = np.zeros((len(self.tables), RUN_SECONDS, len(self.taxonomy)), bool)
        for run, table in zip(seconds, self.tables, strict=True):
            for onset, lasts, name in zip(table.onset, table.duration, table.type, strict=True):
                run[int(onset) : int(onset + lasts), self.taxonomy.column(str(name))] = True
        complete = self.taxonomy.complete(seconds.reshape(-1, len(self.taxonomy)))
        return complete.reshape(-1, TR, len(self.taxonomy)).mean(axis=1, dtype=np.float32)

    @cached_property
    def drive(self) -> np.ndarray:
        by_run = self.labels.reshape(len(self.tables), -1, len(self.taxonomy))
        slow = fftconvolve(by_run, _RESPONSE[None, :, None], axes=1)[:, : by_run.shape[1]]
        slow = slow.reshape(self.labels.shape)
        return (slow - slow.mean(axis=0)).astype(np.float32)

    @cached_property
    def weights(self) -> np.ndarray:
        """(categories, 4): the planted steps, whose time courses are uncorrelated."""
        steps = np.random.default_rng([self.seed, 1]).standard_normal((len(self.taxonomy), 4))
        whitening = np.linalg.inv(np.linalg.cholesky(np.cov((self.drive @ steps).T))).T
        return steps @ whitening * np.sqrt(SHARES)

    @property
    def positions(self) -> np.ndarray:
        """(categories, 4): where each lies in the planted space."""
        return self.taxonomy.closure @ self.weights

    def subject(self, number: int, tuning: str, vertices: int | None = None) -> "Viewer":
        """`tuning` is "planted", "mirror", "isotropic" or "noise". By default all of fsaverage5."""
        random = np.random.default_rng([self.seed, 2, number])
        kept = np.linspace(0, len(_cortex()) - 1, vertices or len(_cortex()), dtype=int)
        smooth = _smooth_maps(np.random.default_rng([self.seed, 3]), 5, kept)
        smooth = np.sqrt(0.7) * smooth + np.sqrt(0.3) * _smooth_maps(random, 5, kept)
        (samples, categories), count = self.drive.shape, smooth.shape[1]
        rank = np.argsort(np.argsort(-smooth[4])) / count
        ceiling = BEST_CEILING * np.maximum(1 - rank / RESPONSIVE, 0) * (tuning != "noise")
        driven = np.flatnonzero(ceiling)
        own = random.standard_normal((categories, len(driven)), np.float32)
        if tuning == "mirror":
            own = csr_array(self.labels).T @ (noise := _normal(random, samples, len(driven)))
            own -= np.outer(self.labels.mean(axis=0), noise.sum(axis=0))
        signal = _unit(self.drive @ own)
        if tuning == "planted":
            shared = (self.drive @ self.weights @ smooth[:4, driven]).astype(np.float32)
            signal = _unit(np.sqrt(OWN_SHARE) * signal + np.sqrt(1 - OWN_SHARE) * shared)
        sources = _smooth_maps(random, _NOISE_SOURCES, kept).astype(np.float32)
        response = _normal(random, samples, count) * np.float32(np.sqrt(1 - COMMON_NOISE))
        common = _normal(random, samples, _NOISE_SOURCES) * np.sqrt(COMMON_NOISE / _NOISE_SOURCES)
        response += common.astype(np.float32) @ sources
        memory = np.float32([np.sqrt(1 - NOISE_MEMORY**2)]), np.float32([1, -NOISE_MEMORY])
        response = lfilter(*memory, response, axis=0) * np.sqrt(1 - ceiling, dtype=np.float32)
        response[:, driven] += signal * np.sqrt(ceiling[driven])
        half = np.ones(count // 2, bool)
        channels = None if vertices else cal.Vertices({"left": half, "right": half})
        runs = [
            cal.Run(table, cal.Stream.from_array(part, rate=1 / TR, channels=channels))
            for table, part in zip(self.tables, np.split(response, len(self.tables)), strict=True)
        ]
        return Viewer(runs, smooth[:4], ceiling)


@dataclass(frozen=True, eq=False)
class Viewer:
    runs: list[cal.Run]
    maps: np.ndarray
    ceiling: np.ndarray


@cache
def _cortex() -> np.ndarray:
    return open_surface("fsaverage5").ribbon()[0].points


def _smooth_maps(random: np.random.Generator, count: int, vertices: np.ndarray) -> np.ndarray:
    """(count, vertices) of unit variance, in patches a few centimetres across."""
    points = _cortex()[vertices]
    waves = np.cos(
        points @ random.normal(0, 1 / 16, (3, 20 * count)) + random.uniform(0, 7, 20 * count)
    )
    maps = waves.reshape(len(points), count, 20).sum(axis=2)
    return _unit(maps - maps.mean(axis=0)).T


def _normal(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def _unit(columns: np.ndarray) -> np.ndarray:
    return columns / columns.std(axis=0)
