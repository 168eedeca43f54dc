"""Simulated movie labels over real WordNet categories, and simulated BOLD responses to them."""

import numpy as np
from scipy.signal import lfilter

import calcarine as cal
from encoding.features.categories.wordnet import open_wordnet

RUN = 600
LAGS = (4, 6, 8)
_LABELS_A_CLIP, _MEANINGS, _SHARED_NOISES = 8, 40, 60


def taxonomy_of(size, rng):
    """`size` nouns and verbs, hypernyms included. About a fifth are only there as hypernyms."""
    wordnet = open_wordnet()
    names = np.array([*wordnet.names("n"), *wordnet.names("v")])
    kept, labelled = set(), []
    for name in map(str, rng.permutation(names)):
        if len(kept) == size:
            break
        lineage = wordnet.with_hypernyms([name]).keys()
        visible = ".v." in name or "physical_entity.n.01" in lineage
        new = lineage - kept
        if visible and len(kept) + len(new) <= size and (len(new) <= 1 or rng.random() < 0.02):
            kept |= new
            labelled.append(name)
    taxonomy = cal.Taxonomy.from_wordnet(labelled)
    return taxonomy, np.array([taxonomy.column(name) for name in labelled])


def labels_of(taxonomy, labelled, count, rng, every):
    """Clips of 10 to 20 s. Each label lasts for part of a clip, and they follow Zipf's law."""
    labels = np.zeros((count, len(taxonomy)), bool)
    chance = 1 / (np.arange(len(labelled)) + 10)
    starts = np.cumsum([0, *rng.integers(10, 21, count // 10)])
    clips = np.flatnonzero(starts < count)
    common = rng.choice(labelled, _LABELS_A_CLIP * len(clips), p=chance / chance.sum())
    for column in (*labelled, *common) if every else common:
        start = starts[rng.choice(clips)] + rng.integers(0, 5)
        labels[min(start, count - 1) : start + rng.integers(4, 13), column] = True
    return taxonomy.complete(labels)


def responses_to(labels, voxels, rng):
    """(samples, lags x voxels) at 1 Hz, in runs. Noise is correlated in time and among voxels."""

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def unit(values):
        return (values - values.mean(axis=0)) / values.std(axis=0)

    shown = labels.astype(np.float32)
    tuned = unit(shown @ normal(shown.shape[1], _MEANINGS) @ normal(_MEANINGS, voxels))
    signal = tuned + 0.5 * unit(shown @ normal(shown.shape[1], voxels))
    times = np.arange(16, dtype=np.float32)
    response = times**5 * np.exp(-times)
    lagged = np.zeros((len(labels), len(LAGS), voxels), np.float32)
    shared = normal(_SHARED_NOISES, voxels) / np.arange(1, _SHARED_NOISES + 1)[:, None] ** 0.5
    for start in range(0, len(labels), RUN):
        run = slice(start, start + RUN)
        bold = unit(lfilter(response, 1, signal[run], axis=0))
        noise = normal(len(bold), voxels) + 0.4 * normal(len(bold), _SHARED_NOISES) @ shared
        bold = unit(0.2 * bold + unit(lfilter([1], [1, -0.4], noise, axis=0)))
        for at, lag in enumerate(LAGS):
            lagged[run][:-lag, at] = bold[lag:]
    return lagged.reshape(len(labels), -1)


def simulate(categories, voxels, training, testing, seed=0):
    """The taxonomy, then (responses, labels) for training and for testing."""
    rng = np.random.default_rng(seed)
    taxonomy, labelled = taxonomy_of(categories, rng)
    labelled = rng.permutation(labelled)
    seen = labels_of(taxonomy, labelled, training, rng, every=True)
    labels = np.vstack([seen, labels_of(taxonomy, labelled, testing, rng, every=False)])
    responses = responses_to(labels, voxels, rng)
    return taxonomy, *((responses[p], labels[p]) for p in (slice(training), slice(training, None)))
