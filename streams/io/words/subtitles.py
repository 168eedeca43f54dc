"""SubRip and WebVTT cues as timed text, without their markup and their speakers' names."""

import html
import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from streams.errors import InputError
from streams.io.tables.times import TIME, seconds
from streams.io.text import read_text

Phrase = tuple[float, float, str]
"""When some text begins and ends, in seconds."""

_TIMING = re.compile(rf"\s*({TIME})\s*-+>\s*({TIME})(?:\s.*)?")
_LIKE_TIMING = re.compile(r"\s*-?\d+:\d+.*->|\s*\d+:\d+:\d+[.,]\d")
_NOT_A_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
_STAMP = re.compile(rf"<({TIME})>")
_BREAK = re.compile(r"<br\s*/?>|\\[Nnh]", re.IGNORECASE)
_TAG = re.compile(r"<rt>.*?</rt>|</?[A-Za-z][^<>]*>|\{\\[^{}]*\}")
_HIGHLIGHT = re.compile(r"<(u|b|font)\b[^<>]*>(.*?)</\1>", re.IGNORECASE)
_TURN = re.compile(r"^\s*(?:>>+|[-–—♪♫#]+(?!\d))\s*|[♪♫]")
_NAME = re.compile(r"\s*([^\W\d_][\w .'#-]{0,39}?)\s*(?:\([^()]*\)\s*)?:(?:\s+|$)")
_DASH = re.compile(r"(—|–|--+|…|\.{3})(?=\w)")
# Roll-up captions show each line again above the next. So many repeats are no chance.
_ROLLING = 0.4


@dataclass
class _Cue:
    begin: float
    end: float
    lines: list[str]


def read_subtitles(path: Path) -> list[Phrase]:
    """Each cue, cut at the time stamps inside it."""
    cues = _cues(path, read_text(path).split("\n"))
    _keep_highlights(cues)
    for cue in cues:
        text = html.unescape(_TAG.sub("", _BREAK.sub("\n", "\n".join(cue.lines))))
        cue.lines = [_TURN.sub("", line) for line in text.split("\n") if line.strip()]
    _drop_rolled_lines(cues)
    _drop_speakers(cues)
    _end_at_the_next([cue for cue in cues if any(cue.lines)])
    phrases = []
    for cue in cues:
        parts = _STAMP.split(_DASH.sub(r"\1 ", " ".join(cue.lines)))
        times = [
            cue.begin,
            *(min(max(seconds(t), cue.begin), cue.end) for t in parts[1::2]),
            cue.end,
        ]
        for (begin, end), text in zip(pairwise(times), parts[::2], strict=True):
            phrases.append((begin, max(begin, end), text))
    return phrases


def _cues(path: Path, lines: list[str]) -> list[_Cue]:
    cues: list[_Cue] = []
    skipping = True
    for at, line in enumerate(lines):
        opens_block = at == 0 or not lines[at - 1].strip()
        if timing := _TIMING.fullmatch(line):
            cues.append(_Cue(seconds(timing[1]), seconds(timing[2]), []))
            skipping = False
            if cues[-1].end < cues[-1].begin:
                raise InputError(f"{path}, line {at + 1}: the cue ends before it begins")
        elif _LIKE_TIMING.match(line):
            raise InputError(
                f"{path}, line {at + 1}: {line.strip()!r} is not a cue's times; write them as "
                "00:01:02,500 --> 00:01:04,000"
            )
        elif opens_block and _NOT_A_CUE.match(line) and "WEBVTT" in lines[0]:
            skipping = True
        elif not skipping and not _names_cue(lines, at, opens_block):
            cues[-1].lines.append(line)
    if not cues and any(map(str.strip, lines)) and "WEBVTT" not in lines[0]:
        raise InputError(f"{path} has no cue times, such as 00:01:02,500 --> 00:01:04,000")
    return cues


def _names_cue(lines: list[str], at: int, opens_block: bool) -> bool:
    """Whether a line is the number or the identifier of the cue that follows."""
    following = [*lines[at + 1 : at + 3], "", ""]
    after_times = any(_TIMING.fullmatch(line) for line in lines[max(0, at - 2) : at])
    counter = lines[at].strip().isdigit()
    if _TIMING.fullmatch(following[0]):
        return opens_block or counter
    # In a file whose line ends were doubled, a blank line follows each line.
    spaced = not following[0].strip() and _TIMING.fullmatch(following[1]) is not None
    return counter and opens_block and spaced and not after_times


def _keep_highlights(cues: list[_Cue]) -> None:
    """Whisper and karaoke tools show a whole line once for each word, with that word marked."""
    for _, same in groupby(cues, lambda cue: _TAG.sub("", " ".join(cue.lines)).split()):
        group = list(same)
        marks = [list(_HIGHLIGHT.finditer(" ".join(cue.lines))) for cue in group]
        if len({found[-1].start() for found in marks if found}) > 1:
            for cue, found in zip(group, marks, strict=True):
                cue.lines = [mark[2] for mark in found[-1:]]


def _end_at_the_next(cues: list[_Cue]) -> None:
    """Automatic captions stay up while the next are spoken, which would shuffle their words."""
    for cue, following in pairwise(cues):
        if cue.begin < following.begin < cue.end <= following.end:
            cue.end = following.begin


def _drop_rolled_lines(cues: list[_Cue]) -> None:
    shown = [[_STAMP.sub("", line).split() for line in cue.lines] for cue in cues]
    repeated = [
        max((n for n in range(1, len(now) + 1) if now[:n] == before[-n:]), default=0)
        for before, now in pairwise([[], *shown])
    ]
    grown = any(0 < count < len(cue.lines) for cue, count in zip(cues, repeated, strict=True))
    if grown and sum(map(bool, repeated)) > _ROLLING * len(cues):
        for cue, count in zip(cues, repeated, strict=True):
            del cue.lines[:count]


def _drop_speakers(cues: list[_Cue]) -> None:
    """A name before a colon is a speaker's if it is in capitals, numbered, or comes again."""
    found = [(cue, at, _NAME.match(line)) for cue in cues for at, line in enumerate(cue.lines)]
    counts = Counter(match[1] for _, _, match in found if match)
    for cue, at, match in found:
        if match and len(words := match[1].split()) <= 4:
            titled = all(not word[0].islower() for word in (words[0], words[-1]))
            if match[1].isupper() or (titled and (counts[match[1]] > 1 or words[-1].isdigit())):
                cue.lines[at] = cue.lines[at][match.end() :]
