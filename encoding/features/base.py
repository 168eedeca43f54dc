"""What every feature space is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from numpy.typing import NDArray

from encoding.features.maps import FeatureMap
from streams.clock import Clock
from streams.compute.devices import Device
from streams.resampling import resample
from streams.run import Run, Stimulus
from streams.storage.records import Extensible
from streams.stream import Stream

__all__ = ["FeatureSpace", "Stimulus"]


def flatten(block: NDArray[Any]) -> NDArray[Any]:
    """Each sample as one row."""
    return block.reshape(len(block), -1)


class FeatureSpace(Extensible, ABC):
    """A stimulus in, a lazy (samples, features) Stream out, whose `channels` name each column.

    Feature spaces are frozen, storable dataclasses. Their fields are their settings and whatever
    they have learnt, and are all that a saved model keeps of them. Your own subclass is saved too,
    and `load` takes its class back.
    """

    @abstractmethod
    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        """The features at the stimulus's own rate."""

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        """A copy that has learnt what it needs from the training stimuli."""
        return self

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        """The features on a response's clock."""
        features = self(stimulus, device=device)
        if features.ndim != 2:  # a user's own space may keep the frames' shape
            flat: dict[str, Any] = {"sample_shape": (features.width,), "dtype": features.dtype}
            features = features.map_blocks(flatten, channels=features.channels, **flat)
        return resample(features, clock)

    def refuse_seen(self, stimulus: Stimulus, run: Run) -> None:
        """Refuse to score `run` if this space was trained on its `stimulus` before any fit."""
        return

    @property
    def costly(self) -> bool:
        """Whether to cache the features on disk."""
        return False

    @property
    def categorical(self) -> bool:
        """Whether the columns mark conditions: zero before a run begins, and never repeats."""
        return False

    @property
    def scale_floor(self) -> float:
        """For columns in one unit: the least that any is divided by, as a share of the usual."""
        return 0.0

    def shares_scale(self, stimulus: Stimulus) -> bool:
        """Whether all columns are in one unit, as pixels are, and so get one scale factor."""
        return False

    @property
    def needs_readout(self) -> bool:
        """Whether it gives maps, on which each channel's place is still to be found."""
        return False

    def with_maps(self) -> Self:
        """A copy for a regressor that reads maps."""
        return self

    def maps(self, stimulus: Stimulus) -> tuple[FeatureMap, ...]:
        """After `with_maps`, all its columns as maps, if any of them have places."""
        return ()


@dataclass(frozen=True, eq=False)
class WrappedSpace(FeatureSpace):
    """Gives another `space`'s features, scaled as they would be. It learns nothing itself."""

    space: FeatureSpace

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        return self.space(stimulus, device=device)

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        return self.space.on_clock(stimulus, clock, device)

    @property
    def categorical(self) -> bool:
        return self.space.categorical

    @property
    def scale_floor(self) -> float:
        return self.space.scale_floor

    def shares_scale(self, stimulus: Stimulus) -> bool:
        return self.space.shares_scale(stimulus)

    @property
    def needs_readout(self) -> bool:
        return self.space.needs_readout

    def with_maps(self) -> Self:
        mapped = self.space.with_maps()
        return self if mapped is self.space else replace(self, space=mapped)

    def maps(self, stimulus: Stimulus) -> tuple[FeatureMap, ...]:
        return self.space.maps(stimulus)
