"""A boosted fit from start to finish."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.solvers.volterra.descent import Learner
from encoding.solvers.volterra.ensemble import Boosted, Ensemble, Shared
from encoding.solvers.volterra.needs import FRAMES_SHARE, Needs
from encoding.solvers.volterra.network import VolterraNetwork
from encoding.solvers.volterra.nuisance import Nuisance
from encoding.solvers.volterra.poisson import AT_REST
from encoding.solvers.volterra.resuming import Start, joined
from encoding.solvers.volterra.rounds import Booster, Settings
from encoding.solvers.volterra.samples import Samples, roles
from encoding.solvers.volterra.sharing import JointFits, SharedPart
from encoding.solvers.volterra.tally import Tally
from encoding.solvers.volterra.whitening import Whitening, learn_whitenings, whitened_frames
from encoding.solvers.volterra.workbench import Workbench, ensemble_of
from streams.compute.threads import steady_rounding, stop_if_abandoned
from streams.matrices import Indices, Matrix, Values
from streams.sources import spans


def fit(design: LazyDesign, settings: Settings) -> Boosted:
    """From nothing, or on from the task's earlier fit."""
    earlier, units = design.task.earlier, design.level / AT_REST if settings.poisson else None
    if earlier.predictor is None:
        return _boost(design, settings, units, None)
    channels, added = np.flatnonzero(design.faults == 0), design.only_added()
    old = earlier.predictor.in_memory(design.work.client is None).on(earlier.state, channels, units)
    ensembles = [[each] for each in old.ensembles]
    if len(places := np.flatnonzero(added.faults[channels] == 0)):
        start = Start.of(design, added, some := old.of_targets(places), earlier.state)
        new = _boost(added, settings, some.count_units, start)
        for place, each in zip(places, new.ensembles, strict=True):
            ensembles[place].append(each)
    return replace(old, ensembles=joined(design, ensembles))


# A descent would grow any difference in rounding into another fit.
@steady_rounding()
def _boost(
    design: LazyDesign, settings: Settings, count_units: Values | None, start: Start | None
) -> Boosted:
    """Whiten the frames, fit what the targets share, and boost each group of the rest as a step."""
    work, generator = design.work, np.random.default_rng(settings.seed)
    role = roles(design, generator)
    step = {"all": (design, settings.components, generator)}
    whitenings = [Whitening(*w) for w in work.map("Finding components", learn_whitenings, step)[0]]
    needs = Needs(design.task, settings, [each.width for each in whitenings], len(design.level))
    # The plan counted on wide frames being cut.
    replace(design.plan, memory=needs.least, working=needs.on_card).within_budget()
    if work.client is None:  # read from their files once
        whitenings = [each.on(design.resources.device) for each in whitenings]
    frames = whitened_frames(design, whitenings, needs.layout.heights)
    responses = [each.holding([], each.response.values) for each in design.recordings]
    slim = replace(design, recordings=responses, origins=None)
    load = partial(_load, slim, role, frames, settings, needs.room, needs.card_room)
    bench = Workbench(load if work.client else load(), whitenings, settings, count_units)
    del frames, load
    sharing = JointFits.fit(design, bench, needs) if needs.sharing else None
    alone = sharing.screen(work, bench, needs) if sharing else [np.arange(len(design.level))]
    parts = [each[a:b] for each in alone for a, b in spans(0, len(each), needs.together)]
    tally = Tally(work.progress, settings.order)
    report = None if work.client else tally.within
    groups = {
        f"{at[0]}-{at[-1] + 1}": (
            at,
            bench,
            start and start.part(slice(int(at[0]), int(at[-1]) + 1)),
            sharing and sharing.readout(at),
            report,
        )
        for at in parts
    }
    found = replace(work, progress=tally).map("Boosting", _boost_group, groups, needs.threads)
    own = {
        int(target): (each.in_memory(work.client is None), np.asarray(trust))
        for at, group in zip(parts, found, strict=True)
        for target, (each, trust) in zip(at, group, strict=True)
    }
    ensembles = [each for each, _ in own.values()]
    shared: list[Shared] = []
    if sharing:
        ensembles, shared = sharing.mixed_with(own, design.bands, settings.units)
    return Boosted(design.bands, ensembles, settings.order, shared, count_units)


def _load(
    design: LazyDesign,
    role: list[NDArray[np.int8]],
    frames: list[list[Matrix]],
    settings: Settings,
    room: int,
    card_room: int,
) -> Learner:
    samples = Samples(design, role, frames, FRAMES_SHARE * room, card_room)
    _keep_freed_memory(room // 4)
    network = VolterraNetwork(samples, settings.units, settings.order)
    return Learner(network, samples, Nuisance(samples))


@steady_rounding()
def _boost_group(
    which: Indices,
    bench: Workbench,
    start: Start | None,
    readout: SharedPart | None,
    report: Callable[[int, int], None] | None,
) -> list[tuple[Ensemble, Values]]:
    """Each target's own ensemble, and how far to trust it against the shared `readout`."""
    learner = bench.learner()
    booster = Booster(learner, bench.loss(learner, which), bench.settings)
    if start is not None:
        start.give_to(booster, bench.whitenings)
    if readout is not None:
        booster.rival = partial(readout.series, readout.learner(learner, bench.settings))
    targets, levels = booster.targets, bench.levels(learner, which)
    for _ in booster.boost():
        stop_if_abandoned()
        if report:
            report(int(which[0]), len(targets[0].steps))
    del booster
    ensembles = [ensemble_of(*pair, learner.network) for pair in zip(targets, levels, strict=True)]
    if start is not None:
        start.weigh(ensembles, targets, levels)
    bench.fold(learner, ensembles)
    return [(each, np.array(own.trust)) for each, own in zip(ensembles, targets, strict=True)]


def _keep_freed_memory(most: int) -> None:
    """Each batch frees megabytes that glibc would hand back, and the next would fault in again.

    That more than doubles the time. Once it has freed one large block, glibc keeps that much for
    reuse. The block's pages are never touched.
    """
    np.empty(min(most, 31 * 2**20), np.uint8)
