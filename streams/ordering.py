"""Sorting names as people count: 2 before 10."""

import re
from collections.abc import Iterable
from typing import Any


def natural_key(text: str) -> list[int | str]:
    """A sorting key that puts 2 before 10, and pre2 before Pre10."""
    pieces = re.split(r"([0-9]+)", text.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def natural_order(labels: Iterable[int | str]) -> list[list[int | str]]:
    """A sorting key for several labels, such as a day and a run."""
    return [natural_key(str(each)) for each in labels]


def by_name(name: str) -> tuple[Any, ...]:
    """A sorting key for the paths of files, folder by folder and whatever their endings."""
    return natural_order(name.rpartition(".")[0].split("/")), name
