"""Ridge and banded ridge as scikit-learn estimators."""

from collections.abc import Iterator, Sequence
from copy import copy
from numbers import Integral
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import KFold
from sklearn.utils.validation import check_is_fitted

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan
from encoding.design.task import GivenFolds, Task
from encoding.holdout.folds import from_splits
from encoding.solvers.contract import Fit, Regressor
from encoding.solvers.estimator import Estimator
from encoding.solvers.ridge.engine import Ridge
from encoding.solvers.ridge.problem import Penalties
from encoding.solvers.ridge.solution import Solution
from encoding.solvers.ridge.weightings import default_candidates, learns_weightings
from streams.compute.devices import Device, resolve_device, to_host
from streams.compute.memory import check_room, memory_budget, on_budget
from streams.errors import InputError

E = TypeVar("E", bound=Estimator)
SharedAlpha = bool | Sequence[int] | Sequence[str] | NDArray[Any]


class RidgeCV(Estimator):
    """Ridge regression with a cross-validated penalty for each target.

    For each column y of Y it minimises ‖y − Xw − b‖² + α‖w‖², with the α whose held-out squared
    error is least. X is (samples, features) and Y is (samples, targets) or (samples,): NumPy, CuPy,
    torch, memory-mapped, Zarr or Dask. The primal or the dual form is chosen from their shapes.

    Parameters
    ----------
    alphas : sequence of float, optional
        By default half-decade steps across the spectrum of X, whatever its units.
    shared_alpha : bool, or a label for each target
        True gives all targets one penalty, and labels give one to each group, such as an area. It
        is the one whose held-out squared error, summed over the group, is least.
    fit_intercept : bool
    cv : int, splitter or iterable of (train, test), optional
        By default each of `groups` is held out in turn. Without groups, five contiguous blocks
        are, with a gap on either side and with repeated rows of X kept together.
    solver : {"auto", "exact", "iterative"}
        "auto" is iterative once both samples and features exceed 12,000, and in large fits scores
        only the penalties near each target's estimated best. "exact" does neither.
    tol : float
        The iterative solver's relative residual.
    device : str
        "auto", "cpu", "cuda", or a card such as "cuda:1".
    memory : str, optional
        A budget such as "4GB". By default a safe share of what is free.

    Attributes
    ----------
    alpha_, intercept_, cv_r2_ : (targets,)
        `cv_r2_` is the held-out R² at the chosen penalty, and so a little optimistic.
    coef_ : (targets, features)
        Computed on demand, as is a block of them by `weights`.
    unfitted_ : dict
        Why each constant or non-finite target was not fitted. Such targets predict NaN.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((200, 3))
    >>> RidgeCV().fit(X, X @ [1.0, 0.0, -2.0] + 5).predict([[1.0, 1.0, 1.0]]).round(2)
    array([4.])
    """

    is_linear = fits_no_target = allows_absent = True

    def __init__(
        self,
        alphas: Sequence[float] | NDArray[Any] | None = None,
        *,
        shared_alpha: SharedAlpha = False,
        fit_intercept: bool = True,
        cv: Any = None,
        solver: str = "auto",
        tol: float = 1e-3,
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> None:
        self.alphas = alphas
        self.shared_alpha = shared_alpha
        self.fit_intercept = fit_intercept
        self.cv = _reusable(cv)
        self.solver = solver
        self.tol = tol
        self.device = device
        self.memory = memory

    def penalties(self, n_bands: int) -> Penalties:
        """The search that these settings ask for, checked."""
        alphas = None
        if self.alphas is not None:
            alphas = np.unique(to_host(self.alphas).astype(np.float64))
            if not len(alphas) or not np.all(np.isfinite(alphas) & (alphas > 0)):
                raise InputError(f"alphas must be finite numbers above 0, not {self.alphas!r}")
        if self.solver not in ("auto", "exact", "iterative"):
            raise InputError(f'solver must be "auto", "exact" or "iterative", not {self.solver!r}')
        if not 1e-6 <= self.tol < 1:
            raise InputError(f"tol must lie between 1e-6 and 1, not {self.tol!r}")
        search = self._candidates(n_bands), bool(self.fit_intercept), self.solver, float(self.tol)
        return Penalties(
            alphas, *search, shared=_groups(self.shared_alpha), learns=self._learns(n_bands)
        )

    def for_targets(self, targets: NDArray[np.intp]) -> Self:
        return with_labels_of(targets, self)

    def _candidates(self, n_bands: int) -> int:
        return 1

    def _learns(self, n_bands: int) -> bool:
        return False

    def _search(self, task: Task) -> Ridge:
        if self.cv is not None and task.folds is None:
            raise InputError("an Encoder holds out whole runs; leave out the regressor's `cv`")
        return Ridge(self.penalties(len(task.bands)), self.settings())

    def delegate(self, task: Task) -> Regressor:
        as_ours = type(self).fit_design is RidgeCV.fit_design
        return self._search(task) if as_ours else self

    def plan_design(self, task: Task) -> Plan:
        return self._search(task).plan_design(task)

    def fit_design(self, design: LazyDesign) -> Fit:
        return self._search(design.task).fit_design(design)

    def _folds(self, X: Any, Y: Any, groups: Any) -> GivenFolds | None:
        if self.cv is None:
            return super()._folds(X, Y, groups)
        if isinstance(self.cv, Integral):
            if groups is not None:
                raise InputError(
                    "with `groups`, leave out `cv` or pass a splitter such as GroupKFold"
                )
            return from_splits(KFold(self.cv).split(np.empty((X.shape[0], 0))), X.shape[0])
        splits = self.cv.split(X, Y, groups) if hasattr(self.cv, "split") else self.cv
        return from_splits(splits, X.shape[0])

    def set_params(self, **params: Any) -> Self:
        if "cv" in params:
            params["cv"] = _reusable(params["cv"])
        super().set_params(**params)
        return self

    def weights(self, targets: Any = slice(None)) -> NDArray[Any]:
        """Rows of `coef_`, for when all of them would not fit in memory."""
        check_is_fitted(self)
        solution: Solution = self.solution_
        device = on_budget(self.device, self.memory)
        chosen = np.atleast_1d(np.arange(len(solution.alpha))[targets])
        size = len(chosen) * self.n_features_in_ * solution.dtype.itemsize
        check_room(size, memory_budget(self.memory, Device()), "`weights(targets)`")
        parts = [solution.weights(i, chosen, device)[0] for i in range(len(solution.bands))]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).T.astype(
            self._dtype, copy=False
        )

    @property
    def coef_(self) -> Any:
        return self._shaped(self.weights())

    @property
    def intercept_(self) -> Any:
        check_is_fitted(self)
        zeros = [np.zeros((1, band.width)) for band in self.solution_.bands]
        return self._shaped(self.solution_.predict(zeros, 0, 1, resolve_device(self.device))[0])


