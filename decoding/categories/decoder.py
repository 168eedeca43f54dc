"""Decoding which categories were present, from the responses that follow them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from decoding.categories.channels import best_channels, restricted
from decoding.categories.hierarchical.fit import HierarchicalFit, fit_hierarchy
from decoding.categories.scenes import as_scenes, splits_of
from decoding.categories.scores import DecodedCategories, score_categories
from decoding.responses import Joined, Preparation, Response, as_run, check_alike, fitted, flags
from decoding.saving import save_decoder
from decoding.targets import AT_ONCE, Targets, describe_fit
from encoding.design.recipe import as_runs, channels_of
from encoding.features.base import FeatureSpace
from encoding.features.categories.space import Categories
from encoding.features.categories.taxonomy import Taxonomy
from encoding.holdout.folds import Folds
from encoding.holdout.record import (
    RunRecord,
    checks_repeats,
    leaves_out_repeats,
    records_of_targets,
    trained_on,
    without,
)
from encoding.holdout.recordings import Stretch, all_stretches, refuse_seen
from encoding.holdout.showings import first_showings
from encoding.lags import Lags
from streams.channels import Columns
from streams.cleaning import Cleaning
from streams.compute.devices import HOST, Device, resolve_device
from streams.compute.memory import memory_budget, on_budget
from streams.compute.spool import spooled
from streams.compute.stash import Stash
from streams.errors import InputError, check_count
from streams.events import EventTable
from streams.matrices import LazyMatrix
from streams.run import Run
from streams.storage.files import PathLike
from streams.storage.records import storable
from streams.stream import Stream


@storable("category fit")
@dataclass(frozen=True, eq=False)
class CategoryFit:
    preparation: Preparation
    targets: Targets
    hierarchy: HierarchicalFit
    recordings: tuple[Stretch, ...] = ()
    """Those that were fitted, which may not be scored."""
    runs: list[RunRecord] | None = None
    """None in a fit by the first release."""


@storable("category decoder")
@dataclass(eq=False)
class CategoryDecoder:
    """A `HierarchicalDecoder` for runs: it cleans the responses, and reads them at several lags.

    A category is present in a sample if a label covers any of it. Penalties are chosen with whole
    runs held out, or with blocks if one run has most of the samples. Runs with the same sequence
    of labels stay in one fold.

    Parameters
    ----------
    features : Categories, Events, or a feature space whose values are 0 and 1
    lags, cleaning, among, repeats
        As for `BackwardModel`.
    n_channels : int
        Keep only this many: those that the categories predict best within the training runs.
    stimulus : str
        Which of each run's stimuli holds the labels, if several are tables of events.
    """

    features: FeatureSpace = field(default_factory=Categories)
    lags: Lags | None = None
    cleaning: Cleaning | None = field(default=None, kw_only=True)
    among: Any = field(default=None, kw_only=True, repr=False, metadata={"stored": False})
    n_channels: int | None = field(default=None, kw_only=True)
    stimulus: str | None = field(default=None, kw_only=True)
    repeats: str = field(default="together", kw_only=True)
    device: str | Device = field(default="auto", kw_only=True, metadata={"stored": False})
    state: CategoryFit | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.features, FeatureSpace):
            raise TypeError(f"expected a feature space such as Categories(), not {self.features!r}")
        if self.n_channels is not None:
            check_count("n_channels", self.n_channels, 1)

    @spooled
    def fit(self, runs: Run | Sequence[Run], *, memory: str | float | None = None) -> Self:
        runs, device = self._labelled(runs), on_budget(self.device, memory)
        targets = Targets.learn(self.features, self.lags, runs, device)
        preparation = Preparation.learn(runs, self.cleaning, self.among)
        seen = [targets.seen(flags(run)) for run in runs]
        labels = [_present(targets, run, device) for run in runs]
        taxonomy, counts = _taxonomy(targets), [int(rows.sum()) for rows in seen]
        scenes = [as_scenes(*pair, taxonomy) for pair in zip(runs, labels, strict=True)]
        together = checks_repeats(self.repeats)
        folds = splits_of(scenes, counts, targets.last - targets.first, together)
        searched = None
        if (count := self.n_channels) is not None and count < len(preparation.used):
            # Channels chosen with a fold's help would flatter it, and its penalty would be too
            # small. So some folds choose channels for the search, and only the others judge.
            judging = slice(-(len(folds.test) // 2), None)
            folds = Folds(folds.train[judging], folds.test[judging])
            others = restricted(runs, seen, np.all(folds.train, axis=0), targets.first)
            trial = best_channels(preparation, targets, others, count, device, memory)
            searched = _Following(trial, targets, runs, seen)
            preparation = best_channels(preparation, targets, runs, count, device, memory)
        hierarchy = fit_hierarchy(
            _Following(preparation, targets, runs, seen),
            np.concatenate([each[rows] for each, rows in zip(labels, seen, strict=True)]),
            taxonomy,
            folds,
            None,
            device,
            memory_budget(memory, HOST),
            searched,
        )
        records = records_of_targets(scenes, seen, AT_ONCE, self.repeats)
        self.state = CategoryFit(preparation, targets, hierarchy, all_stretches(runs), records)
        return self

    def _labelled(self, runs: Run | Sequence[Run]) -> list[Run]:
        """The runs, each with its labels as its only stimulus."""
        found = [copy.copy(run) for run in as_runs(runs)]
        for run in found:
            if isinstance(named := run.stimulus, Mapping):
                tables = [name for name, each in named.items() if isinstance(each, EventTable)]
                names = [self.stimulus] if self.stimulus else tables or list(named)
                if len(names) != 1 or names[0] not in named:
                    raise InputError(
                        f"{run} has the stimuli {list(named)}; name the labels with stimulus=..."
                    )
                run.stimulus = named[names[0]]
        return found

    @property
    def taxonomy(self) -> Taxonomy:
        """The categories, in the order of the columns."""
        return fitted(self.state, self).hierarchy.taxonomy

    def info(self) -> dict[str, str]:
        """The lags and the cleaning that the fit used, in words."""
        state = fitted(self.state, self)
        return describe_fit(state.targets, state.preparation)

    def predict_proba(self, response: Response) -> Stream:
        """(samples, categories), at the times of the stimulus. NaN where no response follows."""
        state, run = fitted(self.state, self), as_run(response)
        return self._as_stream(run, state.hierarchy.probabilities(self._logits(run)))

    def _logits(self, run: Run) -> NDArray[np.float64]:
        state = fitted(self.state, self)
        seen = state.targets.seen(flags(run))
        following = _Following(state.preparation, state.targets, [run], [seen])
        logits = np.full((len(seen), len(self.taxonomy)), np.nan)
        logits[seen] = state.hierarchy.logits(following, resolve_device(self.device))
        return logits

    def _as_stream(self, run: Run, values: NDArray[Any]) -> Stream:
        like, columns = run.response, Columns.of(name=self.taxonomy.names)
        return Stream.from_array(
            values, like.rate, start=like.start, channels=columns, name=str(run)
        )

    @spooled
    def score(
        self,
        runs: Run | Sequence[Run],
        *,
        n_permutations: int = 1000,
        seed: int = 0,
        allow_fitted: bool = False,
        repeats: str | None = None,
    ) -> DecodedCategories[Self]:
        """How well each category of held-out `runs` is decoded, and whether that beats chance.

        `allow_fitted` and `repeats` are those of `Model.score`.
        """
        check_count("n_permutations", n_permutations, 1)
        check_count("seed", seed, 0)
        state, runs = fitted(self.state, self), self._labelled(runs)
        if not allow_fitted:
            refuse_seen(runs, state.recordings, "decoder")
        truth = [_present(state.targets, run, resolve_device(self.device)) for run in runs]
        logits = [self._logits(run) for run in runs]
        decoded = [
            self._as_stream(run, state.hierarchy.probabilities(each))
            for run, each in zip(runs, logits, strict=True)
        ]
        scenes = [as_scenes(*pair, self.taxonomy) for pair in zip(runs, truth, strict=True)]
        left_out = 0
        if leaves_out_repeats(repeats, checks_repeats(self.repeats)) and not allow_fitted:
            left_out = _blank_trained(scenes, logits, state.runs)
        origins = first_showings(scenes, AT_ONCE, conditions=True)
        found = score_categories(
            self, state.hierarchy, decoded, logits, truth, origins, n_permutations, seed
        )
        return replace(found, n_left_out=left_out)

    def weights(self) -> NDArray[Any]:
        """(lags, categories, channels), of each category's logit given its parents.

        The earliest lag is first, and channels that are not used are NaN.
        """
        state = fitted(self.state, self)
        shape = (len(self.taxonomy), -1, len(state.preparation.used))
        by_lag = np.asarray(state.hierarchy.weights).reshape(shape).transpose(1, 0, 2)
        return state.preparation.spread_out(by_lag)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder for `load_decoder`."""
        fitted(self.state, self)
        save_decoder(path, self, overwrite)


