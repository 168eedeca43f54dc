"""The regressor of an Encoder that is given none."""

from collections.abc import Collection

from encoding.features.base import FeatureSpace
from encoding.solvers.contract import Regressor
from encoding.solvers.readout.engine import GaussianReadout
from encoding.solvers.ridge.engine import Ridge


def usual_regressor(spaces: Collection[FeatureSpace]) -> Regressor:
    """Ridge or banded ridge, through each channel's own field if a space leaves that open."""
    if any(space.needs_readout for space in spaces):
        return GaussianReadout()
    return Ridge.usual(len(spaces))
