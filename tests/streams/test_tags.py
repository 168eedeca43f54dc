import re
import subprocess
import sys
from pathlib import Path

from streams.storage.tags import MODULES

ROOT = Path(__file__).parents[2]


def test_the_table_lists_every_stored_class_where_it_is():
    found = {
        tag: ".".join(file.relative_to(ROOT).with_suffix("").parts)
        for package in ("streams", "encoding", "decoding", "calcarine")
        for file in (ROOT / package).rglob("*.py")
        for tag in re.findall(r'^@storable\("(.+)"\)', file.read_text("utf-8"), re.MULTILINE)
    }
    assert found == MODULES


def test_a_class_is_read_back_with_nothing_else_imported():
    code = (
        "from streams.storage.records import decode\n"
        "print(decode({'type': 'lags', 'fields': {'first': 2, 'last': 8}}, None).last)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "8\n"
