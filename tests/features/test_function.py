import pickle
from functools import partial

import numpy as np
import pytest

from encoding.features.function.space import Function, as_feature_space, with_function
from encoding.features.raw import Raw
from streams.errors import InputError
from streams.storage.records import decode, encode
from streams.stream import Stream

VALUES = np.random.default_rng(0).normal(size=(200, 3))
STREAM = Stream.from_array(VALUES, rate=10)


def change(block):
    return np.diff(block, axis=0, prepend=block[:1])


@pytest.mark.parametrize("chunk", [1, 7, 500])
def test_a_declared_margin_leaves_no_seam(chunk):
    features = Function(change, past=0.1, names=["a", "b", "c"])(STREAM.rechunk(chunk))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(features)), change(VALUES), rtol=1e-6)
    assert features.dtype == np.float32


@pytest.mark.parametrize(
    "space",
    [
        Function(change),
        Function(change, future=1),
        Function(lambda x: np.diff(x, axis=0)),
        Function(lambda x: (x - x.mean(0)) / x.std(0)),
        Function(lambda x: x / np.abs(x).max()),
        Function(lambda x: x.cumsum(0), past=2),
        Function(lambda x: np.roll(x, 5, axis=0), past=0.2),
    ],
)
def test_a_result_that_depends_on_chunking_is_refused(space):
    with pytest.raises(InputError, match="past="):
        space(STREAM)


def test_chunk_dependence_is_found_where_the_first_probe_saw_a_blank():
    values = np.zeros((200, 1))
    values[170:] = 1
    with pytest.raises(InputError, match="chunk"):
        np.asarray(Function(change)(Stream.from_array(values, rate=1)))


def test_working_in_place_does_not_touch_the_stimulus():
    values = VALUES.copy()
    features = Function(lambda x: np.negative(x, out=x))(Stream.from_array(values, rate=1))
    np.testing.assert_allclose(features, -VALUES, rtol=1e-6)
    np.testing.assert_array_equal(values, VALUES)


def test_code_is_not_stored_and_can_be_given_back():
    loaded = decode(encode(Function(change, past=0.1, version=2), None), None)
    with pytest.raises(InputError, match=r"change.*cal\.load\(path, features="):
        loaded(STREAM)
    np.testing.assert_allclose(with_function(loaded, change)(STREAM), change(VALUES), rtol=1e-6)
    with pytest.raises(InputError, match="version 2"):
        with_function(loaded, Function(change, version=3))


def test_only_versioned_functions_are_cached_and_namesakes_differ():
    assert not Function(np.abs).costly
    assert Function(np.abs)(STREAM).fingerprint() is None
    functions = [lambda x: x + 1, lambda x: x + 2, *(partial(np.add, k) for k in (1, 2))]
    keys = [Function(f, version=v)(STREAM).fingerprint() for f in functions for v in (1, 2)]
    assert len(set(keys)) == 8
    assert Function(functions[0], version=1)(STREAM).fingerprint() == keys[0]


def test_plain_functions_are_wrapped():
    assert as_feature_space(lambda x: x.sum(axis=1))(STREAM).shape == (200, 1)
    assert as_feature_space(Raw()) == Raw()
    with pytest.raises(InputError, match="brackets"):
        as_feature_space(Raw)
    with pytest.raises(InputError, match="3 columns"):
        Function(np.abs, names=["one"])(STREAM)
