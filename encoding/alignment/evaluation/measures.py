"""Every measure of a network on sets of test images, as one tidy table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from encoding.alignment.evaluation.attacks import adversarial_accuracy
from encoding.alignment.evaluation.behaviour import i2n
from encoding.alignment.evaluation.image_sets import (
    ImageSet,
    as_image_sets,
    probe_folds,
    resized_set,
)
from encoding.alignment.evaluation.pgd import PAPER_ATTACK, PGD, as_attacks
from encoding.alignment.evaluation.probe import (
    BRAIN_SCORE_C,
    Probe,
    final_pooling,
    proba_of_features,
)
from encoding.alignment.networks.backend import nn, require_module
from encoding.alignment.networks.inference import activations, running
from encoding.alignment.networks.labels import as_texts, commonest_share
from encoding.alignment.networks.seen import require_unseen
from encoding.alignment.similarity.neural import animal_similarity
from encoding.alignment.similarity.patterns import Patterns
from encoding.alignment.similarity.rsa import compare_rdms, rdm
from encoding.alignment.similarity.scales import Scale, check_scale
from encoding.alignment.similarity.trials import FEWEST_IMAGES
from encoding.results import Quantities, Quantity, Result
from streams.compute.devices import Device
from streams.errors import InputError, listed
from streams.frames import Size
from streams.io.tables.writer import write_table
from streams.storage.files import PathLike, atomic

KEYS = ["measure", "image_set", "categories", "animal", "attack"]
COLUMNS = [*KEYS, "value", "ceiling", "chance", "images"]

Row = dict[str, Any]
Rows = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Evaluation(Result):
    """A network's results.

    Attributes
    ----------
    table
        A row for each `measure`, `image_set`, `categories` ("all", "inside" or "outside"),
        `animal` and `attack`, with its `value`, `ceiling`, `chance` and number of `images`.
    outcomes
        Whether the probe was `correct` on each `image`, under each `attack` and under none ("").
        Two networks' rows pair up.
    """

    table: pd.DataFrame
    outcomes: pd.DataFrame

    quantities: ClassVar[Quantities] = {name: Quantity(name.replace("_", " ")) for name in COLUMNS}

    @property
    def summary(self) -> pd.DataFrame:
        """The mean over animals."""
        groups = self.table.groupby([key for key in KEYS if key != "animal"], sort=False)
        return groups[["value", "chance"]].agg(lambda each: each.mean(skipna=False)).reset_index()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `table` as .csv or .tsv."""
        save_table(self.table, path, overwrite)

    @property
    def details(self) -> list[Any]:
        return [self.summary]

    def __repr__(self) -> str:
        return str(self.table.to_string(index=False, float_format="{:.3f}".format, na_rep=""))


def save_table(table: pd.DataFrame, path: PathLike, overwrite: bool) -> None:
    cells = table.astype(object).where(table.notna(), np.nan)
    with atomic(path, overwrite=overwrite) as draft:
        write_table(draft, list(table.columns), cells.itertuples(index=False))


def evaluate_network(
    network: nn.Module,
    layer: str,
    image_sets: ImageSet | Sequence[ImageSet],
    *,
    attacks: PGD | Iterable[PGD] = PAPER_ATTACK,
    aligned_categories: Iterable[Any] | None = None,
    probe_layer: str | None = None,
    C: float = BRAIN_SCORE_C,
    debiased: bool = True,
    responses: Scale = "standardized",
    size: Size | None = None,
    shared_images: bool = False,
    device: str | Device = "auto",
    batch_size: int | None = None,
) -> Evaluation:
    """Neural similarity of `layer`, and the accuracy, robustness and i2n of a linear probe.

    Parameters
    ----------
    aligned_categories
        The categories that the network was aligned on. The images inside them, and those outside,
        are then also evaluated as sets of their own, each with its own probe.
    probe_layer, C
        As `layer` and `C` of `fit_probe`.
    responses : {"standardized", "balanced", "raw"}
        The scale of the units in CKA. Give the one that `align_network` had; the defaults agree.
    size
        The rows, or (rows, columns), to scale the images to first.
    shared_images
        Allow test images that the network was aligned on.
    """
    require_module(network)
    check_scale(responses)
    measuring = {"debiased": debiased, "responses": responses, "device": device}
    sets = as_image_sets(image_sets)
    for each in () if shared_images else sets:
        require_unseen(network, each.images, f"the set {each.name!r}")
    sets = [resized_set(each, size) for each in sets]
    listed_attacks = as_attacks(attacks)
    inside = _checked_categories(aligned_categories, sets)
    if probe_layer is None and any(each.labels is not None for each in sets):
        probe_layer = final_pooling(network)
    options: dict[str, Any] = {"shared_images": True, "device": device, "batch_size": batch_size}
    rows, outcomes = [], []
    with running(network, device) as (module, _):
        for each in sets:
            layers = [layer] if probe_layer is None else list(dict.fromkeys([layer, probe_layer]))
            features = activations(module, layers, each.images, **options)
            readout = None
            if each.labels is not None and probe_layer is not None:
                readout = _Readout(module, probe_layer, features[probe_layer], each, C, options)
            for part, chosen in _parts(each, inside):
                where = {"image_set": each.name, "categories": part}
                found = list(_neural(features[layer][chosen], each, chosen, measuring))
                if readout is not None:
                    measures, answers = readout.test(chosen, listed_attacks)
                    found += measures
                    outcomes += [where | answer for answer in answers]
                rows += [{"animal": "", "attack": "", "ceiling": np.nan} | where | r for r in found]
    names = ["image_set", "categories", "attack", "image", "label", "correct"]
    return Evaluation(pd.DataFrame(rows, columns=COLUMNS), pd.DataFrame(outcomes, columns=names))


