"""What time a recording covers. Time that was not recorded must not pass for silence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.ephys.store import SpikeStore
from streams.errors import InputError
from streams.signals.bins import Bins, EvenBins

Span = tuple[float, float]

# A recording of unknown span may run on past its last spike by this many seconds, or by this many
# mean intervals between spikes if that is longer.
_QUIET_SECONDS, _QUIET_SPIKES = 5.0, 20


@dataclass(frozen=True)
class Coverage:
    """From `first` to `last` seconds."""

    first: float
    last: float
    evidence: str
    """How that is known: it "was recorded", "was observed" or only "has spikes" then."""
    slack: float
    """How far bins may reach beyond it."""

    @classmethod
    def of(
        cls,
        name: str,
        store: SpikeStore,
        span: Span | None,
        observed: Sequence[NDArray[Any] | None],
    ) -> "Coverage":
        if span is not None:
            return cls(*span, "was recorded", 1e-6)
        if held := [each for each in observed if each is not None and len(each)]:
            first, last = min(each[0, 0] for each in held), max(each[-1, 1] for each in held)
            return cls(first, last, "was observed", np.inf)  # bins beyond them are NaN
        if not len(store.zones):
            raise InputError(
                f"{name} holds no spikes, so nothing shows when it was recorded; pass "
                "span=(start, stop) if the units really were silent"
            )
        first, last = float(store.zones.min()), float(store.zones.max())
        quiet = _QUIET_SPIKES * (last - first) / max(1, store.totals.sum())
        return cls(first, last, "has spikes", max(_QUIET_SECONDS, quiet))

    @property
    def is_guessed(self) -> bool:
        return self.evidence == "has spikes"

    def require(self, bins: Bins | EvenBins, name: str, what: str) -> None:
        (start, stop), first, last = bins.extent, self.first, self.last
        starts, stops = bins.edges(0, 1)
        slack = max(self.slack, stops[0] - starts[0]) if self.is_guessed else self.slack
        if start < first - slack or stop > last + slack or start > last or stop <= first:
            raise InputError(
                f"{name} {self.evidence} from {first:.7g} to {last:.7g} s, but {what} run from "
                f"{start:.7g} to {stop:.7g} s. Check that both are in seconds and on one clock; "
                "leave out what was not recorded"
                + ", or pass span= if the units were silent"
                * self.is_guessed
            )
