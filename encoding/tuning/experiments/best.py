"""What drives a cell most: among the frames of real stimuli, and by synthesis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import idct

from encoding.design.recipe import stimulus_for
from encoding.tuning.experiments.gradients import backpropagated
from encoding.tuning.experiments.rig import Responses, Rig, pictured_spaces
from encoding.tuning.probes.stimuli import Picture, Place
from streams.errors import InputError
from streams.run import Run, Stimuli
from streams.stream import Stream

# In field radii: how far a synthesised stimulus may reach, and the disc whose contrast is limited.
_REACH, _CONTRAST_DISC = 2.0, 1.3
# Cosines a side, and rounds: by differences, and by backpropagation, which costs far less.
_COSINES, _FINE_COSINES = 16, 40
_ROUNDS, _MANY_ROUNDS, _ENOUGH_GAIN = 10, 40, 0.005
_STEPS = (0.1, 0.25, 0.5, 1, 2, 4, 16)
_NUDGE = 0.2


@dataclass(frozen=True, eq=False)
class BestFrames:
    """The frames shown one peak lag before the largest predictions, best first.

    Frame `index[k]` of stimulus number `stimulus[k]` is `frames[k]`. No two are within the model's
    reach of each other, or are the same picture.
    """

    frames: NDArray[Any]
    responses: Responses
    stimulus: NDArray[np.intp]
    index: NDArray[np.intp]


def best_frames(
    rigs: Sequence[Rig], stimuli: Sequence[Stimuli | Run], count: int
) -> list[BestFrames]:
    """For each rig's channel. The stimuli are predicted once for all of them."""
    model, channels = rigs[0].model, np.array([rig.channel for rig in rigs])
    space, layout = next(iter(pictured_spaces(model).items()))
    found: list[list[tuple[float, int, int]]] = [[] for _ in rigs]
    movies: list[Stream] = []
    for number, given in enumerate(stimuli):
        predicted = model.predict(given, device=rigs[0].device)
        movie = stimulus_for(space, given.stimulus if isinstance(given, Run) else given)
        if not isinstance(movie, Stream) or (movies and movie.shape[1:] != movies[0].shape[1:]):
            raise InputError(f"{movie.name}: give frames of one shape, such as {layout.shape}")
        movies.append(movie)
        series = np.concatenate([block[:, channels] for block in predicted.blocks()])
        for rig, values, peaks in zip(rigs, series.T, found, strict=True):
            times = predicted.times + (0.5 - rig.peak_lag) / model.rate - float(movie.start)
            shown = np.floor(times * float(movie.rate)).astype(int)
            left = np.where((shown >= 0) & (shown < len(movie)), values, -np.inf)
            for _ in range(4 * count):  # some may be repeats
                at = int(left.argmax())
                if left[at] == -np.inf:
                    break
                peaks.append((float(left[at]), number, int(shown[at])))
                left[max(0, at - len(rig.lags) + 1) : at + len(rig.lags)] = -np.inf
    return [_distinct(peaks, movies, count) for peaks in found]


def _distinct(peaks: list[tuple[float, int, int]], movies: list[Stream], count: int) -> BestFrames:
    kept: dict[bytes, tuple[Any, ...]] = {}
    for response, number, index in sorted(peaks, key=lambda peak: -peak[0]):
        frame = movies[number].read(index, index + 1)[0]
        kept.setdefault(frame.tobytes(), (frame, response, number, index))
        if len(kept) == count:
            break
    if not kept:
        raise InputError(f"{movies[0].name} is shorter than the cell's latency")
    return BestFrames(*map(np.array, zip(*kept.values(), strict=True)))


@dataclass(frozen=True, eq=False)
class BestStimulus:
    """A still `frame` as the model takes it, and the response that it gives.

    It is a local optimum, within the training range and with no more contrast than the probes'.
    """

    frame: NDArray[Any]
    response: float
    history: Responses
    """The response at the start, and after each round."""


