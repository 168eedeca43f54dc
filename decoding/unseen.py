"""Decoding only the stimuli that a decoder was not trained on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from streams.run import Run

Result = TypeVar("Result", bound=Any)


class _Trained(Protocol):
    def unseen(self, runs: Sequence[Run], repeats: str | None) -> tuple[dict[int, Run], int]: ...


def on_unseen(
    find: Callable[[list[Run]], Result],
    decoder: _Trained,
    runs: list[Run],
    allow_fitted: bool,
    repeats: str | None,
) -> Result:
    """`find` on what is held out. Its result has each sample's `run`, and `n_left_out`."""
    if allow_fitted:
        return find(runs)
    kept, count = decoder.unseen(runs, repeats)
    result = find(list(kept.values()))
    return replace(result, run=np.array(list(kept))[result.run], n_left_out=count)
