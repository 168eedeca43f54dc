import numpy as np
import pytest
import reference

import calcarine as cal


@pytest.fixture
def study():
    """Simulated runs at 1 Hz whose responses are a planted filter, at lags 0 to 2, plus noise."""

    def make(runs=4, length=120, features=6, targets=8, noise=1.0, seed=0):
        rng = np.random.default_rng(seed)
        weights = rng.standard_normal((3 * features, targets)) / np.sqrt(features)
        stimuli = rng.standard_normal((runs, length, features))
        responses = [reference.lagged(x, range(3), x.mean(axis=0)) @ weights for x in stimuli]
        responses += noise * rng.standard_normal((runs, length, targets))
        return stimuli, responses, weights.reshape(3, features, targets)

    return make


@pytest.fixture
def as_runs():
    def make(stimuli, responses, kind=None, chunk=None, days=None, **options):
        return [
            cal.Run(
                cal.Stream.from_array(x, rate=1, chunk=chunk),
                cal.Stream.from_array(y, rate=1, kind=kind, chunk=chunk),
                labels={} if days is None else {"day": days[index]},
                **{key: values[index] for key, values in options.items()},
            )
            for index, (x, y) in enumerate(zip(stimuli, responses, strict=True))
        ]

    return make


@pytest.fixture(params=["moments", "primal", "dual"])
def shape(request):
    """Sizes of `study` that lead to each exact solver, and that solver's name."""
    sizes = {"moments": (4, 120, 6), "primal": (8, 30, 40), "dual": (4, 40, 70)}[request.param]
    return dict(zip(("runs", "length", "features"), sizes, strict=True)), request.param
