"""What each feature space explains that the others do not, and what they share."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from encoding.design.recipe import Design, as_runs
from encoding.encoder import Encoder, setting_of
from encoding.holdout.recordings import all_stretches, refuse_seen
from encoding.holdout.shown import marked
from encoding.results import Maps, Quantities, Result, of_space
from encoding.scorer import Scorer
from encoding.scores import Scores, score, scoring_on
from encoding.statistics.refitting import checked_encoder, device_of, for_refitting
from streams.channels import Channels
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.spool import spooled
from streams.errors import InputError
from streams.run import Run

if TYPE_CHECKING:
    pass

MOST_SPACES = 5
Subset = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Partition(Result):
    """Held-out R² as a Venn diagram. Subsets are tuples of names, in the encoder's order.

    Attributes
    ----------
    r2 : Of a model fitted on each subset of the feature spaces.
    parts : What each subset's spaces all explain, and no other does. They add up to `scores.r2`.
    scores : Of the model with every space, including its `r2_by_space`.
    """

    r2: dict[Subset, NDArray[np.float64]]
    parts: dict[Subset, NDArray[np.float64]]
    scores: Scores

    @property
    def channels(self) -> Channels:
        return self.scores.channels

    @property
    def unique(self) -> dict[str, NDArray[np.float64]]:
        """What the model loses without each space."""
        return {subset[0]: part for subset, part in self.parts.items() if len(subset) == 1}

    @property
    def shared(self) -> dict[Subset, NDArray[np.float64]]:
        return {subset: part for subset, part in self.parts.items() if len(subset) > 1}

    def _named_parts(self) -> dict[str, NDArray[np.float64]]:
        unique = {f"unique_{name}": part for name, part in self.unique.items()}
        return unique | {f"shared_{'+'.join(key)}": part for key, part in self.shared.items()}

    @property
    def maps(self) -> Maps:
        return self.scores.maps | self._named_parts()

    @property
    def quantities(self) -> Quantities:
        unique = {f"unique_{name}": of_space("unique", name) for name in self.unique}
        shared = {f"shared_{key}": of_space("shared", key) for key in map("+".join, self.shared)}
        return {**self.scores.quantities, **unique, **shared}

    def __repr__(self) -> str:
        scored = np.isfinite(self.scores.r2)
        parts = self._named_parts() if scored.any() else {}
        means = ", ".join(f"{name} {part[scored].mean():.3f}" for name, part in parts.items())
        return f"Partition(mean R²: {means})"


@spooled
def partition_variance(
    encoder: Encoder,
    train: Run | Sequence[Run],
    test: Run | Sequence[Run],
    *,
    device: str | Device | None = None,
    memory: str | float | None = None,
    progress: Progress | None = None,
) -> Partition:
    """Fit every subset of 2 to 5 feature spaces on `train`, and split the R² on `test`."""
    train, test = as_runs(train), as_runs(test)
    if not 2 <= (count := len(checked_encoder(encoder).features)) <= MOST_SPACES:
        raise InputError(
            f"variance is partitioned among 2 to {MOST_SPACES} feature spaces, not {count}, "
            "as each subset needs a fit; for more, see `model.score(runs).r2_by_space`"
        )
    harm = "the parts would not be held-out; keep `train` and `test` apart"
    refuse_seen(test, all_stretches(train), "model", harm)
    encoder, train, test = (
        for_refitting(encoder),
        *(marked(r, encoder.features) for r in (train, test)),
    )
    names, chosen = tuple(encoder.features), device_of(encoder, device, memory)
    subsets = [each for size in range(len(names)) for each in combinations(names, size + 1)]
    r2: dict[Subset, NDArray[np.float64]] = {}
    seen = None
    # The full model comes first, as all are scored on the samples that are new to it.
    for done, subset in enumerate(reversed(subsets), 1):
        model = _restricted(encoder, subset).fit(train, device=device, memory=memory)
        if seen is None:
            scores = model.score(test, device=chosen, memory=memory)
            seen, r2[subset] = Scorer.of(model).trained_on(test), scores.r2
            encoder = _settled(encoder, model.design)
        else:
            with scoring_on(chosen, memory) as scoring:
                predicted = replace(Scorer.of(model).predicted(test, device=scoring), seen=seen)
                paired = predicted.paired(memory, scoring)
                r2[subset] = score(paired, model.channels, device=scoring).r2
            del predicted, paired
        del model
        if progress:
            progress("Fitting subsets", done, len(subsets))
    # What the model loses without a subset is the sum of the parts that lie wholly inside it.
    parts: dict[Subset, NDArray[np.float64]] = {}
    for subset in subsets:
        lost = r2[names] - r2.get(tuple(name for name in names if name not in subset), 0)
        parts[subset] = lost - sum(part for key, part in parts.items() if set(key) < set(subset))
    return Partition({subset: r2[subset] for subset in subsets}, parts, scores)


def _settled(encoder: Encoder, design: Design) -> Encoder:
    """With the lags and the cleaning that were measured, as R² compares only under the same."""
    settled = copy(encoder)
    settled.lags = {name: space.lags for name, space in design.spaces.items()}
    settled.cleaning = design.cleaning
    return settled


def _restricted(encoder: Encoder, names: Subset) -> Encoder:
    smaller = copy(encoder)
    smaller.features = {name: encoder.features[name] for name in names}
    if isinstance(encoder.lags, Mapping):
        smaller.lags = {name: encoder.lags[name] for name in names}
    if setting_of(encoder, "bands") is not None:
        smaller.regressor = copy(encoder.regressor).set_params(bands=None)
    return smaller
