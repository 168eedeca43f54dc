"""Plots of identification and of decoding over time."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from encoding.figures import StandaloneFigure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from decoding.classification.held_out import TimeCourse
    from decoding.likelihood.identification import Identification

_LINE, _MARK = "#1f5fa8", "#ff5a36"


def _two_panels() -> tuple[Figure, "Axes", "Axes"]:
    figure = StandaloneFigure(figsize=(9.5, 4.2), dpi=130, layout="constrained")
    matrix, curve = figure.subplots(1, 2, width_ratios=(1.1, 1))
    curve.spines[["top", "right"]].set_visible(False)
    curve.set(ylim=(0, 1.02), ylabel="Accuracy")
    curve.yaxis.set_major_formatter(PercentFormatter(1))
    return figure, matrix, curve


def draw_identification(result: "Identification") -> Figure:
    figure, matrix, curve = _two_panels()
    relative = result.log_likelihood - result.log_likelihood.max(axis=1, keepdims=True)
    image = matrix.imshow(relative, cmap="viridis", vmin=np.percentile(relative, 25), vmax=0)
    rows = np.arange(len(relative))
    size = float(np.clip(150 / len(rows), 0.8, 4))
    matrix.plot(relative.argmax(axis=1), rows, "o", color=_MARK, markersize=size, mew=0)
    matrix.set(xlabel="Stimulus (sample)", ylabel="Response (sample)")
    matrix.set_title("Dots: the likeliest of these stimuli", fontsize=10)
    figure.colorbar(image, ax=matrix, shrink=0.8, extend="min", label="Log-likelihood − row's best")
    table = result.by_set_size()
    curve.semilogx(table.index, table.accuracy, color=_LINE, label="Decoder")
    curve.semilogx(table.index, table.chance, ":", color="0.4", label="Chance")
    within = f" within {result.tolerance:g} s" if result.tolerance else ""
    title = f"{result.accuracy:.1%} right{within} among {result.n_candidates:,}"
    curve.set_title(title, fontsize=10)
    curve.set_xlabel("Set size")
    curve.legend(frameon=False)
    return figure


def draw_time_course(course: "TimeCourse") -> Figure:
    figure, matrix, curve = _two_panels()
    times = course.times
    mesh = matrix.pcolormesh(times, times, course.generalisation, cmap="viridis", shading="nearest")
    matrix.set(xlabel="Tested at (s)", ylabel="Trained at (s)", aspect="equal")
    figure.colorbar(mesh, ax=matrix, shrink=0.8, format=PercentFormatter(1, 0), label="Accuracy")
    curve.plot(times, course.accuracy, "o-", color=_LINE, markersize=3, label="Held-out trials")
    curve.axhline(course.chance, linestyle=":", color="0.4", label="Chance")
    curve.set_xlabel("Time from onset (s)")
    curve.legend(frameon=False)
    return figure
