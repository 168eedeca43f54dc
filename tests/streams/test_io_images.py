import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from streams.errors import InputError
from streams.io.images import read_images

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def grey(path, level, shape=(4, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full(shape, level, np.uint8)).save(path)
    return path


def test_order_and_clutter_in_folders_and_zips(tmp_path):
    folder = tmp_path / "all" / "mes images é"
    files = [
        grey(folder / f"frame{n}.{end}", n) for n, end in [(10, "png"), (2, "PNG"), (1, "bmp")]
    ]
    for clutter in (".hidden.png", "../__MACOSX/a.png", "thumbnails/a.png"):
        grey(folder / clutter, 99, (2, 2))
    (folder / "notes.txt").write_text("not an image")
    archive = shutil.make_archive(tmp_path / "images", "zip", folder.parent)
    for path, order in [(folder, [1, 2, 10]), (archive, [1, 2, 10]), (files, [10, 2, 1])]:
        stream = pickle.loads(pickle.dumps(read_images(path, 4)))
        assert (stream.shape, stream.dtype, stream.rate) == ((3, 4, 6, 3), np.uint8, 4)
        assert np.asarray(stream.rechunk(2))[:, 0, 0, 2].tolist() == order
    before = read_images(folder).fingerprint()
    grey(files[0], 11)
    assert read_images(folder).fingerprint() != before


def test_modes_and_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "0.png", exif=exif)
    Image.fromarray(PIXELS).quantize(24).save(tmp_path / "1.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "2.png")
    opaque = PIXELS[..., :1] > 100
    Image.fromarray(np.dstack([PIXELS, opaque * np.uint8(255)])).save(tmp_path / "3.png")
    turned, palette, deep, alpha = np.asarray(read_images(tmp_path))
    np.testing.assert_array_equal(turned, PIXELS)
    np.testing.assert_array_equal(palette, PIXELS)
    np.testing.assert_array_equal(deep, PIXELS[..., [0, 0, 0]])
    np.testing.assert_array_equal(alpha, np.where(opaque, PIXELS, 128))


def test_mixed_sizes(tmp_path):
    grey(tmp_path / "1.png", 7), grey(tmp_path / "2.png", 9, (8, 8))
    with pytest.raises(InputError, match=r"2\.png is 8 x 8 .*1\.png is 4 x 6.*size="):
        read_images(tmp_path)
    resized = np.asarray(read_images(tmp_path, size=(3, 5)))
    assert (resized.shape, resized.mean(axis=(1, 2, 3)).tolist()) == ((2, 3, 5, 3), [7, 9])
    grey(tmp_path / "2.png", 9, (6, 4))
    with pytest.raises(InputError, match="6 x 4"):
        np.asarray(read_images(tmp_path))


@pytest.mark.parametrize("kept", [5, 70])
def test_missing_and_broken_images(tmp_path, kept):
    with pytest.raises(InputError, match="holds no images"):
        read_images(tmp_path)
    Image.fromarray(PIXELS).save(tmp_path / "1.png")
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"2\.png is truncated"):
        np.asarray(read_images(tmp_path))


def test_real_zip(data):
    stream = read_images(data / "v4_cowley2023/images_210325.zip")
    responses = np.load(data / "v4_cowley2023/responses_210325.npy")
    assert stream.shape == (responses.shape[1], 112, 112, 3)
    assert stream.source.files == sorted(stream.source.files)
    assert stream.read(0, 5).std() > 10
