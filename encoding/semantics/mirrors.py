"""The axes that ridge weights take from the stimulus, when the brain has none of its own.

For features of covariance G, true weights of covariance C and white noise, ridge weights have
covariance F C F + σ² F (G + α)⁻¹, where F = G (G + α)⁻¹. If C is the identity or G, in the units
that were penalised, their axes are G's, in an order that depends on α. If that holds in other
units, they are other axes, which also move with α. A response to another feature space B leaks
into the weights too, within the span of (G + α)⁻¹ XᵀB.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.semantics.components import leading
from encoding.semantics.training import TrainingData, times
from streams.compute.algebra import resolved_spectrum
from streams.compute.devices import Array, Device, add_up
from streams.compute.threads import side_by_side
from streams.matrices import Indices, Values

_PENALTIES = np.array([1e2, 1, 0.3, 0.1, 0.03, 1e-2, 3e-3, 1e-3, 1e-4, 1e-6])
"""As shares of G's largest eigenvalue."""
_SPARE_AXES = 10
_NARROW = 8
"""Any mixture of so few other features is a rival. Of many, some mixture would match any axis."""
_SKETCH = 256
_AT_ONCE = 3


@dataclass(frozen=True, eq=False)
class StimulusScatter:
    """Of the features: sample by sample, and averaged over the lags.

    The two differ where some features last longer than others, and ridge weights follow both.
    `narrow` and `wide` are the products of the second with the model's other feature spaces, and
    `rank` is how many features the narrow ones have.
    """

    instant: NDArray[np.float32]
    lasting: NDArray[np.float32]
    narrow: NDArray[np.float32]
    wide: NDArray[np.float32]
    rank: int

    @classmethod
    def of(cls, training: TrainingData, places: Indices, scale: Values, device: Device) -> Self:
        """For the features at `places` of the model's, in units of `scale`."""
        subject, bands = training.subject, training.subject.solution.bands
        others = [at for at in range(len(bands)) if at != subject.index]
        others.sort(key=lambda at: bands[at].width)
        sketches = {at: _sketch(subject.solution.scales[at], at) for at in others}
        starts = np.cumsum([0, *(band.n_terms for band in bands)])

        def averaged(terms: list[Array], device: Device) -> Array:
            columns = [_average(terms[starts[subject.index] :], subject.space.band, subject.lags)]
            for at, sketch in sketches.items():
                mean = _average(terms[starts[at] :], bands[at], np.ones(bands[at].n_lags, bool))
                columns.append(times(mean, sketch, device))
            return device.xp.concat(columns, axis=1)

        instant = training.scatter(lambda terms, _: terms[0], device)
        whole = training.scatter(averaged, device, every_band=True)[places] / scale[:, None]
        rank = sum(bands[at].width for at in others if bands[at].width <= _NARROW)
        _, narrow, wide = np.split(whole, [len(instant), len(instant) + rank], axis=1)
        instant = instant[np.ix_(places, places)] / scale / scale[:, None]
        lasting = (whole[:, places] / scale).astype("f4")
        return cls(instant.astype("f4"), lasting, narrow.astype("f4"), wide.astype("f4"), rank)

    def __add__(self, other: Self) -> "StimulusScatter":
        """With another stretch of the same subject's data."""
        own = self.instant + other.instant, self.lasting + other.lasting
        return StimulusScatter(*own, self.narrow + other.narrow, self.wide + other.wide, self.rank)

    def beside(self, other: Self) -> "StimulusScatter":
        """With another subject's, whose other feature spaces need not be the same."""
        own = self.instant + other.instant, self.lasting + other.lasting
        narrow, wide = np.hstack([self.narrow, other.narrow]), np.hstack([self.wide, other.wide])
        return StimulusScatter(*own, narrow, wide, max(self.rank, other.rank))


