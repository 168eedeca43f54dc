"""Predictions of held-out runs, and the samples that may be scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from encoding.counts import Counted, count_scores
from encoding.design.bands import reach_of
from encoding.design.observation import rows_in
from encoding.design.recipe import Design
from encoding.holdout.record import without
from encoding.holdout.showings import first_showings
from encoding.scores import Paired, Scores, score
from encoding.solvers.noise import CountNoise
from streams.cleaning import SHARED
from streams.compute.devices import HOST, Device
from streams.compute.memory import memory_budget
from streams.compute.work import HERE, Workspace
from streams.errors import InputError
from streams.matrices import Flags, Matrix
from streams.run import Run


@dataclass(frozen=True, eq=False)
class Predicted:
    """`predictions[i][run]` is a lazy (samples, channels) matrix.

    Attributes
    ----------
    seen : For each run, the samples that show what was trained on.
    checked : Whether all that was trained on is known.
    baselines : Whether a baseline that all runs share is predicted too.
    noise : If the predictions are expected counts.
    with_history : Each run's prediction that has also seen its earlier spikes, and their noise.
    """

    design: Design
    runs: Sequence[Run]
    predictions: Sequence[Sequence[Matrix]]
    seen: Sequence[Flags]
    checked: bool = True
    baselines: bool = True
    noise: CountNoise | None = None
    with_history: tuple[Sequence[Matrix], CountNoise] | None = None

    def paired(
        self, memory: str | float | None, device: Device = HOST, work: Workspace = HERE
    ) -> Paired:
        """The other samples' cleaned responses, beside the predictions."""
        runs = list(map(self.design.without_gaps, self.runs))
        kept, left_out = without(runs, self.seen, self.design.cleaning)
        runs = list(kept.values())
        inputs = replace(self.design, spaces={}).inputs(runs, Device())
        if not self.baselines:
            inputs = [replace(i, group="all") if i.group == SHARED else i for i in inputs]
        paired = Paired(
            inputs,
            [[series[number] for number in kept] for series in self.predictions],
            [run.labels.get("day") for run in runs],
            memory_budget(memory, Device()),
            partial(first_showings, runs, reach_of(self.design.bands)),
            device,
            work,
        )
        paired.numbers = [list(kept)[run] for run in paired.numbers]
        paired.n_left_out, paired.checked = left_out, self.checked
        return paired

    def scored(
        self, parts: Sequence[str], memory: str | float | None, device: Device, work: Workspace
    ) -> tuple[Scores, Paired]:
        """The scores of the first prediction, whose `parts` follow it, and what they came from."""
        paired = self.paired(memory, device, work)
        scores = score(paired, self.design.channels, parts, device, work)
        if self.noise is None:
            return scores, paired
        whole = None
        if self.with_history is not None:
            series, noise = self.with_history
            pairs, budget = (
                zip(paired.numbers, paired.inputs, strict=True),
                memory_budget(memory, HOST),
            )
            own = [rows_in(each.piece, series[number], each.length) for number, each in pairs]
            beside = Paired(paired.inputs, [own], paired.days.tolist(), budget, None, device, work)
            whole = Counted(beside, noise, history=True)
        try:
            return replace(scores, counts=count_scores(Counted(paired, self.noise), whole)), paired
        except InputError as error:  # means over trials still have an r
            return replace(scores, no_counts=str(error)), paired
