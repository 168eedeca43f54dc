"""All that a user's function holds, as a hash: what tells one of its cache entries from another.

That is its code, defaults and closure, the globals that it names, the state and class of every
object among those, and so on through the user's own code. An installed library's code is known by
its name and version. Objects are taken apart as pickle would, but nothing is stored or rebuilt.
"""

import copyreg
import dis
import gc
import hashlib
import io
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np

from streams.errors import InputError
from streams.storage.fingerprints import fingerprint_blocks
from streams.storage.records import encode

_SCALARS = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
_NO_SETTINGS = (type(threading.Lock()), type(threading.RLock()))
_OURS = ("calcarine", "decoding", "encoding", "streams")


class OpaqueError(Exception):
    """A function holds something that does not show its state. The message is its type."""


class Traits:
    """A tree of hashes, with a branch for each part of a value."""

    __slots__ = ("digest", "head", "parts")

    def __init__(self, head: str, parts: Mapping[str, "Traits"] | None = None) -> None:
        self.head, self.parts = head, parts or {}
        text = repr((head, [(key, part.digest) for key, part in self.parts.items()]))
        self.digest: str = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    @classmethod
    def of(cls, value: Any) -> "Traits":
        """The traits that `value` has now. Raises OpaqueError if some cannot be known."""
        try:
            return _Reader().read(value)
        except RecursionError:
            raise OpaqueError("very deeply nested object") from None

    def shared_with(self, later: "Traits") -> "Traits":
        """These, less what differs `later`, as a count of calls does after a call."""
        if self.digest == later.digest:
            return self
        if self.head != later.head:
            return Traits("changes")
        both = (key for key in self.parts if key in later.parts)
        return Traits(self.head, {k: self.parts[k].shared_with(later.parts[k]) for k in both})


def digest_or_unique(value: Any) -> str:
    """A key for work done with `value`. If a change to it could be missed, it never recurs."""
    try:
        return Traits.of(value).digest
    except OpaqueError:
        return uuid.uuid4().hex


def known_by(space: Any) -> Any:
    """What stands for a feature space in a key. A user's class is known by its code too."""
    with suppress(InputError):
        encode(space, lambda array: None)
        return space
    return digest_or_unique(space)


