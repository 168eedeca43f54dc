"""Similarity to each animal's recordings, as a share of how well they agree with themselves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from encoding.alignment.similarity.cka.streamed import cka
from encoding.alignment.similarity.patterns import Patterns
from encoding.alignment.similarity.rsa import rsa
from encoding.alignment.similarity.scales import Scale, check_scale, on_scale
from encoding.alignment.similarity.trials import checked_trials, split_half_ceiling
from encoding.results import Quantities, Result, titled
from streams.compute.devices import HOST, Device
from streams.compute.memory import memory_budget
from streams.compute.spool import spooled
from streams.compute.stash import require
from streams.errors import InputError
from streams.matrices import Values

# Trials are held in float64, with their means, halves and shuffles. The measure gets the rest.
_EACH_VALUE, _HELD_SHARE = 48, 0.8


@dataclass(frozen=True, eq=False)
class Similarity(Result):
    """`table` has a row an animal.

    Its columns are `animal`, `score` (`raw` / `ceiling`), `raw`, `ceiling`, `shuffled` (`raw` with
    the images out of order), `images` and `units`.
    """

    table: pd.DataFrame

    quantities: ClassVar[Quantities] = {
        **titled(animal="animal", score="similarity over its ceiling", raw="similarity"),
        **titled(ceiling="ceiling", shuffled="when shuffled", images="images", units="units"),
    }

    @property
    def score(self) -> float:
        """The mean of the animals' scores; NaN if any of them has no ceiling."""
        return float(self.table["score"].mean(skipna=False))

    @property
    def raw(self) -> float:
        """The mean over animals, with no ceiling."""
        return float(self.table["raw"].mean())

    def __repr__(self) -> str:
        rows = self.table.to_string(index=False, float_format="{:.3f}".format)
        return f"Similarity(score {self.score:.3f}, raw {self.raw:.3f})\n{rows}"


@spooled
def neural_similarity(
    features: Any,
    recordings: Mapping[str, ArrayLike] | ArrayLike,
    *,
    measure: Literal["cka", "rsa"] = "cka",
    debiased: bool = True,
    responses: Scale = "raw",
    splits: int = 10,
    seed: int = 0,
    device: "str | Device" = "auto",
    memory: str | float | None = None,
) -> Similarity:
    """Each animal's similarity to `features`, divided by its split-half ceiling.

    The ceiling is the same measure between the means of two random halves of each image's trials,
    averaged over `splits`. It is NaN where there are no repeats, or where the halves agree no
    better than shuffled ones: dividing by a ceiling that noise decides would give any number.

    Parameters
    ----------
    features : (images, ...)
        Anything that `cka` takes; or a mapping from animal to that, if they saw different images.
    recordings
        For each animal, trials as (repeats, images, units), padded with NaN, or mean responses as
        (images, units). Images and units with no trial at all are left out.
    responses : {"raw", "standardized", "balanced"}
        The scale of the units, as in `align_network`, which z-scores them by default.
    """
    check_scale(responses)
    if measure not in ("cka", "rsa"):
        raise InputError(f'measure must be "cka" or "rsa", not {measure!r}')
    if splits < 1:
        raise InputError(f"splits must be at least 1, not {splits}")
    animals = recordings if isinstance(recordings, Mapping) else {"animal": recordings}
    if not animals:
        raise InputError("recordings is empty; give {animal: trials}")
    rows = []
    for animal, values in animals.items():
        if isinstance(features, Mapping) and animal not in features:
            raise InputError(f"features has nothing for {animal!r}, only for {list(features)}")
        own = Patterns.of(
            features[animal] if isinstance(features, Mapping) else features, "features"
        )
        held = _EACH_VALUE * math.prod(getattr(values, "shape", (0,)))
        require(held, f"the recording of {animal!r}", "pass fewer units", _HELD_SHARE)
        trials, budget = checked_trials(values, len(own), animal), memory_budget(memory, HOST)
        rest = f"{max(budget - held, budget // 5)}B"
        options: dict[str, Any] = {"device": device, "memory": memory and rest}
        options["responses"] = responses
        rows.append(
            animal_similarity(own, trials, animal, measure, debiased, splits, seed, **options)
        )
    return Similarity(pd.DataFrame(rows))


def animal_similarity(
    features: Patterns,
    trials: Values,
    animal: str,
    measure: Literal["cka", "rsa"] = "cka",
    debiased: bool = True,
    splits: int = 10,
    seed: int = 0,
    responses: Scale = "raw",
    **options: Any,
) -> dict[str, Any]:
    """One row of a `Similarity`, from checked trials. `options` are `device` and `memory`."""
    compare = (
        partial(cka, debiased=debiased, **options) if measure == "cka" else partial(rsa, **options)
    )
    seen = np.flatnonzero(~np.isnan(trials).all(axis=(0, 2)))
    trials = trials[:, seen][:, :, ~np.isnan(trials).all(axis=(0, 1))]
    scaled = np.asarray if responses == "raw" else partial(on_scale, scale=responses)
    means, own = scaled(np.nanmean(trials, axis=0)), features.select(seen)
    rng, name = np.random.default_rng(seed), f"the recording of {animal!r}"
    raw = compare(own, Patterns.of(means, name))
    ceiling = split_half_ceiling(trials, compare, splits, rng, name, scaled)
    row = {"animal": animal, "score": raw / ceiling, "raw": raw, "ceiling": ceiling}
    row["shuffled"] = compare(own, rng.permutation(means))
    return row | {"images": len(seen), "units": trials.shape[2]}
