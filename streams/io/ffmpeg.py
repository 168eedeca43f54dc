"""Opening a file with FFmpeg, alike under every supported PyAV."""

from pathlib import Path
from typing import Any


def open_container(path: Path, options: dict[str, str] | None = None) -> Any:
    """The file's container. Titles and other tags that are not UTF-8 do no harm."""
    import av

    # PyAV 19 is lenient by itself, and no longer takes the argument.
    strict = int(av.__version__.split(".")[0]) < 19
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if strict else {}
    return av.open(str(path), container_options=options or {}, **lenient)
