"""Where a fit runs and keeps its work."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streams.compute.cluster import current_client
from streams.compute.devices import HOST, Device
from streams.compute.memory import memory_budget, on_budget
from streams.compute.progress import Progress
from streams.storage.files import PathLike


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
    checkpoint: PathLike | bool | None = False
    """A folder, True for one in the cache, False for none, or None to go by the fit's length."""
    progress: Progress | None = None
    client: Any = None

    @classmethod
    def of(
        cls,
        device: str | Device,
        memory: str | float | None,
        checkpoint: PathLike | bool | None = False,
        progress: Progress | None = None,
        given: Any = None,
    ) -> "Resources":
        """From a user's settings and the Dask client in scope. On a cluster they are a worker's.

        An input that is `given` on a card is worked on there.
        """
        client = current_client()
        if client is None:
            chosen, budget = _on_this_machine(device, memory, given)
        else:
            chosen, budget = client.submit(_on_this_machine, device, memory, pure=False).result()
        return cls(chosen, budget, checkpoint, progress, client)


def _on_this_machine(
    device: str | Device, memory: str | float | None, given: Any = None
) -> tuple[Device, int]:
    return on_budget(device, memory, given), memory_budget(memory, HOST)
