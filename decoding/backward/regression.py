"""Ridge from the responses that follow a stimulus to its features, with no lagged matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.responses import Joined
from decoding.targets import Targets
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.design.task import Task
from encoding.holdout.exact import first_of
from encoding.holdout.folds import Folds, by_run
from encoding.solvers.contract import PenalisedFit
from encoding.solvers.driver import fit_penalised
from streams.compute.stash import Stash
from streams.errors import InputError
from streams.matrices import Matrix


def fit_backward(
    targets: Targets,
    responses: Sequence[Matrix],
    origins: Sequence[NDArray[np.intp]],
    wanted: Sequence[Matrix],
    allowed: Sequence[NDArray[np.bool_]],
    resources: Resources,
) -> PenalisedFit:
    """Fit the `wanted` values at the `allowed` samples. Those of one origin share a fold.

    The runs are laid end to end, with a baseline between them that no lag can cross.
    """
    gap, band = max(-targets.first, targets.last, 0), targets.forward
    shown = np.concatenate([each[rows] for each, rows in zip(origins, allowed, strict=True)])
    first = first_of(shown) if np.any(shown[1:] <= shown[:-1]) else None
    labels, folds = by_run([int(rows.sum()) for rows in allowed], first, band.n_lags - 1)
    valid = np.concatenate([np.pad(rows, (0, gap)) for rows in allowed])
    del shown, first
    present = np.unique(np.concatenate([np.unique(each) for each in labels]))
    folds = folds.among(present)
    if not len(folds):
        raise InputError(
            "the runs show too few distinct stimuli to hold any out; pass more of them, or use a "
            "Classifier"
        )
    cells = np.zeros(len(valid), np.int32)
    cells[valid] = np.concatenate([present.searchsorted(each).astype(np.int32) for each in labels])
    stash = Stash()
    x, y = (stash.keep(Joined(parts, gap)) for parts in (responses, wanted))
    inputs = Inputs("The runs", [x], y, "all", valid)
    held = stash.used + sum(each.nbytes for each in responses if isinstance(each, np.ndarray))
    given = (cells, Folds(folds.train[:, present], folds.test[:, present]))
    bands = [targets.backward(responses[0].shape[1])]
    task = Task([inputs], bands, resources, given, held=held + 24 * len(valid))
    # Pixels that are shrunk by different amounts no longer make one picture.
    return fit_penalised(task, shared=targets.alike)


def patterns(responses: NDArray[Any], decoded: NDArray[Any]) -> NDArray[Any]:
    """How each channel changes with each decoded value, the others held still: (values, channels).

    A decoder's weights also cancel noise, so a large weight need not mean a signal. This is
    Cov(ŝ)⁺ Cov(ŝ, y), after Haufe et al. (2014), which can be read as a map.
    """
    centred = decoded - decoded.mean(axis=0, dtype=np.float64)
    spread = np.where(centred.any(axis=0), centred.std(axis=0), 1)
    inverse = np.linalg.pinv(centred / spread, rcond=1e-4) / spread[:, None]
    return np.asarray(inverse.astype(responses.dtype) @ responses)
