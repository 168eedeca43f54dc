"""A fit before any of its data are read: all that a regressor plans by."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.plan import Shape
from encoding.design.recording import Inputs, Recording
from encoding.design.resources import Resources
from encoding.holdout.folds import BLOCKS, MOST_FOLDS, Folds, holds_out_runs
from encoding.holdout.format_1 import Identities
from encoding.holdout.shown import Shown
from streams.matrices import Values

GivenFolds = tuple[NDArray[np.integer], Folds]
"""The cell of each sample of a single run, and the folds."""


@dataclass(frozen=True, eq=False)
class Earlier:
    """The runs that a fit holds already, when it takes more.

    Attributes
    ----------
    shown : What each showed, for keeping repeats in one fold.
    identities : In place of that, the hashes of a model that the first release fitted.
    state : Whatever else the regressor kept.
    token : Names that fit, for checkpoints.
    predictor : What it has learnt, if it is a `Predictor`.
    scaling : The bands, centres and scales that such a predictor is bound to, and which so stay.
    """

    recordings: list[Recording] = field(default_factory=list)
    shown: Sequence[Shown] = ()
    identities: list[Identities | None] = field(default_factory=list)
    state: Any = None
    token: str = ""
    predictor: Any = None
    scaling: tuple[list[Band], list[Values], list[Values]] | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """Runs to fit, and the means to do it.

    Attributes
    ----------
    folds : The caller's. By default runs or blocks are held out, with repeats together.
    updatable : Whether the fit should keep what it needs to take more runs.
    precise : Whether float32 has proved too coarse.
    held : Bytes of the budget that the caller holds meanwhile.
    rate : The response's, in Hz. Arrays have none.
    """

    inputs: Sequence[Inputs]
    bands: list[Band]
    resources: Resources
    folds: GivenFolds | None = None
    earlier: Earlier = field(default_factory=Earlier)
    updatable: bool = False
    precise: bool = False
    held: int = 0
    rate: Fraction | None = None

    @cached_property
    def shape(self) -> Shape:
        old = [each.count for each in self.earlier.recordings]
        counts = np.array(old + [each.count for each in self.inputs])
        if self.folds is not None:
            sizes = ~self.folds[1].train @ np.bincount(self.folds[0])
        elif holds_out_runs(counts):
            sizes = np.bincount(np.arange(len(counts)) % MOST_FOLDS, counts).astype(int)
        else:
            sizes = np.full(BLOCKS, counts.sum() // BLOCKS + 1)
        projected = (len(each.response) for each in self.inputs if each.nuisance is not None)
        return Shape(
            samples=int(counts.sum()),
            new_samples=int(counts.sum()) - sum(old),
            runs=len(counts),
            features=sum(band.width for band in self.bands),
            columns=sum(band.size for band in self.bands),
            targets=self.inputs[0].response.shape[1],
            folds=sizes,
            longest_projected=max(projected, default=0),
            precise=self.precise,
            callers=self.held,
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The features' own precision, and at least float32."""
        return np.result_type(np.float32, *(each.dtype for each in self.inputs[0].features))
