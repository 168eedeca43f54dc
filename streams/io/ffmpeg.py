"""Opening a file with FFmpeg, alike under every supported PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def open_media(
    path: Path, damaged: Callable[[Path, str], Exception], options: dict[str, str] | None = None
) -> Iterator[Any]:
    """The file's container. `damaged` words FFmpeg's errors. Tags need not be UTF-8."""
    import av

    # PyAV 19 is lenient by itself, and no longer takes the argument.
    strict = int(av.__version__.split(".")[0]) < 19
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if strict else {}
    try:
        with av.open(str(path), container_options=options or {}, **lenient) as container:
            yield container
    except PermissionError:
        raise
    except av.FFmpegError as error:
        raise damaged(path, f'FFmpeg says "{error.strerror}"') from error
