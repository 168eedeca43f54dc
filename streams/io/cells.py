"""What the text of a table's cell or column name stands for."""

import re

MISSING = frozenset({"", "n/a", "na", "nan", "#n/a", "null", "none"})
# A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"'*[-+=@\t\r]")
FAILED_FORMULA = re.compile(r"#(N/A\b|[A-Z][A-Z/0]+[!?])")
TIME_COLUMN = re.compile(r"(time|times|timestamp|seconds)(_m?s|_sec)?")


def plain(name: str) -> str:
    """A column's name without its letter case and punctuation: "Trial Type" is trial_type."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return False
    return True


def is_text(cell: str) -> bool:
    return cell.casefold() not in MISSING and not is_number(cell)


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text
