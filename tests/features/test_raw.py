import pickle

import numpy as np
import pytest

from encoding.features.raw import Raw
from streams.errors import InputError
from streams.events import EventTable
from streams.stream import Stream


def test_images_are_flattened_and_described():
    images = np.arange(5 * 2 * 3, dtype=np.uint8).reshape(5, 2, 3)
    stream = Stream.from_array(images, rate=2, start=1, chunk=2)
    features = pickle.loads(pickle.dumps(Raw()(stream)))
    assert (features.dtype, features.clock, features.kind) == (np.float32, stream.clock, "signal")
    np.testing.assert_array_equal(features, images.reshape(5, 6))
    assert features.channels.describe()["row"].tolist() == [0, 0, 0, 1, 1, 1]
    assert Raw().shares_scale(stream)
    assert features.fingerprint()


def test_columns_keep_their_memory_precision_and_names():
    values = 1e9 + np.random.default_rng(0).normal(size=(10, 2))
    stream = Stream.from_array(values, rate=1, channels=["a", "b"])
    features = Raw()(stream)
    assert np.shares_memory(features.read(), values)
    assert features.dtype == np.float64
    assert features.channels is stream.channels
    assert not Raw().shares_scale(stream)


def test_a_single_series_is_one_column():
    assert Raw()(Stream.from_array(np.ones(4), rate=1)).shape == (4, 1)


@pytest.mark.parametrize(
    ("stimulus", "advice"), [(EventTable([1.0]), r"Events\(\)"), (np.ones(3), "from_array")]
)
def test_the_wrong_kind_of_stimulus_is_explained(stimulus, advice):
    with pytest.raises(InputError, match=advice):
        Raw()(stimulus)
