"""Ridge from the responses that follow a stimulus to its features, with no lagged matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.targets import Targets
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.design.task import Task
from encoding.holdout.exact import first_of
from encoding.holdout.folds import Folds, by_run
from encoding.solvers.contract import PenalisedFit
from encoding.solvers.driver import fit_penalised
from streams.errors import InputError

_COMMON_PENALTIES = 8


def fit_backward(
    targets: Targets,
    responses: Sequence[NDArray[Any]],
    origins: Sequence[NDArray[np.intp]],
    wanted: Sequence[NDArray[Any]],
    allowed: Sequence[NDArray[np.bool_]],
    resources: Resources,
) -> PenalisedFit:
    """Fit the `wanted` values at the `allowed` samples. Those of one origin share a fold.

    The runs are laid end to end, with a baseline between them that no lag can cross.
    """
    gap, band = max(-targets.first, targets.last, 0), targets.forward

    def joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([np.pad(p, [(0, gap)] + [(0, 0)] * (p.ndim - 1)) for p in parts])

    first = first_of(np.concatenate(origins)[np.concatenate(allowed)])
    labels, folds = by_run([int(rows.sum()) for rows in allowed], first, band.n_lags - 1)
    valid = joined(allowed)
    present, compact = np.unique(np.concatenate(labels), return_inverse=True)
    folds = folds.among(present)
    if not len(folds):
        raise InputError(
            "the runs show too few distinct stimuli to hold any out; pass more of them, or use a "
            "Classifier"
        )
    cells = np.zeros(len(valid), np.int32)
    cells[valid] = compact
    inputs = Inputs("The runs", [joined(responses)], joined(wanted), "all", valid)
    given = (cells, Folds(folds.train[:, present], folds.test[:, present]))
    bands = [targets.backward(responses[0].shape[1])]
    task = Task([inputs], bands, resources, given)
    solution = fit_penalised(task)
    if not targets.alike or np.isnan(solution.alpha).all():
        return solution
    # Pixels that are shrunk by different amounts no longer make one picture.
    alphas = np.geomspace(np.nanmin(solution.alpha), np.nanmax(solution.alpha), _COMMON_PENALTIES)
    fits = (fit_penalised(task, np.array([alpha])) for alpha in np.unique(alphas))
    variance = np.asarray(inputs.response)[valid].var(axis=0)
    return max(fits, key=lambda each: float(np.nansum(each.cv_r2 * variance)))


def patterns(responses: NDArray[Any], decoded: NDArray[Any]) -> NDArray[Any]:
    """How each channel changes with each decoded value, the others held still: (values, channels).

    A decoder's weights also cancel noise, so a large weight need not mean a signal. This is
    Cov(ŝ)⁺ Cov(ŝ, y), after Haufe et al. (2014), which can be read as a map.
    """
    centred = decoded - decoded.mean(axis=0, dtype=np.float64)
    spread = np.where(centred.any(axis=0), centred.std(axis=0), 1)
    inverse = np.linalg.pinv(centred / spread, rcond=1e-4) / spread[:, None]
    return np.asarray(inverse.astype(responses.dtype) @ responses)
