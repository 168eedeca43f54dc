"""A study's held-out scores, with the statistics that it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import calcarine as cal  # its names load on first use, and most studies need few of them
from calcarine.reports.assessment import Assessment, left_out
from calcarine.reports.traces import Traces
from calcarine.study.file import Study
from calcarine.study.kinds import SettingError
from calcarine.study.schema import StatisticsTable
from encoding.design.plan import Plan
from encoding.design.resources import Checkpoint
from encoding.encoder import plan_of
from encoding.model import Model
from encoding.scorer import Scorer
from encoding.scores import COUNT_METRICS, Scores
from streams.compute.progress import Progress
from streams.compute.spool import spooling
from streams.compute.stages import JobPlan
from streams.errors import InputError
from streams.run import Run

if TYPE_CHECKING:
    from encoding.statistics.held_out import Predictor
    from encoding.statistics.validation import CrossValidation


@dataclass(frozen=True)
class Assessor:
    study: Study
    resources: Mapping[str, Any]
    progress: Progress | None
    checkpoint: Checkpoint = None

    @property
    def _for_steps(self) -> dict[str, Any]:
        return {**self.resources, "checkpoint": self.checkpoint, "progress": self.progress}

    def plans(self, train: list[Run], test: list[Run]) -> tuple[Plan, JobPlan]:
        """Of the model's fit, and of that with its features and its statistics."""
        from encoding.statistics.partition import subset_stage
        from encoding.statistics.permutation import permutation_stage
        from encoding.statistics.refitting import Refitting
        from encoding.statistics.validation import fold_stage

        settings, encoder = self.study.settings, self.study.encoder(train[0].response)
        refitting = Refitting.of(encoder, train, test, **self.resources, planning=True)
        fit = plan_of(encoder, refitting.task(refitting.runs))
        stages, table = [fit.as_stage()], settings.statistics
        if settings.cross_validated:
            folds = (table.folds, table.by) if table else (None, None)
            stages.insert(0, fold_stage(refitting, *folds))
        if table and table.permutations:
            stages.append(permutation_stage(test or train, table.permutations, refitting.resources))
        if table and table.partition:
            stages.append(subset_stage(refitting))
        return fit, refitting.job_plan(*stages)

    def check(self, test: Sequence[Run]) -> None:
        """Refuse now what could otherwise be refused only after the fit."""
        settings = self.study.settings
        table = settings.statistics
        if table is None:
            return
        from encoding.statistics.partition import MOST_SPACES

        with self.study.blamed():
            if not (test or settings.cross_validated):
                raise SettingError("statistics", 'needs `held_out` runs, or "cross-validation"')
            for key in ("partition", "noise_ceiling") if settings.cross_validated else ():
                if getattr(table, key):
                    raise SettingError(f"statistics.{key}", "needs runs listed in `held_out`")
            for key in () if settings.cross_validated else ("folds", "by"):
                if getattr(table, key):
                    raise SettingError(f"statistics.{key}", 'needs held_out = "cross-validation"')
            if table.partition and not 2 <= len(settings.features) <= MOST_SPACES:
                problem = f"needs 2 to {MOST_SPACES} feature spaces"
                raise SettingError("statistics.partition", problem)
            try:
                if table.noise_ceiling:
                    cal.noise_ceiling(test, **self.resources)
            except InputError as error:
                raise SettingError("statistics.noise_ceiling", f"needs repeats: {error}") from None

    def cross_validate(self, runs: Sequence[Run]) -> "CrossValidation":
        table, encoder = self.study.settings.statistics, self.study.encoder(runs[0].response)
        folds = table.model_dump(include={"folds", "by"}) if table else {}
        return cal.cross_validate(encoder, runs, **folds, **self._for_steps)

    def assess(
        self, model: "Model | CrossValidation", test: Sequence[Run], train: Sequence[Run] = ()
    ) -> Assessment:
        """Variance is partitioned only if the `train` runs are at hand."""
        scores: Scores
        if not isinstance(model, Model):
            scores, paired = model, model.paired
        elif test:
            scores, paired = Scorer.of(model).score_paired(test, **self.resources)
        else:
            return Assessment()
        found = Assessment.of(scores)
        with (
            spooling(self.resources["memory"]),
            left_out("The report's held-out responses", found.findings),
        ):
            found.traces = Traces.of(paired, scores.r)
        del paired  # what follows needs its memory
        if isinstance(model, Model) and model.solution.keeps_orders:
            found.orders = cal.score_orders(model, test, **self.resources)
            found.add(found.orders)
            found.results["Prediction by order"] = found.orders
        if isinstance(model, Model) and model.solution.feedback is not None:
            found.results["Spike history and coupling"] = cal.spike_filters(model)
        if scores.counts:
            with left_out("The goodness of fit", found.findings):
                rescaled = cal.time_rescaling(model, list(test) or None, **self.resources)
                found.results["Goodness of fit"] = rescaled
        if isinstance(model, Model):
            found.findings += model.solution.remarks()
        if table := self.study.settings.statistics:
            self._add_statistics(found, table, model, test, train)
        return found

    def _add_statistics(
        self,
        found: Assessment,
        table: StatisticsTable,
        model: "Model | CrossValidation",
        test: Sequence[Run],
        train: Sequence[Run],
    ) -> None:
        runs = list(test) or None
        if table.permutations:
            tested = cal.permutation_test(
                model,
                runs,
                n_permutations=table.permutations,
                block=table.block,
                seed=table.seed,
                **self._for_steps,
            )
            found.add(tested)
            found.findings.append(
                f"{tested.significant(table.fdr).sum():,} of {np.isfinite(tested.p).sum():,} "
                f"channels are predicted better than chance, at a false discovery rate of "
                f"{table.fdr:g} ({table.permutations:,} block permutations)."
            )
        if table.resamples:
            intervals = cal.bootstrap(model, runs, **self._resampling())
            found.add(intervals)
            found.findings.append(
                f"Mean r {intervals.mean_r} and mean R² {intervals.mean_r2}, with "
                f"{table.confidence:.0%} intervals."
            )
        if table.noise_ceiling and isinstance(model, Model):
            found.add(cal.noise_ceiling(test, model, **self.resources))
        if table.partition and train:
            encoder = self.study.encoder(train[0].response)
            found.add(cal.partition_variance(encoder, train, test, **self._for_steps))

    def compare(
        self, first: "Predictor", second: "Predictor", runs: Sequence[Run], metric: Any
    ) -> Assessment:
        result = cal.compare(first, second, list(runs) or None, metric=metric, **self._resampling())
        table = self.study.settings.statistics
        fdr = table.fdr if table else 0.05
        better, worse = (np.sum((result.q <= fdr) & (s * result.difference > 0)) for s in (1, -1))
        found = Assessment()
        found.add(result)
        found.findings = [
            f"Mean {metric} of a, less that of b: {result.mean} ({result.confidence:.0%} "
            f"interval), p = {result.mean.p:.2g}.",
            f"At a false discovery rate of {fdr:g}, a is better in {better:,} channels and b in "
            f"{worse:,}.",
        ]
        if metric in COUNT_METRICS:
            found.findings.append(f"The scores: {result.given}.")
        return found

    def _resampling(self) -> dict[str, Any]:
        table = self.study.settings.statistics
        if table is None:
            return dict(self.resources)
        count = {"n_resamples": table.resamples} if table.resamples else {}
        return {
            **table.model_dump(include={"confidence", "block", "seed"}),
            **count,
            **self.resources,
        }
