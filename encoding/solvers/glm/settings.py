"""What a GLM is asked to fit, and where each kind of weight lies in a unit's vector."""

from dataclasses import dataclass

from encoding.solvers.family import Family
from streams.matrices import Values


@dataclass(frozen=True, eq=False)
class GLMSettings:
    """`history` and `coupling` are bases over lags, (lags, bases). `alphas` rise."""

    family: Family
    alphas: Values | None
    history: Values | None = None
    coupling: Values | None = None

    @property
    def searches(self) -> bool:
        return self.alphas is None or len(self.alphas) > 1

    @property
    def holds_out(self) -> bool:
        return self.searches or self.coupling is not None

    def layout(self, groups: int, columns: int, units: int) -> "WeightLayout":
        """Of the whole model."""
        coupled = 0 if self.coupling is None else units * self.coupling.shape[1]
        return WeightLayout(
            groups, columns, coupled, 0 if self.history is None else self.history.shape[1]
        )


@dataclass(frozen=True)
class WeightLayout:
    """The number of baselines, then of stimulus, coupling and history weights."""

    n_baselines: int
    n_stimulus: int
    n_coupling: int = 0
    n_history: int = 0

    @property
    def size(self) -> int:
        return self.shared.stop + self.n_history

    @property
    def n_shared(self) -> int:
        """The columns that all units have in common."""
        return self.n_stimulus + self.n_coupling

    @property
    def baselines(self) -> slice:
        return slice(0, self.n_baselines)

    @property
    def stimulus(self) -> slice:
        return slice(self.n_baselines, self.n_baselines + self.n_stimulus)

    @property
    def coupling(self) -> slice:
        return slice(self.stimulus.stop, self.shared.stop)

    @property
    def shared(self) -> slice:
        return slice(self.n_baselines, self.n_baselines + self.n_shared)

    @property
    def history(self) -> slice:
        return slice(self.shared.stop, self.size)
