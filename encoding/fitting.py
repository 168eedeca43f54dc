"""From a design and its training runs to a Model."""

from typing import Any

from encoding.design.recipe import Design
from encoding.design.resources import Resources
from encoding.model import Model, records_of
from encoding.solvers.ridge import engine
from encoding.solvers.ridge.problem import Penalties
from encoding.solvers.windowed import fit_general
from streams.run import Run


def fit_ridge(design: Design, runs: list[Run], penalties: Penalties, resources: Resources) -> Model:
    inputs = design.inputs(runs, resources.device)
    solution = engine.fit(inputs, design.bands, penalties, resources, updatable=True)
    return Model(design, solution, records_of(runs, inputs), penalties)


def fit_other(design: Design, runs: list[Run], regressor: Any, resources: Resources) -> Model:
    inputs = design.inputs(runs, resources.device)
    solution = fit_general(regressor, inputs, design.bands, resources)
    return Model(design, solution, records_of(runs, inputs))
