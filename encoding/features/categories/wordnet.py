"""WordNet's nouns and verbs, from its database files, whose format is that of wndb(5).

NLTK's reader needs two files that Debian's package lacks, and `wn` reads only XML. Senses are named
as NLTK names them: dog.n.01 is the first noun sense of "dog".
"""

import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache
from importlib.resources.abc import Traversable
from pathlib import Path
from textwrap import shorten

from streams.errors import InputError
from streams.storage.files import PathLike, existing

_PARTS = {"n": "noun", "v": "verb"}
_SENSE = re.compile(r"(.+)\.([nv])(?:\.(\d{1,3}))?")
_IMAGENET = re.compile(r"n(\d{8})")
_HYPERNYM = ("@", "@i")
# WordNet 3.0 makes each of these two verbs a kind of the other.
_CIRCULAR_LINK = ("restrain.v.01", "inhibit.v.04")
# Regular inflections, as (ending, ending of the base form).
_ENDINGS = {
    "n": [("s", ""), ("es", ""), ("ies", "y"), ("men", "man")],
    "v": [("s", ""), ("es", ""), ("ies", "y"), ("ed", ""), ("ed", "e"), ("ing", ""), ("ing", "e")],
}
_SYSTEM_FOLDERS = (
    "/usr/share/wordnet",
    "/usr/share/wordnet-3.0",
    "/usr/local/WordNet-3.0",
)
_LONGEST_GLOSS = 70
_MOST_SUGGESTED = 20
_HOW_TO_GET = (
    "Install it with `apt install wordnet-base` or `python -m nltk.downloader wordnet`, or unpack "
    "WordNet 3.0 from wordnet.princeton.edu and name its folder with wordnet=... or WNSEARCHDIR"
)


