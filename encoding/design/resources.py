"""Where a fit runs and keeps its work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from encoding.design.recording import Inputs
from encoding.solvers.ridge.conditioning import TooCoarseError
from encoding.solvers.ridge.plan import Plan
from streams.compute.devices import Device, resolve_device
from streams.compute.memory import memory_budget
from streams.compute.progress import Progress
from streams.compute.scratch import Scratch
from streams.compute.work import Workspace, current_client
from streams.matrices import Flattened, Matrix, row_blocks
from streams.storage.files import PathLike
from streams.storage.fingerprints import code_fingerprint, fingerprint, fingerprint_blocks

# About a minute on two cores. Shorter fits are quicker to repeat than to keep.
_CHECKPOINT_ABOVE = 6e12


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
    ) -> "Resources":
        """From a user's settings and the Dask client in scope. On a cluster they are a worker's."""
        client = current_client()
        if client is None:
            chosen, budget = _on_this_machine(device, memory)
        else:
            chosen, budget = client.submit(_on_this_machine, device, memory, pure=False).result()
        return cls(chosen, budget, checkpoint, progress, client)


def _on_this_machine(device: str | Device, memory: str | float | None) -> tuple[Device, int]:
    chosen = resolve_device(device)
    return chosen, memory_budget(memory, chosen)


@contextmanager
def workspace(
    resources: Resources, plan: Plan, inputs: Sequence[Inputs], settings: Any
) -> Iterator[Workspace]:
    """A workspace for the fit. A checkpoint is named by all that its results depend on."""
    client, progress, checkpoint = resources.client, resources.progress, resources.checkpoint
    long = plan.operations > _CHECKPOINT_ABOVE
    if checkpoint is None:
        checkpoint = long
    needless = checkpoint is False or (isinstance(checkpoint, IfNeeded) and not long)
    if needless and not plan.spills and client is None:
        yield Workspace(progress=progress)
        return
    key = None
    if checkpoint is not False:
        steps = [(each,) for each in inputs]
        content = Workspace(None, client, progress).run("Checking inputs", _fingerprint, steps)
        code = code_fingerprint("streams", "encoding")
        key = fingerprint(content, settings, plan.solver, plan.dtype.name, code)
    if key and not isinstance(checkpoint, bool):
        yield Workspace(
            Path(checkpoint).expanduser().absolute() / key, client, progress, durable=True
        )
        return
    scratch = Scratch(key)
    try:
        yield Workspace(scratch.path, client, progress, keeper=scratch, durable=key is not None)
    except TooCoarseError:
        scratch.finish()  # nothing will resume it
        raise
    except BaseException:
        scratch.abandon()
        raise
    scratch.finish()


def _fingerprint(inputs: Inputs) -> str:
    def content(matrix: Matrix) -> list[Any]:
        known = matrix.source.fingerprint() if isinstance(matrix, Flattened) else None
        return [matrix.shape, known or fingerprint_blocks(row_blocks(matrix))]

    matrices = [content(matrix) for matrix in (*inputs.features, inputs.response)]
    cleaning = inputs.group, inputs.valid, inputs.nuisance, inputs.standardize
    return fingerprint(matrices, *cleaning, inputs.shown and inputs.shown.declared)
