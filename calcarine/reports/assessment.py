"""What scoring a model found: maps, sentences, and what its report shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from calcarine.reports.traces import Traces
from encoding.holdout.record import UNCHECKED, left_out_sentence
from encoding.results import Maps, Quantity, Result
from encoding.scores import Scores

if TYPE_CHECKING:
    from encoding.tuning.volterra.orders import OrderScores


@contextmanager
def left_out(what: str, findings: list[str]) -> Iterator[None]:
    """A fault in something that only shows a fit becomes a finding, and the fit is kept."""
    try:
        yield
    except Exception as error:
        findings.append(f"{what} could not be written ({type(error).__name__}: {error}).")


@dataclass
class Assessment:
    """`maps` become columns and files, and `findings` are sentences for the summary.

    `traces` and `results`, by title and in any form that `report` takes, go into a fit's report.
    """

    scores: Scores | None = None
    maps: Maps = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    orders: "OrderScores | None" = None
    traces: Traces | None = None
    results: dict[str, Any] = field(default_factory=dict)
    quantities: dict[str, Quantity] = field(default_factory=dict)
    pictures: dict[str, Result] = field(default_factory=dict)
    """Results whose plots become files, by the file's name."""

    @classmethod
    def of(cls, scores: Scores) -> "Assessment":
        found = cls(scores)
        found.add(scores)
        if count := scores.n_left_out:
            found.findings.append(left_out_sentence(count, count + scores.n_samples))
        if scores.counts and scores.uses_history:
            found.findings.append(
                "r and R² are of the prediction from the stimulus alone. The log-likelihood, bits "
                "per spike and pseudo-R² also use the measured spike history."
            )
        if not scores.repeats_checked:
            found.findings.append(f"These scores may not be held-out: {UNCHECKED}.")
        return found

    def add(self, result: Result) -> None:
        """Take the maps that an earlier result has not given."""
        self.maps |= {name: each for name, each in result.maps.items() if name not in self.maps}
        self.quantities = {**result.quantities, **self.quantities}
