"""The units in which features are penalised, measured on the training runs.

Dividing by the standard deviation makes a fit independent of each column's units, but magnifies
whatever hardly moves. Three rules stop that.

- A sparse column is measured by how far it goes when it moves, so rare and common events are alike.
- Columns that are known to share a unit are never divided by less than their band's `floor`.
- Otherwise a faint column may be silent or merely in small units, and its training values cannot
  say which. It is scaled, but counts only within `reach` of them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from encoding.design.bands import Band
from encoding.design.recording import Recording
from streams.matrices import Values
from streams.profiles import Profile

# With this share of its excursion as a column's least scale, Gaussian, exponential and Laplace
# columns keep their standard deviations, as do binary ones that are on from 13% to 87% of the time.
_OF_EXCURSION = 2 / 3
# A column is faint if the design has one whose scale is this many times its own.
_FAINT = 20
# A faint column counts in full up to this many times its farthest training value from the centre.
_REACH = 3


def _profile(recordings: Sequence[Recording], index: int) -> Profile:
    found = [each.feature_summaries[index].profile for each in recordings]
    first, *rest = (each for each in found if each is not None)
    return sum(rest, first)


def feature_statistics(
    bands: Sequence[Band], recordings: Sequence[Recording], fit_intercept: bool
) -> tuple[list[Values], list[Values], Values]:
    """Each band's centres and scales, and the total variance of its scaled columns."""
    share = np.array([each.length for each in recordings]) / sum(r.length for r in recordings)
    centres, scales, sizes = [], [], []
    for index, band in enumerate(bands):
        means = np.array([each.feature_summaries[index].mean for each in recordings])
        within = np.array([each.feature_summaries[index].variance for each in recordings])
        centre = means[0] + share @ (means - means[0])
        variance = share @ (within + (means - centre) ** 2)
        square = {"together": variance.mean(), "none": 1.0}.get(band.scaling, variance)
        # A feature that varies only by rounding must not be blown up.
        flat = (square <= (band.resolution * centre) ** 2) & (band.scaling != "none")
        scale = np.sqrt(square)
        if band.scaling == "robust":
            scale = np.maximum(scale, _OF_EXCURSION * _profile(recordings, index).excursion)
            scale = np.maximum(scale, band.floor * np.sqrt(np.mean(scale**2)))
        scale = np.where(flat, np.inf, scale)
        centres.append(centre * fit_intercept)
        scales.append(scale)
        lag_power = band.n_lags if band.basis is None else float(np.sum(band.basis**2))
        sizes.append(lag_power * np.sum(variance / scale**2))
    return centres, scales, np.array(sizes)


def column_factors(bands: Sequence[Band], scales: Sequence[Values], weighting: Values) -> Values:
    """√γ / scale for each lagged column, where γ is its band's part of the `weighting`."""
    triples = zip(bands, scales, weighting, strict=True)
    return np.concatenate([np.tile(np.sqrt(g) / scale, b.n_terms) for b, scale, g in triples])


def all_scaled(bands: Sequence[Band]) -> list[Band]:
    """The bands as they are to a regressor that scales whatever it is given."""
    return [replace(band, scaling=band.scaling.replace("none", "robust")) for band in bands]


def with_reach(
    bands: Sequence[Band],
    recordings: Sequence[Recording],
    fit_intercept: bool = True,
    always_scaled: bool = False,
) -> list[Band]:
    """The bands through which a fitted model sees new data: with a `reach` for faint columns."""
    scaled, guarded = all_scaled(bands) if always_scaled else bands, list(bands)
    unsure = [at for at, band in enumerate(scaled) if band.scaling == "robust" and not band.floor]
    if not unsure:
        return guarded
    centres, scales, _ = feature_statistics(scaled, recordings, fit_intercept)
    largest = [scale[np.isfinite(scale)].max(initial=0) for scale in scales]
    for index in unsure:
        # An event is not faint merely because another band is in large units.
        loudest = largest[index] if bands[index].categorical else max(largest)
        if (faint := _FAINT * scales[index] < loudest).any():
            profile, centre = _profile(recordings, index), centres[index]
            farthest = np.maximum(profile.high - centre, centre - profile.low)
            reach = np.where(faint, _REACH * farthest, np.inf)
            guarded[index] = replace(bands[index], reach=reach)
    return guarded
