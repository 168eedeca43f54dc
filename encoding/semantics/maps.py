"""Where one subject's channels lie in a semantic space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from encoding.results import Maps, Quantities, Quantity, Result, standard
from streams.channels import Channels
from streams.matrices import Values

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, eq=False, repr=False)
class ComponentMaps(Result):
    """`values` is (components, channels), in standard deviations of the space's own channels.

    Channels that were not projected are NaN. `cv_r2` is what each counts for: its cross-validated
    R², or the feature space's part of it.
    """

    values: Values
    cv_r2: Values
    channels: Channels

    @property
    def names(self) -> list[str]:
        return component_names(range(1, len(self.values) + 1))

    @property
    def opacity(self) -> Values:
        """One for channels that are predicted as well as is typical, falling to zero with R²."""
        merit = np.where(np.isfinite(self.values[0]), np.fmax(self.cv_r2, 0), 0)
        typical = (merit**2).sum() / max(merit.sum(), 1e-300)
        return np.asarray(np.minimum(2 * merit / max(typical, 1e-300), 1))

    @property
    def quantities(self) -> Quantities:
        return standard("cv_r2") | {name: Quantity(name, "SD") for name in self.names}

    @property
    def maps(self) -> Maps:
        return {"cv_r2": self.cv_r2, **dict(zip(self.names, self.values, strict=True))}

    @property
    def main_map(self) -> str:
        return self.names[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        shown, (count, total) = np.isfinite(self.values[0]).sum(), self.values.shape
        return f"ComponentMaps({count} components; {shown:,} of {total:,} channels)"


def component_names(numbers: Sequence[int]) -> list[str]:
    return [f"PC{number}" for number in numbers]
