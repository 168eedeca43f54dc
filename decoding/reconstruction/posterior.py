"""Decoding neighbouring samples together.

Each whitened response sample mixes several clips: y[t] = Σ_l h[l] · z[t − l] + noise, where z is a
clip's projection through the model. Take the clips to be Gaussian, with the
prior's variance s along each of its principal directions and its persistence in time. Then each
direction is a deconvolution of its own, whose posterior mean m[t] has a closed form.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.sources import spans
from streams.storage.records import storable

_WINDOW, _MARGIN = 768, 64
# Drift and confounds were projected out, which we model as noise this much larger along them.
_UNKNOWN = 1e6


@storable("clip dynamics")
@dataclass(frozen=True, eq=False)
class Dynamics:
    """h at lags `first`, `first` + 1, …; s; and how clips and noise correlate a sample apart."""

    profile: NDArray[np.float64]
    first: int
    variances: NDArray[np.float64]
    persistence: float
    noise_persistence: float

    @property
    def peak(self) -> int:
        """The place in `profile` of the lag at which a clip shows most."""
        return int(np.argmax(np.abs(self.profile)))

    def mean(
        self, y: NDArray[Any], valid: NDArray[np.bool_], nuisance: NDArray[Any] | None
    ) -> NDArray[np.float32]:
        """m, (samples, directions). `nuisance` is a basis of the signals taken out of `y`."""
        mean = np.zeros(y.shape, np.float32)
        last = self.first + len(self.profile) - 1
        for start, stop in spans(0, len(y), _WINDOW):
            low, high = start + min(self.first, 0) - _MARGIN, stop + max(last, 0) + _MARGIN
            rows = np.flatnonzero(valid[max(0, low) : high]) + max(0, low)
            if len(rows):
                removed = None if nuisance is None else nuisance[rows]
                mean[start:stop] = self._window(y[rows], rows, np.arange(start, stop), removed)
        return mean

    def _window(
        self, y: NDArray[Any], rows: NDArray[Any], wanted: NDArray[Any], removed: Any
    ) -> NDArray[Any]:
        """m = s K Hᵀ (s H K Hᵀ + N)⁻¹ y, for every s from one generalised eigenproblem."""
        from scipy.linalg import eigh

        def lagged(table: NDArray[Any], times: NDArray[Any]) -> NDArray[Any]:
            return np.asarray(table[reach + rows - times[:, None]])

        reach = int(max(rows[-1], wanted[-1]) - min(rows[0], wanted[0]))
        gaps, lags = np.arange(-reach, reach + 1), self.first + np.arange(len(self.profile))
        overlap = np.correlate(self.profile, self.profile, "full")
        shifts = np.arange(len(overlap)) - len(overlap) // 2
        signal = lagged(self.persistence ** np.abs(gaps[:, None] - shifts) @ overlap, rows)
        cross = lagged(self.persistence ** np.abs(gaps[:, None] - lags) @ self.profile, wanted)
        noise = lagged(self.noise_persistence ** np.abs(gaps), rows)
        if removed is not None:
            noise += _UNKNOWN * removed @ removed.T
        sizes, modes = eigh(signal, noise)
        gains = self.variances / (np.outer(sizes.clip(0), self.variances) + 1)
        return np.asarray((cross @ modes) @ (gains * (modes.T @ y)))