def _checked_categories(categories: Iterable[Any] | None, sets: list[ImageSet]) -> list[str] | None:
    if categories is None:
        return None
    inside: list[str] = as_texts(
        [categories] if isinstance(categories, str) else categories
    ).tolist()
    labels = {label for each in sets if each.labels is not None for label in each.labels.tolist()}
    if not labels & set(inside):
        raise InputError(
            f"no test image is labelled with any of aligned_categories ({listed(inside, 5)}); the "
            f"labels are {listed(sorted(labels), 8) or 'missing'}"
        )
    return inside


def _parts(images: ImageSet, inside: list[str] | None) -> Iterator[tuple[str, Rows]]:
    yield "all", np.arange(len(images))
    if inside is not None and images.labels is not None:
        within = np.isin(images.labels, inside)
        for name, mask in (("inside", within), ("outside", ~within)):
            if mask.any():
                yield name, np.flatnonzero(mask)


def _neural(
    features: NDArray[Any], images: ImageSet, chosen: Rows, options: dict[str, Any]
) -> Iterator[Row]:
    for animal, trials in images.recordings.items():
        if (~np.isnan(trials[:, chosen]).all(axis=(0, 2))).sum() < FEWEST_IMAGES:
            continue
        patterns = Patterns.of(features, f"the layer's response to {images}")
        found = pd.Series(animal_similarity(patterns, trials[:, chosen], animal, **options))
        row = {"animal": animal, "images": found.images}
        if len(trials) > 1:
            ceiled = {"value": found.score, "chance": found.shuffled / found.ceiling}
            yield row | ceiled | {"measure": "similarity", "ceiling": found.ceiling}
        yield row | {"measure": "cka", "value": found.raw, "chance": found.shuffled}
    if images.dissimilarities and len(chosen) >= FEWEST_IMAGES:
        own = rdm(features, device=options["device"])
        for animal, matrix in images.dissimilarities.items():
            value = compare_rdms(own, matrix[np.ix_(chosen, chosen)])
            row = {"animal": animal, "images": len(chosen)}
            yield row | {"measure": "rsa", "value": value, "chance": 0.0}


class _Readout:
    """The probes of one image set."""

    def __init__(
        self,
        network: nn.Module,
        layer: str,
        features: NDArray[Any],
        images: ImageSet,
        C: float,
        options: dict[str, Any],
    ) -> None:
        assert images.labels is not None
        self.network, self.layer, self.C, self.options = network, layer, C, options
        self.set, self.features, self.labels = images, features, images.labels
        self.fit_features, self.fit_labels = features, self.labels
        if images.probe_images is not None:
            self.fit_features = activations(network, layer, images.probe_images, **options)
            self.fit_labels = images.probe_labels

    def _folds(self, chosen: Rows) -> list[tuple[Rows, Rows]]:
        if self.set.probe_images is None:
            return probe_folds(self.set, chosen)
        # The whole set's probe also learns the categories that appear only as distractors.
        kept = np.isin(self.fit_labels, self.labels[chosen]) | (len(chosen) == len(self.set))
        return [(np.flatnonzero(kept), chosen)]

    def test(self, chosen: Rows, attacks: Sequence[PGD]) -> tuple[list[Row], list[Row]]:
        """The measures on some of the images, and each image's outcomes."""
        folds = self._folds(chosen)
        classes = np.unique(self.fit_labels[folds[0][0]])
        if len(classes) < 2:
            return [], []
        probabilities = np.zeros((len(self.set), len(classes)))
        correct = np.zeros((1 + len(attacks), len(self.set)), bool)
        for fit, test in folds:
            features, labels = self.fit_features[fit], self.fit_labels[fit]
            probe = Probe(self.network, self.layer, features, labels, self.C)
            probabilities[test] = proba_of_features(probe, self.features[test])
            correct[0, test] = classes[probabilities[test].argmax(axis=1)] == self.labels[test]
            if attacks:
                correct[1:, test] = adversarial_accuracy(
                    probe, self.set.images[test], self.labels[test], attacks, **self.options
                ).survived
        base = {"chance": commonest_share(self.labels[chosen]), "images": len(chosen)}
        rows, outcomes = [], []
        for attack, right in zip(["", *(each.name for each in attacks)], correct, strict=True):
            measure = "adversarial accuracy" if attack else "accuracy"
            rows.append(
                base | {"measure": measure, "attack": attack, "value": right[chosen].mean()}
            )
            triples = zip(self.set.names[chosen], self.labels[chosen], right[chosen], strict=True)
            outcomes += [
                {"attack": attack, "image": str(name), "label": str(label), "correct": outcome}
                for name, label, outcome in triples
            ]
        return [*rows, *self._consistency(probabilities, classes, chosen)], outcomes

    def _consistency(
        self, probabilities: NDArray[Any], classes: NDArray[Any], chosen: Rows
    ) -> Iterator[Row]:
        for subject, trials in self.set.choices.items():
            if len(chosen) < len(self.set):
                trials = trials[
                    np.isin(trials.target, classes) & np.isin(trials.distractor, classes)
                ]
            if len(trials):
                found = i2n(probabilities, trials, images=self.set.names, classes=classes)
                row = {"measure": "i2n", "animal": subject, "images": found.images}
                yield row | {
                    "value": found.score,
                    "ceiling": found.ceiling,
                    "chance": found.shuffled,
                }
