"""Held-out classification of samples or trials, at one time or at each time after onset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from decoding.classification.discriminant import checked_classes, fit_discriminant
from encoding.holdout.folds import deal, within_classes
from encoding.results import Quantities, Quantity, Result, titled
from streams.compute.devices import to_host
from streams.ephys.trials import Trials, as_labels
from streams.errors import InputError, check_count, first_true

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_FOLDS, _MOST_GROUPS = 5, 20


@dataclass(frozen=True, eq=False, repr=False)
class Classification(Result):
    """Held-out answers. Accuracy is the mean over classes, so that chance is 1 / classes.

    Attributes
    ----------
    classes : The distinct labels, sorted.
    truth, fold : Each sample's place in `classes`, and the fold or run that held it out.
    probabilities : (samples, classes).
    """

    classes: NDArray[Any]
    truth: NDArray[np.intp]
    fold: NDArray[np.intp]
    probabilities: NDArray[np.float64]

    @property
    def predicted(self) -> NDArray[Any]:
        return np.asarray(self.classes[self.probabilities.argmax(axis=1)])

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.asarray(self.probabilities.argmax(axis=1) == self.truth)

    @property
    def accuracy(self) -> float:
        return _balanced(self.correct, self.truth)

    @property
    def chance(self) -> float:
        return 1 / len(self.classes)

    @property
    def by_fold(self) -> NDArray[np.float64]:
        """The accuracy in each fold."""
        held = [self.fold == fold for fold in np.unique(self.fold)]
        return np.array([_balanced(self.correct[rows], self.truth[rows]) for rows in held])

    @property
    def confusion(self) -> "pd.DataFrame":
        """Counts, with a row for each true class and a column for each answer."""
        import pandas as pd

        counts = np.zeros((len(self.classes),) * 2, int)
        np.add.at(counts, (self.truth, self.probabilities.argmax(axis=1)), 1)
        names = (pd.Index(self.classes, name=name) for name in ("shown", "decoded"))
        return pd.DataFrame(counts, *names)

    @property
    def table(self) -> "pd.DataFrame":
        """The `confusion` counts."""
        return self.confusion

    @property
    def quantities(self) -> Quantities:
        return {str(name): Quantity(f"decoded as {name}", "samples") for name in self.classes}

    def __repr__(self) -> str:
        return (
            f"Classification({self.accuracy:.1%} right, chance {self.chance:.1%}; "
            f"{len(self.classes)} classes, {len(self.truth):,} samples)"
        )


def _balanced(correct: NDArray[Any], truth: NDArray[np.intp]) -> float:
    return float(np.average(correct, weights=1 / np.bincount(truth)[truth]))


@dataclass(frozen=True, eq=False, repr=False)
class TimeCourse(Result):
    """Held-out accuracy in each bin, at `times` in seconds from onset (the bins' middles).

    `generalisation[i, j]` is the accuracy in bin j of the classifiers that were trained in bin i.
    """

    times: NDArray[np.float64]
    generalisation: NDArray[np.float64]
    chance: float

    quantities: ClassVar[Quantities] = {
        "times": Quantity("time", "s"),
        **titled(accuracy="accuracy", chance="chance"),
    }

    @property
    def accuracy(self) -> NDArray[np.float64]:
        return self.generalisation.diagonal()

    def plot(self) -> "Figure":
        from decoding.figures import draw_time_course

        return draw_time_course(self.times, self.generalisation, self.chance)

    def __repr__(self) -> str:
        return (
            f"TimeCourse(at best {self.accuracy.max():.1%}, at "
            f"{self.times[self.accuracy.argmax()]:g} s; chance {self.chance:.1%})"
        )


def classify(
    responses: ArrayLike,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    folds: int | None = None,
) -> Classification:
    """Classify each row of (samples, channels) by a discriminant that was fitted without it.

    Parameters
    ----------
    groups : one label a sample, such as its run
        Whole groups are held out. Without them, each class is cut into `folds` parts (5 by
        default), and neighbours with one label stay together, as in a block design. A class
        that is one block is then refused, as it cannot be told from drift.
    """
    return classify_versions([_numbers(responses, 2, "(samples, channels)")], labels, groups, folds)


def classify_versions(
    versions: Sequence[NDArray[Any]], labels: ArrayLike, groups: ArrayLike | None, folds: int | None
) -> Classification:
    """As `classify`, with each fold choosing among versions of the responses by its own folds."""
    names, classes, fold = _labelled(len(versions[0]), labels, groups, folds)
    probabilities = np.empty((len(classes), len(names)))
    for held in (fold == each for each in np.unique(fold)):
        training = [values[~held] for values in versions]
        found = fit_discriminant(training, classes[~held], fold[~held], len(names))
        probabilities[held] = found.probabilities(versions[found.version][held])
    return Classification(names, classes, fold, probabilities)


def decode_over_time(
    trials: Trials | ArrayLike,
    first: float,
    last: float,
    width: float = 0.05,
    *,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    folds: int | None = None,
) -> TimeCourse:
    """Classify trials in each bin of `width` seconds, from `first` to `last` seconds after onset.

    `trials` are `Trials`, whose stimuli are the default `labels`, or an array of (trials, bins,
    channels) that is binned already. Every bin has the same folds, which are as in `classify`.
    """
    if not 0 < width <= last - first + 1e-9:
        raise InputError(f"no bin of {width!r} s fits from {first:g} to {last:g} s")
    edges = np.round(first + width * np.arange(int((last - first) / width + 1e-6) + 1), 9)
    binned: Any = trials
    order = None
    if isinstance(trials, Trials):
        labels = trials.shown if labels is None else labels
        order = np.argsort(trials.onsets, kind="stable")
        binned = np.stack([trials.counts(*edges[i : i + 2]) for i in range(len(edges) - 1)], 1)
    values = _numbers(binned, 3, "(trials, bins, channels)")
    if values.shape[1] != len(edges) - 1:
        raise InputError(
            f"{first:g} to {last:g} s hold {len(edges) - 1} bins of {width:g} s, but the trials "
            f"have {values.shape[1]}"
        )
    names, classes, fold = _labelled(len(values), labels, groups, folds, order)
    bins = range(values.shape[1])
    correct = np.empty((len(bins), len(bins), len(values)), bool)
    for held in (fold == each for each in np.unique(fold)):
        training, tested = values[~held], values[held]
        for index in bins:
            found = fit_discriminant([training[:, index]], classes[~held], fold[~held], len(names))
            answers = [found.evidence(tested[:, other]).argmax(axis=1) for other in bins]
            correct[index][:, held] = answers == classes[held]
    accuracy = np.apply_along_axis(_balanced, 2, correct, classes)
    return TimeCourse(np.asarray(edges[:-1] + width / 2, float), accuracy, 1 / len(names))


def _numbers(responses: ArrayLike, ndim: int, shape: str) -> NDArray[np.float64]:
    """Finite values. Channels with none at all are left out."""
    values = np.asarray(to_host(responses), np.float64)
    if values.ndim != ndim or not values.size:
        raise InputError(f"the responses must be {shape}, not {values.shape}")
    absent = ~np.isfinite(values).reshape(-1, values.shape[-1]).any(axis=0)
    if len(places := np.argwhere(~np.isfinite(values) & (~absent | absent.all()))):
        place = places[0]
        raise InputError(
            f"channel {place[-1]} is {values[tuple(place)]} in sample {place[0]}; leave out that "
            "sample or that channel"
        )
    return values[..., ~absent]


def _labelled(
    count: int,
    labels: ArrayLike | None,
    groups: ArrayLike | None,
    folds: int | None,
    order: NDArray[np.intp] | None = None,
) -> tuple[NDArray[Any], NDArray[np.intp], NDArray[np.intp]]:
    """The distinct labels, each sample's class, and its fold. `order` is that of recording."""
    for name, given in (("labels", labels), ("groups", labels if groups is None else groups)):
        values = to_host(given)
        if values.shape != (count,):
            raise InputError(f"there are {count} samples, but `{name}` has shape {values.shape}")
        if (at := first_true(values != values)) is not None:
            raise InputError(f"`{name}` is NaN for sample {at}; leave that sample out")
    if folds is not None:
        check_count("folds", folds, 2)
    names, classes = checked_classes(as_labels(to_host(labels)))
    if groups is None:
        order = np.arange(count) if order is None else order
        _refuse_single_blocks(names, classes[order])
        fold = np.empty(count, np.intp)
        fold[order] = within_classes(classes[order], folds or _FOLDS)
    else:
        kinds, which = np.unique(to_host(groups), return_inverse=True)
        fold = folds_of_groups(len(kinds), folds)[which]
    for index, name in enumerate(names):
        if len(np.unique(fold[classes == index])) < 2:
            raise InputError(
                f"class '{name}' occurs in only one {'sample' if groups is None else 'fold'}, so "
                "it cannot be both learnt and tested; add more of it, or leave it out"
            )
    return names, classes, fold


def folds_of_groups(count: int, folds: int | None) -> NDArray[np.intp]:
    """The fold of each of `count` groups. Neighbours share one if there are too many."""
    return deal(count, min(folds or _MOST_GROUPS, count)).astype(np.intp)


def _refuse_single_blocks(names: NDArray[Any], classes: NDArray[np.intp]) -> None:
    """No test of the responses can tell a class from an offset that lasts as long as it does."""
    blocks = np.bincount(classes[np.diff(classes, prepend=-1) != 0])
    if (index := first_true((blocks == 1) & (np.bincount(classes) > 1))) is not None:
        raise InputError(
            f"all {np.sum(classes == index)} samples of class '{names[index]}' are consecutive, so "
            "any slow drift would be decoded as that class; it needs two separate blocks or more. "
            "If the trials were recorded in mixed order and sorted afterwards, give them in the "
            "order of recording, or pass `groups`, such as each trial's run or repeat"
        )
