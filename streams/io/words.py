"""Timed words from Praat TextGrids, subtitles and tables."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from streams.errors import InputError, listed
from streams.events import EventTable
from streams.files import PathLike, existing
from streams.io.cells import plain
from streams.io.subtitles import Phrase, read_subtitles
from streams.io.tables import Table, read_table
from streams.io.textgrid import read_tiers
from streams.io.times import (
    DURATIONS,
    OFFSETS,
    ONSETS,
    UNITS,
    column_seconds,
    refuse_several_runs,
    time_name,
)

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
    kind = Path(file.name.lower().removesuffix(".gz")).suffix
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
    timed = [word for phrase in phrases for word in _spread(*phrase)]
    if not timed:
        raise InputError(
            f"{file} is an empty transcript: it holds no words, or only marks of silence and "
            "noise. Check the file, and the `tier` or `column`"
        )
    onset, duration, words = zip(*timed, strict=True)
    return EventTable(np.add(onset, start), duration, words, name=str(file))


def _spread(begin: float, end: float, text: str) -> list[tuple[float, float, str]]:
    pieces = _BRACKETED.sub(" ", text).split()
    words = [w for w in pieces if w.casefold() not in _MARKS and any(map(str.isalnum, w))]
    step = (end - begin) / max(1, len(words))
    return [(begin + at * step, step, word) for at, word in enumerate(words)]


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


def _with_rows(table: Table, rows: Sequence[int]) -> Table:
    return replace(
        table, rows=[table.rows[row] for row in rows], lines=[table.lines[row] for row in rows]
    )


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
            return _with_rows(table, [row for row, cell in enumerate(cells) if cell == chosen])
    if tier is not None:
        raise InputError(f"{table.path} has no tier {tier!r} in a column `tier` or `type`")
    return table


def _word_columns(table: Table) -> list[int]:
    """The columns that may hold the words, the likeliest first."""

    def varied(column: int) -> bool:
        texts = {cell for cell in table.texts(column) if any(map(str.isalpha, cell))}
        return len(texts) > 2 or len(table.rows) < _LONG_ENOUGH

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
    onset, last = (
        column_seconds(table, first, unit),
        columns[1] if columns[2] is None else columns[2],
    )
    table.require_finite(onset, first, "give the word a time, or delete its row")
    parts = [at for at, name in enumerate(table.names or []) if _RUN.fullmatch(plain(name))]
    refuse_several_runs(table, parts, onset)
    duration = np.zeros(len(onset))
    if last is not None:
        duration = column_seconds(table, last, unit) - (onset if columns[2] is None else 0)
        duration[np.isnan(duration)] = 0
        for row in np.flatnonzero((duration < 0) | np.isinf(duration))[:1]:
            raise InputError(f"{table.where(row, last)}: a word cannot last {duration[row]:g} s")
    texts = table.texts(words)
    counts = np.array([len(_spread(0, 0, text)) for text in texts], int)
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
    rows = [row for row, text in enumerate(table.texts(words)) if _spread(0, 0, text)]
    last = len(table.rows) - 1
    if last > 1 and any(_SUMMARY.fullmatch(plain(cell)) for cell in table.rows[last]):
        times = column_seconds(_with_rows(table, range(last)), first, unit)
        named = _SUMMARY.fullmatch(plain(table.rows[last][first]))
        time = np.nan if named else column_seconds(_with_rows(table, [last]), first, unit)[0]
        # A story may end in the word "total", but not at the sum of all its other times.
        summaries = np.nansum(times), np.nansum(times) / max(1, np.isfinite(times).sum())
        if np.isnan(time) or np.isclose(time, summaries, rtol=1e-3, atol=0.005).any():
            rows = [row for row in rows if row != last]
    return _with_rows(table, rows)


def _time_column(table: Table, names: Sequence[str]) -> int | None:
    """A column such as `start`, `Word onset` or `End time (ms)`."""
    for name in names:
        for at, header in enumerate(table.names or []):
            if time_name([f"(?:word_?)?{name}"]).fullmatch(plain(header)):
                table.find(header)  # refuses two columns of one name
                return at
    return None
