"""White-box attacks by projected gradient descent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.evaluation.classifier import LabelledNetwork
from encoding.alignment.networks.backend import Tensor, nn, torch
from encoding.alignment.networks.images import image_stream
from encoding.alignment.networks.inference import batches, running
from streams.compute.devices import Device
from streams.errors import InputError

Norm = Literal["linf", "l2"]

_CURVES = {"linf": [2**k / 32640 for k in range(10)], "l2": [2.0**k for k in range(-8, 2)]}


@dataclass(frozen=True)
class PGD:
    """An untargeted attack. The defaults are those of Dapello et al. (2023).

    Each step moves `step` × `epsilon` up the gradient of the cross-entropy (along its sign, under
    "linf"), and goes back within `epsilon` of the image and within [0, 1].

    Attributes
    ----------
    epsilon
        The largest change, for pixels from 0 to 1: of any value ("linf"), or the length of all
        of an image's changes ("l2").
    random_start
        Begin at a random corner, `epsilon` from the image. It depends on `seed` and the image's
        number alone, so batches change nothing.
    """

    epsilon: float = 1 / 1020
    norm: Norm = "linf"
    steps: int = 5
    step: float = 0.25
    random_start: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.norm not in _CURVES:
            raise InputError(f'norm must be "linf" or "l2", not {self.norm!r}')
        largest = 1 if self.norm == "linf" else np.inf
        if not isinstance(self.epsilon, Real) or not 0 <= self.epsilon < largest:
            raise InputError(
                f"epsilon is a change of pixels that run from 0 to 1, such as 1 / 255, not "
                f"{self.epsilon!r}"
            )
        if not isinstance(self.steps, Integral) or self.steps < 1 or not 0 < self.step < np.inf:
            raise InputError(f"steps and step must be above 0, not {self.steps} and {self.step}")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise InputError(f"seed must be a whole number from 0, not {self.seed!r}")
        for name, kind in (("epsilon", float), ("step", float), ("steps", int), ("seed", int)):
            object.__setattr__(self, name, kind(getattr(self, name)))

    @classmethod
    def curve(
        cls, norm: Norm = "linf", epsilons: Iterable[float] | None = None, steps: int = 64
    ) -> list["PGD"]:
        """The attacks of a strength curve, which start from the image itself.

        By default ε doubles from 1/32640 to 4/255 ("linf") or from 1/256 to 2 ("l2").
        """
        strengths = _CURVES.get(norm, [0]) if epsilons is None else epsilons
        return [cls(epsilon, norm, steps, random_start=False) for epsilon in strengths]

    @property
    def name(self) -> str:
        start = "random start" if self.random_start else "from the image"
        step = "" if self.step == PGD.step else f", step {self.step:g}"
        seed = f", seed {self.seed}" if self.seed else ""
        share = Fraction(self.epsilon).limit_denominator(10**5)
        exact = float(share) == self.epsilon and share.denominator % 255 == 0  # in grey levels
        epsilon = str(share) if exact else f"{self.epsilon:.6g}"
        return f"{self.norm} {epsilon}, {self.steps} steps, {start}{step}{seed}"

    def attack(
        self,
        network: nn.Module,
        images: Any,
        labels: Any,
        *,
        classes: Sequence[int] | None = None,
        device: str | Device = "auto",
        batch_size: int | None = None,
    ) -> NDArray[np.float32]:
        """The attacked images, as (images, rows, columns, 3) from 0 to 1.

        The arguments are those of `adversarial_accuracy`.
        """
        stream = image_stream(images)
        attacked = np.empty((*stream.shape[:3], 3), np.float32)
        with running(network, device) as (module, place):
            classifier = LabelledNetwork(module, labels, len(stream), classes)
            for rows, batch in batches(stream, place, batch_size):
                numbers = np.arange(len(stream))[rows]
                moved = climb(self, classifier, batch, numbers)
                attacked[rows] = moved.permute(0, 2, 3, 1).cpu().numpy()
        return attacked


def _direction(attack: PGD, gradient: Tensor) -> Tensor:
    if attack.norm == "linf":
        return gradient.sign()
    return (gradient.double() / _lengths(gradient.double())).float()


def climb(
    attack: PGD, classifier: LabelledNetwork, images: Tensor, numbers: NDArray[Any]
) -> Tensor:
    """A batch after the attack. `numbers` are its images' places among all that are tested."""
    moved = images
    if attack.random_start:
        generators = (np.random.default_rng([attack.seed, number]) for number in numbers)
        signs = [2 * rng.integers(2, size=images.shape[1:], dtype="i1") - 1 for rng in generators]
        corner = _direction(attack, torch.from_numpy(np.stack(signs)).to(images))
        moved = (images + attack.epsilon * corner).clamp(0, 1)
    for _ in range(attack.steps):
        direction = _direction(attack, classifier.gradient(moved, numbers))
        change = (moved + attack.step * attack.epsilon * direction).clamp(0, 1) - images
        if attack.norm == "linf":
            change = change.clamp(-attack.epsilon, attack.epsilon)
        else:
            change = change * (attack.epsilon / _lengths(change)).clamp(max=1)
        moved = (images + change).clamp(0, 1)
    return moved


PAPER_ATTACK = PGD()


def _lengths(images: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return lengths.clamp(min=torch.finfo(images.dtype).tiny)


def as_attacks(attacks: PGD | Iterable[PGD] | None) -> tuple[PGD, ...]:
    """One attack or several, each once."""
    if attacks is None:
        return ()
    listed = tuple(attacks) if isinstance(attacks, Iterable) else (attacks,)
    if not all(isinstance(attack, PGD) for attack in listed):
        raise InputError(f"attacks must be PGD(...) or a list of them, not {attacks!r}")
    return tuple(dict.fromkeys(listed))
