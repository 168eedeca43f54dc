"""scikit-learn's regressors under our contract. They get the whole design in memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.task import Task
from encoding.solvers.contract import Fit, Regressor
from encoding.solvers.predictor import Predictor, PredictorFit
from encoding.solvers.settings import RegressorSettings
from streams.compute.devices import Array, Device, to_host
from streams.errors import InputError
from streams.matrices import Matrix
from streams.storage.records import storable


@storable("linear")
@dataclass(frozen=True, eq=False)
class Linear(Predictor):
    """All that matters of a fitted linear regressor, in a form that can be saved."""

    coef_: Matrix
    intercept_: NDArray[np.float64]

    def predict(self, X: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(X @ np.asarray(self.coef_).T + self.intercept_)

    def predict_rows(self, rows: Array, device: Device) -> Array:
        return self.predict(to_host(rows))

    def coefficients(self) -> Matrix:
        return self.coef_

    def settings(self) -> RegressorSettings:
        return RegressorSettings("RidgeCV", "calcarine", {})  # only its weights were kept


@dataclass(frozen=True, eq=False)
class _Opaque(Predictor):
    estimator: Any

    def predict_rows(self, rows: Array, device: Device) -> Array:
        return self.estimator.predict(to_host(rows))

    def shown(self) -> Any:
        return self.estimator


@dataclass(frozen=True, eq=False)
class Adapter(Regressor):
    """Fits a copy of `estimator`, with the folds as `groups` if it takes them."""

    estimator: Any

    def __post_init__(self) -> None:
        if not all(hasattr(self.estimator, name) for name in ("fit", "get_params")):
            raise TypeError(
                "a regressor must be a cal.Regressor or a scikit-learn estimator, not "
                f"{self.estimator!r}"
            )

    @property
    def is_linear(self) -> bool:
        return type(self.estimator).__module__.startswith("sklearn.linear_model")

    def settings(self) -> RegressorSettings:
        return RegressorSettings.of(type(self.estimator), self.estimator.get_params(deep=False))

    def plan_design(self, task: Task) -> Plan:
        shape, name = task.shape, type(self.estimator).__name__
        return Plan.of(
            task,
            name,
            [Step("Fitting", np.nan)],
            12 * shape.samples * (shape.columns + shape.targets),
            method="scikit-learn's, in this process",
            remedy=f"as {name} needs the whole design in memory; RidgeCV would stream it",
        )

    def fit_design(self, design: LazyDesign) -> Fit:
        design = replace(design, dtype=np.dtype(np.float32))
        return PredictorFit.of(design, self._fit(design))

    def _fit(self, design: LazyDesign) -> Predictor:
        from sklearn.base import clone
        from sklearn.linear_model._base import LinearModel
        from sklearn.multioutput import MultiOutputRegressor
        from sklearn.utils import get_tags
        from sklearn.utils.validation import has_fit_parameter

        X, Y = map(
            np.concatenate, zip(*map(design.whole_run, range(len(design.cells))), strict=True)
        )
        options = {}
        if has_fit_parameter(self.estimator, "groups"):
            cells = np.concatenate([each[each >= 0] for each in design.cells])
            options["groups"] = (~design.folds.train).argmax(axis=0)[cells]
        fitted = clone(self.estimator)
        if get_tags(fitted).target_tags.positive_only:
            Y[(Y < 0) & (-1e-5 * np.abs(Y).max() < Y)] = 0  # rounding, from the baseline
            if Y.min() < 0:
                raise InputError(
                    f"{type(fitted).__name__} takes no negative response, and this has some once "
                    "each day's or run's baseline is removed; cal.PoissonGLM() fits those baselines"
                )
        if not get_tags(fitted).target_tags.multi_output:
            fitted = MultiOutputRegressor(fitted)
        single = Y.shape[1] == 1 and get_tags(fitted).target_tags.single_output
        fitted.fit(X, Y[:, 0] if single else Y, **options)
        if isinstance(fitted, LinearModel):
            return Linear(np.atleast_2d(fitted.coef_), np.atleast_1d(fitted.intercept_))
        return _Opaque(fitted)
