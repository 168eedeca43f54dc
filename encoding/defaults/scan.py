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

from encoding.defaults.windows import Window, best_window, spanning
from streams.matrices import Flags, Values
from streams.sources import spans

# In standard deviations of chance: for the best of many lags, for lag 0 alone, for a neighbour of a
# lag that shows, and for the least that is worth going by.
_SHOWS, _SHOWS_ALONE, _SHOWS_BESIDE, _HINTS = 5.0, 3.2, 2.0, 1.5
# Windows end where the evidence falls to a share of its peak. The first share is the usual one.
_SHARES = (0.12, 0.9, 0.6, 0.3, 0.0)
_WORTH_A_FIT = 2.5
_WIDTHS = (3, 9, 27)
# Features are rhythmic if their autocorrelation at a far shift exceeds the first value, and smooth
# if that at the next sample exceeds the second.
_RHYTHMIC, _SMOOTH = 0.5, 0.2
_FEWEST_SAMPLES, _NEAR_LAGS = 16, 5
_FEWEST_SHIFTS, _MOST_SHIFTS = 256, 4096
_MOST_PRODUCTS, _CHEAP_PRODUCTS, _PRODUCTS_A_STEP = 2**25, 2**21, 2**19


@dataclass(frozen=True)
class Delay:
    """Lags `first` to `last` explain the responses, and `peak` best. All are in samples.

    Attributes
    ----------
    evidence : {"clear", "rhythm", "hint"}
        With a "rhythm" in the features, far shifts do about as well. A "hint" could be chance.
    explained : float
        About what share of the variance of the better channels the `peak` explains.
    hidden : bool
        Whether products across lags would not show, as among features that are all +1 or -1.
    """

    first: int
    last: int
    peak: int
    evidence: Literal["clear", "rhythm", "hint"] = "clear"
    explained: float = 1.0
    hidden: bool = False

    def leaves(self, window: Window) -> bool:
        """Whether it shows at lags outside `window`."""
        inside = window[0] <= self.first and self.last <= window[1]
        return self.peak >= 0 and self.evidence != "hint" and not inside