@spooled
def decode_categories(
    training: Run | Sequence[Run],
    testing: Run | Sequence[Run],
    features: FeatureSpace | None = None,
    lags: Lags | None = None,
    *,
    cleaning: Cleaning | None = None,
    among: Any = None,
    n_channels: int | None = None,
    stimulus: str | None = None,
    repeats: str = "together",
    n_permutations: int = 1000,
    seed: int = 0,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> DecodedCategories[CategoryDecoder]:
    """Fit a `CategoryDecoder` on the `training` runs, and score it on the `testing` runs."""
    check_count("n_permutations", n_permutations, 1)
    check_count("seed", seed, 0)
    decoder = CategoryDecoder(
        features or Categories(),
        lags,
        cleaning=cleaning,
        among=among,
        n_channels=n_channels,
        stimulus=stimulus,
        repeats=repeats,
        device=device,
    )
    # A fault in the held-out runs is better found before the fit than after it.
    training, testing = decoder._labelled(training), decoder._labelled(testing)
    harm = "it is among both the training and the testing runs; choose one"
    refuse_seen(testing, all_stretches(training), "decoder", harm)
    check_alike(testing, channels_of(training[0].response), training[0].response.rate)
    targets = Targets.learn(decoder.features, lags or Lags(0, 0), training, resolve_device(device))
    for run in testing:
        _present(targets, run, resolve_device(device))
    decoder.fit(training, memory=memory)
    return decoder.score(testing, n_permutations=n_permutations, seed=seed)


def _blank_trained(
    scenes: list[Run], logits: list[NDArray[np.float64]], records: list[RunRecord] | None
) -> int:
    """Set the logits of the samples that were trained on to NaN, and count those."""
    followed = [copy.copy(run) for run in scenes]
    for run, each in zip(followed, logits, strict=True):
        run.valid = ~np.isnan(each[:, 0])
    seen = trained_on(followed, records, AT_ONCE)
    for each, rows in zip(logits, seen, strict=True):
        each[rows] = np.nan
    return without(followed, seen, Cleaning(None, "shared", False))[1]


def _taxonomy(targets: Targets) -> Taxonomy:
    if isinstance(targets.features, Categories):
        return targets.features.taxonomy  # type: ignore[no-any-return]
    numbered = [f"column {at}" for at in range(len(targets.columns))]
    return Taxonomy(list(targets.columns.describe().get("name", numbered)))


def _present(targets: Targets, run: Run, device: Device) -> NDArray[np.bool_]:
    values = targets.of(run, device)
    if not targets.features.categorical and not np.isin(values, (0, 1)).all():
        raise InputError(
            f"{run}: {targets.features!r} gives values other than 0 and 1 at the response's rate; "
            "use Categories() for labels by time, or a BackwardModel for continuous features"
        )
    return np.asarray(np.abs(values) > 1e-6)


class _Following(LazyMatrix):
    """For each chosen sample, the cleaned responses at every lag. Outside a run they are zero."""

    def __init__(
        self,
        preparation: Preparation,
        targets: Targets,
        runs: Sequence[Run],
        chosen: Sequence[NDArray[np.bool_]],
    ) -> None:
        self.lags = range(targets.first, targets.last + 1)
        gap = max(-targets.first, targets.last, 0)
        stash = Stash()
        joined = Joined([preparation.cleaned(run, stash) for run in runs], gap, before=gap)
        self.responses = Stash().keep(joined)
        self.rows = np.concatenate(
            [at + np.flatnonzero(c) for at, c in zip(joined.starts, chosen, strict=False)]
        )
        self.shape = (len(self.rows), len(self.lags) * len(preparation.used))
        self.dtype = self.responses.dtype

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        (first, last, step), width = columns.indices(self.shape[1]), self.responses.shape[1]
        rows, parts = self.rows[start:stop], []
        for lag, at in zip(self.lags, range(0, self.shape[1], width), strict=True):
            if at < last and first < at + width:
                own = slice(max(first - at, 0), last - at)
                parts.append(
                    self.responses[rows[0] + lag : rows[-1] + lag + 1, own][rows - rows[0]]
                )
        return np.hstack(parts)[:, ::step]
