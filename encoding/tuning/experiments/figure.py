"""One figure for a cell, with a panel for each experiment."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from encoding.figures import PLAIN_TEXT, StandaloneFigure
from encoding.tuning.experiments.findings import Findings
from encoding.tuning.experiments.form import KINDS
from encoding.tuning.probes.stimuli import Picture, Place

# In inches and points, for two columns of a journal's page.
_CELL, _PANEL, _LEFT, _HEAD, _STRIP, _TEXT = (2.4, 2.5), 1.75, 0.52, 0.55, 1.0, 7
_KIND_NAMES = ("Cartesian", "Polar", "Hyperbolic")
_KIND_COLOURS = ("#4477aa", "#cc6677", "#999933")
_RESPONSE = "Predicted response"

Panel = Callable[[Figure, SubplotSpec, Findings], tuple[Axes, str]]


def draw(tuning: Findings) -> Figure:
    choices: list[tuple[Any, Panel]] = [
        (tuning.field, _field),
        (tuning.colour, _colour),
        (tuning.constancy, _constancy),
        (tuning.shape, _shape),
        (tuning.gratings, _gratings),
        (tuning.best_stimulus, _best_stimulus),
    ]
    panels = [panel for result, panel in choices if result is not None]
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows, strip = -(-len(panels) // columns), _STRIP * (tuning.best_frames is not None)
    width, height = _CELL[0] * max(columns, 2), _HEAD + rows * _CELL[1] + strip
    figure = StandaloneFigure(figsize=(width, height), dpi=200)

    def box(left: float, top: float, across: float, down: float) -> SubplotSpec:
        sides = {"left": left / width, "right": (left + across) / width}
        return figure.add_gridspec(
            1, 1, top=1 - top / height, bottom=1 - (top + down) / height, **sides
        )[0]

    titles = []
    for at, panel in enumerate(panels):
        row, column = divmod(at, columns)
        place = box(_LEFT + column * _CELL[0], _HEAD + row * _CELL[1], _PANEL, _PANEL)
        titles.append(panel(figure, place, tuning))
    if strip:
        across = width - _CELL[0] + _PANEL
        place = box(_LEFT, _HEAD + rows * _CELL[1], across, across / 8.7)
        titles.append(_best_frames(figure, place, tuning))
    for letter, (ax, title) in zip("abcdefg", titles, strict=False):
        ax.set_title(f"{letter}   {title}", loc="left", fontsize=_TEXT + 1)
    for ax in figure.axes:
        ax.tick_params(labelsize=_TEXT - 1, length=2, width=0.6)
        for label in (ax.xaxis.label, ax.yaxis.label):
            label.set_fontsize(_TEXT)
        for spine in ax.spines.values():
            spine.set_linewidth(0.6)
    when = f" {1000 * tuning.delay:.0f} ms after onset" if tuning.delay else ""
    title = f"Channel {tuning.name}: model responses{when}"
    figure.suptitle(title, y=1 - 0.08 / height, fontsize=_TEXT + 2, **PLAIN_TEXT)
    return figure


def _show(ax: Axes, picture: Picture) -> Axes:
    picture = np.clip(np.atleast_3d(picture), 0, 1)
    ax.imshow(np.broadcast_to(picture, (*picture.shape[:2], 3)), interpolation="nearest")
    ax.set(xticks=[], yticks=[])
    return ax


def _outline(ax: Axes, tuning: Findings, size: tuple[int, ...]) -> None:
    field, scale = tuning.field, size[0] / tuning.screen.size[0]
    centre = ((field.column + 0.5) * scale - 0.5, (field.row + 0.5) * scale - 0.5)
    ax.add_artist(Circle(centre, field.radius * scale, fill=False, color="w", lw=0.7, ls="--"))


def _with_pictures(figure: Figure, place: SubplotSpec, pictures: list[Picture]) -> Axes:
    """A plot beneath a row of small pictures."""
    grid = place.subgridspec(2, len(pictures), height_ratios=(1, 2.6), wspace=0.06, hspace=0.08)
    for at, picture in enumerate(pictures):
        _show(figure.add_subplot(grid[0, at]), picture)
    ax = figure.add_subplot(grid[1, :])
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _titled(figure: Figure, place: SubplotSpec) -> Axes:
    """An invisible frame to carry the title of a panel that has several axes."""
    ax = figure.add_subplot(place)
    ax.set_axis_off()
    return ax


def _field(figure: Figure, place: SubplotSpec, tuning: Findings) -> tuple[Axes, str]:
    ax = figure.add_subplot(place, xlabel="Column (pixels)", ylabel="Row (pixels)")
    ax.imshow(tuning.field.sensitivity, cmap="magma", vmin=0, interpolation="nearest")
    _outline(ax, tuning, tuning.screen.size)
    lag = f": peak lag {1000 * tuning.peak_lag:.0f} ms" if tuning.peak_lag else ""
    lag = ": none" if np.isnan(tuning.peak_lag) else lag
    return _titled(figure, place), f"Field{lag}"


def _colour(figure: Figure, place: SubplotSpec, tuning: Findings) -> tuple[Axes, str]:
    colour = tuning.colour
    assert colour is not None
    ax = figure.add_subplot(place, xlabel="CIE hue angle (°)", ylabel=_RESPONSE)
    ax.axhline(tuning.blank, color="0.5", linestyle=":", linewidth=0.8)
    ax.plot([*colour.hues, 360], [*colour.responses, colour.responses[0]], color="0.3", lw=0.8)
    ax.scatter(colour.hues, colour.responses, 26, np.clip(colour.colours, 0, 1), zorder=3)
    ax.set_xticks(range(0, 361, 90))
    ax.spines[["top", "right"]].set_visible(False)
    return ax, "Colour: " + (f"hue {colour.hue:.0f}°" if np.isfinite(colour.hue) else "not tuned")


def _constancy(figure: Figure, place: SubplotSpec, tuning: Findings) -> tuple[Axes, str]:
    constancy = tuning.constancy
    assert constancy is not None
    ax = _with_pictures(figure, place, list(constancy.scenes))
    ax.plot(constancy.shifts, constancy.mismatch, color="0.2", linewidth=1)
    ax.set(xlabel="Shift in tuning / shift in illuminant", ylabel="Mismatch", ylim=(0, None))
    ax.set_xticks([0, 0.5, 1], ["0\nlight", "0.5", "1\nsurface"])
    if not np.isfinite(constancy.index):
        return _titled(figure, place), "Constancy: not defined"
    ax.axvline(constancy.index, color=_KIND_COLOURS[1], linewidth=1)
    return _titled(figure, place), f"Constancy: {constancy.index:.2f}"


def _shape(figure: Figure, place: SubplotSpec, tuning: Findings) -> tuple[Axes, str]:
    shape = tuning.shape
    assert shape is not None
    grid = place.subgridspec(
        3, 2, height_ratios=(1, 2.2, 22), width_ratios=(8, 1), wspace=0, hspace=0
    )
    ax = figure.add_subplot(
        grid[2, 0], xlabel="Angular position (°)", ylabel="Curvature × field radius"
    )
    low, high = min(shape.responses.min(), tuning.blank), shape.responses.max()
    angles, rows = np.append(shape.angles, 360), np.arange(len(shape.curvatures))
    responses = np.column_stack([shape.responses, shape.responses[:, 0]])
    mesh = ax.pcolormesh(angles, rows, responses, cmap="magma", vmin=low, vmax=max(high, low))
    bar = figure.colorbar(
        mesh, figure.add_subplot(grid[0, 0]), orientation="horizontal", ticks=MaxNLocator(4)
    )
    bar.ax.tick_params(pad=1)
    ax.set(xlim=(0, 360), xticks=range(0, 361, 90))
    ax.set_yticks(rows, [f"{curvature:g}" for curvature in shape.curvatures])
    tuned = np.isfinite(shape.angle)
    for row, curvature in zip(rows, shape.curvatures, strict=True):
        icon = ax.inset_axes((1.01, row / len(rows), 0.13, 1 / len(rows)))
        facing = shape.angle if tuned else 90
        mask = Place((64, 64), 31.5, 31.5, 18).shape(curvature, facing, 0.6)
        icon.imshow(mask[..., 0], cmap="Greys", vmin=0, vmax=1.3)
        icon.set_axis_off()
    if not tuned:
        return _titled(figure, place), "Shape: not tuned"
    ax.plot(shape.angle, np.interp(shape.curvature, shape.curvatures, rows), "+", color="c")
    return _titled(figure, place), f"Shape: curvature {shape.curvature:.1f} at {shape.angle:.0f}°"


def _gratings(figure: Figure, place: SubplotSpec, tuning: Findings) -> tuple[Axes, str]:
    gratings = tuning.gratings
    assert gratings is not None
    ax = _with_pictures(figure, place, [gratings.pictures[kind] for kind in KINDS])
    ax.axhline(tuning.blank, color="0.5", linestyle=":", linewidth=0.8)
    for at, (kind, colour) in enumerate(zip(KINDS, _KIND_COLOURS, strict=True)):
        responses = np.sort(gratings.responses[[c[0] == kind for c in gratings.conditions]])
        ax.plot(at + np.linspace(-0.35, 0.35, len(responses)), responses, ".", ms=2.5, color=colour)
    ax.set_xticks(range(3), _KIND_NAMES)
    ax.set(xlim=(-0.5, 2.5), xlabel="Gratings, in order of response", ylabel=_RESPONSE)
    names = dict(zip(KINDS, _KIND_NAMES, strict=True))
    preferred = names.get(gratings.preferred or "", "no preference")
    return _titled(figure, place), f"Gratings: {preferred}"


def _best_stimulus(figure: Figure, place: SubplotSpec, tuning: Findings) -> tuple[Axes, str]:
    best = tuning.best_stimulus
    assert best is not None
    ax = _show(figure.add_subplot(place), tuning.screen.levels(best.frame))
    ax.set_xlabel(f"Response {best.response:.4g} (blank {tuning.blank:.3g})")
    return _titled(figure, place), "Synthesised best stimulus"


def _best_frames(figure: Figure, place: SubplotSpec, tuning: Findings) -> tuple[Axes, str]:
    best = tuning.best_frames
    assert best is not None
    grid = place.subgridspec(1, 8, wspace=0.1)
    for at, (frame, response) in enumerate(zip(best.frames[:8], best.responses, strict=False)):
        ax = _show(figure.add_subplot(grid[at]), tuning.screen.levels(frame))
        ax.set_xlabel(f"{response:.3g}", labelpad=2)
        _outline(ax, tuning, frame.shape)
    return _titled(figure, place), "Frames with the largest predicted responses"
