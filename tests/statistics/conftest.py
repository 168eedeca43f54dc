import numpy as np
import pytest
from scipy.signal import lfilter

import calcarine as cal


class Simulation:
    """Seeded autoregressive series, and runs made of them."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def series(self, samples, width, rho=0.0):
        noise = self.rng.standard_normal((samples + 100, width))
        return lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=0)[100:]

    @staticmethod
    def run(stimulus, response, kind=None, **options):
        def stream(values):
            return cal.Stream.from_array(values, 0.5)

        if stimulus is None:
            stimulus = np.zeros(len(response))
        named = isinstance(stimulus, dict)
        shown = {key: stream(each) for key, each in stimulus.items()} if named else stream(stimulus)
        return cal.Run(shown, cal.Stream.from_array(response, 0.5, kind=kind), **options)

    def planted(self, count, samples=120):
        """Runs over days of two. Channels 0 to 2 follow the stimulus, and 3 to 5 do not."""
        weights = self.series(5, 6) * [1, 1, 1, 0, 0, 0]
        stimuli = [self.series(samples, 5) for _ in range(count)]
        return [
            self.run(x, x @ weights + self.series(samples, 6), labels={"day": index // 2})
            for index, x in enumerate(stimuli)
        ]


@pytest.fixture
def sim():
    return Simulation()
