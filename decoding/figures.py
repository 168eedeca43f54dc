"""Plots of identification and of decoding over time."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from encoding.figures import StandaloneFigure

_LINE, _MARK = "#1f5fa8", "#ff5a36"


def _two_panels() -> tuple[Figure, Axes, Axes]:
    figure = StandaloneFigure(figsize=(9.5, 4.2), dpi=130, layout="constrained")
    matrix, curve = figure.subplots(1, 2, width_ratios=(1.1, 1))
    curve.spines[["top", "right"]].set_visible(False)
    curve.set(ylim=(0, 1.02), ylabel="Accuracy")
    curve.yaxis.set_major_formatter(PercentFormatter(1))
    return figure, matrix, curve


def draw_identification(log_likelihood: NDArray[Any], table: pd.DataFrame, title: str) -> Figure:
    """`table` has the accuracy and the chance at each set size."""
    figure, matrix, curve = _two_panels()
    relative = log_likelihood - log_likelihood.max(axis=1, keepdims=True)
    image = matrix.imshow(relative, cmap="viridis", vmin=np.percentile(relative, 25), vmax=0)
    rows = np.arange(len(relative))
    size = float(np.clip(150 / len(rows), 0.8, 4))
    matrix.plot(relative.argmax(axis=1), rows, "o", color=_MARK, markersize=size, mew=0)
    matrix.set(xlabel="Stimulus (sample)", ylabel="Response (sample)")
    matrix.set_title("Dots: the likeliest of these stimuli", fontsize=10)
    figure.colorbar(image, ax=matrix, shrink=0.8, extend="min", label="Log-likelihood − row's best")
    curve.semilogx(table.index, table.accuracy, color=_LINE, label="Decoder")
    curve.semilogx(table.index, table.chance, ":", color="0.4", label="Chance")
    curve.set_title(title, fontsize=10)
    curve.set_xlabel("Set size")
    curve.legend(frameon=False)
    return figure


def draw_time_course(times: NDArray[Any], accuracy: NDArray[Any], chance: float) -> Figure:
    """`accuracy` is (bin trained in, bin tested in)."""
    figure, matrix, curve = _two_panels()
    mesh = matrix.pcolormesh(times, times, accuracy, cmap="viridis", shading="nearest")
    matrix.set(xlabel="Tested at (s)", ylabel="Trained at (s)", aspect="equal")
    figure.colorbar(mesh, ax=matrix, shrink=0.8, format=PercentFormatter(1, 0), label="Accuracy")
    curve.plot(times, accuracy.diagonal(), "o-", color=_LINE, markersize=3, label="Held-out trials")
    curve.axhline(chance, linestyle=":", color="0.4", label="Chance")
    curve.set_xlabel("Time from onset (s)")
    curve.legend(frameon=False)
    return figure
