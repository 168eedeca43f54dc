"""Rasters and PSTHs of trials, beside what a model predicts for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from encoding.model import Model
from encoding.results import Maps, Quantities, Quantity, Result
from encoding.tuning.course import is_by_time
from encoding.tuning.panels import chosen, names_of, panels
from streams.channels import Channels
from streams.ephys.trials import PSTH, Trials, mean_of_repeats, stack_repeats, trial_seconds
from streams.errors import InputError, listed
from streams.matrices import Values
from streams.run import Run, Stimuli
from streams.signals.alignment import frames_of
from streams.signals.bins import Bins, EvenBins
from streams.signals.retimed import Retimed
from streams.stream import Stream

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_STIMULI = 10


@dataclass(frozen=True, eq=False, repr=False)
class Rasters(Result):
    """The `psth` of some `trials` in a `window`, and the `predicted` rates, laid out as its are."""

    trials: Trials
    window: tuple[float, float]
    psth: PSTH
    predicted: Values | None

    quantities: ClassVar[Quantities] = {"peak_rate": Quantity("highest rate", "spikes/s")}

    @property
    def channels(self) -> Channels:
        return self.psth.units

    @property
    def maps(self) -> Maps:
        return {"peak_rate": np.fmax.reduce(self.psth.rates, axis=(0, 1))}

    def __repr__(self) -> str:
        return f"Rasters({self.trials!r}, {self.window[0]:g} to {self.window[1]:g} s)"

    def plot(self, units: Any = None, stimuli: Any = None) -> "Figure":
        """For each of `units`, a raster above its PSTHs, with the prediction as a line.

        By default the four units whose rates vary most, and the first ten `stimuli`. Units go by
        name or position. The shading is one standard error.
        """
        from encoding.figures import PLAIN_TEXT

        psth, labels = self.psth, list(map(str, self.psth.stimuli))
        wanted = (
            labels[:_MOST_STIMULI] if stimuli is None else list(map(str, np.atleast_1d(stimuli)))
        )
        if unknown := [each for each in wanted if each not in labels]:
            raise InputError(f"no trial shows {unknown[0]!r}; they show {listed(labels)}")
        rates = np.nan_to_num(psth.rates)
        signal = rates.var(axis=(0, 1)) - np.nan_to_num(psth.errors**2).mean(axis=(0, 1))
        figure, each = panels(self.channels, chosen(self.channels, units, signal, 4), 2)
        figure.set_figwidth(1.25 * figure.get_figwidth() + 1)
        for unit, (raster, curves) in each:
            times, row, keys = self._times(unit), 0, []
            for colour, at in enumerate(map(labels.index, wanted)):
                onsets = self.trials.onsets[self.trials.shown == psth.stimuli[at]]
                keys.append(self._draw_raster(raster, times, onsets, row, f"C{colour}"))
                self._draw_rates(curves, at, unit, f"C{colour}")
                row += len(onsets)
            raster.set(xlim=self.window, ylim=(row, -1), ylabel="trial", xticklabels=[])
            curves.set(xlim=self.window, ylabel="spikes/s")
        if len(wanted) > 1:
            legend = figure.legend(keys, wanted, loc="outside right upper", frameon=False)
            for text, key in zip(legend.get_texts(), legend.legend_handles, strict=True):
                text.update(PLAIN_TEXT)
                key.set(markersize=10, markeredgewidth=4)  # type: ignore[union-attr]
        lines = "" if self.predicted is None else ". Shaded: measured. Lines: predicted"
        figure.supxlabel(f"time from onset (s){lines}", fontsize="medium")
        return figure

    def _times(self, unit: int) -> Values:
        reach = self.trials.onsets.min() + self.window[0], self.trials.onsets.max() + self.window[1]
        own = (times[units == unit] for times, units in self.trials.spikes.between(*reach))
        return np.sort(np.concatenate([np.zeros(0), *own]))

    def _draw_raster(self, axes: Any, times: Values, onsets: Values, row: int, colour: str) -> Any:
        firsts, lasts = np.searchsorted(times, onsets + np.array(self.window)[:, None])
        x = [times[a:b] - onset for a, b, onset in zip(firsts, lasts, onsets, strict=True)]
        y = row + np.arange(len(onsets)).repeat(lasts - firsts)
        style = {"color": colour, "markersize": 1.5, "markeredgewidth": 0.7, "rasterized": True}
        return axes.plot(np.concatenate(x), y, "|", **style)[0]

    def _draw_rates(self, axes: Any, stimulus: int, unit: int, colour: str) -> None:
        times, rates = self.psth.times, self.psth.rates[stimulus, :, unit]
        errors = np.nan_to_num(self.psth.errors[stimulus, :, unit])
        axes.fill_between(times, rates - errors, rates + errors, color=colour, alpha=0.25, lw=0)
        faint = {} if self.predicted is None else {"alpha": 0.35, "linewidth": 0.6}
        axes.plot(times, rates, color=colour, **faint)
        if self.predicted is not None:
            axes.plot(times, self.predicted[stimulus, :, unit], color=colour, linewidth=1.4)


def rasters(
    trials: Trials,
    first: float,
    last: float,
    width: float = 0.01,
    *,
    model: Model | None = None,
    shown: Run | Mapping[Any, Stimuli] | None = None,
) -> Rasters:
    """Rasters and PSTHs from `first` to `last` seconds after onset, in bins of `width` seconds.

    Parameters
    ----------
    model : Model
        Set its prediction beside them. Give trials that it was not fitted on, to judge it fairly.
    shown : Run or mapping
        What the model predicts from: the Run in which the trials happen, or their own
        `trials.run(...)` with the same window. Or each stimulus by its label, with onset at 0 s.
    """
    psth, edges = trials.psth(first, last, width), trials.edges(first, last, width)
    if (model is None) != (shown is None):
        raise InputError("give both `model` and what was `shown`, or neither")
    if model is None or shown is None:
        return Rasters(trials, (first, last), psth, None)
    if model.design.cleaning.standardize or model.design.cleaning.drift is not None:
        raise InputError("this model predicts cleaned responses, which are not in spikes/s")
    if is_by_time(model.channels):
        rates = _by_trial(model, trials, shown, psth, width)
    elif difference := model.channels.difference(psth.units):
        raise InputError(f"the trials have other units than the model: {difference}")
    elif isinstance(shown, Run):
        rates = _in_a_run(model, trials, shown, edges)
    else:
        rates = _by_stimulus(model, psth, shown, edges)
    return Rasters(trials, (first, last), psth, rates)


def _by_trial(model: Model, trials: Trials, run: Any, psth: PSTH, width: float) -> Values:
    described = model.channels.describe()
    times, units = np.unique(described["time"]), list(dict.fromkeys(described["unit"].tolist()))
    bins = len(times) == len(psth.times) and np.allclose(times, psth.times)
    if not bins or not np.isclose(described["width"][0], width) or units != names_of(psth.units):
        half = described["width"][0] / 2
        raise InputError(
            f"the model is of the units {listed(units)}, in bins of {2 * half:g} s from "
            f"{times[0] - half:g} to {times[-1] + half:g} s; ask for the same"
        )
    if not isinstance(run, Run) or len(run.response) not in (len(trials), len(psth.stimuli)):
        raise InputError(f"`shown` must be the run of these {len(trials)} trials, from trials.run")
    rates = np.asarray(model.predict(run)).reshape(-1, len(times), len(units)) / width
    averages = len(rates) != len(trials)
    return rates if averages else mean_of_repeats(stack_repeats(rates, trials.shown))


def _in_a_run(model: Model, trials: Trials, run: Run, edges: Values) -> Values:
    if trial_seconds(run.response):
        raise InputError("this run has one count a trial; make it with trials.run(..., width=)")
    predicted, recorded = (
        model.predict(run),
        frames_of(run.response) or EvenBins(run.response.clock),
    )
    start, stop = recorded.extent
    if not np.all((trials.onsets + edges[-1] > start) & (trials.onsets + edges[0] < stop)):
        raise InputError(
            f"the trials begin from {trials.onsets.min():g} to {trials.onsets.max():g} s, but "
            f"{run} lasts from {start:g} to {stop:g} s; give only the trials in that run"
        )
    rates = [_rates(predicted, recorded, onset + edges) for onset in trials.onsets]
    return mean_of_repeats(stack_repeats(rates, trials.shown))


def _by_stimulus(model: Model, psth: PSTH, shown: Mapping[Any, Stimuli], edges: Values) -> Values:
    by_label, rates = {str(label): each for label, each in shown.items()}, []
    for label in map(str, psth.stimuli):
        if label not in by_label:
            raise InputError(f"`shown` has no stimulus {label!r}; it has {listed(list(by_label))}")
        predicted = model.predict(by_label[label])
        rates.append(_rates(predicted, EvenBins(predicted.clock), edges))
    return np.array(rates)


def _rates(predicted: Stream, recorded: Bins | EvenBins, edges: Values) -> Values:
    """(bins, units) in spikes/s, and NaN where nothing is predicted."""
    source = Retimed(predicted.source, recorded, Bins(edges[:-1], edges[1:]))
    return np.asarray(source.read(0, len(edges) - 1), np.float64) / recorded.width
