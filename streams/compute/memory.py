"""Memory budgets."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from streams.compute.cluster import current_worker
from streams.compute.devices import HOST, Device, resolve_device
from streams.errors import InputError

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SAFE_SHARE = 0.6
_SMALLEST = 2**20
_NO_LIMIT = 2**60


class OutOfMemoryError(InputError, MemoryError):
    """A job that cannot be done within its memory budget."""


def parse_size(size: str | float) -> int:
    """Bytes in "4GB", "512 MiB" or a plain number."""
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*([kmgt]?)(i?)b?\s*", str(size).lower())
    if not match:
        raise InputError(f'memory must be a size such as "4GB" or "500MB", not {size!r}')
    number, unit, binary = match.groups()
    count = int(float(number) * (1024 if binary else 1000) ** _UNITS[unit])
    if not unit and count < _SMALLEST:
        raise InputError(f'memory={size!r} means {count} bytes; give a unit, as in "{number}GB"')
    return count


def cache_limit(unless_set: float = 20e9) -> float:
    """`CALCARINE_CACHE_LIMIT`, in bytes."""
    limit = os.environ.get("CALCARINE_CACHE_LIMIT")
    return unless_set if limit is None else parse_size(limit)


def format_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count / 1e3:.3g} kB"


def memory_budget(memory: str | float | None, device: Device) -> int:
    """The bytes that a job may use: `memory`, or a safe share of what is free.

    For a card it is what fits both there and on the host, which suits a job whose blocks cross.
    """
    if memory is not None:
        budget = parse_size(memory)
    else:
        limits = [Device().free_memory(), *_free_in_control_groups(), *_share_of_worker()]
        budget = int(_SAFE_SHARE * min(limits))
    return budget if device.is_host else min(budget, device.room or device.within().room)


def on_budget(device: str | Device, memory: str | float | None, given: Any = None) -> Device:
    """As `resolve_device`, with no more than `memory` as a card's room."""
    chosen = resolve_device(device, given)
    if memory is None or chosen.room <= parse_size(memory):
        return chosen
    return replace(chosen, room=parse_size(memory))


def with_room(device: Device, size: int) -> Device:
    """`device` if it has room for `size` bytes at once, and otherwise the processor."""
    return device if device.is_host or size <= device.room else HOST


def check_room(size: int, budget: int, instead: str) -> None:
    """Refuse to make weights that would not fit in memory."""
    if size > budget:
        raise OutOfMemoryError(
            f"these weights take {format_size(size)}, and the memory budget is "
            f"{format_size(budget)}; ask for a block of them at a time with {instead}"
        )


def _share_of_worker() -> list[int]:
    """What one thread of a Dask worker may take, if this is one."""
    worker = current_worker()
    if worker is None:
        return []
    limit = worker.memory_manager.memory_limit or Device().free_memory()
    return [limit // worker.state.nthreads]


def _free_in_control_groups() -> list[int]:
    """What a container or a SLURM job may still take, which can be far less than the host has."""
    free = []
    for limit, held in _control_group_limits():
        statistics = limit.with_name("memory.stat").read_text().split()
        used = dict(zip(statistics[::2], statistics[1::2], strict=True)).get(held, 0)
        if (text := limit.read_text().strip()).isdigit():
            free.append(int(text) - int(used))
    return free


@functools.cache
def _control_group_limits() -> list[tuple[Path, str]]:
    """The files that limit this process's memory, each with the statistic that it limits."""
    listing = Path("/proc/self/cgroup")
    limits = []
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        root = Path("/sys/fs/cgroup", controllers)
        name, held = ("limit_in_bytes", "total_rss") if controllers else ("max", "anon")
        for folder in (Path(group), *Path(group).parents):
            limit = root / folder.relative_to("/") / f"memory.{name}"
            text = limit.read_text().strip() if limit.exists() else ""
            if text.isdigit() and int(text) < _NO_LIMIT:
                limits.append((limit, held))
    return limits
