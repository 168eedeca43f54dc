"""PoissonGLM: generalised linear models of a population's spike counts."""

import logging
import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan
from encoding.design.survey import FAULTS
from encoding.design.task import Task
from encoding.features.bases.functions import over_lags
from encoding.lags import MOST_LAGS
from encoding.solvers.estimator import Estimator
from encoding.solvers.family import Family, Link
from encoding.solvers.glm import engine
from encoding.solvers.glm.settings import GLMSettings
from encoding.solvers.noise import NoiseName
from encoding.solvers.predictor import PredictorFit
from streams.compute.devices import HOST, Device, to_host
from streams.errors import InputError
from streams.matrices import Values

_MOST_BASES = 64
_LOG = logging.getLogger("calcarine")


@dataclass(eq=False, repr=False)
class PoissonGLM(Estimator):
    """Expected spike counts μ = exp(b + X w + history + coupling), for a whole population at once.

    Each unit minimises Σ (μ − y log μ) + α ‖w‖² / 2, with a free baseline b for each day. X is
    (samples, features) and y is (samples,) or (samples, units), of whole numbers: NumPy, CuPy,
    memory-mapped, Zarr or Dask. `predict` gives expected counts.

    Parameters
    ----------
    alphas : float or sequence of floats, optional
        The penalties from which each unit takes the one with the least loss on held-out runs, in up
        to five folds. One penalty means no search. By default half decades that follow X's scale.
        scikit-learn's `alpha` is this over the number of samples.
    history : float, optional
        In an Encoder: for how many seconds a unit's spikes act on its own rate.
    coupling : float, optional
        In an Encoder: for how many seconds they act on the other units. A group penalty, chosen on
        held-out runs, sets whole filters to zero. `history` is then as long, unless it is given.
    link : {"exp", "softplus"}
        Softplus, log(1 + eˣ), grows only in proportion to a strong drive.
    noise : {"poisson", "bernoulli", "negative_binomial"}
        Bernoulli is logistic regression, for bins with at most one spike. The negative binomial has
        the variance μ + φ μ², and each unit's φ is fitted by maximum likelihood.
    history_bases, coupling_bases : int
        How many raised cosines make a filter. They are narrowest at the shortest lags.
    device : {"auto", "cpu", "cuda"}
    memory : str, optional
        A budget such as "4GB". Samples that do not fit in it are read again at each iteration.

    Attributes
    ----------
    coef_, intercept_ : (units, features) and (units,)
        In X's units, on the link's scale.
    alpha_, cv_r2_ : (units,)
        Each unit's penalty, and its held-out R², which is NaN without a search.
    dispersion_ : (units,)
        The negative binomial's φ.
    unfitted_ : dict
        Why each silent, non-finite or diverging unit was not fitted. Such units predict NaN.

    Raises
    ------
    InputError
        If a count is negative or not a whole number.

    Examples
    --------
    >>> generator = np.random.default_rng(0)
    >>> X = generator.standard_normal((20_000, 2))
    >>> glm = PoissonGLM().fit(X, generator.poisson(np.exp(0.5 * X[:, 0] - 0.2 * X[:, 1] - 1)))
    >>> glm.coef_.round(1).tolist(), float(glm.intercept_.round(1))
    ([0.5, -0.2], -1.0)
    """

    allows_absent = fits_no_target = True

    alphas: Any = None
    history: float | None = None
    coupling: float | None = None
    _: KW_ONLY
    link: Link = "exp"
    noise: NoiseName = "poisson"
    history_bases: int = 8
    coupling_bases: int = 4
    device: str | Device = "auto"
    memory: str | float | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    @property
    def takes_counts(self) -> bool:
        return True

    @property
    def is_linear(self) -> bool:
        return True  # a monotone function of a filter, whose delay a correlation shows

    def check_settings(self, n_samples: int) -> None:
        for name, choices in (("link", get_args(Link)), ("noise", get_args(NoiseName))):
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise InputError(f"{name} must be one of {choices}, not {value!r}")
        if self.noise == "bernoulli" and self.link != "exp":
            raise InputError("Bernoulli noise has the logistic link; leave out `link`")
        for name in ("history", "coupling"):
            seconds, bases = getattr(self, name), getattr(self, f"{name}_bases")
            timed = isinstance(seconds, Real) and not isinstance(seconds, bool)
            if seconds is not None and not (timed and 0 < seconds < math.inf):
                raise InputError(f"{name} must be a time in seconds, or None, not {seconds!r}")
            if not isinstance(bases, Integral) or not 1 <= int(bases) <= _MOST_BASES:
                raise InputError(
                    f"{name}_bases must be a whole number from 1 to {_MOST_BASES}, not {bases!r}"
                )
        self._alphas()

    def _alphas(self) -> Values | None:
        if self.alphas is None:
            return None
        try:
            alphas = np.atleast_1d(to_host(self.alphas)).astype(np.float64)
        except (TypeError, ValueError):
            alphas = np.zeros(0)
        if alphas.ndim != 1 or not len(alphas) or not np.all((alphas >= 0) & (alphas < np.inf)):
            raise InputError(f"alphas must be one or more numbers, 0 or more, not {self.alphas!r}")
        return np.unique(alphas)

    def _settings(self, task: Task) -> GLMSettings:
        family, history = Family(self.link, self.noise), self.history or self.coupling
        if history is None:
            return GLMSettings(family, self._alphas())
        coupling = None
        if self.coupling is not None:
            lags = _lags("coupling", self.coupling, task)
            # Orthonormal, so that the penalty on a group is on the size of its filter.
            bumps = over_lags("log_cosine", int(self.coupling_bases), lags)
            coupling = np.linalg.qr(bumps)[0] if task.shape.targets > 1 else None
        bumps = over_lags("log_cosine", int(self.history_bases), _lags("history", history, task))
        return GLMSettings(family, self._alphas(), bumps / bumps.max(axis=0), coupling)

    def plan_design(self, task: Task) -> Plan:
        return engine.plan(task, self._settings(task))

    def fit_design(self, design: LazyDesign) -> PredictorFit:
        fit = engine.fit(design, self._settings(design.task))
        if len(diverging := np.flatnonzero(fit.faults == FAULTS.index("diverging"))):
            _LOG.warning(
                "%d of the units diverge and are left unfitted, the first being channel %d: their "
                "weights grow without end. Give larger `alphas`, or leave them to be chosen.",
                len(diverging),
                diverging[0],
            )
        return fit

    def _by_unit(self, name: str) -> Values:
        check_is_fitted(self)
        values = np.full(len(self.solution_.faults), np.nan)
        values[self.solution_.faults == 0] = getattr(self.solution_.regressor, name, np.nan)
        return values

    def _weights(self) -> NDArray[np.float64]:
        check_is_fitted(self)
        fit = self.solution_
        if fit.regressor is None:
            return np.full((len(fit.faults), self.n_features_in_), np.nan)
        return np.asarray(fit.weights(0, np.arange(len(fit.faults)), HOST)[0].T)

    @property
    def coef_(self) -> NDArray[np.float64]:
        return np.asarray(self._shaped(self._weights()))

    @property
    def intercept_(self) -> Any:
        return self._shaped(self._by_unit("level") - self._weights() @ self.solution_.mean_row)

    @property
    def dispersion_(self) -> Any:
        if self.noise != "negative_binomial":
            raise AttributeError('only noise="negative_binomial" has a dispersion')
        return self._shaped(self._by_unit("dispersion"))


def _lags(name: str, seconds: float, task: Task) -> int:
    """How many whole samples lie within `seconds`."""
    if task.rate is None:
        raise InputError(
            f"`{name}` is in seconds and must not cross from one run to the next, and arrays have "
            "neither a rate nor runs; fit with Encoder(features, lags, PoissonGLM(...))"
        )
    lags = math.floor(seconds * task.rate + 1e-4)
    most = min(MOST_LAGS, max(len(each.response) for each in task.inputs) - 1)
    if not 1 <= lags <= most:
        raise InputError(
            f"{name}={seconds:g} holds {lags:,} bins of {float(1 / task.rate):g} s, and must hold "
            f"1 to {most:,}; it is in seconds"
        )
    return lags
