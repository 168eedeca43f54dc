import gzip
import json
import pickle
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import nibabel as nib
import numpy as np
import psutil
import pytest
from nibabel.cifti2 import BrainModelAxis, ParcelsAxis, ScalarAxis, SeriesAxis
from nibabel.gifti import GiftiDataArray, GiftiImage

from streams.errors import InputError
from streams.geometry import Vertices, Voxels
from streams.io import binary
from streams.io.brain.fmri import read_fmri
from streams.storage.records import decode, encode

AFFINE = np.array([[-2.0, 0, 0, 10], [0, 2, 0.1, -20], [0, 0, 3, 5], [0, 0, 0, 1]])
RNG = np.random.default_rng(0)
VOLUMES = RNG.normal(1000, 50, (5, 6, 4, 30)).astype(np.float32)
MASK = RNG.random((5, 6, 4)) < 0.5
SERIES = RNG.normal(size=(12, 40)).astype(np.float32)


def nifti(path, values=VOLUMES, tr=2.0, unit="sec", affine=AFFINE, cls=nib.Nifti1Image, **header):
    image = cls(values, affine, **header)
    image.header.set_xyzt_units("mm", unit)
    image.header["pixdim"][4] = tr
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def mgh(path, values, tr=1500):
    image = nib.MGHImage(values, AFFINE)
    image.header["tr"] = tr
    image.to_filename(path)
    return path


def gifti(path, arrays, step="2000.000000", **options):
    darrays = [GiftiDataArray(array, meta={"TimeStep": step}, **options) for array in arrays]
    GiftiImage(darrays=darrays).to_filename(path)
    return path


def brain_models():
    """40 grayordinates, with the right hemisphere first and vertices out of order."""
    thalamus = np.zeros((3, 4, 5), bool)
    thalamus[1, 1:3] = True
    return (
        BrainModelAxis.from_surface(np.arange(2, 17), 20, "CortexRight")
        + BrainModelAxis.from_mask(thalamus, "ThalamusLeft", AFFINE)
        + BrainModelAxis.from_surface(np.arange(15)[::-1], 18, "CortexLeft")
    )


def cifti(path, values=SERIES, rows=None, columns=None):
    axes = (rows or SeriesAxis(0, 0.72, len(values)), columns or brain_models())
    nib.Cifti2Image(values, axes).to_filename(path)
    return path


