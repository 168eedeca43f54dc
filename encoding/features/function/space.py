"""Any plain function as a feature space."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import FeatureSpace, Stimulus
from encoding.features.checks import distinct_names, require_stream
from encoding.features.function.traits import OpaqueError, Traits
from streams.channels import Columns
from streams.clock import exact
from streams.compute.devices import Device, to_host
from streams.errors import InputError
from streams.sources import FilteredSource, Source
from streams.storage.fingerprints import fingerprint
from streams.storage.records import storable
from streams.stream import Stream

BlockFunction = Callable[[NDArray[Any]], Any]

_PROBE_SAMPLES = 16
_LOG = logging.getLogger("calcarine")


@storable("function")
@dataclass(frozen=True)
class Function(FeatureSpace):
    """A function of consecutive samples, (n, ...) -> (n, ...), applied to a stream in chunks.

    Chunking must not change its result. Each chunk is spot-checked for that, so a function that
    takes differences without a margin, or z-scores what it is given, is an error.

    Parameters
    ----------
    function : callable
        It is never saved: a model keeps only its name and version.
    past, future : float
        How many seconds before and after a sample its result depends on.
    names : sequence of str, optional
        One for each column of the flattened result.
    version : str or int, optional
        Give one to have the features cached on disk. Changes to the function's code and settings
        are noticed; change it when the results change otherwise, as with a file that it reads.
    """

    function: BlockFunction | None = field(default=None, metadata={"stored": False})
    _: KW_ONLY
    past: float = 0
    future: float = 0
    names: Sequence[str] | None = None
    version: str | int | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if not callable(self.function) and (self.function is not None or not self.name):
            raise InputError(f"Function needs a function of an array, not {self.function!r}")
        for key in ("past", "future"):
            seconds = exact(getattr(self, key), f"Function: {key}")
            if seconds < 0:
                raise InputError(f"Function: {key} must be 0 s or more, not {float(seconds):g}")
            object.__setattr__(self, key, float(seconds))
        if self.names is not None:
            object.__setattr__(self, "names", distinct_names(self.names, "Function: names"))
        if not isinstance(self.version, str | int | float | None):
            raise InputError(f"Function: version must be text or a number, not {self.version!r}")
        if not self.name:
            inner = getattr(self.function, "func", self.function)
            object.__setattr__(self, "name", getattr(inner, "__name__", type(inner).__name__))

    @property
    def costly(self) -> bool:
        return self.version is not None

    def __call__(self, stimulus: Stimulus, *, device: str | Device = "auto") -> Stream:
        stream = require_stream(stimulus, self)
        if self.function is None:
            raise InputError(
                f"the function {self.name} was not saved with the model, as code never is; "
                "give it back with cal.load(path, features={name: function}), "
                "where name is the feature space's name in the model"
            )
        past, future = (math.ceil(exact(side) * stream.rate) for side in (self.past, self.future))
        call = _CheckedCall(self.function, f"{self.name} on {stream.name}", past, future)
        # The middle, because movies tend to begin with a blank screen.
        count = min(len(stream), past + future + min(_PROBE_SAMPLES, 3 * stream.source.block))
        first = (len(stream) - count) // 2
        probe = call(stream.read(first, first + count))
        call.width = width = probe.shape[1]
        names = self.names or [f"{self.name} {column}" for column in range(width)]
        if len(names) != width:
            raise InputError(f"{self.name} returns {width} columns, but has {len(names)} names")
        features = stream.map_blocks(
            call, sample_shape=(width,), channels=Columns.of(name=names), margin=(past, future)
        )
        if not self.costly:
            return features
        source = _Versioned(stream.source, call, self, slice(first, first + count))
        return replace(features, source=source)


def with_function(space: Function, function: "BlockFunction | Function") -> Function:
    """A copy that calls `function`: how a loaded model gets its code back."""
    if not isinstance(function, Function):
        return replace(space, function=function)
    if function.version not in (None, space.version):
        raise InputError(
            f"the model was fitted with version {space.version!r} of {space.name}, "
            f"not {function.version!r}; pass that version, or fit again"
        )
    return replace(space, function=function.function)


def function_mark(space: Function, example: Stream) -> str | None:
    """A hash of its code, its settings and a short `example`. None if a setting is hidden."""
    shown = Stream.from_array(example.read(), example.rate)
    return replace(space, version=space.version or 0)(shown).fingerprint()


def as_feature_space(space: "FeatureSpace | BlockFunction") -> FeatureSpace:
    """A feature space as it is, or a plain function wrapped in `Function`."""
    if isinstance(space, FeatureSpace):
        return space
    if isinstance(space, type) and issubclass(space, FeatureSpace):
        raise InputError(f"write {space.__name__}(), with brackets, to make the feature space")
    if not callable(space):
        raise InputError(f"expected a feature space, such as Raw(), or a function, not {space!r}")
    return Function(space)


@dataclass
class _CheckedCall:
    """The user's function, with a check that each result needs no more than its margin."""

    function: BlockFunction
    where: str
    past: int
    future: int
    width: int | None = None

    def __call__(self, block: NDArray[Any]) -> NDArray[Any]:
        values = self.apply(block)
        inner = values[self.past : max(0, len(block) - self.future)]
        if len(inner) < 2:
            return values
        finite = np.where(np.isfinite(inner), inner, 0).astype(float)
        size = np.abs(finite).max(axis=0)
        tolerance = 1e-3 * np.ptp(finite, axis=0) + 1e-6 * size + 1e-8 * size.max() + 1e-30
        # Where the result changes most, a hidden dependence on neighbours is most likely to show.
        change = int((np.abs(np.diff(finite, axis=0)) / tolerance).sum(axis=1).argmax())
        for at in (change, change + 1):
            with np.errstate(all="ignore"):
                alone = self.apply(block[at : at + self.past + self.future + 1])[self.past]
                same = np.isclose(alone, inner[at], rtol=0, atol=tolerance, equal_nan=True)
            if not same.all():
                raise InputError(
                    f"{self.where}: a sample's result depends on which other samples are in its "
                    "chunk. If it looks at neighbours, say how far, in seconds, with "
                    "Function(function, past=..., future=...). Leave z-scoring to the encoder, "
                    "and apply anything random or recursive beforehand, then use Raw()"
                )
        return values

    def apply(self, block: NDArray[Any]) -> NDArray[Any]:
        values = to_host(self.function(block.copy()))  # the function may work in place
        if values.dtype.kind not in "biuf":
            raise InputError(f"{self.where} must return real numbers, not {values.dtype}")
        if values.shape[:1] != block.shape[:1] or values.size == 0:
            raise InputError(
                f"{self.where} returned shape {values.shape} for {len(block)} samples; it must "
                "return one row a sample. If it looks at neighbours, pad its result and declare "
                "Function(function, past=..., future=...) in seconds"
            )
        values = values.reshape(len(block), -1)
        if self.width not in (None, values.shape[1]):
            raise InputError(
                f"{self.where} returned {values.shape[1]} columns for one chunk and {self.width} "
                "for another; it must always return the same columns"
            )
        return values


