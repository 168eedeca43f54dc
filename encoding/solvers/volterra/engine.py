"""A boosted fit from start to finish: what it costs, and its steps."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.task import Task
from encoding.solvers.volterra.descent import Learner
from encoding.solvers.volterra.ensemble import Boosted, Ensemble
from encoding.solvers.volterra.network import (
    VolterraNetwork,
    batch_bytes,
    monomials,
    sample_operations,
)
from encoding.solvers.volterra.nuisance import Nuisance, most_signals
from encoding.solvers.volterra.rounds import Settings, Target, boost
from encoding.solvers.volterra.samples import BATCH, READ_ROWS, RowLayout, Samples, roles
from encoding.solvers.volterra.whitening import (
    COMPONENTS,
    Frames,
    Whitening,
    learn_whitenings,
    whitened_frames,
    whitened_width,
    whitening_bytes,
)
from streams.compute.devices import Device, to_host
from streams.compute.progress import Progress
from streams.compute.threads import core_count, steady_rounding, stop_if_abandoned
from streams.matrices import Matrix
from streams.sources import spans

_BYTES_A_RESPONSE, _BYTES_A_ROW = 40, 32
# Targets on one minibatch. More would overflow the processor's cache, but a GPU wants them.
_HOST_GROUP, _DEVICE_GROUP = 4, 16
_MOST_THREADS = 8  # beyond which they mostly wait for the interpreter
# Of the budget that one group leaves: for the whitened frames, and for more groups at once.
_FRAMES_SHARE, _THREADS_SHARE = 0.6, 0.3
# Networks for each order, and looks at the stopping set for each network.
_TYPICAL_ROUNDS, _TYPICAL_CHECKS = 3, 15
_BATCH_OVERHEAD = 1e7  # the interpreter's time on a batch, in operations of a matrix product
_READING = Lock()  # a source may allow only one reader


class _Needs:
    """The memory of a fit of so many `targets`, whose whitened frames have these `widths`."""

    def __init__(self, task: Task, settings: Settings, widths: list[int], targets: int) -> None:
        lengths = [len(each.response) for each in task.inputs]
        self.layout = layout = RowLayout(task.bands, lengths, task.shape.samples)
        rows, signals = len(layout), most_signals(each.nuisance for each in task.inputs)
        most = _HOST_GROUP if task.resources.device.is_host else _DEVICE_GROUP
        self.together = min(targets, most, max(1, 2**23 // rows))
        """Targets in a group. The budget has no say, so that it cannot change the arithmetic."""
        self.group = rows * (self.together * _BYTES_A_RESPONSE + _BYTES_A_ROW)
        """What a thread holds: its targets' series, and a batch on its way through the network."""
        self.group += batch_bytes(layout, widths, settings.units, settings.order, self.together)
        self.group += 8 * min(rows, READ_ROWS) * signals
        self.least = self.group + rows * (_BYTES_A_ROW + 4 * signals)
        self.least += sum(whitening_bytes(band.width, settings.components) for band in task.bands)
        self.room = max(0, task.resources.budget - self.least)
        cores = min(core_count(task.resources.device), _MOST_THREADS, -(-targets // self.together))
        self.threads = min(cores, 1 + int(_THREADS_SHARE * self.room) // self.group)


def plan(task: Task, settings: Settings) -> Plan:
    """The stopping set ends each descent, so the operations are those of a typical fit."""
    shape, bands = task.shape, task.bands
    widths = [whitened_width(band.width, settings.components) for band in bands]
    needs = _Needs(task, settings, widths, shape.targets)
    if not needs.room:  # a refusal must name a budget that does even if no frames are cut
        needs = _Needs(task, settings, [band.width for band in bands], shape.targets)
    rows, rank = len(needs.layout), settings.components or COMPONENTS
    projecting = sum(2.0 * band.width * whitened_width(band.width, rank) for band in bands)
    batches = (
        min(settings.max_rounds, _TYPICAL_ROUNDS) * _TYPICAL_CHECKS * max(30, rows / BATCH / 2)
    )
    orders = range(1, settings.order + 1)
    a_sample = sum(sample_operations(bands, widths, settings.units, order) for order in orders)
    a_target = min(BATCH, rows) * a_sample + settings.order * _BATCH_OVERHEAD / needs.together
    steps = [
        Step("Finding components", 4 * min(rows, 2**14) * projecting),
        Step("Whitening", rows * projecting),
        Step("Boosting", shape.targets * batches * a_target),
    ]
    # Frames may turn out to keep their width, and are held twice while their runs are joined.
    spills = 8 * rows * shape.features > _FRAMES_SHARE * needs.room
    frames = 4 * rows * sum(widths)
    held = 2 * frames if not spills else frames * (frames <= _FRAMES_SHARE * needs.room)
    return Plan.of(
        task,
        "boosting",
        steps,
        needs.least + (needs.threads - 1) * needs.group + held,
        method=f"polynomial kernel networks, up to order {settings.order}",
        disk=frames,
        spills=spills,
        seed=settings.seed,
        details={"blocks": f"{needs.together} of the targets at a time"},
    )


# A descent would grow any difference in rounding into another fit.
@steady_rounding()
def fit(design: LazyDesign, settings: Settings) -> Boosted:
    """Whiten the frames, and then boost each group of targets as a step."""
    work, generator = design.work, np.random.default_rng(settings.seed)
    role = roles(design, generator)
    step = {"all": (design, settings.components, generator)}
    whitenings = [Whitening(*w) for w in work.map("Finding components", learn_whitenings, step)[0]]
    needs = _Needs(design.task, settings, [each.width for each in whitenings], len(design.level))
    # The plan counted on wide frames being cut.
    replace(design.plan, memory=needs.least).within_budget()
    if work.client is None:  # read from their files once
        whitenings = [each.on(Device()) for each in whitenings]
    frames = whitened_frames(design, whitenings, needs.layout.heights)
    responses = [each.holding([], each.response.values) for each in design.recordings]
    slim = replace(design, recordings=responses, origins=None)
    load = partial(_load, slim, role, frames, settings.units, needs.room)
    tally = _Tally(work.progress, settings.order)
    # This process's threads share one learner. A worker loads its own from the files.
    shared = (load, None) if work.client else (load(), tally.within)
    del frames, load
    groups = {
        f"{first}-{last}": (slice(first, last), whitenings, settings, *shared)
        for first, last in spans(0, len(design.level), needs.together)
    }
    found = replace(work, progress=tally).map("Boosting", _boost_group, groups, needs.threads)
    ensembles = [each.in_memory() for group in found for each in group]
    return Boosted(design.bands, ensembles, settings.order)


def _load(
    design: LazyDesign,
    role: list[NDArray[np.int8]],
    frames: list[list[Matrix]],
    units: int,
    room: int,
) -> Learner:
    samples = Samples(design, role, frames, _FRAMES_SHARE * room)
    _keep_freed_memory(room // 4)
    return Learner(VolterraNetwork(samples, units), samples, Nuisance(samples))


@steady_rounding()
def _boost_group(
    which: slice,
    whitenings: list[Whitening],
    settings: Settings,
    source: Learner | Callable[[], Learner],
    report: Callable[[int, int], None] | None,
) -> list[Ensemble]:
    learner = source if isinstance(source, Learner) else source()
    samples, design, targets = learner.samples, learner.samples.design, []
    with _READING:
        for values, observed in zip(*samples.responses(which), strict=True):
            spread = float(values[observed].std()) or 1.0
            response = (values / spread).astype(np.float32)
            targets.append(Target(response, spread, observed, samples, learner.nuisance))
    del values  # a view that keeps the whole group's float64
    for _ in boost(learner, targets, settings):
        stop_if_abandoned()
        if report:
            report(which.start, len(targets[0].steps))
    frames = [Frames.of(design, index) for index in range(len(design.bands))]
    whitenings = [each.on(design.resources.device) for each in whitenings]
    pairs = zip(targets, design.level[which], strict=True)
    return [_folded(*pair, learner.network, frames, whitenings) for pair in pairs]


class _Tally:
    """Progress in orders, as a whole group can take minutes. Any thread may report."""

    def __init__(self, progress: Progress | None, orders: int) -> None:
        self.progress, self.orders, self.lock = progress, orders, Lock()
        self.running: dict[int, int] = {}
        self.resumed = self.done = self.total = 0
        self.reported = -np.inf

    def __call__(self, stage: str, done: int, total: int) -> None:
        self.resumed = self.resumed if self.total else done
        self.done, self.total = done, total
        self._report()

    def within(self, group: int, orders_done: int) -> None:
        if self.running.get(group, 0) < orders_done or time.monotonic() > self.reported + 1:
            self._report({group: orders_done})

    def _report(self, news: dict[int, int] | None = None) -> None:
        with self.lock:
            self.running |= news or {}
            self.reported = time.monotonic()
            # A group's last order counts once its result is stored.
            count = self.resumed * (self.orders - 1) + sum(self.running.values()) + self.done
            if self.progress:
                whole = self.done * self.orders
                self.progress("Boosting", max(count, whole), self.total * self.orders)


def _keep_freed_memory(most: int) -> None:
    """Each batch frees megabytes that glibc would hand back, and the next would fault in again.

    That more than doubles the time. Once it has freed one large block, glibc keeps that much for
    reuse. The block's pages are never touched.
    """
    np.empty(min(most, 31 * 2**20), np.uint8)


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
