"""Classifier: which type of event a response follows."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from decoding.backward.regression import patterns
from decoding.classification.discriminant import Discriminant, checked_classes, fit_discriminant
from decoding.classification.held_out import (
    Classification,
    classify_versions,
    folds_of_groups,
)
from decoding.responses import Preparation, Response, as_run, fitted, flags
from decoding.saving import save_decoder
from encoding.defaults.cleaning import default_cleaning
from encoding.defaults.completion import delay_after
from encoding.defaults.lags import usual_window
from encoding.design.recipe import as_runs
from encoding.features.events import Events
from encoding.holdout.folds import within_classes
from encoding.holdout.recordings import Stretch, all_stretches, refuse_overlap, refuse_seen
from streams.channels import Columns
from streams.cleaning import Cleaning, kind_of
from streams.clock import Clock, exact
from streams.compute.devices import Device
from streams.compute.spool import spooled
from streams.errors import InputError, check_count
from streams.events import EventTable
from streams.run import Run
from streams.storage.files import PathLike
from streams.storage.records import storable
from streams.stream import Stream

_HAEMODYNAMIC = 4.0
_FOLDS_IN_ONE_RUN = 3


@storable("classifier fit")
@dataclass(frozen=True, eq=False)
class ClassifierFit:
    preparation: Preparation
    classes: NDArray[Any]
    delay: float
    discriminant: Discriminant
    patterns: NDArray[Any]
    seen: tuple[Stretch, ...] = ()
    """Marks of the training responses."""
    note: str = ""
    """How a delay that nobody gave was measured, in words."""


@storable("classifier")
@dataclass(eq=False)
class Classifier:
    """A linear discriminant on single samples of runs whose stimuli are events.

    A sample's class is the event type that covers most of it, `delay` seconds earlier. Samples
    that no event covers are left out. How many channels to keep is chosen with runs held out.

    Parameters
    ----------
    delay : float
        From an event to its response, in seconds. By default 0 for the kind "trials", and 4 for
        "bold" unless it peaks outside 2 to 8 s. Otherwise it is measured on the training runs, and
        `info()` shows it.
    types : sequence of str
        The event types to tell apart. By default all.
    cleaning : Cleaning
        By default as for an Encoder. Slow blocks lie in the band of the drift, so held-out runs
        then also decide whether to remove only a linear trend.
    among : indices or flags
        As for `BackwardModel`.
    """

    delay: float | None = None
    types: Sequence[str] | None = field(default=None, kw_only=True)
    cleaning: Cleaning | None = field(default=None, kw_only=True)
    among: Any = field(default=None, kw_only=True, repr=False, metadata={"stored": False})
    state: ClassifierFit | None = field(default=None, kw_only=True, repr=False)

    def _delay(self, runs: list[Run]) -> tuple[float, str]:
        """The delay, and how it was measured if it was."""
        if self.delay is not None:
            return self.delay, ""
        if (kind := kind_of(runs)) == "trials":
            return 0.0, ""
        plain = [copy(run) for run in runs]
        for run in plain:
            run.stimulus = _events(run)
        space = Events().learn([_events(run) for run in runs])
        found = delay_after("events", space, plain, Device())
        usual = usual_window(runs) if kind == "bold" else None
        if usual and not (found and found.leaves(usual) and not usual[0] <= found.peak <= usual[1]):
            return _HAEMODYNAMIC, ""
        if found is None or found.peak < 0:
            return 0.0, "as no delay showed in the training runs"
        return float(found.peak / runs[0].response.rate), "measured on the training runs"

    def _preparations(self, runs: list[Run], cleaning: Cleaning | None = None) -> list[Preparation]:
        Events(self.types).learn([_events(run) for run in runs])  # refuses a type that none has
        usual = Preparation.learn(runs, cleaning or self.cleaning, self.among)
        if self.cleaning is not None or usual.cleaning.drift is None:
            return [usual]
        return [usual, replace(usual, cleaning=replace(usual.cleaning, drift=np.inf))]

    def _samples(
        self, runs: list[Run], preparations: list[Preparation], delay: float
    ) -> tuple[list[NDArray[np.float32]], NDArray[Any], NDArray[np.intp], list[Run]]:
        """The labelled samples as each preparation gives them, their labels and their runs.

        Last come the runs with only those samples valid, as events can split one recording.
        """
        preparations[0].check(runs)
        tables = [_events(run) for run in runs]
        space = Events().learn(tables)
        names = np.array(space.types)
        wanted = np.ones(len(names), bool) if self.types is None else np.isin(names, self.types)
        values, labels, used = [], [], []
        for run, table in zip(runs, tables, strict=True):
            clock = run.response.clock
            earlier = Clock(clock.rate, clock.start - exact(delay, "`delay`"), clock.length)
            cover = np.asarray(space.on_clock(table, earlier, Device()))
            rows = flags(run) & (cover.max(axis=1) > 1e-6) & wanted[cover.argmax(axis=1)]
            values.append([prepare(run)[rows] for prepare in preparations])
            labels.append(names[cover.argmax(axis=1)[rows]])
            used.append(copy(run))
            used[-1].valid = rows
        run_of = np.repeat(np.arange(len(runs)), [len(each) for each in labels])
        if not len(run_of):
            raise InputError(f"no event is followed by a sample {delay:g} s later; check `delay`")
        return list(np.concatenate(values, axis=1)), np.concatenate(labels), run_of, used

    @spooled
    def fit(self, runs: Run | Sequence[Run]) -> Self:
        runs = as_runs(runs)
        preparations, (delay, note) = self._preparations(runs), self._delay(runs)
        versions, labels, folds, used = self._samples(runs, preparations, delay)
        names, classes = checked_classes(labels)
        if len(runs) == 1:
            folds = within_classes(classes, _FOLDS_IN_ONE_RUN)
        found = fit_discriminant(versions, classes, folds, len(names))
        preparation, values = preparations[found.version], versions[found.version]
        evidence = found.evidence(values)
        # Each class on its own: its evidence against the others' is what a map should show.
        maps = [patterns(values, evidence[:, [k]])[0] for k in range(len(names))]
        scaled = np.array(maps) * evidence.std(axis=0)[:, None]
        seen = all_stretches(used)
        self.state = ClassifierFit(preparation, names, delay, found, scaled, seen, note)
        return self

    def info(self) -> dict[str, str]:
        """The delay and the cleaning that the fit used, in words."""
        state = fitted(self.state, self)
        delay = ", ".join(filter(None, [f"{state.delay:.4g} s", state.note]))
        return {"delay": delay, "cleaning": repr(state.preparation.cleaning)}

    @property
    def classes(self) -> NDArray[Any]:
        return fitted(self.state, self).classes

    def weights(self) -> NDArray[np.float64]:
        """(classes, channels). They cancel noise as well as read signal: map `patterns` instead."""
        state = fitted(self.state, self)
        weights = np.zeros((len(state.classes), len(state.preparation.used)))
        weights[:, state.discriminant.channels] = state.discriminant.weights
        return state.preparation.spread_out(weights)

    def patterns(self) -> NDArray[np.float64]:
        """(classes, channels): the response that goes with one SD of evidence for each class."""
        state = fitted(self.state, self)
        return state.preparation.spread_out(np.asarray(state.patterns))

    def predict_proba(self, response: Response) -> Stream:
        """(samples, classes), with the times of the events that the samples follow."""
        state, run = fitted(self.state, self), as_run(response)
        values = state.discriminant.probabilities(state.preparation(run))
        start, columns = run.response.start - exact(state.delay), Columns.of(name=state.classes)
        return Stream.from_array(values, run.response.rate, start=start, channels=columns)

    def predict(self, response: Response) -> NDArray[Any]:
        """The likeliest class for each sample."""
        return np.asarray(self.classes[np.asarray(self.predict_proba(response)).argmax(axis=1)])

    @spooled
    def score(self, runs: Run | Sequence[Run], *, allow_fitted: bool = False) -> Classification:
        """How well the labelled samples of held-out `runs` are classified.

        Samples that the classifier was fitted on are refused, unless `allow_fitted`.
        """
        runs, state = as_runs(runs), fitted(self.state, self)
        (values,), labels, run_of, used = self._samples(runs, [state.preparation], state.delay)
        if not allow_fitted:
            refuse_seen(used, state.seen, "classifier")
        if len(untrained := np.setdiff1d(labels, state.classes)):
            raise InputError(f"no training run had an event of type '{untrained[0]}'; set `types`")
        truth = np.searchsorted(state.classes, labels)
        probabilities = state.discriminant.probabilities(values)
        return Classification(state.classes, truth, run_of, probabilities)

    @spooled
    def cross_validate(self, runs: Sequence[Run], *, folds: int | None = None) -> Classification:
        """Classify each run by a fit on the others, or on the others' `folds`."""
        runs = as_runs(runs)
        if len(runs) < 2:
            raise InputError("whole runs are held out, so cross-validation needs two or more")
        if folds is not None:
            check_count("folds", folds, 2)
        fold_of_run = folds_of_groups(len(runs), folds)
        # Folds whose training runs lead to the same settings are classified together.
        settings: dict[tuple[float, Cleaning], list[int]] = {}
        for fold in np.unique(fold_of_run).tolist():
            training = [run for run, own in zip(runs, fold_of_run, strict=True) if own != fold]
            setting = self._delay(training)[0], self.cleaning or default_cleaning(training)
            settings.setdefault(setting, []).append(fold)
        parts = []
        for (delay, cleaning), chosen in settings.items():
            preparations = self._preparations(runs, cleaning)
            versions, labels, run_of, used = self._samples(runs, preparations, delay)
            refuse_overlap(used)
            found = classify_versions(versions, labels, fold_of_run[run_of], len(runs))
            rows = np.isin(fold_of_run[run_of], chosen)
            parts.append((run_of[rows], found.truth[rows], found.probabilities[rows]))
        run_of, truth, probabilities = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(run_of, kind="stable")
        return Classification(
            found.classes, truth[order], fold_of_run[run_of[order]], probabilities[order]
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder for `load_decoder`."""
        fitted(self.state, self)
        save_decoder(path, self, overwrite)


def _events(run: Run) -> EventTable:
    """A run's events, without their amplitudes."""
    events = run.stimulus
    if not isinstance(events, EventTable):
        raise InputError(
            f"{run}: a Classifier takes runs whose stimulus is events, such as read_events(path); "
            "for an array of labels use classify(responses, labels)"
        )
    return EventTable(events.onset, events.duration, events.type, name=events.name)
