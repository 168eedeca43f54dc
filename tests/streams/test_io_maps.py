from fractions import Fraction

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from streams.channels import Columns
from streams.errors import InputError
from streams.geometry import Grayordinates, Vertices, Voxels
from streams.io.arrays import read_array
from streams.io.brain.fmri import read_fmri
from streams.io.brain.maps import map_suffix, write_map, write_stream
from streams.stream import Stream

AFFINE = np.array([[-2.0, 0, 0, 10], [0, 2, 0.5, -20], [0, 0, 3, 5], [0, 0, 0, 1]])
VALUES = np.random.default_rng(0).normal(size=(9, 8)).astype(np.float32)
VOXELS = Voxels(np.arange(24).reshape(2, 3, 4) % 3 == 1, AFFINE, space=4)
VERTICES = Vertices({"left": np.arange(7) > 1, "right": np.arange(6) < 3})
GRAYORDINATES = Grayordinates(
    {"cortex_left": np.array([0, 2, 3, 5, 8, 9]), "brain_stem": np.array([[1, 0, 2], [0, 2, 3]])},
    {"cortex_left": 11},
    ((2, 3, 4), AFFINE),
)


def test_nifti_maps(tmp_path):
    (path,) = write_map(tmp_path / "r.nii.gz", VALUES[0], VOXELS)
    image = nib.load(path)
    np.testing.assert_array_equal(image.get_fdata(), VOXELS.unmask(VALUES[0]))
    np.testing.assert_array_equal(image.affine, AFFINE)
    assert image.header["sform_code"] == 4
    (path,) = write_map(tmp_path / "w.nii", VALUES, Stream.from_array(VALUES, 1, channels=VOXELS))
    np.testing.assert_array_equal(nib.load(path).get_fdata()[VOXELS.mask], VALUES.T)


def test_gifti_maps(tmp_path):
    paths = write_map(tmp_path / "r.func.gii", VALUES[:2], VERTICES, names=["r", "<é & b>"])
    assert [path.name for path in paths] == ["r_hemi-L.func.gii", "r_hemi-R.func.gii"]
    right = nib.load(paths[1])
    assert right.meta["AnatomicalStructurePrimary"] == "CortexRight"
    assert right.darrays[1].meta["Name"] == "<é & b>"
    np.testing.assert_array_equal(right.darrays[1].data, [*VALUES[1, 5:], *[np.nan] * 3])


def test_cifti_maps(tmp_path):
    (path,) = write_map(tmp_path / "r.dscalar.nii", VALUES[0], GRAYORDINATES, names=["r"])
    image = nib.load(path)
    np.testing.assert_array_equal(image.get_fdata(), VALUES[:1])
    assert image.nifti_header["intent_code"] == 3006
    assert list(image.header.get_axis(0).name) == ["r"]
    models = image.header.get_axis(1)
    assert models.nvertices == {"CIFTI_STRUCTURE_CORTEX_LEFT": 11}
    assert models.voxel[-1].tolist() == [0, 2, 3]


def test_tables_keep_text_as_text(tmp_path):
    channels = Columns.of(name=["007", "=1+1", 'a,"b"'], x=[-1, 0, 1])
    (path,) = write_map(tmp_path / "r.csv", [-0.5, np.nan, 2], channels, names=["x"])
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    assert list(table) == ["channel", "name", "channel_x", "x"]
    assert list(table["name"]) == ["007", "'=1+1", 'a,"b"']
    assert list(table["x"]) == ["-0.5", "n/a", "2.0"]
    stream = Stream.from_array(VALUES[:, :3], 4, channels=channels)
    copy = read_array(*write_stream(tmp_path / "s.csv", stream), 4)
    assert copy.channels.difference(channels) is None


@pytest.mark.parametrize("tr", ["1", "0.72", "1.317025"])
@pytest.mark.parametrize(
    ("channels", "ending", "mask"),
    [
        (VOXELS, None, VOXELS.mask),
        (VOXELS, ".mgz", VOXELS.mask),
        (VERTICES, None, list(VERTICES.masks.values())),
        (VERTICES, ".mgh", list(VERTICES.masks.values())),
        (GRAYORDINATES, None, None),
    ],
)
def test_brain_series_come_back_the_same(tmp_path, channels, ending, mask, tr):
    stream = Stream.from_array(VALUES, 1 / Fraction(tr), channels=channels, chunk=4)
    paths = write_stream(tmp_path / f"s{ending or map_suffix(stream, series=True)}", stream)
    copy = read_fmri(paths, mask)
    np.testing.assert_array_equal(copy, VALUES)
    assert copy.rate == stream.rate
    assert channels.difference(copy.channels) is None


@pytest.mark.parametrize("ending", [".npy", ".zarr", ".tsv", ".csv.gz"])
def test_plain_series_come_back_the_same(tmp_path, ending):
    (path,) = write_stream(tmp_path / f"s{ending}", Stream.from_array(VALUES, 3, chunk=4))
    np.testing.assert_array_equal(np.asarray(read_array(path, 3), np.float32), VALUES)


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    (tmp_path / "r_hemi-R.gii").write_text("mine")
    with pytest.raises(FileExistsError):
        write_map(tmp_path / "r.gii", VALUES, VERTICES)

    def fail(block):
        raise InputError("unreadable")

    stream = Stream.from_array(VALUES, 1).map_blocks(fail, sample_shape=(8,), channels=VOXELS)
    for name in ("s.nii.gz", "s.zarr", "s.npy", "s.tsv"):
        with pytest.raises(InputError, match="unreadable"):
            write_stream(tmp_path / name, stream)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert len(write_map(tmp_path / "r.gii", VALUES, VERTICES, overwrite=True)) == 2


def test_mistakes(tmp_path):
    for name in ("r.gii", "r.dscalar.nii", "r"):
        with pytest.raises(InputError, match=r"end the name in one of \.nii\.gz"):
            write_map(tmp_path / name, VALUES, VOXELS)
    with pytest.raises(InputError, match="do not fit 8 channels"):
        write_map(tmp_path / "r.nii", VALUES.T, VOXELS)
    with pytest.raises(InputError, match="1 names for 9 maps"):
        write_map(tmp_path / "r.nii", VALUES, VOXELS, names=["r"])
    assert (map_suffix(None), map_suffix(GRAYORDINATES)) == (".tsv", ".dscalar.nii")
