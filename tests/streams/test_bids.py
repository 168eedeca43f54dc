import json
import shutil
from fractions import Fraction

import nibabel as nib
import numpy as np
import pytest

import calcarine as cal

MOTION = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
VERTICES = cal.Vertices({"left": np.ones(5, bool), "right": np.ones(4, bool)})


def write_confounds(path, motion, unsteady=1):
    rows = np.arange(len(motion))
    columns = np.c_[motion, rows == 9, rows < unsteady]
    names = [*MOTION, "framewise_displacement", "non_steady_state_outlier00"]
    np.savetxt(path, columns, delimiter="\t", header="\t".join(names), comments="")


def places(root, session, run):
    """The start of the names of a run's raw files, and of its derivatives."""
    stem = f"sub-01/ses-{session}/func/sub-01_ses-{session}_task-objects_run-{run}"
    both = root / stem, root / "derivatives/fmriprep" / stem
    for place in both:
        place.parent.mkdir(parents=True, exist_ok=True)
    return both


def add_run(root, session, run, outside=0, **sidecar):
    raw, stem = places(root, session, run)
    random = np.random.default_rng([session, run])
    text = f"onset\tduration\ttrial_type\n{session + run}\t2\tface\n"
    raw.with_name(f"{raw.name}_events.tsv").write_text(text)
    write_confounds(f"{stem}_desc-confounds_timeseries.tsv", random.random((30, 6)))
    volumes = random.random((2, 2, 2, 30)).astype(np.float32)
    nib.save(nib.Nifti1Image(volumes, np.eye(4)), f"{stem}_space-T1w_desc-preproc_bold.nii.gz")
    mask = (np.arange(8) != outside).reshape(2, 2, 2).astype(np.uint8)
    nib.save(nib.Nifti1Image(mask, np.eye(4)), f"{stem}_space-T1w_desc-brain_mask.nii.gz")
    fields = json.dumps({"RepetitionTime": 2, **sidecar})
    stem.with_name(f"{stem.name}_space-T1w_desc-preproc_bold.json").write_text(fields)
    return stem


@pytest.fixture
def prep(tmp_path):
    for outside, (session, run) in enumerate([(10, 1), (2, 10), (2, 2)]):
        add_run(tmp_path, session, run, outside)
    return tmp_path / "derivatives/fmriprep"


def test_runs_come_in_order_with_all_that_belongs_to_them(prep):
    runs = cal.read_bids(prep, 1, "objects", max_displacement=0.5)
    assert [(run.labels["day"], run.labels["run"]) for run in runs] == [(2, 2), (2, 10), (10, 1)]
    assert [run.stimulus.onset[0] for run in runs] == [4, 12, 11]
    for run in runs:
        assert run.response.channels.mask.ravel().tolist() == [False] * 3 + [True] * 5
        assert (run.response.rate, run.confounds.shape) == (0.5, (30, 6))
        assert np.flatnonzero(~run.valid).tolist() == [0, 9]
    (run,) = cal.read_bids(prep, "sub-01", "objects", sessions=10, confounds=[], censor=False)
    assert (run.confounds, run.valid, run.response.width) == (None, None, 7)


@pytest.mark.parametrize(
    ("sidecar", "middle"),
    [({"StartTime": 0.96}, "0.96"), ({"StartTime": 0}, 0), ({}, 1), ({"DelayTime": 1}, "0.5")],
)
def test_the_middle_of_a_sample_is_the_moment_of_its_volume(tmp_path, sidecar, middle):
    add_run(tmp_path, 1, 1, **sidecar)
    (run,) = cal.read_bids(tmp_path / "derivatives", "01", "objects")
    assert run.response.start + 1 == Fraction(middle)


