"""The counts of a clip that was shown several times."""

from fractions import Fraction
from typing import Any

import numpy as np


class Repeats(np.ndarray[Any, np.dtype[np.float32]]):
    """A (repeats, frames, units) array that knows its frames' `rate` and its units' `names`.

    Whatever is cut or computed from it has neither, as its axes may no longer be those.
    """

    rate: Fraction | None = None
    names: tuple[str, ...] | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)
