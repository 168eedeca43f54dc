"""Praat TextGrids, in the long, short and chronological text forms.

All three are a sequence of numbers and quoted texts. Whatever else they hold is for people.
"""

import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streams.errors import InputError
from streams.io.text import read_text
from streams.io.words.subtitles import Phrase

_TOKEN = re.compile(
    r'"(?P<text>[^"]*+(?:""[^"]*+)*+)"|![^\r\n]*|\[\s*\d*\s*\]'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?![^\s!])"
)
_ADVICE = 'open it in Praat, and choose "Save as text file"'


@dataclass
class Tier:
    """Its `entries` are intervals, or `points` that end when they begin."""

    name: str
    points: bool
    end: float
    entries: list[Phrase] = field(default_factory=list)


def read_tiers(path: Path) -> list[Tier]:
    values = _Values(path)
    chronological = values.take(str).startswith("Praat chronological TextGrid")
    if not chronological and values.take(str) != "TextGrid":
        raise InputError(f"{path} cannot be read as a TextGrid, as it holds another kind of object")
    _, _, count = (values.take(float) for _ in range(3))
    tiers = []
    for _ in range(int(count)):
        kind, name, _, end = (values.take(each) for each in (str, str, float, float))
        tiers.append(tier := Tier(name, kind == "TextTier", end))
        if not chronological:
            _fill(tier, values)
    while chronological and values.next_is(float):
        if (number := values.take(float)) not in range(1, len(tiers) + 1):
            raise InputError(f"{path} names tier {number:g} of {len(tiers)}; {_ADVICE}")
        values.add_entry(tiers[int(number) - 1])
    if values.left:
        raise values.unexpected()
    return tiers


def _fill(tier: Tier, values: "_Values") -> None:
    declared = int(values.take(float))
    while values.next_is(float):
        values.add_entry(tier)
    if values.left and values.left[0][0] not in ("IntervalTier", "TextTier"):
        raise values.unexpected()
    # Some aligners miscount their intervals, which does no harm if those reach the end.
    found = len(tier.entries)
    if found < declared and (not found or tier.entries[-1][1] < tier.end):
        raise InputError(
            f"{values.path} is cut short, with {found} of its {declared} intervals in the tier "
            f"{tier.name!r}; copy or save it again"
        )


class _Values:
    """The file's numbers and texts that are `left` to be read, each with its place."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, read_text(path, _ADVICE)
        self.left: deque[tuple[Any, int]] = deque()
        for token in _TOKEN.finditer(self.text):
            if token["number"]:
                self.left.append((float(token["number"]), token.start()))
            elif token["text"] is not None:
                self.left.append((token["text"].replace('""', '"'), token.start()))
        if not self.next_is(str):
            raise InputError(f"{path} cannot be read as a TextGrid; {_ADVICE}")

    def next_is(self, kind: type) -> bool:
        return bool(self.left) and isinstance(self.left[0][0], kind)

    def take(self, kind: type) -> Any:
        if not self.next_is(kind):
            raise self.unexpected()
        return self.left.popleft()[0]

    def add_entry(self, tier: Tier) -> None:
        place, begin = self.left[0][1] if self.left else 0, self.take(float)
        end = begin if tier.points else self.take(float)
        text = self.take(str)
        if end < begin and text.strip():
            raise InputError(f"{self._where(place)}: {text!r} ends before it begins")
        tier.entries.append((begin, end, text))

    def unexpected(self) -> InputError:
        if not self.left:
            return InputError(f"{self.path} is cut short; copy or save it again")
        value, place = self.left[0]
        return InputError(
            f"{self._where(place)} cannot be read as a TextGrid, at {value!r:.60}; look there and "
            'just above for a missing time, or a " within a text that is not written twice'
        )

    def _where(self, place: int) -> str:
        return f"{self.path}, line {len(self.text[: place + 1].splitlines())}"
