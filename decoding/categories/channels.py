"""Choosing the channels that the categories predict best."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from decoding.responses import Preparation, flags
from decoding.targets import Targets
from encoding.encoder import Encoder
from encoding.features.base import WrappedSpace
from encoding.lags import lags_in_samples
from streams.compute.devices import Device
from streams.run import Run


def best_channels(
    preparation: Preparation,
    targets: Targets,
    runs: Sequence[Run],
    count: int,
    device: Device,
    memory: str | float | None,
) -> Preparation:
    """`preparation` for only the `count` channels with the highest cross-validated R² in `runs`."""
    lags = lags_in_samples(targets.first, targets.last, preparation.rate)
    # Wrapped, it keeps its columns, though some of the runs may lack a category.
    encoder = Encoder(WrappedSpace(targets.features), lags, cleaning=preparation.cleaning)
    predicted = encoder.fit(runs, device=device, memory=memory).cv_r2
    best = np.sort(np.argsort(-predicted[preparation.used], kind="stable")[:count])
    level = None if preparation.level is None else preparation.level[best]
    return replace(preparation, used=preparation.used[best], level=level)


def restricted(
    runs: Sequence[Run], seen: Sequence[NDArray[np.bool_]], allowed: NDArray[np.bool_], lag: int
) -> list[Run]:
    """The runs, valid only `lag` after those of their `seen` samples that are `allowed`.

    A run that would keep only a scrap is left out, as it could not be cleaned.
    """
    parts = np.split(allowed, np.cumsum([rows.sum() for rows in seen])[:-1])
    found = []
    for run, rows, part in zip(runs, seen, parts, strict=True):
        if len(part) and part.all():
            found.append(run)
        elif len(part) and part.mean() >= 1 / 3:
            kept = np.isin(np.arange(len(rows)), np.flatnonzero(rows)[part] + lag) & flags(run)
            found.append(copy(run))
            found[-1].valid = kept
    return found
