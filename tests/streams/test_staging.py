"""What a killed writer leaves, and what a full disk says."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import calcarine as cal
from streams.storage.files import atomic

posix = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and limits on files")

KILLED = """
import os, pathlib, sys
from streams.storage.files import atomic
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)
with atomic(sys.argv[1], overwrite=True) as draft:
    draft.mkdir()
    (draft / "part").write_text("new")
"""


def kill_while_saving(path):
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -9


def names(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "saved").mkdir()
    return tmp_path / "saved"


@pytest.fixture
def run():
    x = np.random.default_rng(0).standard_normal((2000, 3))
    return cal.Run(cal.Stream.from_array(x, 1), cal.Stream.from_array(np.tanh(x), 1))


@posix
@pytest.mark.parametrize("later", ["model.zarr", "other.zarr"])
def test_a_later_save_clears_a_killed_one(folder, run, later):
    kill_while_saving(folder / "model.zarr")
    assert names(folder)[0].startswith(".partial-")
    cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(run).save(folder / later)
    assert names(folder) == [later]


@posix
def test_what_a_killed_save_had_moved_aside_is_put_back(folder):
    (folder / "model").mkdir()
    (folder / "model/part").write_text("old")
    kill_while_saving(folder / "model")
    assert not (folder / "model").exists()
    with atomic(folder / "note") as draft:
        draft.touch()
    assert names(folder) == ["model", "note"]
    assert (folder / "model/part").read_text() == "old"


def test_a_save_in_progress_is_left_alone(folder):
    with atomic(folder / "first") as first:
        first.write_text("whole")
        with atomic(folder / "second") as second:
            second.touch()
    assert names(folder) == ["first", "second"]
    assert (folder / "first").read_text() == "whole"


def test_a_draft_with_no_lock_of_this_machine_goes_after_a_day_untouched(folder):
    for name in (".partial-old", ".partial-growing"):
        (folder / name).mkdir()
        (folder / name / "part").touch()
        os.utime(folder / name, (0, 0))
    os.utime(folder / ".partial-old/part", (0, 0))
    with atomic(folder / "note") as draft:
        draft.touch()
    assert names(folder) == [".partial-growing", "note"]


@posix
@pytest.mark.parametrize(
    ("space", "checkpoint"), [(cal.Function(np.tanh, version=1), False), (cal.Raw(), True)]
)
def test_a_full_cache_is_named_and_the_fit_works_once_there_is_room(run, cache, space, checkpoint):
    import resource

    encoder, limits = cal.Encoder(space, cal.Lags(0, 9)), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"the cache, .* is full .*CALCARINE_CACHE") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            encoder.fit(run, checkpoint=checkpoint)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(cache) in str(caught.value)
    assert not list(cache.rglob(".partial-*"))
    assert encoder.fit(run, checkpoint=checkpoint).cv_r2.min() > 0.8


def test_features_that_cannot_fit_are_refused_before_they_are_computed(run, monkeypatch):
    sizes = []
    space = cal.Function(lambda block: sizes.append(len(block)) or block, version=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (10**9, 10**9, 1000))
    with pytest.raises(OSError, match=r"is full \(the features of array take 24.* are free"):
        cal.Encoder(space, cal.Lags(0, 0)).fit(run)
    assert max(sizes) < 100


def test_another_full_disk_is_named_by_what_was_to_be_written(folder):
    with pytest.raises(OSError, match=r"a\.npy could not be written.*make room") as caught:  # noqa: SIM117
        with atomic(folder / "a.npy"):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
    assert caught.value.errno == errno.EDQUOT
    assert names(folder) == []
