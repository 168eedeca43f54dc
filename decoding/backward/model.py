"""Backward models: continuous features read straight from the responses."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from decoding.backward.regression import fit_backward, patterns
from decoding.responses import Clean, Moved, Preparation, Response, as_frames, as_run, fitted, flags
from decoding.saving import save_decoder
from decoding.targets import AT_ONCE, Targets, describe_fit
from decoding.unseen import Exposure
from encoding.defaults.cleaning import measures_cleaning
from encoding.design.recipe import as_runs
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.features.base import FeatureSpace
from encoding.features.function.space import as_feature_space
from encoding.features.raw import Raw
from encoding.holdout.record import (
    RunRecord,
    checks_repeats,
    none_seen,
    records_of_targets,
    without,
)
from encoding.holdout.recordings import Stretch, all_stretches, refuse_overlap
from encoding.holdout.showings import Showings, no_repeats, showings_of
from encoding.holdout.shown import marked
from encoding.holdout.splits import make_splits, training_runs
from encoding.lags import Lags
from encoding.scores import Paired, Scores, score
from encoding.solvers.contract import PenalisedFit
from streams.cleaning import SHARED, Cleaning
from streams.compute.devices import Device, resolve_device
from streams.compute.memory import memory_budget, on_budget
from streams.compute.spool import job_budget, spooled
from streams.compute.stash import Stash, require
from streams.matrices import Flags, Matrix, rows_a_block
from streams.run import Run
from streams.sources import spans
from streams.storage.files import PathLike
from streams.storage.records import storable
from streams.stream import Stream

_DECODED_SHARE = 0.4


@storable("backward fit")
@dataclass(frozen=True, eq=False)
class BackwardFit:
    preparation: Preparation
    targets: Targets
    solution: PenalisedFit
    mean: NDArray[np.float64]
    """Of the training features. The solution gives what is added to it."""
    seen: tuple[Stretch, ...] = ()
    """Marks of the training responses."""
    runs: list[RunRecord] | None = None
    """None in a fit by the first release."""

    def decode(self, responses: Matrix, device: Device) -> NDArray[Any]:
        """(samples, features) from cleaned responses. A constant feature is that constant."""
        values = self.solution.predict([responses], 0, len(responses), device)
        return np.asarray(np.where(self.solution.faults == 0, values, 0) + self.mean)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decoded(Scores):
    """Scores with one value a feature, and for each run the `decoded` Stream."""

    decoded: list[Stream]


@storable("backward model")
@dataclass(eq=False)
class BackwardModel:
    """Ridge regression from the responses that follow a stimulus to its features.

    Each feature's penalty is chosen with whole runs held out, or blocks of a single run. Pixels
    share one penalty. Repeats of a stimulus stay in one fold.

    Parameters
    ----------
    features : feature space or function
        What to decode. By default the stimulus itself.
    lags : Lags
        How long after the stimulus the responses are read. By default as for an Encoder: from the
        response's `kind`, or measured on the training runs.
    cleaning : Cleaning
        By default likewise.
    among : indices or flags
        The channels to decode from. By default all that vary and are finite.
    repeats : {"together", "apart"}
        As an Encoder's: "apart" is for decoding the training stimuli when they are shown again.
    """

    features: FeatureSpace = field(default_factory=Raw)
    lags: Lags | None = None
    cleaning: Cleaning | None = field(default=None, kw_only=True)
    among: Any = field(default=None, kw_only=True, repr=False, metadata={"stored": False})
    repeats: str = field(default="together", kw_only=True)
    device: str | Device = field(default="auto", kw_only=True, metadata={"stored": False})
    state: BackwardFit | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self.features = as_feature_space(self.features)
        checks_repeats(self.repeats)

    def _prepare(self, runs: list[Run]) -> Preparation:
        return Preparation.learn(runs, self.cleaning, self.among)

    def _responses(self, preparation: Preparation, run: Run, stash: Stash | None = None) -> Matrix:
        """They are cleaned as they are read."""
        return preparation.cleaned(run, stash)

    def _all_responses(self, preparation: Preparation, runs: list[Run]) -> list[Matrix]:
        stash = Stash()
        return [stash.keep(self._responses(preparation, run, Stash())) for run in runs]

    def _wanted(self, preparation: Preparation, run: Run, shown: Matrix) -> Matrix:
        """Features less what cleaning takes from the responses, as no decoder could see that."""
        if preparation.level is not None:
            return shown
        # Without `valid`: where the response is censored, the stimulus is still good.
        whole = Run({}, run.response, confounds=run.confounds)
        cleaned = Clean(shown, whole, preparation.cleaning, None, scale=False)
        return Moved(cleaned, cleaned.summary.mean, np.float64)

    def _within(self, memory: str | float | None) -> Self:
        return replace(self, device=on_budget(self.device, memory))

    def _learn(self, runs: list[Run]) -> "_Data":
        targets = Targets.learn(self.features, self.lags, runs, resolve_device(self.device))
        return self._read(runs, self._prepare(runs), targets)

    def _read(self, runs: list[Run], preparation: Preparation, targets: Targets) -> "_Data":
        preparation.check(runs)
        stash = Stash()
        shown = [targets.kept(run, resolve_device(self.device), stash) for run in runs]
        return _Data(
            runs,
            preparation,
            targets,
            self._all_responses(preparation, runs),
            [self._wanted(preparation, *pair) for pair in zip(runs, shown, strict=True)],
            [targets.seen(flags(run)) for run in runs],
        )

    def _showings(self, data: "_Data") -> Showings:
        if checks_repeats(self.repeats):
            return showings_of(data.runs, AT_ONCE)
        return no_repeats([len(run.response) for run in data.runs], AT_ONCE)

    @spooled
    def fit(self, runs: Run | Sequence[Run], *, memory: str | float | None = None) -> Self:
        runs = marked(as_runs(runs), AT_ONCE)
        data = self._within(memory)._learn(runs)
        state = data.fit(data.seen, self._showings(data), Resources.of(self.device, memory))
        records = records_of_targets(runs, data.seen, AT_ONCE, self.repeats)
        self.state = replace(state, seen=all_stretches(runs), runs=records)
        return self

    def info(self) -> dict[str, str]:
        """The lags and the cleaning that the fit used, in words."""
        state = fitted(self.state, self)
        return describe_fit(state.targets, state.preparation)

    def predict(self, response: Response) -> Stream:
        """The decoded features, on the response's clock. A Run's stimulus is not looked at."""
        state, run = fitted(self.state, self), as_run(response)
        responses = np.asarray(self._responses(state.preparation, run))
        values = state.decode(responses, resolve_device(self.device))
        return as_frames(values, state.targets.columns, run.response)

    @spooled
    def score(
        self, runs: Run | Sequence[Run], *, allow_fitted: bool = False, repeats: str | None = None
    ) -> Decoded:
        """How well each feature of held-out `runs` is decoded. The settings are `Model.score`'s."""
        runs, state, device = as_runs(runs), fitted(self.state, self), resolve_device(self.device)
        data = self._read(runs, state.preparation, state.targets)
        exposure = backward_exposure(self)
        if not allow_fitted:
            exposure.refuse(runs)
        seen = none_seen(runs) if allow_fitted else exposure.repeated(runs, repeats)
        scores = data.score([state.decode(each, device) for each in data.responses], seen)
        return replace(scores, repeats_checked=state.runs is not None)

    @spooled
    def cross_validate(
        self,
        runs: Run | Sequence[Run],
        *,
        folds: int | None = None,
        by: str | None = None,
        memory: str | float | None = None,
    ) -> Decoded:
        """Decode each sample by a fit that never saw its stimulus. Folds are `cross_validate`'s.

        Each fold learns the feature space and a shared baseline again, from its training runs.
        """
        runs, resources = marked(as_runs(runs), AT_ONCE), Resources.of(self.device, memory)
        refuse_overlap(runs)
        data = (bounded := self._within(memory))._learn(runs)
        data.targets.refuse_seen(runs)
        showings, span = self._showings(data), data.targets.last - data.targets.first
        splits, seen = (
            make_splits(runs, showings, folds, by, span),
            np.zeros(showings.starts[-1], bool),
        )
        # What is decoded and what is wanted, in float64, and each sample's folds.
        size = sum(len(each) * (16 * each.shape[1] + 16) for each in data.wanted)
        require(size, "holding all that is decoded", "decode fewer features", _DECODED_SHARE)
        resources = replace(resources, budget=max(resources.budget - size, resources.budget // 2))
        decoded, wanted = ([np.full(x.shape, np.nan) for x in data.wanted] for _ in range(2))
        for fold, name in enumerate(splits.names):
            allowed = splits.by_run(training := splits.training_apart(fold))
            seen |= showings.left_out(training, splits.fold == fold)
            own = bounded._relearn(data, training_runs(runs, allowed, name))
            rows = [a & b for a, b in zip(allowed, own.seen, strict=True)]
            state = own.fit(rows, showings, resources)
            places, columns = data.targets.in_common(own.targets)
            for run, labels in enumerate(splits.by_run(splits.fold)):
                if (held := labels == fold).any():
                    values = state.decode(own.responses[run], resources.device)
                    decoded[run][np.ix_(held, places)] = values[np.ix_(held, columns)]
                    wanted[run][np.ix_(held, places)] = own.wanted[run][:][np.ix_(held, columns)]
        return replace(data, wanted=wanted).score(decoded, splits.by_run(seen))

    def _relearn(self, data: "_Data", training: list[Run]) -> "_Data":
        """All the runs as a fit on `training` would see them. Only what differs is read again."""
        preparation, targets = data.preparation, data.targets
        measured = self.cleaning is None and measures_cleaning(training)
        if measured or preparation.level is not None or preparation.variance is not None:
            preparation = replace(self, among=preparation.used)._prepare(training)
            if preparation.cleaning == data.preparation.cleaning:
                responses = self._all_responses(preparation, data.runs)
                data = replace(data, preparation=preparation, responses=responses)
            else:
                data = self._read(data.runs, preparation, targets)
        # A categorical space learns only the names of its columns, so it need not be relearnt.
        if targets.features.categorical and self.lags is not None:
            return data
        own = Targets.learn(self.features, self.lags, training, resolve_device(self.device))
        return data if own.same_space(targets) else self._read(data.runs, preparation, own)

    def weights(self) -> NDArray[Any]:
        """(lags, features, channels), earliest lag first. NaN for channels that are not used."""
        state = fitted(self.state, self)
        every = np.arange(len(state.mean))
        values = state.solution.weights(0, every, resolve_device(self.device))
        return state.preparation.spread_out(np.nan_to_num(values)[::-1].transpose(0, 2, 1))

    def patterns(self, runs: Run | Sequence[Run]) -> NDArray[Any]:
        """(lags, features, channels): the response that goes with a unit of each decoded feature.

        Unlike the weights, which also cancel noise, these can be read as maps. `runs` are
        usually the training runs.
        """
        state, device = fitted(self.state, self), resolve_device(self.device)
        band, zero = state.solution.bands[0], np.zeros(len(state.preparation.used))
        responses = [np.asarray(self._responses(state.preparation, run)) for run in as_runs(runs)]
        decoded = np.concatenate([state.decode(each, device) for each in responses])
        lagged = [band.terms_of(band.window(y, 0, len(y), zero, zero, y.dtype)) for y in responses]
        maps = [patterns(np.concatenate(parts), decoded) for parts in zip(*lagged, strict=True)]
        return state.preparation.spread_out(np.array(maps[::-1]))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder for `load_decoder`."""
        fitted(self.state, self)
        save_decoder(path, self, overwrite)


@dataclass(frozen=True, eq=False)
class _Data:
    """Runs as matrices. Each list has one entry a run."""

    runs: list[Run]
    preparation: Preparation
    targets: Targets
    responses: list[Matrix]
    wanted: Sequence[Matrix]
    seen: list[NDArray[np.bool_]]

    def _level(self, values: Matrix, rows: NDArray[np.bool_]) -> NDArray[np.float64]:
        cuts = (slice(*span) for span in spans(0, len(values), rows_a_block(values)))
        total = sum(values[cut][rows[cut]].sum(axis=0, dtype=np.float64) for cut in cuts)
        return np.asarray(total / rows.sum())

    def fit(
        self, allowed: Sequence[Flags], showings: Showings, resources: Resources
    ) -> BackwardFit:
        origins = showings.by_run(showings.origins())
        runs = [run for run, rows in enumerate(allowed) if rows.any()]
        levels = np.array([self._level(self.wanted[run], allowed[run]) for run in runs])
        mean = np.average(levels, axis=0, weights=[allowed[run].sum() for run in runs])
        if self.preparation.level is not None:
            levels[:] = mean
        solution = fit_backward(
            self.targets,
            [self.responses[run] for run in runs],
            [origins[run] for run in runs],
            [Moved(self.wanted[r], -at, np.float32) for r, at in zip(runs, levels, strict=True)],
            [allowed[run] for run in runs],
            resources,
        )
        return BackwardFit(self.preparation, self.targets, solution, mean)

    def score(self, decoded: list[NDArray[Any]], trained: Sequence[Flags]) -> Decoded:
        """Of the samples that a response follows, but for those whose stimuli were `trained` on."""
        shared, columns = self.preparation.level is not None, self.targets.columns
        followed = [copy(run) for run in self.runs]
        for run, seen in zip(followed, self.seen, strict=True):
            run.valid = seen
        kept, left_out = without(followed, trained, self.preparation.cleaning)
        inputs = [
            Inputs(str(run), [], self.wanted[at], SHARED if shared else f"run {at}", run.valid)
            for at, run in kept.items()
        ]
        budget = job_budget() or memory_budget(None, Device())
        paired = Paired(inputs, [[decoded[at] for at in kept]], [None] * len(inputs), budget)
        paired.n_left_out = left_out
        streams = [
            as_frames(v, columns, r.response) for v, r in zip(decoded, self.runs, strict=True)
        ]
        return Decoded(**vars(score(paired, columns)), decoded=streams)


def backward_exposure(model: BackwardModel) -> Exposure:
    state, tracks = fitted(model.state, model), checks_repeats(model.repeats)
    cleaning = state.preparation.cleaning
    return Exposure(state.seen, state.runs, tracks, AT_ONCE, cleaning, state.targets.refuse_seen)