class BandedRidgeCV(RidgeCV):
    """Ridge regression with a penalty for each band of features and each target.

    It minimises ‖y − Σ_b X_b w_b − b‖² + Σ_b α_b ‖w_b‖², with α_b = α / γ_b. Each target takes the
    weighting γ, among `n_candidates`, and the α whose held-out squared error is least.
    Targets with a `shared_alpha` share γ too. Besides RidgeCV's parameters, it has two of its own.

    Parameters
    ----------
    bands : sequence of int
        How many consecutive columns of X each band has. An Encoder makes each of its feature
        spaces a band, and needs none.
    n_candidates : int, optional
        By default four a band, and two for each band beyond the eighth. With six bands or more,
        and samples enough, each target instead learns its own γ unless this is given.

    Attributes
    ----------
    band_alphas_ : (targets, bands)
    """

    def __init__(
        self,
        bands: Sequence[int] | None = None,
        alphas: Sequence[float] | NDArray[Any] | None = None,
        *,
        n_candidates: int | None = None,
        shared_alpha: SharedAlpha = False,
        fit_intercept: bool = True,
        cv: Any = None,
        solver: str = "auto",
        tol: float = 1e-3,
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> None:
        super().__init__(
            alphas,
            shared_alpha=shared_alpha,
            fit_intercept=fit_intercept,
            cv=cv,
            solver=solver,
            tol=tol,
            device=device,
            memory=memory,
        )
        self.bands = bands
        self.n_candidates = n_candidates

    def _candidates(self, n_bands: int) -> int:
        if self.n_candidates is None or n_bands == 1:
            return default_candidates(n_bands)
        if not isinstance(self.n_candidates, Integral) or not 1 <= self.n_candidates <= 1000:
            raise InputError(f"n_candidates must lie between 1 and 1000, not {self.n_candidates!r}")
        return int(self.n_candidates)

    def _learns(self, n_bands: int) -> bool:
        return self.n_candidates is None and learns_weightings(n_bands)

    def _search(self, task: Task) -> Ridge:
        choices = [[band.width for band in task.bands], [band.size for band in task.bands]]
        if self.bands is not None and list(self.bands) not in choices:
            raise InputError(
                f"an Encoder makes each feature space a band ({choices[0]} features); leave out "
                f"the regressor's bands={self.bands}"
            )
        return super()._search(task)

    def _widths(self, n_features: int) -> Sequence[int]:
        widths = [n_features] if self.bands is None else list(self.bands)
        if not all(isinstance(w, Integral) and w > 0 for w in widths) or sum(widths) != n_features:
            raise InputError(
                f"bands must be widths that add up to X's {n_features} columns, not {self.bands}"
            )
        return [int(width) for width in widths]

    @property
    def band_alphas_(self) -> Any:
        check_is_fitted(self)
        return self._shaped(self.solution_.alpha[:, None] / self.solution_.band_weights)

    def predict_bands(self, X: Any) -> list[Any]:
        """What each band adds to the prediction of the training mean."""
        check_is_fitted(self)
        return [
            self._predict_with(self.solution_, X, [index])
            for index in range(len(self.solution_.bands))
        ]


def with_labels_of(targets: NDArray[np.intp], estimator: E) -> E:
    """An `estimator` that has a `shared_alpha`, for only some `targets`."""
    if isinstance(groups := _groups(estimator.get_params()["shared_alpha"]), bool):
        return estimator
    (some := copy(estimator)).set_params(shared_alpha=groups[targets])
    return some


def _groups(shared: Any) -> bool | NDArray[np.intp]:
    if isinstance(shared, bool | np.bool_):
        return bool(shared)
    labels = to_host(shared)
    if labels.ndim != 1:
        raise InputError(
            f"shared_alpha must be True, False or a label for each target, not {shared!r}"
        )
    labels = labels.astype(str) if labels.dtype == object else labels
    return np.unique(labels, return_inverse=True)[1]


def _reusable(cv: Any) -> Any:
    """A generator of folds would be empty the second time."""
    return list(cv) if isinstance(cv, Iterator) else cv
