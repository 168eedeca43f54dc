"""A model's output nonlinearity, to read and to draw."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from encoding.results import Quantities, Result, titled
from streams.channels import Channels
from streams.matrices import Flags, Values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN, _ACROSS = 16, 4


@dataclass(frozen=True, eq=False)
class Nonlinearity(Result):
    """Each channel's rising curve, from the regressor's prediction to the model's.

    Attributes
    ----------
    inputs, outputs : (channels, knots)
        In the response's cleaned units. The curve is straight between them, and beyond.
    bent : (channels,)
        False where no curve beat a line on held-out samples, so that the prediction is unchanged.
    change : (channels,)
        The root mean square of what the curve adds at its knots, over that of their spread.
    """

    inputs: Values
    outputs: Values
    bent: Flags
    channels: Channels

    quantities: ClassVar[Quantities] = titled(change="change by the output nonlinearity")

    @property
    def change(self) -> Values:
        added = np.sqrt(np.mean((self.outputs - self.inputs) ** 2, axis=1))
        return np.asarray(self.bent * added / self.inputs.std(axis=1))

    def __repr__(self) -> str:
        return f"Nonlinearity(bent for {self.bent.sum():,} of {len(self.bent):,} channels)"

    def plot(self, channels: Any = None) -> "Figure":
        """The curves of the `channels` at these positions. By default the 16 most changed."""
        from encoding.figures import StandaloneFigure

        if channels is None:
            channels = np.sort(np.argsort(-self.change, kind="stable")[:_MOST_DRAWN])
        chosen = np.atleast_1d(np.arange(len(self.bent))[channels])
        across, down = min(_ACROSS, len(chosen)), -(-len(chosen) // _ACROSS)
        figure = StandaloneFigure(
            figsize=(max(4, 2.2 * across), 1.2 + 1.8 * down), layout="constrained"
        )
        grid: Any = figure.subplots(down, across, squeeze=False)
        for axes, channel in zip(grid.flat, chosen, strict=False):
            axes.plot(self.inputs[channel], self.inputs[channel], color="0.75", linewidth=0.8)
            axes.plot(self.inputs[channel], self.outputs[channel], ".-")
            axes.set_title(f"channel {channel}", size=9)
            axes.spines[["top", "right"]].set_visible(False)
        for axes in grid.flat[len(chosen) :]:
            axes.set_visible(False)
        figure.suptitle(f"Output nonlinearity: {len(chosen):,} of {len(self.bent):,} channels")
        figure.supxlabel("the regressor's prediction", size=10)
        figure.supylabel("the model's prediction", size=10)
        return figure
