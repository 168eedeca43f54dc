"""The HTML file: written from a report's content, which can be read back out of it."""

import base64
import hashlib
import json
import re
from importlib import resources
from pathlib import Path
from typing import Any

from streams.storage.files import PathLike, atomic

FORMAT = ["calcarine report", 1]

_SCRIPTS = ("data.js", "plots.js", "viewer.js", "table.js", "responses.js", "main.js")
_CONTENT = re.compile(rb'<script type="application/json" id="content">([^<]*)</script>')


def write_page(path: PathLike, content: dict[str, Any], overwrite: bool) -> Path:
    import jinja2

    def asset(name: str) -> str:
        return (resources.files(__package__) / "assets" / name).read_text("utf-8")

    script = '"use strict";\n' + "\n".join(map(asset, _SCRIPTS))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    text = environment.from_string(asset("page.html")).render(
        **content,
        style=asset("style.css"),
        script=script,
        # The browser runs this script alone, and may fetch nothing.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        content=json.dumps({"format": FORMAT, **content}, allow_nan=False).replace("<", "\\u003c"),
    )
    with atomic(path, overwrite=overwrite) as draft:
        draft.write_bytes(text.encode("utf-8", "replace"))  # a file's name may not be valid text
    return Path(path).expanduser().absolute()


def read_page(path: Path) -> dict[str, Any] | None:
    """None unless the file is a report of this format."""
    try:
        found = _CONTENT.search(path.read_bytes())
        content = dict(json.loads(found[1])) if found else {}
    except (FileNotFoundError, IsADirectoryError, ValueError, TypeError):
        return None
    return content if content.pop("format", None) == FORMAT else None
