"""A signal's values as basis functions, so that a linear fit draws any smooth tuning curve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.bases.functions import Shape, bumps, check_family
from encoding.features.checks import require_stream
from streams.channels import Columns
from streams.clock import Clock
from streams.compute.devices import Device
from streams.errors import InputError
from streams.signals.averages import averaged, mapped_beneath
from streams.storage.records import storable
from streams.stream import Stream

Limits = tuple[float, float]

_MOST_FUNCTIONS = 20_000


@storable("basis")
@dataclass(frozen=True)
class Basis(FeatureSpace):
    """Overlapping bumps over the values of a signal, such as speed, heading or position.

    Each response sample gets the mean of the bumps over its time. The bumps are taken before any
    averaging, so 359° and 1° never make 180°. `tuning_curves` draws what a model made of them.

    Parameters
    ----------
    shape : {"spline", "raised_cosine", "log_cosine", "circular"}, or one for each column
        Cubic B-splines; raised cosines; raised cosines that are narrow at the low end; or splines
        that wrap around, for an angle.
    n : int, or one for each column
        With one number, each column gets that many functions, and their effects add. With one for
        each column, such as (12, 12) for x and y, the functions tile the columns' joint space.
    span : (low, high), or one for each column
        By default the range of the training runs. Values beyond it count as its ends. A circular
        column needs one whole turn, such as (0, 360). None stands for the default in one column.

    Examples
    --------
    >>> Basis("circular", 4, span=(0, 360)).evaluate([0, 360]).round(2)
    array([[0.67, 0.17, 0.  , 0.17],
           [0.67, 0.17, 0.  , 0.17]])
    """

    shape: Shape | tuple[Shape, ...] = "spline"
    n: int | tuple[int, ...] = 10
    span: Limits | Sequence[Sequence[float] | None] | None = None
    learnt: tuple[Limits, ...] | None = field(default=None, repr=False)
    """Each column's span."""

    def __post_init__(self) -> None:
        for name in ("shape", "n"):
            if isinstance(given := getattr(self, name), list | np.ndarray):
                object.__setattr__(self, name, tuple(np.asarray(given).tolist()))
        object.__setattr__(self, "span", _checked_span(self.span))
        for shape, n, span in self._families(self._told_width or 1):
            check_family(shape, n)
            if shape == "circular" and span is None:
                raise InputError(
                    "a circular basis needs one whole turn as its span, in the signal's units: "
                    "span=(0, 360) for degrees, or (0, 2 * np.pi) for radians"
                )

    @property
    def is_joint(self) -> bool:
        """Whether the functions tile the joint space of all the columns."""
        return isinstance(self.n, tuple)

    @property
    def _spans(self) -> Any:
        """A list if there is one for each column."""
        one = self.span is None or isinstance(self.span[0], float)
        return self.span if one else list(self.span or ())

    @property
    def _told_width(self) -> int | None:
        lists = [each for each in (self.shape, self.n) if isinstance(each, tuple)]
        lengths = {len(each) for each in (*lists, *[self._spans] * isinstance(self._spans, list))}
        if len(lengths) > 1 or 0 in lengths:
            raise InputError(f"{self!r} must give shape, n and span once, or once for each column")
        return max(lengths, default=None)

    def _families(self, width: int) -> list[tuple[Shape, int, Limits | None]]:
        shapes = self.shape if isinstance(self.shape, tuple) else [self.shape] * width
        counts = self.n if isinstance(self.n, tuple) else [self.n] * width
        spans = self._spans if isinstance(self._spans, list) else [self._spans] * width
        return list(zip(shapes, counts, spans, strict=True))

    def _signal(self, stimulus: Stimulus) -> Stream:
        stream = require_stream(stimulus, self)
        width = len(self.learnt) if self.learnt else self._told_width or stream.width
        if stream.width != width:
            raise InputError(
                f"{self!r} takes {width} columns, but {stream.name} has {stream.width}"
            )
        counts = [n for _, n, _ in self._families(width)]
        if (size := math.prod(counts) if self.is_joint else sum(counts)) > _MOST_FUNCTIONS:
            raise InputError(
                f"{self!r} would make {size:,} functions of the {width:,} columns of "
                f"{stream.name}, and the limit is {_MOST_FUNCTIONS:,}"
            )
        return stream

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        first = replace(self, learnt=None)._signal(stimuli[0])
        sized = replace(self, learnt=((0.0, 1.0),) * first.width)
        low, high = np.full(first.width, np.inf), np.full(first.width, -np.inf)
        for stimulus in stimuli:
            for block in sized._signal(stimulus).blocks():
                values = np.where(np.isfinite(block), block, np.nan).reshape(len(block), -1)
                low = np.fmin(low, np.fmin.reduce(values))
                high = np.fmax(high, np.fmax.reduce(values))
        spans = []
        for column, (shape, _, told) in enumerate(self._families(first.width)):
            seen = (float(low[column]), float(high[column]))
            _check_range(f"column {column} of {first.name}", shape, seen, told)
            spans.append(told or seen)
        return replace(self, learnt=tuple(spans))

    def evaluate(self, values: ArrayLike) -> NDArray[np.float64]:
        """(samples, functions) at (samples, columns) `values`. The last column's vary fastest."""
        given = np.asarray(values, np.float64)
        given = given.reshape(len(given), -1)
        parts = []
        for column, (shape, n, span) in enumerate(self._families(given.shape[1])):
            if (span := self.learnt[column] if self.learnt else span) is None:
                raise InputError(f"{self!r} has no span yet; give one, or take it from a model")
            parts.append(bumps(shape, n, (given[:, column] - span[0]) / (span[1] - span[0])))
        if not self.is_joint:
            return np.hstack(parts)
        product = parts[0]
        for part in parts[1:]:
            product = (product[:, :, None] * part[:, None, :]).reshape(len(given), -1)
        return product

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        if self.learnt is None:
            return self.learn([stimulus])(stimulus)
        stream = self._signal(stimulus)
        return mapped_beneath(stream, self.evaluate, self._columns(stream), recipe=self)

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        return averaged(self(stimulus), clock)

    def shares_scale(self, stimulus: Stimulus) -> bool:
        return True  # or a bump at a place that is hardly visited would be magnified

    def _columns(self, stream: Stream) -> Columns:
        described = {} if stream.channels is None else stream.channels.describe()
        signals = [str(each) for each in described.get("name", range(stream.width))]
        counts = [n for _, n, _ in self._families(stream.width)]
        if self.is_joint:
            places = [",".join(map(str, each)) for each in np.ndindex(*counts)]
            return Columns.of(
                name=[f"{','.join(signals)}[{each}]" for each in places],
                signal=[",".join(signals)] * len(places),
            )
        names = [f"{s}[{k}]" for s, n in zip(signals, counts, strict=True) for k in range(n)]
        return Columns.of(name=names, signal=np.repeat(signals, counts))


def _checked_span(span: Any) -> Any:
    def limits(pair: Any) -> Limits | None:
        if pair is None or len(pair) == 0:  # a study file has no None
            return None
        low, high = map(float, pair)
        if not -math.inf < low < high < math.inf:
            raise ValueError
        return low, high

    try:
        if span is None or isinstance(span[0], int | float | np.number):
            return limits(span)
        return tuple(map(limits, span))
    except (TypeError, ValueError, IndexError):
        raise InputError(
            f"span must be (low, high), or such a pair for each column, not {span!r}"
        ) from None


def _check_range(name: str, shape: Shape, seen: Limits, told: Limits | None) -> None:
    low, high = seen
    if low > high:
        raise InputError(f"{name} has no finite value")
    if told is None:
        if low == high:
            raise InputError(f"{name} is always {low:g}, so it has no tuning; leave it out")
    elif shape != "circular" and (high < told[0] or low > told[1]):
        raise InputError(
            f"{name} runs from {low:g} to {high:g}, all outside the span from {told[0]:g} to "
            f"{told[1]:g}; check their units"
        )
