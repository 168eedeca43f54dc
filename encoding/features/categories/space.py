"""Category labels as features: one column for each category, and for each of its ancestors."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.categories.taxonomy import Taxonomy
from encoding.features.categories.wordnet import open_wordnet, spelling
from encoding.features.checks import distinct_names, require_events
from encoding.features.events import Events
from streams.clock import Clock, Number
from streams.compute.devices import Device
from streams.errors import InputError
from streams.events import EventTable
from streams.storage.files import PathLike
from streams.storage.records import storable
from streams.stream import Stream

WORDNET, FLAT = "wordnet", "flat"

_MOST_SUGGESTED = 50


@storable("categories")
@dataclass(frozen=True, repr=False)
class Categories(FeatureSpace):
    """For each category, the share of each sample in which it, or a kind of it, is present.

    The columns are the labels of the training runs and all their ancestors, sorted by name. A
    label first met later counts for those of its ancestors that have columns.

    Parameters
    ----------
    taxonomy : "wordnet", "flat", the path of a table, a mapping from child to parents, or Taxonomy
        With "flat", no label has a parent. After `learn`, this is the Taxonomy of the columns.
    senses : mapping
        What labels mean, where the taxonomy has several senses or another name for them:
        `{"dog": "dog.n.01"}`.
    labels : sequence of str
        The labels that get columns, with their ancestors, whatever the training runs hold.
    ignore : sequence of str
        Labels to leave out.
    wordnet : path
        The folder of WordNet's database, if it is not in one of the usual places.
    """

    taxonomy: Any = WORDNET
    senses: Mapping[str, str] | None = field(default=None, kw_only=True)
    labels: Sequence[str] | None = field(default=None, kw_only=True)
    ignore: Sequence[str] = field(default=(), kw_only=True)
    wordnet: PathLike | None = field(default=None, kw_only=True)
    learnt: "Vocabulary | None" = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        taxonomy = self.taxonomy
        if isinstance(taxonomy, Mapping):
            taxonomy = Taxonomy.from_mapping(taxonomy)
        elif isinstance(taxonomy, str) and taxonomy.casefold() in (WORDNET, FLAT):
            taxonomy = taxonomy.casefold()
        elif isinstance(taxonomy, str | os.PathLike):
            taxonomy = Taxonomy.read(taxonomy)
        elif not isinstance(taxonomy, Taxonomy):
            raise InputError(
                'Categories: taxonomy must be "wordnet", "flat", a table\'s path or a mapping from '
                f"child to parents, not {taxonomy!r}; a list of categories goes in labels=[...]"
            )
        senses = {} if self.senses is None else self.senses
        if not isinstance(senses, Mapping) or not all(isinstance(s, str) for s in senses.values()):
            raise InputError('Categories: senses must give each word one, as {"dog": "dog.n.01"}')
        settings = {
            "taxonomy": taxonomy,
            "senses": dict(senses),
            "labels": None if self.labels is None else distinct_names(self.labels, "labels"),
            "ignore": distinct_names(self.ignore, "ignore") if len(self.ignore) else (),
            "wordnet": self.wordnet and str(Path(self.wordnet).expanduser().absolute()),
        }
        for name, value in settings.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Categories({self.taxonomy!r})"

    @property
    def categorical(self) -> bool:
        return True

    def shares_scale(self, stimulus: Stimulus) -> bool:
        """Scaled one by one, the rarest categories would be the least penalised."""
        return True

    @property
    def _source(self) -> Taxonomy | str:
        return self.learnt.source if self.learnt else self.taxonomy

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        tables = [_table(stimulus) for stimulus in stimuli]
        found = {label for table in tables for label in self._labels_in(table)}
        if not (wanted := self.labels or found):
            raise InputError(
                f"the training runs hold no labels; check {', '.join(t.name for t in tables[:3])}"
            )
        graph, meanings = self._resolve({*found, *wanted}, tables)
        taxonomy = graph.subset(meanings[label] for label in wanted)
        columns = {label: _columns(graph, name, taxonomy) for label, name in meanings.items()}
        return replace(self, taxonomy=taxonomy, learnt=Vocabulary(self._source, columns))

    def __call__(
        self, stimulus: Stimulus, *, device: str | Device = "auto", rate: Number | str = 1
    ) -> Stream:
        """The columns at `rate` Hz. Unless they have been learnt, they are those of `stimulus`."""
        space = self if self.learnt else self.learn([stimulus])
        return space._indicators(Events(space.taxonomy.names)(space._events(stimulus), rate=rate))

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        space = self if self.learnt else self.learn([stimulus])
        events = Events(space.taxonomy.names)
        return space._indicators(events.on_clock(space._events(stimulus), clock, device))

    def _indicators(self, cover: Stream) -> Stream:
        # An instant fills its whole sample, which other events of its category may touch too.
        return cover.map_blocks(
            _at_most_one,
            sample_shape=cover.shape[1:],
            channels=cover.channels,
            recipe="at most one",
        )

    def _labels_in(self, table: EventTable) -> list[str]:
        ignored = set(map(spelling, self.ignore))
        return [label for label in table.types if spelling(label) not in ignored]

    def _resolve(
        self, labels: Collection[str], tables: Sequence[EventTable]
    ) -> tuple[Taxonomy, dict[str, str]]:
        """A taxonomy that holds all the labels, and the name of each in it."""
        source, senses = self._source, {spelling(k): v for k, v in (self.senses or {}).items()}
        meant = {label: senses.get(spelling(label), label) for label in sorted(labels)}
        try:
            if isinstance(source, Taxonomy):
                return source, _match(meant, source)
            if source == FLAT:
                known = self.taxonomy.names if self.learnt else ()
                names: dict[str, str] = {}
                for name in (*known, *meant.values()):
                    names.setdefault(spelling(name), name)
                flat = Taxonomy(list(names.values()))
                return flat, _match(meant, flat)
            meanings = open_wordnet(self.wordnet).resolve(labels, self.senses)
            return Taxonomy.from_wordnet(meanings.values(), wordnet=self.wordnet), meanings
        except InputError as error:
            others = f" and {len(tables) - 1} more" if len(tables) > 1 else ""
            raise InputError(f"{tables[0].name}{others}: {error}" if tables else error) from None

    def _events(self, stimulus: Stimulus) -> EventTable:
        """An event for each stretch of time in which a column's category is present."""
        assert self.learnt
        table, names = _table(stimulus), self.taxonomy.names
        columns = {label: self.learnt.columns.get(label) for label in self._labels_in(table)}
        if new := [label for label, known in columns.items() if known is None]:
            # Names of columns need no WordNet, which a saved model may be used without.
            named = {label for label in new if label in self.taxonomy and not self.senses}
            columns |= {label: _columns(self.taxonomy, label, self.taxonomy) for label in named}
            if new := [label for label in new if label not in named]:
                graph, meanings = self._resolve(new, [table])
                columns |= {k: _columns(graph, v, self.taxonomy) for k, v in meanings.items()}
        present = np.flatnonzero(table.amplitude != 0)
        labels, codes = np.unique(table.type[present], return_inverse=True)
        onsets, ends = table.onset[present], (table.onset + table.duration)[present]
        codes, onsets, ends = _union(codes, onsets, ends)
        reached = [columns.get(label) or () for label in labels.tolist()]
        counts = np.array([len(each) for each in reached], np.intp)[codes]
        codes = np.array([column for code in codes for column in reached[code]], np.intp)
        codes, onsets, ends = _union(codes, onsets.repeat(counts), ends.repeat(counts))
        return EventTable(onsets, ends - onsets, np.array(names)[codes], name=table.name)


