"""The hidden folders in which output is written before it is moved into place.

A writer holds a lock in its folder, which the system lets go of however the writer ends. That is
how a later one tells what a killed process left from what a running one is writing.
"""

import hashlib
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_PREFIX = ".partial-"
_LOCK = f"{_PREFIX}lock"
MACHINE = hashlib.sha256(platform.node().encode()).hexdigest()[:12]
# Some shared file systems lock only within one machine, so a lock tells nothing to the others.
_LOCKED_HERE = _PREFIX + MACHINE
_ABANDONED_SECONDS = 24 * 3600

PREVIOUS = "previous-"
"""Before its name while a draft replaces it, an earlier output waits in the same folder."""


def try_lock(file: Path) -> Any:
    """A lock on `file` that is now held, or None if it was held already."""
    import filelock

    lock = filelock.FileLock(file, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        return None
    return lock


def discard_lock(lock: Any) -> None:
    """Let go of a lock, and remove its file."""
    file = Path(lock.lock_file)
    try:
        file.unlink(missing_ok=True)  # while it is held, so that nobody else takes this file
    except OSError:
        # Windows removes no open file, so there it is just as safe to let go first.
        lock.release()
        with suppress(OSError):
            file.unlink()
    lock.release()


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder in `parent`, and remove it afterwards."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with ExitStack() as stack:
        stack.callback(_remove, folder)
        with suppress(OSError, NotImplementedError):  # without locks, age shows abandonment
            if lock := try_lock(folder / _LOCK):
                stack.callback(lock.release)
                (folder / _LOCKED_HERE).touch()
        yield folder


def clear_abandoned(parent: Path) -> None:
    """Remove the staging folders in `parent` whose writers are gone."""
    with suppress(OSError):  # a folder may be writable and yet not be listed
        for folder in list(parent.glob(f"{_PREFIX}*")):
            # It may be another user's, or vanish meanwhile.
            with suppress(OSError, NotImplementedError):
                if folder.is_dir() and not folder.is_symlink() and _abandoned(folder):
                    _remove(folder)


def _abandoned(folder: Path) -> bool:
    if not (folder / _LOCKED_HERE).exists():
        latest = max(each.lstat().st_mtime for each in (folder, *folder.rglob("*")))
        if time.time() - latest < _ABANDONED_SECONDS:
            return False
    if lock := try_lock(folder / _LOCK):
        lock.release()
    return lock is not None


def _remove(folder: Path) -> None:
    """An earlier output that was moved aside, and then not replaced, is put back first."""
    for previous in folder.glob(f"{PREVIOUS}*"):
        name = previous.name.removeprefix(PREVIOUS)
        if (folder / name).exists() and not (folder.parent / name).exists():
            previous.rename(folder.parent / name)
    shutil.rmtree(folder, ignore_errors=True)
