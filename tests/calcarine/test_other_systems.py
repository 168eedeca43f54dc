"""The ways in which macOS and Windows differ from Linux, simulated."""

import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from threadpoolctl import ThreadpoolController

import calcarine as cal
from calcarine.jobs.placement import placement
from calcarine.study.file import read_study
from calcarine.study.finding import find_runs
from streams.compute import threads
from streams.compute.scratch import Scratch
from streams.compute.work import Workspace
from streams.storage import fingerprints
from streams.storage.cache import DiskCache

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it simulates the other systems")


@pytest.fixture
def accelerate(monkeypatch):
    """A BLAS that threadpoolctl does not know, on a machine with four cores."""
    monkeypatch.setattr(threads, "_blas", lambda: ThreadpoolController().select(user_api="none"))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    for name in ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def test_all_cores_are_used_with_a_blas_that_cannot_be_asked(accelerate, monkeypatch):
    assert sorted(threads.side_by_side([threading.Barrier(4, timeout=10).wait] * 4)) == [0, 1, 2, 3]
    monkeypatch.setattr(threads, "current_worker", object)
    assert threads.core_count() == 1
    for name, count in (("OMP_NUM_THREADS", 3), ("VECLIB_MAXIMUM_THREADS", 2)):
        monkeypatch.setenv(name, str(count))
        assert threads.core_count() == count


@pytest.fixture
def windows_files(monkeypatch, tmp_path_factory):
    """A file that is open or mapped cannot be removed or replaced, nor can its folder be moved."""
    base = tmp_path_factory.getbasetemp()

    def guarded(call, count):
        def checked(*paths, **options):
            # Removing a tree names its files from their folder.
            here = os.readlink(f"/proc/self/fd/{fd}") if (fd := options.get("dir_fd")) else ""  # noqa: PTH115
            for path in (Path(here, each) for each in paths[:count]):
                held = psutil.Process().open_files() if path.is_relative_to(base) else []
                if any(Path(each.path).is_relative_to(path) for each in held):
                    raise PermissionError(13, "The file is being used by another process", path)
            return call(*paths, **options)

        return checked

    for name, count in (("unlink", 1), ("remove", 1), ("rename", 2), ("replace", 2)):
        monkeypatch.setattr(os, name, guarded(getattr(os, name), count))


@on_linux
def test_scratch_folders_go_though_an_open_file_cannot(windows_files, cache):
    Scratch().abandon()
    assert not list((cache / "work").iterdir())
    scratch = Scratch()
    with (scratch.path / "in use").open("w"):
        scratch.abandon()
    Scratch().abandon()
    assert not list((cache / "work").iterdir())


@on_linux
def test_fits_leave_nothing_behind_though_an_open_file_cannot_go(
    windows_files, lab, command, cache
):
    command("fit", lab.study())
    lab.record(3)
    command("update", lab.study())
    lab.assert_fitted_on(1, 2, 3)
    assert lab.leftovers() == ["study-results"]
    encoder = cal.Encoder(cal.Events(), cal.Lags(2, 4))
    encoder.fit(lab.runs(1, 2), checkpoint=True).save(lab.folder / "model")
    cal.load(lab.folder / "model").update(lab.runs(3)).save(lab.folder / "model", overwrite=True)
    gc.collect()
    assert not list((cache / "work").iterdir())


@on_linux
def test_the_cache_works_around_an_entry_that_is_in_use(windows_files):
    cache, values = DiskCache("features", most=1000), np.arange(100.0)
    assert cache.write(cache.path(1), "values", 928, np.save, values)
    mapped = np.load(cache.path(1), mmap_mode="r")
    for key in (1, 2):
        assert cache.write(cache.path(key), "values", 928, np.save, values)
        np.testing.assert_array_equal(cache.read(cache.path(key), np.load), mapped)


def test_data_may_be_on_another_drive(lab, monkeypatch):
    def relpath(path, start):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    text = """
    features.events = {}
    runs = [{ stimulus = "events/run-01.tsv", response = "bold/run-1.nii.gz" }]
    flatmap = { surface = "brain", flat = ["lh.flat.gii"] }
    """
    (lab.folder / "brain/surf").mkdir(parents=True)
    study = read_study(lab.study(text=text))
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", relpath)
        (run,), place = find_runs(study), placement(study, lab.out)
    assert Path(run.name) == lab.folder / "bold/run-1.nii.gz"
    assert lab.out / place["folder"] == lab.folder / "brain"
    assert [lab.out / each for each in place["flat"]] == [lab.folder / "lh.flat.gii"]


def test_an_old_file_that_was_just_rewritten_is_hashed_again(tmp_path, monkeypatch):
    """On Windows, ctime is when a file was made, and two quick writes can share an mtime."""
    file, now = tmp_path / "data", time.time_ns()
    status = SimpleNamespace(st_ino=1, st_size=3, st_ctime_ns=10**9, st_ctime=1, st_mtime_ns=now)
    hashes = set()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", lambda path: status)
        patch.setattr(fingerprints, "_SETTLED_SECONDS", 3600)
        for content in (b"one", b"two"):
            file.write_bytes(content)
            hashes.add(fingerprints.fingerprint_file(file))
    assert len(hashes) == 2


def test_steps_whose_names_differ_only_in_case_have_their_own_folders(tmp_path):
    assert Workspace(tmp_path).map("Doubling", abs, {"v1": (1,), "V1": (2,)}) == [1, 2]
    assert len({path.name.casefold() for path in tmp_path.iterdir()}) == 2


def test_what_the_finder_leaves_in_a_folder_does_not_count(lab, command):
    for folder in (lab.out, lab.folder / "model"):
        folder.mkdir()
        (folder / ".DS_Store").touch()
    command("fit", lab.study())
    lab.assert_fitted_on(1, 2)
    lab.model(1, 2).save(lab.folder / "model", overwrite=True)
    assert len(cal.load(lab.folder / "model").runs) == 2


@on_linux
def test_refitting_many_runs_holds_few_files_open():
    from encoding.statistics.refitting import for_refitting

    space = for_refitting(cal.Encoder(np.tanh)).features["features"]
    stimuli = [cal.Stream.from_array(np.full((9, 2), run), 1) for run in range(40)]
    before = psutil.Process().num_fds()
    features = [space.on_clock(each, each.clock, "cpu") for each in stimuli]
    assert psutil.Process().num_fds() < before + 5
    np.testing.assert_allclose(features[1], np.tanh(np.ones((9, 2))), rtol=1e-6)


def test_output_to_a_pipe_survives_a_narrow_code_page(lab):
    study, narrow = lab.study(name="α.toml"), os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        [sys.executable, "-m", "calcarine", "fit", study], capture_output=True, env=narrow
    )
    assert done.returncode == 0 and b"\\u03b1-results" in done.stdout, done.stderr
