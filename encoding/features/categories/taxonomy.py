"""Categories, and which of them are kinds of which."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from encoding.features.categories.wordnet import open_wordnet
from streams.errors import InputError
from streams.io.labels.taxonomies import read_parents
from streams.storage.files import PathLike
from streams.storage.records import storable

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import csr_array


@storable("taxonomy")
@dataclass(frozen=True, repr=False)
class Taxonomy:
    """A graph of categories without cycles, in which each may have any number of parents.

    Parameters
    ----------
    names
        The categories. A category's column is its place here.
    parents
        From a column to its parents' columns. Afterwards every column has an entry, which is
        empty for a root.
    glosses
        A definition for each category, or none at all.
    """

    names: Sequence[str]
    parents: Mapping[int, Sequence[int]] = field(default_factory=dict)
    glosses: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(map(str, self.names)))
        object.__setattr__(self, "glosses", tuple(self.glosses) or ("",) * len(self))
        if len(self._columns) < len(self):
            twice = next(name for at, name in enumerate(self.names) if self._columns[name] != at)
            raise InputError(f"the taxonomy names {twice!r} twice; give each category one column")
        if len(self.glosses) != len(self):
            raise InputError(f"{len(self.glosses)} glosses for {len(self)} categories")
        links: dict[int, tuple[int, ...]] = dict.fromkeys(range(len(self)), ())
        for child, parents in self.parents.items():
            links[self._checked(child)] = tuple(sorted(set(map(self._checked, _several(parents)))))
        object.__setattr__(self, "parents", links)
        _ = self.order

    @classmethod
    def from_mapping(cls, parents: Mapping[str, str | Iterable[str] | None]) -> Self:
        """From each category's parent or parents: `{"dog": ["animal", "pet"], "cat": "animal"}`.

        Columns come in the order in which the names are first met.
        """
        links = {
            str(child): [str(name) for name in _several(above) if name != ""]
            for child, above in parents.items()
        }
        names = dict.fromkeys(name for child, above in links.items() for name in (child, *above))
        columns = {name: at for at, name in enumerate(names)}
        numbered = {columns[child]: [columns[name] for name in links[child]] for child in links}
        return cls(tuple(names), numbered)

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """From a table with the columns `child` and `parent`, and a row for each link."""
        parents = read_parents(path)
        try:
            return cls.from_mapping(parents)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_wordnet(
        cls,
        labels: Iterable[str],
        *,
        senses: Mapping[str, str] | None = None,
        wordnet: PathLike | None = None,
    ) -> Self:
        """The WordNet senses of `labels` and all their hypernyms, sorted by name.

        Parameters
        ----------
        labels
            Senses such as "dog.n.01", or words that have only one as a noun or verb.
        senses
            What ambiguous labels mean: `{"dog": "dog.n.01"}`.
        wordnet
            The folder of WordNet's database, if it is not in one of the usual places.
        """
        database = open_wordnet(wordnet)
        links = database.with_hypernyms(database.resolve(_several(labels), senses).values())
        found = cls.from_mapping(links)
        glossed = cls(found.names, found.parents, [database.gloss(name) for name in found.names])
        return glossed.subset(found.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __repr__(self) -> str:
        roots = sum(not parents for parents in self.parents.values())
        return f"Taxonomy({len(self)} categories, {roots} of them roots)"

    def column(self, category: str | int) -> int:
        """The column of a category."""
        if not isinstance(category, str):
            return self._checked(category)
        if category not in self:
            raise InputError(f"{category!r} is not one of the taxonomy's {len(self)} categories")
        return self._columns[category]

    def ancestors(self, category: str | int) -> tuple[str, ...]:
        """The names of a category's parents, of theirs, and so on, the deepest first."""
        column = self.column(category)
        above = sorted(self._lineages[column] - {column}, key=lambda at: (-self.depths[at], at))
        return tuple(self.names[at] for at in above)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The columns, with every parent before its children."""
        try:
            return tuple(TopologicalSorter(self.parents).static_order())
        except CycleError as error:
            cycle = " -> ".join(repr(self.names[at]) for at in reversed(error.args[1]))
            raise InputError(
                f"the taxonomy has a cycle, from child to parent: {cycle}; a category cannot be a "
                "kind of itself, so remove one of these links"
            ) from None

    @cached_property
    def depths(self) -> NDArray[np.int64]:
        """For each column, the number of links on its longest path to a root."""
        depths = np.zeros(len(self), np.int64)
        for column in self.order:
            depths[column] = max((depths[at] + 1 for at in self.parents[column]), default=0)
        return depths

    @cached_property
    def closure(self) -> "csr_array":
        """Sparse (categories, categories): row i is 1 at column i and at each of its ancestors."""
        from scipy.sparse import csr_array

        lineages = [sorted(self._lineages[column]) for column in range(len(self))]
        columns = np.array([at for lineage in lineages for at in lineage], np.int64)
        starts = np.cumsum([0, *map(len, lineages)])
        return csr_array((np.ones(len(columns), np.float32), columns, starts), (len(self),) * 2)

    def complete(self, labels: ArrayLike) -> NDArray[np.bool_]:
        """(samples, categories) indicators, with the ancestors of each present category set too."""
        present = np.array(labels, dtype=bool, order="F")
        if present.ndim != 2 or present.shape[1] != len(self):
            raise InputError(f"labels must be (samples, {len(self)}), not {present.shape}")
        for column in reversed(self.order):
            for parent in self.parents[column]:
                present[:, parent] |= present[:, column]
        return present

    def subset(self, categories: Iterable[str | int]) -> Self:
        """These categories and all their ancestors, sorted by name."""
        found = {at for one in categories for at in self._lineages[self.column(one)]}
        kept = sorted(found, key=self.names.__getitem__)
        moved = {old: new for new, old in enumerate(kept)}
        return type(self)(
            [self.names[at] for at in kept],
            {moved[at]: [moved[parent] for parent in self.parents[at]] for at in kept},
            [self.glosses[at] for at in kept],
        )

    def describe(self) -> dict[str, NDArray[Any]]:
        """Each category's name, parents, depth and gloss."""
        parents = ["; ".join(self.names[at] for at in above) for above in self.parents.values()]
        return {
            "name": np.array(self.names, str),
            "parents": np.array(parents, str),
            "depth": self.depths,
            "gloss": np.array(self.glosses, str),
        }

    @property
    def table(self) -> "pd.DataFrame":
        """One row a category."""
        import pandas as pd

        return pd.DataFrame(self.describe()).rename_axis("column")

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    @cached_property
    def _lineages(self) -> dict[int, frozenset[int]]:
        lineages: dict[int, frozenset[int]] = {}
        for column in self.order:
            above = (lineages[parent] for parent in self.parents[column])
            lineages[column] = frozenset([column]).union(*above)
        return lineages

    def _checked(self, column: Any) -> int:
        if not isinstance(column, int | np.integer) or not 0 <= column < len(self):
            raise InputError(
                f"parents must map columns to columns, which run from 0 to {len(self) - 1}, but it "
                f"holds {column!r}; for names, use Taxonomy.from_mapping"
            )
        return int(column)


def _several(given: Any) -> list[Any]:
    """None, one thing or many, as a list."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]
