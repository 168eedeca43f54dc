"""What the text of a table's cell, or the name of its column, stands for."""

import re
from collections.abc import Iterable

MISSING = frozenset({"", "n/a", "na", "nan", "#n/a", "null", "none"})
# A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"'*[-+=@\t\r]")
FAILED_FORMULA = re.compile(r"#(N/A\b|[A-Z][A-Z/0]+[!?])")
# ELAN writes "Begin Time - ss.msec", which is in seconds.
_UNIT = r"(?P<s>s|secs?|seconds|(?:hh_mm_)?ss_ms(?:ec)?)|(?P<ms>ms|msecs?|milliseconds)"


def plain(name: str) -> str:
    """A column's name without its letter case and punctuation: "Trial Type" is trial_type."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def time_name(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the `plain` form of such a header as "End time (in ms)", for the name `end`."""
    return re.compile(rf"(?:{'|'.join(names)})(?:_?time)?(?:_in)?(?:_(?:{_UNIT}))?")


TIME_NAMES = ("times?", "time_?stamps?", "seconds")
TIME_COLUMN = time_name(TIME_NAMES)


def named_unit(header: str) -> str | None:
    """The unit of time that a header ends in, as "s" or "ms"."""
    found = re.search(rf"_(?:{_UNIT})$", plain(header))
    return found.lastgroup if found else None


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return False
    return True


def is_text(cell: str) -> bool:
    return cell.casefold() not in MISSING and not is_number(cell)


def unguarded(text: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text
