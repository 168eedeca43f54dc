"""A cached function's features follow its settings, wherever it keeps them. Simulated data."""

import dataclasses
import enum
import functools
import operator
import os
import sqlite3
import subprocess
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import calcarine as cal
from streams.storage.cache import CachedFeatures

# The middle is blank, so that a trial of the function there tells nothing.
X = np.random.default_rng(0).standard_normal((200, 3)) * (abs(np.arange(200) - 100) > 20)[:, None]
STREAM = cal.Stream.from_array(X, 10)


def clip(block, at):
    return np.clip(block, -at, at)


class Clip:
    def __init__(self, at):
        self.at, self.calls, self.lock = at, 0, threading.Lock()

    def __call__(self, block):
        self.calls += 1
        return clip(block, self.at)

    def method(self, block):
        return self(block)


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    at: float

    def __call__(self, block):
        return clip(block, self.at)


class Forgetful(Clip):
    def __getstate__(self):
        return {}


def defined(source, **names):
    """`f`, as a script that has these globals defines it."""
    scope = {"__name__": "script", "clip": clip, "functools": functools, "os": os, **names}
    exec(source, scope)
    return scope["f"]


def module(at):
    made = ModuleType("config")
    made.AT, made.itself = at, made
    return made


def holding(make, take):
    def function(at):
        held = make(at)
        return lambda block: clip(block, take(held))

    return function


def looped(at):
    (ring := []).extend([ring, at])
    return ring


def network(at):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.weight, at)
    torch.nn.init.zeros_(layer.bias)
    return layer


WAYS = {
    "object": Clip,
    "method": lambda at: Clip(at).method,
    "slots": Slotted,
    "left out of its pickle": Forgetful,
    "partial": lambda at: functools.partial(clip, at=at),
    "method caller": lambda at: operator.methodcaller("clip", -at, at),
    "vectorized": lambda at: np.vectorize(lambda x: min(max(x, -at), at), otypes=[float]),
    "ufunc": holding(lambda at: np.frompyfunc(lambda x: at, 1, 1), lambda f: f(0)),
    "global": lambda at: defined("f = lambda x: clip(x, AT)", AT=at),
    "global by name": lambda at: defined("f = lambda x: clip(x, globals()['AT'])", AT=at),
    "inner code": lambda at: defined("f = lambda x: [clip(x, AT) for _ in 'a'][0]", AT=at),
    "helper's global": lambda at: defined("g = lambda: AT\nf = lambda x: clip(x, g())", AT=at),
    "helper's code": lambda at: defined(f"g = lambda: {at}\nf = lambda x: clip(x, g())"),
    "memoised helper": lambda at: defined(
        "g = functools.cache(lambda: AT)\nf = lambda x: clip(x, g())", AT=at
    ),
    "module": lambda at: defined("f = lambda x: clip(x, config.itself.AT)", config=module(at)),
    "module in an object": holding(lambda at: [module(at)], lambda held: held[0].AT),
    "class attribute": lambda at: defined(
        f"class A: at = {at}\nclass B(A):\n def __call__(s, x): return clip(x, s.at)\nf = B()"
    ),
    "property": lambda at: defined(
        "class A: at = property(lambda s: AT)\nf = lambda x: clip(x, A().at)", AT=at
    ),
    "deep": holding(lambda at: [[[[[[{"a": at}]]]]]], lambda held: held[0][0][0][0][0][0]["a"]),
    "namespace": holding(lambda at: SimpleNamespace(at=at), lambda held: held.at),
    "set": holding(lambda at: {at}, max),
    "enum": holding(lambda at: enum.Enum("Level", {"A": at}).A, lambda held: held.value),
    "table": holding(lambda at: pd.DataFrame({"a": [at], "b": ["x"]}), lambda held: held.a[0]),
    "array": holding(lambda at: np.r_[np.zeros(5000), at, np.zeros(5000)], np.max),
    "cycle": holding(looped, lambda held: held[1]),
    "network": holding(network, lambda held: held.weight.item()),
}


def cached(function):
    return CachedFeatures(cal.Function(function, version=1)(STREAM))


@pytest.mark.parametrize("way", WAYS)
def test_other_settings_get_another_entry_and_the_same_ones_share_theirs(way, cache):
    for at in (3.0, 0.5, 3.0):
        np.testing.assert_allclose(cached(WAYS[way](at)), clip(X, at), atol=1e-6)
    assert len(list((cache / "features").iterdir())) == 2


def test_a_fit_follows_a_changed_setting():
    run = cal.Run(STREAM, cal.Stream.from_array(clip(X, 0.5).sum(axis=1, keepdims=True), 10))
    function = Clip(3)
    encoder = cal.Encoder(cal.Function(function, version=1), cal.Lags(0, 0))
    assert encoder.fit(run).cv_r2[0] < 0.9
    function.at = 0.5
    assert encoder.fit(run).cv_r2[0] > 0.99


def test_the_environment_is_a_setting(monkeypatch):
    function = defined("f = lambda x: clip(x, float(os.environ['AT']))")
    for at in (3, 0.5):
        monkeypatch.setenv("AT", str(at))
        np.testing.assert_allclose(cached(function), clip(X, at), atol=1e-6)


@pytest.mark.parametrize("read_before", [False, True])
def test_a_change_before_a_lazy_read_spoils_no_entry(cache, read_before):
    lazy = cached(function := Clip(3))
    if read_before:
        np.asarray(lazy)
        lazy.path.unlink()
    function.at = 0.5
    np.asarray(lazy)
    np.testing.assert_allclose(cached(Clip(3)), clip(X, 3), atol=1e-6)


def test_what_hides_its_settings_is_not_cached(cache, caplog):
    def looked_up(block):
        return clip(block, store.execute("select at from settings").fetchone()[0])

    store = sqlite3.connect(":memory:")
    store.execute("create table settings as select 3 as at")
    np.asarray(cached(looked_up))
    store.execute("update settings set at = 0.5")
    np.testing.assert_allclose(cached(looked_up), clip(X, 0.5), atol=1e-6)
    store.close()
    assert "looked_up are not cached, as it holds a Connection" in caplog.text
    assert not (cache / "features").exists()


def test_another_process_finds_the_entry():
    script = (
        "import numpy as np, calcarine as cal\n"
        "class A:\n"
        "    words, bank = {'a', 'b', 'c', 'd'}, cal.Pixels(2)\n"
        "    def __call__(self, x): return np.tanh(x) * len(self.words | {'e', 'f'})\n"
        "print(cal.Function(A(), version=1)(cal.Stream.from_array(np.eye(9), 1)).fingerprint())"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second and len(first.strip()) == 32
