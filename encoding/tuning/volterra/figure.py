"""Pictures of a Volterra fit: its components, and its prediction by order."""

from typing import TYPE_CHECKING, Any

import numpy as np

from encoding.solvers.factored import Floats
from streams.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACROSS = 4


def draw_components(
    vectors: Floats, values: Floats, k: int, lags: Floats | None, most_lags: int
) -> "Figure":
    if not len(values):
        raise InputError(f"there is no component of order {k} to draw: the fit found none")
    kinds = np.where(values > 0, "excitatory", "suppressive") if k % 2 == 0 else [""] * len(values)
    titles = [f"{kind} {value:+.2g}".strip() for kind, value in zip(kinds, values, strict=True)]
    return draw_vectors(vectors, titles, f"Components of the order-{k} kernel", lags, most_lags)


def draw_vectors(
    vectors: Floats, titles: list[str], heading: str, lags: Floats | None, most_lags: int
) -> "Figure":
    """`vectors` are (components, features), (components, lags, features), or have frames."""
    from encoding.figures import StandaloneFigure

    figure = StandaloneFigure(layout="constrained")
    if vectors.ndim > 3 and vectors[0, 0].size > 1:
        heading += _draw_frames(figure, vectors, titles, lags, most_lags)
    else:
        n_lags = vectors.shape[1] if vectors.ndim > 2 else 1
        _draw_panels(figure, vectors.reshape(len(vectors), n_lags, -1), titles, lags)
    figure.suptitle(heading)
    return figure


def _draw_frames(
    figure: "Figure", vectors: Floats, titles: list[str], lags: Floats | None, most: int
) -> str:
    """A row for each component. Returns a line on the lags that were left out, if any were."""
    width = min(most, vectors.shape[1])
    energy = np.array([np.vdot(each, each) for each in vectors.swapaxes(0, 1)])
    first = int((held := np.convolve(energy, np.ones(width), "valid")).argmax())
    figure.set_size_inches(max(4, 1.3 + 0.9 * width), 0.7 + 0.9 * len(vectors))
    grid = figure.subplots(len(vectors), width, squeeze=False)
    for row, vector, title in zip(grid, vectors, titles, strict=True):
        scaled = vector[first : first + width] / (np.abs(vector).max() or 1)
        for axes, frame in zip(row, scaled, strict=True):
            if frame.ndim == 3 and frame.shape[2] == 3:
                axes.imshow(0.5 + frame / 2)
            else:
                planes = np.atleast_3d(frame).transpose(0, 2, 1).reshape(len(frame), -1)
                axes.imshow(planes, cmap="RdBu_r", vmin=-1, vmax=1)
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(title.replace(" ", "\n"), rotation=0, ha="right", va="center", size=9)
    for lag, axes in enumerate(grid[0], first):
        axes.set_title(f"lag {lag}" if lags is None else f"{1000 * lags[lag]:.0f} ms", size=9)
    share = held[first] / energy.sum() if energy.any() else 0
    cut = f"\n{width} of {len(energy)} lags, with {share:.0%} of the energy"
    return cut * (width < len(energy))


def _draw_panels(figure: "Figure", vectors: Floats, titles: list[str], lags: Floats | None) -> None:
    """Each of (components, lags, features) as an image, or as a line if it has one dimension."""
    across = min(_ACROSS, len(vectors))
    down = -(-len(vectors) // across)
    figure.set_size_inches(max(4, 2.3 * across), 0.6 + 1.8 * down)
    grid: Any = figure.subplots(down, across, squeeze=False, sharex=True, sharey=True)
    n_lags, width = vectors.shape[1:]
    times = np.arange(n_lags) if lags is None else 1000 * lags
    places, time = np.arange(width), "lag" if lags is None else "lag (ms)"
    along: Any = places
    labels = ("feature", "weight" if n_lags == 1 else time)
    if width == 1 < n_lags:
        along, labels = times, (time, "weight")
    for axes, vector, title in zip(grid.flat, vectors, titles, strict=False):
        if 1 in vector.shape:
            axes.plot(along, vector.ravel(), ".-" if vector.size <= 50 else "-")
            axes.axhline(0, color="0.75", linewidth=0.7)
        else:
            top = np.abs(vector).max() or 1
            axes.pcolormesh(places, times, vector, cmap="RdBu_r", vmin=-top, vmax=top)
        axes.set_title(title, size=9)
    for axes in grid.flat[len(vectors) :]:
        axes.set_visible(False)
    figure.supxlabel(labels[0], size=10)
    figure.supylabel(labels[1], size=10)


def draw_orders(r: Floats) -> "Figure":
    """`r` is (orders, channels)."""
    from encoding.figures import StandaloneFigure

    figure = StandaloneFigure(figsize=(4.5, 3.4), layout="constrained")
    axes, orders = figure.subplots(), np.arange(1, len(r) + 1)
    scored = r[:, np.isfinite(r).all(axis=0)]
    if (count := scored.shape[1]) > 1:
        axes.plot(orders, scored[:, :: -(-count // 200)], color="0.75", linewidth=0.7)
    if count:
        axes.plot(orders, scored.mean(axis=1), "o-", label=f"mean of {count:,} channels")
    if count > 1:
        axes.legend(frameon=False)
    axes.axhline(0, color="black", linewidth=0.7)
    axes.set(xticks=orders, xlabel="model order", ylabel="held-out r")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