@pytest.mark.parametrize("name", ["a.nii", "é b.nii.gz"])
@pytest.mark.parametrize("cls", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_nifti_matches_nibabel(tmp_path, name, cls, dtype):
    path = nifti(tmp_path / name, cls=cls, dtype=dtype)
    stream = read_fmri(path, MASK, start=-1.5)
    expected = nib.load(path).get_fdata()[MASK].T.astype(np.float32)
    assert (stream.rate, stream.start, stream.kind) == (Fraction(1, 2), -1.5, "bold")
    assert stream.dtype == np.float32
    np.testing.assert_array_equal(stream, expected)
    np.testing.assert_array_equal(stream.rechunk(7).data.compute(), expected)
    np.testing.assert_array_equal(stream.read(3, 9, slice(2, 8)), expected[3:9, 2:8])
    np.testing.assert_allclose(stream.channels.affine, AFFINE, rtol=1e-6)


def test_big_endian_and_time_on_the_fifth_axis(tmp_path):
    header = nib.Nifti1Header(endianness=">")
    path = nifti(tmp_path / "a.nii", VOLUMES[:, :, :, None], header=header)
    np.testing.assert_array_equal(read_fmri(path), VOLUMES.reshape(-1, 30).T)


def test_mgh_volumes_and_surfaces(tmp_path):
    stream = read_fmri(mgh(tmp_path / "a.mgz", VOLUMES), MASK)
    np.testing.assert_array_equal(stream, VOLUMES[MASK].T)
    np.testing.assert_allclose(stream.channels.affine, AFFINE, atol=1e-5)
    assert stream.rate == Fraction(2, 3)
    surface = read_fmri(mgh(tmp_path / "rh.a.mgz", SERIES.T[:, None, None]), np.arange(40) < 9)
    np.testing.assert_array_equal(surface, SERIES[:, :9])
    assert list(surface.channels.masks) == ["right"]


@pytest.mark.parametrize("encoding", ["B64GZ", "B64BIN", "ASCII"])
@pytest.mark.parametrize("arrays", [SERIES, [SERIES.T]])
def test_gifti(tmp_path, encoding, arrays):
    stream = read_fmri(gifti(tmp_path / "a.func.gii", arrays, encoding=encoding))
    np.testing.assert_allclose(stream.rechunk(5), SERIES, atol=1e-6)
    assert stream.rate == 0.5
    assert list(stream.channels.masks) == ["unknown"]


def test_gifti_matrix_with_time_first(tmp_path):
    values = RNG.random((5, 642), np.float32)
    np.testing.assert_array_equal(read_fmri(gifti(tmp_path / "a.gii", [values])), values)


def test_hemisphere_pairs(tmp_path):
    left = gifti(tmp_path / "a_hemi-L.gii", SERIES[:, :25])
    right = gifti(tmp_path / "a_hemi-R.gii", SERIES[:, 25:])
    keep = np.arange(40) % 3 > 0
    mask = gifti(tmp_path / "mask.gii", [keep[:25].astype(np.float32)])
    for given in (keep, (mask, keep[25:]), [nib.load(mask), keep[25:]]):
        stream = read_fmri((left, right), given)
        np.testing.assert_array_equal(stream, SERIES[:, keep])
        np.testing.assert_array_equal(stream.channels.masks["right"], keep[25:])
    with pytest.raises(InputError, match=r"hemi-R\.gii is a right hemisphere"):
        read_fmri((right, left))
    with pytest.raises(InputError, match=r"12 volumes but .*short\.gii has 11"):
        read_fmri((left, gifti(tmp_path / "short.gii", SERIES[1:])))
    with pytest.raises(InputError, match="pair of masks"):
        read_fmri((left, right), mask)
    with pytest.raises(InputError, match="once for each run"):
        read_fmri([nifti(tmp_path / "a.nii")] * 2)


def test_cifti_with_voxel_sizes_of_zero(tmp_path):
    path = cifti(tmp_path / "a.dtseries.nii")
    content = bytearray(path.read_bytes())
    content[104:136] = struct.pack("<4d", 0, 0, 0, 0)
    path.write_bytes(content)
    stream = read_fmri(path)
    assert stream.rate == Fraction(25, 18)
    np.testing.assert_array_equal(stream.rechunk(5), SERIES)
    stored = decode(encode(stream.channels, lambda array: array), lambda array: array)
    assert stored.difference(stream.channels) is None
    values, vertices = stored.cortex(SERIES)
    surfaces = vertices.unmask(values)
    assert list(surfaces) == ["left", "right"]
    np.testing.assert_array_equal(surfaces["left"][:, :15], SERIES[:, 25:][:, ::-1])
    np.testing.assert_array_equal(surfaces["right"][:, 2:17], SERIES[:, :15])


def test_cifti_masks_and_parcels(tmp_path):
    keep = np.arange(40) % 4 > 0
    mask = cifti(tmp_path / "m.dscalar.nii", keep[None].astype(np.float32), ScalarAxis(["m"]))
    path = cifti(tmp_path / "a.dtseries.nii")
    for given in (keep, mask, nib.load(mask)):
        stream = read_fmri(path, given)
        np.testing.assert_array_equal(stream.read(2, 9, slice(4, 20)), SERIES[2:9, keep][:, 4:20])
        np.testing.assert_array_equal(stream.channels.table["vertex"], brain_models().vertex[keep])
    parcels = ParcelsAxis.from_brain_models([(n, brain_models()[:3]) for n in ("V1", "V2")])
    stream = read_fmri(cifti(tmp_path / "a.ptseries.nii", SERIES[:, :2], columns=parcels))
    np.testing.assert_array_equal(stream, SERIES[:, :2])
    assert list(stream.channels.table["name"]) == ["V1", "V2"]


def test_masks_in_any_form_and_orientation(tmp_path):
    path = nifti(tmp_path / "bold.nii")
    image = nib.Nifti1Image(np.where(MASK, 3, np.nan)[..., None], AFFINE)
    turned = image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    turned.to_filename(tmp_path / "mask.nii.gz")
    for mask in (image, turned, tmp_path / "mask.nii.gz", MASK.astype(int)):
        np.testing.assert_array_equal(read_fmri(path, mask), VOLUMES[MASK].T)


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (MASK[1:], AFFINE, r"bold\.nii.*4 x 6 x 4 voxels against 5 x 6 x 4"),
        (MASK, AFFINE + np.eye(4, k=3), r"bold\.nii.*affine.*1 mm apart"),
        (MASK, AFFINE * [2, 1, 1, 1], r"bold\.nii.*voxels of 4 x 2"),
        (MASK, AFFINE * [-1, 1, 1, 1], r"bold\.nii.*affine"),
        (MASK & False, AFFINE, "empty"),
        (VOLUMES, AFFINE, "30 volumes"),
    ],
)
def test_wrong_masks(tmp_path, values, affine, cause):
    mask = nifti(tmp_path / "mask.nii", values.astype(np.int16), affine=affine)
    with pytest.raises(InputError, match=rf"mask\.nii.*{cause}"):
        read_fmri(nifti(tmp_path / "bold.nii"), mask)


