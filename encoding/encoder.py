"""Encoder: feature spaces, lags and a regressor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from encoding.defaults.cleaning import measures_cleaning
from encoding.defaults.completion import Measures, announce, completed
from encoding.defaults.lags import lags_of_kind
from encoding.design.extraction import extraction_stages, require_room, stream_of
from encoding.design.plan import Plan
from encoding.design.recipe import Design, as_runs
from encoding.design.resources import Resources
from encoding.design.task import Task
from encoding.features.base import FeatureSpace
from encoding.features.function.space import as_feature_space
from encoding.lags import Delays, Lags
from encoding.model import Model, records_of
from encoding.nonlinearity.learning import fit_curved, with_folds
from encoding.solvers.contract import Fit, Regressor
from encoding.solvers.driver import as_regressor, fit_task, plan_task
from encoding.solvers.usual import usual_regressor
from streams.cleaning import Cleaning, kind_of, usual_cleaning
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.spool import spooled, spooling
from streams.compute.stages import JobPlan, planned_by
from streams.compute.work import on_cluster
from streams.errors import InputError
from streams.run import Run
from streams.storage.cache import compute_cached
from streams.storage.files import PathLike
from streams.stream import Stream

Features = FeatureSpace | Callable[..., Any]


class Encoder:
    """A recipe for a model from stimulus to response. `fit` returns the Model.

    Parameters
    ----------
    features : feature space, function, or a mapping of them by name
    lags : Lags, LagBasis, HRF, or a mapping of them by feature space
        By default what the response's `kind` implies: 2 to 8 s for "bold", 0 to 0.2 s for "counts"
        at 10 Hz or more, and 0 for "trials". Otherwise, or where the training runs clearly show
        others, they are measured, and `model.info()` shows them. Features that are made of the
        response see only its past.
    regressor : Regressor, or any of scikit-learn's
        By default RidgeCV for one feature space, and BandedRidgeCV for several. With a `Network`
        that has no `field`, GaussianReadout.
    cleaning : Cleaning
        By default what the response's `kind` implies, or else what the training runs need.
    standardize : bool
        Scale features to unit variance over the training runs, without magnifying rare or nearly
        silent ones. Pixels share one factor.
    repeats : {"together", "apart"}
        "together" holds a repeated stimulus out with its first showing, and scores only new
        stimuli. "apart" is for retests, as in retinotopy: repeats stay in their own runs, penalties
        suit the same stimuli shown again, and all are scored.
    nonlinearity : bool
        Pass each channel's prediction through a rising curve. It is learnt from held-out
        predictions, which take three more fits, and `model.nonlinearity` shows it.
    """

    def __init__(
        self,
        features: Features | Mapping[str, Features],
        lags: Delays | Mapping[str, Delays] | None = None,
        regressor: Any = None,
        *,
        cleaning: Cleaning | None = None,
        standardize: bool = True,
        repeats: str = "together",
        nonlinearity: bool = False,
    ) -> None:
        named = features if isinstance(features, Mapping) else {"features": features}
        self.features = {name: as_feature_space(space) for name, space in named.items()}
        if not self.features:
            raise InputError("an Encoder needs at least one feature space")
        if isinstance(lags, Mapping) and lags.keys() != self.features.keys():
            raise InputError(
                f"lags are given for {list(lags)}, but the feature spaces are {list(self.features)}"
            )
        for each in lags.values() if isinstance(lags, Mapping) else [lags]:
            if not isinstance(each, Delays) and not (each is None and lags is None):
                raise TypeError(
                    f"lags must be Lags(first, last) in seconds, or HRF(), not {each!r}"
                )
        if repeats not in ("together", "apart"):
            raise InputError(f'repeats must be "together" or "apart", not {repeats!r}')
        if nonlinearity not in (True, False):
            raise InputError(f"nonlinearity must be True or False, not {nonlinearity!r}")
        self.lags, self._regressor, self.nonlinearity = lags, regressor, bool(nonlinearity)
        self.cleaning, self.standardize, self.repeats = cleaning, standardize, repeats

    @property
    def regressor(self) -> Any:
        # The default is made only if asked for, as scikit-learn takes a second to import.
        if self._regressor is None:
            self._regressor = self._contracted.settings().make()
        return self._regressor

    @regressor.setter
    def regressor(self, regressor: Any) -> None:
        self._regressor = regressor

    @property
    def _contracted(self) -> Regressor:
        if self._regressor is None:
            return usual_regressor(self.features.values())
        return as_regressor(self._regressor)

    def __repr__(self) -> str:
        more = ", nonlinearity=True" * self.nonlinearity
        return f"Encoder({self.features!r}, lags={self.lags!r}, regressor={self.regressor!r}{more})"

    def _plan_extract(self, runs: Any, device: Any, memory: Any) -> JobPlan:
        runs, work = as_runs(runs), on_cluster()
        chosen = Resources.on(work, *self._settings(device, memory)).device
        stages = extraction_stages(self._learnt(runs, chosen), runs, chosen, work)
        return JobPlan(stages, work.workers)

    @planned_by(_plan_extract)
    @spooled
    def extract(
        self,
        runs: Run | Sequence[Run],
        *,
        device: str | Device | None = None,
        memory: str | float | None = None,
        progress: Progress | None = None,
    ) -> list[dict[str, Stream]]:
        """Each run's features by name, on its response's clock and without lags.

        Costly ones are computed now, on a cluster's workers if there is one, and are then read
        from the cache, here and by any later fit. An interrupted call carries on. The settings
        are `fit`'s.
        """
        runs, work = as_runs(runs), on_cluster(progress)
        chosen = Resources.on(work, *self._settings(device, memory)).device
        design = self._learnt(runs, chosen)
        features = [design.features(run.stimulus, run.response.clock, chosen) for run in runs]
        require_room([each for own in features for each in own], work)
        compute_cached((each for own in features for each in own), work)
        return [
            {
                name: stream_of(matrix, run.response.clock, space.columns, name)
                for (name, space), matrix in zip(design.spaces.items(), own, strict=True)
            }
            for run, own in zip(runs, features, strict=True)
        ]

    @spooled
    def _plan_fit(self, runs: Any, *, device: Any, memory: Any) -> JobPlan:
        runs, resources = as_runs(runs), self._resources(device, memory, False, None)
        task, design = self._task(runs, resources, planning=True)
        fit = plan_of(self, task).as_stage()
        features = extraction_stages(design, runs, resources.device, resources.work)
        return JobPlan([*features, fit], resources.work.workers)

    @planned_by(_plan_fit)
    def fit(
        self,
        runs: Run | Sequence[Run],
        *,
        device: str | Device | None = None,
        memory: str | float | None = None,
        checkpoint: PathLike | bool | None = None,
        progress: Progress | None = None,
    ) -> Model:
        """Fit on `runs`, choosing penalties with whole runs held out.

        With a dask.distributed Client in scope, the fit runs on its workers.

        Parameters
        ----------
        device : str
            "cpu", "cuda", or a card such as "cuda:1". By default the regressor's, which is "auto":
            a GPU if there is one.
        memory : str
            A budget such as "4GB", for each worker. By default a safe share of what is free.
        checkpoint : folder or bool
            Where to keep finished steps, so that a killed fit carries on. By default a long fit
            keeps them in the cache until it is done. A folder that you name is yours to delete.
        progress : callable
            Called with a stage's name, the steps done and the steps in all.
        """
        runs = as_runs(runs)
        resources = self._resources(device, memory, checkpoint, progress)
        with spooling(resources.budget, checkpoint):
            task, design = self._task(runs, resources)
            announce(design)
            if self.nonlinearity:
                fit: Fit = fit_curved(self._contracted, task, design, runs)
            else:
                fit = fit_task(self._contracted, task)
            return Model(design, fit, records_of(runs, task.inputs))

    def _task(
        self, runs: list[Run], resources: Resources, planning: bool = False
    ) -> tuple[Task, Design]:
        self._contracted.check_settings(sum(len(run.response) for run in runs))
        design = self.design(runs, resources.device, planning=planning, progress=resources.progress)
        inputs = design.inputs(runs, resources.device)
        return Task(inputs, design.bands, resources, updatable=True, rate=design.rate), design

    @spooled
    def plan(
        self,
        runs: Run | Sequence[Run],
        *,
        device: str | Device | None = None,
        memory: str | float | None = None,
    ) -> Plan:
        """How `fit` would go about it, with its memory and a time estimate. Nothing is fitted."""
        resources = self._resources(device, memory, False, None)
        task, _ = self._task(as_runs(runs), resources, planning=True)
        plan = plan_of(self, task)
        if task.resources.client is not None:
            _ = plan.seconds  # measured on a worker, while there is one
        return plan

    def _resources(self, device: Any, memory: Any, checkpoint: Any, progress: Any) -> Resources:
        return Resources.of(*self._settings(device, memory), checkpoint, progress)

    def _settings(self, device: Any, memory: Any) -> tuple[str | Device, str | float | None]:
        memory = setting_of(self, "memory") if memory is None else memory
        return device or setting_of(self, "device") or "auto", memory

    @spooled
    def design(
        self,
        runs: list[Run],
        device: Device,
        *,
        planning: bool = False,
        progress: Progress | None = None,
        vetted: bool = False,
    ) -> Design:
        """What the training `runs` lead to: learnt feature spaces, their lags, and the cleaning.

        When `planning`, only those features are computed that a measure needs. Runs that are
        `vetted` are known to have no feature that is made of the response.
        """
        counts = self._contracted.takes_counts
        cleaning = self.cleaning is None and not counts and measures_cleaning(runs)
        lags = self.lags is None and lags_of_kind(runs) is None
        wanted = Measures(cleaning, lags, self._unseen_by_scan(), vetted)
        return completed(self._learnt(runs, device), runs, device, wanted, planning, progress)

    def _learnt(self, runs: list[Run], device: Device) -> Design:
        told = lags_of_kind(runs) if self.lags is None else self.lags
        lags = Lags(0, 0) if told is None else told
        by_space = lags if isinstance(lags, Mapping) else dict.fromkeys(self.features, lags)
        counts = self._contracted.takes_counts
        cleaning = self.cleaning or usual_cleaning("counts" if counts else kind_of(runs))
        together = self.repeats == "together"
        spaces = self.features
        if self._contracted.reads_maps:
            spaces = {name: space.with_maps() for name, space in spaces.items()}
        return Design.learn(spaces, by_space, cleaning, self.standardize, together, runs, device)

    def _unseen_by_scan(self) -> str | None:
        """Why the regressor may find what the linear measure of the delay cannot."""
        if self._contracted.is_linear:
            return None
        return f"a {type(self._regressor).__name__} may find what this linear measure cannot"


def contracted(encoder: Encoder) -> Regressor:
    """Its regressor, as the driver takes it."""
    return encoder._contracted


def plan_of(encoder: Encoder, task: Task) -> Plan:
    """How it would fit a task, with all that its nonlinearity takes."""
    plan = plan_task(encoder._contracted, task)
    return with_folds(plan) if encoder.nonlinearity else plan


def setting_of(encoder: Encoder, name: str) -> Any:
    """One of its regressor's settings, or None if that has none or is the default."""
    return getattr(encoder._regressor, name, None)