class _Reader:
    def __init__(self) -> None:
        # Each value is kept, so that no other gets its id.
        self.met: dict[int, tuple[Any, Traits]] = {}
        self.depth = 0

    def read(self, value: Any) -> Traits:
        if type(value) in _SCALARS:
            return Traits(repr(value))
        if id(value) not in self.met:
            self.depth += 1
            self.met[id(value)] = (value, Traits(f"the enclosing value at depth {self.depth}"))
            self.met[id(value)] = (value, self._new(value))
            self.depth -= 1
        return self.met[id(value)][1]

    def _list(self, head: str, values: Iterable[Any]) -> Traits:
        parts = {str(at): self.read(each) for at, each in enumerate(values)}
        return Traits(f"{head} of {len(parts)}", parts)

    def _new(self, value: Any) -> Traits:
        kind = type(value)
        if kind in (list, tuple):
            return self._list(kind.__name__, value)
        if kind in (dict, MappingProxyType):
            return Traits("dict", {self.read(k).digest: self.read(v) for k, v in value.items()})
        if kind in (set, frozenset):  # their order differs from one process to the next
            return Traits(f"set {sorted(self.read(each).digest for each in value)}")
        if kind in (bytes, bytearray):
            return Traits(f"bytes {hashlib.blake2b(value).hexdigest()}")
        if kind in (np.ndarray, np.memmap):
            if value.dtype.hasobject:
                return self._list(f"array {value.shape}", value.ravel().tolist())
            return Traits(f"{value.shape} {value.dtype} {fingerprint_blocks([value])}")
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            names = (value.co_names, value.co_varnames, value.co_freevars)
            return self._list("code", [value.co_code, names, value.co_consts])
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return self._module(value, None)
        if kind in _NO_SETTINGS or (issubclass(kind, io.IOBase) and not _is_read(value)):
            return Traits(kind.__name__)
        return self._list("object", _taken_apart(value))

    def _function(self, function: FunctionType) -> Traits:
        code, scope = function.__code__, function.__globals__
        steps = list(_instructions(code))
        words = {step.argval for step in steps if isinstance(step.argval, str)}
        named = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        values = {k: scope[k] for k in (words if "globals" in named else named) if k in scope}
        held: dict[str, Any] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                held[f"closure {name}"] = cell.cell_contents
            except ValueError:  # it has no value yet
                continue
        if library := _library(scope.get("__name__")):
            # What a library's factory or decorator makes has its settings in its closure.
            held = held if "<locals>" in code.co_qualname else {}
            return self._named(f"{library} {code.co_qualname}", held | _scalars(values), words)
        imported = (step.argval for step in steps if step.opname == "IMPORT_NAME")
        values |= {f"import {name}": sys.modules.get(name) for name in imported}
        if words & {"environ", "getenv"}:
            values |= {f"${word}": os.environ[word] for word in words if word in os.environ}
        own = (code, function.__defaults__, function.__kwdefaults__, vars(function))
        values = {k: v for k, v in values.items() if v is not os.environ}
        return self._named("function", {"": own, **held, **values}, words)

    def _named(
        self,
        head: str,
        values: Mapping[str, Any],
        words: Collection[str] | None = None,
    ) -> Traits:
        """Of a module among `values`, only what the code's `words` name can matter."""
        return Traits(
            head,
            {
                name: self._module(value, words)
                if words is not None and isinstance(value, ModuleType)
                else self.read(value)
                for name, value in sorted(values.items())
            },
        )

    def _module(self, module: ModuleType, words: Collection[str] | None) -> Traits:
        values = {k: v for k, v in vars(module).items() if not _is_special(k)}
        if words is not None:
            values = {k: v for k, v in values.items() if k in words}
            # Modules may import each other, so each name is followed only once on any path.
            words = set(words) - {k for k, v in values.items() if isinstance(v, ModuleType)}
        if library := _library(module.__name__):
            return self._named(library, {} if words is None else _scalars(values))
        return self._named(f"module {module.__name__}", values, words)

    def _class(self, cls: type) -> Traits:
        slots = (each for each in vars(cls).values() if isinstance(each, WrapperDescriptorType))
        compiled = any(each.__objclass__ is cls for each in slots)
        if (library := _library(cls.__module__)) or compiled:
            return Traits(f"{library} {cls.__qualname__}")
        members = {
            name: member
            for name, member in vars(cls).items()
            if name != "_abc_impl" and (not _is_special(name) or _is_code(member))
        }
        return self._named(f"class {cls.__qualname__}", {"": cls.__bases__, **members})


def _taken_apart(value: Any) -> list[Any]:
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, np.ufunc):  # `frompyfunc` makes one that hides a user's function
        return [value.__name__, *filter(callable, gc.get_referents(value))]
    torch = sys.modules.get("torch")
    try:
        # The pickles of these two differ from one process to the next.
        if torch and isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense()
            dense = dense.float() if dense.dtype == torch.bfloat16 else dense
            return [str(value.dtype), dense.numpy()]
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):
            return [value.py_func]
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:  # a class refuses to be pickled with any error that it likes
        raise OpaqueError(type(value).__name__) from error
    if isinstance(parts, str):  # known by its name, as built-in and memoised functions are
        home = getattr(value, "__module__", None)
        wrapped = None if _library(home) else getattr(value, "__wrapped__", None)
        return [type(value), _library(home) or home, parts, wrapped]
    # What an object leaves out of its pickle may still be a setting.
    own = None if _library(type(value).__module__) else object.__getstate__(value)
    return [type(value), own, *(list(p) if isinstance(p, Iterator) else p for p in parts)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _library(module: str | None) -> str | None:
    """The name and version of an installed module, and None for the user's own."""
    package = (module or "").partition(".")[0]
    top = getattr(sys.modules.get(package), "__dict__", {})
    place = str(top.get("__file__") or top.get("__path__"))
    installed = package != "__main__" and ("site-packages" in place or "dist-packages" in place)
    ours = package in _OURS and place.startswith(__file__.rpartition("encoding")[0])
    if installed or ours or package in sys.stdlib_module_names:
        return f"{module} {top.get('__version__')}"
    return None


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if type(value) in _SCALARS}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_code(member: Any) -> bool:
    return isinstance(member, FunctionType | staticmethod | classmethod)


def _is_read(file: Any) -> bool:
    """A log that is only written to changes no result."""
    return bool(not file.closed and file.readable())
