"""Each ridge solver says what it will do."""

import numpy as np
import pytest

import calcarine as cal

SUMMING, FACTORISING = "Summing moments", "Factorising"


@pytest.mark.parametrize(
    ("solver", "samples", "columns", "preparing"),
    [
        ("dual", 120, 200, ["Forming products", FACTORISING]),
        ("primal", 240, 130, ["Forming products", FACTORISING]),
        ("moments", 240, 20, [SUMMING, FACTORISING]),
        ("moments", 4800, 210, [SUMMING, FACTORISING, "Preparing folds"]),
        ("iterative", 240, 20, [SUMMING, "Sketching"]),
    ],
)
def test_planned_steps_are_stages_of_progress_in_order(solver, samples, columns, preparing):
    rng = np.random.default_rng(0)
    runs = [
        cal.Run(*(cal.Stream.from_array(rng.random((samples // 8, k)), 1) for k in (columns, 3)))
        for _ in range(8)
    ]
    regressor = cal.RidgeCV(solver="iterative" if solver == "iterative" else "auto")
    encoder, stages = cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor=regressor), {}
    plan = encoder.plan(runs)
    encoder.fit(runs, progress=lambda stage, *_: stages.setdefault(stage))
    names = [step.name for step in plan.steps]
    assert (plan.solver, names) == (solver, [*preparing, "Fitting"])
    assert [stage for stage in stages if stage in names] == names
    assert all(step.operations > 0 for step in plan.steps)
