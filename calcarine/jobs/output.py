"""The output folder, and the checkpoint folder beside it in which it is prepared.

The checkpoint folder holds a lock, the fit's finished `steps`, the `draft` of the output and, for
an instant, the `previous` output. So a kill at any moment leaves nothing anywhere else, and the
next job finds all that it needs to carry on.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streams.errors import InputError
from streams.storage.files import contents, explaining_full_disk
from streams.storage.staging import clear_abandoned, discard_lock


class BusyError(InputError):
    """Another job is writing the same output."""


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.checkpoint = self.folder.with_name(f"{self.folder.name}.checkpoint")
        self.steps, self._draft, self._previous = (
            self.checkpoint / name for name in ("steps", "draft", "previous")
        )

    @property
    def taken(self) -> bool:
        return self.folder.exists() and (not self.folder.is_dir() or bool(contents(self.folder)))

    @contextmanager
    def locked(self) -> Iterator[None]:
        import filelock

        self.checkpoint.mkdir(parents=True, exist_ok=True)
        file = self.checkpoint / "lock"
        lock = filelock.FileLock(file, thread_local=False)
        with suppress(filelock.Timeout, FileNotFoundError):
            lock.acquire(timeout=0)
        if not lock.is_locked or not file.exists():  # a job that was finishing removed the file
            lock.release()
            raise BusyError(f"another job is writing {self.folder}; wait for it, or stop it")
        try:
            self._tidy()
            yield
        finally:
            self._tidy()
            discard_lock(lock)
            with suppress(OSError):
                self.checkpoint.rmdir()  # only if there are no steps to carry on from

    def _tidy(self) -> None:
        if self._previous.exists() and self._draft.exists() and not self.folder.exists():
            self._previous.rename(self.folder)  # it was stopped between the two renames
        for folder in (self._previous, self._draft):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def fitting(self) -> Iterator[Path]:
        """Yield the folder for steps. Those made from inputs that prove faulty are not kept."""
        before = set(self.steps.glob("*"))
        try:
            yield self.steps
        except InputError as error:
            if not isinstance(error, MemoryError):
                for folder in set(self.steps.glob("*")) - before:
                    self._discard(folder)
                with suppress(OSError):
                    self.steps.rmdir()
            raise

    @contextmanager
    def drafting(self, replaces: Collection[str]) -> Iterator[Path]:
        """Yield an empty folder that then becomes the output.

        Of an earlier output, the files that it `replaces` go. Any others are the user's, and stay.
        """
        with explaining_full_disk(self.folder):
            self._draft.mkdir()
            yield self._draft
        if self.folder.exists():
            clear_abandoned(self.folder)
            self._keep_others(replaces)
            self.folder.rename(self._previous)
        self._draft.rename(self.folder)
        self._tidy()
        self._discard(self.steps)

    def _keep_others(self, ours: Collection[str]) -> None:
        for old in self.folder.iterdir():
            new = self._draft / old.name
            if old.name in ours:
                continue
            if new.exists():
                raise InputError(f"{old} is not calcarine's, and is in the way; move it")
            if old.is_symlink():
                new.symlink_to(old.readlink())
            elif old.is_dir():
                shutil.copytree(old, new, symlinks=True, copy_function=_link)
            else:
                _link(old, new)

    def _discard(self, folder: Path) -> None:
        if folder.exists():  # the rename is at once, so that a kill cannot leave half a step
            shutil.rmtree(folder.rename(self._draft), ignore_errors=True)


def _link(old: str | Path, new: str | Path) -> None:
    try:
        os.link(old, new)
    except OSError:
        shutil.copy2(old, new)
