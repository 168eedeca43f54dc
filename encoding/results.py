"""What every result offers: a table, maps, a plot, and a title and a unit for each column."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from streams.channels import Channels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    _default = property
else:

    class _default:
        """A property that a subclass may replace by an attribute or by a dataclass's field."""

        def __init__(self, method: Callable[[Any], Any]) -> None:
            self.method = method

        def __get__(self, result: Any, owner: type | None = None) -> Any:
            if result is None:  # or a dataclass would take this for its field's default
                raise AttributeError(self.method.__name__)
            return self.method(result)


Maps = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Quantity:
    """What a column or a map of a `Result` holds.

    Parameters
    ----------
    title : str
        As it would stand within a sentence, such as "peak latency".
    unit : str
        Such as "s". Empty for a pure number.
    scale : {"linear", "accuracy", "log", "p"}
        How it is coloured. An accuracy starts at zero. In a report "log" is logarithmic, and so is
        "p", with the smallest values brightest.
    """

    title: str
    unit: str = ""
    scale: Literal["linear", "accuracy", "log", "p"] = "linear"

    @property
    def label(self) -> str:
        """The title with the unit."""
        return f"{self.title} ({self.unit})" if self.unit else self.title


Quantities = Mapping[str, Quantity]


class Result:
    """The base of every result. Reports, flatmaps and the command line use only what is here.

    A subclass sets `quantities`, and `channels` if it has a value for each. The rest follows from
    the attributes that `quantities` names, and any of it may be set or overridden instead.

    Attributes
    ----------
    quantities : mapping of str to Quantity
        The title and the unit of each column of `table`, but for those that describe channels.
    channels : Channels or None
        What the `maps` are of, such as `model.channels`.
    maps : dict of str to array
        The columns that hold one number a channel. Empty without `channels`.
    main_map : str or None
        Which of them a flatmap draws. By default the first.
    table : DataFrame
        With `channels`, a row for each. A result of single numbers has one row.
    details : list
        More for a report to show, in any form that `report` takes as `results`.

    Examples
    --------
    >>> class Latency(Result):
    ...     quantities = {"peak": Quantity("peak latency", "s")}
    ...     def __init__(self, peak, channels):
    ...         self.peak, self.channels = peak, channels
    """

    @_default
    def quantities(self) -> Quantities:
        return {}

    @_default
    def channels(self) -> Channels | None:
        return None

    @_default
    def maps(self) -> Maps:
        return {} if self.channels is None else self._columns()

    @_default
    def main_map(self) -> str | None:
        return next(iter(self.maps), None)

    @_default
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        if self.channels is not None:
            return self.channels.table.assign(**self.maps)
        columns = self._columns()
        return pd.DataFrame(columns if any(map(np.ndim, columns.values())) else [columns])

    @_default
    def details(self) -> list[Any]:
        return []

    def plot(self) -> "Figure | None":
        """A figure: by default a histogram of each map, or None if there is no map."""
        from encoding.figures import PLAIN_TEXT, StandaloneFigure

        if not (maps := self.maps):
            return None
        columns = min(len(maps), 3)
        rows = math.ceil(len(maps) / columns)
        figure = StandaloneFigure(figsize=(3.4 * columns, 2.3 * rows), layout="constrained")
        for at, (name, given) in enumerate(maps.items(), 1):
            axes, values = figure.add_subplot(rows, columns, at), np.asarray(given, float)
            values = values[np.isfinite(values)]
            low, high = (values.min(), values.max()) if len(values) else (0, 0)
            margin = 1e-6 * max(abs(low), abs(high)) or 0.5  # equal values need room for bins too
            axes.hist(values, 30, range=(low - margin, high + margin))
            axes.locator_params("x", nbins=4)
            axes.set_xlabel(self.quantities.get(name, Quantity(name)).label, **PLAIN_TEXT)
            axes.set_ylabel("channels")
        return figure

    def _columns(self) -> dict[str, Any]:
        found = {name: getattr(self, name) for name in self.quantities}
        return {name: values for name, values in found.items() if values is not None}


STANDARD = {
    "r": Quantity("held-out r", scale="accuracy"),
    "r2": Quantity("held-out R²", scale="accuracy"),
    "cv_r2": Quantity("R² within the training runs", scale="accuracy"),
    "r_low": Quantity("r, lower bound", scale="accuracy"),
    "r_high": Quantity("r, upper bound", scale="accuracy"),
    "r2_low": Quantity("R², lower bound", scale="accuracy"),
    "r2_high": Quantity("R², upper bound", scale="accuracy"),
    "bits_per_spike": Quantity("bits per spike", scale="accuracy"),
    "stimulus_bits_per_spike": Quantity("bits per spike, stimulus alone", scale="accuracy"),
    "log_likelihood": Quantity("log-likelihood", "nats"),
    "pseudo_r2": Quantity("pseudo-R²", scale="accuracy"),
    "p": Quantity("p-value", scale="p"),
    "q": Quantity("q-value", scale="p"),
    "explainable_variance": Quantity("explainable variance"),
    "signal_power": Quantity("signal power", "cleaned units²"),
    "noise_power": Quantity("noise power", "cleaned units²"),
    "cc_max": Quantity("noise ceiling of r", scale="accuracy"),
    "cc_abs": Quantity("r with the repeats' mean", scale="accuracy"),
    "cc_norm": Quantity("r over its noise ceiling", scale="accuracy"),
    "unique": Quantity("unique R²", scale="accuracy"),
    "shared": Quantity("shared R²", scale="accuracy"),
    "penalty": Quantity("Penalty", scale="log"),
    "field_x": Quantity("field's x", "frame heights"),
    "field_y": Quantity("field's y", "frame heights"),
    "field_size": Quantity("field's size", "frame heights"),
}
"""The columns of a fit's output folder. Their names are part of its format."""


def standard(*names: str) -> dict[str, Quantity]:
    return {name: STANDARD[name] for name in names}


def titled(**titles: str) -> dict[str, Quantity]:
    """Quantities that have no unit."""
    return {name: Quantity(title) for name, title in titles.items()}


def of_space(name: str, space: str) -> Quantity:
    return replace(STANDARD[name], title=f"{STANDARD[name].title}: {space}")


def of_counts(name: str, history: bool, more: str = "") -> Quantity:
    """A score for counts, with what the model predicted from."""
    given = "with measured history" if history else "stimulus alone"
    return replace(STANDARD[name], title=f"{STANDARD[name].title}, {given}{more}")


def given_in_words(history: bool) -> str:
    return "the stimulus and the measured spike history" if history else "the stimulus alone"


def of_order(name: str, order: int | str) -> Quantity:
    return replace(STANDARD[name], title=f"{STANDARD[name].title} at order {order}")


def quantity_named(name: str, spaces: Collection[str] = ()) -> Quantity:
    """For a column of a file, or a bare array, which has no result to say what it holds."""
    kind, _, part = name.partition("_")
    if name in STANDARD or kind not in ("r", "r2", "unique", "shared", "penalty"):
        return STANDARD.get(name, Quantity(name))
    if part in spaces or set(part.split("+")) <= set(spaces):
        return of_space(kind, part)
    if part.isdecimal() and kind in ("r", "r2"):
        return of_order(kind, part)
    return replace(STANDARD[kind], title=name)
