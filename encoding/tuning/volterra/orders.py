"""Prediction by model order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recording import Inputs
from encoding.model import Model
from encoding.results import Maps, Quantities, Result, of_order
from encoding.scores import Paired, Scores, score
from encoding.tuning.volterra.figure import draw_orders
from encoding.tuning.volterra.series import fit_of
from streams.channels import Channels, Columns
from streams.cleaning import SHARED
from streams.compute.devices import Device, to_host
from streams.compute.memory import memory_budget
from streams.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class OrderScores(Result):
    """`r` and `r2` are (orders, channels), from order 1."""

    r: NDArray[np.float64]
    r2: NDArray[np.float64]
    channels: Channels

    @property
    def quantities(self) -> Quantities:
        orders = range(1, len(self.r) + 1)
        return {f"{name}_{k}": of_order(name, k) for name in ("r", "r2") for k in orders}

    @property
    def maps(self) -> Maps:
        """`r_1`, `r_2` and so on for r, and `r2_1` ... for R²."""
        return dict(zip(self.quantities, (*self.r, *self.r2), strict=True))

    def plot(self) -> "Figure":
        return draw_orders(self.r)

    def __repr__(self) -> str:
        scored = self.r[:, np.isfinite(self.r).all(axis=0)]
        means = [f"order {k}: {row.mean():.3f}" for k, row in enumerate(scored, 1) if len(row)]
        return f"OrderScores(mean r of {scored.shape[1]:,} channels; {', '.join(means)})"


def score_orders(fit: Any, data: Any, y: Any = None, **options: Any) -> OrderScores:
    """How well held-out data are predicted at each order of a BoostedVolterra.

    Call it as `score_orders(model, runs)`, which takes `Model.score`'s other arguments too, or as
    `score_orders(estimator, X, y)`.
    """
    fitted = fit_of(fit)
    if not fitted.keeps_orders:
        raise InputError("only a BoostedVolterra that fitted some target has orders to score")
    if isinstance(fit, Model) != (y is None):
        raise InputError("pass a Model and its held-out runs, or an estimator with X and y")
    orders = range(1, fitted.degree + 1)
    if isinstance(fit, Model):
        scores = [fit.at_order(order).score(data, **options) for order in orders]
    else:
        scores = [_score(to_host(y), to_host(fit.predict(data, order=order))) for order in orders]
    r, r2 = np.array([[each.r, each.r2] for each in scores]).transpose(1, 0, 2)
    return OrderScores(r, r2, scores[0].channels)


def _score(measured: NDArray[Any], predicted: NDArray[Any]) -> Scores:
    measured, predicted = (each.reshape(len(each), -1) for each in (measured, predicted))
    if measured.shape != predicted.shape:
        raise InputError(f"y is {measured.shape}, but the prediction for X is {predicted.shape}")
    inputs = [Inputs("y", [], measured, SHARED)]
    paired = Paired(inputs, [[predicted]], [None], memory_budget(None, Device()))
    return score(paired, Columns(measured.shape[1], {}))
