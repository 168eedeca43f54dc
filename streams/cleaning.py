"""Taking baseline, drift and confounds out of a run.

Cleaning is one projection, y ← (y − N Nᵀy) / s, over the run's valid samples. N is an orthonormal
basis of the nuisance signals, so the same projection can be applied to lagged features.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.matrices import Matrix, rows_a_block
from streams.profiles import Profile
from streams.records import storable
from streams.run import Run
from streams.sources import spans
from streams.stream import Stream

Baseline = Literal["run", "day", "shared"]

SHARED = "shared"
"""The group of runs that have no baseline of their own."""

_SHORTEST_RUN = 100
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

    @classmethod
    def default_for(cls, response: Stream, valid: NDArray[np.bool_] | None = None) -> "Cleaning":
        """Everything for fMRI. Other responses keep their units, and counts their values too."""
        if response.kind == "bold":
            return cls()
        start = 0 if valid is None else int(valid.argmax())
        stop, columns = min(len(response), start + 64), math.ceil(response.width / 512)
        head = response.read(start, stop, slice(None, None, columns)).astype(np.float64)
        head = head if valid is None else head[valid[start:stop]]
        head = head[:, np.isfinite(head).all(axis=0)]
        if response.rate <= 4 and _looks_like_raw_bold(head, response.kind == "counts"):
            return cls(cls.drift, "run", False)
        counts = response.kind == "counts" or bool(np.all((head >= 0) & (head % 1 == 0)))
        # A short run is a trial, whose mean is signal.
        return cls(None, "day" if counts or len(response) < _SHORTEST_RUN else "run", False)

    def group(self, run: Run, index: int) -> str:
        """A name that runs with one baseline have in common."""
        alone = self.standardize or self.drift is not None or run.confounds is not None
        if alone or self.baseline == "run":
            return f"run {index}"
        by_day = self.baseline == "day" and "day" in run.labels
        return f"day {run.labels['day']}" if by_day else SHARED

    def nuisance(self, run: Run) -> NDArray[np.float64] | None:
        """N, (samples, signals), with zeros at invalid samples. None if it is only a baseline."""
        if self.drift is None and run.confounds is None:
            return None
        length = len(run.response)
        signals = [np.ones((length, 1))]
        if self.drift is not None:
            cosines = math.floor(2 * run.response.duration / self.drift)
            if length * cosines > _LARGEST_BASIS:
                raise InputError(
                    f"{run.response.name}: {run.response.duration:.0f} s is too long to remove "
                    f"drift at {self.drift:g} s; cut it into runs, or pass Cleaning(drift=None)"
                )
            position = (np.arange(length)[:, None] + 0.5) / length
            signals += [position, np.cos(np.pi * position * np.arange(1, cosines + 1))]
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


def is_fmri(run: Run) -> bool:
    """Whether responses are late by default. An array at 1 Hz may as well be trials."""
    response = run.response
    drifts = Cleaning.default_for(response, run.valid).drift is not None
    return response.kind == "bold" or (drifts and response.rate != 1)


def _looks_like_raw_bold(head: NDArray[np.float64], integers: bool) -> bool:
    """Far above zero, and too high for spike counts: scanner units, which always drift."""
    level, spread = head.mean(axis=0), head.std(axis=0)
    high = (level > 10 * spread) & (level > 300 * integers) & (spread > 0)
    return len(head) >= 20 and bool(2 * high.sum() > np.sum(spread > 0))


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
) -> Summary:
    """A run lacks a column that has no finite value or, if it is to be standardised, only zeros.

    That is how a voxel outside one run's brain mask or field of view is saved.
    """
    width = matrix.shape[1]
    basis = None if nuisance is None else np.asarray(nuisance)
    dtype = np.result_type(matrix.dtype, np.float32 if basis is None else np.float64)
    loadings = np.zeros((0 if basis is None else basis.shape[1], width))
    total, squares, absent = np.zeros(width), np.zeros(width), np.ones(width, bool)
    count, origin, profile = 0, None, None
    step = max(16, min(4096, rows_a_block(matrix, _CACHED_BYTES)))
    with np.errstate(invalid="ignore", over="ignore"):
        for first, last in spans(0, len(matrix), step):
            rows = slice(None) if valid is None else valid[first:last]
            block = matrix[first:last][rows]
            if not len(block):
                continue
            if absent.any():
                absent &= ~np.isfinite(block).any(axis=0)
            if origin is None:  # sums about a nearby value do not cancel
                origin = block[:64].mean(axis=0, dtype=np.float64).astype(dtype)
            block = block - origin
            count += len(block)
            if profiled:
                own = Profile.of(block, origin)
                profile = own if profile is None else profile + own
            total += np.einsum("ij->j", block)  # BLAS would round by its thread count
            squares += np.einsum("ij,ij->j", block, block)
            if basis is not None:
                loadings += basis[first:last][rows].T @ block
        shift = total / count
        explained = total * shift
        if basis is not None:
            explained = np.einsum("ij,ij->j", loadings, loadings)
            loadings -= np.outer(basis.sum(axis=0), shift)
        variance = np.where(squares - explained <= 1e-11 * squares, 0, squares - explained) / count
        variance[~np.isfinite(squares)] = np.nan
        assert origin is not None
        absent |= standardize & (squares == 0) & (origin == 0)
        kept = None if basis is None else loadings
        return Summary(count, origin + shift, variance, absent, kept, profile)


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

    def read(self, start: int, stop: int, columns: slice, dtype: Any) -> NDArray[Any]:
        """(samples, columns). Invalid samples are included, and hold anything."""
        assert self.values is not None
        scale = self.scale(columns)
        with np.errstate(invalid="ignore", over="ignore"):
            block = centred(self.values[start:stop, columns], self.summary.mean[columns], dtype)
            if self.nuisance is not None and self.summary.loadings is not None:
                loadings = self.summary.loadings[:, columns].astype(dtype)
                block -= self.nuisance[start:stop].astype(dtype) @ loadings
            if self.standardize:
                block *= scale.astype(dtype)
        block[:, scale == 0] = 0
        return block


def centred(
    values: NDArray[Any], mean: NDArray[np.float64], dtype: Any, out: NDArray[Any] | None = None
) -> NDArray[Any]:
    """`values - mean` as `dtype`, with no precision lost to a large mean."""
    out = np.empty(values.shape, dtype) if out is None else out
    near = mean.astype(np.result_type(values.dtype, dtype))
    np.subtract(values, near, out=out, casting="same_kind")
    remainder = mean - near
    if len(values) and np.any(np.abs(remainder) > 1e-6 * np.abs(out[:8]).max(axis=0)):
        out -= remainder.astype(dtype)
    return out
