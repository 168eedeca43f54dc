"""One animal's trials: their layout, and how well two halves of them agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from encoding.alignment.similarity.patterns import Patterns, as_numbers
from streams.errors import InputError
from streams.matrices import Values

FEWEST_IMAGES = 4
_SLICES = 64
_SHUFFLES = 10
# Repeats differ a little, by adaptation and drift; this is as a share of the variance.
_MOST_DRIFT = 0.3


def checked_trials(values: ArrayLike, images: int, animal: str) -> Values:
    """A recording as (repeats, images, units), with NaN for the trials that it lacks."""
    where = f"the recording of {animal!r}"
    trials = as_numbers(values, where)
    if trials.ndim not in (2, 3) or trials.shape[-2] != images:
        raise InputError(
            f"{where} has the shape {trials.shape}, but must be (repeats, {images} images, units) "
            f"or ({images} images, units); transpose it if it has units first"
        )
    trials = trials.reshape(-1, *trials.shape[-2:])
    if np.isinf(trials).any():
        raise InputError(f"{where} holds infinite values; make them NaN")
    known = ~np.isnan(trials)
    if _is_padded_last(known):
        raise InputError(
            f"{where} is padded along its last axis, as (units, images, repeats) would be; pass "
            "its transpose, (repeats, images, units)"
        )
    recorded: Any = known.any(axis=0)
    seen, units = recorded.any(axis=1), recorded.any(axis=0)
    if seen.sum() < FEWEST_IMAGES:
        raise InputError(f"{where} has {seen.sum()} images, but {FEWEST_IMAGES} are the least")
    if len(places := np.argwhere(~recorded & seen[:, None] & units)):
        image, unit = places[0]
        raise InputError(
            f"{where}: unit {unit} has no trial of image {image}, though other units have; set "
            "that unit or that image to NaN throughout, or give each session as its own recording"
        )
    if _has_units_first(trials[:, seen][:, :, units]):
        raise InputError(
            f"{where} has the shape {trials.shape}, and looks like (units, images, repeats): its "
            "slices are alike along the last axis, and not along the first. Pass its transpose; "
            "or, if the first axis is of repeats that drift so much, standardise each repeat"
        )
    return trials


def _is_padded_last(known: NDArray[np.bool_]) -> bool:
    """Whether the gaps are the same all along the first axis, and differ between images."""
    seen = known[0][known[0].any(axis=1)]
    return len(known) > 1 and bool((known == known[0]).all() and (seen != seen[:1]).any())


def _has_units_first(trials: Values) -> bool:
    """Repeats can be swapped for each other. Units differ in their means, spreads and tuning."""
    first, last = (np.arange(0, n, -(-n // _SLICES)) for n in trials.shape[::2])
    sample = trials[first][:, :, last]
    sample = sample[~np.isnan(sample).all(axis=(1, 2))]
    if len(sample) < 4 or sample.shape[2] < 2 or not (spread := np.nanstd(sample)):
        return False
    sample = (sample - np.nanmean(sample)) / spread
    chance = 1 / np.sqrt(trials.shape[1])
    return bool(_unlikeness(sample) > max(4 * _unlikeness(sample.T), 2 * chance, _MOST_DRIFT))


def _unlikeness(slices: Values) -> float:
    """How far the mean products of the slices are from one value on the diagonal and one off it."""
    rows = slices.reshape(len(slices), -1)
    known, rows = 1.0 - np.isnan(rows), np.nan_to_num(rows)
    weights, own = known @ known.T, np.eye(len(rows), dtype=bool)
    products = rows @ rows.T / np.maximum(weights, 1)
    parts = (part for part in (own, ~own) if weights[part].any())
    return float(np.sqrt(sum(np.cov(products[p], aweights=weights[p], ddof=0) for p in parts)))


def split_half_ceiling(
    trials: Values,
    compare: Callable[[Any, Any], float],
    splits: int,
    rng: np.random.Generator,
    name: str,
    scaled: Callable[[Values], Values],
) -> float:
    """The mean agreement of two halves of the trials; NaN if noise could have given it."""
    trials = trials[:, (~np.isnan(trials)).sum(axis=0).min(axis=1) >= 2]
    if trials.shape[1] < FEWEST_IMAGES:
        return np.nan
    scores: list[float] = []
    chance: list[float] = []
    for _ in range(splits):
        one, other = map(scaled, _halves(trials, rng))
        first = Patterns.of(one, f"half of {name}")
        scores.append(compare(first, Patterns.of(other, first.name)))
        while len(chance) * splits < _SHUFFLES * len(scores):
            chance.append(compare(first, rng.permutation(other)))
    # Splits share their trials, so their agreement is no test: noise can score above 0 in all.
    ceiling = float(np.mean(scores))
    reliable = min(scores) > 0 and ceiling > np.mean(chance) + 3 * np.std(chance, ddof=1)
    return ceiling if reliable else np.nan


def _halves(trials: Values, rng: np.random.Generator) -> list[Values]:
    """The means of two random halves of each image's trials.

    Units share their noise within a trial, so a trial is in one half for all of them. Trials are
    paired from the fullest down, which keeps the halves even for units that have fewer.
    """
    known, (repeats, images) = ~np.isnan(trials), trials.shape[:2]
    rank = (rng.random((repeats, images)) - known.sum(axis=2)).argsort(axis=0).argsort(axis=0)
    swapped = np.take_along_axis(rng.integers(2, size=rank.shape), rank // 2, axis=0)
    odd = ((rank + swapped) % 2 == 1)[:, :, None]
    means = []
    for chosen in (known & odd, known & ~odd):
        sums, counts = trials.sum(axis=0, where=chosen), chosen.sum(axis=0)
        # A unit whose trials of an image all fell in the other half is at its mean for that image.
        usual = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
        means.append(np.where(counts > 0, sums / np.maximum(counts, 1), usual))
    return means
