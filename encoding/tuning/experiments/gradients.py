"""The slope of a channel's response at each pixel, where a network can give it exactly."""

from collections.abc import Callable

import numpy as np

from encoding.features.network.space import Network
from encoding.tuning.experiments.rig import Rig, pictured_spaces
from encoding.tuning.probes.stimuli import Picture

Gradient = Callable[[Picture], Picture | None]


def backpropagated(rig: Rig) -> Gradient:
    """Up to a factor. It gives None unless only networks see the picture, through weights."""
    model, parts = rig.model.without_nonlinearity(), []  # a rising curve keeps the direction
    if not model.solution.is_linear:
        return lambda picture: None
    for name in pictured_spaces(model):
        space = model.design.spaces[name]
        if not isinstance(space.features, Network):
            return lambda picture: None
        weights = model.weights(name, channels=[rig.channel], device=rig.device).values[..., 0]
        # The picture has been on for `delay` samples, so longer lags still see the blank screen.
        seen = np.array(space.band.lags) <= max(rig.delay, space.band.first)
        parts.append((space.features, weights[seen].sum(axis=0)))

    def gradient(picture: Picture) -> Picture | None:
        frame = rig.screen.frame(picture)
        slopes = [network.gradient(frame, own, rig.device) for network, own in parts]
        known = [slope.reshape(rig.screen.shape) for slope in slopes if slope is not None]
        return np.asarray(sum(known)) if len(known) == len(slopes) else None

    return gradient
