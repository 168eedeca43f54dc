"""i2n: whether a model finds the same images hard, against the same distractors, as subjects do."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

from encoding.alignment.evaluation.choices import Choices, read_choices
from encoding.alignment.networks.labels import Texts, as_texts
from encoding.alignment.similarity.patterns import as_numbers
from encoding.results import Quantities, Result, titled
from streams.errors import InputError, listed
from streams.matrices import Values

_LARGEST_D_PRIME = 5
_SHUFFLES = 20


@dataclass(frozen=True)
class Consistency(Result):
    """Means over the splits of the trials into halves.

    Attributes
    ----------
    score
        `raw` / √`ceiling`; NaN if the halves agree no better than chance allows.
    raw
        Pearson's r between the model and one half, over cells of an image and a distractor.
    ceiling
        Pearson's r between the halves.
    shuffled
        The mean `score` of 20 shuffles of the model's images within each object.
    """

    score: float
    raw: float
    ceiling: float
    shuffled: float
    images: int
    trials: int

    quantities: ClassVar[Quantities] = {
        **titled(score="consistency", raw="r with half of the trials", ceiling="r between halves"),
        **titled(shuffled="consistency when shuffled", images="images", trials="trials"),
    }


def i2n(
    probabilities: ArrayLike,
    choices: Any,
    *,
    images: Iterable[Any] | None = None,
    classes: Iterable[Any] | None = None,
    splits: int = 2,
    seed: int = 0,
) -> Consistency:
    """Normalised image-by-distractor consistency, as Brain-Score computes it.

    The model's error rate for an image of object o against distractor d is p_d / (p_d + p_o). For
    it and for the subjects, d′ = Φ⁻¹(1 − errors) − Φ⁻¹(mean errors of d's images against o), is
    clipped to ±5, and loses its mean over the images of each (o, d).

    Parameters
    ----------
    probabilities : (images, classes)
        The model's. A DataFrame brings its own names.
    choices
        What `read_choices` returns or takes. The model needs every image and object in it.
    images, classes
        The names of the rows and of the columns, as the trials spell them.
    splits, seed
        The defaults make Brain-Score's own two splits. More splits give a steadier score.
    """
    trials = read_choices(choices)
    if isinstance(probabilities, pd.DataFrame):
        images = probabilities.index if images is None else images
        classes = probabilities.columns if classes is None else classes
    if images is None or classes is None:
        raise InputError("name the rows and columns of the probabilities with images= and classes=")
    if splits < 1:
        raise InputError(f"splits must be at least 1, not {splits}")
    names, labels = as_texts(images), as_texts(classes)
    values = as_numbers(probabilities, "the probabilities")
    if values.shape != (len(names), len(labels)):
        raise InputError(
            f"the probabilities have the shape {values.shape}, but {len(names)} images and "
            f"{len(labels)} classes are named"
        )
    if not ((values >= 0) & (values <= 1)).all():
        raise InputError("probabilities must lie from 0 to 1; pass logits through a softmax")
    shown, first, rows = np.unique(
        locate(trials.image, names, "images", trials), return_index=True, return_inverse=True
    )
    truth = locate(trials.target, labels, "objects", trials)[first]
    values = values[shown]
    cells = rows * len(labels) + locate(trials.distractor, labels, "objects", trials)

    def subjects(chosen: NDArray[np.intp]) -> Values:
        errors = np.bincount(cells[chosen], ~trials.correct[chosen], values.size)
        counts = np.bincount(cells[chosen], minlength=values.size)
        return _d_primes(_ratio(errors, counts).reshape(values.shape), truth)

    own = np.arange(len(shown)), truth
    errors = _ratio(values, values + values[own][:, None])
    errors[own] = np.nan
    model = _d_primes(errors, truth)
    orders, rng = np.tile(own[0], (_SHUFFLES, 1)), np.random.default_rng(seed)
    for label in np.unique(truth):
        orders[:, truth == label] = rng.permuted(orders[:, truth == label], axis=1)
    halving, scores = np.random.RandomState(seed), []
    for _ in range(splits):
        one, other = map(subjects, np.split(halving.permutation(len(trials)), [len(trials) // 2]))
        shuffled = sum(_correlation(one, model[order]) for order in orders) / _SHUFFLES
        common = np.isfinite(one + other).sum()
        scores.append([_correlation(one, model), _correlation(one, other), shuffled, common])
    raw, ceiling, control, compared = np.transpose(scores)
    # Within two standard errors of 0, a ceiling would turn noise into any score at all.
    reliable = ceiling.mean() * np.sqrt(compared.mean()) > 2
    root = np.sqrt(np.where(reliable & (ceiling > 0), ceiling, np.nan))
    return Consistency(
        score=float(np.mean(raw / root)),
        raw=float(raw.mean()),
        ceiling=float(ceiling.mean()),
        shuffled=float(np.mean(control / root)),
        images=len(shown),
        trials=len(trials),
    )


def locate(wanted: Texts, names: Texts, what: str, trials: Choices) -> NDArray[np.intp]:
    """Where each name in the trials stands among `names`."""
    index = pd.Index(names)
    if not index.is_unique:
        twice = index[index.duplicated()].unique().tolist()
        raise InputError(f"several {what} share the names {listed(twice, 3)}; name each apart")
    found: NDArray[np.intp] = index.get_indexer(wanted)
    if (found < 0).any():
        raise InputError(
            f"{trials.name} has the {what} {listed(np.unique(wanted[found < 0]).tolist(), 3)}, "
            f"which are not among those given ({listed(names.tolist(), 3)}); spell both alike, or "
            "drop those trials"
        )
    return found


def _ratio(above: NDArray[Any], below: NDArray[Any]) -> Values:
    ratio: Values = np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0)
    return ratio


def _by_object(values: Values, truth: NDArray[np.intp]) -> Values:
    """(objects, distractors): the mean of the known cells over each object's images."""
    means = pd.DataFrame(values).groupby(truth).mean().reindex(range(values.shape[1]))
    return np.asarray(means, np.float64)


def _d_primes(errors: Values, truth: NDArray[np.intp]) -> Values:
    false_alarms = _by_object(errors, truth).T[truth]
    with np.errstate(invalid="ignore"):  # always wrong, and never a false alarm: undefined
        d_primes = ndtri(1 - errors) - ndtri(false_alarms)
    clipped: Values = np.clip(d_primes, -_LARGEST_D_PRIME, _LARGEST_D_PRIME)
    return clipped - _by_object(clipped, truth)[truth]


def _correlation(first: Values, second: Values) -> float:
    known = ~np.isnan(first + second)
    a, b = first[known], second[known]
    if len(a) < 3 or min(np.ptp(a), np.ptp(b)) < 1e-9:
        return np.nan
    return float(np.corrcoef(a, b)[0, 1])
