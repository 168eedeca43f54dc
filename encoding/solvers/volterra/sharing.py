"""Networks that a population's targets share, and finding the targets that need more.

Neighbouring cells are driven by much the same directions of the stimulus. Alone, each must learn
those from its own noisy response, at the cost of a whole descent. Together they fit one network an
order, of which each has only its own outputs. That is done a few times, with another stopping set
each time, and the fits are averaged, so that no sample is lost to training.

Whitening makes every direction as easy to learn, and so forgets that cells tend to follow the
strong and slow ones. Where samples are scarce, the first fit is also made on tempered frames, whose
whitening is mostly undone. The kind that does better on the stopping set is kept.

A scout, a very small network for each target, then looks in what the first fit left. A target in
which it finds more is boosted alone too, and its two fits are mixed as the stopping set favours.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.solvers.volterra.descent import Learner, Networks
from encoding.solvers.volterra.ensemble import Ensemble, Shared
from encoding.solvers.volterra.losses import Loss
from encoding.solvers.volterra.needs import SCOUT_UNITS, Needs, shared_units
from encoding.solvers.volterra.network import Parameters, SharedNetwork, VolterraNetwork
from encoding.solvers.volterra.nuisance import Nuisance
from encoding.solvers.volterra.rounds import Booster, Settings
from encoding.solvers.volterra.samples import roles
from encoding.solvers.volterra.workbench import Workbench, outputs_of, steps_of, unfactored
from streams.compute.devices import HOST, Array, to_host
from streams.compute.threads import steady_rounding, stop_if_abandoned
from streams.compute.work import Workspace
from streams.matrices import Flags, Indices, Values
from streams.sources import spans

T = TypeVar("T")

# Standard errors by which a shared network must match a target, for its whole step or for a part.
_EVIDENCE, _WEAK_EVIDENCE = 2.0, 1.5
_WORTH_FINDING = 0.15
"""What a scout must gain, as a share of what is explained or, if that is less, of what is left."""


class _Together(Booster):
    """Boosts one network an order for all its targets. Each takes its own step along it."""

    def __init__(self, learner: Learner, loss: Loss, settings: Settings, lowest: int) -> None:
        super().__init__(learner, loss, settings)
        self.lowest = lowest
        """The first order that it fits."""
        self.layers: list[Parameters] = []
        """Each order's network, on the host."""

    def _round(self, active: Indices, order: int, number: int) -> Generator[None, None, Flags]:
        if order < self.lowest:
            return np.zeros(len(active), bool)
        every = np.arange(len(self.targets))
        fitted, values, search = yield from self.attempt(every, order, number)
        taken = self.borne_out(search, every, _EVIDENCE) & self.open
        steps = search.steps * taken
        # Descent ends when it suits the population. By then a weak target has fitted much noise,
        # and its whole step would do harm where a part of it helps.
        if (weak := ~taken & self.open & (search.evidence > _WEAK_EVIDENCE)).any():
            shares = self.loss.share_of(self._column(search.steps) * values, self.fit)
            steps = np.where(weak, shares * search.steps, steps)
        self._add(every, fitted, values, steps)
        return taken[active]

    def _grown(self, active: Indices, fresh: Parameters, order: int, anew: bool) -> Networks:
        """From the network of the order below, if that is above 1."""
        outputs = np.zeros((1, order, len(active) * self.settings.units))
        if order > 2:
            fresh = {name: 0.2 * each + self.layers[-1][name] for name, each in fresh.items()}
            outputs[:, :-1] = self.layers[-1]["outputs"]
        start = Networks.of(fresh | {"outputs": outputs}, HOST)
        return Networks(self.device.put(start.values, np.float32), start.shapes)

    def _keep(self, active: Indices, fitted: Networks, steps: Values) -> None:
        self.layers.append(Networks(to_host(fitted.values), fitted.shapes).layers(HOST))
        outputs = np.split(self.layers[-1]["outputs"][0], len(active), axis=1)
        for target, own, step in zip(self.targets, outputs, steps, strict=True):
            target.networks.append({"outputs": own})
            target.own.append(float(step))