def test_surfaces_and_grayordinates_are_chosen_by_space_and_format(prep, tmp_path):
    _, stem = places(tmp_path, 10, 1)
    values = np.random.default_rng(0).random((30, 9)).astype(np.float32)
    for side, name, part in [("left", "L", values[:, :5]), ("right", "R", values[:, 5:])]:
        stream = cal.Stream.from_array(
            part, 0.5, channels=cal.Vertices({side: VERTICES.masks[side]})
        )
        cal.write_stream(f"{stem}_hemi-{name}_space-fsLR_bold.func.gii", stream)
    dense = cal.Grayordinates({"cortex_left": np.arange(9)}, {"cortex_left": 9})
    stream = cal.Stream.from_array(values, 0.5, channels=dense)
    cal.write_stream(f"{stem}_space-fsLR_den-91k_bold.dtseries.nii", stream)
    with pytest.raises(cal.InputError, match="choose `space`: 'fsLR', 'T1w'"):
        cal.read_bids(prep, 1, "objects")
    with pytest.raises(cal.InputError, match="choose `format` in `entities`: 'cifti', 'gifti'"):
        cal.read_bids(prep, 1, "objects", space="fsLR")
    for name, kind in [("gifti", cal.Vertices), ("cifti", cal.Grayordinates)]:
        (run,) = cal.read_bids(prep, 1, "objects", space="fsLR", entities={"format": name})
        np.testing.assert_array_equal(run.response, values)
        assert isinstance(run.response.channels, kind) and run.stimulus.onset[0] == 11


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"subject": 2}, "has no subject '2'; it has '01'"),
        ({"task": "rest"}, "task in .'rest'.: only 'objects'"),
        ({"sessions": [2, 3]}, "ses in .3.: only '2', '10'"),
        ({"space": "MNI"}, "only 'T1w'"),
    ],
)
def test_what_is_not_there_is_an_error_with_the_choices(prep, asked, message):
    with pytest.raises(cal.InputError, match=message):
        cal.read_bids(prep, **{"subject": 1, "task": "objects", **asked})


def test_events_are_inherited_and_the_raw_folder_can_be_elsewhere(prep, tmp_path):
    raw, _ = places(tmp_path, 2, 2)
    own = raw.with_name(f"{raw.name}_events.tsv")
    moved = shutil.move(prep, tmp_path / "a")
    with pytest.raises(cal.InputError, match="give the raw BIDS folder"):
        cal.read_bids(moved, 1, "objects")
    own.unlink()
    with pytest.raises(FileNotFoundError, match=own.name):
        cal.read_bids(moved, 1, "objects", raw=tmp_path)
    (tmp_path / "task-objects_events.tsv").write_text("onset\tduration\n7\t1\n")
    runs = cal.read_bids(moved, 1, "objects", raw=tmp_path)
    assert [run.stimulus.onset[0] for run in runs] == [7, 12, 11]


def test_confounds_of_another_length_are_named(prep, tmp_path):
    write_confounds(f"{places(tmp_path, 2, 2)[1]}_desc-confounds_timeseries.tsv", np.ones((29, 6)))
    with pytest.raises(cal.InputError, match=r"timeseries.tsv has 29 rows, but .* has 30 samples"):
        cal.read_bids(prep, 1, "objects")


STUDY = """
held_out = { day = 4 }
lags = [0, 10]
bids = { fmriprep = "derivatives/fmriprep", subject = "01", task = "objects" }
features.events = {}
"""


def test_an_update_keeps_the_models_mask(prep, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY.replace("day = 4", "day = 10"))
    assert len(cal.fit_study(tmp_path / "study.toml").model.channels) == 5
    add_run(tmp_path, 3, 1, outside=7)
    result = cal.update_study(tmp_path / "study.toml")
    assert (result.added, len(result.model.channels)) == (["day 3, run 1"], 5)


def test_real_runs_laid_out_as_bids_give_what_their_files_give(data, tmp_path):
    haxby, plain = data / "haxby2001", []
    for number in range(1, 13):
        day = (number + 2) // 3
        raw, stem = places(tmp_path, day, number)
        events = haxby / f"events/sub-1_task-objectviewing_run-{number:02}_events.tsv"
        bold = haxby / f"runs/run-{number:02}_bold.nii.gz"
        motion = np.loadtxt(haxby / f"runs/run-{number:02}_motion.txt")
        shutil.copyfile(events, f"{raw}_events.tsv")
        shutil.copyfile(bold, f"{stem}_desc-preproc_bold.nii.gz")
        shutil.copyfile(haxby / "mask.nii.gz", f"{stem}_desc-brain_mask.nii.gz")
        write_confounds(f"{stem}_desc-confounds_timeseries.tsv", motion, unsteady=0)
        response = cal.read_fmri(bold, haxby / "mask.nii.gz")
        plain.append(cal.Run(cal.read_events(events), response, confounds=motion))
    (tmp_path / "study.toml").write_text(STUDY)
    encoder = cal.Encoder(cal.Events(), cal.Lags(0, 10))
    expected = encoder.fit(plain[:9]).score(plain[9:]).r
    runs = cal.read_bids(tmp_path / "derivatives/fmriprep", "01", "objects")
    np.testing.assert_allclose(encoder.fit(runs[:9]).score(runs[9:]).r, expected, atol=1e-5)
    np.testing.assert_allclose(cal.fit_study(tmp_path / "study.toml").scores.r, expected, atol=1e-5)
    assert expected.mean() > 0.18
