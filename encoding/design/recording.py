"""A run as the solvers see it: matrices on one clock, and what one pass over them found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, design_rows
from encoding.holdout.shown import LazyShown, Shown
from streams.cleaning import Cleaned, Summary, summarize
from streams.compute.devices import HOST, Array, Device
from streams.compute.resident import fetch
from streams.errors import InputError, first_true
from streams.matrices import Matrix
from streams.storage.records import storable
from streams.stream import Kind


@storable("piece")
@dataclass(frozen=True)
class RunPiece:
    """Piece `number` of a run of `whole` samples, from its sample `first`. See `observation.py`."""

    number: int
    first: int
    whole: int


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a caller gives for one run. Runs of one `group` share a baseline."""

    name: str
    features: list[Matrix]
    response: Matrix
    group: str
    valid: NDArray[np.bool_] | None = None
    nuisance: NDArray[np.float64] | None = None
    standardize: bool = False
    shown: LazyShown | None = None
    """What its stimuli are. Without it, repeats are looked for among the features."""
    kind: Kind | None = None
    """That of the response, if it is a Run's."""
    piece: RunPiece | None = None

    @property
    def length(self) -> int:
        return len(self.response)

    @property
    def first(self) -> int:
        """Where in its whole run it starts."""
        return self.piece.first if self.piece else 0

    @property
    def count(self) -> int:
        return len(self.response) if self.valid is None else int(self.valid.sum())


@storable("recording")
@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    group: str
    length: int
    valid: NDArray[np.bool_] | None
    features: list[Matrix]
    feature_summaries: list[Summary]
    response: Cleaned
    piece: RunPiece | None = None

    @property
    def count(self) -> int:
        return self.response.summary.count

    @property
    def feature_means(self) -> list[NDArray[np.float64]]:
        return [summary.mean for summary in self.feature_summaries]

    def feature_level(
        self, bands: Sequence[Band], centres: Sequence[NDArray[np.float64]]
    ) -> NDArray[np.float64]:
        """Its mean features less the overall `centres`, as a row of the design."""
        triples = zip(bands, self.feature_means, centres, strict=True)
        return np.concatenate([band.steady(mean - centre) for band, mean, centre in triples])

    def flags(self) -> NDArray[np.bool_]:
        return np.ones(self.length, bool) if self.valid is None else self.valid

    def holding(self, features: list[Matrix], response: Matrix | None) -> "Recording":
        return replace(self, features=features, response=replace(self.response, values=response))

    def without_data(self) -> "Recording":
        """Only the summaries, which is all that solving from moments needs."""
        summary = replace(self.response.summary, loadings=None)
        return replace(
            self, features=[], response=replace(self.response, values=None, summary=summary)
        )

    def windows(
        self,
        bands: Sequence[Band],
        start: int,
        stop: int,
        device: Device,
        dtype: Any,
        centres: Sequence[NDArray[np.float64]] | None = None,
    ) -> list[Array]:
        """Each band's window on samples [start, stop), about the run's mean or about `centres`."""
        means = self.feature_means
        return [
            band.window(features, start, stop, centre, mean, dtype, device=device)
            for band, features, centre, mean in zip(
                bands, self.features, centres or means, means, strict=True
            )
        ]

    def design(
        self, bands: Sequence[Band], start: int, stop: int, device: Device, dtype: Any
    ) -> Array:
        """Rows [start, stop) of the design, about the run's mean, with its drift and confounds out.

        The projection leaves each column's mean in place, as baselines are dealt with later.
        """
        if self.response.nuisance is None:
            return design_rows(bands, self.windows(bands, start, stop, device, dtype), device)
        rows = design_rows(bands, self.windows(bands, 0, self.length, device, dtype), device)
        basis = fetch(self.response.nuisance, device)
        varying = basis[start:stop, :] - device.xp.sum(basis, axis=0) / self.count
        return rows[start:stop, :] - device.put(varying, dtype) @ (
            device.put(basis, dtype).T @ rows
        )


def survey(
    inputs: Inputs, bands: Sequence[Band], device: Device = HOST
) -> tuple[list[Summary], Summary, Shown | None]:
    """Summaries of each band and of the response, and what the run shows."""
    pairs = zip(bands, inputs.features, strict=True)
    summaries = [
        summarize(each, profiled=band.scaling == "robust", device=device) for band, each in pairs
    ]
    for band, features, summary in zip(bands, inputs.features, summaries, strict=True):
        if (column := first_true(np.isnan(summary.variance))) is not None:
            raise not_finite(inputs.name, band, features[:, column : column + 1], column=column)
    response = summarize(
        inputs.response, inputs.valid, inputs.nuisance, inputs.standardize, device=device
    )
    return summaries, response, inputs.shown.read() if inputs.shown else None


def not_finite(
    name: str, band: Band, block: NDArray[Any], row: int = 0, column: int = 0
) -> InputError:
    """The error for a block of features, whose corner is at (row, column), that is not finite."""
    places = np.argwhere(~np.isfinite(block))
    if not len(places):
        return InputError(f"{name}: column {column} of {band.name} is too large to square")
    sample, feature = places[0]
    return InputError(
        f"{name}: column {column + feature} of {band.name} holds NaN or infinity at sample "
        f"{row + sample}; features must be finite. If that is a gap in a signal, such as a blink, "
        "mark it with the Run's `valid`, or make the signal with Stream.from_samples"
    )
