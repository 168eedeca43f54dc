"""Images that are kept out of training, by which the best step is chosen."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from encoding.alignment.networks.backend import Tensor, as_input, evaluating, torch
from encoding.alignment.networks.images import image_hashes, image_stream
from encoding.alignment.similarity.cka.measure import cka_value
from encoding.alignment.training.data import FEWEST_IMAGES, Population
from encoding.alignment.training.losses import Losses
from encoding.alignment.training.settings import Training
from encoding.holdout.stills import copies_among, sketches_of
from streams.matrices import Flags
from streams.sources import spans
from streams.storage.fingerprints import fingerprint

# Of a recording. With fewer, noise would choose the step; more would only slow each check.
_FEWEST_HELD, _MOST_HELD = 16, 128
_CHECKS = 10


def hold_out(
    recordings: Sequence[Population], training: Training
) -> tuple[list[Population], list[Population]]:
    """What to train on, and what to validate on. No recording trains on a held-out image."""
    hashes = [np.array(image_hashes(each.images))[each.rows] for each in recordings]
    held: list[Flags] = []
    for own in hashes:
        # Ordered by their content, so that animals that saw the same images lose the same ones.
        distinct, firsts = np.unique(own, return_index=True)
        order = np.argsort([fingerprint(training.seed, each) for each in distinct.tolist()])
        count = min(round(training.validation * len(distinct)), _MOST_HELD)
        held.append(np.isin(np.arange(len(own)), firsts[order[: count * (count >= _FEWEST_HELD)]]))
    if not any(flags.any() for flags in held):
        return list(recordings), []
    sketches = [sketches_of(image_stream(each.images))[each.rows] for each in recordings]
    known_hashes, known_sketches = (
        np.concatenate([own[flags] for own, flags in zip(marks, held, strict=True)])
        for marks in (hashes, sketches)
    )
    free = [
        ~np.isin(own, known_hashes) & ~copies_among(known_sketches, sketch)
        for own, sketch in zip(hashes, sketches, strict=True)
    ]
    if min(flags.sum() for flags in free) < FEWEST_IMAGES:
        return list(recordings), []
    tested = [_part(*pair) for pair in zip(recordings, held, strict=True) if pair[1].any()]
    return [_part(*pair) for pair in zip(recordings, free, strict=True)], tested


def _part(recording: Population, flags: Flags) -> Population:
    labels = None if recording.labels is None else recording.labels[flags]
    return replace(
        recording, rows=recording.rows[flags], responses=recording.responses[flags], labels=labels
    )


class Validation:
    """The CKA of `held` images as training goes on, and the weights with which it was highest."""

    def __init__(self, held: Sequence[Population], losses: Losses) -> None:
        self.held, self.losses, self.training = held, losses, losses.training_settings
        self.steps: list[int] = []
        self.scores: list[float] = []
        self.best: dict[str, Tensor] = {}
        self.best_step = self.training.steps

    def check_if_due(self, done: int) -> None:
        """Score the network as it is after `done` steps."""
        total = self.training.steps
        due = done == total or done % max(1, math.ceil(total / _CHECKS)) == 0
        if not self.held or not due or done in self.steps:
            return
        with evaluating(self.losses.network), torch.no_grad():
            found = [score for each in self.held if math.isfinite(score := self._similarity(each))]
        if not found:
            return
        score = sum(found) / len(found)
        if self._may_keep(done) and (
            not self.best or score > self.scores[self.steps.index(self.best_step)]
        ):
            state = self.losses.network.state_dict()
            self.best = {name: each.detach().to("cpu", copy=True) for name, each in state.items()}
            self.best_step = done
        self.steps.append(done)
        self.scores.append(score)

    def _similarity(self, held: Population) -> float:
        losses = self.losses
        batches = (held.rows[a:b] for a, b in spans(0, len(held.rows), self.training.batch))
        found = [losses.neural(as_input(held.images[rows], losses.device)) for rows in batches]
        layer = torch.cat([each[losses.layer].float().flatten(1) for each in found])
        return cka_value(layer, torch.tensor(held.responses, device=losses.device)).item()

    def _may_keep(self, done: int) -> bool:
        training = self.training
        # A control must be trained in full, and one without a neural loss must not be steered by
        # the neurons.
        if training.control or not training.neural_ratio:
            return False
        if not done:
            return not len(self.losses.classes)  # added logits are still untrained
        return done > round(training.neural_delay * training.steps)

    def keep_best(self) -> None:
        if self.best:
            self.losses.network.load_state_dict(self.best)

    def as_record(self) -> dict[str, Any]:
        """Plain data, for the network's `alignment` and for checkpoints."""
        images = sum(len(each.rows) for each in self.held)
        return {"images": images, "steps": self.steps, "cka": self.scores, "kept": self.best_step}

    def restore(self, record: dict[str, Any], best: dict[str, Tensor]) -> None:
        self.steps, self.scores, self.best_step = record["steps"], record["cka"], record["kept"]
        self.best = best
