"""A fit set against other runs: which of their samples are held out, and their prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import reach_of
from encoding.design.recipe import Design, as_runs, stimulus_for
from encoding.features.base import FeatureSpace
from encoding.holdout.record import RunRecord, leaves_out_repeats, none_seen, trained_on
from encoding.holdout.recordings import NOT_HELD_OUT, Stretch, refuse_seen
from encoding.holdout.shown import marked, read_on_workers
from encoding.pairing import Predicted
from encoding.prediction import Prediction
from encoding.scores import Paired, Scores, scoring_on
from encoding.solvers.contract import Fit
from encoding.solvers.feedback import Measured
from streams.compute.devices import Device, resolve_device
from streams.compute.spool import spooled
from streams.compute.work import HERE, Workspace, on_cluster
from streams.matrices import Flattened, Matrix
from streams.run import Run
from streams.storage.cache import compute_cached
from streams.stream import Stream
from streams.subjects import refuse_other_subjects, subject_of


def refuse_seen_stimuli(spaces: Mapping[str, FeatureSpace], runs: Sequence[Run]) -> None:
    """A feature space may have been trained before any fit, as an aligned network is."""
    for run in runs:
        for name, space in spaces.items():
            space.refuse_seen(stimulus_for(name, run.stimulus), run)


@dataclass(frozen=True, eq=False)
class Scorer:
    design: Design
    solution: Fit
    runs: list[RunRecord]

    @classmethod
    def of(cls, model: Any) -> "Scorer":
        return cls(model.design, model.solution, model.runs)

    def predicted(
        self,
        runs: Run | Sequence[Run],
        *,
        parts: Sequence[str] = (),
        allow_fitted: bool = False,
        repeats: str | None = None,
        device: str | Device = "auto",
        work: Workspace = HERE,
    ) -> Predicted:
        """The lazy prediction, its `parts` by feature space, and the samples not to score."""
        runs, chosen = marked(as_runs(runs), self.design.spaces), resolve_device(device)
        self.check_subject(runs)
        inputs = self.design.inputs(runs, chosen)
        checks = leaves_out_repeats(repeats, self.design.tracks_repeats) and not allow_fitted
        if not allow_fitted:
            self.check_held_out(runs)
        solution = self.solution.without_history()

        def series(only: list[int] | None = None, history: bool = False) -> list[Matrix]:
            sources = []
            for i in inputs:
                fit = solution.for_run(i.group, Measured(i.response, i.valid) if history else None)
                sources.append(Prediction(fit, i.features, only, chosen, i.name))
            return [Flattened(Stream(each, self.design.rate)) for each in sources]

        predictions = [series(), *(series([self.design.space_index(name)]) for name in parts)]
        found = Predicted(self.design, runs, predictions, none_seen(runs), noise=solution.noise)
        if (noise := solution.noise_with_history) is not None:
            found = replace(found, with_history=(series(history=True), noise))
        if checks or work.client is not None:
            compute_cached((matrix for each in inputs for matrix in each.features), work.quiet)
        if not checks:
            return found
        read_on_workers((each.shown for each in inputs), work.quiet)
        return replace(found, seen=self.trained_on(runs), checked=self.knows_stimuli)

    @property
    def knows_stimuli(self) -> bool:
        """False for a model from a release that kept no record of its training stimuli."""
        return all(run.shown is not None for run in self.runs)

    def trained_on(self, runs: Sequence[Run]) -> list[NDArray[np.bool_]]:
        """For each run, the samples whose lags see a stimulus that the model was trained on."""
        if not self.design.tracks_repeats:
            return none_seen(runs)
        return trained_on(runs, self.runs, reach_of(self.design.bands))

    @spooled
    def score_paired(
        self,
        runs: Run | Sequence[Run],
        *,
        device: str | Device = "auto",
        memory: str | float | None = None,
        **options: Any,
    ) -> tuple[Scores, Paired]:
        """The scores, with the responses and the prediction that they came from."""
        split = len(self.design.spaces) > 1 and self.solution.splits_by_band
        parts = list(self.design.spaces) if split else []
        work = on_cluster()
        with scoring_on(device, memory, work=work) as chosen:
            predicted = self.predicted(runs, parts=parts, device=chosen, work=work, **options)
            return predicted.scored(parts, memory, chosen, work)

    @property
    def seen(self) -> tuple[Stretch, ...]:
        """Marks of the training responses."""
        return tuple(each for run in self.runs for each in run.stretches)

    def check_subject(self, runs: Sequence[Run]) -> None:
        """Refuse runs of another subject than the training runs'."""
        fitted = (subject_of(run.labels, run.response) for run in self.runs)
        refuse_other_subjects(runs, fitted, "model")

    def refuse_fitted(self, runs: Sequence[Run], harm: str) -> None:
        refuse_seen(runs, self.seen, "model", harm)

    def check_held_out(self, runs: Sequence[Run], harm: str = NOT_HELD_OUT) -> None:
        """Refuse responses that were fitted, and stimuli that a feature space was trained on."""
        self.refuse_fitted(runs, harm)
        refuse_seen_stimuli(self.design.feature_spaces, runs)
