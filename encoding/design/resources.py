"""Where a fit runs and keeps its work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streams.compute.cluster import current_client
from streams.compute.devices import HOST, Device, check_device_name, resolve_device
from streams.compute.memory import memory_budget, on_budget
from streams.compute.progress import Progress
from streams.compute.scratch import Scratch
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.storage.files import PathLike

Checkpoint = PathLike | bool | None
"""A folder, True for one in the cache, False for none, or None to go by the job's length."""


@dataclass(frozen=True)
class IfNeeded:
    """A checkpoint folder, which a short fit that stays in this process's memory does without."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class Resources:
    device: Device
    budget: int
    """Bytes on the host. A card's are its `room`."""
    checkpoint: Checkpoint = False
    progress: Progress | None = None
    client: Any = None
    post: Path | None = None
    """As a Workspace's."""

    @classmethod
    def of(
        cls,
        device: str | Device,
        memory: str | float | None,
        checkpoint: Checkpoint = False,
        progress: Progress | None = None,
        given: Any = None,
    ) -> "Resources":
        """From a user's settings and the Dask client in scope. On a cluster they are a worker's.

        An input that is `given` on a card is worked on there.
        """
        work = Workspace(None, current_client(), progress)
        return cls.on(work, device, memory, checkpoint, given if work.client is None else None)

    @classmethod
    def on(
        cls,
        work: Workspace,
        device: str | Device,
        memory: str | float | None,
        checkpoint: Checkpoint = False,
        given: Any = None,
    ) -> "Resources":
        """Those of the place where `work` runs its steps."""
        chosen, budget = work.call(_on_this_machine, device, memory, given)
        return cls(chosen, budget, checkpoint, work.progress, work.client, work.post)

    @property
    def work(self) -> Workspace:
        """For steps whose results stay in memory."""
        return Workspace(None, self.client, self.progress, post=self.post)

    @contextmanager
    def workspace(
        self,
        name: Callable[[], str],
        long: bool,
        spills: bool = False,
        final: tuple[type[Exception], ...] = (),
    ) -> Iterator[Workspace]:
        """For a job's steps: in memory, on scratch files, or in a checkpoint of that `name`.

        After an error that is `final`, nothing will resume the job.
        """
        checkpoint = long if self.checkpoint is None else self.checkpoint
        needless = checkpoint is False or (isinstance(checkpoint, IfNeeded) and not long)
        if needless and not spills and self.client is None:
            yield self.work
            return
        key = None if checkpoint is False else name()
        if key and not isinstance(checkpoint, bool):
            folder = Path(checkpoint).expanduser().absolute() / key
            yield Workspace(folder, self.client, self.progress, durable=True)
            return
        scratch = Scratch(key)
        try:
            yield Workspace(scratch.path, self.client, self.progress, scratch, key is not None)
        except final:
            scratch.finish()
            raise
        except BaseException:
            scratch.abandon()
            raise
        scratch.finish()


def device_here(device: str | Device) -> Device:
    """The device that was named for a cluster's workers if this process has it, or else its own."""
    try:
        return resolve_device(device)
    except InputError:
        if not isinstance(device, Device):
            check_device_name(device)
        return resolve_device("auto")


def _on_this_machine(
    device: str | Device, memory: str | float | None, given: Any = None
) -> tuple[Device, int]:
    return on_budget(device, memory, given), memory_budget(memory, HOST)
