"""CuPy's interface on NumPy, so that the real `Cuda` class runs without a card.

It refuses what CuPy refuses, and counts what makes a card slow: operations, waits for their
results, and bytes that cross the bus. The counts say nothing of a card's time.
"""

import operator
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial, partialmethod
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

LACKING = {
    *("block", "errstate", "geomspace", "insert", "matvec", "nanquantile", "spacing", "unstack"),
    *("vecdot", "vecmat", "to_device", "linalg.diagonal", "linalg.matrix_norm", "linalg.outer"),
    *("linalg.svdvals", "linalg.trace", "linalg.vecdot", "linalg.vector_norm"),
}
# These read no values, so they cost nothing.
ABOUT_TYPES = {"broadcast_shapes", "can_cast", "isdtype", "issubdtype", "result_type"}
# The host must learn a value, or the size of the result.
WAITING = {"argwhere", "flatnonzero", "item", "nonzero", "unique"}


class Meter:
    """The cards of one machine, and what has been asked of them."""

    def __init__(self, memory, cards):
        self.memory, self.live, self.peak = int(memory), [0] * cards, [0] * cards
        self.counts, self.lock = Counter(), threading.RLock()

    def add(self, **counts):
        with self.lock:
            self.counts.update(counts)

    def reset(self):
        self.counts, self.peak = Counter(), list(self.live)


class Thread(threading.local):
    """Each thread has its own current card and error state."""

    card, raises = 0, False


meter, thread = Meter(0, 0), Thread()


class Allocation:
    """Memory on the current card, which an array shares with its views."""

    def __init__(self, size):
        self.meter, self.card, self.size = meter, thread.card, 0
        with meter.lock:
            if meter.live[self.card] + size > meter.memory:
                raise MemoryError(f"card {self.card} has no room for {size:,} more bytes")
            self.size = size
            meter.live[self.card] += size
            meter.peak[self.card] = max(meter.peak[self.card], meter.live[self.card])

    def __del__(self):
        with self.meter.lock:
            self.meter.live[self.card] -= self.size


class Device:
    def __init__(self, card=None):
        self.id = thread.card if card is None else getattr(card, "id", card)

    @property
    def mem_info(self):
        return meter.memory - meter.live[self.id], meter.memory

    def use(self):
        if self.id >= len(meter.live):
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        thread.card = self.id

    def __enter__(self):
        self.before = thread.card
        self.use()

    def __exit__(self, *_):
        thread.card = self.before

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id


class Array:
    __array_ufunc__ = __hash__ = None

    def __init__(self, values, allocation=None):
        self._values = np.asarray(values)
        self._allocation = allocation or Allocation(self._values.nbytes)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_function__(self, *_):
        return NotImplemented

    def __reduce__(self):
        return asarray, (self.get(),)

    @property
    def device(self):
        return Device(self._allocation.card)

    def get(self):
        meter.add(waits=1, downloaded=self._values.nbytes)
        return self._values.copy()

    def __getattr__(self, name):
        if name.startswith("_") or name in LACKING:
            raise AttributeError(f"'cupy.ndarray' has no attribute {name!r}")
        found = getattr(self._values, name)
        if callable(found):
            return partial(compute, name, getattr(np.ndarray, name), self)
        return Array(found, self._allocation) if isinstance(found, np.ndarray) else found

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return compute("index", lambda values, *index: values[index], self, *indices(index))

    def __setitem__(self, index, new):
        def assign(values, new, *index):
            values[index] = new

        compute("assign", assign, self, new, *indices(index))

    def _scalar(self, kind):
        return kind(self.get())

    __bool__, __int__ = partialmethod(_scalar, bool), partialmethod(_scalar, int)
    __float__ = partialmethod(_scalar, float)


def indices(index):
    """An index as a tuple. CuPy uploads NumPy's arrays in it, and counts flags on the host."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = [asarray(part) if isinstance(part, np.ndarray | list) else part for part in parts]
    meter.add(waits=sum(isinstance(part, Array) and part.dtype == bool for part in parts))
    # With an ellipsis, NumPy gives even one number as a view.
    return parts if any(part is ... for part in parts) else [*parts, ...]


def compute(name, function, /, *arguments, **options):
    """`function` of arrays on the current card. It is one operation, unless it gives a view."""
    given = []
    arguments = unwrapped(arguments, given)
    options = {key: unwrapped(value, given) for key, value in options.items()}
    with np.errstate(all="ignore"):  # a card never warns
        result = function(*arguments, **options)
    if name in ABOUT_TYPES:
        return result
    in_place = name.startswith("__i") or options.get("out") is not None
    is_view = isinstance(result, np.ndarray) and (shared(result, given) or not result.size)
    if in_place or not is_view:
        if any(each._allocation.card != thread.card for each in given):
            raise ValueError(f"{name}: an array is not on the current card, {thread.card}")
        meter.add(operations=1, waits=name in WAITING)
    return wrapped(result, given)


def unwrapped(value, given):
    """`value` with NumPy's arrays for ours, which are added to `given`."""
    if isinstance(value, list | tuple):
        return type(value)(unwrapped(each, given) for each in value)
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, Array):
        given.append(value)
        return value._values
    return value


