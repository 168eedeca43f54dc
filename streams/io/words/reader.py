"""Timed words from Praat TextGrids, subtitles and tables."""

import functools
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from streams.errors import InputError, first_true, listed
from streams.events import EventTable
from streams.io.tables.cells import plain, time_name
from streams.io.tables.table import Table, read_table
from streams.io.tables.times import (
    DURATIONS,
    OFFSETS,
    ONSETS,
    UNITS,
    column_seconds,
    refuse_several_runs,
)
from streams.io.text import format_of
from streams.io.words.subtitles import Phrase, read_subtitles
from streams.io.words.textgrid import read_tiers
from streams.storage.files import PathLike, existing

# What aligners and subtitlers write for silence, noise and sounds: sp, {BR}, <eps>, [music].
_BRACKETED = re.compile(r"\{[^{}]*\}|<[^<>]*>|\[[^\[\]]*\]|\([^()]*\)")
_MARKS = frozenset({"sp", "sil", "spn", "sentence_start", "sentence_end", "n/a", "#n/a"})
_WORD_TIER = re.compile(r"(^|_)(words?|ort)(_|$)")
_WORDS = ("word", "words", "text", "token", "transcript")
# These may hold words, but also conditions and trigger codes.
_PERHAPS_WORDS = ("label", "value", "trial_type")
_TIER_COLUMNS = ("tier", "tier_name", "type", "kind", "trial_type")
_RUN = re.compile(r"(run|session|story|section|chapter|part|file|filename)(_id|_name|_number|_no)?")
_SUMMARY = re.compile(r"(grand_)?totals?|sum|mean|average")
_LONG_ENOUGH = 20  # rows, to judge a column by
_SLOWEST_SPEECH = 30.0  # seconds a word


def read_words(
    path: PathLike,
    *,
    tier: str | None = None,
    column: str | None = None,
    unit: str = "s",
    start: float = 0,
) -> EventTable:
    """A transcript as events in spoken order, whose `type` is the word as it is written.

    Marks of silence and noise, such as `sp`, `{BR}` and `[music]`, are left out. Words that share
    a subtitle, an interval or a row are spread evenly over it.

    Parameters
    ----------
    path
        A .TextGrid, .srt or .vtt file, or a table of words with onsets, and ends or durations.
    tier
        Of a TextGrid, or of a table with a column `tier` or `type`. By default the only tier, or
        the only one named for words.
    column
        The table's column of words, if it has another name than `word` or `text`.
    unit : {"s", "ms"}
        Of a table's times, where the names of its columns do not say.
    start
        When the transcript's time zero was, in seconds on the response's clock.
    """
    file = existing(path, "transcript")
    kind = format_of(file)
    if unit not in UNITS:
        raise InputError(f'unit must be "s" or "ms", not {unit!r}')
    if tier is not None and kind in (".srt", ".vtt"):
        raise InputError(f"{file} holds subtitles, which have no tiers; leave `tier` out")
    if (column is not None or unit != "s") and kind in (".textgrid", ".srt", ".vtt"):
        raise InputError(f"{file} is not a table; leave `column` and `unit` out")
    if file.is_file() and not file.stat().st_size:
        phrases = []
    elif kind == ".textgrid":
        tiers = read_tiers(file)
        phrases = tiers[_chosen_tier(file, [each.name for each in tiers], tier)].entries
    elif kind in (".srt", ".vtt"):
        phrases = read_subtitles(file)
    else:
        phrases = _from_table(_rows_of_tier(read_table(file, "transcript"), tier), column, unit)
    words = _spread(phrases, start, str(file))
    if not len(words):
        raise InputError(
            f"{file} is an empty transcript: it holds no words, or only marks of silence and "
            "noise. Check the file, and the `tier` or `column`"
        )
    return words


@functools.lru_cache(maxsize=2**14)
def _words_in(text: str) -> tuple[str, ...]:
    pieces = _BRACKETED.sub(" ", text).split()
    return tuple(w for w in pieces if w.casefold() not in _MARKS and any(map(str.isalnum, w)))


def _spread(phrases: Sequence[Phrase], start: float, name: str) -> EventTable:
    """Each phrase's words, evenly over its time."""
    words = [_words_in(text) for _, _, text in phrases]
    counts = np.fromiter(map(len, words), np.intp, len(words))
    begin, end = (np.repeat([phrase[at] for phrase in phrases], counts) for at in (0, 1))
    place = np.arange(len(begin)) - np.repeat(np.cumsum(counts) - counts, counts)
    step = (end - begin) / np.repeat(counts, counts)
    return EventTable(begin + place * step + start, step, list(chain(*words)), name=name)


