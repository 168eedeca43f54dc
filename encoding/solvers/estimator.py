"""What our regressors have in common, as scikit-learn estimators."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data

from encoding.design.bands import Band
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.design.survey import FAULTS
from encoding.design.task import GivenFolds, Task
from encoding.holdout.folds import one_group_out
from encoding.solvers.arrays import band_matrices, checked_array
from encoding.solvers.contract import Regressor
from encoding.solvers.driver import fit_task
from streams.chunked.graphs import is_dask
from streams.chunked.lazy import map_rows
from streams.compute.devices import Device, dtype_of, is_device_array, like, to_host
from streams.compute.memory import on_budget
from streams.compute.spool import brief_spool
from streams.errors import InputError


class Estimator(Regressor, MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A Regressor that is a scikit-learn estimator too, with `fit` and `predict` on arrays.

    The arrays are the one run that an Encoder would give. After `fit`, `solution_` is the Fit.
    """

    device: str | Device = "auto"
    memory: str | float | None = None
    solution_: Any

    def _widths(self, n_features: int) -> Sequence[int]:
        return [n_features]

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Fit, holding out whole `groups` (a label a sample, such as its run) or else blocks."""
        name = type(self).__name__
        if y is None:
            raise InputError(f"{name} requires y to be passed, but the target y is None")
        X, Y = self._features(X, reset=True), checked_array(y, "y", ensure_2d=False)
        self._single = len(Y.shape) == 1
        self._dtype = np.result_type(dtype_of(X), dtype_of(Y), np.float32)
        for what, count in (("y", Y.shape[0]), ("groups", None if groups is None else len(groups))):
            if count not in (None, X.shape[0]):
                raise InputError(f"X has {X.shape[0]} samples, but {what} has {count}")
        widths = self._widths(X.shape[1])
        bands = [Band("X" if len(widths) == 1 else f"band {i}", w) for i, w in enumerate(widths)]
        inputs = Inputs("Input", band_matrices(X, widths), band_matrices(Y, None)[0], group="all")
        resources = Resources.of(self.device, self.memory, given=X if is_device_array(X) else Y)
        folds = self._folds(X, Y, None if groups is None else to_host(groups))
        self.solution_ = fit = fit_task(self, Task([inputs], bands, resources, folds))
        if fit.alpha is not None and fit.cv_r2 is not None:
            self.alpha_, self.cv_r2_ = self._shaped(fit.alpha), self._shaped(fit.cv_r2)
        faults = fit.faults
        self.unfitted_ = {int(i): FAULTS[faults[i]] for i in faults.nonzero()[0]}
        return self

    def _folds(self, X: Any, Y: Any, groups: Any) -> GivenFolds | None:
        return None if groups is None else one_group_out(groups)

    def _features(self, X: Any, reset: bool) -> Any:
        values = checked_array(X, "X", estimator=self)
        named = X if hasattr(X, "columns") else values
        validate_data(self, named, reset=reset, skip_check_array=True)
        return values

    def _shaped(self, values: Any) -> Any:
        """Without the targets' axis, which comes first, if y had none."""
        return values[0] if self._single else values

    def _predict_with(self, solution: Any, X: Any, only: list[int] | None = None) -> Any:
        values = self._features(X, reset=False)
        settings = (self._widths(values.shape[1]), only, self._dtype, self.device, self.memory)
        if is_dask(values):
            predict = partial(_predicted, solution, *settings)
            predicted = map_rows(predict, values, len(solution.faults), self._dtype)
            return self._shaped(predicted.T).T
        return like(X, self._shaped(_predicted(solution, *settings, values).T).T)

    def predict(self, X: Any) -> Any:
        """(samples, targets). For a Dask array it is one too, and nothing is computed yet."""
        check_is_fitted(self)
        return self._predict_with(self.solution_, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean R² of the targets that have one, or NaN if none has.

        A target has none if it is in `unfitted_`, or if it is constant or not finite in `y`.
        """
        predicted = to_host(self.predict(X))
        measured = to_host(checked_array(y, "y", ensure_2d=False))
        predicted, measured = (each.reshape(len(each), -1) for each in (predicted, measured))
        if predicted.shape != measured.shape:
            raise InputError(
                f"X and the fit give (samples, targets) of {predicted.shape}, but y has "
                f"{measured.shape}"
            )
        weights = None if sample_weight is None else to_host(sample_weight)
        counted = measured if weights is None else measured[weights != 0]
        scored = np.isfinite(measured).all(axis=0) & (counted != counted[:1]).any(axis=0)
        scored[list(self.unfitted_)] = False
        if not scored.any():
            return np.nan
        return float(r2_score(measured[:, scored], predicted[:, scored], sample_weight=weights))


def _predicted(
    solution: Any,
    widths: Sequence[int],
    only: list[int] | None,
    dtype: Any,
    device: str | Device,
    memory: str | float | None,
    X: Any,
) -> Any:
    features, chosen = band_matrices(X, widths), on_budget(device, memory, X)
    with brief_spool().opened():
        predicted = solution.predict(features, 0, X.shape[0], chosen, only=only, name="Input")
    return predicted.astype(dtype, copy=False)
