"""BoostedVolterra: a Volterra series fitted by boosting polynomial kernel networks."""

import threading
from collections.abc import Iterator
from functools import partial
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.task import Task
from encoding.solvers.estimator import Estimator
from encoding.solvers.predictor import PredictorFit
from encoding.solvers.volterra.descent import Learner
from encoding.solvers.volterra.ensemble import Boosted, Ensemble
from encoding.solvers.volterra.network import VolterraNetwork, monomials, step_bytes
from encoding.solvers.volterra.nuisance import Nuisance, most_signals
from encoding.solvers.volterra.rounds import Group, Settings, Target
from encoding.solvers.volterra.samples import READ_ROWS, Samples, roles
from encoding.solvers.volterra.whitening import (
    COMPONENTS,
    Frames,
    Whitening,
    learn_whitening,
    whitening_bytes,
)
from streams.compute.devices import Device, to_host
from streams.compute.memory import OutOfMemoryError, format_size
from streams.compute.threads import core_count, side_by_side, steady_rounding
from streams.errors import InputError
from streams.sources import spans

MOST_ORDER = 8  # higher powers overflow float32 on heavy-tailed stimuli
_BYTES_A_RESPONSE, _BYTES_A_ROW = 40, 32
# Targets on one minibatch. More would overflow the processor's cache, but a GPU wants them.
_HOST_GROUP, _DEVICE_GROUP = 4, 16
_MOST_THREADS = 8  # beyond which they mostly wait for the interpreter


