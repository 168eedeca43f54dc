"""Spectrotemporal receptive fields: a model's weights on a sound, by lag and frequency."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoding.model import Model
from encoding.results import Quantities, Quantity, Result
from encoding.tuning.panels import chosen, merit_of, panels
from streams.channels import Channels
from streams.compute.devices import HOST
from streams.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class STRF(Result):
    """`values` is (lags, frequencies, channels), in response units for one unit of a band.

    Attributes
    ----------
    lags : In seconds.
    frequencies : In Hz.
    best_frequency, latency : Where each channel's field is most excitatory. NaN if it is nowhere.
    merit : What `plot` picks the best channels by.
    """

    values: NDArray[Any]
    lags: NDArray[np.float64]
    frequencies: NDArray[np.float64]
    best_frequency: NDArray[np.float64]
    latency: NDArray[np.float64]
    channels: Channels
    merit: NDArray[np.float64]

    quantities: ClassVar[Quantities] = {
        "best_frequency": Quantity("best frequency", "Hz", "log"),
        "latency": Quantity("latency", "s"),
    }

    def __repr__(self) -> str:
        return "STRF({} lags, {} frequencies, {:,} channels)".format(*self.values.shape)

    def plot(self, channels: Any = None) -> "Figure":
        """The fields of `channels`, by name or position. By default the 12 that fit best."""
        figure, each = panels(self.channels, chosen(self.channels, channels, self.merit))
        bands = np.arange(len(self.frequencies))
        ticks = np.unique(np.linspace(0, bands[-1], 5).round().astype(int))
        for channel, (axes,) in each:
            field = np.nan_to_num(self.values[:, :, channel]).T
            limit = np.abs(field).max() or 1
            image = axes.pcolormesh(1000 * self.lags, bands, field / limit, cmap="RdBu_r")
            image.set_clim(-1, 1)
            axes.set_yticks(ticks, [f"{self.frequencies[at] / 1000:.3g}" for at in ticks])
        figure.colorbar(image, ax=figure.axes, shrink=0.6, label="weight, over the panel's largest")
        figure.supxlabel("lag (ms)")
        figure.supylabel("frequency (kHz)")
        return figure


def is_spectral(columns: Channels) -> bool:
    """Whether features are the bands of a sound, and not filters on an image."""
    return columns.describe().keys() == {"name", "frequency"}


def strf(model: Model, space: str | None = None) -> STRF:
    """Each channel's spectrotemporal receptive field, from a `Cochleagram` or a `Spectrogram`.

    It is the weights or, of a nonlinear fit, the slopes at the mean sound. `space` names the
    feature space, if the model has several with frequencies.
    """
    spaces = model.design.spaces
    spectral = [name for name, each in spaces.items() if is_spectral(each.columns)]
    name = spectral[0] if space is None and len(spectral) == 1 else space
    if name not in spectral:
        raise InputError(
            "a spectrotemporal receptive field is of one Cochleagram or Spectrogram, named by "
            f"`space`; the model has {spectral or 'none'}"
        )
    used, every = spaces[name], np.arange(len(model.channels))
    if model.solution.is_linear:
        values = model.weights(name).values
    elif model.solution.has_slopes:
        values = used.band.by_lag(
            model.solution.slopes(every, HOST)[model.design.space_index(name)]
        )
    else:
        raise InputError(f"a model fitted by {model.solution.solver} has no weights or slopes")
    lags, frequencies = np.array(used.band.lags) / model.rate, used.columns.describe()["frequency"]
    flat = np.nan_to_num(values).reshape(-1, len(every))
    when, where = np.divmod(flat.argmax(axis=0), len(frequencies))
    excited = np.where(flat.max(axis=0) > 0, 1, np.nan)
    peaks = excited * frequencies[where], excited * lags[when]
    return STRF(
        values, lags, frequencies, *peaks, model.channels, merit_of(model, flat.max(axis=0))
    )