def find_delay(
    X: Values, Y: Values, valid: Flags, reach: int, usual: Window | None = None
) -> Delay | None:
    """The lags up to `reach` at which X explains the `valid` rows of Y. None if none shows.

    X is (samples, features) and Y (samples, channels), both about their means. The delay is
    negative only if the responses come before the features, and nothing follows. It leaves a
    `usual` window only if a fit is clearly the better for that.
    """
    if valid.sum() < _FEWEST_SAMPLES or not X.any() or not Y.any():
        return None
    affordable = min(_MOST_SHIFTS, _CHEAP_PRODUCTS // (X.shape[1] * Y.shape[1]))
    period = min(len(X) - 1, max(_FEWEST_SHIFTS, 4 * reach, affordable))
    reach = min(reach, period // 3)
    U, sizes = components(X, max(16, _MOST_PRODUCTS // (period * Y.shape[1])))
    found = _scan(U, sizes, Y, valid, reach, period)
    if found is None or found.peak < 0:
        return found
    if not found.last and np.vdot(X[1:], X[:-1]) > _SMOOTH * np.vdot(X, X):
        # Slow features leave the scan little to tell lag 0 from the next few by.
        windows = [(0, 0), (0, min(reach, _NEAR_LAGS))]
        found = replace(found, last=best_window(U * sizes, Y, valid, windows)[1])
    if usual and found.leaves(usual):
        own = (found.first, found.last)
        first, last = best_window(U * sizes, Y, valid, [usual, spanning([usual, own]), own])
        found = replace(found, first=first, last=last)
    fitted = np.sum((U[: len(U) - found.peak].T @ Y[found.peak :]) ** 2, axis=0)
    shares = fitted / np.maximum(np.sum(Y**2, axis=0), 1e-30) - len(sizes) / len(U)
    return replace(found, explained=float(np.quantile(shares, 0.9)))


def _scan(
    U: Values, sizes: Values, Y: Values, valid: Flags, reach: int, period: int
) -> Delay | None:
    sharp = _sharpened(U * sizes, Y, valid)
    scales = _at_each_scale(_evidence(_weighted(sharp[0]), sharp[1], period))
    clear_at = [each for each in scales if each[: reach + 1].max() >= _clear(each, reach)]
    z = (clear_at or scales)[0]
    if not clear_at or z is not scales[0]:
        lead = int(scales[0][::-1][: max(reach // 2, 1)].argmax()) + 1
        if scales[0][-lead] > 2 * _clear(scales[0], reach):
            return Delay(-lead, -lead, -lead)
    if not clear_at and (z[: reach + 1].max() < _SHOWS or not _is_rhythmic(U, reach, period)):
        return _faintly_at_once(z, reach) or _hint(scales, U * sizes, Y, valid, reach)
    ahead, clear = z[: reach + 1], _clear(z, reach)
    at_once = scales[0][0] >= 0.9 * scales[0][: reach + 1].max()
    if at_once and _lag_0_suffices(*sharp, reach, period):
        return Delay(0, 0, 0)
    peak = _first_peak(ahead)
    if ahead.max() < clear:
        return Delay(*_window(ahead, peak, np.inf, _SHARES[0]), peak, "rhythm")
    windows = [_window(ahead, peak, clear, share) for share in _SHARES]
    first, last = windows[0]
    if last < windows[-1][1]:  # a long tail, of which a part may be enough
        windows.append((first, min(2 * last - first + 1, windows[-1][1])))
    return Delay(*best_window(U * sizes, Y, valid, windows), peak)


def _at_each_scale(z: Values) -> list[Values]:
    """The evidence of single lags, and of ever more together, as a long response needs."""
    from scipy.ndimage import uniform_filter1d

    widths = [width for width in _WIDTHS if len(z) >= _FEWEST_SAMPLES * width]
    return [z, *(_standardized(uniform_filter1d(z, width, mode="wrap")) for width in widths)]


def _clear(z: Values, reach: int) -> float:
    """What a delay must reach. Where events and spikes are both rare, chance has a long tail."""
    far = np.sort(z[reach + 1 : len(z) - reach])
    # Shifts beyond the lags show chance. Take about the best of four times as many as are lags.
    return max(_SHOWS, 2 * float(far[-1 - len(far) // max(_FEWEST_SHIFTS, 4 * reach)]) - 3)


def _hint(scales: list[Values], X: Values, Y: Values, valid: Flags, reach: int) -> Delay | None:
    """The lags from 0 to the best, if a fit does better with them than with the first few."""
    z = max((each[: reach + 1] for each in scales), key=np.max)
    peak = int(z.argmax())
    near, wide = (0, min(reach, _NEAR_LAGS)), (0, _island(z, peak, _SHARES[0])[1])
    if z[peak] < _WORTH_A_FIT or wide <= near or best_window(X, Y, valid, [near, wide]) == near:
        return None
    return Delay(*wide, peak, "hint")


def _faintly_at_once(z: Values, reach: int) -> Delay | None:
    """Lag 0 on less evidence than others need, as it is the one lag that trials can have."""
    if z[0] < max(_HINTS, z[: min(reach, _NEAR_LAGS) + 1].max(), z[: reach + 1].max() - 1):
        return None
    shows = z[0] >= _SHOWS_ALONE and _clear(z, reach) == _SHOWS
    return Delay(0, 0, 0, "clear" if shows else "hint")


def _lag_0_suffices(X: Values, Y: Values, valid: Flags, reach: int, period: int) -> bool:
    """Slow features, and trials in sorted order, make lag 0 show at its neighbours too."""
    X = X[:, : valid.sum() // 2]
    U = components(X * valid[:, None], X.shape[1])[0]
    return bool(_evidence(_weighted(X), Y - U @ (U.T @ Y), period)[: reach + 1].max() < _SHOWS)


def _is_rhythmic(U: Values, reach: int, period: int) -> bool:
    """Whether a leading component comes back to about the same values at some far shift."""
    from scipy.fft import irfft, rfft

    likeness = irfft(np.abs(rfft(U[:, :16], 2 * len(U), axis=0)) ** 2, axis=0)
    return bool(likeness[reach + 1 : period - reach].max() > _RHYTHMIC)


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
    if smoothness < _SMOOTH:
        return X, Y, valid
    return X[1:] - smoothness * X[:-1], (Y[1:] - smoothness * Y[:-1]) * pairs[:, None], pairs


def components(X: Values, most: int) -> tuple[Values, Values]:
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
