"""Maps with two or three values in each place."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from streams.errors import InputError

Limits = float | Sequence[float | None] | None


@dataclass(frozen=True, eq=False)
class RGB:
    """Three maps, shown as the red, green and blue of one. A place that lacks one is transparent.

    Parameters
    ----------
    red, green, blue
        Each in any form that `flatmap` takes.
    vmin, vmax
        The values that give none and all of a colour: one number, or one for each map. By default
        uint8 arrays run from 0 to 255, three maps within 0 to 1 from 0 to 1, and any others over
        their own range, as a single map would.
    labels
        The maps' names, for the legend.
    """

    red: Any
    green: Any
    blue: Any
    _: KW_ONLY
    vmin: Limits = None
    vmax: Limits = None
    labels: Sequence[str] | None = None

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.red, self.green, self.blue


@dataclass(frozen=True, eq=False)
class Bivariate:
    """Two maps, shown through a square of colours. A place that lacks one is transparent.

    Parameters
    ----------
    x, y
        Each in any form that `flatmap` takes.
    cmap
        By default `x` adds orange and `y` blue, so that both together are white. With a Matplotlib
        colour map, `x` sets the colour and `y` its opacity. An RGB or RGBA image is used as the
        square, with `x` to the right and `y` upwards.
    vmin, vmax
        One number, or one for each map. By default each map has its own range, but two models'
        scores share one.
    labels
        The maps' names, for the legend.
    """

    x: Any
    y: Any
    _: KW_ONLY
    cmap: Any = None
    vmin: Limits = None
    vmax: Limits = None
    labels: Sequence[str] | None = None

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.x, self.y


def parts_of(values: Any) -> tuple[Any, ...]:
    return values.parts if isinstance(values, RGB | Bivariate) else (values,)


def for_each_part(setting: Any, count: int, name: str) -> list[Any]:
    """A setting that was given once, or once for each of `count` maps."""
    if isinstance(setting, str) or not getattr(setting, "ndim", hasattr(setting, "__len__")):
        return [setting] * count
    if len(setting) != count:
        raise InputError(f"{name} has {len(setting)} entries for {count} maps")
    return list(setting)
