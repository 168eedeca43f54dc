"""Tables that say which image or clip was shown."""

import numpy as np

from streams.events import EventTable
from streams.io.events import read_events
from streams.io.tables.cells import MISSING
from streams.io.tables.table import read_table
from streams.run import Identity
from streams.storage.files import PathLike


def read_identity(path: PathLike, column: str, onsets: bool) -> Identity:
    """A `column` of names, with a row for each response sample or, with `onsets`, each showing."""
    if onsets:
        shown = read_events(path, type_column=column)
        named = shown.type != "n/a"
        return EventTable(shown.onset[named], shown.duration[named], shown.type[named])
    table = read_table(path, "table of identities", header=True)
    table.require_every_row()
    names = table.texts(table.column(column))
    return np.array(["" if name.casefold() in MISSING else name for name in names])
