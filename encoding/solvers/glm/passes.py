"""Passes over the samples, for many units and folds at once.

Weights are (units, folds, weights), on the host. All units share the design's X, so a pass is two
matrix products a part: one for the drives η = b + Xw + history, and one for the gradients. Only
sums come back from the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.family import Family
from encoding.solvers.glm.samples import CountPart, CountSamples, by_unit
from encoding.solvers.glm.settings import WeightLayout
from encoding.solvers.noise import CountNoise
from streams.compute.devices import Array, rows_of, to_host
from streams.matrices import Flags, Indices, Values

_OVERFLOW: dict[str, Any] = {"over": "ignore", "invalid": "ignore"}


@dataclass(frozen=True, eq=False)
class Passes:
    """For the weights of a `layout`. `units` are rising places in the batch, and `folds` flags of
    shape (roles, folds) that say which samples each fold takes."""

    samples: CountSamples
    layout: WeightLayout
    family: Family
    dispersion: Values

    def gradient(self, weights: Values, units: Indices, folds: Flags) -> tuple[Values, Values]:
        """The loss, (units, folds), and its gradient. Neither is finite if the loss overflows."""
        layout, xp, sums = self.layout, self.samples.device.xp, _Sums(self.samples, folds)
        with np.errstate(**_OVERFLOW):
            for part, drive, dispersion in self._drives(weights, units, folds):
                loss, slope = (
                    _observed(each, part, xp)
                    for each in self.family.loss(drive, part.counts, dispersion, xp)
                )
                sums.add("loss", part.role, xp.sum(loss, axis=2))
                sums.add_by_group("baselines", part, xp.sum(slope, axis=2))
                shared = xp.reshape(slope, (-1, slope.shape[2])) @ part.rows
                sums.add("shared", part.role, xp.reshape(shared, (*slope.shape[:2], -1)))
                if part.history is not None:
                    sums.add("history", part.role, slope @ part.history.mT)
            gradient = np.zeros_like(weights)
            for name in ("baselines", "shared", "history"):
                sums.collect(name, gradient[..., getattr(layout, name)])
            return sums.collect("loss", np.zeros(weights.shape[:2])), gradient

    def held_out(self, weights: Values, units: Indices) -> Values:
        """The loss, its slope and curvature along the baseline, and the squared error.

        They are of each fold's test samples, as (4, units, folds, baselines).
        """
        folds, family, xp = self.samples.roles.test, self.family, self.samples.device.xp
        sums, found = (
            _Sums(self.samples, folds),
            np.zeros((4, *weights.shape[:2], self.layout.n_baselines)),
        )
        with np.errstate(**_OVERFLOW):
            for part, drive, dispersion in self._drives(weights, units, folds):
                terms = (
                    *family.loss(drive, part.counts, dispersion, xp),
                    family.curvature(drive, dispersion, xp),
                    (family.expected(drive, xp) - part.counts) ** 2,
                )
                for index, term in enumerate(terms):
                    sums.add_by_group(index, part, xp.sum(_observed(term, part, xp), axis=2))
            for index, total in enumerate(found):
                sums.collect(index, total)
        return found

    def hessians(self, weights: Values, units: Indices, wanted: float = np.inf) -> NDArray[Any]:
        """Xᵀ diag(curvature) X of all samples, (units, weights, weights), at one fold's `weights`.

        It is estimated from about `wanted` samples a unit. Most are drawn in proportion to their
        curvature, which lies where a unit fires, and the rest evenly.
        """
        samples, layout, device = self.samples, self.layout, self.samples.device
        xp, generator = device.xp, np.random.default_rng(0)
        number, spikes = (each.sum(axis=(0, 2))[units] for each in (samples.number, samples.spikes))
        usual = self.family.curvature(
            self.family.drive_for(spikes / number), self.dispersion[units]
        )
        width = layout.size - layout.n_baselines
        products = [device.zeros((width, width), samples.dtype) for _ in units]
        hessians = np.zeros((len(units), layout.size, layout.size), samples.dtype)
        for part, drive, dispersion in self._drives(weights, units, samples.roles.everything):
            curvature = _observed(self.family.curvature(drive, dispersion, xp), part, xp)
            curvature = to_host(curvature)[:, 0]
            chance = np.minimum(
                (0.25 + 0.75 * curvature / usual[:, None]) * (wanted / number[:, None]), 1
            )
            drawn, edges = generator.random(curvature.shape[1]) < chance, []
            for index, flags in enumerate(drawn):
                picks = np.flatnonzero(flags)
                roots = device.put(
                    np.sqrt(curvature[index, picks] / chance[index, picks]), samples.dtype
                )
                rows = part.rows
                if part.history is None:
                    rows = rows_of(rows, picks, device) * roots[:, None]
                else:
                    both = [
                        rows_of(each, picks, device) for each in (rows, part.history[index, ...].T)
                    ]
                    rows = xp.concat(both, axis=1)
                    rows *= roots[:, None]
                products[index] += rows.T @ rows
                edges.append(roots @ rows)
            hessians[:, part.group, layout.n_baselines :] += to_host(xp.stack(edges))
            hessians[:, part.group, part.group] += np.sum(drawn * curvature / chance, axis=1)
        rest = slice(layout.n_baselines, None)
        for hessian, product in zip(hessians, products, strict=True):
            hessian[rest, rest] = to_host(product)
            hessian[rest, layout.baselines] = hessian[layout.baselines, rest].T
        return hessians

    def scatter(self, weights: Values, tested: Flags, block: int) -> Values:
        """How many times more the evidence for a connection varies than the noise says it would.

        The evidence is the loss's slope along a source's filter, in the fit without that filter.
        It is summed in sliding windows of `block` samples, so two bursts that meet are one event.
        `tested` and the result are (units, sources), and the result is 0 for the other pairs.
        """
        samples, layout, device = self.samples, self.layout, self.samples.device
        xp, found = device.xp, np.zeros((2, *tested.shape))
        filters = weights[:, 0, layout.coupling].reshape(len(tested), -1, tested.shape[1])
        pairs = [
            (unit, own, device.put(filters[unit][:, own].T[:, None], samples.dtype))
            for unit, flags in enumerate(tested)
            if len(own := np.flatnonzero(flags))
        ]
        units = np.arange(samples.n_units)
        for part, drive, dispersion in self._drives(weights, units, samples.roles.everything):
            slope = _observed(self.family.loss(drive, part.counts, dispersion, xp)[1], part, xp)
            curvature = _observed(self.family.curvature(drive, dispersion, xp), part, xp)
            length = part.rows.shape[0]
            past = xp.reshape(part.rows[:, layout.n_stimulus :], (length, *filters.shape[1:]))
            past = by_unit(past, device)
            for unit, own, kernels in pairs:
                added = (kernels @ xp.take(past, device.put(own), axis=0))[:, 0, :]
                expected = added * added * curvature[unit, ...]
                evidence = to_host(expected - added * slope[unit, ...])
                totals = np.pad(evidence, ((0, 0), (block, block))).cumsum(axis=1, dtype=float)
                sums = totals[:, block:] - totals[:, :-block]
                found[0, unit, own] += np.vecdot(sums, sums) / block
                found[1, unit, own] += to_host(xp.sum(expected, axis=1))
        return np.asarray(found[0] / np.maximum(found[1], 1e-30))

    def by_dispersion(self, weights: Values, candidates: Values) -> Values:
        """The negative binomial's log-likelihood at `candidates`, which are (units, candidates).

        What does not depend on the dispersion is left out.
        """
        samples, device, xp = self.samples, self.samples.device, self.samples.device.xp
        units, each_phi = np.arange(samples.n_units), device.put(candidates, samples.dtype)
        totals, tallies = device.zeros(candidates.shape, np.float64), np.zeros(candidates.shape)
        for part, drive, _ in self._drives(weights, units, samples.roles.everything):
            mean = _observed(self.family.expected(drive, xp), part, xp)[:, 0, :]
            for index in range(candidates.shape[1]):
                phi = each_phi[:, index : index + 1]
                cost = (part.counts[:, 0, :] + 1 / phi) * xp.log1p(phi * mean)
                totals[:, index] -= xp.sum(cost, axis=1, dtype=xp.float64)
            counts = to_host(part.counts)[:, 0]
            owners, places = np.nonzero(counts > 1)
            keys = counts[owners, places].astype(np.int64) * len(units) + owners
            keys, times = np.unique(keys, return_counts=True)
            values, owners = np.divmod(keys, len(units))
            noise = CountNoise("negative_binomial", candidates[owners])
            terms = noise.constant(
                np.broadcast_to(values[:, None], (len(keys), candidates.shape[1]))
            )
            np.add.at(tallies, owners, terms * times[:, None])
        return to_host(totals) + tallies

    def _drives(
        self, weights: Values, units: Indices, folds: Flags
    ) -> Iterator[tuple[CountPart, Array, Array]]:
        """Each part, for `units`, with the drives of the folds that take it, and each φ."""
        samples, layout, device = self.samples, self.layout, self.samples.device
        xp, chosen = device.xp, None if len(units) == samples.n_units else device.put(units)
        dispersion = device.put(self.dispersion[units, None, None], samples.dtype)
        by_role = {
            role: [
                device.put(np.ascontiguousarray(weights[:, taking, place], samples.dtype))
                for place in (layout.baselines, layout.shared, layout.history)
            ]
            for role, taking in enumerate(folds)
            if taking.any()
        }

        def of_units(values: Array | None) -> Any:
            return values if values is None or chosen is None else xp.take(values, chosen, axis=0)

        for whole in samples:
            if whole.role not in by_role:
                continue
            part = replace(
                whole,
                rows=whole.rows[:, : layout.n_shared],
                counts=of_units(whole.counts),
                observed=of_units(whole.observed),
                history=of_units(whole.history) if layout.n_history else None,
            )
            baselines, shared, history = by_role[part.role]
            drive = xp.reshape(shared, (-1, layout.n_shared)) @ part.rows.T
            drive = xp.reshape(drive, (*shared.shape[:2], -1))
            drive += baselines[..., part.group : part.group + 1]
            if part.history is not None:
                drive += history @ part.history
            yield part, drive, dispersion


def _observed(values: Array, part: CountPart, xp: Any) -> Array:
    return values if part.observed is None else xp.where(part.observed, values, 0.0)


class _Sums:
    """Sums in float64 that stay on the device, apart for each role, as roles differ in folds."""

    def __init__(self, samples: CountSamples, folds: Flags) -> None:
        self.device, self.groups, self.folds = samples.device, samples.layout.n_baselines, folds
        self.sums: dict[tuple[Any, int], Array] = {}

    def add(self, name: Any, role: int, values: Array) -> None:
        total = self._total(name, role, values.shape)
        total += values

    def add_by_group(self, name: Any, part: CountPart, values: Array) -> None:
        self._total(name, part.role, (*values.shape, self.groups))[..., part.group] += values

    def _total(self, name: Any, role: int, shape: tuple[int, ...]) -> Array:
        if (name, role) not in self.sums:
            self.sums[name, role] = self.device.zeros(shape, np.float64)
        return self.sums[name, role]

    def collect(self, name: Any, total: Values) -> Values:
        """`total`, which is (units, folds, ...), with these sums added."""
        for (kind, role), values in self.sums.items():
            if kind == name:
                total[:, self.folds[role]] += to_host(values)
        return total
