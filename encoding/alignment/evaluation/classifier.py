"""What an attack needs of a network: its verdict on each image, and the way to an error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.evaluation.probe import Probe
from encoding.alignment.networks.backend import Tensor, nn, torch
from encoding.alignment.networks.layers import OUTPUT, LayerReader
from encoding.alignment.similarity.patterns import detached
from streams.errors import InputError


class LabelledNetwork:
    """A network's logits, beside the right answer for each image."""

    def __init__(
        self, network: nn.Module, labels: Any, count: int, classes: Sequence[int] | None
    ) -> None:
        self.reader = LayerReader(network, OUTPUT)
        self.classes = None if classes is None else list(classes)
        if classes is not None and isinstance(network, Probe):
            raise InputError(
                "classes= is for a network's own head; fit a probe on those categories"
            )
        labels = detached(labels)
        if np.shape(labels) != (count,):
            raise InputError(f"{count} images need one label each, not {np.shape(labels)}")
        self.truth = np.asarray(network.numbers(labels) if isinstance(network, Probe) else labels)
        if self.truth.dtype.kind not in "iu" or self.truth.min() < 0:
            raise InputError(
                "labels must be the numbers of the network's outputs, from 0; for other "
                "categories, attack the network that fit_probe returns"
            )

    def _outputs(self, images: Tensor, numbers: NDArray[Any]) -> tuple[Tensor, Tensor]:
        logits = self.reader(images)[OUTPUT].reshape(len(images), -1)
        if self.classes is not None:
            if not all(0 <= each < logits.shape[1] for each in self.classes):
                raise InputError(f"classes must be among the network's {logits.shape[1]} outputs")
            logits = logits[:, self.classes]
        if max(1, self.truth.max()) >= logits.shape[1]:
            raise InputError(
                f"the labels reach {self.truth.max()}, but there are {logits.shape[1]} logits; "
                "give one logit a class, and count from 0"
            )
        if not logits.isfinite().all():
            raise InputError("the network's outputs are NaN or infinite; check its weights")
        return logits, torch.as_tensor(self.truth[numbers].astype(np.int64), device=images.device)

    def correct(self, images: Tensor, numbers: NDArray[Any]) -> NDArray[np.bool_]:
        with torch.no_grad():
            logits, truth = self._outputs(images, numbers)
        return (logits.argmax(dim=1) == truth).cpu().numpy()

    def gradient(self, images: Tensor, numbers: NDArray[Any]) -> Tensor:
        gradient, logits = self._gradient(images, numbers)
        if not gradient.any():
            # A network may be silent for some images, or for all. It masks its gradient if other
            # images give other outputs, and still no gradient.
            for other in (1 - images, torch.zeros_like(images), torch.ones_like(images)):
                slope, outputs = self._gradient(other, numbers)
                if slope.any():
                    return gradient
                logits = torch.cat([logits, outputs])
            if (logits != logits[:1]).any():
                raise InputError(
                    "the gradient at the images is zero, so the attack would prove nothing; take "
                    "any rounding, threshold or final softmax out of the network"
                )
        return gradient

    def _gradient(self, images: Tensor, numbers: NDArray[Any]) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            # The network gets a copy, which it may normalise in place.
            logits, truth = self._outputs(images.clone(), numbers)
            # The log odds of an error point where the cross-entropy does, but do not round to
            # zero for a confident network, which would then pass for a robust one.
            others = logits.scatter(1, truth[:, None], -torch.inf).logsumexp(dim=1)
            odds = (others - logits.gather(1, truth[:, None])[:, 0]).sum()
            gradient = None
            if odds.requires_grad:
                (gradient,) = torch.autograd.grad(odds, images, allow_unused=True)
        if gradient is None or not gradient.isfinite().all():
            raise InputError(
                "no finite gradient reaches the images, so the attack would prove nothing; take "
                "any no_grad or detach out of the network"
            )
        return gradient, logits.detach()
