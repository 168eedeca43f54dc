"""The linear probe: logistic regression on a layer, joined to the network so gradients pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from encoding.alignment.networks.backend import Tensor, nn, require_module, torch
from encoding.alignment.networks.images import image_hashes, image_stream
from encoding.alignment.networks.inference import activations
from encoding.alignment.networks.labels import as_texts, checked_labels
from encoding.alignment.networks.layers import LayerReader, main_layers
from streams.compute.devices import Device
from streams.errors import InputError, listed

BRAIN_SCORE_C = 0.001


class Probe(nn.Module):
    """A torch module from NCHW images in [0, 1] to one logit for each of `classes`.

    It shares `network` with the caller, and so must be fitted again if that is trained further.
    """

    mean: Tensor
    weight: Tensor
    bias: Tensor
    fitted_on: frozenset[str] = frozenset()
    """The hashes of its images."""

    def __init__(
        self, network: nn.Module, layer: str, features: NDArray[Any], labels: Any, C: float
    ) -> None:
        super().__init__()
        self.network, self.layer, self._reader = network, layer, LayerReader(network, layer)
        labels = checked_labels(labels, len(features))
        self.classes, first, numbers = np.unique(labels, return_index=True, return_inverse=True)
        if len(first) < 2:
            raise InputError(f"a probe needs two categories or more, not only {labels[0]!r}")
        if not 0 < C < np.inf:
            raise InputError(f"C is the inverse of a penalty, and must be above 0, not {C!r}")
        if not np.isfinite(features).all():
            raise InputError(f"the layer {layer!r} gives NaN or infinite values; check the weights")
        scaler = StandardScaler()
        standard = scaler.fit_transform(features.astype(np.float64))
        # scikit-learn fits two classes by one vector: the multinomial's two, less each other.
        shares = np.array([[-0.5], [0.5]]) if len(first) == 2 else np.eye(len(first))
        # Under a penalty this strong, unweighted intercepts would name the commonest class always.
        fit = LogisticRegression(
            C=2 * C if len(first) == 2 else C, class_weight="balanced", solver="newton-cg", tol=1e-6
        ).fit(standard, numbers)
        weight, bias = shares @ fit.coef_ / scaler.scale_, shares @ fit.intercept_
        place = next(network.parameters(), torch.empty(0)).device
        for name, values in (("mean", scaler.mean_), ("weight", weight), ("bias", bias)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32, device=place))

    def forward(self, images: Tensor) -> Tensor:
        return self._logits(self._reader(images)[self.layer].reshape(len(images), -1))

    def _logits(self, features: Tensor) -> Tensor:
        if features.shape[1] != len(self.mean):
            raise InputError(
                f"the probe was fitted on {len(self.mean)} values of {self.layer!r}, but these "
                f"images give {features.shape[1]}; give images of the size that it was fitted on"
            )
        return (features - self.mean) @ self.weight.T + self.bias

    def numbers(self, labels: Any) -> NDArray[np.intp]:
        """Each label's place in `classes`."""
        places = {name: at for at, name in enumerate(as_texts(self.classes).tolist())}
        texts = as_texts(labels).tolist()
        if unknown := sorted(set(texts) - set(places)):
            raise InputError(
                f"the probe was fitted on no image of {listed(unknown, 5)}; add some, or drop "
                "those test images"
            )
        return np.array([places[text] for text in texts])

    def predict_proba(self, images: Any, **options: Any) -> NDArray[np.float64]:
        """(images, classes). `options` are those of `activations`."""
        return proba_of_features(self, activations(self.network, self.layer, images, **options))

    def predict(self, images: Any, **options: Any) -> NDArray[Any]:
        """The likeliest label of each image."""
        return np.asarray(self.classes[self.predict_proba(images, **options).argmax(axis=1)])


def proba_of_features(probe: Probe, features: NDArray[Any]) -> NDArray[np.float64]:
    """(images, classes), from the layer's activations."""
    logits = probe._logits(torch.tensor(features).to(probe.mean)).cpu().numpy()
    return np.asarray(softmax(logits.astype(np.float64), axis=1))


def fit_probe(
    network: nn.Module,
    images: Any,
    labels: Any,
    *,
    layer: str | None = None,
    C: float = BRAIN_SCORE_C,
    device: str | Device = "auto",
    batch_size: int | None = None,
) -> Probe:
    """Fit multinomial logistic regression to a layer's standardised activations.

    Parameters
    ----------
    images : (images, rows, columns[, 3])
        uint8, or floats from 0 to 1.
    labels : (images,)
        Numbers or text. Each category weighs the same, however many images it has.
    layer
        By default, the final average pooling.
    C
        The inverse of the L2 penalty, as in scikit-learn. The default is Brain-Score's.
    """
    stream, layer = image_stream(images), layer or final_pooling(network)
    checked_labels(labels, len(stream))
    options: dict[str, Any] = {"shared_images": True, "device": device, "batch_size": batch_size}
    probe = Probe(network, layer, activations(network, layer, stream, **options), labels, C)
    probe.fitted_on = frozenset(image_hashes(stream))
    return probe


def final_pooling(network: nn.Module) -> str:
    """The name of the average pooling that no convolution follows."""
    require_module(network)
    for name, module in reversed(list(network.named_modules())):
        if isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveAvgPool1d | nn.AvgPool2d):
            return str(name)
        if isinstance(module, nn.Conv2d):
            break
    raise InputError(
        "the network ends in no average pooling, so name the layer for the probe to read; its main "
        f"ones are {main_layers(network)}, and 'output' is what it returns"
    )
