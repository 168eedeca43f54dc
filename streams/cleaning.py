"""Taking baseline, drift and confounds out of a run.

Cleaning is one projection, y ← (y − N Nᵀy) / s, over the run's valid samples. N is an orthonormal
basis of the nuisance signals, so the same projection can be applied to lagged features.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from streams.compute.algebra import column_sums, zeroed
from streams.compute.devices import HOST, Array, Device, dtype_of, rows_of, to_host
from streams.compute.resident import fetch
from streams.errors import InputError
from streams.matrices import Matrix, rows_a_block
from streams.profiles import Profile
from streams.run import Run
from streams.sources import spans
from streams.storage.records import storable
from streams.stream import Kind

Baseline = Literal["run", "day", "shared"]

SHARED = "shared"
"""The group of runs that have no baseline of their own."""

_LARGEST_BASIS = 20_000_000
_CACHED_BYTES = 4 * 2**20


@storable("cleaning")
@dataclass(frozen=True)
class Cleaning:
    """What is taken out of the responses. The defaults here are those for fMRI.

    Parameters
    ----------
    drift : float or None
        Remove a linear trend, and cosines with periods of at least this many seconds.
    baseline : {"run", "day", "shared"}
        Which runs share an unpenalised baseline. "day" goes by the runs' `day` labels. A run with
        drift or confounds removed always has its own.
    standardize : bool
        Scale each channel to unit variance in each run, which removes differences in gain.
    """

    drift: float | None = 128.0
    baseline: Baseline = "run"
    standardize: bool = True

    def __post_init__(self) -> None:
        if self.drift is not None and not self.drift > 0:
            raise InputError(f"drift must be a period in seconds or None, not {self.drift!r}")
        if self.baseline not in get_args(Baseline):
            raise InputError(f"baseline must be one of {get_args(Baseline)}, not {self.baseline!r}")


def usual_cleaning(kind: Kind) -> Cleaning:
    """Everything for fMRI. Other responses keep their units, and counts their values too."""
    return (
        Cleaning()
        if kind == "bold"
        else Cleaning(None, "day" if kind == "counts" else "run", False)
    )


def baseline_group(cleaning: Cleaning, run: Run, index: int) -> str:
    """A name that runs with one baseline have in common."""
    alone = cleaning.standardize or cleaning.drift is not None or run.confounds is not None
    if alone or cleaning.baseline == "run":
        return f"run {index}"
    by_day = cleaning.baseline == "day" and "day" in run.labels
    return f"day {run.labels['day']}" if by_day else SHARED


def nuisance_of(cleaning: Cleaning, run: Run) -> NDArray[np.float64] | None:
    """N, (samples, signals), with zeros at invalid samples. None if it is only a baseline."""
    if cleaning.drift is None and run.confounds is None:
        return None
    length = len(run.response)
    signals = [np.ones((length, 1))]
    if cleaning.drift is not None:
        cosines = math.floor(2 * run.response.duration / cleaning.drift)
        if length * cosines > _LARGEST_BASIS:
            raise InputError(
                f"{run.response.name}: {run.response.duration:.0f} s is too long to remove "
                f"drift at {cleaning.drift:g} s; cut it into runs, or pass Cleaning(drift=None)"
            )
        signals.append(drift_signals(np.arange(length), length, cosines))
    if run.confounds is not None:
        signals.append(run.confounds)
    valid = slice(None) if run.valid is None else run.valid
    kept = np.hstack(signals)[valid]
    kept[:, 1:] -= kept[0, 1:].copy()  # so that a constant confound is exactly zero
    norms = np.linalg.norm(kept, axis=0)
    vectors, sizes, _ = np.linalg.svd(kept[:, norms > 0] / norms[norms > 0], False)
    rank = int(np.count_nonzero(sizes > 1e-9))
    if rank > len(kept) - 2:
        raise InputError(
            f"{run.response.name}: removing {rank} drift and confound signals leaves nothing "
            f"of its {len(kept)} valid samples"
        )
    basis = np.zeros((length, rank))
    basis[valid] = vectors[:, :rank]
    return basis


def drift_signals(samples: NDArray[np.intp], length: int, cosines: int) -> NDArray[np.float64]:
    """A line and the slowest `cosines` at some `samples` of a run, as (samples, signals)."""
    position = (samples[:, None] + 0.5) / length
    return np.hstack([position, np.cos(np.pi * position * np.arange(1, cosines + 1))])


def can_remove_drift(run: Run, period: float) -> bool:
    """Whether the run's drift signals are few enough to hold, and leave something of it."""
    length, cosines = len(run.response), math.floor(2 * run.response.duration / period)
    valid = length if run.valid is None else int(run.valid.sum())
    confounds = 0 if run.confounds is None else run.confounds.shape[1]
    return length * cosines <= _LARGEST_BASIS and cosines + confounds + 4 <= valid


def kind_of(runs: Sequence[Run]) -> Kind:
    """What a reader or the user has said that the runs' responses are, of any one of them."""
    said = {run.response.kind: run for run in runs if run.response.kind != "signal"}
    if len(said) > 1:
        (one, first), (other, second), *_ = said.items()
        raise InputError(
            f'{first} is of kind "{one}", but {second} of kind "{other}"; fit them apart, or give '
            "both `lags` and `cleaning`"
        )
    return next(iter(said), "signal")


@storable("summary")
@dataclass(frozen=True, eq=False)
class Summary:
    """One pass over a run's columns: all that is needed to clean any block of them."""

    count: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    """After cleaning. Exactly zero for a constant column, and NaN for one with a missing value."""
    absent: NDArray[np.bool_]
    """Columns that the run lacks."""
    loadings: Matrix | None
    """Nᵀ(y − mean), (signals, columns)."""
    profile: Profile | None = None


