"""What a backward model decodes, and from which of the responses that follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.responses import Preparation
from encoding.defaults.completion import delay_after
from encoding.defaults.lags import lags_from, lags_of_kind
from encoding.design.bands import Band
from encoding.design.recipe import channels_of, stimulus_for
from encoding.design.recording import not_finite
from encoding.features.base import FeatureSpace
from encoding.lags import Lags
from encoding.scorer import refuse_seen_stimuli
from streams.channels import Channels
from streams.compute.devices import Device
from streams.compute.stash import Stash
from streams.errors import InputError
from streams.matrices import Matrix, as_matrix, rows_a_block
from streams.run import Run
from streams.sources import spans
from streams.storage.fingerprints import fingerprint
from streams.storage.records import storable
from streams.stream import Stream

_NAME = "features"
AT_ONCE = {_NAME: (0, 0)}
"""The reach of a decoder: whatever its lags, a sample is decoded as the frame at its own time."""


@storable("targets")
@dataclass(frozen=True, eq=False)
class Targets:
    """What is decoded: a feature space, from the responses `first` to `last` samples later."""

    features: FeatureSpace
    columns: Channels
    first: int
    last: int
    alike: bool
    """Whether the features are in one unit, as pixels are, and so share one penalty."""
    note: str = ""
    """How lags that nobody gave were measured, in words."""

    @classmethod
    def learn(
        cls, features: FeatureSpace, lags: Lags | None, runs: Sequence[Run], device: Device
    ) -> "Targets":
        """Without `lags`, they follow from the responses' kind, or else are measured on `runs`."""
        response, note = runs[0].response, ""
        lags = lags or lags_of_kind(runs)
        if lags is not None:
            if not isinstance(lags, Lags) or lags.smoothness or lags.haemodynamic:
                raise InputError(f"a backward model takes plain Lags(first, last), not {lags!r}")
            samples = lags.samples(response.rate)
            if max(-samples[0], samples[-1]) >= max(len(run.response) for run in runs):
                raise InputError(f"{lags!r} reach beyond the longest run; lags are in seconds")
        stimuli = [stimulus_for(_NAME, run.stimulus) for run in runs]
        features = features.learn(stimuli)
        columns = channels_of(features.on_clock(stimuli[0], response.clock, device))
        if lags is None:
            found, note = lags_from({_NAME: delay_after(_NAME, features, runs, device)}, runs)
            samples = found[_NAME].samples(response.rate)
        alike = features.shares_scale(stimuli[0])
        return cls(features, columns, samples[0], samples[-1], alike, note)

    def describe(self, rate: Fraction) -> str:
        """The lags, in words."""
        return self.note or f"{float(self.first / rate):.4g} to {float(self.last / rate):.4g} s"

    @property
    def forward(self) -> Band:
        """What tells repeats apart: as many samples as the lags span, about the decoded one."""
        span, categorical = self.last - self.first, self.features.categorical
        first = -(span // 2)
        return Band(_NAME, len(self.columns), first, first + span, categorical=categorical)

    def backward(self, width: int) -> Band:
        """The responses as the features see them. Outside a run they are at baseline."""
        return Band("the responses", width, -self.last, -self.first, None, "together", True)

    def of(self, run: Run, device: Device) -> NDArray[Any]:
        """(samples, features) on the response's clock."""
        return np.asarray(self.kept(run, device, None))

    def kept(self, run: Run, device: Device, stash: Stash | None) -> Matrix:
        """The same, in a `stash` or else in memory."""
        stimulus = stimulus_for(_NAME, run.stimulus)
        stream: Stream = self.features.on_clock(stimulus, run.response.clock, device)
        if difference := self.columns.difference(channels_of(stream)):
            raise InputError(f"{run} has other features than the first training run: {difference}")
        values = stash.keep(as_matrix(stream)) if stash else np.asarray(as_matrix(stream))
        for first, last in spans(0, len(values), rows_a_block(values)):
            if not np.isfinite(block := values[first:last]).all():
                raise not_finite(str(run), self.forward, block, row=first)
        return values

    def same_space(self, other: "Targets") -> bool:
        """Whether both feature spaces have learnt the same, and are read at the same lags."""
        if (self.first, self.last) != (other.first, other.last):
            return False
        try:
            mine, theirs = self.features, other.features
            return mine is theirs or fingerprint(mine) == fingerprint(theirs)
        except InputError:  # a user's own space need not be storable
            return False

    def in_common(self, other: "Targets") -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The places, here and in `other`, of the columns that both have."""
        if not (difference := self.columns.difference(other.columns)):
            return np.arange(len(self.columns)), np.arange(len(self.columns))
        names: list[Any] = [each.columns.describe().get("name", []) for each in (self, other)]
        _, mine, theirs = np.intersect1d(names[0], names[1], return_indices=True)
        if not len(mine):
            raise InputError(
                f"{self.features!r} learns other columns in each fold ({difference}), so their "
                "scores cannot be pooled; fit on some runs and score the others"
            )
        return mine, theirs

    def refuse_seen(self, runs: Sequence[Run]) -> None:
        refuse_seen_stimuli({_NAME: self.features}, runs)

    def seen(self, valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The samples that at least one valid response follows."""
        band, zero = self.backward(1), np.zeros(1)
        window = band.window(valid[:, None].astype(float), 0, len(valid), zero, zero, float)
        return np.asarray(sum(band.terms_of(window))[:, 0] > 0)  # type: ignore[index]


def describe_fit(targets: Targets, preparation: Preparation) -> dict[str, str]:
    """A decoder's lags and cleaning, in words."""
    return {"lags": targets.describe(preparation.rate), "cleaning": repr(preparation.cleaning)}