@pytest.mark.parametrize(
    ("tr", "unit", "expected"),
    [
        (0.72, "sec", "0.72"),
        (1.317025, "sec", "1.317025"),
        (2 / 3, "sec", "2/3"),
        (1000, "msec", "1"),
        (2500, "unknown", "2.5"),
        (2, "unknown", "2"),
    ],
)
def test_header_tr_is_exact(tmp_path, tr, unit, expected):
    assert 1 / read_fmri(nifti(tmp_path / "a.nii", tr=tr, unit=unit)).rate == Fraction(expected)


@pytest.mark.parametrize(
    ("tr", "unit"), [(0, "sec"), (1, "sec"), (1, "unknown"), (2000, "sec"), (2, "msec"), (2, "hz")]
)
def test_doubtful_tr_is_asked_for(tmp_path, tr, unit):
    path = nifti(tmp_path / "a.nii", tr=tr, unit=unit)
    with pytest.raises(InputError, match=r"a\.nii.*tr="):
        read_fmri(path)
    assert read_fmri(path, tr=1.5).rate == Fraction(2, 3)
    with pytest.raises(InputError, match="in seconds"):
        read_fmri(path, tr=1500)


def test_sidecars_are_inherited_and_outrank_the_header(tmp_path):
    path = nifti(tmp_path / "sub-1/func/sub-1_task-a_run-2_bold.nii.gz")
    for name, fields, expected in [
        ("task-b_bold.json", {"RepetitionTime": 9}, 2),
        ("task-a_bold.json", {"RepetitionTime": 0.8}, 0.8),
        ("sub-1/sub-1_task-a_bold.json", {"RepetitionTime": 1}, 1),
        ("sub-1/func/sub-1_task-a_run-2_bold.json", {"EchoTime": 0.03}, 1),
        ("sub-1/func/sub-1_task-a_run-2_bold.json", {"RepetitionTime": 3}, 3),
    ]:
        (tmp_path / name).write_text(json.dumps(fields), encoding="utf-8-sig")
        assert 1 / read_fmri(path).rate == Fraction(str(expected))
    assert read_fmri(path, tr=4).rate == 0.25
    (tmp_path / name).write_text('{"RepetitionTime": 2000}')
    with pytest.raises(InputError, match=r"bold\.json gives 2000 s"):
        read_fmri(path)


WRITERS = {
    "a.nii": nifti,
    "a.nii.gz": nifti,
    "a.mgz": lambda path: mgh(path, VOLUMES),
    "a.gii": lambda path: gifti(path, SERIES),
    "a.dtseries.nii": cifti,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.95])
