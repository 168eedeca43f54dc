"""A semantic space as it is stored: its axes, and how items and channels are placed on them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.lags import Lags
from encoding.model import Model
from encoding.semantics.components import Scatter, group_components
from encoding.semantics.features import SharedFeatures
from encoding.semantics.group import SubjectGroup
from encoding.semantics.maps import ComponentMaps
from encoding.semantics.subjects import Subject
from streams.compute.devices import Device
from streams.errors import InputError
from streams.matrices import Values
from streams.sources import spans
from streams.storage.records import storable

_WORDS_A_BLOCK = 2048


@storable("semantic space")
@dataclass(frozen=True, eq=False)
class SemanticFit:
    features: SharedFeatures
    space: str | None
    lags: Lags | None
    min_r2: float
    chosen: dict[str, NDArray[np.intp]]
    axes: Values
    common: NDArray[np.intp]
    mean: Values
    variance: Values
    total: float
    tuning: Values
    sharpened: bool
    items: list[str]
    places: Values
    """(items, components), before they are standardised."""

    @classmethod
    def of(
        cls,
        group: SubjectGroup,
        items: list[str],
        count: int,
        sharpen: bool,
        space: str | None,
        lags: Lags | None,
        min_r2: float,
    ) -> Self:
        scatters = [Scatter.of(each, group.resources.device) for each in group.tunings]
        features, present = group.features, group.present(scatters)
        axes, variance, total = group_components(scatters, present, count)
        common = np.flatnonzero(present.all(axis=0))
        means = np.array([each.mean for each in scatters])
        sharp = group.sharpened(axes, common, scatters) if sharpen and lags is None else None
        tuning = (axes if sharp is None else sharp) / features.scale[:, None]
        return cls(
            features=features,
            space=space,
            lags=lags,
            min_r2=float(min_r2),
            chosen=dict(zip((each.name for each in group.subjects), group.chosen, strict=True)),
            axes=axes,
            common=common,
            mean=(means * present).sum(axis=0) / np.maximum(present.sum(axis=0), 1),
            variance=variance,
            total=total,
            tuning=tuning,
            sharpened=sharp is not None,
            items=items,
            places=places_of(items, features, tuning),
        )

    def maps(self, model: Model, channels: Any, device: Device) -> ComponentMaps:
        """Where a model's `channels` lie; by default those above `min_r2`."""
        subject = Subject.of("the model", model, self.space, self.lags)
        places = self.features.places(subject)
        used = np.intersect1d(self.common, np.flatnonzero(places >= 0))
        if (self.axes[used] ** 2).sum(axis=0).min() < 0.1:
            raise InputError(
                f"the model has only {len(used):,} of the {len(self.common):,} features that the "
                "space's subjects share, and too few to place it; build the space with it"
            )
        # Least squares, for a new subject may lack some of the features.
        readout = np.zeros_like(self.axes)
        readout[used] = np.linalg.pinv(self.axes[used]).T
        picked = (
            subject.best(None, self.min_r2, None) if channels is None else subject.among(channels)
        )
        values = np.full((len(self.variance), len(model.channels)), np.nan)
        if len(picked):
            tunings = subject.tunings(picked, places, self.features.scale, device)
            scores = tunings.along(readout) - self.mean @ readout
            values[:, picked] = (scores / np.sqrt(self.variance)).T
        return ComponentMaps(values, subject.merit, model.channels)


def places_of(items: list[str], features: SharedFeatures, tuning: Values) -> Values:
    """What each item would add to the response of a channel that is tuned to each component."""
    blocks = (items[slice(*span)] for span in spans(0, len(items), _WORDS_A_BLOCK))
    return np.concatenate([tuning[:0], *(features.vectors(block) @ tuning for block in blocks)])