class BoostedVolterra(Estimator):
    """A polynomial of all inputs and their interactions, by stochastic gradient boosting.

    ŷ = h₀ + H₁·x + H₂·(x ⊗ x) + ... up to `order`, held as a sum of small networks of polynomial
    kernel units, so that time and memory grow with the inputs and not with the coefficients. X is
    (samples, features) and y is (samples,) or (samples, targets): NumPy, CuPy, memory-mapped, Zarr
    or Dask. Each target has its own ensemble.

    Parameters
    ----------
    order : int
        From 1 to 8. Every lower order is fitted on the way, and kept.
    n_units : int
        In each network. They share half as many directions of the input.
    learning_rate : float
        The share of each line search's step that is taken.
    subsample : float
        The share of the training samples that each network sees.
    max_rounds : int
        Networks for each order. The stopping set usually ends an order sooner.
    n_components : int or None
        Features more than twice this wide are cut to their leading principal components, if their
        spectrum falls steeply, as that of natural images does. None keeps every direction.
    random_state : int, RandomState or None
    device : {"auto", "cpu", "cuda"}
    memory : str, optional
        A budget such as "4GB". Whitened features that do not fit in it go to the cache folder.

    Attributes
    ----------
    stopping_r2_ : (targets, orders)
        R² on the stopping set, which guided the fit and so is optimistic.
    unfitted_ : dict
        Why each constant or non-finite target was not fitted. Such targets predict NaN.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((500, 2))
    >>> fit = BoostedVolterra(order=2).fit(X, 4 * X[:, 0] * X[:, 1])
    >>> float(fit.volterra_kernel(2)[0, 1].round(1))
    2.0
    """

    scales_features = True

    def __init__(
        self,
        order: int = 2,
        *,
        n_units: int = 32,
        learning_rate: float = 0.9,
        subsample: float = 0.9,
        max_rounds: int = 10,
        n_components: int | None = COMPONENTS,
        random_state: Any = 0,
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> None:
        self.order = order
        self.n_units = n_units
        self.learning_rate = learning_rate
        self.subsample = subsample
        self.max_rounds = max_rounds
        self.n_components = n_components
        self.random_state = random_state
        self.device = device
        self.memory = memory

    def check_settings(self, n_samples: int) -> None:
        limits = {"order": MOST_ORDER, "n_units": 4096, "max_rounds": 10_000}
        if self.n_components is not None:
            limits["n_components"] = 8192
        for name, most in limits.items():
            if (
                not isinstance(value := getattr(self, name), Integral)
                or not 1 <= int(value) <= most
            ):
                raise InputError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
        for name in ("learning_rate", "subsample"):
            if not isinstance(value := getattr(self, name), Real) or not 0 < float(value) <= 1:
                raise InputError(f"{name} must be above 0 and at most 1, not {value!r}")

    @property
    def is_linear(self) -> bool:
        return self.order == 1

    def plan_design(self, task: Task) -> Plan:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        return Plan.of(task, "boosting", [Step("Boosting", np.nan)], 0, seed=seed)

    def _settings(self, seed: int) -> Settings:
        shares = float(self.learning_rate), float(self.subsample)
        return Settings(int(self.order), int(self.n_units), *shares, int(self.max_rounds), seed)

    # A descent would grow any difference in rounding into another fit.
    @steady_rounding()
    def fit_design(self, design: LazyDesign) -> PredictorFit:
        settings, resources = self._settings(design.plan.seed), design.resources
        generator = np.random.default_rng(settings.seed)
        samples = Samples(design, roles(design, generator))
        # From the data's size alone, so that the budget cannot change the arithmetic.
        most = _HOST_GROUP if resources.device.is_host else _DEVICE_GROUP
        together = min(len(design.level), most, max(1, 2**23 // len(samples)))
        self._room(samples, together, [])
        frames = [Frames.of(design, index) for index in range(len(design.bands))]
        whitenings = [learn_whitening(each, self.n_components, generator) for each in frames]
        room = self._room(samples, together, whitenings)
        samples.fill(frames, whitenings, 0.6 * room)
        network = VolterraNetwork(samples, [each.width for each in whitenings], settings.units)
        affordable = 1 + int(0.3 * room) // self._group_bytes(samples, together, whitenings)
        threads = min(core_count(resources.device), _MOST_THREADS, affordable)
        _keep_freed_memory(room // 4)
        ensembles: list[Any] = [None] * len(design.level)
        learner = Learner(network, samples, Nuisance(samples))
        for group in _boosted(learner, settings, together, threads):
            pairs = zip(group.targets, design.level[group.which], strict=True)
            ensembles[group.which] = [_folded(*pair, network, frames, whitenings) for pair in pairs]
        return PredictorFit.of(design, Boosted(design.bands, ensembles, settings.order))

    def _group_bytes(self, samples: Samples, together: int, whitenings: list[Whitening]) -> int:
        """What a thread holds: its targets' series, and a batch on its way through the network."""
        widths = [each.width for each in whitenings]
        size = len(samples) * (together * _BYTES_A_RESPONSE + _BYTES_A_ROW)
        batch = step_bytes(samples, widths, int(self.n_units), int(self.order), together)
        return size + batch + 8 * min(len(samples), READ_ROWS) * most_signals(samples)

    def _room(self, samples: Samples, together: int, whitenings: list[Whitening]) -> int:
        """The bytes of the budget that are left for the whitened frames and for more threads."""
        design = samples.design
        widths, rank = [band.width for band in design.bands], self.n_components
        size = len(samples) * (_BYTES_A_ROW + 4 * most_signals(samples))
        size += self._group_bytes(samples, together, whitenings)
        size += sum(whitening_bytes(width, rank) for width in widths)
        if size > design.resources.budget:
            raise OutOfMemoryError(
                f"boosting {design.shape[0]:,} samples of {sum(widths):,} features needs about "
                f"{format_size(size)}, but the budget is {format_size(design.resources.budget)}; "
                "raise `memory`, or use fewer features"
            )
        return design.resources.budget - size

    @property
    def stopping_r2_(self) -> NDArray[np.float64]:
        check_is_fitted(self)
        solution = self.solution_
        scores = np.full((len(solution.faults), self.order), np.nan)
        if solution.regressor is not None:
            scores = np.full((len(solution.faults), solution.regressor.order), np.nan)
            scores[solution.faults == 0] = [e.stopping_r2 for e in solution.regressor.ensembles]
        return np.asarray(self._shaped(scores))

    def predict(self, X: Any, *, order: int | None = None) -> Any:
        """With `order`, what the fit predicted when it had reached that order."""
        check_is_fitted(self)
        return self._predict_with(
            self.solution_ if order is None else self.solution_.at_order(order), X
        )

    def volterra_kernel(
        self, k: int, about: ArrayLike | None = None, *, target: int | None = None
    ) -> NDArray[np.float64]:
        """The dense symmetric tensor H_k in ŷ = Σ_k H_k · (x − about)^⊗k, in the units of X.

        `about` is zero by default. A fit of several targets needs `target`.
        """
        check_is_fitted(self)
        return self.solution_.polynomial(target).volterra_kernel(k, about)


def _keep_freed_memory(most: int) -> None:
    """Each step frees megabytes that glibc would hand back, and the next would fault in again.

    That more than doubles the time. Once it has freed one large block, glibc keeps that much for
    reuse. The block's pages are never touched.
    """
    np.empty(min(most, 31 * 2**20), np.uint8)


def _boosted(learner: Learner, settings: Settings, together: int, threads: int) -> Iterator[Group]:
    """Each group of targets as it is finished. `threads` groups are at work at a time."""
    design = learner.samples.design
    places = [slice(*span) for span in spans(0, len(design.level), together)]
    waiting = (Group(learner, which, settings) for which in places)
    progress, finished = design.resources.progress, 0
    running: list[Group] = []
    while running := [*running, *islice(waiting, threads - len(running))]:
        vacancy = threading.Event()
        side_by_side([partial(group.advance, vacancy) for group in running])
        if progress:
            done = finished * settings.order + sum(group.orders_done for group in running)
            progress("Boosting", done, len(places) * settings.order)
        finished += sum(group.finished for group in running)
        yield from (group for group in running if group.finished)
        running = [group for group in running if not group.finished]


def _folded(
    target: Target,
    level: float,
    network: VolterraNetwork,
    frames: list[Frames],
    whitenings: list[Whitening],
) -> Ensemble:
    """A target's networks on the design's own columns, in the response's units."""
    orders, device = len(target.steps), network.device
    steps = np.array([np.pad(each, (0, len(target.networks) - len(each))) for each in target.steps])
    used = np.flatnonzero(steps.any(axis=0))
    outputs = np.zeros((orders, len(used), orders, network.units))
    for place, index in enumerate(used):
        own = target.networks[index]["outputs"]
        powers = target.spread * monomials(len(own)) @ own
        outputs[:, place, : len(own)] = steps[:, index, None, None] * powers
    parts = [network.unfactored(target.networks[index]) for index in used]
    filters = []
    for band, (source, whitening) in enumerate(zip(frames, whitenings, strict=True)):
        whitened = np.vstack([np.zeros((0, whitening.width)), *(own[band] for own, _ in parts)])
        folded = to_host(whitening.fold(device.put(whitened, np.float32)))
        scale = source.design.scales[band]
        factors = np.where(np.isfinite(scale), scale, 0) / source.scale
        filters.append((folded * factors).astype(source.design.dtype))
    weights = np.array([own for _, own in parts]) if parts else np.zeros((0, network.units, 0))
    intercepts = level - target.spread * np.array(target.means)
    return Ensemble(filters, weights, outputs, intercepts, np.array(target.scores))