@storable("category vocabulary")
@dataclass(frozen=True)
class Vocabulary:
    """Where new labels are looked up, and the columns that each known label counts for."""

    source: Taxonomy | str
    columns: dict[str, tuple[int, ...]]


def _columns(graph: Taxonomy, name: str, taxonomy: Taxonomy) -> tuple[int, ...]:
    lineage = (name, *graph.ancestors(name))
    return tuple(taxonomy.column(each) for each in lineage if each in taxonomy)


def _match(meant: Mapping[str, str], taxonomy: Taxonomy) -> dict[str, str]:
    """Each label's name in a user's taxonomy, whatever its letter case and spaces."""
    spelt: dict[str, list[str]] = {}
    for name in taxonomy.names:
        spelt.setdefault(spelling(name), []).append(name)
    found = {
        label: [word] if word in taxonomy else spelt.get(spelling(word), [])
        for label, word in meant.items()
    }
    lines: list[str] = []
    for label in (label for label, names in found.items() if len(names) != 1):
        choices = spelt if len(lines) < _MOST_SUGGESTED else {}
        close = [spelt[word][0] for word in get_close_matches(spelling(meant[label]), choices)]
        near = ", ".join(map(repr, found[label] or close))
        lines.append(f"  {label!r}" + (f": the nearest are {near}" if near else ""))
    if lines:
        raise InputError(
            f"{len(lines)} of {len(found)} labels do not name one category of the taxonomy. Add "
            "them to it, map them with senses={label: category}, or list them in ignore=[...]\n"
            + "\n".join(lines)
        )
    return {label: names[0] for label, names in found.items()}


def _union(
    codes: NDArray[np.intp], onsets: NDArray[Any], ends: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Join the events of one code that overlap or touch. Instants stay as they are."""
    instant = ends == onsets
    kind, times = np.tile(codes[~instant], 2), np.concatenate([onsets[~instant], ends[~instant]])
    change = np.repeat([1, -1], len(times) // 2)
    order = np.lexsort((-change, times, kind))
    depth = change[order].cumsum()
    opens, closes = order[(depth == 1) & (change[order] > 0)], order[depth == 0]
    return (
        np.concatenate([kind[opens], codes[instant]]),
        np.concatenate([times[opens], onsets[instant]]),
        np.concatenate([times[closes], ends[instant]]),
    )


def _at_most_one(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.minimum(values, 1))


def _table(stimulus: Any) -> EventTable:
    return require_events(stimulus, "Categories needs labels by time, as read_labels gives")
