"""The directions in the stimulus along which a learned kernel's prediction changes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from encoding.design.bands import band_slices
from encoding.results import Quantities, titled
from encoding.solvers.contract import Fit
from encoding.solvers.factored import Floats
from encoding.tuning.volterra.figure import draw_vectors
from encoding.tuning.volterra.series import LaggedVectors, Shapes, fit_of, input_shape, layout_of
from streams.errors import InputError, check_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FAINT = 1e-8


@dataclass(frozen=True, eq=False)
class Directions(LaggedVectors):
    """The leading eigenvectors of the mean outer product of a prediction's gradients.

    Attributes
    ----------
    values : (directions,)
        Each one's share of the mean squared gradient, the largest first.
    vectors : (directions, lags, *frame), of unit length
        For features that are scaled alike, so that their units do not matter.
    filters : (directions, lags, *frame), of unit length
        The same as weights on the features in their own units.
    """

    values: Floats
    vectors: Floats
    filters: Floats
    shapes: Shapes
    lags: dict[str, Floats]
    """In seconds, for each feature space of a Model."""

    quantities: ClassVar[Quantities] = titled(values="share of the squared gradient")

    def __repr__(self) -> str:
        return (
            f"Directions({len(self)} of shape {self.vectors.shape[1:]}, which hold "
            f"{self.values.sum():.0%} of the squared gradient)"
        )

    def _draw(self, vectors: Floats, lags: Floats | None, most_lags: int) -> "Figure":
        if not len(self):
            raise InputError("there is no direction to draw: the prediction is constant")
        titles = [f"{value:.0%}" for value in self.values]
        return draw_vectors(
            vectors, titles, "Directions, with their shares of the gradient", lags, most_lags
        )


def kernel_directions(
    fit: Any,
    channel: int | str | None = None,
    count: int = 8,
    *,
    shape: tuple[int, ...] | None = None,
) -> Directions:
    """What a channel responds to, by a KernelRidgeCV that learnt its kernel, or by its Model.

    Directions with like shares, such as a complex cell's pair, are known only up to a rotation.

    Parameters
    ----------
    fit : Model or KernelRidgeCV
    channel : position or name, if there are several
    count : int
        The most directions to give.
    shape : tuple
        For an estimator fitted on arrays, what a row of X is: (lags, *frame).

    Returns
    -------
    Directions

    Examples
    --------
    >>> import calcarine as cal
    >>> X = np.random.default_rng(0).standard_normal((200, 4))
    >>> found = kernel_directions(cal.KernelRidgeCV().fit(X, X[:, 2] ** 2))
    >>> int(np.abs(found.vectors[0]).argmax())
    2
    """
    check_count("count", count, 1)
    solution = fit_of(fit)
    target, shapes, lags = layout_of(fit, channel, shape)
    gradients, steps = solution.gradients(solution.checked_target(target))
    gradients = gradients * steps
    powers, mixtures = np.linalg.eigh(gradients @ gradients.T)
    kept = np.flatnonzero(powers > _FAINT * powers[-1])[::-1][:count]
    signs = np.where(mixtures[:, kept].sum(axis=0) < 0, -1, 1)  # so the mean slope is upward
    vectors = (mixtures[:, kept] * signs).T @ gradients
    both = (vectors, vectors / np.where(steps > 0, steps, np.inf))
    vectors, filters = (_by_lag(v, solution).reshape(len(kept), *input_shape(shapes)) for v in both)
    return Directions(powers[kept] / powers.sum(), vectors, filters, shapes, lags)


def _by_lag(vectors: Floats, fit: Fit) -> Floats:
    """Spread over the lags themselves, and of unit length."""
    parts = []
    for band, place in zip(fit.bands, band_slices(fit.bands), strict=True):
        terms = vectors[:, place].T.reshape(band.n_terms, band.width, len(vectors))
        parts.append(band.by_lag(terms).reshape(band.n_lags * band.width, len(vectors)))
    whole = np.concatenate(parts)
    return np.asarray((whole / np.linalg.norm(whole, axis=0)).T)
