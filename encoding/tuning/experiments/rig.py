"""Showing still pictures to one channel of a model, and reading its response."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.recipe import Layout
from encoding.model import Model
from encoding.tuning.probes.screen import ProbeScreen
from encoding.tuning.probes.stimuli import Picture, texture
from streams.compute.devices import Device
from streams.errors import InputError
from streams.events import EventTable
from streams.run import Stimulus
from streams.sources import BLOCK_BYTES, Source
from streams.stream import Stream

Responses = NDArray[np.float64]

_TEXTURES = 32
# A difference below this share of the response to textures is not called tuning.
_NEGLIGIBLE = 0.1
_FURTHEST_MARGIN = 256


def pictured_spaces(model: Model) -> dict[str, Layout]:
    """The feature spaces that see frames. They all get the same ones."""
    layouts = {
        name: layout
        for name, layout in model.design.stimuli.items()
        if len(layout.shape) > 1
        and layout.shape[2:] in ((), (1,), (3,))
        and min(layout.shape[:2]) > 3
    }
    if not layouts:
        shapes = [layout.shape for layout in model.design.stimuli.values()] or "events"
        raise InputError(
            "experiments need a model fitted on frames of shape (rows, columns) or (rows, "
            f"columns, 3), at least 4 pixels a side; this one was fitted on {shapes}"
        )
    if len({(each.shape, each.dtype, each.rate) for each in layouts.values()}) > 1:
        raise InputError(
            f"the feature spaces {list(layouts)} saw frames of different sizes, types or rates; "
            "fit them on one stimulus, and set each one's own `size`"
        )
    return layouts


@dataclass(frozen=True, eq=False)
class Rig:
    """Each picture replaces a blank screen, and the response is read `delay` samples later.

    A trial is as long as the model's reach, so trials lie end to end in one prediction and none
    sees another. A picture held for longer would hide a transient cell's response.
    """

    model: Model
    channel: int
    screen: ProbeScreen
    device: Device
    lags: range
    """All that a prediction depends on, in samples: the model's lags and its features' margins."""
    delay: int = 0
    peak_lag: int = 0
    blank: float = 0.0
    floor: float = 0.0
    """The smallest difference in response that counts."""
    driven: bool = True
    """False if no picture changes the prediction, so that it has neither a lag nor a field."""

    @classmethod
    def of(
        cls,
        model: Model,
        channel: int,
        screen: ProbeScreen,
        device: Device,
        generator: np.random.Generator,
    ) -> "Rig":
        """Find the model's reach, and the delay at which responses to textures are greatest."""
        bands = model.design.bands
        lags = range(min(band.first for band in bands), max(band.last for band in bands) + 1)
        rig = cls(model, channel, screen, device, lags)
        noises = (texture(screen.shape, generator) for _ in range(_TEXTURES))
        textures = [screen.frame(screen.background + screen.contrast * each) for each in noises]
        rig = replace(rig, lags=rig._reach(textures[0]))
        count = len(rig.lags)
        trials, since = np.arange(_TEXTURES + 1), np.arange(-count, count)
        steps, flashes = (
            rig._play(textures, np.outer(trials, showing), count + np.array(rig.lags))
            for showing in (since >= 0, since == 0)
        )
        power, brief = (np.mean((each[1:] - each[0]) ** 2, axis=0) for each in (steps, flashes))
        # Lags past the cell's own add only the noise in their weights.
        delay = int(np.argmax(power >= 0.9 * power.max())) if power.any() else count - 1
        blank, peak = steps[0, 0], int(brief.argmax()) if brief.any() else delay
        floor = _NEGLIGIBLE * np.sqrt(power[delay]) + 1e-5 * abs(blank)
        rig = replace(rig, delay=rig.lags[delay], peak_lag=rig.lags[peak], driven=bool(power.any()))
        return replace(rig, blank=blank, floor=floor)

    def respond(self, pictures: Iterable[Picture]) -> Responses:
        """The response to each picture. They are drawn a prediction's worth at a time."""
        frames, responses = map(self.screen.frame, pictures), []
        size = self.screen.frame(0).nbytes
        showing = np.array(self.lags[::-1]) <= self.delay
        while batch := list(islice(frames, max(1, 2 * BLOCK_BYTES // size))):
            schedule = np.outer(np.arange(1, len(batch) + 1), showing)
            responses.append(self._play(batch, schedule, np.array([self.lags[-1]]))[:, 0])
        return np.concatenate(responses)

    def _reach(self, frame: NDArray[Any]) -> range:
        """Filters and resampling reach beyond the lags, and a flash shows how far."""
        margin = 4 + math.ceil(self.model.rate / 2)
        while True:
            lags = np.arange(self.lags[0] - margin, self.lags[-1] + margin + 1)
            schedule = np.zeros((2, 2 * len(lags)), int)
            schedule[1, len(lags)] = 1
            blank, flash = self._play([frame], schedule, len(lags) + lags)
            change = np.abs(flash - blank)
            felt = np.r_[lags[change > 1e-3 * change.max() + 1e-6 * np.abs(blank)], self.lags]
            if (lags[0] < felt.min() and felt.max() < lags[-1]) or margin > _FURTHEST_MARGIN:
                return range(felt.min(), felt.max() + 1)
            margin *= 2

    def _play(
        self, frames: list[NDArray[Any]], schedule: NDArray[Any], reads: NDArray[Any]
    ) -> Responses:
        """Responses to a (trials, samples) schedule: 0 is blank, 1 the first frame.

        `reads` count from a trial's first sample, and lags may put them outside it.
        """
        design, margin = self.model.design, int(np.abs(reads).max()) + len(self.lags)
        shown = np.pad(schedule.ravel(), margin)
        rate = max(self.screen.layout.rate, design.rate)
        ratio = float(rate / design.rate)
        samples = ((np.arange(math.ceil(len(shown) * ratio)) + 0.5) / ratio).astype(int)
        pictures = np.stack([self.screen.frame(self.screen.background), *frames])
        movie = Stream(_Scheduled(pictures, shown.take(samples, mode="clip")), rate)
        stimuli: dict[str, Stimulus] = dict.fromkeys(design.spaces, EventTable([]))
        for name, layout in design.stimuli.items():  # what is not a picture rests at its mean
            length = math.ceil(len(shown) * layout.rate / design.rate)
            level = np.full((1, *layout.shape), layout.mean).astype(layout.dtype)
            stimuli[name] = Stream(_Scheduled(level, np.zeros(length, int)), layout.rate)
        stimuli |= dict.fromkeys(pictured_spaces(self.model), movie)
        predicted = self.model.predict(stimuli, device=self.device)
        series = predicted.read(columns=slice(self.channel, self.channel + 1))[:, 0]
        places = margin + schedule.shape[1] * np.arange(len(schedule))[:, None] + reads
        if not np.isfinite(series[places]).all():
            raise InputError(f"channel {self.channel}'s predictions for the probes are not finite")
        return np.asarray(series[places], np.float64)


class _Scheduled(Source):
    name = "probes"

    def __init__(self, frames: NDArray[Any], schedule: NDArray[Any]) -> None:
        self.frames, self.schedule = frames, schedule
        self.shape, self.dtype = (len(schedule), *frames.shape[1:]), frames.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.asarray(self.frames[self.schedule[start:stop]])

    def fingerprint(self) -> None:
        """None, which keeps the features of probes out of the cache."""