def test_truncated_files_are_refused_at_once(tmp_path, name, kept):
    path = WRITERS[name](tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is truncated or corrupt"):
        read_fmri(path, tr=2)


def test_a_flipped_bit_is_noticed(tmp_path):
    path = nifti(tmp_path / "a.nii.gz")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        np.asarray(read_fmri(path))


@pytest.mark.parametrize("name", WRITERS)
def test_sources_travel_without_data_or_open_files(tmp_path, name):
    path = WRITERS[name](tmp_path / name)
    stream = read_fmri(path)
    values = np.asarray(stream)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    assert values[-1].tobytes() not in pickle.dumps(stream)
    copy = pickle.loads(pickle.dumps(stream))
    np.testing.assert_array_equal(copy, values)
    assert copy.fingerprint() == stream.fingerprint() != read_fmri(path, tr=3).fingerprint()


def test_fingerprints_follow_content_and_mask(tmp_path):
    first, second = nifti(tmp_path / "a.nii"), nifti(tmp_path / "b.nii")
    before = read_fmri(first, MASK).fingerprint()
    assert before == read_fmri(second, MASK).fingerprint() != read_fmri(first, ~MASK).fingerprint()
    assert before != read_fmri(nifti(first, VOLUMES + 1), MASK).fingerprint()


def test_joined_gzip_streams_from_many_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "_LANDMARK_BYTES", 1000)
    content = nifti(tmp_path / "a.nii").read_bytes()
    members = [gzip.compress(content[at : at + 999]) for at in range(0, len(content), 999)]
    (tmp_path / "a.nii.gz").write_bytes(b"".join(members))
    stream, order = read_fmri(tmp_path / "a.nii.gz", MASK), RNG.permutation(30)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda at: stream.read(at, at + 1)[0], order.tolist()))
    np.testing.assert_array_equal(rows, VOLUMES[MASK].T[order])


def test_reading_in_order_inflates_once_in_little_memory(tmp_path, monkeypatch):
    volumes = np.broadcast_to(np.arange(120, dtype=np.float32), (40, 40, 40, 120))
    mask = RNG.random((40, 40, 40)) < 0.01
    stream = read_fmri(nifti(tmp_path / "a.nii.gz", volumes), mask)
    inflated, inflate = [], binary._Place.inflate

    def counted(*arguments):
        output = inflate(*arguments)
        inflated.append(len(output))
        return output

    monkeypatch.setattr(binary._Place, "inflate", counted)
    tracemalloc.start()
    values = np.asarray(stream.rechunk(50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(values[:, 0], np.arange(120))
    assert sum(inflated) < 1.01 * volumes.nbytes
    assert peak < volumes.nbytes / 3


def test_other_files_are_named_for_what_they_are(tmp_path):
    with pytest.raises(InputError, match="single volume"):
        read_fmri(nifti(tmp_path / "a.nii", VOLUMES[..., 0]))
    (tmp_path / "b.nii").write_text("version 1 of a pointer")
    with pytest.raises(InputError, match="not a NIfTI"):
        read_fmri(tmp_path / "b.nii")
    with pytest.raises(InputError, match="holds a surface"):
        read_fmri(gifti(tmp_path / "c.gii", [SERIES[:, :3]], intent="pointset"))


def test_differences_in_geometry():
    voxels, surface = Voxels(MASK, AFFINE), Vertices({"left": np.arange(9) < 4})
    assert voxels.difference(Voxels(MASK.copy(), AFFINE + 1e-5)) is None
    assert "mm apart" in voxels.difference(Voxels(MASK, AFFINE + np.eye(4, k=3)))
    assert "0 in both" in voxels.difference(Voxels(~MASK, AFFINE))
    assert voxels.difference(surface) == "vertices against voxels"
    assert "12 (left)" in surface.difference(Vertices({"left": np.arange(12) < 4}))


def test_real_files(data):
    haxby = data / "haxby2001"
    stream = read_fmri(haxby / "runs/run-01_bold.nii.gz", haxby / "mask.nii.gz")
    assert (stream.shape, stream.rate) == ((121, 530), Fraction(2, 5))
    for name in ("functional.nii", "example_nifti2.nii.gz", "test.mgz"):
        path = data / "formats/nibabel" / name
        stream = read_fmri(path, tr=2)
        opener = gzip.decompress if name.endswith("z") else bytes
        cls = {"fu": nib.Nifti1Image, "ex": nib.Nifti2Image, "te": nib.MGHImage}[name[:2]]
        expected = cls.from_bytes(opener(path.read_bytes())).get_fdata()
        np.testing.assert_allclose(stream.channels.unmask(np.asarray(stream)), expected, rtol=1e-6)
    path = data / "formats/nibabel/task.func.gii"
    np.testing.assert_array_equal(read_fmri(path, tr=2), nib.load(path).agg_data().T)
