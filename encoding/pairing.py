"""Predictions of held-out runs, and the samples that may be scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from encoding.design.bands import reach_of
from encoding.design.recipe import Design
from encoding.holdout.record import without
from encoding.holdout.showings import first_showings
from encoding.scores import Paired
from streams.cleaning import SHARED
from streams.compute.devices import HOST, Device
from streams.compute.memory import memory_budget
from streams.compute.work import HERE, Workspace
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
    """

    design: Design
    runs: Sequence[Run]
    predictions: Sequence[Sequence[Matrix]]
    seen: Sequence[Flags]
    checked: bool = True
    baselines: bool = True

    def paired(
        self, memory: str | float | None, device: Device = HOST, work: Workspace = HERE
    ) -> Paired:
        """The other samples' cleaned responses, beside the predictions."""
        kept, left_out = without(self.runs, self.seen, self.design.cleaning)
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
        paired.numbers, paired.n_left_out, paired.checked = list(kept), left_out, self.checked
        return paired
