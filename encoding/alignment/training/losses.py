"""The three losses of joint training: neural similarity, the recordings' labels, the base task."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.backend import Tensor, as_input, copied, evaluating, nn, torch
from encoding.alignment.networks.hub.vision import HubNetwork
from encoding.alignment.networks.layers import OUTPUT, LayerReader
from encoding.alignment.similarity.cka.measure import cka_value
from encoding.alignment.training.augmentation import jitter
from encoding.alignment.training.base import ImageBatch, check_classes
from encoding.alignment.training.data import Population, batch_at
from encoding.alignment.training.settings import Training
from streams.errors import InputError

# log(1 - CKA) has no floor, and rounding can take CKA to 1.
_LEAST_GAP = 1e-6
_MOST_SILENT_BATCHES = 10


class Losses(nn.Module):
    """Holds all that is trained: a copy of the network, and the head of the labels if separate."""

    def __init__(
        self,
        network: nn.Module,
        layer: str,
        recordings: Sequence[Population],
        training: Training,
        device: "torch.device",
        distils: bool,
        classes: NDArray[Any],
    ) -> None:
        super().__init__()
        self.layer, self.recordings, self.training_settings = layer, recordings, training
        self.device, self.network = device, _working_copy(network, device)
        # Weights that the user froze stay so, unless all are, as in a network kept for inference.
        if not any(each.requires_grad for each in network.parameters()):
            for each in self.network.parameters():
                each.requires_grad_(each.is_floating_point())
        self.teacher, self.silent_batches = None, 0
        if distils:
            self.teacher = LayerReader(_working_copy(network, device), OUTPUT)
        self.neural, self.both = (LayerReader(self.network, n) for n in (layer, [layer, OUTPUT]))
        self.whole = LayerReader(self.network, OUTPUT)
        example = as_input(recordings[0].images[:2], device)
        with torch.no_grad():
            found = self.both(example)
        self.outputs = found[OUTPUT][0].numel()
        self.start = [
            value
            for each in found.values()
            for value in each.flatten()[:: 1 + each.numel() // 100].tolist()
        ]
        """Some activations before any training, which show a change in the network's code."""
        self.classes = classes
        self.head: nn.Linear | None = None
        if len(classes) and not _add_logits(self.network, example, classes.tolist()):
            self.head = nn.Linear(self.outputs, len(self.classes)).to(device)
        if training.frozen is not None:
            for parameter in self._feeding(training.frozen, example):
                parameter.requires_grad_(False)
        if not self._feeding(layer, example):
            raise InputError(
                f"no weight that can be trained comes before the layer {layer!r}; choose a later "
                "layer, or freeze less"
            )
        if training.batch_statistics:
            for module in self.network.modules():
                own = list(module.parameters(recurse=False))
                module.training = not own or any(each.requires_grad for each in own)

    def _feeding(self, layer: str, example: Tensor) -> list[nn.Parameter]:
        """The weights, of those still trained, on which a layer depends."""
        trained = [each for each in self.network.parameters() if each.requires_grad]
        total = LayerReader(self.network, layer)(example)[layer].sum()
        if not total.requires_grad:
            return []
        gradients = torch.autograd.grad(total, trained, allow_unused=True)
        return [each for each, g in zip(trained, gradients, strict=True) if g is not None]

    def recorded(self, step: int, precision: Any) -> Iterator[tuple[str, Tensor, float]]:
        """Each loss of this step's recorded images: its name, itself, and the figure to keep."""
        training = self.training_settings
        lengths = [len(each.rows) for each in self.recordings]
        index, rows = batch_at(step, lengths, training.batch, (training.seed, 1))
        recording, rng = self.recordings[index], np.random.default_rng([training.seed, 4, step])
        begun = step >= round(training.neural_delay * training.steps)
        neural = rng.random() < training.neural_ratio and begun
        labels = recording.labels if len(self.classes) else None
        responses = recording.responses[rows]
        # A sparse unit may be silent for a whole batch, and then CKA has no value.
        neural = neural and int((responses != np.median(responses, axis=0)).any(axis=1).sum()) > 2
        if not neural and labels is None:
            return
        images = as_input(recording.images[recording.rows[rows]], self.device)
        images = jitter(images, training, rng)
        with precision:
            found = (self.neural if labels is None else self.both)(images)
        if neural:
            target = torch.tensor(responses, device=self.device)
            similarity = cka_value(found[self.layer].float(), target, training.debiased)
            # A sparse layer may be silent for a batch too, but not at the start or for long.
            silent = bool(step and similarity.isnan() and found[self.layer].isfinite().all())
            self.silent_batches = self.silent_batches + 1 if silent else 0
            if not 0 < self.silent_batches <= _MOST_SILENT_BATCHES:
                yield "cka", torch.log((1 - similarity).clamp(min=_LEAST_GAP)), similarity.item()
        if labels is not None:
            outputs = found[OUTPUT].float().flatten(1)
            logits = outputs[:, self.outputs :] if self.head is None else self.head(outputs)
            wanted = np.searchsorted(self.classes, labels[rows].astype(self.classes.dtype))
            loss = nn.functional.cross_entropy(logits, torch.tensor(wanted, device=self.device))
            yield "labels", loss, loss.item()

    def base(self, batch: ImageBatch, precision: Any) -> Iterator[tuple[str, Tensor, float]]:
        """Cross-entropy, or the share of the starting network's output variance that is lost."""
        images, classes = batch
        # The teacher uses its stored statistics. A batch's own would differ even at the start.
        with precision, evaluating(self.network) if classes is None else nullcontext():
            outputs = self.whole(images.clone())[OUTPUT].float().flatten(1)
        outputs = outputs[:, : self.outputs] if len(self.classes) else outputs
        if classes is not None:
            check_classes(classes.cpu().numpy(), self.outputs)
            loss = nn.functional.cross_entropy(outputs, classes.long())
        else:
            assert self.teacher is not None
            with precision, torch.no_grad():
                wanted = self.teacher(images)[OUTPUT].float().flatten(1)
            # The floor is for batches of near copies, and networks that barely respond.
            spread = wanted.var(dim=0).mean() + 0.01 * wanted.square().mean() + 1e-12
            loss = (outputs - wanted).square().mean() / spread
        yield "base", self.training_settings.base_weight * loss, loss.item()


def _working_copy(network: nn.Module, device: "torch.device") -> nn.Module:
    return copied(network).to(device, torch.float32).eval()


def _add_logits(network: nn.Module, example: Tensor, classes: list[Any]) -> bool:
    """Give the last linear layer a logit for each class, if that is what the network returns."""
    linear = {name: m for name, m in network.named_modules() if name and type(m) is nn.Linear}
    if not linear:
        return False
    name, last = linear.popitem()
    with torch.no_grad():
        try:
            found = LayerReader(network, [name, OUTPUT])(example)
        except InputError:  # it runs never, or several times
            return False
        if found[name].ndim != 2 or not torch.equal(found[name], found[OUTPUT]):
            return False
        bound = 1 / math.sqrt(last.in_features)
        for key, old in list(last.named_parameters()):
            new = torch.empty(len(classes), *old.shape[1:]).uniform_(-bound, bound).to(old)
            setattr(last, key, nn.Parameter(torch.cat([old, new])))
    last.out_features += len(classes)
    if isinstance(network, HubNetwork):
        network.name_new_classes(classes)
    return True