def _chosen_tier(path: Path, names: Sequence[str], wanted: str | None) -> int:
    if wanted is None:
        found = [name for name in names if _WORD_TIER.search(plain(name)) or len(names) == 1]
    else:
        found = [name for name in names if name == wanted]
        found = found or [name for name in names if plain(name) == plain(wanted)]
    if len(found) > len(set(found)):
        raise InputError(f"{path} has several tiers named {found[0]!r}; rename all but one")
    if len(found) != 1:
        problem = "no one tier of words" if wanted is None else f"no tier {wanted!r}"
        raise InputError(f"{path} has {problem}; pass tier= with one of {listed(names)}")
    return names.index(found[0])


def _rows_of_tier(table: Table, tier: str | None) -> Table:
    """Praat and aligners list words and phones together, with a column that says which is which."""
    for column in (at for name in _TIER_COLUMNS if (at := table.find(name)) is not None):
        cells = table.texts(column)
        names = list(dict.fromkeys(cells))
        # A column that holds the words themselves has "word" among many others.
        of_words = len(names) < _LONG_ENOUGH and any(_WORD_TIER.search(plain(n)) for n in names)
        declared = column in (table.find("tier"), table.find("tier_name"))
        named = tier is not None and plain(tier) in map(plain, names)
        if names and (declared or named or (of_words and _word_columns(table) != [column])):
            chosen = names[_chosen_tier(table.path, names, tier)]
            return table.select([row for row, cell in enumerate(cells) if cell == chosen])
    if tier is not None:
        raise InputError(f"{table.path} has no tier {tier!r} in a column `tier` or `type`")
    return table


def _word_columns(table: Table) -> list[int]:
    """The columns that may hold the words, the likeliest first."""

    def varied(column: int) -> bool:
        texts = {cell for cell in table.texts(column) if any(map(str.isalpha, cell))}
        return len(texts) > 2 or len(table) < _LONG_ENOUGH

    named = ((name, table.find(name)) for name in (*_WORDS, *_PERHAPS_WORDS))
    return [at for name, at in named if at is not None and (name in _WORDS or varied(at))]


def _from_table(table: Table, column: str | None, unit: str) -> list[Phrase]:
    columns: list[int | None]
    if table.names is None and table.width == 3 and column is None:  # Audacity's labels
        words, columns = 2, [0, 1, None]
    else:
        named = _word_columns(table) if column is None else []
        advice = ". Name the column of words with column="
        words = named[0] if named else table.column(column or "word", advice)
        columns = [_time_column(table, names) for names in (ONSETS, OFFSETS, DURATIONS)]
    if (first := columns[0]) is None:
        raise InputError(f"{table.path} has no column 'onset' or 'start': {table.contents}")
    table = _spoken_rows(table, words, first, unit)
    onset = column_seconds(table, first, unit)
    last = columns[1] if columns[2] is None else columns[2]
    table.require_finite(onset, first, "give the word a time, or delete its row")
    refuse_several_runs(table, table.like(_RUN), onset)
    duration = np.zeros(len(onset))
    if last is not None:
        duration = column_seconds(table, last, unit) - (onset if columns[2] is None else 0)
        duration[np.isnan(duration)] = 0
        if (row := first_true((duration < 0) | np.isinf(duration))) is not None:
            raise InputError(f"{table.where(row, last)}: a word cannot last {duration[row]:g} s")
    texts = table.texts(words)
    counts = np.array([len(_words_in(text)) for text in texts], int)
    # Without ends, the time to the next word shows the unit.
    pace = duration / counts if duration.any() else np.diff(onset) / counts[:-1]
    if (duration.any() or len(pace) >= _LONG_ENOUGH) and np.median(pace) > _SLOWEST_SPEECH:
        raise InputError(
            f"{table.path}: most words would last over {_SLOWEST_SPEECH:g} s; if its times are in "
            'milliseconds, pass unit="ms"'
        )
    return list(zip(onset.tolist(), (onset + duration).tolist(), texts, strict=True))


def _spoken_rows(table: Table, words: int, first: int, unit: str) -> Table:
    """Without the rows of silence, and a spreadsheet's row of totals."""
    rows = [row for row, text in enumerate(table.texts(words)) if _words_in(text)]
    last = len(table) - 1
    if last > 1 and any(_SUMMARY.fullmatch(plain(cell)) for cell in table.row(last)):
        times = column_seconds(table.select(range(last)), first, unit)
        named = _SUMMARY.fullmatch(plain(table.row(last)[first]))
        time = np.nan if named else column_seconds(table.select([last]), first, unit)[0]
        # A story may end in the word "total", but not at the sum of all its other times.
        summaries = np.nansum(times), np.nansum(times) / max(1, np.isfinite(times).sum())
        if np.isnan(time) or np.isclose(time, summaries, rtol=1e-3, atol=0.005).any():
            rows = [row for row in rows if row != last]
    return table.select(rows)


def _time_column(table: Table, names: Sequence[str]) -> int | None:
    """A column such as `start`, `Word onset` or `End time (ms)`."""
    for name in names:
        if alike := table.like(time_name([f"(?:word_?)?{name}"])):
            return table.find((table.names or [])[alike[0]])  # refuses two columns of one name
    return None
