"""Opening a saved decoder."""

import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import encoding.features
from decoding.backward import BackwardModel
from decoding.classifier import Classifier
from decoding.decoder import Decoder
from decoding.gaussian import GaussianPrior, LinearGaussian
from decoding.live import LiveDecoder
from decoding.saving import FORMAT, MODEL, STATE
from encoding.loading import load
from streams.archive import load_archive
from streams.errors import InputError
from streams.files import PathLike, existing


def load_decoder(
    path: PathLike, *, features: Mapping[str, Callable[..., Any]] | None = None
) -> Any:
    """Open what a decoder's `save` wrote, as the class that it was. No code from it is run.

    `features` gives an encoding model its functions again, as in `load`.
    """
    folder = existing(path, "decoder")
    if not (folder / STATE).is_dir():
        raise InputError(f"{path} is not a saved decoder; a model is opened with `load`")
    # Importing a class is what lets it be read back.
    import_module("streams.geometry")
    for module in pkgutil.iter_modules(encoding.features.__path__, "encoding.features."):
        import_module(module.name)
    state = load_archive(folder / STATE, *FORMAT)
    if isinstance(state, BackwardModel | Classifier | LiveDecoder):
        return state
    model = load(folder / MODEL, features=features)
    if isinstance(state, tuple):
        priors: list[GaussianPrior] = state[1]
        return LinearGaussian.restored(Decoder.restored(model, state[0]), priors)
    return Decoder.restored(model, state)
