from pathlib import Path

import numpy as np
import pytest

import calcarine as cal
from calcarine.study import kinds
from calcarine.study.file import read_study
from calcarine.study.finding import find_runs
from calcarine.study.patterns import Pattern
from calcarine.study.runs import open_runs


def opened(path):
    study = read_study(path)
    return open_runs(study, find_runs(study))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top": "memroy = '1GB'"}, "`memroy` is not a setting here; did you mean `memory`"),
        ({"top": "memory = 'lots'"}, "`memory` cannot be used"),
        ({"top": "device = 'gpu'"}, '`device` must be "auto", "cpu", "cuda" or a card'),
        ({"top": "trim = 'yes'"}, "`trim` should be a boolean"),
        ({"top": "regressor = 'rige'"}, "`regressor.kind` cannot be 'rige'; did you mean `ridge`"),
        ({"top": "regressor.alpha = [1]"}, "`regressor.alpha` is not .* did you mean `alphas`"),
        ({"top": "cleaning.drfit = 1"}, "`cleaning.drfit` is not .* did you mean `drift`"),
        ({"top": "censor = [60]"}, "`censor` goes past the 60 samples of .*run-1.nii.gz"),
        ({"top": "flatmap = 'fsaverage5'"}, "`flatmap` cannot be drawn"),
        ({"top": "flatmap.fdr = 0.05"}, "`flatmap.fdr` needs permutations"),
        ({"top": "statistics.noise_ceiling = true"}, "`statistics.noise_ceiling` needs repeats"),
        ({"top": "exclude = [1, 2]"}, "leave no run to fit"),
        ({"bottom": "type = ['a']"}, "`features.events.type` is not .* did you mean `types`"),
        ({"bottom": "types = 3"}, "`features.events.types` should be a list, not 3"),
        ({"bottom": "output = 'x'"}, "`features.events.output` .* move it above the first"),
        ({"bottom": "[features.motion]"}, "`features.motion.kind` .* choose from .*motion_energy"),
        ({"bottom": "[features.'../x']"}, "also names files"),
        ({"bottom": "[[runs]]\n[[runs]]\ndya = 1"}, r"`runs\[2\].dya` is not .* `day`"),
        ({"bottom": "[runs]"}, r"write \[\[runs\]\]"),
        ({"swap": ("[2, 4]", "[4, 2]")}, "`lags` cannot be used: lags run from the earlier"),
        ({"swap": ("[2, 4]", "4")}, r"`lags` should be \[first, last\]"),
        ({"swap": ("[2, 4]", "['2', 4]")}, "`lags.first` should be a number"),
        ({"swap": ("mask =", "maks =")}, "`response.maks` is not .* did you mean `mask`"),
        ({"swap": ("[10]", "[3]")}, "`held_out` names run 3, but there are only 1, 2, 10"),
        ({"swap": ("[10]", "{ day = 1 }")}, "`held_out.day` is no label"),
        ({"swap": ("[10]", "{}")}, "`held_out.*` is empty"),
        ({"swap": ("events/run-{run}", "{rnu}")}, "`stimulus` has {rnu}.* did you mean `run`"),
        ({"swap": ("bold/", "blod/")}, "`response` matches no file"),
        ({"swap": ("bold/", "C:\\users\\")}, "is not valid TOML.* write paths with /"),
        ({"swap": ("[features.events]", "")}, "`features` is missing"),
    ],
)
def test_an_error_names_the_file_and_the_key(lab, change, message):
    with pytest.raises(cal.InputError, match=message) as caught:
        cal.fit_study(lab.study(**change))
    assert str(caught.value).startswith(str(lab.folder / "study.toml"))
    assert lab.leftovers() == []


def test_a_file_saved_on_windows_reads_the_same(lab):
    path = lab.study()
    plain = read_study(path).settings
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_study(path).settings == plain
    path.write_bytes(path.read_text("utf-8-sig").encode("utf-16"))
    with pytest.raises(cal.InputError, match="save it as UTF-8"):
        read_study(path)


def test_files_are_paired_by_number_and_in_natural_order(lab):
    (lab.folder / "bold/.run-3.nii.gz").touch()
    (lab.folder / "events/run-00.tsv").touch()
    found = find_runs(read_study(lab.study()))
    assert [[path.name for path in run.files] for run in found] == [
        [f"run-{run}.nii.gz", f"run-{run:02}.tsv"] for run in (1, 2, 10)
    ]
    assert [run.held_out for run in found] == [False, False, True]


def test_a_missing_or_doubled_partner_is_named(lab):
    (lab.folder / "events/run-02.tsv").rename(lab.folder / "events/run-1.tsv")
    with pytest.raises(cal.InputError, match=r"both .*run-01.tsv and .*run-1.tsv match"):
        opened(lab.study())
    (lab.folder / "events/run-1.tsv").unlink()
    with pytest.raises(FileNotFoundError, match=r"run-2.tsv: no such file, for `stimulus`"):
        opened(lab.study())


def test_patterns_keep_numbers_whole_and_repeat_labels(tmp_path):
    for name in ("d1/d1_r12b.npy", "d1/d2_r3a.npy", "d10/d10_r1a.npy", "d2/d2_r1a.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(Pattern(tmp_path, "d{day}/d{day}_r{run}*.npy").matches) == [
        (1, 12),
        (2, 1),
        (10, 1),
    ]