def best_stimulus(rig: Rig, field: Place, starts: Sequence[Picture]) -> BestStimulus:
    """Projected gradient ascent from the best of `starts`, with a search along each gradient."""
    screen = rig.screen
    budget = screen.contrast * math.sqrt(field.disc(_CONTRAST_DISC).sum() * screen.shape[2])
    low, high = (limit - screen.background for limit in screen.limits)

    def allowed(pattern: Picture) -> Picture:
        pattern = pattern * min(1, budget / max(float(np.linalg.norm(pattern)), 1e-12))
        return np.asarray(np.clip(pattern, low, high))

    def best_of(patterns: list[Picture]) -> tuple[Picture, float]:
        responses = rig.respond(screen.background + pattern for pattern in patterns)
        return patterns[responses.argmax()], float(responses.max())

    window = field.window(_CONTRAST_DISC, _REACH)
    starts = [window * (start - screen.background) for start in starts]
    pattern, response = best_of([allowed(scale * start) for start in starts for scale in (1, 4)])
    history, gradient = [response], backpropagated(rig)
    while len(history) <= _MANY_ROUNDS:
        if (exact := gradient(screen.background + pattern)) is not None:
            slope = _smoothed(rig, field, exact)
        elif len(history) <= _ROUNDS:
            slope = _gradient(rig, field, pattern, _NUDGE * budget)
        else:
            break
        if not slope.any():
            break
        slope *= budget / np.linalg.norm(slope)
        pattern, response = best_of([pattern, *(allowed(pattern + s * slope) for s in _STEPS)])
        history.append(response)
        if response - history[-2] <= _ENOUGH_GAIN * abs(response - rig.blank):
            break
    return BestStimulus(screen.frame(screen.background + pattern), response, np.array(history))


def _smoothed(rig: Rig, field: Place, slope: Picture) -> Picture:
    """Its part along the cosines in a window on the field, and so without pixel noise."""
    down, across = _bases(rig, field, _FINE_COSINES)
    window = field.window(_CONTRAST_DISC, _REACH)
    terms = down @ np.moveaxis(window * slope, 2, 0) @ across.T
    terms *= np.indices(terms.shape[1:]).sum(axis=0) < _FINE_COSINES
    return np.asarray(window * np.moveaxis(down.T @ terms @ across, 0, 2))


def _gradient(rig: Rig, field: Place, pattern: Picture, nudge: float) -> Picture:
    """By central differences, along the smoothest cosines in a window on the field.

    That needs only predictions, and leaves out the pixel noise that a fit's own gradient has.
    """
    screen = rig.screen
    down, across = _bases(rig, field, _COSINES)
    terms = [(i, j) for i in range(len(down)) for j in range(len(across)) if i + j < _COSINES]
    window = field.window(_CONTRAST_DISC, _REACH)
    planes = [window * plane for plane in np.eye(screen.shape[2], dtype=np.float32)]

    def waves() -> Iterator[Picture]:
        return (np.outer(down[i], across[j])[..., None] * p for i, j in terms for p in planes)

    centre = screen.background + pattern
    responses = rig.respond(centre + sign * nudge * wave for wave in waves() for sign in (1, -1))
    slopes = (responses[::2] - responses[1::2]).tolist()
    return np.asarray(sum(slope * wave for slope, wave in zip(slopes, waves(), strict=True)))


def _bases(rig: Rig, field: Place, count: int) -> list[NDArray[np.float32]]:
    """The first `count` cosines down the field, and across it."""
    pairs = zip(rig.screen.size, (field.row, field.column), strict=True)
    return [_cosines(length, centre, _REACH * field.radius, count) for length, centre in pairs]


def _cosines(length: int, centre: float, reach: float, count: int) -> NDArray[np.float32]:
    first, last = max(0, round(centre - reach)), min(length, round(centre + reach) + 1)
    basis = idct(np.eye(last - first)[:count], norm="ortho")
    return np.pad(basis, ((0, 0), (first, length - last))).astype(np.float32)


def as_stimuli(stimuli: Any) -> list[Stimuli | Run]:
    return [stimuli] if isinstance(stimuli, Stream | Run | Mapping) else list(stimuli)
