"""Which components explain held-out tunings better than any axis of the stimulus does."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoding.results import Quantities, Result, standard, titled
from encoding.semantics.folds import Fold
from streams.matrices import Values

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MARGIN = 1.25
"""The stimulus's axes are only near those of the weights that mirror it, and with enough channels
any lead at all would be significant. So a component must lead by this factor."""
_LEAST_RATIO = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class ComponentTest(Result):
    """One value a component.

    Attributes
    ----------
    explained : The share of held-out tuning variance that the component explains.
    stimulus : The most that any axis of the stimulus explains, beyond the earlier components.
    ratio, low, high : The first over the second, with its bootstrap interval.
    p : For a ratio of no more than `MARGIN`, with Holm's correction over the components.
    ratios : (folds, components), for each subject or stretch that was held out.
    """

    explained: Values
    stimulus: Values
    ratio: Values
    low: Values
    high: Values
    p: Values
    ratios: Values
    level: float
    held_out: str

    quantities: ClassVar[Quantities] = {
        **titled(explained="variance explained", stimulus="by the stimulus's best axis"),
        **titled(ratio="ratio", low="lower bound", high="upper bound"),
        **standard("p"),
        **titled(significant="significant"),
    }

    @property
    def significant(self) -> NDArray[np.bool_]:
        return self.p <= self.level

    @property
    def n_significant(self) -> int:
        return int(self.significant.sum())

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        numbers = pd.RangeIndex(1, len(self.p) + 1, name="component")
        return pd.DataFrame(self._columns(), index=numbers)

    def plot(self) -> "Figure":
        """The variance that each component explains, beside its best rival's."""
        from encoding.semantics.figures import draw_test

        return draw_test(self.explained, self.stimulus, self.significant, self.held_out)

    def __repr__(self) -> str:
        numbers = ", ".join(map(str, np.flatnonzero(self.significant) + 1))
        found = f"{self.n_significant} of {len(self.p)} beat the stimulus's own axes"
        return f"ComponentTest({found}{numbers and ': ' + numbers}; {self.held_out} held out)"


def bootstrap_components(
    folds: Iterable[Fold], count: int, draws: int, level: float, held_out: str, seed: int
) -> ComponentTest:
    """Bootstrap the folds, and within each the blocks of neighbouring channels."""
    random, shares, drawn = np.random.default_rng(seed), [], []
    for fold in folds:
        sums = fold.block_sums(count)
        counts = random.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), draws)
        shares.append(fold.shares(sums.sum(axis=0)))
        drawn.append(_log_ratio(fold.shares(counts @ sums)))
    picks = random.integers([[[len(drawn)]], [[draws]]], size=(2, len(drawn), draws))
    means = np.array(drawn)[picks[0], picks[1]].mean(axis=0)
    p = (1 + (means <= np.log(MARGIN)).sum(axis=0)) / (1 + draws)
    order = np.argsort(p, kind="stable")
    p[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(count, 0, -1)), 1)
    low, high = np.exp(np.quantile(means, [level / 2, 1 - level / 2], axis=0))
    explained, stimulus = np.split(np.mean(shares, axis=0), 2)
    logs = _log_ratio(np.array(shares))
    ratio = np.exp(logs.mean(axis=0))
    return ComponentTest(explained, stimulus, ratio, low, high, p, np.exp(logs), level, held_out)


def _log_ratio(shares: Values) -> Values:
    """The floor keeps rounding error from being a component."""
    own, rival = np.split(np.log(np.maximum(shares, 1e-6)), 2, axis=-1)
    return np.asarray(np.maximum(own - rival, np.log(_LEAST_RATIO)))
