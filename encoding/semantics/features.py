"""The features that a space is built on, and where each subject's model has them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.categories.space import Categories
from encoding.features.categories.taxonomy import Taxonomy
from encoding.features.categories.wordnet import spelling
from encoding.features.language.space import LanguageModel
from encoding.features.network.space import Network
from encoding.features.words.space import WordSpace
from encoding.features.words.vocabulary import VocabularySpace
from encoding.semantics.subjects import Subject
from streams.channels import Channels, Columns
from streams.errors import InputError, listed
from streams.matrices import Indices, Values
from streams.storage.records import storable

_PROBE_WORDS = 100
_SAME_BASIS = 0.02


@storable("semantic features")
@dataclass(frozen=True, eq=False)
class SharedFeatures:
    """Named features are matched by name, and any others must be the same in every subject.

    `scale` is the unit of each: that in which the fits penalised it, pooled over the subjects.
    """

    columns: Channels
    scale: Values
    taxonomy: Taxonomy | None = None
    embedding: WordSpace | None = None
    network: str | None = None
    """The hash of a vision network's weights, as other weights give units of the same names."""
    wordnet: str | None = None
    senses: dict[str, str] = field(default_factory=dict)
    """As the subjects' `Categories` had them, for placing labels that are not features."""

    @classmethod
    def of(cls, subjects: Sequence[Subject]) -> Self:
        first, names = subjects[0].space, [_names(each.space.columns) for each in subjects]
        embedding = first.features if isinstance(first.features, WordSpace) else None
        columns = first.columns
        if embedding is None and all(each is not None for each in names):
            union = dict.fromkeys(name for each in names for name in each or ())
            columns = columns if list(union) == names[0] else Columns.of(name=list(union))
        network = first.features.digest if isinstance(first.features, Network) else None
        found = cls(columns, np.ones(len(columns)), _joined_taxonomy(subjects), embedding, network)
        labelled = [s.space.features for s in subjects if isinstance(s.space.features, Categories)]
        found = replace(
            found,
            wordnet=next((str(each.wordnet) for each in labelled if each.wordnet), None),
            senses={spelling(k): v for each in labelled for k, v in (each.senses or {}).items()},
        )
        places = [found.places(each) for each in subjects]
        scales = np.array([each.scale[at] for each, at in zip(subjects, places, strict=True)])
        known = (np.array(places) >= 0) & np.isfinite(scales)
        power = (np.where(known, scales, 0) ** 2).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        return replace(found, scale=np.where(power > 0, np.sqrt(power), 1))

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def names(self) -> list[str]:
        return _names(self.columns) or [f"feature {at}" for at in range(len(self))]

    def places(self, subject: Subject) -> Indices:
        """For each feature, its column in a subject's model, or -1."""
        theirs, features = subject.space.columns, subject.space.features
        embeds = self.embedding is not None or isinstance(features, WordSpace)
        if isinstance(features, Network) and self.network not in (None, features.digest):
            raise _other_features(subject, "its network has other weights")
        if not embeds and _names(self.columns) and (names := _names(theirs)):
            column = {name: at for at, name in enumerate(names)}
            return np.array([column.get(name, -1) for name in self.names], np.intp)
        difference = self.columns.difference(theirs)
        if embeds and not difference and not _embed_alike(self.embedding, features):
            difference = "it gives words other vectors"
        if difference:
            raise _other_features(subject, difference)
        return np.arange(len(self))

    def vectors(self, items: Sequence[str]) -> NDArray[np.float32]:
        """(items, features): a word's embedding, or a category and all that it is a kind of."""
        if self.embedding is not None:
            if isinstance(self.embedding, VocabularySpace):
                _refuse(np.array(items, str)[~self.embedding.knows(items)], "a word with a vector")
            _refuse(np.array([item for item in items if not item.strip()], str), "a word")
            return self.embedding.embed(items)
        column = {name: at for at, name in enumerate(self.names)}
        vectors = np.zeros((len(items), len(self)), np.float32)
        for row, item in zip(vectors, items, strict=True):
            row[[column[name] for name in self._lineage(item) if name in column]] = 1
        what = "a feature of the space" + ", or a kind of one" * (self.taxonomy is not None)
        _refuse(np.array(items, str)[~vectors.any(axis=1)], what)
        return vectors

    def _lineage(self, item: str) -> Sequence[str]:
        if self.taxonomy is None:
            return [item]
        name = item if item in self.taxonomy else self.senses.get(spelling(item), item)
        if name in self.taxonomy:
            return [name, *self.taxonomy.ancestors(name)]
        numbered = all(each[-2:].isdigit() for each in self.taxonomy.names)
        if numbered and (self.wordnet or all(self.taxonomy.glosses)):
            return Taxonomy.from_wordnet([name], wordnet=self.wordnet).names
        return [name]


def _names(columns: Channels) -> list[str] | None:
    names = [str(name) for name in columns.describe().get("name", ())]
    return names if len(set(names)) == len(columns) else None


def _embed_alike(first: object, second: object) -> bool:
    if first is second:
        return True
    if isinstance(first, VocabularySpace) and isinstance(second, VocabularySpace):
        probes = first.vocabulary[:_PROBE_WORDS]
        return np.allclose(first.embed(probes), second.embed(probes), 1e-4, 1e-5)
    if isinstance(first, LanguageModel) and isinstance(second, LanguageModel):
        same = (first.digest, first.layer) == (second.digest, second.layer)
        if not same or first.projection is None or second.projection is None:
            return same and first.projection is second.projection
        # The same stories in another order give the same components, but for rounding.
        ours, theirs = np.asarray(first.projection)[:-1], np.asarray(second.projection)[:-1]
        gaps = np.linalg.norm(ours - theirs, axis=0) / np.linalg.norm(ours, axis=0)
        return bool(np.sqrt(np.mean(gaps**2)) < _SAME_BASIS)
    both = isinstance(first, WordSpace) and isinstance(second, WordSpace)
    return both and type(first) is type(second) and first.content() == second.content()  # type: ignore[attr-defined]


def _other_features(subject: Subject, difference: str) -> InputError:
    advice = "Fit every subject with the same feature space"
    if isinstance(subject.space.features, WordSpace):
        advice += (
            ". Cooccurrence without a corpus, and LanguageModel with `components`, are learnt from "
            "the training stories, so those must be the same too"
        )
    return InputError(
        f"{subject.name} has other features than the space's first subject: {difference}. {advice}"
    )


def _joined_taxonomy(subjects: Sequence[Subject]) -> Taxonomy | None:
    taxonomies = [getattr(each.space.features, "taxonomy", None) for each in subjects]
    parents: dict[str, list[str]] = {}
    glosses: dict[str, str] = {}
    for taxonomy in taxonomies:
        if isinstance(taxonomy, Taxonomy):
            glosses |= dict(zip(taxonomy.names, taxonomy.glosses, strict=True))
            for child, above in taxonomy.parents.items():
                parents.setdefault(taxonomy.names[child], [])
                parents[taxonomy.names[child]] += [taxonomy.names[at] for at in above]
    if not parents:
        return None
    joined = Taxonomy.from_mapping(parents)
    glossed = Taxonomy(joined.names, joined.parents, [glosses[name] for name in joined.names])
    return glossed.subset(glossed.names)


def _refuse(unknown: NDArray[np.str_], what: str) -> None:
    if len(unknown):
        raise InputError(
            f"cannot place {listed(unknown.tolist(), 8)}: each must be {what}. `items` lists those "
            "that the space has"
        )
