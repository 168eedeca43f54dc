"""The first pass over a fit's runs, whatever regressor follows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.observation import in_pieces
from encoding.design.plan import Plan
from encoding.design.recording import Inputs, Recording, survey
from encoding.holdout.shown import LazyShown, Shown
from encoding.holdout.spread import is_spread
from streams.cleaning import Cleaned
from streams.compute.devices import HOST, Device
from streams.compute.spool import SPOOL
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.matrices import Flattened, LazyMatrix, Matrix

FAULTS = ("", "constant", "not finite", "absent from every run", "diverging")
"""Why a target was not fitted, by its code."""


def with_copies(work: Workspace, inputs: Sequence[Inputs], plan: Plan) -> list[Inputs]:
    """The runs, with private copies of what the fit keeps, or is slow to read again."""
    worth_it, spool = plan.rereads, SPOOL.get()
    if spool is not None:
        spool.confine((plan.budget - plan.memory) // 4)

    def is_slow(matrix: Matrix) -> bool:
        if not isinstance(matrix, LazyMatrix):
            return False
        if not (matrix.spooled and spool):
            return not matrix.seeks_columns
        # Once they are in the spool's files, a second copy costs more than it saves.
        return (work.folder is None and size <= spool.room) or not spool.has_disk_for(size)

    size = sum(
        matrix.dtype.itemsize * math.prod(matrix.shape)
        for each in inputs
        for matrix in (*each.features, each.response)
    )

    def copied(
        stage: str, matrices: dict[str, Matrix], always: bool, at_once: int
    ) -> dict[str, Matrix]:
        wanted = {
            name: matrix
            for name, matrix in matrices.items()
            if always or (worth_it and is_slow(matrix))
        }
        return matrices | dict(zip(wanted, work.copy(stage, wanted, at_once), strict=True))

    x = {f"x{r}-{b}": m for r, each in enumerate(inputs) for b, m in enumerate(each.features)}
    # One at a time, as each spreads over the cores by itself.
    x = copied("Computing features", x, "features" in plan.keeps, 1)
    y = {f"y{r}": each.response for r, each in enumerate(inputs)}
    computed = any(isinstance(each, Flattened) and each.source.computed for each in y.values())
    y = copied("Reading responses", y, "responses" in plan.keeps, 1 if computed else plan.readers)
    return [
        replace(
            each, features=[x[f"x{r}-{b}"] for b in range(len(each.features))], response=y[f"y{r}"]
        )
        for r, each in enumerate(inputs)
    ]


def survey_runs(
    work: Workspace,
    inputs: Sequence[Inputs],
    bands: list[Band],
    find_repeats: bool,
    device: Device = HOST,
    stage: str = "Surveying runs",
) -> tuple[list[Recording], list[Shown]]:
    """The runs' summaries and, to `find_repeats`, what they show.

    The marks of a great many frames stay in a cluster's files.
    """

    def to_mark(each: Inputs) -> LazyShown | None:
        if not (find_repeats and bands[0].identifies):
            return None
        named = {band.name: matrix for band, matrix in zip(bands, each.features, strict=True)}
        return each.shown or LazyShown.of_matrices(named)

    inputs = [replace(each, shown=to_mark(each)) for each in inputs]
    steps = {f"{run}": (each, bands, device) for run, each in enumerate(inputs)}
    recordings, shown, on_disk = [], [], is_spread(sum(len(each.response) for each in inputs), work)
    for each, found in zip(inputs, work.map(stage, survey, steps), strict=True):
        response = Cleaned(each.response, found[1], each.nuisance, each.standardize)
        length = len(each.response)
        recordings.append(
            Recording(each.name, each.group, length, each.valid, each.features, found[0], response)
        )
        marked = each.shown and found[2] and each.shown.keep(found[2], on_disk)
        shown.append(marked or Shown(length, {}))
    return recordings, shown


def where_observed(
    work: Workspace,
    inputs: Sequence[Inputs],
    recordings: Sequence[Recording],
    bands: list[Band],
    device: Device = HOST,
) -> tuple[list[Inputs], list[Recording]]:
    """The runs, with those in which a unit is found or lost cut up, and surveyed again."""
    pairs = zip(inputs, recordings, strict=True)
    cut = [in_pieces(each, recording.response.summary, bands) for each, recording in pairs]
    if not (pieces := [each for own in cut for each in own if each.piece]):
        return list(inputs), list(recordings)
    surveyed = iter(survey_runs(work, pieces, bands, False, device, "Surveying pieces of runs")[0])
    return [each for own in cut for each in own], [
        replace(next(surveyed), piece=each.piece) if each.piece else recording
        for own, recording in zip(cut, recordings, strict=True)
        for each in own
    ]


def find_faults(recordings: list[Recording]) -> NDArray[np.int8]:
    """Each target's code in `FAULTS`."""
    summaries = [each.response.summary for each in recordings]
    broken = np.any([np.isnan(each.variance) & ~each.absent for each in summaries], axis=0)
    absent = np.all([each.absent for each in summaries], axis=0)
    absent &= np.any([np.isnan(each.variance) for each in summaries], axis=0)  # or else constant
    if np.all(broken | absent):
        culprit = next(r for r in recordings if np.isnan(r.response.summary.variance).any())
        raise InputError(
            f"{culprit.name}: every target holds NaN or infinity; leave such samples out, as a "
            "Run's `valid` does"
        )
    varies = np.any([each.variance > 0 for each in summaries], axis=0)
    lowest: dict[str, NDArray[np.float64]] = {}
    for recording, summary in zip(recordings, summaries, strict=True):
        lowest[recording.group] = np.fmin(lowest.get(recording.group, np.nan), summary.mean)
    for recording, summary in zip(recordings, summaries, strict=True):
        varies |= summary.mean > lowest[recording.group]
    return np.select([absent, broken, ~varies], [3, 2, 1]).astype(np.int8)
