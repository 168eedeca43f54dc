import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from fractions import Fraction

import moten
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from encoding.features.motion_energy import MotionEnergy
from streams.errors import InputError
from streams.events import EventTable
from streams.frames import luminance
from streams.io.video.frames import read_video, write_video
from streams.storage.records import decode, encode
from streams.stream import Stream

SMALL = MotionEnergy(spatial_frequencies=[0, 2, 8])


def noise(*shape):
    return np.random.default_rng(0).uniform(0, 100, shape).astype(np.float32)


def compute(space, frames, rate=15, **options):
    return np.asarray(space(Stream.from_array(frames, rate=rate), **options))


def amplitude_error(ours, theirs):
    return np.linalg.norm(np.exp(ours) - np.exp(theirs)) / np.linalg.norm(np.exp(theirs))


def peer(space, shape, rate):
    return moten.get_default_pyramid(
        shape,
        rate,
        spatial_frequencies=space.spatial_frequencies,
        temporal_frequencies=space.temporal_frequencies,
        spatial_directions=space.directions,
    )


@pytest.mark.parametrize(
    ("space", "shape", "rate"),
    [
        (MotionEnergy(), (30, 32, 32), 15),
        (SMALL, (30, 24, 43), 24),
        (SMALL, (3, 40, 24), 20),
        (MotionEnergy([8, 3], [3, 0, 1], [300, 0, 30, 200]), (20, 24, 24), 11),
        (MotionEnergy([0, 4], [2], [90, 180]), (20, 16, 16), 15),
    ],
)
def test_values_and_columns_are_pymotens(space, shape, rate):
    frames, pyramid = noise(*shape) - 50, peer(space, shape[1:], rate)
    features = space(Stream.from_array(frames, rate=rate))
    ours, theirs = np.asarray(features), pyramid.project_stimulus_batched(frames)
    assert ours.dtype == np.float32
    assert amplitude_error(ours, theirs) < 1e-3
    # Column by column as well, because the widest filters dominate the norm.
    assert np.median(np.abs(ours - theirs), axis=0).max() < 0.05
    table = features.channels.describe()
    pairs = {"x": "centerh", "y": "centerv", "direction": "direction", "width": "spatial_env"}
    pairs |= {"frequency": "spatial_freq", "temporal_frequency": "temporal_freq"}
    for key, name in pairs.items():
        np.testing.assert_allclose(table[key], pyramid.parameters[name], atol=1e-12)
    assert len(set(table["name"])) == features.width


@pytest.mark.parametrize(
    ("name", "space", "width"),
    [
        ("bikes", MotionEnergy(), 1380),
        ("bigbuckbunny", MotionEnergy(), 1380),
        ("carphone_pristine", MotionEnergy.nishimoto(), 6555),
    ],
)
def test_real_clips_agree_with_pymoten(data, name, space, width):
    frames = luminance(read_video(data / "video" / f"{name}.mp4", size=(96, 96)).read(0, 50))
    ours, pyramid = compute(space, frames, 25), peer(space, (96, 96), 25)
    assert ours.shape == (50, width)
    step = width // 500  # the peer is slow, and the step shares no factor with 23 filters a place
    theirs = pyramid.project_stimulus_batched(frames, pyramid.filters[::step])
    assert amplitude_error(ours[:, ::step], theirs) < 1e-3


def test_ntsc_rates_follow_the_formula():
    rate, frames = Fraction(30000, 1001), noise(40, 16, 16)
    y, x = np.meshgrid(*[np.linspace(-0.5, 0.5, 16)] * 2, indexing="ij")
    z = np.tensordot(frames, np.exp(-(x**2 + y**2) / 0.18 - 4j * np.pi * x))
    u = np.arange(19) / 19 - 0.5
    h = np.exp(-(u**2) / 0.18 + 8j * np.pi * u * 19 / float(rate))
    features = MotionEnergy([2], [4], [0])(Stream.from_array(frames, rate, start=2))
    assert (features.rate, features.start) == (rate, 2)
    np.testing.assert_allclose(np.exp(features)[:, 0], abs(np.convolve(z, h)[9:49]), rtol=1e-3)


@pytest.mark.parametrize(("direction", "right", "down"), [(0, -1, 0), (90, 0, 1), (180, 1, 0)])
def test_a_drifting_grating_drives_its_own_filter(direction, right, down):
    t, y, x = np.meshgrid(np.arange(30) / 15, *[np.linspace(0, 1, 32)] * 2, indexing="ij")
    frames = np.cos(2 * np.pi * (4 * (right * x + down * y) - 2 * t))
    features = MotionEnergy()(Stream.from_array(frames, 15))
    best = features.channels.table.iloc[features.read()[15].argmax()]
    assert (best.direction, best.frequency, best.temporal_frequency) == (direction, 4, 2)


