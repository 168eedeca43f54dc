"""What scoring a model found: maps, sentences, and what its report shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from calcarine.reports.traces import Traces
from encoding.holdout.record import UNCHECKED, left_out_sentence
from encoding.scores import Scores

if TYPE_CHECKING:
    from encoding.tuning.volterra.orders import OrderScores

Maps = dict[str, NDArray[Any]]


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

    @classmethod
    def of(cls, scores: Scores) -> "Assessment":
        """With the columns of `scores.table`, which would import pandas to list them."""
        parts = {f"r2_{name}": values for name, values in scores.r2_by_space.items()}
        found = cls(scores, {"r": scores.r, "r2": scores.r2, **parts})
        if count := scores.n_left_out:
            found.findings.append(left_out_sentence(count, count + scores.n_samples))
        if not scores.repeats_checked:
            found.findings.append(f"These scores may not be held-out: {UNCHECKED}.")
        if type(scores) is not Scores:
            found.add(scores)
        return found

    def add(self, result: Any) -> None:
        """The columns of a result's table that do not describe its channels."""
        described = result.channels.describe()
        for name, column in result.table.items():
            if name not in described:
                self.maps.setdefault(name, column.to_numpy())
