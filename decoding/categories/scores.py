"""How well each category was decoded in held-out runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from decoding.categories.auc import area_under_curve, shift_test
from decoding.categories.hierarchical.fit import ALWAYS, NEVER, HierarchicalFit, conditional_signs
from encoding.features.categories.taxonomy import Taxonomy
from encoding.holdout.exact import first_of
from encoding.results import Quantities, Quantity, Result, standard, titled
from encoding.statistics.held_out import q_values
from streams.errors import InputError
from streams.io.tables.writer import write_frame
from streams.storage.files import PathLike, atomic
from streams.stream import Stream

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class _HasTaxonomy(Protocol):
    @property
    def taxonomy(self) -> Taxonomy: ...


D = TypeVar("D", bound=_HasTaxonomy)


@dataclass(frozen=True, eq=False, repr=False)
class DecodedCategories(Result, Generic[D]):
    """One value a category, in the order of `names`. Where `auc` is NaN, `notes` says why.

    Attributes
    ----------
    auc : The area under the ROC curve, over all held-out samples. Chance is 0.5.
    auc_given_parents : The same among the samples in which all its parents are present, which
        shows whether more is decoded than the parents.
    p, q : One-sided, from rotations of the labels within each run, and the false discovery rate.
    z : How far the AUC is above that of the rotations, in their standard deviations.
    n_present : The held-out samples that have the category.
    decoded, truth : For each run, the probabilities as a Stream, and the labels as an array.
    n_left_out : Samples that were not scored, as they show what the decoder was trained on.
    """

    decoder: D
    auc: NDArray[np.float64]
    auc_given_parents: NDArray[np.float64]
    p: NDArray[np.float64]
    q: NDArray[np.float64]
    z: NDArray[np.float64]
    n_present: NDArray[np.intp]
    notes: tuple[str, ...]
    decoded: list[Stream]
    truth: list[NDArray[np.bool_]]
    n_left_out: int = 0

    quantities: ClassVar[Quantities] = {
        **titled(auc="AUC", auc_given_parents="AUC given the parents", z="z-score"),
        **standard("p", "q"),
        "n_present": Quantity("present in", "samples"),
        **titled(note="note", parents="parents", gloss="gloss"),
    }

    @property
    def taxonomy(self) -> Taxonomy:
        return self.decoder.taxonomy

    @property
    def names(self) -> Sequence[str]:
        return self.taxonomy.names

    @property
    def mean_auc(self) -> float:
        return float(np.nanmean(self.auc)) if np.isfinite(self.auc).any() else np.nan

    def significant(self, fdr: float = 0.05) -> NDArray[np.bool_]:
        return self.q <= fdr

    @property
    def table(self) -> "pd.DataFrame":
        """One row a category, by name."""
        names = ("auc", "auc_given_parents", "p", "q", "z", "n_present")
        table = self.taxonomy.table.set_index("name")
        table = table.assign(**{name: getattr(self, name) for name in names}, note=self.notes)
        return table[[*names, "note", "parents", "gloss"]]

    def write(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `table` as .csv or .tsv."""
        table = self.table.reset_index()
        with atomic(path, overwrite=overwrite) as draft:
            write_frame(draft, table)

    def plot(
        self, categories: int | str | Sequence[str] = 10, *, run: int | None = None
    ) -> "Figure":
        """Decoded against true labels through one held-out run, by default the first with any.

        `categories` are names, or how many to show of those that most clearly beat chance.
        """
        from decoding.categories.figure import draw_timeline

        if run is None:
            run = next((at for at in range(len(self.truth)) if self._clearest(at)), 0)
        if not -len(self.decoded) <= run < len(self.decoded):
            raise InputError(
                f"`run` counts from 0, and there are {len(self.decoded)} held-out runs"
            )
        if isinstance(categories, int | np.integer):
            columns, scored = self._clearest(run)[: max(categories, 0)], np.isfinite(self.auc).sum()
            title = f"The {len(columns)} most clearly decoded of {scored:,} categories"
        else:
            names = [categories] if isinstance(categories, str) else categories
            columns, title = [self.taxonomy.column(name) for name in names], ""
        rows = [(column, self.names[column], self._caption(column)) for column in columns]
        return draw_timeline(self.decoded[run], self.truth[run], rows, title)

    def _caption(self, column: int) -> str:
        auc = self.auc[column]
        return "not scored" if np.isnan(auc) else f"AUC {auc:.2f}\nq = {self.q[column]:.2g}"

    def _clearest(self, run: int) -> list[int]:
        """Of categories with the same labels in this run, only the most specific is shown."""
        distinct: dict[bytes, int] = {}
        for column in np.argsort(self.taxonomy.depths, kind="stable").tolist():
            if np.isfinite(self.auc[column]) and self.truth[run][:, column].any():
                distinct[self.truth[run][:, column].tobytes()] = column
        return sorted(distinct.values(), key=lambda column: -self.z[column])

    def __repr__(self) -> str:
        scored = int(np.isfinite(self.auc).sum())
        others = f"; {len(self.auc) - scored:,} not scored, see .table" * (scored < len(self.auc))
        return (
            f"DecodedCategories(mean AUC {self.mean_auc:.3f}, chance 0.5; "
            f"{self.significant().sum():,} of {scored:,} categories at q ≤ 0.05{others})"
        )


def score_categories(
    decoder: D,
    hierarchy: HierarchicalFit,
    decoded: list[Stream],
    logits: list[NDArray[Any]],
    truth: list[NDArray[np.bool_]],
    origins: list[NDArray[np.intp]],
    n_permutations: int,
    seed: int,
) -> DecodedCategories[D]:
    """`logits` are those of the conditional probabilities, and NaN where no response follows."""
    seen = {run: rows for run, each in enumerate(logits) if (rows := ~np.isnan(each[:, 0])).any()}
    if not seen:
        raise InputError("the held-out runs end before the first lag; pass longer ones")
    scores = [decoded[run].read()[rows] for run, rows in seen.items()]
    labels = [truth[run][rows] for run, rows in seen.items()]
    pooled = np.concatenate(labels)
    signs, held_out = conditional_signs(pooled, hierarchy.taxonomy)
    notes = [""] * len(signs)
    auc = area_under_curve(np.concatenate(scores), pooled)
    for where, reasons in (("the held-out runs", held_out), ("training", hierarchy.unfitted)):
        for column, reason in reasons.items():
            if reason in (NEVER, ALWAYS):
                auc[column], notes[column] = np.nan, f"{reason} in {where}"
            elif not np.isnan(auc[column]):
                notes[column] = f"{reason} in {where}"
    conditional = np.concatenate([logits[run][rows] for run, rows in seen.items()])
    given_parents = np.full(len(signs), np.nan)
    for column in set(range(len(signs))) - held_out.keys() - hierarchy.unfitted.keys():
        rows = np.ix_(signs[column] != 0, [column])
        given_parents[column] = area_under_curve(conditional[rows], pooled[rows])[0]
    # The first showing that is scored stands for the others.
    first = first_of(np.concatenate([origins[run][rows] for run, rows in seen.items()]))
    tested = shift_test(scores, labels, n_permutations, seed, first)
    p, z = np.where(np.isnan(auc), np.nan, tested)
    counts = pooled.sum(axis=0)
    return DecodedCategories(
        decoder, auc, given_parents, p, q_values(p), z, counts, tuple(notes), decoded, truth
    )
