"""From runs to the matrices that the solvers take. A model carries this to new data unchanged."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.recording import Inputs
from encoding.features.base import FeatureSpace
from encoding.holdout.shown import LazyShown
from encoding.lags import Delays
from streams.channels import Channels, Columns
from streams.cleaning import Cleaning, baseline_group, nuisance_of
from streams.clock import Clock
from streams.compute.devices import Device, is_device_array, to_host
from streams.compute.resident import resident_matrix
from streams.errors import InputError
from streams.matrices import Flags, Matrix
from streams.run import Run, Stimuli, Stimulus
from streams.signals.gaps import in_gaps
from streams.storage.cache import CachedFeatures
from streams.storage.records import storable
from streams.stream import Stream
from streams.subjects import refuse_pooling

# Headers round the repetition time, each in its own way.
_RATE_TOLERANCE = 1e-4


@storable("layout")
@dataclass(frozen=True)
class Layout:
    """What a training stimulus looks like, from a few samples across the first run."""

    shape: tuple[int, ...]
    dtype: str
    rate: Fraction
    mean: float
    spread: float
    low: float
    high: float

    @classmethod
    def of(cls, stream: Stream) -> "Layout":
        count = min(len(stream), max(2, min(64, 2**18 // stream.width)))
        starts = np.linspace(0, len(stream) - count, 3 if len(stream) > count else 1).astype(int)
        values = np.concatenate([stream.read(start, start + count) for start in starts])
        values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        figures = (values.mean(dtype=float), values.std(dtype=float), values.min(), values.max())
        return cls(stream.shape[1:], stream.dtype.name, stream.rate, *map(float, figures))


@storable("space")
@dataclass(frozen=True, eq=False)
class Space:
    """A feature space as one model uses it."""

    features: FeatureSpace
    lags: Delays
    columns: Channels
    band: Band


@storable("design")
@dataclass(frozen=True, eq=False)
class Design:
    spaces: dict[str, Space]
    cleaning: Cleaning
    rate: Fraction
    channels: Channels
    stimuli: dict[str, Layout]
    """For each feature space whose stimulus is a stream."""
    notes: dict[str, str] = field(default_factory=dict)
    """How each setting that nobody gave was arrived at, in words, by the setting's name."""

    @classmethod
    def learn(
        cls,
        features: Mapping[str, FeatureSpace],
        lags: Mapping[str, Delays],
        cleaning: Cleaning,
        standardize: bool,
        repeats_together: bool,
        runs: Sequence[Run],
        device: Device,
    ) -> "Design":
        response, spaces, layouts = runs[0].response, {}, {}
        for name in features:  # first, as learning a feature space can take long
            samples = lags[name].samples(response.rate)
            longest = max(len(run.response) for run in runs)
            if max(-samples[0], samples[-1]) >= longest:
                raise InputError(
                    f"the lags of {name!r} reach {max(-samples[0], samples[-1])} samples, but the "
                    f"longest run has {longest}; lags are in seconds"
                )
        for name, space in features.items():
            stimuli = [stimulus_for(name, run.stimulus) for run in runs]
            space = space.learn(stimuli)
            example = space.on_clock(stimuli[0], response.clock, device)
            samples = lags[name].samples(response.rate)
            scaling = "together" if space.shares_scale(stimuli[0]) else "robust"
            band = Band(
                name,
                example.width,
                samples[0],
                samples[-1],
                lags[name].basis(response.rate),
                scaling if standardize else "none",
                space.categorical,
                repeats_together,
                3 * float(np.finfo(np.result_type(example.dtype, np.float32)).eps),
                floor=space.scale_floor,
                maps=space.maps(stimuli[0]),
            )
            spaces[name] = Space(space, lags[name], channels_of(example), band)
            if isinstance(stimuli[0], Stream):
                layouts[name] = Layout.of(stimuli[0])
        return cls(spaces, cleaning, response.rate, channels_of(response), layouts)

    def with_lags(self, lags: Mapping[str, Delays]) -> "Design":
        """The same design, with other lags for the feature spaces that are named."""
        spaces = dict(self.spaces)
        for name, delays in lags.items():
            samples, basis = delays.samples(self.rate), delays.basis(self.rate)
            band = replace(spaces[name].band, first=samples[0], last=samples[-1], basis=basis)
            spaces[name] = replace(spaces[name], lags=delays, band=band)
        return replace(self, spaces=spaces)

    @property
    def bands(self) -> list[Band]:
        return [space.band for space in self.spaces.values()]

    @property
    def tracks_repeats(self) -> bool:
        """False if the same stimuli are meant to be tested again."""
        return any(band.identifies for band in self.bands)

    @property
    def feature_spaces(self) -> dict[str, FeatureSpace]:
        return {name: space.features for name, space in self.spaces.items()}

    def space_index(self, name: str | None) -> int:
        """The place of a feature space among the bands. With only one, it needs no name."""
        names = list(self.spaces)
        if name not in names and (name is not None or len(names) > 1):
            raise InputError(f"name one of the model's feature spaces, {names}, not {name!r}")
        return 0 if name is None else names.index(name)

    def channel_places(self, channels: Any) -> NDArray[np.intp]:
        """The positions of channels given by name, by position, by a slice or by flags."""
        channels = to_host(channels) if is_device_array(channels) else channels
        if isinstance(channels, list | tuple) and len({isinstance(c, str) for c in channels}) != 1:
            return np.array([self.channel_places(each)[0] for each in channels], np.intp)
        if np.asarray(channels).dtype.kind != "U":
            try:
                return np.atleast_1d(np.arange(len(self.channels))[channels])
            except IndexError as error:
                raise InputError(
                    f"the model has {len(self.channels):,} channels: {error}"
                ) from None
        names = list(map(str, self.channels.describe().get("name", [])))
        if unknown := [name for name in np.atleast_1d(channels).tolist() if name not in names]:
            raise InputError(f"the model has no channel {unknown[0]!r}; see `model.channels`")
        return np.array([names.index(name) for name in np.atleast_1d(channels)], np.intp)

    def features(self, stimuli: Stimuli, clock: Clock, device: Device) -> list[Matrix]:
        """Each space's features on `clock`, lazily."""
        matrices = []
        for name, space in self.spaces.items():
            stimulus = stimulus_for(name, stimuli)
            stream = space.features.on_clock(stimulus, clock, device)
            if difference := space.columns.difference(channels_of(stream)):
                raise InputError(
                    f"{stimulus.name} gives other {name!r} features than the first training run "
                    f"did: {difference}. Stimuli must agree in size, shape and columns"
                )
            matrices.append(
                CachedFeatures(stream) if space.features.costly else resident_matrix(stream)
            )
        return matrices

    def check_rate(self, name: str, response: Stream) -> None:
        if abs(response.rate / self.rate - 1) > _RATE_TOLERANCE:
            raise InputError(
                f"{name} is sampled every {float(1 / response.rate):g} s, but the first "
                f"training run every {float(1 / self.rate):g} s; resample one of them"
            )

    def gaps(self, stimuli: Stimuli, clock: Clock) -> Flags | None:
        """The samples of `clock` whose lags reach a gap in a signal. None if there is no gap."""
        each = (
            in_gaps(stimulus_for(k, stimuli), clock, s.band.lags) for k, s in self.spaces.items()
        )
        found = [flags for flags in each if flags is not None]
        return np.asarray(np.any(found, axis=0)) if found else None

    def without_gaps(self, run: Run) -> Run:
        """`run`, with the samples in `gaps` invalid."""
        if (gaps := self.gaps(run.stimulus, run.response.clock)) is None:
            return run
        run = copy(run)
        run.valid = ~gaps if run.valid is None else run.valid & ~gaps
        if not run.valid.any():
            raise InputError(
                f"{run}: the lags of every sample reach a gap in a signal; shorten the lags, or "
                "fill the gaps in"
            )
        return run

    def inputs(self, runs: Sequence[Run], device: Device, first: int = 0) -> list[Inputs]:
        """Checked runs, numbered from `first`."""
        refuse_pooling(runs)
        inputs = []
        for index, run in enumerate(map(self.without_gaps, runs), first):
            name, response = f"run {index} ({run})", run.response
            self.check_rate(name, response)
            if difference := self.channels.difference(channels_of(response)):
                raise InputError(
                    f"{name} has other channels than the first training run: {difference}"
                )
            inputs.append(
                Inputs(
                    name,
                    self.features(run.stimulus, response.clock, device),
                    resident_matrix(response),
                    baseline_group(self.cleaning, run, index),
                    run.valid,
                    nuisance_of(self.cleaning, run),
                    self.cleaning.standardize,
                    LazyShown.of(run, self.spaces) if self.tracks_repeats else None,
                    response.kind,
                )
            )
        return inputs


def channels_of(stream: Stream) -> Channels:
    return Columns(stream.width, {}) if stream.channels is None else stream.channels


def stimulus_for(name: str, stimuli: Stimuli) -> Stimulus:
    if not isinstance(stimuli, Mapping):
        return stimuli
    if name not in stimuli:
        raise InputError(f"no stimulus is named after the feature space {name!r}: {list(stimuli)}")
    return stimuli[name]


def as_runs(runs: Run | Sequence[Run]) -> list[Run]:
    listed = [runs] if isinstance(runs, Run) else list(runs)
    if not listed:
        raise InputError("no runs were given")
    for run in listed:
        if not isinstance(run, Run):
            raise TypeError(f"expected Run(stimulus, response) objects, not a {type(run).__name__}")
    return listed