def test_listed_runs_take_what_they_leave_out_from_the_top(lab):
    table = np.c_[np.random.default_rng(0).standard_normal(60), np.arange(60) == 7]
    np.savetxt(lab.folder / "nuisance.tsv", table, comments="", header="x motion_outlier00")
    runs = """
    [[runs]]
    day = 2026-03-01
    censor = [5]
    [[runs]]
    run = 10
    response = { start = -1 }
    confounds = { path = "nuisance.tsv", columns = ["x"] }
    """
    first, second = opened(lab.study("censor = [0]", runs))
    assert first.labels == {"run": 1, "day": "2026-03-01"}
    assert np.flatnonzero(~first.valid).tolist() == [0, 5]
    assert np.flatnonzero(~second.valid).tolist() == [0, 7]
    assert (second.response.start, second.response.width) == (-1, 10)
    np.testing.assert_allclose(second.confounds[8:], table[8:, :1])


def test_an_excluded_run_may_be_gone_but_not_mistyped(lab):
    (lab.folder / "bold/run-2.nii.gz").rename(lab.folder / "bold/run-pilot.nii.gz")
    found = find_runs(read_study(lab.study("exclude = ['pilot', 'deleted', 7]")))
    assert [run.name for run in found] == ["run 1", "run 10"]
    with pytest.raises(cal.InputError, match="`exclude` names run Pilot, but there are only"):
        find_runs(read_study(lab.study("exclude = 'Pilot'")))


def test_each_space_has_its_own_settings_lags_and_stimulus(lab):
    np.save(lab.folder / "sound.npy", np.ones((120, 3)))
    more = """
    [features.sound]
    kind = "Raw"
    stimulus = { path = "sound.npy", tr = 1 }
    lags = { kind = "hrf", derivatives = 1 }
    """
    path = lab.study("cleaning.drift = false\nregressor.n_candidates = 3", more)
    run = opened(path)[0]
    encoder = read_study(path).encoder(run.response)
    assert encoder.lags == {"events": cal.Lags(2, 4), "sound": cal.HRF(1)}
    assert encoder.cleaning == cal.Cleaning(drift=None)
    assert (type(encoder.regressor), encoder.regressor.n_candidates) == (cal.BandedRidgeCV, 3)
    assert run.stimulus["sound"].shape == (120, 3)
    assert run.stimulus["events"].types == ("a", "b")


def test_spikes_are_counted_by_frame_or_in_even_bins(lab):
    frames = np.random.default_rng(0).integers(3, size=(2, 200))
    spikes = []
    for run, (counts, start) in enumerate(zip(frames, (1, 23), strict=True)):
        times = start + np.arange(200) / 10
        np.save(lab.folder / f"frames{run}.npy", times)
        np.save(lab.folder / f"shown{run}.npy", counts[:, None])
        spikes += [*(times[counts > 0] + 0.03), *(times[counts > 1] + 0.06)]
    np.savetxt(lab.folder / "spikes.csv", spikes, header="time", comments="")
    text = """
    stimulus = { path = "shown{run}.npy", rate = 10 }
    response = { path = "spikes.csv", frame_times = "frames{run}.npy" }
    features.raw = {}
    """
    counted = [np.ravel(run.response) for run in opened(lab.study(text=text))]
    np.testing.assert_array_equal(counted, frames)
    even = text.replace('frame_times = "frames{run}.npy"', "reader = 'spikes', rate = 10")
    (run,) = opened(lab.study(text=even, swap=('{run}.npy"', '0.npy", start = 1')))
    np.testing.assert_array_equal(np.ravel(run.response), frames[0])


def test_spikes_are_counted_by_trial_and_a_day_may_lack_a_unit(lab):
    rng = np.random.default_rng(0)
    images, shown = rng.integers(1, 5, size=(40, 1)), rng.integers(40, size=(3, 60))
    np.save(lab.folder / "images.npy", images)
    for day, order in enumerate(shown):
        onsets = np.arange(60) / 2
        trials = [f"{onset};{image}" for onset, image in zip(onsets, order, strict=True)]
        (lab.folder / f"trials{day}.csv").write_text("\n".join(["Onset;Image", *trials]))
        times = [
            t + 0.1 + k / 200
            for t, i in zip(onsets, order, strict=True)
            for k in range(2 * images[i, 0])
        ]
        rows = [
            f"{time},{unit}" for time in [*times, *onsets + 0.3] for unit in "ab"[: 1 + (day != 1)]
        ]
        (lab.folder / f"spikes{day}.csv").write_text("\n".join(["time,unit", *rows]))
    text = """
    held_out = { day = 2 }
    stimulus = { path = "images.npy", rate = 1 }
    features.raw = {}
    [response]
    path = "spikes{day}.csv"
    trial_table = "trials{day}.csv"
    window = [0.07, 0.17]
    units = ["b", "a"]
    absent = "nan"
    """
    first, second, _ = opened(lab.study(text=text))
    np.testing.assert_array_equal(first.response, 2 * images[shown[0]].repeat(2, axis=1))
    np.testing.assert_array_equal(second.response, images[shown[1]] * [np.nan, 2])
    np.testing.assert_array_equal(second.stimulus["raw"], images[shown[1]])
    assert cal.fit_study(lab.study(text=text)).scores.r.min() > 0.99
    with pytest.raises(cal.InputError, match="has no unit 'b'"):
        opened(lab.study(text=text, swap=('"nan"', '"error"')))


def test_every_kind_is_public_and_documented():
    manual = (Path(__file__).parents[2] / "docs/study-files.md").read_text("utf-8")
    for table in (kinds.FEATURES, kinds.REGRESSORS, kinds.READERS):
        for kind in table:
            assert callable(kinds.maker(table, kind))
            assert f"`{kind}`" in manual
