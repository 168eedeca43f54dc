"""How well trials' responses are predicted at each time after onset."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from encoding.results import Maps, Quantities, Quantity, Result
from encoding.scores import Scores
from streams.channels import Channels, Columns
from streams.errors import InputError
from streams.matrices import Values

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class ScoresOverTime(Result):
    """Held-out `r` and `r2`, (times, units), at `times` in seconds from onset.

    `r2_by_space` has each feature space's part of `r2`. The maps are of each unit's best time, so
    its `peak_r2` is a little too high.
    """

    times: Values
    r: Values
    r2: Values
    channels: Channels
    r2_by_space: dict[str, Values] = field(default_factory=dict)

    quantities: ClassVar[Quantities] = {
        "peak_r2": Quantity("held-out R² at the best time", scale="accuracy"),
        "peak_time": Quantity("best time", "s"),
    }

    @property
    def maps(self) -> Maps:
        peak, best = np.fmax.reduce(self.r2), np.nan_to_num(self.r2, nan=-np.inf).argmax(axis=0)
        return {"peak_r2": peak, "peak_time": np.where(peak > 0, self.times[best], np.nan)}

    def __repr__(self) -> str:
        return f"ScoresOverTime({len(self.times)} times, {len(self.channels):,} units)"

    def plot(self) -> "Figure":
        """The mean R² of all features and of each space, above each unit's own."""
        from encoding.figures import PLAIN_TEXT, StandaloneFigure

        figure = StandaloneFigure(figsize=(6.4, 5.6), layout="constrained")
        above, below = figure.subplots(2, sharex=True)
        series = [("all features", self.r2), *self.r2_by_space.items()]
        lines = [above.plot(self.times, _mean(values))[0] for _, values in series]
        lines[0].set_color("black")
        for text in above.legend(lines, [name for name, _ in series], frameon=False).get_texts():
            text.update(PLAIN_TEXT)
        above.axhline(0, color="0.6", linewidth=0.8)
        above.set_ylabel("held-out R², mean of units")
        order = np.argsort(np.nan_to_num(self.maps["peak_r2"], nan=-np.inf))
        image = below.pcolormesh(self.times, np.arange(len(order)), self.r2[:, order].T)
        image.set_clim(0, max(1e-3, np.nan_to_num(self.r2).max()))
        figure.colorbar(image, ax=below, label="held-out R²")
        below.set(xlabel="time from onset (s)", ylabel="units, by their best R²", yticks=[])
        return figure


def _mean(values: Values) -> Values:
    count = np.isfinite(values).sum(axis=1)
    return np.asarray(np.nansum(values, axis=1) / np.where(count, count, np.nan))


def is_by_time(channels: Channels) -> bool:
    """Whether there is a channel for each unit at each time after onset."""
    return {"unit", "time", "width"} <= channels.describe().keys()


def scores_over_time(scores: Scores) -> ScoresOverTime:
    """The scores or the cross-validation of `trials.run(..., width=)`, by time and unit."""
    if not isinstance(scores, Scores) or not is_by_time(scores.channels):
        raise InputError(
            "give the scores of runs with a channel for each time after onset, as "
            "trials.run(stimulus, first, last, width=0.02) makes them"
        )
    described = scores.channels.describe()
    times = np.unique(described["time"])
    shape = (len(times), -1)
    units = Columns.of(name=described["unit"].reshape(shape)[0])
    parts = {name: values.reshape(shape) for name, values in scores.r2_by_space.items()}
    return ScoresOverTime(times, scores.r.reshape(shape), scores.r2.reshape(shape), units, parts)
