"""Reading a polynomial fit: its kernels, its coefficients, and the few filters behind them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from encoding.design.bands import Band, band_slices
from encoding.design.recipe import Space
from encoding.model import Model
from encoding.results import Quantities, Result, titled
from encoding.solvers.contract import Fit
from encoding.solvers.factored import FactoredWeights, Floats
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.tuning.volterra.decomposition import decompose
from encoding.tuning.volterra.figure import draw_components
from streams.compute.devices import to_host
from streams.errors import InputError, check_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Shapes = dict[str, tuple[int, ...]]
"""The shape of each feature space's part of the input: its lags, then its frame."""


def input_shape(shapes: Shapes) -> tuple[int, ...]:
    return (
        next(iter(shapes.values())) if len(shapes) == 1 else (sum(map(math.prod, shapes.values())),)
    )


class LaggedVectors(Result, ABC):
    """A few `vectors` in the space of the lagged features, each with one of `values`."""

    values: Floats
    vectors: Floats
    shapes: Shapes
    lags: dict[str, Floats]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def by_space(self) -> dict[str, Floats]:
        """Each feature space's part of the vectors, (components, lags, *frame)."""
        edges = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = np.split(self.vectors.reshape(len(self), edges[-1]), edges[:-1], axis=1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(len(self), *shape) for (name, shape), part in pairs}

    def plot(self, space: str | None = None, *, most_lags: int = 24) -> "Figure":
        """A picture of each vector: for frames, one for each lag. By default the first space's.

        Of more frames than `most_lags`, the strongest stretch is drawn, and the title says so.
        """
        check_count("most_lags", most_lags, 1)
        name = next(iter(self.shapes)) if space is None else space
        if name not in self.shapes:
            raise InputError(f"name one of the feature spaces, {list(self.shapes)}, not {name!r}")
        return self._draw(self.by_space[name], self.lags.get(name), most_lags)

    @abstractmethod
    def _draw(self, vectors: Floats, lags: Floats | None, most_lags: int) -> "Figure": ...


@dataclass(frozen=True, eq=False)
class Components(LaggedVectors):
    """H_k ≈ Σ_i values_i · vectors_i ⊗ ... ⊗ vectors_i, the largest first.

    Attributes
    ----------
    values : (components,)
        A stimulus s along a vector, from the point of expansion, adds value · s^k to the response.
    vectors : (components, lags, *frame), of unit length
    explained : The share of the kernel's sum of squares that all the components asked for hold.
    """

    k: int
    values: Floats
    vectors: Floats
    explained: float
    shapes: Shapes
    lags: dict[str, Floats]
    """In seconds, for each feature space of a Model."""

    quantities: ClassVar[Quantities] = titled(values="gain of the component")

    def __repr__(self) -> str:
        return (
            f"Components(order {self.k}: {len(self)} of shape {self.vectors.shape[1:]}, from a "
            f"decomposition that holds {self.explained:.0%} of the kernel)"
        )

    def _signed(self, sign: int) -> "Components":
        if self.k % 2:
            raise InputError(
                f"a component of order {self.k} excites one way and suppresses the other; only "
                "even orders have excitatory and suppressive ones"
            )
        chosen = sign * self.values > 0
        return replace(self, values=self.values[chosen], vectors=self.vectors[chosen])

    @property
    def excitatory(self) -> "Components":
        return self._signed(1)

    @property
    def suppressive(self) -> "Components":
        return self._signed(-1)

    def _draw(self, vectors: Floats, lags: Floats | None, most_lags: int) -> "Figure":
        return draw_components(vectors, self.values, self.k, lags, most_lags)


@dataclass(frozen=True, eq=False, repr=False)
class Volterra:
    """One channel's fit as the series ŷ = Σ_k H_k · (x − about)^⊗k, in the features' own units.

    x has `shape`: for a Model with one feature space (lags, *frame), by increasing lag, and with
    several, those flattened and joined.
    """

    network: PolynomialNetwork
    about: Floats
    shapes: Shapes
    lags: dict[str, Floats]

    def __repr__(self) -> str:
        return f"Volterra(order {self.order} in {self.shape}: {self.n_coefficients:,} coefficients)"

    @property
    def order(self) -> int:
        """The highest that the fit used."""
        return self.network.order

    @property
    def shape(self) -> tuple[int, ...]:
        return input_shape(self.shapes)

    @property
    def n_coefficients(self) -> int:
        return self.network.n_coefficients

    def kernel(self, k: int) -> Floats:
        """The dense symmetric H_k, with `shape` k times over. Past 2²⁷ entries it is refused."""
        return self.network.volterra_kernel(k, self.about).reshape(self.shape * k)

    def coefficients(self, k: int) -> tuple[NDArray[np.int32], Floats]:
        """The monomials of degree k, as rows of k places in the flat x, and their coefficients."""
        return self.network.coefficients(k, self.about)

    def components(self, k: int = 2, count: int = 8) -> Components:
        """The leading eigenvectors of H₂, or a symmetric decomposition of another H_k.

        The kernel is never built. There are fewer than `count` if no more are needed.
        """
        check_count("k", k, 1)
        check_count("count", count, 1)
        gains = self.network.gains(k, self.about)
        values, vectors, share = decompose(self.network.weights, gains, k, count)
        vectors = vectors.reshape(len(values), *self.shape)
        return Components(k, values, vectors, share, self.shapes, self.lags)


