"""The accuracy that survives attacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from encoding.alignment.evaluation.classifier import LabelledNetwork
from encoding.alignment.evaluation.pgd import PAPER_ATTACK, PGD, as_attacks, climb
from encoding.alignment.evaluation.probe import Probe
from encoding.alignment.networks.backend import nn
from encoding.alignment.networks.images import image_hashes, image_stream
from encoding.alignment.networks.inference import batches, running
from encoding.alignment.networks.labels import commonest_share
from encoding.alignment.networks.seen import require_unseen
from encoding.results import Quantities, Result, titled
from streams.compute.devices import Device
from streams.errors import InputError


@dataclass(frozen=True, eq=False)
class Robustness(Result):
    """Which images are classified rightly.

    Attributes
    ----------
    clean : (images,)
    survived : (attacks, images)
        Right both before the attack and after its last step.
    chance
        The accuracy of always naming the commonest label.
    """

    attacks: tuple[PGD, ...]
    clean: NDArray[np.bool_]
    survived: NDArray[np.bool_]
    chance: float

    quantities: ClassVar[Quantities] = titled(
        norm="norm", epsilon="strength ε", steps="steps", accuracy="top-1 accuracy", chance="chance"
    )

    @property
    def accuracy(self) -> float:
        """The share of images that survive every attack."""
        return float((self.clean & self.survived.all(axis=0)).mean())

    @property
    def table(self) -> pd.DataFrame:
        """Top-1 accuracy with no attack, and under each."""
        rows = [("none", 0.0, 0, self.clean.mean())]
        for attack, survived in zip(self.attacks, self.survived, strict=True):
            rows.append((attack.norm, attack.epsilon, attack.steps, survived.mean()))
        table = pd.DataFrame(rows, columns=["norm", "epsilon", "steps", "accuracy"])
        return table.assign(chance=self.chance)

    def plot(self) -> Any:
        """Accuracy against strength, with a panel a norm."""
        from encoding.alignment.evaluation.figures import draw_strength_curves

        return draw_strength_curves(self.table)

    def __repr__(self) -> str:
        return str(self.table.to_string(index=False, float_format="{:.4g}".format))


def adversarial_accuracy(
    network: nn.Module,
    images: Any,
    labels: Any,
    attacks: PGD | Iterable[PGD] = PAPER_ATTACK,
    *,
    classes: Sequence[int] | None = None,
    shared_images: bool = False,
    device: str | Device = "auto",
    batch_size: int | None = None,
) -> Robustness:
    """Top-1 accuracy before and after each attack.

    Parameters
    ----------
    network
        A torch module from NCHW images in [0, 1] to logits, such as a `Probe`.
    images : (images, rows, columns[, 3])
        uint8, or floats from 0 to 1; an array or a Stream.
    labels : (images,)
        Numbers of outputs; for a `Probe`, its own labels.
    classes
        The outputs that compete, such as `range(1000, 1008)`. Labels then count within them.
    shared_images
        Allow images that the network was aligned on, or that a `Probe` was fitted on.
    """
    stream, listed = image_stream(images), as_attacks(attacks)
    fitted = network.fitted_on if isinstance(network, Probe) and not shared_images else None
    if fitted and (shared := sum(each in fitted for each in image_hashes(stream))):
        raise InputError(
            f"the probe was fitted on {shared} of these {len(stream)} images, which flatters its "
            "accuracy; test on others, cross-validate with evaluate_network, or pass "
            "shared_images=True"
        )
    clean, survived = np.zeros(len(stream), bool), np.zeros((len(listed), len(stream)), bool)
    with running(network, device) as (module, place):
        if not shared_images:
            require_unseen(module, stream, "this test")
        classifier = LabelledNetwork(module, labels, len(stream), classes)
        for rows, batch in batches(stream, place, batch_size):
            numbers = np.arange(len(stream))[rows]
            clean[rows] = right = classifier.correct(batch, numbers)
            batch, numbers = batch[np.flatnonzero(right).tolist()], numbers[right]
            for row, attack in zip(survived, listed if right.any() else (), strict=False):
                row[numbers] = classifier.correct(
                    climb(attack, classifier, batch, numbers), numbers
                )
    return Robustness(listed, clean, survived, commonest_share(classifier.truth))
