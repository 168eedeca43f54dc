"""A model's filters of past spikes: each unit's history, and the coupling between units."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from encoding.model import Model
from encoding.results import Maps, Quantities, Quantity, Result
from streams.channels import Channels
from streams.errors import InputError
from streams.matrices import Flags, Values

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_DRAWN = 200


@dataclass(frozen=True, eq=False)
class Coupling:
    """Matrices are (source, target), and NaN for a unit that was not fitted.

    Attributes
    ----------
    filters : (lags, source, target): what one spike adds to a target's drive. Most are zero.
    lags : In seconds.
    statistic, p, q : Wald's χ² for a source's filter beside all else, allowing for bursts, its
        p-value, and its false discovery rate among all the pairs.
    found : The connections that the group penalty kept and whose `q` is at most `fdr`.
    """

    filters: Values
    lags: Values
    statistic: Values
    p: Values
    q: Values
    fdr: float

    @property
    def strength(self) -> Values:
        """Each filter's value where it is largest in size. It is negative for inhibition."""
        return np.asarray(np.take_along_axis(self.filters, self._peak[None], axis=0)[0])

    @property
    def _peak(self) -> Any:
        return np.abs(self.filters).argmax(axis=0)

    @property
    def found(self) -> Flags:
        return np.asarray((self.q <= self.fdr) & (self.strength != 0))

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each connection that is `found`, the surest first."""
        import pandas as pd

        pairs = np.nonzero(self.found)
        columns = {
            "source": pairs[0],
            "target": pairs[1],
            "strength": self.strength[pairs],
            "lag": self.lags[self._peak[pairs]],
            **{name: getattr(self, name)[pairs] for name in ("statistic", "p", "q")},
        }
        return pd.DataFrame(columns).sort_values("statistic", ascending=False, ignore_index=True)


@dataclass(frozen=True, eq=False)
class SpikeFilters(Result):
    """Filters are on the link's scale: with "exp", a spike multiplies a rate by exp(filter).

    Attributes
    ----------
    history : (lags, channels): what one spike adds to its own unit's drive.
    lags : In seconds.
    coupling : None unless the model has coupling.
    """

    history: Values
    lags: Values
    coupling: Coupling | None
    channels: Channels

    @property
    def quantities(self) -> Quantities:
        known = {
            "first_lag": Quantity("history filter at the first lag"),
            "history_sum": Quantity("sum of the history filter"),
            "n_inputs": Quantity("connections received"),
            "n_outputs": Quantity("connections sent"),
        }
        return {name: known[name] for name in self.maps}

    @property
    def maps(self) -> Maps:
        maps = {"first_lag": self.history[0], "history_sum": self.history.sum(axis=0)}
        if self.coupling is None:
            return maps
        found = self.coupling.found
        return maps | {"n_inputs": found.sum(axis=0), "n_outputs": found.sum(axis=1)}

    @property
    def details(self) -> list[Any]:
        found = self.coupling is not None and self.coupling.found.any()
        return [self.coupling.table] if found and self.coupling else []

    def __repr__(self) -> str:
        text = f"{len(self.channels):,} channels, history to {self.lags[-1]:g} s"
        if (coupling := self.coupling) is not None:
            text += (
                f"; {coupling.found.sum():,} of {np.isfinite(coupling.p).sum():,} connections "
                f"found at a false discovery rate of {coupling.fdr:g}"
            )
        return f"SpikeFilters({text})"

    def plot(self) -> "Figure":
        """The history filters and, with coupling, the connections found and their filters."""
        from encoding.figures import StandaloneFigure

        coupling = self.coupling
        panels = 1 if coupling is None else 3
        figure = StandaloneFigure(figsize=(0.4 + 3.6 * panels, 3.1), layout="constrained")

        def curves(at: int, lags: Values, filters: Values, title: str) -> None:
            axes = figure.add_subplot(1, panels, at)
            axes.axhline(0, color="0.6", linewidth=0.8)
            shown = filters[:, :: max(1, -(-filters.shape[1] // _MOST_DRAWN))]
            if shown.size:
                style = {
                    "alpha": max(0.15, shown.shape[1] ** -0.4),
                    "marker": "." * (len(lags) < 3),
                }
                axes.plot(1000 * lags, shown, color="tab:blue", linewidth=1, **style)
            axes.set(title=title, xlabel="time since a spike (ms)", ylabel="added to the drive")

        curves(1, self.lags, self.history, "History")
        if coupling is not None:
            found = coupling.found
            curves(2, coupling.lags, coupling.filters[:, found], "Coupling")
            axes, strength = figure.add_subplot(1, 3, 3), np.where(found, coupling.strength, 0)
            limit = np.abs(strength).max() or 1
            image = axes.imshow(
                strength, "RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest"
            )
            axes.set(
                title=f"{found.sum():,} found at q ≤ {coupling.fdr:g}",
                xlabel="target",
                ylabel="source",
            )
            axes.locator_params(integer=True)
            figure.colorbar(image, label="peak")
        return figure


def spike_filters(model: Model, *, fdr: float = 0.05) -> SpikeFilters:
    """The history and coupling filters of a PoissonGLM, and which connections are significant.

    A connection means that a source's spikes help to predict a target. A shared input that the
    model lacks does that too, so it need not be a synapse.

    Parameters
    ----------
    fdr : float
        The false discovery rate among the connections that are `found`. The tests share their
        spikes, so it is Benjamini and Yekutieli's, which holds under any dependence.
    """
    from scipy.stats import chi2, false_discovery_control

    if (feedback := model.solution.feedback) is None:
        raise InputError(
            "this model has no spike history; fit PoissonGLM(history=..., coupling=...)"
        )
    if not 0 < fdr < 1:
        raise InputError(f"fdr must lie between 0 and 1, as 0.05 does, not {fdr!r}")
    count, own, unfitted = len(model.channels), feedback.channels, model.solution.faults != 0

    def by_channel(values: Values, axes: int) -> Values:
        whole = np.full((*values.shape[:-axes], *[count] * axes), np.nan)
        places: Any = (..., *np.ix_(*[own] * axes))
        whole[places] = values
        whole[..., unfitted] = np.nan
        return whole

    def lags(filters: Values) -> Values:
        return np.arange(1, len(filters) + 1) / model.rate

    history, coupling = by_channel(feedback.history_filters(), 1), None
    if (filters := feedback.coupling_filters()) is not None:
        statistic = by_channel(np.asarray(feedback.statistic).T, 2)
        p = chi2.sf(statistic, np.asarray(feedback.coupling_basis).shape[1])
        q, tested = np.full(p.shape, np.nan), np.isfinite(p)
        q[tested] = false_discovery_control(p[tested], method="by")
        coupling = Coupling(by_channel(filters, 2), lags(filters), statistic, p, q, fdr)
    return SpikeFilters(history, lags(history), coupling, model.channels)