class SharedPart(NamedTuple):
    """Shared networks on the whitened frames, and `steps` of (targets, orders, networks)."""

    layers: list[Parameters]
    steps: Values

    def of_targets(self, places: Indices) -> "SharedPart":
        def cut(outputs: Array) -> Array:
            by_target = np.asarray(outputs).reshape(outputs.shape[1], len(self.steps), -1)
            return by_target[:, places].reshape(1, len(by_target), -1)

        layers = [each | {"outputs": cut(each["outputs"])} for each in self.layers]
        return SharedPart(layers, np.asarray(self.steps)[places])

    @staticmethod
    def learner(like: Learner, settings: Settings) -> Learner:
        network = SharedNetwork(like.samples, shared_units(settings), settings.order)
        return Learner(network, like.samples, like.nuisance)

    def series(self, learner: Learner, order: int) -> Array:
        device, samples = learner.device, learner.samples
        total = device.zeros((len(self.steps), len(samples.role)), np.float32)
        for layers, steps in zip(self.layers, self.steps[:, order - 1].T, strict=True):
            if steps.any():
                there = {name: device.put(np.asarray(each)) for name, each in layers.items()}
                values = learner.predict(there, samples.segments)
                total += device.put(steps[:, None], np.float32) * values
        return total


class _JointFit(NamedTuple):
    """One shared fit. `intercepts` and `scores` are (targets, orders)."""

    networks: Shared
    intercepts: Values
    scores: Values
    layers: list[Parameters]
    steps: Values

    @property
    def merit(self) -> float:
        return float(np.nansum(np.asarray(self.scores)[:, -1]))


