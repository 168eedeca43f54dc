"""Kernel ridge regression as a scikit-learn estimator."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan
from encoding.design.scaling import feature_statistics
from encoding.design.task import Earlier, Task
from encoding.solvers.contract import Fit
from encoding.solvers.estimator import Estimator
from encoding.solvers.kernel import engine as kernel_engine
from encoding.solvers.kernel.function import Kernel
from encoding.solvers.kernel.learned import engine as learned_engine
from encoding.solvers.kernel.learned.fit import KernelBlend
from encoding.solvers.kernel.nystrom.direct import Sums
from encoding.solvers.ridge.estimators import BandedRidgeCV, RidgeCV, SharedAlpha, with_labels_of
from encoding.solvers.ridge.planning import LAPACK_LIMIT
from streams.compute.devices import Device
from streams.errors import InputError

_KERNELS = ("linear", "polynomial", "rbf", "tanh")
_OTHER_NAMES = {"poly": "polynomial", "sigmoid": "tanh"}


@dataclass(eq=False, repr=False)
class KernelRidgeCV(Estimator):
    """Kernel ridge regression that learns its kernel, with a penalty for each target.

    For each column y of Y it fits f(x) = Σ_j a_j k(x, x_j) + b by minimising ‖y − f‖² + α aᵀKa.
    The x_j are all the samples if there are at most 10,000, and otherwise up to 4,000 random ones
    (the Nyström approximation). Inputs and folds are as for RidgeCV. A Nyström model of an Encoder
    takes more runs with `Model.update`, and keeps its kernel and its x_j.

    Without `gamma`, the kernel is learnt within the training folds: its width, the directions that
    matter, a linear part, and a weight for each feature space. The fit is then blended with ridge,
    by the chance that it is the better on held-out samples. See `kernel_directions`.

    Parameters
    ----------
    kernel : {"rbf", "linear", "polynomial", "tanh"}
        exp(−γ‖x − x′‖²), x·x′, (γ x·x′ + coef0)^degree or tanh(γ x·x′ + coef0). Where K can
        have negative eigenvalues (tanh, or a negative coef0) the penalty is α‖a‖² instead.
    degree : int
    gamma : float or "scale", optional
        Fixes the kernel, so that nothing but the penalties is learnt. "scale" is one over the mean
        squared length of the x that the kernel sees.
    coef0 : float
    n_centers : int, optional
        How many samples serve as x_j. As many as there are samples gives the exact fit.
    bands : sequence of int, optional
        The widths of the feature spaces in the columns of X, for a learned kernel. An Encoder
        knows its own.
    alphas : sequence of float, optional
        By default half-decade steps across the kernel's spectrum.
    center : bool, optional
        Whether a polynomial or tanh kernel sees X less its training mean. By default it does
        unless `gamma` is a number, so that a kernel spelled out is the one that scikit-learn
        computes. With False, such a kernel is not learnt.
    fit_intercept : bool
    shared_alpha : bool, or a label for each target
        As for RidgeCV. It needs a `gamma`, so that the targets have one kernel.
    solver : {"auto", "direct", "iterative"}
        For the Nyström system. "auto" takes the one with fewer operations.
    tol : float
        The iterative solver's relative residual.
    random_state : int or None
        Draws the centres, and the samples that a kernel is learnt from.
    device : str
        "auto", "cpu", "cuda", or a card such as "cuda:1".
    memory : str, optional
        A budget such as "4GB". By default a safe share of what is free.

    Attributes
    ----------
    alpha_, cv_r2_ : (targets,)
        `cv_r2_` is the held-out R² at the chosen penalty, and so a little optimistic.
    gamma_ : float
        Of a learned kernel, the first one's, on directions whose total variance is 1.
    kernel_share_ : (targets,)
        The kernel's part in each prediction. The rest is ridge's.
    solver_ : {"exact", "direct", "iterative"}
    unfitted_ : dict
        Why each constant or non-finite target was not fitted. Such targets predict NaN.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((200, 2))
    >>> model = KernelRidgeCV("polynomial", degree=2).fit(X, 4 * X[:, 0] * X[:, 1])
    >>> model.volterra_kernel(2).round(2) + 0
    array([[0., 2.],
           [2., 0.]])
    """

    kernel: str = "rbf"
    _: KW_ONLY
    degree: int = 3
    gamma: float | str | None = None
    coef0: float = 1.0
    n_centers: int | None = None
    bands: Sequence[int] | None = None
    alphas: Sequence[float] | NDArray[Any] | None = None
    center: bool | None = None
    fit_intercept: bool = True
    solver: str = "auto"
    tol: float = 1e-3
    shared_alpha: SharedAlpha = False
    random_state: int | np.random.RandomState | None = 0
    device: str | Device = "auto"
    memory: str | float | None = None

    allows_absent = True

    @property
    def _name(self) -> str:
        return _OTHER_NAMES.get(self.kernel, self.kernel)

    @property
    def _learns(self) -> bool:
        centred = self._name == "rbf" or self.center is None or bool(self.center)
        return self.gamma is None and self._name != "linear" and centred

    @property
    def scales_features(self) -> bool:  # type: ignore[override]
        return self._learns

    @property
    def tests_every_target(self) -> bool:  # type: ignore[override]
        return self._learns

    def _widths(self, n_features: int) -> Sequence[int]:
        return BandedRidgeCV(self.bands)._widths(n_features)

    def check_settings(self, n_samples: int) -> None:
        def whole(value: Any) -> bool:
            return isinstance(value, Integral) and int(value) >= 1

        def finite(value: Any) -> bool:
            return isinstance(value, Real) and bool(np.isfinite(float(value)))

        rules = {
            "kernel": (self.kernel in (*_KERNELS, *_OTHER_NAMES), f"one of {_KERNELS}"),
            "degree": (whole(self.degree), "a whole number from 1"),
            "gamma": (
                self.gamma in (None, "scale") or (finite(self.gamma) and float(self.gamma) > 0),
                'above 0, or "scale"',
            ),
            "coef0": (finite(self.coef0), "a finite number"),
            "n_centers": (self.n_centers is None or whole(self.n_centers), "a whole number from 1"),
            "solver": (
                self.solver in ("auto", "direct", "iterative"),
                '"auto", "direct" or "iterative"',
            ),
            "bands": (self.bands is None or self._learns, "left out unless the kernel is learnt"),
        }
        for name, (obeyed, rule) in rules.items():
            if not obeyed:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)!r}")
        if min(self.n_centers or 0, n_samples) > LAPACK_LIMIT:
            raise InputError(f"n_centers can be at most {LAPACK_LIMIT:,}, not {self.n_centers:,}")

    def for_targets(self, targets: NDArray[np.intp]) -> Self:
        return with_labels_of(targets, self)

    def _kernel_for(self, design: LazyDesign) -> Kernel:
        name, bands = self._name, design.bands
        centres, scales, spreads = feature_statistics(bands, design.recordings, fit_intercept=True)
        origin = np.concatenate(
            [b.steady(c / s) for b, c, s in zip(bands, centres, scales, strict=True)]
        )
        # Centring leaves an RBF kernel as it is, and a linear one too if there is an intercept.
        given = None if self.gamma == "scale" else self.gamma
        centred = given is None if self.center is None else self.center
        if {"rbf": True, "linear": self.fit_intercept}.get(name, centred):
            origin = np.zeros_like(origin)
        # Where no feature varies every kernel is constant, and only the linear one exactly zero.
        if name == "linear" or not (spreads.any() or origin.any()):
            return Kernel("linear", 1, 1.0, 0.0, origin)
        gamma = given or 1 / (spreads.sum() + origin @ origin)
        degree, coef0 = (
            self.degree if name == "polynomial" else 1,
            0 if name == "rbf" else self.coef0,
        )
        return Kernel(name, int(degree), float(gamma), float(coef0), origin)

    @property
    def is_linear(self) -> bool:
        return self.kernel == "linear"

    def _search(self, name: str, coef0: float, earlier: Earlier) -> kernel_engine.Search:
        solver = "exact" if self.solver == "direct" else self.solver
        ridge = RidgeCV(self.alphas, fit_intercept=self.fit_intercept, solver=solver, tol=self.tol)
        ridge.shared_alpha = self.shared_alpha
        if ridge.penalties(1).is_shared and self.gamma is None and name != "linear":
            raise InputError('targets that share a penalty need one kernel; pass gamma="scale"')
        definite = name != "tanh" and (coef0 >= 0 or name != "polynomial")
        centres = None if self.n_centers is None else int(self.n_centers)
        centres = len(earlier.predictor.centres) if earlier.predictor else centres
        summed = isinstance(earlier.state, Sums)
        return kernel_engine.Search(name == "linear", definite, ridge.penalties(1), centres, summed)

    def _is_learnt(self, earlier: Earlier) -> bool:
        """More runs leave a kernel as it is, whether it was learnt or fixed."""
        return isinstance(earlier.state, KernelBlend) if earlier.predictor else self._learns

    def plan_design(self, task: Task) -> Plan:
        if self.bands is not None and list(self.bands) != [band.width for band in task.bands]:
            raise InputError(
                f"an Encoder makes each feature space a band; leave out bands={self.bands}"
            )
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        search = self._search(self._name, self.coef0, task.earlier)
        if self._is_learnt(task.earlier):
            return learned_engine.plan(task, search, seed)
        return search.plan(task, seed)

    def fit_design(self, design: LazyDesign) -> Fit:
        earlier = design.task.earlier
        kernel = earlier.predictor.kernel if earlier.predictor else self._kernel_for(design)
        search = self._search(kernel.name, kernel.coef0, earlier)
        if self._is_learnt(earlier) and kernel.name != "linear":
            return learned_engine.fit(design, kernel, search)
        return kernel_engine.fit(design, kernel, search)

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Fit, holding out one of `groups` (a label a sample, such as its run) at a time."""
        fit = super().fit(X, y, groups=groups).solution_
        learnt = isinstance(fit, KernelBlend)
        found = (fit.kernels[0] if learnt else fit).regressor
        self.gamma_: float = found.kernel.gamma if found else np.nan
        self.solver_: str | None = found.solver if found else None
        self.kernel_share_ = self._shaped(fit.share if learnt else np.ones(len(fit.faults)))
        if found is None:
            self.alpha_ = self.cv_r2_ = self._shaped(np.full(len(fit.faults), np.nan))
        return self

    def volterra_kernel(
        self, k: int, about: ArrayLike | None = None, *, target: int | None = None
    ) -> NDArray[np.float64]:
        """The symmetric tensor H_k in f(x) = Σ_k H_k · (x − about)^⊗k, in the units of X.

        `about` is zero by default. A fit to several targets needs `target`.
        """
        check_is_fitted(self)
        return self.solution_.polynomial(target).volterra_kernel(k, about)
