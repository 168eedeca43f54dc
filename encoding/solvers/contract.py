"""What every regressor is, and what every fit can be asked.

A regressor states its work in `plan_design`, and does it in `fit_design`. All that lies between is
written once, in `driver`. Nothing else in calcarine asks which regressor or fit it has.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.recording import Recording
from encoding.design.survey import FAULTS
from encoding.design.task import Earlier, Task
from encoding.solvers.feedback import Feedback, Measured
from encoding.solvers.noise import CountNoise
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.settings import RegressorSettings, is_ours
from streams.compute.devices import Device
from streams.errors import InputError
from streams.matrices import Indices, Matrix, Values
from streams.sources import BLOCK_BYTES, block_bytes, spans


class Regressor(ABC):
    """The base of every regressor. Subclass it to use your own in an Encoder.

    The arguments of `__init__` are its settings, and must be kept under their own names, as a
    dataclass does. A saved model keeps them.

    Attributes
    ----------
    is_linear : Whether it finds only what a linear measure of the delay can.
    takes_counts : Whether it needs the response as it was recorded, and so uncleaned by default.
    scales_features : Whether it scales columns that come unscaled.
    fits_no_target : Whether `fit_design` is called even if every target has a fault.
    allows_absent : Whether it fits each target only on the runs in which it is `design.present`.
        Otherwise, a target that some run lacks is left unfitted.
    tests_every_target : Whether a run that alone has some target must be cut into several folds.
    reads_maps : Whether it wants a network's maps unprojected, and described in `Band.maps`.
    """

    scales_features = fits_no_target = allows_absent = tests_every_target = reads_maps = False

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def takes_counts(self) -> bool:
        return False

    def settings(self) -> RegressorSettings:
        """Its class and its arguments."""
        values: dict[str, Any] = {}
        kind = type(self)
        # A subclass of ours that fits as ours does is saved as ours, and so loads without its code.
        kind = next((k for k in kind.__mro__ if is_ours(k) and _fits_alike(k, kind)), kind)
        for name, parameter in inspect.signature(kind).parameters.items():
            if not hasattr(self, name):
                raise TypeError(f"{kind.__name__} must keep its argument {name} as self.{name}")
            value = getattr(self, name)
            values |= value if parameter.kind is parameter.VAR_KEYWORD else {name: value}
        return RegressorSettings.of(kind, values)

    def for_targets(self, targets: Indices) -> Self:
        """The regressor for only some of the targets, where a setting has a value for each."""
        return self

    def check_settings(self, n_samples: int) -> None:
        """Refuse settings that cannot be used, before any feature is computed."""
        return

    def delegate(self, task: Task) -> "Regressor":
        """The regressor to which it hands all of a task. As a rule, itself."""
        return self

    def plan_design(self, task: Task) -> Plan:
        """Its steps and their costs. By default one product of X with itself and with Y."""
        shape = task.shape
        width = shape.columns + shape.targets
        step = Step("Fitting", 2.0 * shape.samples * shape.columns * width)
        memory = min(BLOCK_BYTES, 8 * shape.samples * width) + 8 * shape.columns * width
        return Plan.of(task, type(self).__name__, [step], memory)

    @abstractmethod
    def fit_design(self, design: LazyDesign) -> "Fit":
        """Fit, and leave the regressor itself unchanged.

        Steps that go through `design.work.map` get progress, checkpoints and a cluster's workers.
        Most regressors end with `return PredictorFit.of(design, predictor)`.
        """


def _fits_alike(first: Any, second: Any) -> bool:
    return first.fit_design is second.fit_design


class Fit(ABC):
    """A fitted regressor. It says what it can do, and refuses the rest by name.

    For a regressor of your own, subclass `Predictor`, and let `PredictorFit.of` make the Fit.

    Attributes
    ----------
    bands, centres : The design's bands, and each one's mean features.
    faults : For each target, its code in `FAULTS`. One that has a fault predicts NaN.
    solver : How it was fitted, in a word.
    alpha, cv_r2 : Each target's penalty and cross-validated R², or None.
    """

    if TYPE_CHECKING:  # a subclass may hold these as fields

        @property
        def bands(self) -> list[Band]: ...
        @property
        def centres(self) -> list[Values]: ...
        @property
        def faults(self) -> NDArray[np.int8]: ...
        @property
        def solver(self) -> str: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...
        @property
        def alpha(self) -> Values | None: ...
        @property
        def cv_r2(self) -> Values | None: ...
        @property
        def settings(self) -> RegressorSettings | None: ...

    @abstractmethod
    def predict(
        self,
        features: Sequence[Matrix],
        start: int,
        stop: int,
        device: Device,
        columns: Any = slice(None),
        only: Collection[int] | None = None,
        name: str = "X",
    ) -> NDArray[Any]:
        """Samples [start, stop) of the run called `name`, as (samples, `columns` of the targets).

        With `only`, the part that those bands add, if the fit `splits_by_band`.
        """

    def fresh_regressor(self) -> Any:
        """The regressor that made it, unfitted."""
        return (self.settings or self.settings_from_state()).make()

    @abstractmethod
    def settings_from_state(self) -> RegressorSettings:
        """As far as they can be told, for a fit that the first release stored without them."""

    @property
    @abstractmethod
    def units(self) -> list[Values]:
        """For each band, the unit in which each feature was fitted. Zero if it never varied."""

    @property
    def band_weights(self) -> Values:
        """(targets, bands): a band's penalty is `alpha` over this."""
        return np.ones((len(self.faults), len(self.bands)))

    @property
    def fields(self) -> dict[str, Values]:
        """Each target's "field_x", "field_y" and "field_size", if it found them on maps."""
        return {}

    @property
    def offered_alphas(self) -> Values | None:
        """The penalties to choose from, if the user gave them."""
        return None

    @property
    def is_linear(self) -> bool:
        """Whether it has `weights`."""
        return False

    @property
    def splits_by_band(self) -> bool:
        return False

    def weights(self, index: int, targets: Indices, device: Device) -> NDArray[Any]:
        """A band's weights in its features' own units, (terms, features, targets)."""
        raise InputError(f"a {self.solver} has no linear weights; see `model.regressor`")

    @property
    def has_slopes(self) -> bool:
        return self.is_linear

    def slopes(self, targets: Indices, device: Device) -> list[NDArray[Any]]:
        """For each band, the gradient at the mean features, laid out as `weights` are."""
        return [self.weights(index, targets, device) for index in range(len(self.bands))]

    def checked_target(self, target: int | None) -> int:
        """The position of one that was fitted. None stands for the only one."""
        count = len(self.faults)
        if target is None and count > 1:
            raise InputError(f"the fit has {count} targets; say which one")
        if not 0 <= (target := target or 0) < count:
            raise InputError(f"the fit has {count} targets, so there is no target {target}")
        if self.faults[target]:
            raise InputError(f"target {target} was not fitted: it is {FAULTS[self.faults[target]]}")
        return target

    @property
    def has_gradients(self) -> bool:
        return False

    def gradients(self, target: int) -> tuple[Values, Values]:
        """A target's gradients at some training samples, (samples, columns), and a usual step in
        each column, both in the lagged features' own units. An unused column has a step of 0."""
        raise InputError(
            f"this fit ({self.solver}) has learnt no directions; a KernelRidgeCV without `gamma` "
            "does"
        )

    @property
    def degree(self) -> int:
        """Of the polynomial form, or 0 if it has none."""
        return 0

    def polynomial(self, target: int | None = None) -> PolynomialNetwork:
        """A target's fit as a polynomial of the lagged features, in their own units."""
        raise InputError(
            "this is not the fit of a BoostedVolterra or a polynomial KernelRidgeCV; a ridge fit "
            "has `weights()`"
        )

    @property
    def keeps_orders(self) -> bool:
        """Whether `at_order` gives it as it stood at each lower `degree`."""
        return False

    def at_order(self, order: int) -> "Fit":
        raise InputError(f"this fit ({self.solver}) keeps no lower orders; a BoostedVolterra does")

    @property
    def noise(self) -> CountNoise | None:
        """If it predicts expected counts: how counts scatter about them."""
        return None

    @property
    def feedback(self) -> Feedback | None:
        """The filters of past spikes, if it has any. `predict` uses them only `for_run`."""
        return None

    @property
    def noise_with_history(self) -> CountNoise | None:
        """If it has `feedback`: how counts scatter about what it expects with that."""
        return None

    def for_run(self, group: str, measured: Measured | None = None) -> Self:
        """With the baseline of a `group` of runs, and a run's spikes, if it has a use for them."""
        return self

    def simulate(
        self, features: Sequence[Matrix], generator: np.random.Generator, device: Device, name: str
    ) -> tuple[NDArray[Any], dict[int, int]]:
        """Counts, (samples, targets), and the sample at which each runaway target ran away."""
        if (noise := self.noise) is None:
            raise InputError(
                f"this model ({self.solver}) does not predict expected counts, so it cannot draw "
                "spikes; fit a PoissonGLM"
            )
        values = self.predict(features, 0, len(features[0]), device, name=name)
        for span in spans(0, len(values), max(1, block_bytes() // (32 * values.shape[1]))):
            block = values[slice(*span)]
            block[:] = noise.draw(np.nan_to_num(block), generator) + 0 * block
        return values, {}

    @property
    def takes_runs(self) -> bool:
        """Whether it knows its `earlier` runs well enough to take more."""
        return False

    @property
    def earlier(self) -> Earlier:
        """Its runs, for a task that adds more."""
        raise InputError(
            "this model keeps nothing of its runs to add to: only exact ridge, Nyström and "
            "BoostedVolterra fits do, unless saved with updatable=False or, for the last two, by "
            "the first release. Fit again on all the runs; a KernelRidgeCV is a Nyström one if its "
            "`n_centers` are fewer than the samples"
        )

    @property
    def update_note(self) -> str:
        """How it differs from a fresh fit on its runs, if it took some of them later."""
        return ""

    def without_history(self) -> Self:
        """Less all that only `earlier` needs."""
        return self

    def about_zero(self) -> Self:
        """Less its intercept, if it has a separate one."""
        return self

    def with_penalties(self, penalties: Any) -> Self:
        """With the search that a model of the first release stored beside its fit."""
        return self

    @property
    def fitted_state(self) -> Any:
        """What `Model.regressor` shows."""
        raise AttributeError("this model has `alpha` and `weights()`, not `regressor`")

    def remarks(self) -> Iterator[str]:
        """What a user should know of how it went."""
        return iter(())


class PenalisedFit(Fit):
    """A linear fit that minimises ‖y − Xw‖² + α Σ_b ‖scale_b · w_b‖² / γ_b for each target."""

    if TYPE_CHECKING:

        @property
        def alpha(self) -> Values: ...
        @property
        def cv_r2(self) -> Values: ...
        @property
        def scales(self) -> list[Values]: ...
        @property
        def fit_intercept(self) -> bool: ...

    @property
    @abstractmethod
    def training(self) -> tuple[list[Recording], list[Any]] | None:
        """Its runs, if it keeps them, and the cells of their moments if it keeps no samples."""

    @abstractmethod
    def mixed(self, index: int, targets: Indices, mixture: Values, device: Device) -> Values:
        """A band's w, and then α w / γ, for rows of a `mixture` of targets, laid out as weights."""

    @abstractmethod
    def from_cells(self, cells: Sequence[Any], targets: Indices, device: Device) -> Self:
        """Some targets, fitted on some `training` cells alone at the penalties that they have."""
