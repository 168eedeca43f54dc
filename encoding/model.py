"""Model: what a fit returns, and what every decoder and plot starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from encoding.clocks import prediction_clock
from encoding.design.recipe import Design, as_runs, channels_of, stimulus_for
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.design.survey import FAULTS
from encoding.design.task import Task
from encoding.holdout.record import UNCHECKED, RunRecord
from encoding.nonlinearity.fit import CurvedFit
from encoding.nonlinearity.result import Nonlinearity
from encoding.notebook import pairs_table
from encoding.prediction import Prediction
from encoding.scorer import Scorer
from encoding.scores import Scores
from encoding.simulation import SpikeTrains, spike_trains
from encoding.solvers.contract import Fit
from encoding.solvers.driver import fit_task, regressor_of
from encoding.solvers.feedback import Measured
from streams.channels import Channels
from streams.cleaning import baseline_group
from streams.clock import Clock, Number
from streams.compute.devices import Device, resolve_device
from streams.compute.memory import check_room, memory_budget, on_budget
from streams.compute.progress import Progress
from streams.compute.resident import resident_matrix
from streams.compute.spool import spooled
from streams.errors import InputError
from streams.run import Run, Stimuli
from streams.signals.gaps import all_bridged
from streams.storage.archive import save_archive
from streams.storage.files import PathLike
from streams.storage.records import storable
from streams.stream import Stream, streams_of

if TYPE_CHECKING:
    import pandas as pd

FORMAT = ("calcarine model", 1)


def records_of(runs: Sequence[Run], inputs: Sequence[Inputs]) -> list[RunRecord]:
    return [RunRecord.of(run, each.shown) for run, each in zip(runs, inputs, strict=True)]


@dataclass(frozen=True, eq=False)
class Weights:
    """`values` is (lags, features, channels), in response units for one unit of a feature."""

    values: NDArray[Any]
    lags: NDArray[np.float64]
    """In seconds."""
    columns: Channels

    @property
    def features(self) -> "pd.DataFrame":
        return self.columns.table.rename_axis("feature")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype, copy=copy)


@storable("model")
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted encoding model. It carries its feature spaces, scaling and cleaning to new data."""

    design: Design
    solution: Fit
    runs: list[RunRecord]
    penalties: Any = None
    """Only in what the first release stored. A fit now keeps its own."""

    def __post_init__(self) -> None:
        if self.penalties is not None:
            object.__setattr__(self, "solution", self.solution.with_penalties(self.penalties))
            object.__setattr__(self, "penalties", None)

    def __repr__(self) -> str:
        spaces = ", ".join(f"{b.name}: {b.width} x {b.n_lags} lags" for b in self.design.bands)
        return f"Model({spaces}; {len(self.channels):,} channels; {len(self.runs)} runs)"

    def _repr_html_(self) -> str:
        return pairs_table("Model", self.info().items())

    @property
    def channels(self) -> Channels:
        return self.design.channels

    @property
    def rate(self) -> float:
        """The response's, in Hz."""
        return float(self.design.rate)

    @property
    def unfitted(self) -> dict[int, str]:
        """The channels that predict NaN, each with the reason."""
        faults = self.solution.faults
        return {int(channel): FAULTS[faults[channel]] for channel in np.flatnonzero(faults)}

    @property
    def alpha(self) -> NDArray[np.float64]:
        """Each channel's penalty."""
        return self._kept(self.solution.alpha, "penalties")

    @property
    def band_alphas(self) -> dict[str, NDArray[np.float64]]:
        """Each feature space's penalty, for each channel."""
        penalties = self.alpha / self.solution.band_weights.T
        return dict(zip(self.design.spaces, penalties, strict=True))

    @property
    def cv_r2(self) -> NDArray[np.float64]:
        """Held-out R² within the training runs: for choosing channels, and a little optimistic."""
        return self._kept(self.solution.cv_r2, "cross-validated scores")

    @property
    def regressor(self) -> Any:
        """A fitted regressor other than ridge. Its input is the scaled, lagged features."""
        return self.solution.fitted_state

    def fresh_regressor(self) -> Any:
        """The regressor that fitted it, unfitted and with the same settings."""
        return self.solution.fresh_regressor()

    def at_order(self, order: int) -> "Model":
        """A BoostedVolterra model as it stood at a lower order."""
        return replace(self, solution=self.solution.at_order(order))

    @property
    def nonlinearity(self) -> Nonlinearity | None:
        """The output curves, if it was fitted with `Encoder(nonlinearity=True)`."""
        if not isinstance(fit := self.solution, CurvedFit):
            return None
        curves = fit.curves.of_channels(slice(None))
        return Nonlinearity(curves.knots, curves(curves.knots.T).T, curves.bent, self.channels)

    def without_nonlinearity(self) -> "Model":
        """The model that the regressor alone gives."""
        fit = self.solution
        if not isinstance(fit, CurvedFit):
            return self
        return replace(self, solution=replace(fit.inner, settings=fit.settings))  # type: ignore[type-var]

    def _kept(self, values: NDArray[np.float64] | None, what: str) -> NDArray[np.float64]:
        if values is None:
            raise InputError(f"a model fitted by {self.solution.solver} keeps no {what}")
        return values

    def predict(
        self,
        stimulus: Stimuli | Run,
        *,
        duration: Number | None = None,
        space: str | None = None,
        history: bool = False,
        fill_gaps: bool = False,
        device: str | Device = "auto",
    ) -> Stream:
        """The predicted response, lazily, at the response's rate and in its cleaned units.

        Given a Run, it is on that run's clock. Events are followed until their last lag has
        passed, or for `duration` seconds. With `space`, it is what that feature space adds.
        It is from the stimulus alone. With `history`, a model with spike history also sees the
        Run's spikes before each sample.
        It is NaN where a lag reaches a gap in a signal, unless `fill_gaps` holds the last value.
        """
        source, clock = self._prediction(stimulus, duration, space, history, fill_gaps, device)
        return Stream(source, clock.rate, clock.start, self.channels)

    def simulate(
        self,
        stimulus: Stimuli | Run,
        *,
        seed: int | None = None,
        duration: Number | None = None,
        runaway: Literal["cap", "error"] = "cap",
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> SpikeTrains:
        """Counts drawn from a model of counts. History and coupling act on the drawn spikes.

        Of a Run it takes only the stimulus, the clock and the day. In a gap, a signal holds its
        last value.

        Parameters
        ----------
        runaway : {"cap", "error"}
            Excitation can feed on itself without bound. A bin's expected count is capped at the
            unit's largest in training, and the result's `runaway` names the units that stay there.
            "error" refuses such a result.
        """
        source, clock = self._prediction(stimulus, duration, None, False, True, device)
        return spike_trains(source, clock, self.channels, seed, runaway, memory)

    def _prediction(
        self,
        stimulus: Stimuli | Run,
        duration: Number | None,
        space: str | None,
        history: bool,
        fill_gaps: bool,
        device: str | Device,
    ) -> tuple[Prediction, Clock]:
        chosen, stimulus, fit = resolve_device(device), streams_of(stimulus), self.solution
        if history and (fit.feedback is None or not isinstance(stimulus, Run)):
            raise InputError(
                "history=True needs a Run, for its spikes, and a model with spike history, as "
                "PoissonGLM(history=...) gives"
            )
        if isinstance(stimulus, Run):
            self.design.check_rate(str(stimulus), stimulus.response)
            measured = None
            if history:
                if difference := self.channels.difference(channels_of(stimulus.response)):
                    raise InputError(f"{stimulus} has other channels than the model: {difference}")
                measured = Measured(resident_matrix(stimulus.response), stimulus.valid)
            fit = fit.for_run(baseline_group(self.design.cleaning, stimulus, 0), measured)
            clock = stimulus.response.clock
            stimulus = stimulus.stimulus
        else:
            clock = prediction_clock(self.design, stimulus, duration)
            stimulus = all_bridged(stimulus, clock)
        if not clock.length:
            raise InputError(
                f"the stimulus must last a response sample, {1 / self.rate:g} s, or more"
            )
        features = self.design.features(stimulus, clock, chosen)
        only = None if space is None else [self.design.space_index(space)]
        name = stimulus_for(next(iter(self.design.spaces)), stimulus).name
        gaps = None if fill_gaps else self.design.gaps(stimulus, clock)
        return Prediction(fit, features, only, chosen, name, gaps), clock

    @spooled
    def score(
        self,
        runs: Run | Sequence[Run],
        *,
        allow_fitted: bool = False,
        repeats: str | None = None,
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> Scores:
        """How well held-out `runs` are predicted, after the cleaning that the fit used.

        Samples whose lags see a stimulus that the model was trained on are left out, and counted
        in `n_left_out`.

        Parameters
        ----------
        allow_fitted : bool
            Score all samples, even those that were fitted, which are otherwise refused.
        repeats : {"together", "apart"}
            "apart" scores new responses to the training stimuli too. By default the Encoder's.
        """
        options = {"allow_fitted": allow_fitted, "repeats": repeats}
        return Scorer.of(self).score_paired(runs, device=device, memory=memory, **options)[0]

    def weights(
        self,
        space: str | None = None,
        *,
        channels: Any = slice(None),
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> Weights:
        """A feature space's weights by lag and feature, for all `channels` or for some."""
        index = self.design.space_index(space)
        used = list(self.design.spaces.values())[index]
        band, targets = used.band, self.design.channel_places(channels)
        size = len(targets) * band.n_lags * band.width * self.solution.dtype.itemsize
        check_room(size, memory_budget(memory, Device()), "`weights(channels=slice(0, 1000))`")
        values = band.by_lag(self.solution.weights(index, targets, on_budget(device, memory)))
        return Weights(values, np.array(band.lags) / self.rate, used.columns)

    @spooled
    def update(
        self,
        runs: Run | Sequence[Run],
        *,
        device: str | Device = "auto",
        memory: str | float | None = None,
        checkpoint: PathLike | bool | None = None,
        progress: Progress | None = None,
    ) -> "Model":
        """A model of the old runs and then `runs`. The settings are `fit`'s.

        Old recordings are not read, and old features not computed.

        - Ridge gives what a fresh fit on all the runs would.
        - A Nyström KernelRidgeCV keeps its centres, its kernel and the features' scaling. For
          those it gives the fit to all the runs, with penalties chosen again.
        - BoostedVolterra carries on boosting, on `runs` alone. That is not a fresh fit.
        - An output nonlinearity stays as it was.
        """
        earlier = replace(self.solution.earlier, shown=[r.shown for r in self.runs if r.shown])
        runs, resources = as_runs(runs), Resources.of(device, memory, checkpoint, progress)
        Scorer.of(self).check_subject(runs)
        inputs = self.design.inputs(runs, resources.device, first=len(self.runs))
        Scorer.of(self).refuse_fitted(runs, "they would count twice; pass only the new runs")
        task = Task(inputs, self.design.bands, resources, earlier=earlier, updatable=True)
        solution = fit_task(regressor_of(self.solution), task)
        if isinstance(self.solution, CurvedFit):
            solution = self.solution.around(solution)
        return replace(self, solution=solution, runs=self.runs + records_of(runs, inputs))

    def save(self, path: PathLike, *, overwrite: bool = False, updatable: bool = True) -> None:
        """Write a Zarr folder of JSON and arrays, whole or not at all.

        `updatable=False` leaves out what `update` needs, and the names of the training files.
        """
        model = self
        if not updatable:
            model = replace(model, runs=[run.unnamed() for run in self.runs])
            model = replace(model, solution=self.solution.without_history())
        save_archive(path, model, *FORMAT, overwrite=overwrite)

    def info(self) -> Mapping[str, str]:
        """A record of what was fitted, and how."""
        days = {run.labels["day"] for run in self.runs if "day" in run.labels}
        record = {
            "runs": f"{len(self.runs)}, with {sum(run.samples for run in self.runs):,} samples at "
            f"{self.rate:g} Hz" + (f" over {len(days)} days" if days else ""),
            "channels": f"{len(self.channels):,} ({type(self.channels).__name__.lower()}), "
            f"{len(self.unfitted):,} not fitted",
            "cleaning": repr(self.design.cleaning),
            "solver": self.solution.solver,
        }
        if (curves := self.nonlinearity) is not None:
            record["nonlinearity"] = f"bent for {curves.bent.sum():,} of the channels"
        if self.solution.update_note:
            record["updated"] = self.solution.update_note
        for name, space in self.design.spaces.items():
            record[f"space {name}"] = f"{space.band.width:,} of {space.features!r}, {space.lags!r}"
        record |= self.design.notes
        if self.design.tracks_repeats and not Scorer.of(self).knows_stimuli:
            record["repeats"] = UNCHECKED
        figures = {"penalty": self.solution.alpha, "cross-validated R²": self.solution.cv_r2}
        for key, values in figures.items():
            if values is not None and np.isfinite(values).any():
                low, middle, high = np.nanpercentile(values, [5, 50, 95])
                record[key] = f"median {middle:.3g}, 5th to 95th percentile {low:.3g} to {high:.3g}"
        return record
