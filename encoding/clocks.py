"""The samples that a prediction has, when there is no response to give them."""

import math

from encoding.design.recipe import Design, stimulus_for
from streams.clock import Clock, Number, exact
from streams.errors import InputError
from streams.events import EventTable
from streams.run import Stimuli
from streams.stream import Stream


def prediction_clock(design: Design, stimuli: Stimuli, duration: Number | None) -> Clock:
    """Streams last as long as they do. Events are followed until their last lag has passed."""
    given = [stimulus_for(name, stimuli) for name in design.spaces]
    for each in given:
        if not isinstance(each, Stream | EventTable):
            raise TypeError(
                f"predict takes a Stream, events or a Run, not a {type(each).__name__}; wrap "
                "an array with Stream.from_array(array, rate=...)"
            )
    streams, rate = [each for each in given if isinstance(each, Stream)], design.rate
    start = max((each.start for each in streams), default=exact(0))
    if streams:
        stop = min(each.clock.stop for each in streams)
        if duration is not None and start + exact(duration) > stop + 1 / rate:
            raise InputError(f"{streams[0].name} ends at {float(stop):g} s, before `duration`")
    else:
        last = max(each.stop for each in given if isinstance(each, EventTable))
        stop = (math.floor(last * rate) + 1 + max(0, *(b.last for b in design.bands))) / rate
    return Clock.covering(start, stop if duration is None else start + exact(duration), rate)
