from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import calcarine as cal

xr = pytest.importorskip("xarray")
VALUES = np.random.default_rng(0).standard_normal((3000, 3))
COUNT = np.arange(len(VALUES))


def labelled(times, units=None):
    time = ("time", times, {"units": units} if units else {})
    coordinates = {"time": time, "site": ["a", "b", "c"], "depth": ("site", [1.0, 2.0, 3.0])}
    return xr.DataArray(VALUES.T, coordinates, ("site", "time"), name="lfp")


@pytest.mark.parametrize(
    ("array", "rate", "start"),
    [
        (labelled(2.5 + COUNT / 100), 100, Fraction(5, 2)),
        (labelled((COUNT * 0.72).astype(np.float32)), Fraction(25, 18), 0),
        (labelled(COUNT * 1001 / 30000), Fraction(30000, 1001), 0),
        (labelled(np.round(COUNT / 30, 3)), 30, 0),
        (labelled(-200 + 4 * COUNT, "ms"), 250, Fraction(-1, 5)),
        (labelled(pd.to_timedelta(1 + COUNT / 60, "s")), 60, 1),
        (labelled(pd.date_range("1970-01-02", periods=3000, freq="2s")), Fraction(1, 2), 86400),
    ],
    ids=["seconds", "single", "video", "rounded", "milliseconds", "durations", "dates"],
)
def test_the_time_coordinate_gives_an_exact_clock(array, rate, start):
    stream = cal.Stream.from_array(array)
    assert (stream.rate, stream.start, stream.name) == (rate, start, "lfp")
    np.testing.assert_array_equal(stream, VALUES)
    assert stream.channels.table.to_dict("list") == {"name": ["a", "b", "c"], "depth": [1, 2, 3]}


def test_a_rate_serves_where_there_are_no_times():
    for array in (xr.DataArray(VALUES), labelled(COUNT), labelled(COUNT / 7)):
        stream = cal.Stream.from_array(array, rate=7, start=3)
        assert (stream.rate, stream.start, stream.shape) == (7, 3, VALUES.shape)


@pytest.mark.parametrize(
    ("array", "rate", "message"),
    [
        (labelled(COUNT / 10 + (COUNT > 99)), None, "step by 1.1 s after sample 99"),
        (labelled(-COUNT), None, "must rise"),
        (labelled(COUNT / 10), 20, "do not step by 0.05 s"),
        (labelled(COUNT, "frames"), None, "are in 'frames'"),
        (labelled(np.where(COUNT == 5, np.nan, COUNT)), None, "none missing"),
        (xr.DataArray(VALUES), None, "none is time"),
        (xr.DataArray(VALUES, dims=("time", "site")), None, "give it a `rate`"),
        (xr.Dataset({"x": labelled(COUNT), "y": labelled(COUNT)}), None, "choose one"),
    ],
)
def test_a_clock_is_never_guessed(array, rate, message):
    with pytest.raises(cal.InputError, match=message):
        cal.Stream.from_array(array, rate)


def test_a_file_stays_lazy(tmp_path):
    labelled(COUNT / 10).to_dataset().to_netcdf(tmp_path / "a.nc", engine="scipy")
    with xr.open_dataset(tmp_path / "a.nc", engine="scipy") as opened:
        stream = cal.Stream.from_array(opened)
        assert not opened.lfp.variable._in_memory
        np.testing.assert_array_equal(stream, VALUES)


def test_runs_feature_spaces_and_models_take_xarray_objects():
    x = labelled(5 + COUNT / 10).chunk(time=700)
    series = {name: ("time", np.roll(VALUES[:, at], 1)) for at, name in enumerate("uv")}
    y = xr.Dataset(series, {"time": x.time})
    model = cal.Encoder({"x": cal.Raw()}, cal.Lags(0, 0.2)).fit(cal.Run({"x": x}, y))
    predicted = model.predict(x)
    assert predicted.start == cal.Raw()(x).start == 5
    assert list(model.channels.table["name"]) == ["u", "v"]
    np.testing.assert_allclose(np.asarray(predicted)[9:], VALUES[8:-1, :2], atol=0.1)


@pytest.mark.parametrize("chunks", [None, 700])
def test_what_takes_plain_arrays_goes_by_the_order_of_the_axes(chunks):
    x = labelled(COUNT / 10).T
    x = x.chunk(time=chunks) if chunks else x
    predicted = cal.RidgeCV().fit(x, x[:, 0]).predict(x)
    np.testing.assert_allclose(predicted, VALUES[:, 0], atol=0.01)
    assert cal.cka(x, VALUES) == pytest.approx(1)
