import pickle

import numpy as np
import pytest

from encoding.features.gabors import Gabors
from encoding.features.pixels import Lab, Pixels
from streams.errors import InputError
from streams.storage.records import decode, encode
from streams.stream import Stream

IMAGES = np.random.default_rng(0).integers(256, size=(9, 48, 60, 3), dtype=np.uint8)


def stream(frames, **options):
    return Stream.from_array(frames, rate=1, **options)


@pytest.mark.parametrize("as_float", [False, True])
def test_lab_of_known_colours(as_float):
    colours = np.array([[255, 0, 0], [0, 0, 255], [255, 255, 255], [119] * 3, [5] * 3], np.uint8)
    expected = [
        [53.24, 80.09, 67.2],
        [32.3, 79.19, -107.86],
        [100, 0, 0],
        [50.03, 0, 0],
        [1.37, 0, 0],
    ]
    images = stream((colours / 255 if as_float else colours)[:, None, None])
    np.testing.assert_allclose(Lab()(images), expected, atol=0.02)
    np.testing.assert_allclose(Pixels()(images), np.array(expected)[:, :1], atol=0.02)


def test_grey_is_the_same_however_it_is_given():
    grey = IMAGES[..., :1]
    expected = Pixels()(stream(grey.repeat(3, axis=3)))
    for frames in (grey, grey[..., 0]):
        np.testing.assert_allclose(Pixels()(stream(frames)), expected, atol=1e-3)
    with pytest.raises(InputError, match=r"Pixels\(\)"):
        Lab()(stream(grey))


def test_float_frames_are_luminance_and_scaling_does_not_alias():
    frames = np.tile([-1.0, 3.0], (2, 30, 15))
    np.testing.assert_array_equal(Pixels()(stream(frames)), frames.reshape(2, -1))
    np.testing.assert_allclose(Pixels(size=7)(stream(frames)).read()[:, 2:5], 1, atol=0.01)


def test_the_table_finds_a_pixel():
    image = np.zeros((1, 4, 8, 3), np.uint8)
    image[0, 1, 6, 0] = 255
    features = Lab()(stream(image))
    best = features.channels.table.iloc[features.read().argmax()]
    assert (best.plane, best.x, best.y) == ("a*", 6.5 / 4, 1.5 / 4)


def test_gabors_follow_the_formula_in_their_table():
    frames = IMAGES[..., 0].astype(float)
    features = Gabors([0, 2, 7], [0, 30, 90, 150])(stream(frames))
    y, x = np.meshgrid(np.linspace(0, 1, 48), np.linspace(0, 1.25, 60), indexing="ij")
    expected = []
    for row in features.channels.table.itertuples():
        dx, dy, angle = x - row.x, y - row.y, np.radians(row.orientation)
        phase = 2 * np.pi * row.frequency * (dy * np.sin(angle) - dx * np.cos(angle))
        gabor = np.exp(-(dx**2 + dy**2) / (2 * row.width**2) + 1j * phase)
        expected.append(np.abs(np.tensordot(frames, gabor)))
    np.testing.assert_allclose(features.read().T ** 2, expected, rtol=1e-4, atol=0.02)


def test_gabors_on_another_device(other_device):
    there, here = (Gabors()(stream(IMAGES), device=d).read() for d in (other_device, "cpu"))
    np.testing.assert_allclose(there**2, here**2, rtol=1e-4, atol=0.02)


@pytest.mark.parametrize("size", [(48, 60), (20, 31), (48, 90)])
@pytest.mark.parametrize(
    ("kind", "frames"),
    [
        (Lab, IMAGES),
        (Lab, IMAGES / 255),
        (Pixels, IMAGES),
        (Pixels, IMAGES[..., :1]),
        (Pixels, IMAGES.astype(np.float16) / 255),
        (Pixels, IMAGES[..., 0].astype(">i2")),
        (Pixels, IMAGES[::-1, ..., 0] > 99),
    ],
)
def test_frames_are_scaled_and_converted_on_another_device(kind, frames, size, other_device):
    there, here = (kind(size)(stream(frames), device=d).read() for d in (other_device, "cpu"))
    errors = np.abs(there - here)
    # A scaled pixel that lies half way between two levels may be rounded to either.
    assert np.quantile(errors, 0.99) < (0.2 if frames.dtype == np.float16 else 2e-3)
    assert errors.max() < 1


def test_bad_frames_are_explained_on_another_device(other_device):
    frames = IMAGES.astype(float)
    with pytest.raises(InputError, match="colours from 0 to 255"):
        Pixels()(stream(frames), device=other_device).read()
    frames[6, 3, 3] = np.nan
    with pytest.raises(InputError, match="frame 6 has values that are not finite"):
        Gabors()(stream(frames[..., 0]), device=other_device).read(2)


@pytest.mark.parametrize(
    ("space", "width"), [(Pixels(), 32 * 40), (Lab([4, 5]), 60), (Gabors(size=[32, 32]), 1836)]
)
def test_chunking_pickling_and_storing_change_nothing(space, width):
    whole = space(stream(IMAGES))
    again = decode(encode(space, None), None)(stream(IMAGES, chunk=2))
    assert (whole.shape, whole.dtype) == ((9, width), np.float32)
    assert len(set(whole.channels.describe()["name"])) == width
    assert again.fingerprint() == whole.fingerprint() is not None
    np.testing.assert_allclose(pickle.loads(pickle.dumps(again)), whole, atol=1e-2)