@pytest.mark.parametrize("padding", ["zero", "edge"])
@pytest.mark.parametrize("chunk", [1, 7, 333])
def test_chunks_leave_no_seams(chunk, padding):
    space, frames = MotionEnergy([0, 4], padding=padding), noise(min(2500, 30 * chunk), 12, 12)
    features = space(Stream.from_array(frames, 15, chunk=chunk))
    whole = np.exp(compute(space, frames))
    for values in (features, pickle.loads(pickle.dumps(features)).data.compute()):
        np.testing.assert_allclose(np.exp(values), whole, rtol=1e-4, atol=1e-2)


def test_edge_padding_sees_no_motion_at_the_ends_of_a_still():
    frames = noise(1, 16, 16).repeat(20, axis=0)
    held = compute(MotionEnergy([4], padding="edge"), frames)
    np.testing.assert_allclose(held, held[[10] * 20], atol=1e-3)
    assert np.abs(compute(MotionEnergy([4]), frames)[0] - held[0]).max() > 1


@pytest.mark.parametrize("padding", ["zero", "edge"])
@pytest.mark.parametrize("room", [1, 10**9])
@pytest.mark.parametrize("frames", [noise(2500, 20, 30), noise(45, 20, 30, 3).astype(np.uint8)])
def test_another_device_agrees(frames, room, padding, other_device):
    space = replace(SMALL, padding=padding)
    ours = compute(space, frames, device=replace(other_device, room=room))
    assert amplitude_error(ours, compute(space, frames, device="cpu")) < 1e-5


@pytest.mark.filterwarnings("ignore:scipy.misc is deprecated")
def test_pictures_are_scaled_and_converted_as_pymoten_does():
    frames = np.random.default_rng(0).integers(256, size=(12, 120, 160, 3), dtype=np.uint8)
    theirs = moten.io.imagearray2luminance(frames, size=(96, 128))
    assert amplitude_error(compute(SMALL, frames), compute(SMALL, theirs)) < 1e-5


def test_video_is_scaled_by_its_decoder(tmp_path):
    write_video(tmp_path / "a.mp4", noise(30, 128, 128).astype(np.uint8), 15)
    features = SMALL(read_video(tmp_path / "a.mp4")[5:])
    small = read_video(tmp_path / "a.mp4", size=96).read(5)
    assert amplitude_error(features.read(), compute(SMALL, small)) < 1e-6


def test_memory_is_bounded_and_blas_is_left_as_it_was():
    frames = np.broadcast_to(noise(1, 96, 96).astype(np.uint8), (10**6, 96, 96))
    before = threadpool_info()
    tracemalloc.start()
    MotionEnergy()(Stream.from_array(frames, 15)).read(500_000, 500_100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert threadpool_info() == before


def test_settings_are_stored_and_key_the_fingerprint():
    space = MotionEnergy([0, 4], size=[16, 20])
    assert decode(encode(space, None), None) == space
    streams = [Stream.from_array(noise(5, 16, 16) + k, rate) for k in (0, 1) for rate in (15, 20)]
    assert len({s(stream).fingerprint() for s in (space, SMALL) for stream in streams}) == 8


@pytest.mark.parametrize(
    ("stimulus", "message"),
    [
        (Stream.from_array(noise(9, 32, 32), 6), "4 Hz.*6 frames/s"),
        (Stream.from_array(noise(9, 20, 20), 15), "16 cycles.*20 rows"),
        (Stream.from_array(noise(9, 1024), 15), "needs frames"),
        (Stream.from_array(noise(9, 32, 32, 3), 15), "0 to 1"),
        (Stream.from_array(np.insert(noise(9, 32, 32), 4, np.nan, axis=0), 15), "frame 4"),
        (EventTable([1.0]), "table of events"),
    ],
)
def test_unusable_stimuli_are_explained(stimulus, message):
    with pytest.raises(InputError, match=message):
        np.asarray(MotionEnergy()(stimulus))


@pytest.mark.parametrize(
    "settings",
    [
        {"spatial_frequencies": [0]},
        {"temporal_frequencies": [2, 2]},
        {"directions": [-45]},
        {"directions": [180], "temporal_frequencies": [0]},
        {"size": 0.5},
        {"padding": "wrap"},
    ],
)
def test_unusable_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        MotionEnergy(**settings)


def test_it_runs_without_the_heavy_libraries():
    heavy = ["av", "PIL", "dask", "pandas", "torch", "xxhash", "zarr", "psutil"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({heavy}))
import numpy as np
from encoding.features.motion_energy import MotionEnergy, Stream
np.asarray(MotionEnergy()(Stream.from_array(np.ones((3, 32, 32)), 15), device="cpu"))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