@dataclass(frozen=True, eq=False)
class WordNet:
    """The database in a folder, or in a folder of a zip file."""

    folder: Traversable

    def senses(self, label: str) -> list[str]:
        """All that a label can mean: "dog.n.01", "dog.n", "dog", "dogs" or "n02084071"."""
        word = spelling(label)
        if found := _IMAGENET.fullmatch(word):
            return [self._name("n", found[1])] if found[1] in self._data["n"] else []
        parts, number = "nv", None
        if found := _SENSE.fullmatch(word):
            word, parts, number = found.groups()
        if number is not None:
            offsets = self._offsets(parts, word)[int(number) - 1 : int(number)]
            return [self._name(parts, offset) for offset in offsets]
        names = (
            self._name(part, offset)
            for part in parts
            for base in self._base_forms(part, word)
            for offset in self._offsets(part, base)
        )
        return list(dict.fromkeys(names))

    def resolve(
        self, labels: Iterable[str], senses: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """The one sense of each label. One error lists all that have several, or none."""
        chosen = {spelling(word): sense for word, sense in (senses or {}).items()}
        meant = {label: chosen.get(spelling(label), label) for label in sorted(set(labels))}
        found = {label: self.senses(word) for label, word in meant.items()}
        if unclear := [
            label
            for label, names in found.items()
            if len(names) != 1 or self._describes(meant[label])
        ]:
            accounts = [
                self._account(label, meant[label], suggest=at < _MOST_SUGGESTED)
                for at, label in enumerate(unclear)
            ]
            example = next((label for label in unclear if found[label]), None)
            choice = f'"{example}": "{found[example][0]}"' if example else '"dog": "dog.n.01"'
            raise InputError(
                f"{len(unclear)} of {len(found)} labels do not name one noun or verb sense of "
                f"WordNet. Write the sense in place of the word, or give senses={{{choice}, ...}}. "
                "Categories can also ignore=[...] labels, or take a taxonomy of your own"
                "\n" + "\n".join(accounts)
            )
        return {label: names[0] for label, names in found.items()}

    def with_hypernyms(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The parents of these senses, and of all their ancestors."""
        links: dict[str, list[str]] = {}
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in links:
                links[name] = self.hypernyms(name)
                waiting += links[name]
        return links

    def hypernyms(self, name: str) -> list[str]:
        """What a sense is a kind of, or an instance of."""
        fields = self._record(name).partition("|")[0].split()
        pointers = 5 + 2 * int(fields[3], 16)
        starts = range(pointers, pointers + 4 * int(fields[pointers - 1]), 4)
        found = [
            self._name(fields[at + 2], fields[at + 1]) for at in starts if fields[at] in _HYPERNYM
        ]
        return [parent for parent in found if (name, parent) != _CIRCULAR_LINK]

    def gloss(self, name: str) -> str:
        """A sense's definition, without its examples."""
        return self._record(name).partition("|")[2].partition('"')[0].strip(" ;:")

    def names(self, part: str) -> list[str]:
        """Every sense of a part of speech, "n" or "v"."""
        return [self._name(part, offset) for offset in self._data[part]]

    def _account(self, label: str, meant: str, suggest: bool) -> str:
        """Why a label is unclear, and its candidate senses."""
        title = repr(label) if meant == label else f"{label!r}, given as {meant!r},"
        word = spelling(meant)
        word = found[1] if (found := _SENSE.fullmatch(word)) else word
        if candidates := self.senses(meant):
            describes = self._describes(meant)
            title += " may be an adjective or an adverb, or:" if describes else " is ambiguous:"
        else:
            candidates = self.senses(word)
            if not candidates and suggest:
                alike = [w for part in _PARTS for w in self._index[part] if w[:1] == word[:1]]
                close = get_close_matches(word, sorted(set(alike)), n=3, cutoff=0.8)
                candidates = list(dict.fromkeys(n for w in close for n in self.senses(w)[:3]))
            title += " is unknown; the nearest are:" if candidates else " is unknown"
        glosses = {n: shorten(self.gloss(n), _LONGEST_GLOSS, placeholder="...") for n in candidates}
        return "\n".join([f"  {title}", *(f"    {n}: {gloss}" for n, gloss in glosses.items())])

    def _describes(self, label: str) -> bool:
        """Whoever writes "tall" seldom means its only noun, a garment size."""
        return spelling(label) in self._modifiers

    def _base_forms(self, part: str, word: str) -> list[str]:
        """An entry of its own does not rule out a plural: "men" is listed only as a work force."""
        if word in self._irregular[part]:
            return [word, *self._irregular[part][word].split()[1:]]
        endings = () if word.endswith("ss") else _ENDINGS[part]
        return [word, *(word.removesuffix(e) + base for e, base in endings if word.endswith(e))]

    def _offsets(self, part: str, word: str) -> list[str]:
        fields = self._index[part].get(word, "").split()
        return fields[-int(fields[2]) :] if fields else []

    def _name(self, part: str, offset: str) -> str:
        try:
            word = self._data[part][offset].split(maxsplit=5)[4].lower()
            return f"{word}.{part}.{self._offsets(part, word).index(offset) + 1:02d}"
        except (LookupError, ValueError):
            raise InputError(
                f"{self.folder}: the index and the data disagree on {_PARTS[part]} {offset}, so "
                f"this copy of WordNet is damaged. {_HOW_TO_GET}"
            ) from None

    def _record(self, name: str) -> str:
        word, part, number = name.rsplit(".", 2)
        return self._data[part][self._offsets(part, word)[int(number) - 1]]

    @cached_property
    def _index(self) -> dict[str, dict[str, str]]:
        return self._lines("index.{}")

    @cached_property
    def _data(self) -> dict[str, dict[str, str]]:
        return self._lines("data.{}")

    @cached_property
    def _irregular(self) -> dict[str, dict[str, str]]:
        return self._lines("{}.exc")

    @cached_property
    def _modifiers(self) -> frozenset[str]:
        files = [self.folder / name for name in ("index.adj", "index.adv")]
        texts = [file.read_text("utf-8") for file in files if file.is_file()]
        return frozenset(line.partition(" ")[0] for text in texts for line in text.splitlines())

    def _lines(self, pattern: str) -> dict[str, dict[str, str]]:
        """For each part of speech, a file's lines by their first field. The licence is indented."""
        return {
            part: {
                key: line
                for line in (self.folder / pattern.format(name)).read_text("utf-8").splitlines()
                if (key := line.partition(" ")[0])
            }
            for part, name in _PARTS.items()
        }


def open_wordnet(folder: PathLike | None = None) -> WordNet:
    """WordNet from `folder`, WNSEARCHDIR, WNHOME, the system's package or NLTK's data."""
    named = folder or os.environ.get("WNSEARCHDIR") or os.environ.get("WNHOME")
    if named:
        what = "WordNet folder" if folder else "WordNet folder (named by WNSEARCHDIR or WNHOME)"
        if found := _database(existing(named, what)):
            return found
        raise InputError(f"{named} lacks WordNet's files, such as data.noun. {_HOW_TO_GET}")
    for place in _usual_places():
        if place.exists() and (found := _database(place)):
            return found
    raise InputError(f"WordNet was not found. {_HOW_TO_GET}")


def _usual_places() -> Iterator[Path]:
    yield Path(sys.prefix, "share", "wordnet")
    yield from map(Path, _SYSTEM_FOLDERS)
    homes = ["~", sys.prefix, f"{sys.prefix}/share", "/usr/share", "/usr/local/share"]
    homes += [os.environ["APPDATA"]] if "APPDATA" in os.environ else []
    named = filter(None, os.environ.get("NLTK_DATA", "").split(os.pathsep))
    for root in (*named, *(f"{home}/nltk_data" for home in homes)):
        for name in ("wordnet", "wordnet.zip"):
            yield Path(root, "corpora", name).expanduser()


def _database(place: Path) -> WordNet | None:
    root: Traversable = zipfile.Path(place) if zipfile.is_zipfile(place) else place
    files = [
        f for name in _PARTS.values() for f in (f"index.{name}", f"data.{name}", f"{name}.exc")
    ]
    for folder in (root, root / "dict", root / "wordnet"):
        if all((folder / file).is_file() for file in files):
            return _shared(folder) if isinstance(folder, Path) else WordNet(folder)
    return None


@lru_cache(maxsize=1)
def _shared(folder: Path) -> WordNet:
    """Each run's labels are resolved in turn, and the files need reading only once."""
    return WordNet(folder)


def spelling(label: str) -> str:
    """As the index spells it: "Polar Bear" is polar_bear."""
    return "_".join(label.lower().split())