def summarize(
    matrix: Matrix,
    valid: NDArray[np.bool_] | None = None,
    nuisance: Matrix | None = None,
    standardize: bool = False,
    profiled: bool = False,
    device: Device = HOST,
) -> Summary:
    """A run lacks a column that has no finite value or, if it is to be standardised, only zeros.

    That is how a voxel outside one run's brain mask or field of view is saved.
    """
    xp, width = device.xp, matrix.shape[1]
    basis = None if nuisance is None else np.asarray(nuisance)
    dtype = np.result_type(matrix.dtype, np.float32 if basis is None else np.float64)
    # One array, for one download: finite values seen, the origin, Σy, Σy², and the loadings.
    sums = device.zeros((4 + (0 if basis is None else basis.shape[1]), width), np.float64)
    count, origin, profile = 0, None, None
    step = max(16, min(4096, rows_a_block(matrix, _CACHED_BYTES)))
    with np.errstate(invalid="ignore", over="ignore"):
        for first, last in spans(0, len(matrix), step * max(1, device.tile(0) // (step * width))):
            rows = np.arange(last - first) if valid is None else np.flatnonzero(valid[first:last])
            if not len(rows):
                continue
            block = rows_of(fetch(matrix, device, slice(first, last)), rows, device)
            block = block if device.is_host else device.put(block, dtype)
            if not device.is_host:  # a card counts sooner than it says whether it need count
                sums[0, :] += column_sums(device.put(xp.isfinite(block), np.float32), device)
            elif not sums[0].all():
                sums[0] += np.isfinite(block).any(axis=0)
            if origin is None:  # subtracting a typical value avoids cancellation in the sums
                head = block[: min(64, len(rows)), :]
                origin = device.put(xp.mean(xp.astype(head, xp.float64), axis=0), dtype)
                sums[1, :] += origin
            block = block - origin
            count += len(rows)
            if profiled:
                own = Profile.of(block, origin, step, device)
                profile = own if profile is None else profile + own
            sums[2, :] += column_sums(block, device)
            sums[3, :] += column_sums(block, device, squared=True)
            if nuisance is not None:
                signals = rows_of(fetch(nuisance, device, slice(first, last)), rows, device)
                sums[4:, :] += signals.T @ block
        found = to_host(sums)
        seen, typical, total, squares = found[:4]
        shift, loadings = total / count, None
        explained = total * shift
        if basis is not None:
            loadings = found[4:]
            explained = np.einsum("ij,ij->j", loadings, loadings)
            loadings -= np.outer(basis.sum(axis=0), shift)
        variance = np.where(squares - explained <= 1e-11 * squares, 0, squares - explained) / count
        variance[~np.isfinite(squares)] = np.nan
        absent = (seen == 0) | (standardize & (squares == 0) & (typical == 0))
        return Summary(count, typical + shift, variance, absent, loadings, profile)


@storable("cleaned")
@dataclass(frozen=True, eq=False)
class Cleaned:
    """A run's responses, cleaned and about their own mean, as they are read."""

    values: Matrix | None
    summary: Summary
    nuisance: Matrix | None
    standardize: bool

    def scale(self, columns: slice = slice(None)) -> NDArray[np.float64]:
        """What the columns are multiplied by: zero for those that are constant or not finite."""
        variance = self.summary.variance[columns]
        usable = variance > 0
        return usable / np.sqrt(np.where(usable & self.standardize, variance, 1))

    def level(self, columns: slice = slice(None)) -> NDArray[np.float64]:
        """The run's baseline, in the cleaned units."""
        mean = self.summary.mean[columns]
        return np.where(np.isfinite(mean) & (not self.standardize), mean, 0)

    def read(
        self, start: int, stop: int, columns: slice, dtype: Any, device: Device = HOST
    ) -> Array:
        """(samples, columns). Invalid samples are included, and hold anything."""
        assert self.values is not None
        scale, rows = self.scale(columns), slice(start, stop)
        with np.errstate(invalid="ignore", over="ignore"):
            values = fetch(self.values, device, rows, columns)
            block = centred(values, self.summary.mean[columns], dtype, device=device)
            if self.nuisance is not None and self.summary.loadings is not None:
                loadings = device.put(self.summary.loadings[:, columns], dtype)
                block -= fetch(self.nuisance, device, rows, dtype=dtype) @ loadings
            if self.standardize:
                block *= device.put(scale, dtype)
        return zeroed(block, scale == 0, device, axis=1)


def centred(
    values: Array,
    mean: NDArray[np.float64],
    dtype: Any,
    out: Array | None = None,
    device: Device = HOST,
) -> Array:
    """`values - mean` as `dtype`, with no precision lost to a large mean."""
    near = mean.astype(np.result_type(dtype_of(values), dtype))
    remainder = mean - near
    if device.is_host:
        out = np.empty(values.shape, dtype) if out is None else out
        np.subtract(values, near, out=out, casting="same_kind")
        # Looking is quicker than a second pass on the processor, and slower on a card.
        if len(values) and np.any(np.abs(remainder) > 1e-6 * np.abs(out[:8]).max(axis=0)):
            out -= remainder.astype(dtype)
        return out
    moved = device.put(device.put(values, near.dtype) - device.put(near), dtype)
    if remainder.any():
        moved -= device.put(remainder, dtype)
    if out is not None:
        out[...] = moved
    return moved if out is None else out
