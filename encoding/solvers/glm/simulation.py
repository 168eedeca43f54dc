"""Spike trains from a model whose spikes feed back, drawn one bin after another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.family import Family
from encoding.solvers.feedback import Feedback
from encoding.solvers.noise import CountNoise
from streams.matrices import Values
from streams.sources import spans

_ROWS, _FEWEST_BINS = 4096, 5


def ceilings(family: Family, feedback: Feedback) -> Values:
    """The drive at which each unit is expected to fire the most that it did in a training bin."""
    most = np.maximum(feedback.most, 1.0)
    return family.drive_for(0.99 * np.ones_like(most) if family.noise == "bernoulli" else most)


def run_forward(
    values: NDArray[Any],
    family: Family,
    noise: CountNoise,
    feedback: Feedback,
    generator: np.random.Generator,
) -> dict[int, int]:
    """Overwrite the stimulus's drives, (samples, channels), with counts.

    Excitation can feed on itself without bound, so a bin's expected count is held at the most that
    the unit ever fired in a training bin. Returns, for each channel that kept coming back to that
    ceiling, in as many bins as the filters reach, the sample at which that began. A channel whose
    drive is NaN stays so, and acts on the others as if it fired at its mean rate.
    """
    alive = np.isfinite(values[0, feedback.channels])
    channels, means = feedback.channels[alive], feedback.means[alive]
    own, coupling = feedback.history_filters()[:, alive], feedback.coupling_filters()
    reach, noise = (
        max(len(own), 0 if coupling is None else len(coupling)),
        noise.of_channels(channels),
    )
    own = np.pad(own, ((0, reach - len(own)), (0, 0)))
    resting = own * means
    if coupling is not None:
        coupling = np.ascontiguousarray(coupling[:, alive][:, :, alive].swapaxes(0, 1))
        resting[: coupling.shape[1]] += np.tensordot(means, coupling, 1)
    # Filters act on counts less their means, and see nothing from before the first sample.
    resting = np.cumsum(np.pad(resting, ((1, 0), (0, 0))), axis=0)
    ceiling, enough = ceilings(family, feedback)[alive], max(reach, _FEWEST_BINS)
    ahead, runaway = np.zeros(own.shape), dict[int, int]()
    held, began, latest = np.zeros((3, len(channels)), int)
    for start, stop in spans(0, len(values), _ROWS):
        times = np.arange(start, stop)
        drives, counts = (
            np.zeros((len(times) + reach, len(channels))),
            np.zeros((len(times), len(channels))),
        )
        drives[: len(times)] = values[start:stop, channels] - resting[np.minimum(times, reach)]
        drives[:reach] += ahead
        for row, drawn in enumerate(counts):
            drawn[:] = noise.draw(family.expected(np.minimum(drives[row], ceiling)), generator)
            if len(fired := drawn.nonzero()[0]):
                later = drives[row + 1 : row + 1 + reach]
                later += own * drawn
                if coupling is not None:
                    added = drawn[fired] @ coupling[fired].reshape(len(fired), -1)
                    later[: coupling.shape[1]] += added.reshape(coupling.shape[1:])
        values[start:stop, channels], ahead = counts, drives[len(times) :]
        # Refractory periods break the ceiling's hold, so a spell ends only when filters forget it.
        high = drives[: len(times)] >= ceiling
        for row in np.flatnonzero(high.any(axis=1)).tolist():
            time, units = start + row, np.flatnonzero(high[row])
            anew = units[(held[units] == 0) | (time - latest[units] > reach)]
            held[anew], began[anew], latest[units] = 0, time, time
            held[units] += 1
            for unit in units[held[units] == enough]:
                runaway.setdefault(int(channels[unit]), int(began[unit]))
    return runaway
