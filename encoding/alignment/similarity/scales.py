"""The scales on which a population's responses are compared, in training and in reports."""

from typing import Literal, get_args

import numpy as np

from streams.errors import InputError, listed
from streams.matrices import Values

Scale = Literal["balanced", "standardized", "raw"]


def check_scale(scale: str) -> None:
    if scale not in get_args(Scale):
        raise InputError(f"responses must be one of {listed(get_args(Scale))}, not {scale!r}")


def on_scale(responses: Values, scale: Scale) -> Values:
    """(images, units), centred. Raw ones share one factor, and standardized ones are z-scores.

    Balanced ones are z-scores whose components of variance v are scaled by 1/√(v + 1). CKA weighs
    a component by its variance squared, so that two or three would otherwise be all that a network
    learns.
    """
    values = responses - responses.mean(axis=0)
    varies = np.ptp(responses, axis=0) > 0
    values /= np.where(varies, values.std() if scale == "raw" else values.std(axis=0), np.inf)
    if scale == "balanced":
        left, spread, _ = np.linalg.svd(values, full_matrices=False)
        values = left * spread / np.sqrt(spread**2 / len(values) + 1)
    return np.asarray(values)
