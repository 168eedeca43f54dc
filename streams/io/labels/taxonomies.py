"""Categories and their parents, from a table."""

import re

from streams.errors import InputError
from streams.io.labels.reader import SEPARATORS, split_labels
from streams.io.tables.table import read_table
from streams.storage.files import PathLike

_CHILD = re.compile(r"child|category|label|name|hyponym")
_PARENT = re.compile(r"(parents?|hypernyms?)_?\d*")


def read_parents(path: PathLike) -> dict[str, list[str]]:
    """Each category's parents, from a table with the columns `child` and `parent`."""
    table = read_table(path, "taxonomy", header=True)
    child = table.find("child") if len(table.like(_CHILD)) > 1 else table.one_like(_CHILD)
    columns = table.like(_PARENT)
    if child is None or not columns:
        raise InputError(f"{table.path} needs the columns `child` and `parent`: {table.contents}")
    if not len(table):
        raise InputError(f"{table.path} has a header but no categories")
    names = set(table.texts(child))
    # A parent typed as "Animal" is the category "animal", unless that too has a row of its own.
    spelt = {name.casefold(): name for name in reversed(table.texts(child))}
    parents: dict[str, list[str]] = {}
    for row, cells in enumerate(table.rows):
        if not cells[child]:
            raise InputError(f"{table.where(row, child)} is empty; name the category")
        above = parents.setdefault(cells[child], [])
        for cell in (cells[column] for column in columns):
            for name in [cell] if cell in names else split_labels(cell, SEPARATORS):
                above.append(name if name in names else spelt.setdefault(name.casefold(), name))
    return parents