def volterra(
    fit: Any,
    channel: int | str | None = None,
    *,
    about: ArrayLike | None = None,
    shape: tuple[int, ...] | None = None,
) -> Volterra:
    """The Volterra series of a BoostedVolterra or a polynomial KernelRidgeCV, or of their Model.

    Parameters
    ----------
    channel : position or name, if there are several
    about : number, frame or whole input
        The point of expansion. By default the training mean, where the kernels describe the cell.
    shape : tuple
        For an estimator fitted on arrays, what a row of X is: (lags, *frame).
    """
    solution = fit_of(fit)
    target, shapes, lags = layout_of(fit, channel, shape)
    network = solution.polynomial(target)
    network = replace(network, weights=_by_lag(network.weights, solution.bands))
    whole = input_shape(shapes)
    if about is None:
        pairs = zip(solution.bands, solution.centres, strict=True)
        about = np.concatenate([np.tile(mean, band.n_lags) for band, mean in pairs]).reshape(whole)
    try:
        point = np.broadcast_to(np.asarray(to_host(about), np.float64), whole)
    except ValueError:
        raise InputError(f"`about` must be a number or fit the input's shape, {whole}") from None
    return Volterra(network, point, shapes, lags)


def layout_of(
    fit: Any, channel: int | str | None, shape: tuple[int, ...] | None
) -> tuple[int | None, Shapes, dict[str, Floats]]:
    """A channel's position, and each feature space's shape and lags, in a Model or an estimator."""
    if isinstance(fit, Model):
        if shape is not None:
            raise InputError("a Model knows its own shape; leave out `shape`")
        spaces = fit.design.spaces
        shapes = {name: (each.band.n_lags, *_frame(each)) for name, each in spaces.items()}
        lags = {name: np.array(each.band.lags) / fit.rate for name, each in spaces.items()}
        if isinstance(channel, str):
            channel = int(fit.design.channel_places(channel)[0])
    else:
        shapes, lags = {"X": tuple(shape or (fit.n_features_in_,))}, {}
        if math.prod(shapes["X"]) != fit.n_features_in_:
            raise InputError(f"shape={shape} does not hold X's {fit.n_features_in_} columns")
    if not isinstance(channel, Integral | None):
        raise InputError(f"the channel must be a position, not {channel!r}")
    return None if channel is None else int(channel), shapes, lags


def fit_of(fitted: Any) -> Fit:
    """A Model's, or an estimator's."""
    if isinstance(fitted, Model):
        return fitted.solution
    from sklearn.utils.validation import check_is_fitted

    check_is_fitted(fitted)
    if not isinstance(fit := getattr(fitted, "solution_", None), Fit):
        raise InputError(f"a {type(fitted).__name__} is no BoostedVolterra or KernelRidgeCV")
    return fit


def _frame(space: Space) -> tuple[int, ...]:
    """The features' shape, if they are the pixels of a frame."""
    table = space.columns.describe()
    places = [np.asarray(table[axis]) for axis in ("row", "column", "plane") if axis in table]
    shape = tuple(len(np.unique(each)) for each in places)
    return shape if len(shape) > 1 and math.prod(shape) == space.band.width else (space.band.width,)


def _by_lag(weights: Any, bands: list[Band]) -> Any:
    """Weights on weighted sums of lags, as HRF makes, spread over the lags themselves."""
    if all(band.basis is None for band in bands):
        return weights
    bases = [np.eye(band.n_lags) if band.basis is None else band.basis for band in bands]
    if isinstance(weights, FactoredWeights):
        return replace(weights, mixes=[b @ m for b, m in zip(bases, weights.mixes, strict=True)])
    parts = [
        (basis @ weights[:, place].reshape(-1, band.n_terms, band.width)).reshape(len(weights), -1)
        for band, basis, place in zip(bands, bases, band_slices(bands), strict=True)
    ]
    return np.hstack(parts)
