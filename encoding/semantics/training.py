"""What a model was trained on: its stimulus's scatter, and refits on separate stretches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import band_slices
from encoding.design.recipe import as_runs
from encoding.design.recording import Inputs, Recording
from encoding.design.resources import Resources
from encoding.design.survey import survey_runs
from encoding.design.task import Task
from encoding.holdout.record import RunRecord
from encoding.holdout.recordings import first_seen
from encoding.semantics.subjects import Subject
from encoding.solvers.contract import Fit
from encoding.solvers.driver import fit_task, regressor_of
from streams.channels import Columns
from streams.compute.devices import Array, Device, to_host
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.matrices import Indices, Values
from streams.run import Run
from streams.sources import BLOCK_BYTES, spans

Mixing = Callable[[list[Array], Device], Array]
"""A linear function from a band's terms, each (samples, features), to (samples, columns)."""

_STRETCHES = 4
_GAP = 10
"""Samples left out where a run is cut, because noise outlasts a sample."""


@dataclass(frozen=True, eq=False)
class TrainingData:
    """A subject's training data, as samples in `recordings` or as moments in `cells`.

    Its design is built `block_bytes` at a time.
    """

    subject: Subject
    recordings: list[Recording]
    cells: list[Any]
    block_bytes: int = BLOCK_BYTES

    @classmethod
    def kept(cls, subject: Subject) -> Self | None:
        """What the model itself holds, if anything."""
        kept = subject.solution.training
        return kept and cls(subject, *kept)

    @classmethod
    def of(cls, subject: Subject, runs: Run | Sequence[Run], device: Device) -> Self:
        runs, records = as_runs(runs), subject.model.runs
        if len(runs) != len(records) or not all(map(_is_run, records, runs)):
            raise InputError(
                f"`runs` are not those that {subject.name} was fitted on, which were "
                f"{len(records)} with {sum(each.samples for each in records):,} "
                "samples; pass its training runs, in the same order"
            )
        inputs = subject.model.design.inputs(runs, device)
        surveyed, _ = survey_runs(Workspace(), inputs, subject.solution.bands, find_repeats=False)
        return cls(subject, surveyed, [])

    def spread(self) -> Values:
        """Each channel's standard deviation, after cleaning."""
        cleaned = [each.response for each in self.recordings]
        variance = [np.nan_to_num(each.summary.variance) * each.scale() ** 2 for each in cleaned]
        levels = np.array([each.level() for each in cleaned])
        counts = np.array([each.summary.count * ~each.summary.absent for each in cleaned])
        groups = np.array([each.group for each in self.recordings])
        for group in np.unique(groups):
            among = counts[groups == group]
            mean = (among * levels[groups == group]).sum(axis=0) / np.maximum(among.sum(axis=0), 1)
            levels[groups == group] -= mean
        power = (counts * (variance + levels**2)).sum(axis=0)
        return np.asarray(np.sqrt(power / np.maximum(counts.sum(axis=0), 1)))

    def scatter(self, mixing: Mixing, device: Device, every_band: bool = False) -> Values:
        """ZᵀZ for Z = `mixing` of the band's terms, cleaned and centred as the fit had them."""
        solution, index, host = self.subject.solution, self.subject.index, Device()
        which = slice(None) if every_band else slice(index, index + 1)
        bands, places = solution.bands[which], band_slices(solution.bands)[which]
        cuts = np.cumsum([0, *(band.width for band in bands for _ in range(band.n_terms))]).tolist()

        def mixed(rows: Array, device: Device) -> Array:
            return mixing([rows[:, first:last] for first, last in pairwise(cuts)], device)

        def level(run: Recording) -> Values:
            triples = zip(bands, run.feature_means[which], solution.centres[which], strict=True)
            return np.concatenate([band.steady(mean - centre) for band, mean, centre in triples])

        total: Any = 0.0
        pieces: list[tuple[Recording, int, Values]] = []  # each with its count and its mean
        place = slice(places[0].start, places[-1].stop)
        for moments in (cell.moments for cell in self.cells):
            assert moments.gram is not None
            gram = np.asarray(moments.gram[place, place], np.float64)
            total = total + mixed(mixed(gram, host).T, host)
            means = mixed(np.asarray(moments.means)[:, place], host)
            runs = [self.recordings[run] for run in moments.runs]
            pieces += zip(runs, moments.counts, means, strict=True)
        for each, rows in self._samples(which, device) if not self.cells else ():
            columns = mixed(rows, device)
            mean = device.xp.mean(columns, axis=0)
            columns = columns - mean
            total = total + to_host(columns.T @ columns).astype(np.float64)
            pieces.append((each, rows.shape[0], to_host(mean)))
        levels = [level(run) for run, *_ in pieces]
        means = np.array([mean for *_, mean in pieces]) + mixed(np.array(levels), host)
        counts, groups = np.array([p[1] for p in pieces]), np.array([p[0].group for p in pieces])
        for among in (groups == group for group in np.unique(groups) if solution.fit_intercept):
            means[among] -= counts[among] @ means[among] / counts[among].sum()
        return np.asarray(total + (means.T * counts) @ means)

    def _samples(self, which: slice, device: Device) -> Iterator[tuple[Recording, Array]]:
        solution = self.subject.solution
        bands = solution.bands[which]
        size = sum(band.size for band in bands)
        for each in self.recordings:
            alone = replace(
                each, features=each.features[which], feature_summaries=each.feature_summaries[which]
            )
            whole = each.response.nuisance is not None  # its projection needs the whole run
            step = each.length if whole else max(1024, self.block_bytes // (4 * size))
            for first, last in spans(0, each.length, step):
                if len(valid := np.flatnonzero(each.flags()[first:last])):
                    rows = alone.design(bands, first, last, device, solution.dtype)
                    yield each, device.xp.take(rows, device.put(valid), axis=0)

    def stretches(self) -> list[Self]:
        """Parts of the data whose noise is independent: whole runs, if there are enough."""
        if self.cells:
            labels = np.unique([cell.label for cell in self.cells])
            parts = np.array_split(labels, min(_STRETCHES, len(labels)))
            if len(parts) < 2:
                raise nothing_kept(self.subject, "separate stretches")
            return [replace(self, cells=[c for c in self.cells if c.label in p]) for p in parts]
        edges = np.cumsum([0, *(each.length for each in self.recordings)])
        cuts = np.linspace(0, edges[-1], _STRETCHES + 1).round().astype(int)
        if len(self.recordings) >= _STRETCHES:
            cuts = edges[np.linspace(0, len(self.recordings), _STRETCHES + 1).round().astype(int)]
        found = []
        for start, stop in pairwise(cuts):
            first, inside = start + _GAP * (start not in edges), []
            for each, offset in zip(self.recordings, edges, strict=False):
                time = offset + np.arange(each.length)
                if (valid := each.flags() & (time >= first) & (time < stop)).any():
                    inside.append(replace(each, valid=valid))
            if sum(each.flags().sum() for each in inside) < _GAP:
                raise InputError(
                    f"{self.subject.name} has too few samples to be cut into {_STRETCHES} "
                    "stretches; test a group of subjects, or fit more data"
                )
            found.append(replace(self, recordings=inside))
        return found

    def refitted(self, channels: Indices, resources: Resources) -> Subject:
        """The subject with a model of only `channels`, fitted on these data alone."""
        model = self.subject.model
        if self.cells:
            solution: Fit = self.subject.solution.from_cells(self.cells, channels, resources.device)
        else:
            solution = self._from_samples(channels, resources)
        design = replace(model.design, channels=Columns(len(channels), {}))
        return replace(self.subject, model=replace(model, design=design, solution=solution))

    def _from_samples(self, channels: Indices, resources: Resources) -> Fit:
        solution, inputs = self.subject.solution, []
        if self.recordings[0].response.values is None:
            raise nothing_kept(self.subject, "responses")
        for each in self.recordings:
            # The responses are clean already, and a basis of drifts fits only its whole run.
            whole = each.flags().sum() == each.count and each.response.nuisance is not None
            nuisance = np.asarray(each.response.nuisance) if whole else None
            response = _cleaned(each, channels)
            inputs.append(
                Inputs(each.name, each.features, response, each.group, each.valid, nuisance)
            )
        regressor = regressor_of(solution).for_targets(channels)
        return fit_task(regressor, Task(inputs, solution.bands, resources))


def times(term: Array, values: Values, device: Device) -> Array:
    """The product of a term on the device and values on the host, for a `Mixing`."""
    return term @ device.xp.astype(device.put(values), term.dtype)


def _is_run(record: RunRecord, run: Run) -> bool:
    """Test runs, and other subjects' runs, are often of the same length."""
    same = not record.stretches or first_seen([run], record.stretches) is not None
    return same and record.samples == len(run.response)


def _cleaned(recording: Recording, channels: Indices) -> NDArray[np.float32]:
    response = recording.response
    step = max(1, BLOCK_BYTES // (4 * len(response.summary.mean)))
    rows = [
        response.read(first, last, slice(None), np.float32)[:, channels]
        for first, last in spans(0, recording.length, step)
    ]
    return np.asarray(np.concatenate(rows) + response.level()[channels].astype(np.float32))


def nothing_kept(subject: Subject, what: str) -> InputError:
    return InputError(
        f"the test needs the {what} that {subject.name} was fitted on, which its model does not "
        "keep; build the space with its training runs as `runs=`, or save the model without "
        "updatable=False"
    )
