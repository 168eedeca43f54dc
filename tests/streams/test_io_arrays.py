import pickle

import h5py
import numpy as np
import psutil
import pytest
import scipy.io
import zarr

from streams.errors import InputError
from streams.io.arrays import read_array

RNG = np.random.default_rng(0)


def hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["group/x"], file["note"] = values, "text"


def matlab73(path, values):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", data=values.T, chunks=True).attrs["MATLAB_class"] = b"double"
        file.create_dataset("note", data=[[65]]).attrs["MATLAB_class"] = np.bytes_("char")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, values: np.save(path, np.asfortranarray(values, ">f8")),
    "a.npz": lambda path, values: np.savez(path, x=values),
    "packed.npz": lambda path, values: np.savez_compressed(path, x=values),
    "a.h5": hdf5,
    "old.mat": lambda path, values: scipy.io.savemat(path, {"x": values, "note": "text"}),
    "new.mat": matlab73,
    "a.zarr": lambda path, values: zarr.save(path, values),
    "group.zarr": lambda path, values: zarr.save(path, x=values),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((40, 30), 0), ((40, 30), 1), ((9, 10, 11), 0), ((9, 10, 11), -1)]
)
def test_every_format_and_time_axis(tmp_path, name, shape, axis):
    values, path = RNG.normal(size=shape), tmp_path / name
    WRITERS[name](path, values)
    stream, expected = read_array(path, 10, time_axis=axis), np.moveaxis(values, axis, 0)
    np.testing.assert_array_equal(stream.rechunk(7), expected)
    flat = expected.reshape(len(expected), -1)
    np.testing.assert_array_equal(stream.read(2, 8, slice(3, 9)), flat[2:8, 3:9])
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    assert len(pickle.dumps(stream)) < values.nbytes / 4
    copy = pickle.loads(pickle.dumps(stream))
    np.testing.assert_array_equal(copy, expected)
    assert copy.fingerprint() == stream.fingerprint()
    assert stream.fingerprint() != read_array(path, 10, time_axis=1 - abs(axis)).fingerprint()


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith("zarr")])
def test_truncated_files(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, RNG.normal(size=(50, 40)))
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(InputError, match=f"{name}.* is truncated or corrupt"):
        read_array(path, 1)


def test_keys_and_kinds(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, spikes=np.arange(5), movie=np.ones((5, 2)))
    for key in (None, "film"):
        with pytest.raises(InputError, match="'spikes', 'movie'"):
            read_array(path, 1, key=key)
    spikes = read_array(path, 1, key="spikes", start=2)
    assert (spikes.kind, spikes.start, np.asarray(spikes).tolist()) == ("signal", 2, [*range(5)])
    assert read_array(path, 1, key="movie", kind="bold").kind == "bold"
    with pytest.raises(InputError, match="time_axis=2"):
        read_array(path, 1, key="movie", time_axis=2)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz"])
def test_pickles_are_never_loaded(tmp_path, name):
    WRITERS[name](tmp_path / name, np.array([{}, {}]))
    with pytest.raises(InputError, match="pickled"):
        read_array(tmp_path / name, 1)


def test_real_matlab_files(data):
    rust = data / "v1_rust2005/544l029.p21_stc.mat"
    stimulus = read_array(rust, 100, key="stim")
    assert stimulus.shape == (294912, 24)
    with h5py.File(rust) as file:
        np.testing.assert_array_equal(stimulus.read(5, 90), file["stim"][:, 5:90].T)
    with pytest.raises(InputError, match=r"key=: 'spikes_per_frm', 'stim', 'stim_tms'$"):
        read_array(rust, 100)
    figures = read_array(data / "miyawaki2008/V1_mean_figure.mat", 1, key="I2", time_axis=1)
    assert (figures.shape, figures.dtype) == ((80, 100), np.float64)
