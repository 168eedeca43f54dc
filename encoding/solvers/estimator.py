"""What our regressors that read the design lazily have in common, as scikit-learn estimators."""

from typing import Any, Self

import array_api_compat
import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from encoding.solvers.arrays import band_matrices, checked_array
from encoding.solvers.engine import GivenFolds
from encoding.solvers.folds import one_group_out
from encoding.solvers.general import Fitted, GeneralSolution
from encoding.solvers.job import Resources
from encoding.solvers.lagged import Band
from encoding.solvers.lazy_design import LazyDesign
from encoding.solvers.recording import Inputs
from encoding.solvers.solution import FAULTS
from streams.devices import Device, resolve_device, to_host
from streams.errors import InputError


class StreamingRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A subclass sets `device` and `memory` and defines `fit_design`, which an Encoder calls too.

    After `fit`, what `fit_design` returned is `solution_.regressor`.
    """

    device: str | Device
    memory: str | float | None

    def fit_design(self, design: LazyDesign) -> Fitted:
        """The fitted state, which must be storable. The estimator itself is left unchanged."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Fit, holding out whole `groups` (a label a sample, such as its run) or else blocks."""
        name = type(self).__name__
        if y is None:
            raise InputError(f"{name} requires y to be passed, but the target y is None")
        X, Y = self._features(X, reset=True), checked_array(y, "y", ensure_2d=False)
        self._single = len(Y.shape) == 1
        for what, values in (("y", Y), ("groups", groups)):
            if values is not None and np.shape(values)[0] != X.shape[0]:
                count = np.shape(values)[0]
                raise InputError(f"X has {X.shape[0]} samples, but {what} has {count}")
        inputs = Inputs("Input", band_matrices(X, None), band_matrices(Y, None)[0], group="all")
        resources = Resources.of(self.device, self.memory)
        folds = self._folds(X, Y, None if groups is None else to_host(groups))
        design = LazyDesign.survey([inputs], [Band("X", X.shape[1])], resources, folds)
        self.solution_ = GeneralSolution.of(design, self)
        self.unfitted_ = {int(i): FAULTS[design.faults[i]] for i in design.faults.nonzero()[0]}
        return self

    def _folds(self, X: Any, Y: Any, groups: Any) -> GivenFolds | None:
        return None if groups is None else one_group_out(groups)

    def _features(self, X: Any, reset: bool) -> Any:
        values = checked_array(X, "X", estimator=self)
        named = X if hasattr(X, "columns") else values
        validate_data(self, named, reset=reset, skip_check_array=True)
        return values

    def _predict_with(self, solution: GeneralSolution, X: Any) -> Any:
        values, device = self._features(X, reset=False), resolve_device(self.device)
        predicted = solution.predict(
            band_matrices(values, None), 0, values.shape[0], device, name="Input"
        )
        predicted = predicted[:, 0] if self._single else predicted
        return device.put(predicted) if array_api_compat.is_cupy_array(X) else predicted

    def predict(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._predict_with(self.solution_, X)
