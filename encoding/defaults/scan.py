"""At which delays some features explain some responses.

The features X are factorised once, as U S Vᵀ. Ridge regression of a response y, moved l samples
earlier, then explains

    E(l) = Σⱼ sⱼ² / (sⱼ² + α) · (Σₜ U[t, j] y[t + l])²

of it, which Fourier transforms give for every l at once. Shifts too large to be a delay show what E
is by chance, however smooth, sparse or many the features are.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from encoding.defaults.excerpts import Flags, Values
from streams.sources import spans

# In standard deviations of chance: for the best of many lags, for one lag that is named
# beforehand, and for a neighbour of a lag that shows.
_SHOWS, _SHOWS_ALONE, _SHOWS_BESIDE = 5.0, 3.0, 2.0
_SHARE_OF_PEAK = 0.12
_FEWEST_SAMPLES = 16
_MOST_PRODUCTS, _PRODUCTS_A_STEP = 2**25, 2**19


@dataclass(frozen=True)
class Delay:
    """Lags `first` to `last` explain the responses, and `peak` best. All are in samples.

    It is `certain` unless far shifts do about as well, as they do in a design with one rhythm.
    """

    first: int
    last: int
    peak: int
    certain: bool = True


def find_delay(X: Values, Y: Values, valid: Flags, reach: int) -> Delay | None:
    """The lags up to `reach` at which X explains the `valid` rows of Y. None if none shows.

    X is (samples, features) and Y (samples, channels), both about their means. The delay is
    negative only if the responses come before the features, and nothing follows.
    """
    if valid.sum() < _FEWEST_SAMPLES or not X.any() or not Y.any():
        return None
    X, Y, valid = _sharpened(X, Y, valid)
    period = min(len(X), max(256, 4 * reach))
    reach = min(reach, period // 4)
    U, weights = _components(X, max(16, _MOST_PRODUCTS // (period * Y.shape[1])))
    z = _evidence(U * weights, Y, period)
    ahead, far = z[: reach + 1], z[reach + 1 : len(z) - reach].max()
    if ahead.max() < _SHOWS:
        lead = int(z[::-1][: max(reach // 2, 1)].argmax()) + 1
        if z[-lead] > 2 * max(_SHOWS, far):
            return Delay(-lead, -lead, -lead)
        return Delay(0, 0, 0) if ahead[0] >= max(_SHOWS_ALONE, 0.9 * ahead.max()) else None
    if ahead[0] >= 0.9 * ahead.max():
        # Features that change slowly, or trials in sorted order, make lag 0 show at its neighbours.
        U = U[:, : valid.sum() // 2] * valid[:, None]
        rest = Y - U @ np.linalg.lstsq(U.T @ U, U.T @ Y, rcond=1e-9)[0]
        later = _evidence(U * weights[: U.shape[1]], rest, period)[: reach + 1]
        if later.max() < _SHOWS:
            return Delay(0, 0, 0)
        return Delay(0, max(_window(ahead, far).last, int(later.argmax())), 0)
    return _window(ahead, far)


def _window(z: Values, far: float) -> Delay:
    """The lags that show, with their neighbours. `far` is the best of the shifts by chance."""
    peak = int(z.argmax())
    while (earlier := np.flatnonzero(z[: _island(z, peak)[0]] >= 0.9 * z.max())).size:
        peak = int(earlier[z[earlier].argmax()])  # a rhythm repeats its first peak
    shown = [peak, *np.flatnonzero(z > max(_SHOWS, 1.25 * far, _SHARE_OF_PEAK * z.max()))]
    first, last = _island(z, min(shown))[0], _island(z, max(shown))[1]
    return Delay(first, last, peak, bool(z.max() > 1.25 * far))


def _island(z: Values, lag: int) -> tuple[int, int]:
    """The first and last of the lags about `lag` that stand out."""
    low = np.flatnonzero(z < max(_SHOWS_BESIDE, _SHARE_OF_PEAK * z.max()))
    return int(low[low < lag].max(initial=-1)) + 1, int(low[low > lag].min(initial=len(z))) - 1


def _sharpened(X: Values, Y: Values, valid: Flags) -> tuple[Values, Values, Flags]:
    """Both sides less the smoothness that they share. One filter on both moves no lag."""
    pairs = valid[1:] & valid[:-1]
    if 2 * pairs.sum() < valid.sum():
        return X, Y, valid
    smoothness = min(np.vdot(each[1:], each[:-1]) / np.vdot(each, each) for each in (X, Y))
    if smoothness < 0.2:
        return X, Y, valid
    return X[1:] - smoothness * X[:-1], (Y[1:] - smoothness * Y[:-1]) * pairs[:, None], pairs


def _components(X: Values, most: int) -> tuple[Values, Values]:
    """The leading columns of U, and the square root of each one's weight in E."""
    wide = X.shape[1] > len(X)
    powers, vectors = np.linalg.eigh(X @ X.T if wide else X.T @ X)
    kept = np.flatnonzero(powers > 1e-9 * powers[-1])[::-1][:most]
    powers, vectors = powers[kept], vectors[:, kept]
    # With about as many features as samples, a small penalty would explain any shift alike.
    penalty = powers.mean() * max(1, 16 * len(kept) / len(X))
    U = vectors if wide else X @ (vectors / np.sqrt(powers))
    return U, np.sqrt(powers / (powers + penalty))


def _evidence(U: Values, Y: Values, period: int) -> Values:
    """E at every shift, in standard deviations of chance. Negative lags are at the end.

    Time is cut into blocks of about `period` samples, each shifted in a circle. A pair of samples
    that this, or a border between runs, brings together by mistake only adds to chance.
    """
    from scipy.fft import irfft, rfft

    blocks = len(U) // period
    period = len(U) // blocks

    def spectra(values: Values) -> NDArray[np.complex64]:
        cut = values[: blocks * period].astype(np.float32).reshape(blocks, period, -1)
        return np.ascontiguousarray(rfft(cut, axis=1).transpose(1, 0, 2))

    features, responses = spectra(U).conj().transpose(0, 2, 1), spectra(Y)
    explained = np.empty((period, Y.shape[1]))
    for first, last in spans(0, Y.shape[1], max(1, _PRODUCTS_A_STEP // (period * U.shape[1]))):
        products = irfft(features @ responses[:, :, first:last], period, axis=0)
        explained[:, first:last] = np.einsum("ljc,ljc->lc", products, products)
    # The cube root of a sum of squares is nearly normal. A soft maximum over the channels finds
    # both a weak effect in many and a strong one in few.
    halves = _standardized(np.cbrt(explained)) / 2
    top = halves.max(axis=1)
    pooled = top + np.log(np.exp(halves - top[:, None]).mean(axis=1))
    return _standardized(pooled[:, None])[:, 0]


def _standardized(values: Values) -> Values:
    """Each column in standard deviations from its median, which a few large values do not move."""
    values = values - np.median(values, axis=0)
    spread = np.maximum(1.4826 * np.median(np.abs(values), axis=0), 0.02 * values.std(axis=0))
    return np.asarray(values / np.where(spread > 0, spread, np.inf))
