import unicodedata

import numpy as np
import pytest

import calcarine as cal
from calcarine.study.file import read_study
from calcarine.study.finding import find_runs
from calcarine.study.runs import open_runs


def test_overwriting_never_puts_a_file_in_place_of_a_folder(tmp_path):
    (tmp_path / "r.npy").mkdir()
    (tmp_path / "r.npy" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="is a folder"):
        cal.write_map(tmp_path / "r.npy", np.ones(3), cal.Columns(3, {}), overwrite=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["r.npy", "notes.txt"]


def test_a_link_to_a_file_that_is_not_yet_fetched_is_not_overwritten_unasked(tmp_path):
    (tmp_path / "r.npy").symlink_to(tmp_path / "annex" / "r.npy")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cal.write_map(tmp_path / "r.npy", np.ones(3), cal.Columns(3, {}))
    assert (tmp_path / "r.npy").is_symlink()


@pytest.mark.parametrize(("typed", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_match_however_the_file_system_spells_them(tmp_path, typed, stored):
    for value, name in enumerate(["données/vidéo été.npy", "données/vidéo forêt.npy"]):
        file = tmp_path / unicodedata.normalize(stored, name)
        file.parent.mkdir(exist_ok=True)
        np.save(file, np.full((5, 1), value))
    one = cal.read_array(tmp_path / unicodedata.normalize(typed, "données/vidéo forêt.npy"), 1)
    assert np.asarray(one).sum() == 5
    text = """
        held_out = [{clip = "forêt"}]
        stimulus = {path = "données/vidéo été.npy", rate = 1}
        response = {path = "données/vidéo {clip}.npy", rate = 1}
        [features.raw]
    """
    (tmp_path / "study.toml").write_text(unicodedata.normalize(typed, text), "utf-8")
    study = read_study(tmp_path / "study.toml")
    found = find_runs(study)
    sums = [np.asarray(run.response).sum() for run in open_runs(study, found)]
    assert {run.held_out: total for run, total in zip(found, sums, strict=True)} == {
        True: 5,
        False: 0,
    }


def test_a_zarr_array_that_names_the_pickle_codec_is_not_read(tmp_path):
    import numcodecs
    import zarr

    values, codecs = np.ones((4, 2)), [numcodecs.Pickle()]
    zarr.create_array(tmp_path / "a.zarr", data=values, zarr_format=2, filters=codecs)
    with pytest.raises(cal.InputError, match="pickle"):
        np.asarray(cal.read_array(tmp_path / "a.zarr", 1))