@dataclass(frozen=True, eq=False)
class JointFits:
    """For each group of targets, its shared fits. The first has the whole fit's stopping set."""

    groups: list[list[_JointFit]]

    @classmethod
    def fit(cls, design: LazyDesign, bench: Workbench, needs: Needs) -> Self:
        count, here = len(design.level), design.work.client is None
        groups = np.array_split(np.arange(count), -(-count // needs.sharing))

        def pairs(stage: str, kinds: list[list[tuple[int, bool]]]) -> list[list[_JointFit]]:
            """Two fits of each group, each with its turn and whether it is tempered."""
            role = {
                turn: roles(design, np.random.default_rng([bench.settings.seed, turn]), turn)
                for turn in {turn for own in kinds for turn, _ in own} - {0}
            }
            steps = {
                f"{at[0]}-{at[-1] + 1}-{turn}-{tempered}": (
                    at,
                    bench,
                    turn,
                    role.get(turn),
                    tempered,
                )
                for at, own in zip(groups, kinds, strict=True)
                for turn, tempered in own
            }
            found = design.work.map(stage, _fit_together, steps, needs.threads)
            fits = [_JointFit(each[0].in_memory(here), *each[1:]) for each in found]
            return [fits[a:b] for a, b in spans(0, len(fits), 2)]

        if not needs.scarce:
            return cls(pairs("Sharing", [[(0, False), (1, False)]] * len(groups)))
        tried = pairs("Choosing a prior", [[(0, False), (0, True)]] * len(groups))
        chosen = [tempered.merit > whitened.merit for whitened, tempered in tried]
        more = pairs("Sharing", [[(1, each), (2, each)] for each in chosen])
        return cls(
            [[own[each], *rest] for own, each, rest in zip(tried, chosen, more, strict=True)]
        )

    def readout(self, which: Indices) -> SharedPart:
        """The first fit of some targets of one group."""
        first = next(each for each, *_ in self.groups if which[0] <= each.networks.targets[-1])
        return SharedPart(first.layers, first.steps).of_targets(which - first.networks.targets[0])

    def screen(self, work: Workspace, bench: Workbench, needs: Needs) -> list[Indices]:
        """In each group, the targets that hold more than the shared networks found."""
        groups = [first.networks.targets for first, *_ in self.groups]
        steps = {
            f"{at[0]}-{at[-1] + 1}": (at, bench, self.readout(at))
            for group in groups
            for at in np.array_split(group, -(-len(group) // needs.screened))
        }
        wanting = np.concatenate(work.map("Screening", _screen_group, steps, needs.threads))
        return [group[wanting[group]] for group in groups]

    def mixed_with(
        self, own: dict[int, tuple[Ensemble, Values]], bands: list[Band], units: int
    ) -> tuple[list[Ensemble], list[Shared]]:
        """The mean of the shared fits, mixed at each order with some targets' `own` ensembles."""
        ensembles, shared = [], []
        for members in self.groups:
            shares = np.full((len(members), members[0].scores.shape[1]), 1 / len(members))
            if shares.shape[1] > 1:  # only the first has a network of order 1
                shares[:, 0] = np.arange(len(members)) == 0
            pairs = list(zip(members, shares, strict=True))
            intercepts = np.sum([np.asarray(each.intercepts) * at for each, at in pairs], axis=0)
            scores, kept = np.asarray(members[0].scores), np.ones(intercepts.shape)
            for row, target in enumerate(members[0].networks.targets.tolist()):
                found = Ensemble.empty(bands, units, intercepts[row], scores[row])
                if target in own:
                    found, trust = own[target]
                    kept[row] = 1 - trust
                    found = replace(
                        found,
                        outputs=found.outputs * trust[:, None, None, None],
                        intercepts=trust * found.intercepts + kept[row] * intercepts[row],
                    )
                ensembles.append(found)
            for member, own_share in pairs:
                outputs = member.networks.outputs * (kept * own_share)[:, :, None, None, None]
                shared.append(replace(member.networks, outputs=outputs))
        return ensembles, [each for each in shared if each.outputs.any()]


def _finished(pausing: Generator[None, None, T]) -> T:
    while True:
        try:
            next(pausing)
        except StopIteration as end:
            return end.value
        stop_if_abandoned()


@steady_rounding()
def _fit_together(
    which: Indices, bench: Workbench, turn: int, role: list[NDArray[np.int8]] | None, tempered: bool
) -> _JointFit:
    settings, usual = bench.settings, SharedPart.learner(bench.learner(), bench.settings)
    gains = [each.tempering() for each in bench.whitenings] if tempered else None
    samples, units = usual.samples.variant(role, gains), shared_units(settings)
    network = SharedNetwork(samples, units, settings.order) if tempered else usual.network
    learner = Learner(network, samples, usual.nuisance if role is None else Nuisance(samples))
    # There is one round, and the other fits do what a subsample and a short step would.
    settings = replace(
        settings, units=units, max_rounds=1, subsample=1, learning_rate=1, seed=settings.seed + turn
    )
    lowest = min(2, settings.order) if turn else 1  # no higher order starts from the first
    booster = _Together(learner, bench.loss(learner, which), settings, lowest)
    for _ in booster.boost():
        stop_if_abandoned()
    targets, layers = booster.targets, booster.layers
    del booster
    if gains is not None:
        layers = [usual.network.from_tempered(each, gains) for each in layers]
    single = [{name: values[0] for name, values in each.items()} for each in layers]
    outputs = np.array([outputs_of(each, np.arange(len(layers)), units) for each in targets])
    networks = Shared(*unfactored(single, usual.network), outputs, which)
    bench.fold(learner, [networks])
    means = np.array([each.spread * np.array(each.means) for each in targets])
    intercepts = bench.levels(learner, which)[:, None] - means
    scores, steps = (
        np.array([each.scores for each in targets]),
        np.array(list(map(steps_of, targets))),
    )
    return _JointFit(networks, intercepts, scores, [] if turn else layers, steps)


@steady_rounding()
def _screen_group(which: Indices, bench: Workbench, readout: SharedPart) -> Flags:
    usual, settings = bench.learner(), replace(bench.settings, units=SCOUT_UNITS, subsample=1)
    network = VolterraNetwork(usual.samples, SCOUT_UNITS, settings.order)
    learner = Learner(network, usual.samples, usual.nuisance)
    booster = Booster(learner, bench.loss(learner, which), settings)
    booster.fit = readout.series(readout.learner(usual, bench.settings), settings.order)
    wanting = np.zeros(len(which), bool)
    # Lines and squares are found from a small start, and higher powers from a large one.
    for order in sorted({min(2, settings.order), settings.order}):
        if len(active := np.flatnonzero(booster.open & ~wanting)):
            search = _finished(booster.attempt(active, order, int(order > 2)))[2]
            known = np.minimum(search.before, booster.loss.total[active] - search.before)
            much = search.before - search.after > _WORTH_FINDING * known
            wanting[active] = much & booster.borne_out(search, active)
    return wanting
