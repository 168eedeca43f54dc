"""At which delays some features explain some responses.

The features X are factorised once, as U S Vᵀ. Ridge regression of a response y, moved l samples
earlier, then explains

    E(l) = Σⱼ sⱼ² / (sⱼ² + α) · (Σₜ U[t, j] y[t + l])²

of it, which Fourier transforms give for every l at once. Shifts too large to be a delay show what E
is by chance, however smooth, sparse or many the features are.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from encoding.defaults.excerpts import Flags, Values
from encoding.defaults.windows import best_window
from streams.sources import spans

# In standard deviations of chance: for the best of many lags, for lag 0 alone, for a neighbour of a
# lag that shows, and for the least that is worth going by.
_SHOWS, _SHOWS_ALONE, _SHOWS_BESIDE, _HINTS = 5.0, 3.2, 2.0, 1.5
# Windows end where the evidence falls to a share of its peak. The first share is the usual one.
_SHARES = (0.12, 0.9, 0.6, 0.3, 0.0)
_RHYTHMIC = 0.3
_FEWEST_SAMPLES, _NEAR_LAGS = 16, 5
_MOST_PRODUCTS, _PRODUCTS_A_STEP = 2**25, 2**19


@dataclass(frozen=True)
class Delay:
    """Lags `first` to `last` explain the responses, and `peak` best. All are in samples.

    Attributes
    ----------
    evidence : {"clear", "rhythm", "hint"}
        With a "rhythm" in the features, far shifts do about as well. A "hint" could be chance.
    explained : float
        About what share of the variance of the better channels the `peak` explains.
    """

    first: int
    last: int
    peak: int
    evidence: Literal["clear", "rhythm", "hint"] = "clear"
    explained: float = 1.0


def find_delay(X: Values, Y: Values, valid: Flags, reach: int) -> Delay | None:
    """The lags up to `reach` at which X explains the `valid` rows of Y. None if none shows.

    X is (samples, features) and Y (samples, channels), both about their means. The delay is
    negative only if the responses come before the features, and nothing follows.
    """
    if valid.sum() < _FEWEST_SAMPLES or not X.any() or not Y.any():
        return None
    period = min(len(X) - 1, max(256, 4 * reach))
    reach = min(reach, period // 3)
    U, sizes = _components(X, max(16, _MOST_PRODUCTS // (period * Y.shape[1])))
    found = _scan(U, sizes, Y, valid, reach, period)
    if found is None or found.peak < 0:
        return found
    fitted = np.sum((U[: len(U) - found.peak].T @ Y[found.peak :]) ** 2, axis=0)
    shares = fitted / np.maximum(np.sum(Y**2, axis=0), 1e-30) - len(sizes) / len(U)
    return replace(found, explained=float(np.quantile(shares, 0.9)))


def _scan(
    U: Values, sizes: Values, Y: Values, valid: Flags, reach: int, period: int
) -> Delay | None:
    sharp = _sharpened(U * sizes, Y, valid)
    z = _evidence(_weighted(sharp[0]), sharp[1], period)
    ahead, far = z[: reach + 1], float(z[reach + 1 : len(z) - reach].max())
    # Chance has a long tail where events and spikes are both rare, and far shifts show how long.
    clear = max(_SHOWS, 2 * far - 3)
    if ahead.max() < clear and not (ahead.max() >= _SHOWS and _is_rhythmic(U, reach, period)):
        return _without_a_peak(z, reach, clear)
    if ahead[0] >= 0.9 * ahead.max() and _lag_0_suffices(*sharp, reach, period):
        return Delay(0, 0, 0)
    peak = _first_peak(ahead)
    if ahead.max() < clear:
        return Delay(*_window(ahead, peak, np.inf, _SHARES[0]), peak, "rhythm")
    windows = [_window(ahead, peak, clear, share) for share in _SHARES]
    first, last = windows[0]
    if last < windows[-1][1]:  # a long tail, of which a part may be enough
        windows.append((first, min(2 * last - first + 1, windows[-1][1])))
    return Delay(*best_window(U * sizes, Y, valid, windows), peak)


def _without_a_peak(z: Values, reach: int, clear: float) -> Delay | None:
    """A lead, or lag 0 on less evidence, as it is the one lag that trials can have."""
    lead = int(z[::-1][: max(reach // 2, 1)].argmax()) + 1
    if z[-lead] > 2 * clear:
        return Delay(-lead, -lead, -lead)
    if z[0] < max(_HINTS, z[: min(reach, _NEAR_LAGS) + 1].max()):
        return None
    return Delay(0, 0, 0, "clear" if z[0] >= _SHOWS_ALONE and clear == _SHOWS else "hint")


def _lag_0_suffices(X: Values, Y: Values, valid: Flags, reach: int, period: int) -> bool:
    """Slow features, and trials in sorted order, make lag 0 show at its neighbours too."""
    X = X[:, : valid.sum() // 2]
    U = _components(X * valid[:, None], X.shape[1])[0]
    return bool(_evidence(_weighted(X), Y - U @ (U.T @ Y), period)[: reach + 1].max() < _SHOWS)


def _is_rhythmic(U: Values, reach: int, period: int) -> bool:
    """Whether the leading features come back to about the same values at some far shift."""
    from scipy.fft import irfft, rfft

    power = np.abs(rfft(U[:, :8].sum(axis=1), 2 * len(U))) ** 2
    likeness = irfft(power)
    return bool(likeness[reach + 1 : period - reach].max() > _RHYTHMIC * likeness[0])


def _first_peak(z: Values) -> int:
    """The best lag or, as a rhythm repeats its peaks, the first that is about as good."""
    first, last = _island(z, int(np.argmax(z >= 0.8 * z.max())), _SHARES[0])
    return first + int(z[first : last + 1].argmax())


def _window(z: Values, peak: int, clear: float, share: float) -> tuple[int, int]:
    """From the first to the last of the lags that are `clear`, with their neighbours."""
    shown = [peak, *np.flatnonzero(z > max(clear, share * z.max()))]
    return _island(z, min(shown), share)[0], _island(z, max(shown), share)[1]


def _island(z: Values, lag: int, share: float) -> tuple[int, int]:
    """The first and last of the lags about `lag` that stand out."""
    low = np.flatnonzero(z < max(_SHOWS_BESIDE, share * z.max()))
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
    """The leading columns of U, and their sizes s."""
    wide = X.shape[1] > len(X)
    powers, vectors = np.linalg.eigh(X @ X.T if wide else X.T @ X)
    kept = np.flatnonzero(powers > 1e-9 * powers[-1])[::-1][:most]
    sizes, vectors = np.sqrt(powers[kept]), vectors[:, kept]
    return vectors if wide else X @ (vectors / sizes), sizes


def _weighted(components: Values) -> Values:
    """U S as U s / √(s² + α), whose products with a response square to E."""
    powers = np.einsum("ij,ij->j", components, components)
    # With about as many features as samples, a small penalty would explain any shift alike.
    penalty = powers.mean() * max(1, 16 * len(powers) / len(components))
    return np.asarray(components / np.sqrt(powers + penalty))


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
