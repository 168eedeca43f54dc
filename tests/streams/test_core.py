import pickle
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calcarine as cal
from streams.clock import Clock, exact
from streams.compute.devices import resolve_device
from streams.compute.memory import parse_size
from streams.storage.records import decode, encode

RATES = st.sampled_from([Fraction(1, 2), Fraction(10, 13), 1, 15, Fraction(30000, 1001), 100])


def stream(values, rate=1, **options):
    return cal.Stream.from_array(np.asarray(values), rate=rate, **options)


def test_numbers_stand_for_simple_fractions():
    assert [exact(0.1), exact(1 / 1.5), exact(np.float32(0.72))] == [
        Fraction(1, 10),
        Fraction(2, 3),
        Fraction(18, 25),
    ]
    with pytest.raises(cal.InputError, match="above 0"):
        stream([1.0], rate=0)


def test_every_kind_of_array_reads_the_same(tmp_path):
    import zarr

    values = np.random.default_rng(0).standard_normal((50, 4))
    np.save(tmp_path / "a.npy", np.pad(values, ((3, 0), (1, 0))))
    stored = zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(7, 4))
    for array in (
        values,
        np.load(tmp_path / "a.npy", "r")[3:, 1:],
        stored,
        da.from_array(values, 9),
    ):
        each = pickle.loads(pickle.dumps(cal.Stream.from_array(array, rate=2, chunk=8)))
        np.testing.assert_array_equal(np.asarray(each), values)
        np.testing.assert_array_equal(each.data.compute(), values)
        np.testing.assert_array_equal(each[10:30].read(2, 9, slice(1, 3)), values[12:19, 1:3])
        assert each.data.chunks[0][0] == 8 and each[10:].start == 5
        assert each.fingerprint() == stream(values, 2).fingerprint()


def test_a_memory_map_is_pickled_as_a_place_in_its_file(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((10_000, 10)))
    assert len(pickle.dumps(cal.Stream.from_array(np.load(tmp_path / "a.npy", "r"), 1))) < 2000


def test_changing_the_values_does_not_change_the_stream():
    each = stream(np.ones(5))
    np.asarray(each)[:] = 0
    assert np.asarray(each).sum() == 5


@given(RATES, RATES, st.integers(1, 40), st.integers(0, 99))
def test_resampling_keeps_constants_and_does_not_depend_on_chunks(before, after, chunk, seed):
    values = np.random.default_rng(seed).standard_normal((300, 2))
    values[:, 1] = 1234.5
    clock = Clock(Fraction(after), Fraction(seed, 100), 40)
    whole = np.asarray(cal.resample(stream(values, before), clock))
    chunked = cal.Stream.from_array(da.from_array(values, chunk), before, chunk=chunk)
    np.testing.assert_allclose(np.asarray(cal.resample(chunked, clock)), whole, atol=1e-9)
    np.testing.assert_array_equal(whole[:, 1], 1234.5)


def test_slowing_down_removes_what_would_alias_and_does_not_drift_in_hours():
    rate = Fraction(30000, 1001)
    times = (np.arange(400_000) + 0.5) / float(rate)
    waves = np.sin(2 * np.pi * np.outer(times, [0.02, 0.55]))
    slow = cal.resample(stream(waves, rate), 0.5)
    values = np.asarray(slow)[5:-5]
    expected = np.sin(2 * np.pi * 0.02 * (slow.times[5:-5] + 1))
    np.testing.assert_allclose(values[:, 0], expected, atol=5e-3)
    assert np.abs(values[:, 1]).max() < 0.01


def test_speeding_up_holds_each_frame_and_a_gap_stays_local():
    held = np.asarray(cal.resample(stream([1.0, np.nan, 3, 5], 2), 5))
    np.testing.assert_allclose(held, [1, 1, np.nan, np.nan, np.nan, 3, 3, 4, 5, 5])


def test_runs_of_mismatched_length_are_refused_or_trimmed():
    movie, scan = (
        stream(np.zeros(6000), 10, name="film.mp4"),
        stream(np.zeros(270), 0.5, name="bold.nii"),
    )
    with pytest.raises(
        cal.InputError, match=r"bold.nii, day 2: .*film.mp4 lasts 600 s.* 540 s.*trim"
    ):
        cal.Run(movie, scan, labels={"day": 2})
    with pytest.raises(cal.InputError, match=r"99 samples.*100 samples"):
        cal.Run(stream(np.zeros(99)), stream(np.zeros(100)))
    run = cal.Run(movie[100:4000], scan, trim=True, valid=np.arange(270) != 7)
    assert (run.response.start, len(run.response)) == (10, 195) and not run.valid[2]
    with pytest.raises(cal.InputError, match="onsets must be in seconds"):
        cal.Run(cal.EventTable([1200.0, 4800.0]), scan)
    with pytest.raises(cal.InputError, match=r"270 samples, but `confounds` has shape \(269, 6\)"):
        cal.Run(movie[:5400], scan, confounds=np.zeros((269, 6)))


def test_unsorted_events_give_the_sorted_result():
    events = cal.EventTable([3, 1, 2], type=["c", "a", "b"], amplitude=[30, 10, 20])
    assert (events.type.tolist(), events.amplitude.tolist()) == (["a", "b", "c"], [10, 20, 30])


def test_records_hold_plain_data_only():
    value = {"a": (1, Fraction(1, 3), float("inf")), 2: [None, cal.Lags(1, 2)]}
    assert decode(encode(value, None), None) == value
    with pytest.raises(cal.InputError, match="cannot be stored"):
        encode(print, None)


def test_sizes():
    assert [parse_size(s) for s in ("2GB", "1.5 gb", "4GiB", 3e9)] == [2e9, 1.5e9, 2**32, 3e9]


def test_cuda_without_a_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("streams.compute.devices.cuda.find_spec", lambda name: None)
    monkeypatch.setattr("streams.compute.devices.tensors.find_spec", lambda name: None)
    assert resolve_device("auto").name == "cpu"
    with pytest.raises(cal.InputError, match="`cuda12` or `cuda13` extra"):
        resolve_device("cuda")
