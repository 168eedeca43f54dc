"""Opening a saved decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from decoding.backward.live import LiveDecoder
from decoding.backward.model import BackwardModel
from decoding.categories.decoder import CategoryDecoder
from decoding.classification.classifier import Classifier
from decoding.decoder import Decoder
from decoding.linear_gaussian import LinearGaussian
from decoding.responses import fitted
from decoding.saving import FORMAT, MODEL, STATE
from encoding.loading import load, own_classes, restored_space
from streams.errors import InputError
from streams.storage.archive import load_archive
from streams.storage.files import PathLike, existing


def load_decoder(
    path: PathLike,
    *,
    features: Mapping[str, Any] | None = None,
    regressor: Any = None,
    classes: Sequence[type] = (),
) -> Any:
    """Open what a decoder's `save` wrote, as the class that it was. No code from it is run.

    The settings give back code or moved files, as in `load`. A backward model has one
    feature space, so any name will do.
    """
    folder = existing(path, "decoder")
    if not (folder / STATE).is_dir():
        raise InputError(f"{path} is not a saved decoder; a model is opened with `load`")
    state = load_archive(folder / STATE, *FORMAT, own_classes(*(features or {}).values(), *classes))
    if features and isinstance(state, BackwardModel):
        return _with_features(state, list(features.values()), path)
    if isinstance(state, BackwardModel | CategoryDecoder | Classifier | LiveDecoder):
        return state
    model = load(folder / MODEL, features=features, regressor=regressor, classes=classes)
    calibration, priors = state if isinstance(state, tuple) else (state, None)
    decoder = Decoder(model, len(calibration.channels))
    decoder._calibration = calibration
    if priors is None:
        return decoder
    return LinearGaussian(decoder, max(len(prior.persistence) for prior in priors))._with(priors)


def _with_features(decoder: BackwardModel, given: list[Any], path: PathLike) -> BackwardModel:
    if len(given) > 1:
        raise InputError(f"{path} decodes one feature space, {decoder.features!r}; give only that")
    state = fitted(decoder.state, decoder)
    space = restored_space(state.targets.features, given[0], f"{path}: the feature space")
    state = replace(state, targets=replace(state.targets, features=space))
    return replace(decoder, features=space, state=state)
