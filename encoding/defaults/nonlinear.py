"""The further lags that a nonlinear regressor needs.

Squares of the features, and their products at one time, are scanned like any features. A product
across lags, or among too many features to list, still makes the size of the response follow the
size of each factor, at that factor's own lag.
"""

from dataclasses import replace

import numpy as np

from encoding.defaults.excerpts import about_mean
from encoding.defaults.scan import Delay, components, find_delay
from encoding.defaults.windows import Window, spanning
from streams.matrices import Flags, Values

_FACTORS, _MOST_VALUES = 24, 2**23
# The variance of a column's size, as a share of its own. It is 0.36 if the column is normal.
_ONE_SIZE = 0.05


def with_nonlinear_lags(
    linear: Delay | None, X: Values, Y: Values, valid: Flags, reach: int, usual: Window | None
) -> Delay | None:
    """The `linear` delay, widened to the lags at which X bears on Y in other ways."""
    if not X.size or not Y.size or not X.any():
        return linear
    sizes, strengths = (
        about_mean(np.abs(X)),
        about_mean(np.where(valid[:, None], np.abs(Y), np.nan)),
    )
    varied = sizes.var(axis=0) > _ONE_SIZE * X.var(axis=0)
    squares = about_mean(X[:, varied].clip(-4, 4) ** 2)
    scans = [(squares, Y), (_products(X), Y), (sizes[:, varied], strengths)]
    found = [find_delay(*each, valid, reach, usual) for each in scans]
    shown = [each for each in found if each and each.peak >= 0 and each.evidence == "clear"]
    if linear and linear.peak >= 0 and linear.evidence != "hint":
        shown.insert(0, linear)
    elif shown:
        shown[0] = replace(shown[0], explained=0)
    else:
        return linear
    first, last = spanning([(each.first, each.last) for each in shown])
    return replace(shown[0], first=first, last=last, hidden=bool(2 * varied.sum() < len(varied)))


def _products(X: Values) -> Values:
    """Of each pair of the leading components."""
    U = components(X, min(_FACTORS, int(np.sqrt(2 * _MOST_VALUES / len(X)))))[0]
    U = (U * np.sqrt(len(U))).clip(-4, 4)
    one, other = np.triu_indices(U.shape[1], 1)
    return about_mean(U[:, one] * U[:, other])
