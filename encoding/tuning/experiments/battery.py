"""Experiments on a fitted model: what a physiologist would ask of the cell itself."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from encoding.model import Model
from encoding.results import Quantities, Quantity, Result, titled
from encoding.tuning.experiments.best import (
    as_stimuli,
    best_frames,
    best_stimulus,
)
from encoding.tuning.experiments.colour import (
    colour_constancy,
    colour_tuning,
    find_patch,
)
from encoding.tuning.experiments.field import map_field
from encoding.tuning.experiments.findings import Findings
from encoding.tuning.experiments.form import (
    grating_tuning,
    shape_tuning,
)
from encoding.tuning.experiments.rig import Rig, pictured_spaces
from encoding.tuning.probes.screen import ProbeScreen
from encoding.tuning.probes.stimuli import texture
from streams.compute.devices import Device, is_device_array, resolve_device, to_host
from streams.errors import InputError, check_count, listed
from streams.run import Run, Stimuli

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXPERIMENTS = ("colour", "constancy", "shape", "gratings", "best_stimulus")


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(Findings, Result):
    """One channel's results. An experiment that was not run is None.

    Responses are in the model's units, `delay` seconds after a picture replaces a blank screen.
    """

    quantities: ClassVar[Quantities] = {
        "channel": Quantity("channel"),
        "peak_lag": Quantity("peak lag", "s"),
        "blank": Quantity("response to a blank screen"),
        "row": Quantity("field's row", "pixels"),
        "column": Quantity("field's column", "pixels"),
        "radius": Quantity("field's radius", "pixels"),
        "hue": Quantity("preferred hue", "degrees"),
        **titled(colour_strength="strength of colour tuning", constancy="colour constancy"),
        "curvature": Quantity("preferred curvature", "1 / field radius"),
        "angle": Quantity("preferred angle", "degrees"),
        **titled(shape_strength="strength of shape tuning", grating="preferred grating"),
        **titled(non_cartesian="non-Cartesian index", best_response="best response"),
    }

    def summary(self) -> dict[str, Any]:
        """The main numbers, as a row for a table. A preference is NaN or None if there is none."""
        row: dict[str, Any] = {"channel": self.name, "peak_lag": self.peak_lag, "blank": self.blank}
        for key in ("row", "column", "radius"):
            row[key] = np.nan if np.isnan(self.peak_lag) else getattr(self.field, key)
        if self.colour:
            row |= {"hue": self.colour.hue, "colour_strength": self.colour.strength}
        if self.constancy:
            row |= {"constancy": self.constancy.index}
        if self.shape:
            row |= {"curvature": self.shape.curvature, "angle": self.shape.angle}
            row |= {"shape_strength": self.shape.strength}
        if self.gratings:
            row |= {"grating": self.gratings.preferred, "non_cartesian": self.gratings.index}
        if self.best_stimulus:
            row |= {"best_response": self.best_stimulus.response}
        return row

    def _columns(self) -> dict[str, Any]:
        return self.summary()

    def __repr__(self) -> str:
        items = self.summary().items()
        texts = (f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v!r}" for k, v in items)
        return f"Tuning({', '.join(texts)})"

    def plot(self) -> "Figure":
        """A figure with a panel for each experiment. pyplot does not hold on to it."""
        from encoding.tuning.experiments.figure import draw

        return draw(self)


@overload
def probe(model: Model, channels: int | str, stimuli: Any = None, **settings: Any) -> Tuning: ...
@overload
def probe(
    model: Model, channels: Sequence[int | str] | NDArray[Any], stimuli: Any = None, **settings: Any
) -> list[Tuning]: ...
def probe(  # type: ignore[misc]
    model: Model,
    channels: Any,
    stimuli: Stimuli | Run | Sequence[Stimuli | Run] | None = None,
    *,
    experiments: Collection[str] = EXPERIMENTS,
    contrast: float = 1.0,
    background: float | None = None,
    top: int = 8,
    random_state: int | None = 0,
    device: str | Device = "auto",
) -> Tuning | list[Tuning]:
    """Find a channel's field and latency, and measure its tuning there, by prediction.

    Parameters
    ----------
    model : Model
        Any that was fitted on frames.
    channels : int, str, or a list of them
        By position or by name. A list gives a list.
    stimuli : Stream, Run, or a list of them
        Where to look for the `top` frames that drive each channel most.
    experiments
        Which to run. Colour and constancy are left out if the frames are grey.
    contrast : float
        How far probes are from the background, in standard deviations of the training stimulus.
    background : float
        The blank screen, as a stimulus value. By default the training stimulus's mean.
    """
    wanted = {experiments} if isinstance(experiments, str) else set(experiments)
    if unknown := sorted(wanted - set(EXPERIMENTS)):
        raise InputError(
            f"there is no experiment {unknown[0]!r}; choose from {listed(EXPERIMENTS)}"
        )
    check_count("top", top, 1)
    screen = ProbeScreen.of(next(iter(pictured_spaces(model).values())), contrast, background)
    names = list(map(str, model.channels.describe().get("name", range(len(model.channels)))))
    single, chosen = isinstance(channels, str | int | np.integer), resolve_device(device)
    channels = to_host(channels) if is_device_array(channels) else channels
    # Names may come as a table's column, whose values NumPy sees as objects.
    places = model.design.channel_places(np.asarray(channels, object).tolist()).tolist()
    if unfitted := [at for at in places if at in model.unfitted]:
        at = unfitted[0]
        raise InputError(
            f"channel {names[at]!r} was not fitted, as it is {model.unfitted[at]}; leave it out"
        )
    # Every channel sees the same textures, so that its results do not depend on the others.
    seed = np.random.SeedSequence(random_state)
    rigs = [Rig.of(model, at, screen, chosen, np.random.default_rng(seed)) for at in places]
    movies = [] if stimuli is None else as_stimuli(stimuli)
    frames = best_frames(rigs, movies, top) if movies and rigs else [None] * len(rigs)
    results = [
        replace(_run(rig, names[rig.channel], wanted, seed), best_frames=best)
        for rig, best in zip(rigs, frames, strict=True)
    ]
    return results[0] if single else results


def _run(rig: Rig, name: str, wanted: set[str], seed: np.random.SeedSequence) -> Tuning:
    screen, field = rig.screen, map_field(rig)
    delay, lag = rig.delay / rig.model.rate, rig.peak_lag / rig.model.rate if rig.driven else np.nan
    result = Tuning(rig.channel, name, screen, float(rig.blank), delay, lag, field)
    if not wanted:
        return result
    # Shapes and gratings are drawn in the colour that the cell likes best.
    patch = find_patch(rig, field.place)
    starts = [screen.painted(patch.place.disc(), patch.colour)]
    if screen.is_colour and wanted & {"colour", "constancy"}:
        colour = colour_tuning(rig, patch)
        result = replace(result, colour=colour)
        if "constancy" in wanted:
            tuned, generator = bool(np.isfinite(colour.hue)), np.random.default_rng(seed)
            result = replace(result, constancy=colour_constancy(rig, patch, tuned, generator))
    if "shape" in wanted:
        result = replace(result, shape=(shape := shape_tuning(rig, field.place, patch.colour)))
        starts.append(shape.picture)
    if "gratings" in wanted:
        gratings = grating_tuning(rig, field.place, patch.colour)
        result = replace(result, gratings=gratings)
        starts.extend(gratings.pictures.values())
    if "best_stimulus" in wanted:
        generator = np.random.default_rng(seed)
        noises = (texture(screen.shape, generator) for _ in range(8))
        starts.extend(screen.background + screen.contrast * noise for noise in noises)
        result = replace(result, best_stimulus=best_stimulus(rig, field.place, starts))
    return result
