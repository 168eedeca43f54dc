"""Labels as a stimulus, so that a labelled movie is known again, and folds that keep it whole."""

from collections.abc import Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from decoding.targets import AT_ONCE
from encoding.features.categories.taxonomy import Taxonomy
from encoding.holdout.folds import Folds, contiguous_blocks, dealt_groups, holds_out_runs
from encoding.holdout.showings import showings_of
from streams.events import EventTable
from streams.run import Run


def as_scenes(run: Run, present: NDArray[np.bool_], taxonomy: Taxonomy) -> Run:
    """The run with events for its stimulus: one for each label of each stretch of like samples."""
    if isinstance(run.stimulus, EventTable):
        return run
    specific = present.copy()  # less the ancestors that each label implies
    for column in range(len(taxonomy)):
        specific[:, list(taxonomy.parents[column])] &= ~present[:, [column]]
    starts = np.flatnonzero(np.append(True, np.diff(specific, axis=0).any(axis=1)))
    seconds = np.diff(starts, append=len(specific)) / float(run.response.rate)
    scene, label = np.nonzero(specific[starts])
    labelled = copy(run)
    labelled.stimulus = EventTable(run.response.times[starts][scene], seconds[scene], label)
    return labelled


def splits_of(scenes: Sequence[Run], lengths: Sequence[int], span: int, together: bool) -> Folds:
    """Hold out whole stimuli, or else whole runs, or else blocks: whichever leaves enough.

    `lengths` counts the samples of each run that are fitted.
    """
    stimuli = [showings_of(scenes, AT_ONCE).first_runs()] if together else []
    for groups in (*stimuli, np.arange(len(scenes))):
        if holds_out_runs(np.bincount(groups, lengths).astype(int)):
            return dealt_groups(np.repeat(groups, lengths))
    return contiguous_blocks(sum(lengths), span)
