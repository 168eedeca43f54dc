"""How like the shown stimulus a reconstruction is, in features and in pixels, against chance."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from decoding.cosines import unit_rows
from decoding.prior.screen import Screen, grey
from encoding.results import Quantities, Quantity, Result
from streams.compute.devices import Device
from streams.errors import InputError
from streams.frames import pooling
from streams.stream import Stream

_PIXEL_ROWS = 32
_MOST_SHIFTS = 199
_FEWEST_SAMPLES = 4
# Frames closer in time than this often belong to one shot, so the chance level skips such shifts.
_SHOT_SECONDS = 10


@dataclass(frozen=True, eq=False)
class Resemblance:
    """`each` sample's correlation, and the means that the `shifted` reconstruction gets."""

    each: NDArray[np.float64]
    shifted: NDArray[np.float64]

    @classmethod
    def of(cls, shown: NDArray[Any], made: NDArray[Any], shifts: NDArray[Any]) -> "Resemblance":
        a, b = (unit_rows(rows - rows.mean(axis=1, keepdims=True)) for rows in (shown, made))
        n = len(a)
        sums = [np.vdot(a[s:], b[: n - s]) + np.vdot(a[:s], b[n - s :]) for s in shifts]
        return cls(np.einsum("ij,ij->i", a, b).astype(float), np.array(sums, float) / n)

    @property
    def r(self) -> float:
        return float(self.each.mean())

    @property
    def chance(self) -> float:
        return float(self.shifted.mean())

    @property
    def p(self) -> float:
        """The share of shifts, the true one included, that score as well."""
        return float((1 + np.sum(self.shifted >= self.r)) / (1 + len(self.shifted)))

    def __repr__(self) -> str:
        return f"r {self.r:.3f} (chance {self.chance:.3f}, p {self.p:.2g})"


@dataclass(frozen=True, eq=False, repr=False)
class ReconstructionScores(Result):
    """Correlations within each sample. Chance is the reconstruction shifted round in time.

    Attributes
    ----------
    features : Across the model's features, computed afresh from the rendered frames. Each feature
        is first z-scored over time, as otherwise any two clips would correlate highly.
    pixels : Across the brightness of a sample's frames, at 32 rows or fewer.
    times : When each scored sample begins. Those whose response was not recorded are left out.
    """

    features: Resemblance
    pixels: Resemblance
    times: NDArray[np.float64]

    quantities: ClassVar[Quantities] = {
        f"{name}_{key}": Quantity(f"{name}s: {title}")
        for name in ("feature", "pixel")
        for key, title in (("r", "r"), ("chance", "r by chance"), ("p", "p-value"))
    }

    def _columns(self) -> dict[str, Any]:
        return self.summary()

    def __repr__(self) -> str:
        return f"ReconstructionScores(features: {self.features}; pixels: {self.pixels})"

    def summary(self) -> dict[str, float]:
        spaces = {"feature": self.features, "pixel": self.pixels}
        keys = ("r", "chance", "p")
        return {f"{name}_{k}": getattr(each, k) for name, each in spaces.items() for k in keys}


def compare_movies(
    shown: Stream, made: Stream, screen: Screen, scored: NDArray[np.bool_], device: Device
) -> ReconstructionScores:
    """Two streams that begin together. `scored` has a flag for each clip."""
    count = min(screen.clips_in(shown), screen.clips_in(made), len(scored))
    kept = np.flatnonzero(scored[:count])
    if len(kept) < _FEWEST_SAMPLES:
        raise InputError(
            f"only {len(kept)} samples of {shown.name} were reconstructed, and scores against "
            f"chance need {_FEWEST_SAMPLES}"
        )
    gap = int(_SHOT_SECONDS * screen.clip_rate) if screen.frames_a_clip > 1 else 1
    gap = max(1, min(gap, len(kept) // 4))
    shifts = np.unique(np.linspace(gap, len(kept) - gap, _MOST_SHIFTS).round().astype(int))
    features, pixels = [], []
    for movie in (shown, made):
        values = screen.features(movie, range(count), device)[kept]
        values = values - values.mean(axis=0)
        spread = values.std(axis=0)
        features.append(values / np.where(spread > 1e-6 * spread.max(), spread, np.inf))
        pixels.append(_small_clips(movie, screen, kept))
    return ReconstructionScores(
        Resemblance.of(features[0], features[1], shifts),
        Resemblance.of(pixels[0], pixels[1], shifts),
        float(made.start) + kept / float(screen.clip_rate),
    )


def _small_clips(movie: Stream, screen: Screen, clips: NDArray[Any]) -> NDArray[Any]:
    """(clips, frames · pixels)."""
    if screen.pictures:
        rows = min(_PIXEL_ROWS, screen.size[0])
        columns = max(1, round(rows * screen.size[1] / screen.size[0]))
        down, across = pooling(movie.shape[1], rows), pooling(movie.shape[2], columns)
        frames = np.concatenate([down @ grey(block) @ across.T for block in movie.blocks()])
    else:
        frames = movie.read()
    phases = (np.arange(n := round(screen.frames_a_clip)) + 0.5) / n
    numbers = ((clips[:, None] + phases) * float(movie.rate / screen.clip_rate)).astype(np.intp)
    return np.asarray(frames[numbers.clip(max=len(frames) - 1)].reshape(len(clips), -1))
