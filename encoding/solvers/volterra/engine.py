"""A boosted fit from start to finish: what it costs, and its steps."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.design.plan import Plan, Step
from encoding.design.task import Task
from encoding.solvers.volterra.descent import GATHERED, Learner
from encoding.solvers.volterra.ensemble import Boosted, Ensemble
from encoding.solvers.volterra.network import (
    VolterraNetwork,
    batch_bytes,
    monomials,
    sample_operations,
)
from encoding.solvers.volterra.nuisance import Nuisance, most_signals
from encoding.solvers.volterra.resuming import Start, joined
from encoding.solvers.volterra.rounds import Booster, Settings, Target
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
from streams.compute.devices import Array, to_host
from streams.compute.progress import Progress
from streams.compute.threads import core_count, steady_rounding, stop_if_abandoned
from streams.matrices import Matrix
from streams.sources import spans

_BYTES_A_RESPONSE, _BYTES_A_ROW = 44, 16
_HOST_GROUP = 4  # targets on one minibatch: more would overflow the processor's cache
# Of a card's room, for the whitened frames and a group of targets. Of that, for the frames.
_CARD_SHARE, _CARD_FRAMES_SHARE = 0.7, 0.75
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
        self.layout = layout = RowLayout(task.bands, lengths, task.shape.new_samples)
        rows, signals = len(layout), most_signals(each.nuisance for each in task.inputs)
        device, budget = task.resources.device, task.resources.budget

        def group(count: int) -> int:
            """What a thread holds: its targets' series, and a batch in the network."""
            size = rows * (count * _BYTES_A_RESPONSE + _BYTES_A_ROW)
            size += batch_bytes(layout, widths, settings.units, settings.order, count)
            return size + 8 * min(rows, READ_ROWS) * signals + 4 * GATHERED

        shared = rows * (_BYTES_A_ROW + 8 * signals)
        shared += sum(whitening_bytes(band.width, settings.components) for band in task.bands)
        free = max(0, int(_CARD_SHARE * device.room) - shared)
        cut = 4 * rows * sum(whitened_width(band.width, settings.components) for band in task.bands)
        spare = min(int(_CARD_FRAMES_SHARE * free), free - group(1))
        self.card_room = min(4 * rows * task.shape.features, spare) if cut <= spare else 0
        """For the whitened frames, which may turn out to keep their width."""
        # The host's budget has no say, so that it cannot change the arithmetic.
        most = min(_HOST_GROUP, max(1, 2**23 // rows)) if device.is_host else 1
        while most < targets and group(2 * most) <= free - self.card_room:
            most *= 2
        self.together = min(targets, most)
        """Targets in a group."""
        self.on_card = shared + self.card_room + group(self.together)
        self.group = group(self.together if device.is_host else 1)
        self.least = self.group + shared
        self.room = max(0, budget - self.least)
        cores = min(core_count(device), _MOST_THREADS, -(-targets // self.together))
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
    predicted = 0
    if task.earlier.predictor:
        predicted = 4 * rows * shape.targets * settings.order
        steps.insert(0, Step("Predicting", rows * shape.targets * a_sample))
    # Frames may turn out to keep their width, and are held twice while their runs are joined.
    spills = 8 * rows * shape.features + predicted > _FRAMES_SHARE * needs.room
    frames = 4 * rows * sum(widths)
    held = 2 * frames + predicted if not spills else frames * (frames <= _FRAMES_SHARE * needs.room)
    return Plan.of(
        task,
        "boosting",
        steps,
        needs.least + (needs.threads - 1) * needs.group + held,
        method=f"polynomial kernel networks, up to order {settings.order}",
        disk=frames + predicted,
        working=needs.on_card,
        spills=spills,
        seed=settings.seed,
        details={"blocks": f"{needs.together} of the targets at a time"},
    )


def fit(design: LazyDesign, settings: Settings) -> Boosted:
    """From nothing, or on from the task's earlier fit."""
    earlier = design.task.earlier
    if earlier.predictor is None:
        return Boosted(design.bands, _boost(design, settings, None), settings.order)
    ensembles = (each.in_memory(design.work.client is None) for each in earlier.predictor.ensembles)
    known, added = dict(zip(earlier.state.tolist(), ensembles, strict=True)), design.only_added()
    new: dict[int, Ensemble] = {}
    if channels := np.flatnonzero(added.faults == 0).tolist():
        new |= zip(channels, _boost(added, settings, Start.of(design, added, known)), strict=True)
    both = [
        [each[channel] for each in (known, new) if channel in each]
        for channel in np.flatnonzero(design.faults == 0).tolist()
    ]
    return Boosted(design.bands, joined(design, both), earlier.predictor.order)


# A descent would grow any difference in rounding into another fit.
@steady_rounding()
def _boost(design: LazyDesign, settings: Settings, start: Start | None) -> list[Ensemble]:
    """Whiten the frames, and then boost each group of targets as a step."""
    work, generator = design.work, np.random.default_rng(settings.seed)
    role = roles(design, generator)
    step = {"all": (design, settings.components, generator)}
    whitenings = [Whitening(*w) for w in work.map("Finding components", learn_whitenings, step)[0]]
    needs = _Needs(design.task, settings, [each.width for each in whitenings], len(design.level))
    # The plan counted on wide frames being cut.
    replace(design.plan, memory=needs.least, working=needs.on_card).within_budget()
    if work.client is None:  # read from their files once
        whitenings = [each.on(design.resources.device) for each in whitenings]
    frames = whitened_frames(design, whitenings, needs.layout.heights)
    responses = [each.holding([], each.response.values) for each in design.recordings]
    slim = replace(design, recordings=responses, origins=None)
    load = partial(_load, slim, role, frames, settings, needs.room, needs.card_room)
    tally = _Tally(work.progress, settings.order)
    # This process's threads share one learner. A worker loads its own from the files.
    shared = (load, None) if work.client else (load(), tally.within)
    del frames, load
    groups = {
        f"{at.start}-{at.stop}": (at, whitenings, settings, start and start.part(at), *shared)
        for at in starmap(slice, spans(0, len(design.level), needs.together))
    }
    found = replace(work, progress=tally).map("Boosting", _boost_group, groups, needs.threads)
    return [each.in_memory(work.client is None) for group in found for each in group]


def _load(
    design: LazyDesign,
    role: list[NDArray[np.int8]],
    frames: list[list[Matrix]],
    settings: Settings,
    room: int,
    card_room: int,
) -> Learner:
    samples = Samples(design, role, frames, _FRAMES_SHARE * room, card_room)
    _keep_freed_memory(room // 4)
    network = VolterraNetwork(samples, settings.units, settings.order)
    return Learner(network, samples, Nuisance(samples))


@steady_rounding()
def _boost_group(
    which: slice,
    whitenings: list[Whitening],
    settings: Settings,
    start: Start | None,
    source: Learner | Callable[[], Learner],
    report: Callable[[int, int], None] | None,
) -> list[Ensemble]:
    learner = source if isinstance(source, Learner) else source()
    design = learner.samples.design
    with _READING:
        booster = Booster(learner, *learner.samples.responses(which), settings)
    if start is not None:
        start.give_to(booster, whitenings)
    targets = booster.targets
    for _ in booster.boost():
        stop_if_abandoned()
        if report:
            report(which.start, len(targets[0].steps))
    del booster
    pairs = zip(targets, design.level[which], strict=True)
    ensembles = [_ensemble(*pair, learner.network) for pair in pairs]
    if start is not None:
        start.weigh(ensembles, targets, design.level[which])
    for band, whitening in enumerate(whitenings):
        whitened = [each.filters[band] for each in ensembles]
        folded = _folded(np.vstack(whitened), Frames.of(design, band), whitening)
        cuts = np.cumsum(list(map(len, whitened)))[:-1]
        for each, filters in zip(ensembles, np.split(folded, cuts), strict=True):
            each.filters[band] = filters
    return ensembles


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


def _folded(filters: NDArray[np.float32], frames: Frames, whitening: Whitening) -> Array:
    """`filters` on a band's whitened frames, as filters on the design's own columns."""
    design, device = frames.design, frames.design.resources.device
    factors, whitening = frames.to_design, whitening.on(device)
    folded = np.empty((len(filters), len(factors)), design.dtype)
    for first, last in spans(0, len(filters), frames.block):
        folded[first:last] = to_host(whitening.fold(device.put(filters[first:last]))) * factors
    return folded


def _ensemble(target: Target, level: float, network: VolterraNetwork) -> Ensemble:
    """A target's networks in the response's units, still on the whitened frames."""
    orders = len(target.steps)
    steps = np.array([np.pad(each, (0, len(target.networks) - len(each))) for each in target.steps])
    used = np.flatnonzero(steps.any(axis=0))
    outputs = np.zeros((orders, len(used), orders, network.units))
    for place, index in enumerate(used):
        own = target.networks[index]["outputs"]
        powers = target.spread * monomials(len(own)) @ own
        outputs[:, place, : len(own)] = steps[:, index, None, None] * powers
    parts = [network.unfactored(target.networks[index]) for index in used]
    filters: list[Matrix] = [
        np.vstack([np.zeros((0, path.width), np.float32), *(own[band] for own, _ in parts)])
        for band, path in enumerate(network.paths)
    ]
    weights = np.array([own for _, own in parts]) if parts else np.zeros((0, network.units, 0))
    intercepts = level - target.spread * np.array(target.means)
    return Ensemble(filters, weights, outputs, intercepts, np.array(target.scores))