class _Versioned(FilteredSource):
    """A function's results, known by its input, its traits, and what it makes of `probe`.

    They are looked at only when a hash is asked for, as the stream is lazy and the function's
    settings may change before it is read.
    """

    def __init__(self, parent: Source, call: _CheckedCall, space: Function, probe: slice) -> None:
        assert call.width is not None
        margin = (call.past, call.future)
        super().__init__(parent, call, (call.width,), np.float32, (space, margin), margin)
        self.call, self.probe = call, probe

    def fingerprint(self) -> str | None:
        if (origin := super().fingerprint()) is None:
            return None
        block = self.parent.read(self.probe.start, self.probe.stop)
        try:
            values, traits = self.call.apply(block).copy(), Traits.of(self.call.function)
            # What a second call changes, such as a count of calls, is no setting.
            self.call.apply(block)
            settings = traits.shared_with(Traits.of(self.call.function))
        except OpaqueError as error:
            _say_uncached(self.recipe[0].name, str(error))
            return None
        return fingerprint(origin, settings.digest, values)


@functools.cache
def _say_uncached(name: str, opaque: str) -> None:
    _LOG.warning(
        "The features of %s are not cached, as it holds a %s, in which a changed setting cannot be "
        "seen. To cache them, open that inside the function, or in one under functools.cache",
        name,
        opaque,
    )
