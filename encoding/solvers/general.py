"""Any scikit-learn regressor on lagged features."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.linear_model._base import LinearModel
from sklearn.multioutput import MultiOutputRegressor
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from encoding.solvers.job import Resources
from encoding.solvers.lagged import Band, band_slices, design_rows
from encoding.solvers.plan import OutOfMemoryError
from encoding.solvers.problem import Penalties, Problem, feature_statistics
from encoding.solvers.reading import default_folds, find_faults, survey_runs, with_copies
from encoding.solvers.recording import Inputs, not_finite
from streams.devices import Device, to_host
from streams.errors import InputError
from streams.matrices import Matrix
from streams.memory import format_size
from streams.records import storable
from streams.sources import BLOCK_BYTES, spans
from streams.work import Workspace


@storable("linear")
@dataclass(frozen=True, eq=False)
class Linear:
    """All that matters of a fitted linear regressor, in a form that can be saved."""

    coef_: Matrix
    intercept_: NDArray[np.float64]

    def predict(self, X: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(X @ np.asarray(self.coef_).T + self.intercept_)


@storable("general solution")
@dataclass(frozen=True, eq=False)
class GeneralSolution:
    """ŷ = regressor(lagged(features − centres) · factors), for the targets without `faults`."""

    bands: list[Band]
    centres: list[NDArray[np.float64]]
    factors: NDArray[np.float64]
    regressor: Any
    faults: NDArray[np.int8]
    solver: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def predict(
        self,
        features: Sequence[Matrix],
        start: int,
        stop: int,
        device: Device,
        columns: slice = slice(None),
        only: Collection[int] | None = None,
        name: str = "X",
    ) -> NDArray[Any]:
        if only is not None:
            raise InputError(f"a {self.solver}'s prediction cannot be split by feature space")
        predicted = np.full((stop - start, len(self.faults)), np.nan, self.dtype)
        for first, last in spans(start, stop, max(64, BLOCK_BYTES // (8 * len(self.factors)))):
            windows = []
            for band, matrix, centre in zip(self.bands, features, self.centres, strict=True):
                windows.append(band.window(matrix, first, last, centre, centre, self.dtype))
                if not np.isfinite(windows[-1]).all():
                    raise not_finite(name, band, windows[-1], row=first - band.last)
            rows = design_rows(self.bands, windows, Device()) * self.factors.astype(self.dtype)
            values = to_host(self.regressor.predict(rows)).reshape(last - first, -1)
            predicted[first - start : last - start, self.faults == 0] = values
        return predicted[:, columns]

    def weights(self, index: int, targets: NDArray[np.intp], device: Device) -> NDArray[Any]:
        if not isinstance(self.regressor, Linear):
            raise InputError(f"a {self.solver} has no linear weights; see `model.regressor`")
        band, place = self.bands[index], band_slices(self.bands)[index]
        weights = np.full((len(self.faults), band.size), np.nan)
        weights[self.faults == 0] = self.regressor.coef_[:, place] * self.factors[place]
        return weights[targets].T.reshape(band.n_terms, band.width, -1)


def fit_general(
    regressor: Any, inputs: Sequence[Inputs], bands: list[Band], resources: Resources
) -> GeneralSolution:
    """Fit a copy of `regressor` on the whole design, with folds as `groups` if it takes them."""
    count = sum(each.count for each in inputs)
    size = 12 * count * (sum(band.size for band in bands) + inputs[0].response.shape[1])
    if size > resources.budget:
        raise OutOfMemoryError(
            f"{type(regressor).__name__} needs the whole design in memory, about "
            f"{format_size(size)}, but the budget is {format_size(resources.budget)}; raise "
            "`memory`, or use a regressor that streams, such as RidgeCV"
        )
    work = Workspace(progress=resources.progress)
    inputs = with_copies(work, inputs, slow=True, features=False, responses=False)
    recordings, identities = survey_runs(work, inputs, bands, find_repeats=True)
    labels, folds = default_folds(recordings, identities, bands)
    faults = find_faults(recordings)
    # One call of `fit` cannot give each target its own samples.
    faults[(faults == 0) & np.any([each.response.summary.absent for each in recordings], 0)] = 2
    centres, scales, _ = feature_statistics(bands, recordings, fit_intercept=True)
    runs, dtype = np.arange(len(recordings)), np.dtype(np.float32)
    problem = Problem(
        bands,
        recordings,
        runs.tolist(),
        folds,
        Penalties(),
        centres,
        scales,
        dtype,
        Device(),
        False,
    )
    counts = np.array([each.count for each in recordings])
    levels = np.array([each.response.level() for each in recordings])
    offsets = problem.about_baselines(levels, runs, counts) + counts @ levels / count
    factors = problem.column_factors(np.ones(len(bands)))
    X, Y = [], []
    for each, offset in zip(recordings, offsets, strict=True):
        rows = each.design(bands, 0, each.length, Device(), dtype)[each.flags()]
        projected = each.response.nuisance is not None
        rows += -rows.mean(axis=0) if projected else problem.feature_level(each)
        X.append(rows * factors.astype(dtype))
        values = each.response.read(0, each.length, slice(None), np.float64) + offset
        Y.append(values[each.flags()][:, faults == 0])
    options = {}
    if has_fit_parameter(regressor, "groups"):
        cells = np.concatenate(
            [label[r.flags()] for label, r in zip(labels, recordings, strict=True)]
        )
        options["groups"] = (~folds.train).argmax(axis=0)[cells]
    fitted = clone(regressor)
    if not get_tags(fitted).target_tags.multi_output:
        fitted = MultiOutputRegressor(fitted)
    targets = np.concatenate(Y)
    single = targets.shape[1] == 1 and get_tags(fitted).target_tags.single_output
    fitted.fit(np.concatenate(X), targets[:, 0] if single else targets, **options)
    if isinstance(fitted, LinearModel):
        fitted = Linear(np.atleast_2d(fitted.coef_), np.atleast_1d(fitted.intercept_))
    return GeneralSolution(bands, centres, factors, fitted, faults, type(regressor).__name__)
