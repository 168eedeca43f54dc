"""BoostedVolterra: a Volterra series fitted by boosting polynomial kernel networks."""

import logging
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan
from encoding.design.task import Task
from encoding.solvers.estimator import Estimator
from encoding.solvers.predictor import PredictorFit
from encoding.solvers.volterra import engine, needs
from encoding.solvers.volterra.rounds import Settings
from encoding.solvers.volterra.whitening import COMPONENTS
from streams.compute.devices import Device
from streams.errors import InputError

MOST_ORDER = 8  # higher powers overflow float32 on heavy-tailed stimuli
_UPDATED = (
    "This is not a fresh fit: runs were added by carrying on boosting on those runs alone. A fit "
    "to all the runs at once usually predicts better."
)
_LOG = logging.getLogger("calcarine")


@dataclass(eq=False, repr=False)
class BoostedVolterra(Estimator):
    """A polynomial of all inputs and their interactions, by stochastic gradient boosting.

    ŷ = h₀ + H₁·x + H₂·(x ⊗ x) + ... up to `order`, held as a sum of small networks of polynomial
    kernel units, so that time and memory grow with the inputs and not with the coefficients. X is
    (samples, features) and y is (samples,) or (samples, targets): NumPy, CuPy, memory-mapped, Zarr
    or Dask. A model of an Encoder carries on boosting with `Model.update`.

    Parameters
    ----------
    order : int
        From 1 to 8. Every lower order is fitted on the way, and kept.
    loss : {"squared", "poisson"}
        With "poisson", y is counts, and their expected value is the polynomial passed through a
        softplus. The kernels are then those of the polynomial.
    share : bool
        Eight or more targets first fit networks together. One gets networks of its own only if a
        quick search finds more in it. False fits each target as if it were alone.
    n_units : int
        In each network. They share half as many directions of the input.
    learning_rate : float
        The share of each line search's step that is taken.
    subsample : float
        The share of the training samples that each network sees.
    max_rounds : int
        Networks for each order. The stopping set usually ends an order sooner.
    n_components : int or None
        Features more than twice this wide are cut to their leading principal components, if their
        spectrum falls steeply, as that of natural images does. None keeps every direction.
    random_state : int, RandomState or None
    device : {"auto", "cpu", "cuda"}
    memory : str, optional
        A budget such as "4GB". Whitened features that do not fit in it go to the cache folder.

    Attributes
    ----------
    stopping_r2_ : (targets, orders)
        R² on the stopping set, which guided the fit and so is optimistic. Under the Poisson loss,
        the share of the deviance that is explained.
    unfitted_ : dict
        Why each constant or non-finite target was not fitted. Such targets predict NaN.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((500, 2))
    >>> fit = BoostedVolterra(order=2).fit(X, 4 * X[:, 0] * X[:, 1])
    >>> float(fit.volterra_kernel(2)[0, 1].round(1))
    2.0
    """

    scales_features = allows_absent = True

    order: int = 2
    _: KW_ONLY
    loss: str = "squared"
    share: bool = True
    n_units: int = 32
    learning_rate: float = 0.9
    subsample: float = 0.9
    max_rounds: int = 10
    n_components: int | None = COMPONENTS
    random_state: Any = 0
    device: str | Device = "auto"
    memory: str | float | None = None

    def check_settings(self, n_samples: int) -> None:
        if self.loss not in ("squared", "poisson"):
            raise InputError(f'loss must be "squared" or "poisson", not {self.loss!r}')
        if not isinstance(self.share, bool | np.bool_):
            raise InputError(f"share must be True or False, not {self.share!r}")
        limits = {"order": MOST_ORDER, "n_units": 4096, "max_rounds": 10_000}
        if self.n_components is not None:
            limits["n_components"] = 8192
        for name, most in limits.items():
            if (
                not isinstance(value := getattr(self, name), Integral)
                or not 1 <= int(value) <= most
            ):
                raise InputError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
        for name in ("learning_rate", "subsample"):
            if not isinstance(value := getattr(self, name), Real) or not 0 < float(value) <= 1:
                raise InputError(f"{name} must be above 0 and at most 1, not {value!r}")

    @property
    def is_linear(self) -> bool:
        return self.order == 1

    @property
    def takes_counts(self) -> bool:
        return self.loss == "poisson"

    def plan_design(self, task: Task) -> Plan:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        return needs.plan(task, self._settings(task, seed))

    def fit_design(self, design: LazyDesign) -> PredictorFit:
        found = engine.fit(design, self._settings(design.task, design.plan.seed))
        if design.task.earlier.predictor:
            _LOG.warning(_UPDATED)
        channels = np.flatnonzero(design.faults == 0)
        return PredictorFit.of(design, found).taking_runs(design, _UPDATED, channels)

    def _settings(self, task: Task, seed: int) -> Settings:
        earlier = task.earlier.predictor
        order = len(earlier.ensembles[0].intercepts) if earlier else int(self.order)
        shares = float(self.learning_rate), float(self.subsample)
        rounds, components = int(self.max_rounds), self.n_components and int(self.n_components)
        kinds = bool(self.share), self.takes_counts
        return Settings(order, int(self.n_units), *shares, rounds, components, seed, *kinds)

    @property
    def stopping_r2_(self) -> NDArray[np.float64]:
        check_is_fitted(self)
        solution = self.solution_
        scores = np.full((len(solution.faults), self.order), np.nan)
        if solution.regressor is not None:
            scores = np.full((len(solution.faults), solution.regressor.order), np.nan)
            scores[solution.faults == 0] = [e.stopping_r2 for e in solution.regressor.ensembles]
        return np.asarray(self._shaped(scores))

    def predict(self, X: Any, *, order: int | None = None) -> Any:
        """With `order`, what the fit predicted when it had reached that order."""
        check_is_fitted(self)
        return self._predict_with(
            self.solution_ if order is None else self.solution_.at_order(order), X
        )

    def volterra_kernel(
        self, k: int, about: ArrayLike | None = None, *, target: int | None = None
    ) -> NDArray[np.float64]:
        """The dense symmetric tensor H_k in ŷ = Σ_k H_k · (x − about)^⊗k, in the units of X.

        `about` is zero by default. A fit of several targets needs `target`.
        """
        check_is_fitted(self)
        return self.solution_.polynomial(target).volterra_kernel(k, about)
