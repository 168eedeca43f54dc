"""An update notices changed content, and reads no file that is as it was. Simulated data."""

import os
import shutil

import numpy as np
import pytest

import calcarine as cal
from streams.storage import fingerprints


@pytest.fixture
def study(tmp_path):
    folder, rng = tmp_path / "lab", np.random.default_rng(0)
    folder.mkdir()
    for run in range(3):
        np.save(folder / f"x{run}.npy", x := rng.standard_normal((200, 4)))
        np.save(folder / f"y{run}.npy", x + rng.standard_normal((200, 4)))
    (folder / "s.toml").write_text(
        'held_out = [0]\nlags = [0, 0]\nstimulus = {path = "x{run}.npy", rate = 1}\n'
        'response = {path = "y{run}.npy", rate = 1}\n[features.raw]\n'
    )
    assert cal.fit_study(folder / "s.toml").scores.r.min() > 0.5
    return folder / "s.toml"


def replace_unseen(path):
    """Other values, with the same size and time of modification."""
    was = path.stat()
    np.save(path, np.random.default_rng(1).standard_normal((200, 4)))
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


@pytest.fixture
def hashed_by_update(monkeypatch):
    """The files that an update in a new process would hash. It must find nothing to do."""

    def update(study):
        names, real = set(), fingerprints._hash_file
        with monkeypatch.context() as patch:
            patch.setattr(fingerprints, "_HASHES", {})
            patch.setattr(fingerprints, "_hash_file", lambda p: names.add(p.name) or real(p))
            result = cal.update_study(study)
        assert result.scores is None and not result.added
        return names

    return update


@pytest.mark.parametrize("name", ["x0.npy", "y0.npy"])
def test_a_held_out_run_that_changed_in_place_is_scored_again(study, name):
    replace_unseen(study.with_name(name))
    assert abs(cal.update_study(study).summary["scores"]["r"]["mean"]) < 0.15


@pytest.mark.parametrize("name", ["x1.npy", "y1.npy"])
def test_a_fitted_run_that_changed_in_place_is_an_error(study, name):
    replace_unseen(study.with_name(name))
    with pytest.raises(cal.InputError, match=r"run 1 .* have changed since"):
        cal.update_study(study)


def test_watching_notices_too(study):
    replace_unseen(study.with_name("y0.npy"))
    (result,) = cal.watch_study(study, interval=0, settle=0, checks=3)
    assert abs(result.scores.r.mean()) < 0.15


def test_only_touched_files_are_hashed_and_only_once(study, hashed_by_update):
    assert hashed_by_update(study) == set()
    study.with_name("x1.npy").touch()
    study.with_name("y0.npy").chmod(0o600)
    assert hashed_by_update(study) == {"x1.npy", "y0.npy"}
    assert hashed_by_update(study) == set()


def test_a_copied_study_is_hashed_once(study, hashed_by_update, tmp_path):
    copied = shutil.copytree(study.parent, tmp_path / "copy") / study.name
    assert len(hashed_by_update(copied)) == 6
    assert hashed_by_update(copied) == set()


def test_a_changed_mask_is_noticed(lab):
    cal.fit_study(lab.study())
    lab.image(np.arange(12).reshape(2, 3, 2) > 1, "mask.nii.gz")
    with pytest.raises(cal.InputError, match="have changed since"):
        cal.update_study(lab.study())


def test_a_changed_sidecar_is_noticed(lab):
    cal.fit_study(lab.study())
    (lab.folder / "bold/run-1.json").write_text('{"RepetitionTime": 3}')
    with pytest.raises(cal.InputError, match=r"run.1"):
        cal.update_study(lab.study())