def wrapped(result, given):
    if isinstance(result, list | tuple):
        return tuple(wrapped(each, given) for each in result)
    is_array = isinstance(result, np.ndarray | np.generic)
    return Array(result, shared(result, given)) if is_array else result


def shared(result, given):
    """The allocation that `result` is a view of, if any."""
    viewed = (each for each in given if np.may_share_memory(result, each._values))
    return next((each._allocation for each in viewed), None)


def _define_operators():
    def define(name, function):
        setattr(Array, name, lambda *operands: compute(name, function, *operands))

    for name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"]:
        define(f"__{name}__", getattr(operator, name))
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]:
        function = getattr(operator, f"__{name}__")
        define(f"__{name}__", function)
        define(f"__r{name}__", lambda right, left, function=function: function(left, right))
        define(f"__i{name}__", getattr(operator, f"__i{name}__"))


_define_operators()


def asarray(values, dtype=None, order=None, *, copy=None):
    if not isinstance(values, Array):
        values = np.array(values, dtype)
        meter.add(uploaded=values.nbytes)
        return Array(values.astype(values.dtype.name, copy=False))
    if values._allocation.card != thread.card:
        values, copy = Array(values._values.copy()), False
    return values.astype(dtype or values.dtype, copy=bool(copy))


def empty(shape, dtype=float):
    """With values that spoil whatever is computed from them."""
    return Array(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -1).astype(dtype))


def inv(matrices):
    """A singular matrix goes unnoticed, unless the thread asks for errors, and so waits."""
    meter.add(waits=2 * thread.raises)
    return compute("inv", np.linalg.inv if thread.raises else _unchecked_inverse, matrices)


def _unchecked_inverse(values):
    try:
        return np.linalg.inv(values)
    except np.linalg.LinAlgError:
        return (
            np.stack(list(map(_unchecked_inverse, values))) if values.ndim > 2 else values * np.nan
        )


@contextmanager
def errstate(*, linalg):
    before, thread.raises = thread.raises, linalg == "raise"
    try:
        yield
    finally:
        thread.raises = before


def module(name, like=None, **members):
    """A module with `members`, and with each function of `like` that CuPy has."""
    made = ModuleType(name)
    made.__spec__, made.__path__ = ModuleSpec(name, None), []
    for key in getattr(like, "__all__", ()):
        value = getattr(like, key)
        if key[0] == "_" or isinstance(value, ModuleType) or f"{name}.{key}"[5:] in LACKING:
            continue
        is_function = callable(value) and not isinstance(value, type)
        setattr(made, key, _function(key, value) if is_function else value)
    vars(made).update(members)
    return made


def _function(name, function):
    return lambda *arguments, **options: compute(name, function, *arguments, **options)


def modules(version):
    runtime = SimpleNamespace(getDeviceCount=lambda: len(meter.live))
    parts = {
        "cuda": module("cupy.cuda", Device=Device, Stream=type("Stream", (), {}), runtime=runtime),
        "linalg": module("cupy.linalg", np.linalg, inv=inv),
        "fft": module("cupy.fft", np.fft),
    }
    own = {"ndarray": Array, "asarray": asarray, "array": partial(asarray, copy=True)}
    pool = SimpleNamespace(free_bytes=int, free_all_blocks=lambda: meter.add(releases=1))
    own |= {"empty": empty, "get_default_memory_pool": lambda: pool}
    cupy = module("cupy", np, __version__=version, **own, **parts)
    others = module("cupy.cuda.device", Device=Device), module("cupyx", errstate=errstate)
    return {each.__name__: each for each in (cupy, *parts.values(), *others)}


@contextmanager
def installed(memory=8e9, cards=2, version="14.0.0"):
    """A scope in which `import cupy` gives this stand-in. Yields its Meter."""
    global meter
    meter, thread.card = Meter(memory, cards), 0
    real = _forget_cupy()
    sys.modules.update(modules(version))
    try:
        yield meter
    finally:
        _forget_cupy()
        sys.modules.update(real)


def _forget_cupy():
    """Take out CuPy, the wrappers that were built on it, and what was remembered of them."""
    names = [name for name in sys.modules if {"cupy", "cupyx"} & set(name.split("."))]
    removed = {name: sys.modules.pop(name) for name in names}
    for name, each in list(sys.modules.items()):
        if name.endswith("array_api_compat"):  # SciPy and scikit-learn have copies
            vars(each).pop("cupy", None)
        if name.endswith(("array_api_compat.common._helpers", "devices.cuda", "devices.choice")):
            for value in list(vars(each).values()):
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
    return removed
