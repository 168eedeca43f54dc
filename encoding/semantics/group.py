"""The subjects of a space, with the channels that each gives, and the test on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.design.resources import Resources
from encoding.model import Model
from encoding.semantics.components import Scatter, leading
from encoding.semantics.features import SharedFeatures
from encoding.semantics.folds import Fold, StretchFold, SubjectFold, blocks_of
from encoding.semantics.mirrors import Rivals, StimulusScatter
from encoding.semantics.sharpening import sharpened
from encoding.semantics.significance import ComponentTest, bootstrap_components
from encoding.semantics.subjects import Subject, Tunings
from encoding.semantics.training import TrainingData, nothing_kept
from streams.compute.devices import Device
from streams.compute.memory import OutOfMemoryError, format_size, with_room
from streams.errors import InputError
from streams.matrices import Indices, Values
from streams.sources import block_bytes

Models = Model | Iterable[Model] | Mapping[str, Model]

MOST_FEATURES = 16_384
_FEWEST_CHANNELS = 8
_REFITTED_CHANNELS = 4096
_NUISANCES, _CHANNELS_A_NUISANCE = 10, 20
_HELD_BYTES = 2**29
_ROWS_AT_ONCE = 1024


def by_subject(models: Models) -> dict[str, Model]:
    if isinstance(models, Mapping):
        named = {str(name): model for name, model in models.items()}
    else:
        several = isinstance(models, Iterable) and not isinstance(models, str)
        listed: list[Any] = list(models) if several else [models]  # type: ignore[arg-type]
        named = {f"subject {number}": model for number, model in enumerate(listed, 1)}
    if not named:
        raise InputError("no models were given")
    return named


@dataclass(frozen=True, eq=False)
class SubjectGroup:
    subjects: list[Subject]
    features: SharedFeatures
    chosen: list[Indices]
    tunings: list[Tunings]
    trainings: list[TrainingData | None]
    resources: Resources

    @classmethod
    def of(
        cls,
        subjects: list[Subject],
        features: SharedFeatures,
        count: int | None,
        min_r2: float,
        channels: Any,
        runs: Any,
        device: str | Device,
        memory: str | float | None,
    ) -> Self:
        resources = Resources.of(device, memory)
        _check_size(len(features), len(subjects) + 3, resources.budget)
        resources = replace(
            resources, device=with_room(resources.device, _on_card(subjects, features))
        )
        if len(subjects) > 1 and not isinstance(runs, Mapping | None):
            raise InputError("for a group, `runs` must map each subject's name to its runs")
        for one, other in combinations(subjects, 2):
            if np.array_equal(one.solution.cv_r2, other.solution.cv_r2, equal_nan=True):
                raise InputError(
                    f"{one.name} and {other.name} are the same model, so leaving one out would "
                    "hold nothing out; give each subject once"
                )
        chosen, tunings = [], []
        for each, allowed in zip(subjects, _for_each(subjects, channels, "channels"), strict=True):
            chosen.append(best := each.best(count, min_r2, allowed))
            if len(best) < _FEWEST_CHANNELS:
                raise InputError(
                    f"{each.name} gives {len(best)} channels with a cross-validated R² above "
                    f"{min_r2:g}, and a space needs {_FEWEST_CHANNELS}; see its `cv_r2`, or allow "
                    "more channels"
                )
            lazy = each.tunings(best, features.places(each), features.scale, resources.device)
            tunings.append(lazy.held(min(resources.budget // 4, _HELD_BYTES) // len(subjects)))
        trainings = [
            TrainingData.kept(each)
            if given is None
            else TrainingData.of(each, given, resources.device)
            for each, given in zip(subjects, _for_each(subjects, runs, "runs"), strict=True)
        ]
        block = block_bytes(resources.budget)
        trainings = [each and replace(each, block_bytes=block) for each in trainings]
        return cls(subjects, features, chosen, tunings, trainings, resources)

    def present(self, scatters: Sequence[Scatter]) -> NDArray[np.bool_]:
        """(subjects, features): whether it has weights that are more than rounding."""
        power = np.array([each.covariance.diagonal() + each.mean**2 for each in scatters])
        present = power > 1e-10 * power.max(axis=1, keepdims=True)
        if (shared := int(present.all(axis=0).sum())) < 2:
            raise InputError(
                f"a space needs at least 2 features that vary in every subject's stimuli, and "
                f"there {'is' if shared else 'are'} {shared}; check that their names agree"
            )
        return np.asarray(present)

    def sharpened(
        self, axes: Values, common: Indices, scatters: Sequence[Scatter]
    ) -> Values | None:
        """The components fitted again, unless a model has kept nothing of its stimulus."""
        trainings = [each for each in self.trainings if each is not None]
        if len(trainings) < len(self.subjects):
            return None
        scores = []
        for tunings, scatter in zip(self.tunings, scatters, strict=True):
            # Beyond the group's components, a subject's are mostly noise shared by its channels.
            pulled = scatter.within(common) @ axes[common].astype(np.float32)
            taken = pulled @ np.linalg.pinv(axes[common].T @ pulled, 1e-6) @ pulled.T
            extra = min(_NUISANCES, len(tunings.merit) // _CHANNELS_A_NUISANCE)
            variance, own = leading(scatter.within(common) - taken.astype(np.float32), extra + 1)
            own = own[:, :extra][:, variance[:extra] > 1e-4 * scatter.covariance.trace()]
            readout = np.zeros((len(axes), axes.shape[1] + own.shape[1]))
            readout[common] = np.hstack([axes[common], own])
            scores.append(tunings.along(readout) - scatter.mean @ readout)
        return sharpened(trainings, self.chosen, scores, self.features, axes, self.resources.device)

    def test(
        self, common: Indices, count: int, draws: int, level: float, seed: int
    ) -> ComponentTest:
        _check_size(len(self.features), len(self.subjects) + 24, self.resources.budget)
        trainings = []
        for subject, training in zip(self.subjects, self.trainings, strict=True):
            if training is None:
                raise nothing_kept(subject, "stimulus")
            trainings.append(training)
        if len(trainings) > 1:
            folds, held_out = self._subject_folds(trainings, common, count), "each subject"
        else:
            folds = self._stretch_folds(trainings[0], common, count)
            held_out = "stretches and channels"
        return bootstrap_components(folds, count, draws, level, held_out, seed)

    def _stimulus(self, training: TrainingData, common: Indices) -> StimulusScatter:
        places, scale = self.features.places(training.subject)[common], self.features.scale[common]
        return StimulusScatter.of(training, places, scale, self.resources.device)

    def _subject_folds(
        self, trainings: list[TrainingData], common: Indices, count: int
    ) -> Iterator[Fold]:
        pooled = reduce(
            StimulusScatter.beside, (self._stimulus(each, common) for each in trainings)
        )
        rivals = Rivals.of(pooled, self.features.scale[common], count)
        scatters = [Scatter.of(each, self.resources.device) for each in self.tunings]
        for tunings, scatter in zip(self.tunings, scatters, strict=True):
            others = reduce(np.add, (s.within(common) for s in scatters if s is not scatter))
            yield SubjectFold(others, rivals.against(others), tunings, scatter, common)

    def _stretch_folds(self, training: TrainingData, common: Indices, count: int) -> Iterator[Fold]:
        subject, device, scale = (
            training.subject,
            self.resources.device,
            self.features.scale[common],
        )
        channels = subject.best(_REFITTED_CHANNELS, 0, self.chosen[0])
        places, every = self.features.places(subject)[common], np.arange(len(channels))
        stretches, merit = training.stretches(), subject.merit[channels]
        refits = (each.refitted(channels, self.resources) for each in stretches)
        parts = [np.asarray(each.tunings(every, places, scale, device).rows) for each in refits]
        stimuli = [self._stimulus(each, common) for each in stretches]
        for at, held_out in enumerate(parts):
            rest = reduce(np.add, parts[:at] + parts[at + 1 :])
            # The rivals, like the components, must not have seen the held-out stimuli.
            seen = reduce(StimulusScatter.__add__, stimuli[:at] + stimuli[at + 1 :])
            tested = (blocks_of(len(merit), 2) + at) % 2 == 0
            learnt = Scatter.of(Tunings(rest[~tested], merit[~tested]), device).covariance
            rivals = Rivals.of(seen, scale, count).against(learnt)
            yield StretchFold(learnt, rivals, held_out[tested], rest[tested], merit[tested])


def _for_each(subjects: Sequence[Subject], setting: Any, name: str) -> list[Any]:
    """A setting that was given once for all subjects, or in a mapping for some."""
    if not isinstance(setting, Mapping):
        return [setting] * len(subjects)
    names, given = [each.name for each in subjects], {str(k): v for k, v in setting.items()}
    if unknown := [key for key in given if key not in names]:
        raise InputError(f"{name} are given for {unknown}, but the subjects are {names}")
    return [given.get(each) for each in names]


def _on_card(subjects: Sequence[Subject], features: SharedFeatures) -> int:
    """The bytes for a few covariances of the features, and a few blocks of the design."""
    widest = max(len(features), *(each.space.band.width for each in subjects))
    columns = max(sum(band.size for band in each.solution.bands) for each in subjects)
    return 16 * (widest**2 + _ROWS_AT_ONCE * columns)


def _check_size(features: int, matrices: int, budget: int) -> None:
    if features > MOST_FEATURES:
        raise InputError(
            f"a space can have {MOST_FEATURES:,} features at most, and these models have "
            f"{features:,}; fit them on fewer"
        )
    if (size := 4 * matrices * features**2) > budget:
        raise OutOfMemoryError(
            f"the covariances of {features:,} features take {format_size(size)}, and the memory "
            f'budget is {format_size(budget)}; pass memory="{format_size(1.02 * size)}" or more'
        )
