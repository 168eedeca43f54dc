"""A design's costly features, apart from any fit: what computing them would take."""

import time
from collections.abc import Sequence

import numpy as np

from encoding.design.recipe import Design, stimulus_for
from encoding.features.base import FeatureSpace
from streams.channels import Channels
from streams.clock import Clock
from streams.compute.devices import Device
from streams.compute.memory import cache_limit, format_size
from streams.compute.stages import Stage
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.matrices import Matrix, MatrixSource
from streams.run import Run
from streams.sources import ArraySource
from streams.storage.cache import EXTRACTING, CachedFeatures, cached_among, lacking
from streams.stream import Stream

_TIMED_SECONDS, _FIRST_TIMED = 0.5, 16


def extraction_stages(
    design: Design, runs: Sequence[Run], device: Device, work: Workspace
) -> list[Stage]:
    """One for each space whose features are cached. Its time is that of a few samples, scaled."""
    features = [design.features(run.stimulus, run.response.clock, device) for run in runs]
    stages, known = [], set[object]()
    for (name, space), matrices in zip(
        design.spaces.items(), zip(*features, strict=True), strict=True
    ):
        stimuli: dict[CachedFeatures, Stream] = {}
        for run, matrix in zip(runs, matrices, strict=True):
            if isinstance(stimulus := stimulus_for(name, run.stimulus), Stream):
                stimuli |= dict.fromkeys(cached_among([matrix]), stimulus)
        if not stimuli:
            continue
        # The layers of a network share their entries.
        wanted = {m: spans for m, spans in lacking(stimuli, work).items() if m.path not in known}
        known |= {each.path for each in wanted if each.path}
        samples = sum(
            len(stimuli[each]) * (last - first) / len(each)
            for each, spans in wanted.items()
            for first, last in spans
        )
        longest = max(stimuli.values(), key=len)
        pace = work.call(seconds_a_sample, space.features, longest, device) if wanted else 0
        size, note = sum(each.size for each in wanted), "" if wanted else "cached"
        if size > cache_limit():
            note = f"over CALCARINE_CACHE_LIMIT, {format_size(cache_limit())}"
        steps = sum(map(len, wanted.values()))
        stages.append(Stage(f"{EXTRACTING} ({name})", steps, samples * pace, disk=size, note=note))
    return stages


def require_room(matrices: Sequence[Matrix], work: Workspace) -> None:
    """Refuse features that would push each other out of the cache."""
    features, limit = cached_among(matrices), cache_limit()
    if sum(each.size for each in features) > limit:
        lacking(features, work)  # which finds their files
        size = sum({each.path or id(each): each.size for each in features}.values())
        if size > limit:
            raise InputError(
                f"these features take {format_size(size)}, and the cache holds "
                f"{format_size(limit)}; set CALCARINE_CACHE_LIMIT to more, or use fewer features"
            )


def stream_of(matrix: Matrix, clock: Clock, columns: Channels, name: str) -> Stream:
    source = (
        ArraySource(matrix, name) if isinstance(matrix, np.ndarray) else MatrixSource(matrix, name)
    )
    return Stream(source, clock.rate, clock.start, columns)


def seconds_a_sample(space: FeatureSpace, stimulus: Stream, device: Device) -> float:
    """For a sample of the stimulus, from ever longer excerpts until one takes a while."""
    features, count = space(stimulus, device=device), _FIRST_TIMED
    features.read(0, 1)  # files and networks are opened
    while True:
        count, started = min(count, len(features)), time.perf_counter()
        features.read(0, count)
        seconds = time.perf_counter() - started
        if seconds > _TIMED_SECONDS or count >= min(len(features), features.source.block):
            return seconds / count * len(features) / len(stimulus)
        count *= 4
