"""Folders for a job's intermediate results."""

import shutil
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from streams.storage.files import cache_folder, explaining_full_disk
from streams.storage.staging import MACHINE, discard_lock, staging_folder, try_lock

_ABANDONED_SECONDS = 14 * 24 * 3600


class Scratch:
    """A folder in the cache, or under another `root`, removed when nothing uses it any more.

    A folder with a `key` is a checkpoint: until `finish` is called it outlives the process, and
    the next job with that key takes it over. A job that finds it in use gets a folder of its own.
    """

    def __init__(self, key: str | None = None, root: Path | None = None) -> None:
        root = (root or cache_folder()) / "work"
        with explaining_full_disk(root):
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
            _remove_abandoned(root)
            lock = _try_lock(root / key) if key else None
            self._resumable = [lock is not None]
            self.path = root / (key if key and lock else _private_name())
            self._lock = lock or _try_lock(self.path)
            self.path.mkdir(exist_ok=True)
        self._release = weakref.finalize(self, _release, self.path, self._lock, self._resumable)

    def finish(self) -> None:
        self._resumable[0] = False

    def abandon(self) -> None:
        """Let go of the folder now, so that a second attempt in this process can resume."""
        self._release()


def seen_by_workers(client: Any, folder: Path) -> bool:
    """Whether a cluster's workers see what this process writes in `folder`."""
    with explaining_full_disk(folder):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with staging_folder(folder) as trial:
            return bool(client.submit(Path.is_dir, trial, pure=False).result())


def _private_name() -> str:
    return f"private-{MACHINE}-{uuid.uuid4().hex}"


def _try_lock(folder: Path) -> Any:
    return try_lock(Path(f"{folder}.lock"))


def _release(folder: Path, lock: Any, resumable: list[bool]) -> None:
    if resumable[0]:
        lock.release()
        return
    # The rename makes it vanish at once, so that a kill cannot leave half a checkpoint. Windows
    # refuses it while a file is open, and a later job then removes the folder.
    with suppress(OSError):
        doomed = folder.rename(folder.with_name(_private_name()))
        shutil.rmtree(doomed, ignore_errors=True)
    discard_lock(lock)


def _remove_abandoned(root: Path) -> None:
    """Remove what killed jobs left: this machine's private folders at once, and others when old.

    Some shared file systems lock only within one machine.
    """
    for folder in root.iterdir():
        try:
            old = time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
            stale = folder.is_dir() and (old or folder.name.startswith(f"private-{MACHINE}"))
            if stale and (lock := _try_lock(folder)):
                _release(folder, lock, [False])
        except (FileNotFoundError, PermissionError):
            continue  # another job is removing it
