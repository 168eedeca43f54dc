"""Ridge from the responses that follow a stimulus to its features, with no lagged matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design import channels_of, stimulus_for
from encoding.features.base import FeatureSpace
from encoding.lags import Lags
from encoding.model import refuse_seen_stimuli
from encoding.solvers import engine
from encoding.solvers.folds import Folds, by_run
from encoding.solvers.job import Resources
from encoding.solvers.lagged import Band
from encoding.solvers.problem import Penalties
from encoding.solvers.recording import Inputs, not_finite
from encoding.solvers.repeats import find_repeats, identify
from encoding.solvers.solution import Solution
from streams.channels import Channels
from streams.cleaning import is_fmri
from streams.devices import Device
from streams.errors import InputError
from streams.fingerprints import fingerprint
from streams.records import storable
from streams.run import Run
from streams.stream import Stream

_NAME = "features"
_COMMON_PENALTIES = 8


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

    @classmethod
    def learn(
        cls, features: FeatureSpace, lags: Lags | None, runs: Sequence[Run], device: Device
    ) -> "Targets":
        response = runs[0].response
        lags = lags or (Lags(2, 8) if is_fmri(runs[0]) else Lags(0, 0))
        if not isinstance(lags, Lags) or lags.smoothness or lags.haemodynamic:
            raise InputError(f"a backward model takes plain Lags(first, last), not {lags!r}")
        samples = lags.samples(response.rate)
        if max(-samples[0], samples[-1]) >= max(len(run.response) for run in runs):
            raise InputError(f"{lags!r} reach beyond the longest run; lags are in seconds")
        stimuli = [stimulus_for(_NAME, run.stimulus) for run in runs]
        features = features.learn(stimuli)
        columns = channels_of(features.on_clock(stimuli[0], response.clock, device))
        return cls(features, columns, samples[0], samples[-1], features.shares_scale(stimuli[0]))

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
        stimulus = stimulus_for(_NAME, run.stimulus)
        stream: Stream = self.features.on_clock(stimulus, run.response.clock, device)
        if difference := self.columns.difference(channels_of(stream)):
            raise InputError(f"{run} has other features than the first training run: {difference}")
        values = np.asarray(stream).reshape(len(stream), -1)
        if not np.isfinite(values).all():
            raise not_finite(str(run), self.forward, values)
        return values

    def same_space(self, other: "Targets") -> bool:
        """Whether both feature spaces have learnt the same."""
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


def fit_backward(
    targets: Targets,
    responses: Sequence[NDArray[Any]],
    shown: Sequence[NDArray[Any]],
    wanted: Sequence[NDArray[Any]],
    allowed: Sequence[NDArray[np.bool_]],
    resources: Resources,
) -> Solution:
    """Fit the `wanted` values at the `allowed` samples. Repeats of what was `shown` share a fold.

    The runs are laid end to end, with a baseline between them that no lag can cross.
    """
    gap, band = max(-targets.first, targets.last, 0), targets.forward

    def joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([np.pad(p, [(0, gap)] + [(0, 0)] * (p.ndim - 1)) for p in parts])

    identities = [identify([each], [band]) for each in shown]
    kept = [None if i is None else i[rows] for i, rows in zip(identities, allowed, strict=True)]
    lengths = [int(rows.sum()) for rows in allowed]
    labels, folds = by_run(lengths, find_repeats(kept, lengths), band.n_lags - 1)
    valid = joined(allowed)
    present, compact = np.unique(np.concatenate(labels), return_inverse=True)
    folds = folds.among(present)
    if not len(folds):
        raise InputError(
            "the runs show too few distinct stimuli to hold any out; pass more of them, or use a "
            "Classifier"
        )
    cells = np.zeros(len(valid), np.int32)
    cells[valid] = compact
    inputs = Inputs("The runs", [joined(responses)], joined(wanted), "all", valid)
    given = (cells, Folds(folds.train[:, present], folds.test[:, present]))
    bands = [targets.backward(responses[0].shape[1])]
    solution = engine.fit([inputs], bands, Penalties(), resources, folds=given)
    if not targets.alike or np.isnan(solution.alpha).all():
        return solution
    # Pixels that are shrunk by different amounts no longer make one picture.
    alphas = np.geomspace(np.nanmin(solution.alpha), np.nanmax(solution.alpha), _COMMON_PENALTIES)
    fits = (
        engine.fit([inputs], bands, Penalties(np.array([alpha])), resources, folds=given)
        for alpha in np.unique(alphas)
    )
    variance = inputs.response[valid].var(axis=0)
    return max(fits, key=lambda each: float(np.nansum(each.cv_r2 * variance)))


def patterns(responses: NDArray[Any], decoded: NDArray[Any]) -> NDArray[Any]:
    """How each channel changes with each decoded value, the others held still: (values, channels).

    A decoder's weights also cancel noise, so a large weight need not mean a signal. This is
    Cov(ŝ)⁺ Cov(ŝ, y), after Haufe et al. (2014), which can be read as a map.
    """
    centred = decoded - decoded.mean(axis=0, dtype=np.float64)
    spread = np.where(centred.any(axis=0), centred.std(axis=0), 1)
    inverse = np.linalg.pinv(centred / spread, rcond=1e-4) / spread[:, None]
    return np.asarray(inverse.astype(responses.dtype) @ responses)
