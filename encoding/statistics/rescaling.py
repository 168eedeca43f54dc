"""Goodness of fit by time rescaling.

Measured in expected spikes, the intervals between a unit's spikes are exponential if its model is
right. Binned spikes are first put at random places within their bins, as the model's noise implies,
so the test is exact for bins of any length.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoding.counts import Counted
from encoding.results import Quantities, Quantity, Result, given_in_words, standard
from encoding.scores import scoring_on
from encoding.statistics.held_out import HeldOutPairs, Predictor, Runs, q_values
from streams.channels import Channels
from streams.compute.devices import Device
from streams.compute.spool import spooled
from streams.errors import check_count
from streams.matrices import Values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BINS, _MOST_DRAWN = 1000, 12


@dataclass(frozen=True, eq=False)
class TimeRescaling(Result):
    """How far each unit's rescaled intervals are from the exponential distribution.

    Attributes
    ----------
    ks : The Kolmogorov-Smirnov distance.
    p, q : Small where the model is wrong. `q` is the false discovery rate.
    n_spikes : How many were rescaled.
    curves : (1001, channels): the share of intervals below each thousandth of the distribution.
    given : What the model predicted from, in words.
    """

    ks: Values
    p: Values
    q: Values
    n_spikes: NDArray[np.intp]
    curves: Values
    channels: Channels
    given: str

    quantities: ClassVar[Quantities] = {
        "ks": Quantity("KS distance of rescaled intervals"),
        **standard("p", "q"),
        "n_spikes": Quantity("spikes"),
    }

    def __repr__(self) -> str:
        return (
            f"TimeRescaling({np.sum(self.q <= 0.05):,} of {np.isfinite(self.p).sum():,} channels "
            f"depart from the model at q ≤ 0.05; given {self.given})"
        )

    def plot(self, channels: Any = None) -> "Figure":
        """Each unit's departure from the model, with the band that holds 95% of right models.

        `channels` are positions. By default they are the twelve with the most spikes.
        """
        from scipy.stats import kstwo

        from encoding.figures import PLAIN_TEXT, StandaloneFigure

        if channels is None:
            channels = np.sort(np.argsort(-self.n_spikes, kind="stable")[:_MOST_DRAWN])
        chosen = np.atleast_1d(np.arange(len(self.channels))[channels])
        names = self.channels.describe().get("name", np.arange(len(self.channels)))
        columns = min(len(chosen), 4)
        rows = -(-len(chosen) // columns)
        figure = StandaloneFigure(
            figsize=(1.6 + 2.3 * columns, 0.9 + 1.8 * rows), layout="constrained"
        )
        quantiles = np.linspace(0, 1, _BINS + 1)
        for at, channel in enumerate(chosen, 1):
            axes, count = figure.add_subplot(rows, columns, at), int(self.n_spikes[channel])
            if count:
                band = kstwo.isf(0.05, count)
                axes.axhspan(-band, band, color="0.9")
            axes.axhline(0, color="0.6", linewidth=0.8)
            colour = "tab:red" if self.q[channel] <= 0.05 else "tab:blue"
            axes.plot(quantiles, self.curves[:, channel] - quantiles, color=colour, linewidth=1.2)
            axes.set_xlim(0, 1)
            axes.set_title(f"unit {names[channel]}, {count:,} spikes", fontsize=9, **PLAIN_TEXT)
            axes.tick_params(labelsize=8)
        figure.suptitle(f"Time rescaling, given {self.given}", fontsize=10)
        figure.supxlabel("quantile of the model's intervals (red: q ≤ 0.05)", fontsize=10)
        figure.supylabel("measured less\nexpected share", fontsize=10)
        return figure


@spooled
def time_rescaling(
    model: Predictor,
    runs: Runs = None,
    *,
    history: bool = True,
    seed: int = 0,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> TimeRescaling:
    """Whether a model of counts accounts for the intervals between held-out spikes.

    Parameters
    ----------
    model : Model, the result of `cross_validate`, or expected counts for each run
    history : bool
        Whether a model with spike history is given the measured spikes before each bin.
    seed : int
        For the spikes' places within their bins.
    """
    from scipy.stats import kstwo

    check_count("seed", seed, 0)
    with scoring_on(device, memory) as chosen:
        held = HeldOutPairs.of(
            model, runs, chosen, memory, metric="log_likelihood", history=history
        )
        assert held.counted is not None
        # Not the numbers of `simulate` with the same seed, which would be tied to its spikes.
        tallies = _rescaled(held.counted, np.random.default_rng([seed, _BINS]))
    spikes = tallies.sum(axis=0)
    curves = np.pad(tallies, ((1, 0), (0, 0))).cumsum(axis=0) / np.where(spikes, spikes, np.nan)
    ks = np.abs(curves - np.linspace(0, 1, _BINS + 1)[:, None]).max(axis=0)
    p = np.maximum(kstwo.sf(ks, np.maximum(spikes, 1)), np.finfo(float).tiny)
    given = given_in_words(held.counted.history)
    return TimeRescaling(ks, p, q_values(p), spikes, curves, held.channels, given)


def _rescaled(counted: Counted, generator: np.random.Generator) -> NDArray[np.intp]:
    """(bins, channels): a histogram of 1 − exp(−interval), which is flat for a right model.

    Waiting has no memory in rescaled time, so it carries on across gaps and from run to run.
    """
    noise, width = counted.noise, counted.paired.width
    tallies, waited = np.zeros((_BINS, width), np.intp), np.zeros(width)
    for _, _, counts, expected, _, used in counted.blocks():
        if noise.name == "bernoulli":  # the bin ends at its first spike
            share = np.where(counts > 0, generator.random(counts.shape), 1)
            expected = -np.log1p(-share * expected.clip(max=1 - 1e-9))
        elif (phi := noise.dispersion) is not None:  # the bin's own gain, given its count
            expected = generator.gamma(1 / phi + counts, phi * expected / (1 + phi * expected))
        ends = waited + np.cumsum(expected * used, axis=0)
        waited = ends[-1].copy()
        for channel in np.flatnonzero(counts.any(axis=0)):
            rows = np.repeat(np.arange(len(counts)), counts[:, channel].astype(np.intp))
            early = generator.random(len(rows)) * (noise.name != "bernoulli")
            times = np.sort(ends[rows, channel] - early * expected[rows, channel])
            uniform = -np.expm1(-np.diff(times, prepend=0))
            places = (uniform * _BINS).astype(np.intp).clip(0, _BINS - 1)
            tallies[:, channel] += np.bincount(places, minlength=_BINS)
            waited[channel] -= times[-1]
    return tallies
