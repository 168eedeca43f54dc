"""Decoding only the stimuli that a decoder was not trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from encoding.holdout.record import RunRecord, leaves_out_repeats, none_seen, trained_on, without
from encoding.holdout.recordings import Stretch, refuse_seen
from encoding.holdout.showings import Reach
from streams.cleaning import Cleaning
from streams.matrices import Flags
from streams.run import Run

Result = TypeVar("Result", bound=Any)


@dataclass(frozen=True, eq=False)
class Exposure:
    """The responses (`stretches`) and the stimuli (`records`) that a decoder was trained on."""

    stretches: Sequence[Stretch]
    records: Sequence[RunRecord] | None
    tracks_repeats: bool
    reach: Reach
    cleaning: Cleaning
    refuse_stimuli: Callable[[Sequence[Run]], None]
    """Raises for stimuli that a feature space was trained on before the fit."""

    def refuse(self, runs: Sequence[Run]) -> None:
        refuse_seen(runs, self.stretches, "decoder")
        self.refuse_stimuli(runs)

    def repeated(self, runs: Sequence[Run], repeats: str | None) -> list[Flags]:
        """For each run, the samples that show a training stimulus."""
        if not leaves_out_repeats(repeats, self.tracks_repeats):
            return none_seen(runs)
        return trained_on(runs, self.records, self.reach)

    def on_unseen(
        self,
        find: Callable[[list[Run]], Result],
        runs: list[Run],
        allow_fitted: bool,
        repeats: str | None,
    ) -> Result:
        """`find` on what is held out. Its result has each sample's `run`, and `n_left_out`."""
        if allow_fitted:
            return find(runs)
        self.refuse(runs)
        kept, count = without(runs, self.repeated(runs, repeats), self.cleaning)
        result = find(list(kept.values()))
        return replace(result, run=np.array(list(kept))[result.run], n_left_out=count)