@dataclass(frozen=True, eq=False)
class Rivals:
    """Unit vectors, (features, axes), and orthonormal `spans` in which any direction is one."""

    axes: NDArray[Any]
    spans: Sequence[NDArray[Any]]

    @classmethod
    def of(cls, stimulus: StimulusScatter, scale: Values, count: int) -> Self:
        """Of the first `count` components, for features in units of `scale`."""
        instant, lasting = stimulus.instant, stimulus.lasting
        spread, instant = np.sqrt(instant.diagonal()), instant / instant.diagonal().mean()
        jobs = [partial(_spectrum, each) for each in (lasting, instant)]
        (values, every), (_, instant_axes) = side_by_side(jobs)
        # No weights lie where the stimulus never varies, and a taxonomy leaves many such axes.
        values, vectors = values[values > 0], every[:, values > 0]

        def shrunk(covariance: NDArray[Any], gain: Any, number: int) -> list[NDArray[Any]]:
            """At each penalty, the axes of `covariance` filtered by gain / (G + α)."""

            def axes_at(penalty: float) -> NDArray[Any]:
                kept = gain * (1 + penalty) / (values + penalty)
                return vectors @ leading(covariance * kept * kept[:, None], number)[1].astype(
                    np.float32
                )

            # ARPACK alternates between two BLAS libraries, whose threads would fight for the cores.
            return side_by_side([partial(axes_at, each) for each in _PENALTIES.tolist()], _AT_ONCE)

        def leaked(products: NDArray[Any], number: int) -> list[NDArray[Any]]:
            if not products.any():
                return []
            turned = vectors.T @ (products / np.abs(products).max())
            return shrunk(turned @ turned.T, 1, min(number, turned.shape[1]))

        axes = [every, instant_axes, *leaked(stimulus.wide, count + _SPARE_AXES)]
        raw, standardised = scale, 1 / np.maximum(spread, 1e-3 * spread.max())
        for unit in (raw, standardised):
            if np.ptp(unit) < 0.01 * unit.max():
                continue
            square = ((unit / unit.max()) ** 2).astype(np.float32)[:, None]
            turned = vectors * square
            for covariance in (vectors.T @ turned, turned.T @ (instant @ turned)):
                axes += shrunk(covariance, values, count + _SPARE_AXES)
        return cls(np.concatenate(axes, axis=1), leaked(stimulus.narrow, stimulus.rank))

    def against(self, learnt: NDArray[np.float32]) -> NDArray[Any]:
        """The axes, and within each span the principal axes of the covariance `learnt`."""
        turned = [span @ np.linalg.eigh(span.T @ (learnt @ span))[1] for span in self.spans]
        return np.concatenate([self.axes, *turned], axis=1) if turned else self.axes


def _spectrum(scatter: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Eigenvalues as shares of the largest, with rounding at zero, and their vectors as columns."""
    power = scatter.diagonal()
    # Single precision is twice as quick, but features in large units would drown the others.
    dtype = np.float32 if power.max() < 1e3 * np.median(power) else np.float64
    values, vectors = resolved_spectrum(
        (scatter / power.mean()).astype(dtype), np.float32, Device()
    )
    return (values / values[-1]).astype(np.float32), vectors.T.astype(np.float32)


def _average(terms: list[Array], band: Band, lags: NDArray[np.bool_]) -> Array:
    """Over some of the lags of a band, whose terms are the first of `terms`."""
    shares = lags / lags.sum() if band.basis is None else lags / lags.sum() @ band.basis
    pairs = zip(shares.tolist(), terms, strict=False)
    return add_up(share * term for share, term in pairs)


def _sketch(scale: Values, seed: int) -> Values:
    """(features, columns): a band in its penalised units, projected at random if it is wide."""
    if len(scale) <= _SKETCH:
        return np.diag(1 / scale / np.sqrt(len(scale)))
    mixing = np.random.default_rng(seed).standard_normal((len(scale), _SKETCH))
    return np.asarray(mixing / scale[:, None] / np.sqrt(mixing.size))
