"""What the experiments found for one channel."""

from dataclasses import dataclass

from encoding.tuning.experiments.best import (
    BestFrames,
    BestStimulus,
)
from encoding.tuning.experiments.colour import (
    ColourTuning,
    Constancy,
)
from encoding.tuning.experiments.field import FieldMap
from encoding.tuning.experiments.form import (
    GratingTuning,
    ShapeTuning,
)
from encoding.tuning.probes.screen import ProbeScreen


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    """The fields of a `Tuning`, which its figure draws."""

    channel: int
    name: str
    screen: ProbeScreen
    blank: float
    delay: float
    peak_lag: float
    """In seconds: the lag at which a frame matters most. NaN if the prediction is constant."""
    field: FieldMap
    colour: ColourTuning | None = None
    constancy: Constancy | None = None
    shape: ShapeTuning | None = None
    gratings: GratingTuning | None = None
    best_stimulus: BestStimulus | None = None
    best_frames: BestFrames | None = None
