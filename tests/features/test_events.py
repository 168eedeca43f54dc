from fractions import Fraction

import numpy as np
import pytest

from encoding.features.events import Events
from streams.clock import Clock
from streams.compute.devices import Device
from streams.errors import InputError
from streams.events import EventTable
from streams.storage.records import decode, encode
from streams.stream import Stream


def on_clock(space, table, length, rate=1, start=0):
    return space.on_clock(table, Clock(Fraction(rate), Fraction(start), length), Device())


def test_a_column_is_the_covered_share_times_amplitude():
    table = EventTable([3.5, 0.5, 1, -1], [0, 2, 0.25, 1.5], ["b", "a", "a", "b"], [3, 2, 1, 1])
    features = on_clock(Events(), table, 5)
    np.testing.assert_array_equal(features, [[1, 0.5], [2.25, 0], [1, 0], [0, 3], [0, 0]])
    assert features.channels.describe()["name"].tolist() == ["a", "b"]


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_random_events_match_a_loop_at_any_chunk(chunk):
    rng = np.random.default_rng(0)
    durations = rng.exponential(3, 80) * rng.integers(2, size=80)
    table = EventTable(rng.uniform(0, 70, 80), durations, rng.choice(["a", "b"], 80))
    expected = np.zeros((40, 2))
    edges = 5 + 1.5 * np.arange(41)
    for onset, duration, kind in zip(table.onset, table.duration, table.type, strict=True):
        share = np.diff(np.clip(edges, onset, onset + duration)) / 1.5
        expected[:, "ba".index(kind)] += share if duration else np.diff(edges > onset)
    features = on_clock(Events(["b", "a"]), table, 40, "2/3", 5).rechunk(chunk)
    np.testing.assert_allclose(features, expected, atol=1e-6)


@pytest.mark.parametrize("duration", [0, 0.1])
def test_rounding_does_not_move_events_across_borders(duration):
    table = EventTable(np.arange(0, 30000, 3) * 0.1, duration)
    np.testing.assert_array_equal(
        on_clock(Events(), table, 30000, 10).read()[:, 0], [1, 0, 0] * 10000
    )


def test_a_recording_of_days_is_lazy():
    features = on_clock(Events(), EventTable([1.0, 86400.0], 0.002), 10**9, 1000)
    assert features.read(86_399_999, 86_400_003).ravel().tolist() == [0, 1, 1, 0]


def test_called_alone_it_covers_every_event():
    features = Events()(EventTable([-0.2, 1.0]))
    assert (features.rate, features.start, len(features)) == (10, Fraction(-1, 5), 13)
    assert np.asarray(features).sum() == 2


def test_types_are_learnt_from_training_runs_and_stored():
    space = Events().learn([EventTable([0], 1, "b"), EventTable([0], 1, "a"), EventTable([])])
    space = decode(encode(space, None), None)
    assert space.types == ("a", "b")
    np.testing.assert_array_equal(on_clock(space, EventTable([0], 1, "b"), 1), [[0, 1]])
    np.testing.assert_array_equal(on_clock(space, EventTable([]), 1), [[0, 0]])
    with pytest.raises(InputError, match=r"run9.*'cat'"):
        on_clock(space, EventTable([0], 1, "cat", name="run9"), 1)


def test_listed_types_ignore_the_others_but_must_occur():
    table = EventTable([0, 1], 1, ["a", "b"])
    np.testing.assert_array_equal(on_clock(Events("b").learn([table]), table, 2), [[0], [1]])
    with pytest.raises(InputError, match=r"'B'.*'a', 'b'"):
        Events(["B"]).learn([table])


@pytest.mark.parametrize("onsets", [[15000, 52500], [0, 30000, 60000, 90000], [-50, -20]])
def test_events_on_another_clock_are_refused(onsets):
    with pytest.raises(InputError, match="milliseconds"):
        on_clock(Events(), EventTable(onsets, 10), 120)


def test_a_stream_is_refused():
    with pytest.raises(InputError, match=r"Raw\(\)"):
        Events()(Stream.from_array(np.ones(3), rate=1))
