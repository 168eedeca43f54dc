"""Spike trains drawn from a model of counts."""

import logging
from dataclasses import dataclass, field

import numpy as np

from encoding.prediction import Prediction
from streams.channels import Channels
from streams.clock import Clock
from streams.compute.devices import HOST
from streams.compute.memory import OutOfMemoryError, format_size, memory_budget
from streams.errors import InputError, check_count
from streams.stream import Stream

_LOG = logging.getLogger("calcarine")


@dataclass(frozen=True, eq=False, repr=False)
class SpikeTrains(Stream):
    """A Stream of simulated counts.

    Attributes
    ----------
    runaway : For each channel whose excitation ran away, about when, in seconds on the stream's
        clock. From then on its counts show the cap on its rate, and not the model.
    """

    runaway: dict[int, float] = field(default_factory=dict, kw_only=True)


def spike_trains(
    source: Prediction,
    clock: Clock,
    channels: Channels,
    seed: int | None,
    runaway: str,
    memory: str | float | None,
) -> SpikeTrains:
    """Drawn for the fit and the features of a prediction. `Model.simulate` has the settings."""
    if runaway not in ("cap", "error"):
        raise InputError(f'runaway must be "cap" or "error", not {runaway!r}')
    if seed is not None:
        check_count("seed", seed, 0)
    size = source.shape[0] * source.shape[1] * source.dtype.itemsize
    if size > (budget := memory_budget(memory, HOST)):
        raise OutOfMemoryError(
            f"these spike trains take {format_size(size)}, and the memory budget is "
            f"{format_size(budget)}; simulate a part of the stimulus at a time"
        )
    generator = np.random.default_rng(seed)
    counts, samples = source.solution.simulate(
        source.features, generator, source.device, source.name
    )
    times = {
        channel: float(clock.start + sample / clock.rate) for channel, sample in samples.items()
    }
    if times:
        first = min(times, key=times.__getitem__)
        problem = (
            f"excitation ran away in {len(times):,} of {len(channels):,} units, first in channel "
            f"{first} at {times[first]:g} s"
        )
        remedy = 'A shorter `history` or `coupling`, or link="softplus", is more stable'
        if runaway == "error":
            raise InputError(f"{problem}. {remedy}")
        _LOG.warning(
            "Simulated %s. Their rates are capped, and `runaway` lists them. %s.", problem, remedy
        )
    stream = Stream.from_array(counts, clock.rate).source
    return SpikeTrains(stream, clock.rate, clock.start, channels, "counts", runaway=times)
