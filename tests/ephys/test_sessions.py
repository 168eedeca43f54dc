"""Sessions that were sorted apart, on simulated units."""

import numpy as np
import pandas as pd
import pytest

import calcarine as cal

RATE, LENGTH = 20, 1200
FOLLOWS = {1: {3: 0, 7: 1}, 2: {3: 2, 9: 1}}
"""The column that each cluster follows, by day. 7 and 9 are one cell, and the two 3s are not."""
MATCHES = "cell,session,unit\nb,1,7\nb,2,9\n"
ENCODER = cal.Encoder(cal.Raw(), cal.Lags(0, 0))


def write_day(folder, day, movies):
    """Each movie is shown once, 100 s after the last."""
    rng, rows = np.random.default_rng(day), []
    for number, seed in enumerate(movies):
        movie = np.random.default_rng([9, seed]).standard_normal((LENGTH, 3))
        times = 100 * number + np.arange(LENGTH) / RATE
        np.save(folder / f"movie{day}-{number}.npy", movie)
        np.save(folder / f"frames{day}-{number}.npy", times)
        for unit, column in FOLLOWS[min(day, 2)].items():
            counts = rng.poisson((3 + movie[:, column]).clip(0))
            rows += [(unit, time + 0.01) for time in times.repeat(counts)]
    pd.DataFrame(rows, columns=["unit", "time"]).to_csv(folder / f"day{day}.csv", index=False)
    return cal.read_spikes(folder / f"day{day}.csv")


def run_of(folder, spikes, day, number=0):
    movie = cal.read_array(folder / f"movie{day}-{number}.npy", RATE)
    return spikes.run(movie, folder / f"frames{day}-{number}.npy", {"day": day})


@pytest.fixture
def days(tmp_path):
    (tmp_path / "matches.csv").write_text(MATCHES)
    return {day: write_day(tmp_path, day, [day, 10 + day]) for day in FOLLOWS}


def test_equal_numbers_in_two_sortings_are_not_merged(days, tmp_path):
    def runs(**options):
        read = {d: cal.read_spikes(tmp_path / f"day{d}.csv", **options) for d in days}
        return [run_of(tmp_path, spikes, day) for day, spikes in read.items()]

    for options in ({"units": [3, 7, 9], "absent": "nan"}, {"units": [3]}):
        with pytest.raises(cal.InputError, match=r"two sortings.*match_units"):
            ENCODER.fit(runs(**options))
    first, second = runs(units=[3])
    ENCODER.fit(first).save(tmp_path / "model")
    for call in ("score", "update"):
        with pytest.raises(cal.InputError, match="two sortings"):
            getattr(cal.load(tmp_path / "model"), call)(second)
    assert not ENCODER.fit(runs(units=[3, 7, 9], absent="nan", sorting="joint")).unfitted


def test_a_sorting_is_known_when_it_is_saved(days, tmp_path):
    model = ENCODER.fit(run_of(tmp_path, days[1], 1))
    days[1].save(tmp_path / "saved.h5")
    again = run_of(tmp_path, cal.read_spikes(tmp_path / "saved.h5"), 1, 1)
    assert (model.score(again).r > 0.4).all()


@pytest.mark.parametrize("form", ["path", "frame", "mapping"])
def test_one_fit_gives_each_cell_its_own_weights(days, tmp_path, form):
    path = tmp_path / "matches.csv"
    given = {"path": path, "frame": pd.read_csv(path), "mapping": {"b": {1: 7, 2: 9}}}
    cells = cal.match_units(days, given[form])
    assert cells[1].names == cells[2].names == ("1:3", "b", "2:3")
    model = ENCODER.fit([run_of(tmp_path, cells[day], day) for day in cells])
    np.testing.assert_allclose(model.weights().values[0], np.eye(3), atol=0.17)
    assert (model.cv_r2 > 0.15).all()
    assert np.isfinite(model.score(run_of(tmp_path, cells[2], 2, 1)).r).tolist() == [0, 1, 1]


def test_sessions_of_one_run_are_cross_validated_within_themselves(days, tmp_path):
    cells = cal.match_units(days)
    held = cal.cross_validate(ENCODER, [run_of(tmp_path, cells[day], day) for day in cells])
    assert len(held.r) == 4
    assert (held.r > 0.4).all()
    assert [np.unique(each).tolist() for each in held.fold_of_sample] == [[0, 1, 2, 3, 4]] * 2


def test_features_of_a_shared_stimulus_are_computed_once(tmp_path, monkeypatch):
    from encoding.features import cochleagram

    frames, compute = [], cochleagram._Gammatones._compute

    def counted(self, start, stop):
        frames.append(stop - start)
        return compute(self, start, stop)

    monkeypatch.setattr(cochleagram._Gammatones, "_compute", counted)
    cells = cal.match_units({day: write_day(tmp_path, day, [0]) for day in FOLLOWS})
    np.save(tmp_path / "sound.npy", np.random.default_rng(0).standard_normal(30 * 2000))
    runs = [
        cal.Run(cal.read_array(tmp_path / "sound.npy", 2000), spikes.bin(RATE, 0, 30))
        for spikes in cells.values()
    ]
    assert not cal.Encoder(cal.Cochleagram(4, rate=RATE), cal.Lags(0, 0)).fit(runs).unfitted
    assert sum(frames) == 30 * RATE


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("b,1,8", r"matches.csv.*session 1 has no unit 8"),
        ("b,1,7\nb,1,3", "has a unit in session 1 already"),
        ("a,1,7\nb,1,7", "is cell a already"),
        ("b,1,", "needs a cell, a session and a unit"),
        ("b,mon,7", "those given are"),
    ],
)
def test_bad_matches_are_refused(days, tmp_path, rows, message):
    (tmp_path / "matches.csv").write_text(f"cell,session,unit\n{rows}\n")
    with pytest.raises(cal.InputError, match=message):
        cal.match_units(days, tmp_path / "matches.csv")


STUDY = """
held_out = { run = 1 }
lags = [0, 0]
stimulus = { path = "movie{day}-{run}.npy", rate = 20 }
features.raw = {}
[response]
path = "day{day}.csv"
frame_times = "frames{day}-{run}.npy"
"""


@pytest.mark.parametrize(
    ("more", "names"),
    [("", ["1:3", "1:7", "2:3", "2:9"]), ('matches = "matches.csv"', ["1:3", "b", "2:3"])],
)
def test_a_study_fits_all_its_sessions(days, tmp_path, more, names):
    (tmp_path / "study.toml").write_text(STUDY + more)
    cal.fit_study(tmp_path / "study.toml")
    table = pd.read_csv(tmp_path / "study-results/scores.tsv", sep="\t")
    assert table.name.tolist() == names
    assert (table.r > 0.4).all()


def test_a_study_takes_a_later_session_of_matched_cells(days, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY + 'matches = "matches.csv"')
    (tmp_path / "matches.csv").write_text(MATCHES + "b,3,9\n")
    cal.fit_study(tmp_path / "study.toml")
    write_day(tmp_path, 3, [3])
    cal.update_study(tmp_path / "study.toml")
    model = cal.load(tmp_path / "study-results/model.zarr")
    assert len(model.runs) == 3
    np.testing.assert_allclose(model.weights().values[0], np.eye(3), atol=0.17)


def test_a_study_cannot_score_a_session_whose_cells_are_all_new(days, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY.replace("run = 1", "day = 2"))
    with pytest.raises(cal.InputError, match="has no cell that is fitted"):
        cal.fit_study(tmp_path / "study.toml")


def test_a_session_that_is_sorted_anew_is_not_the_one_that_was_matched(days, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    cal.fit_study(tmp_path / "study.toml")
    model = cal.load(tmp_path / "study-results/model.zarr")
    cal.match_units(days)[1].save(tmp_path / "cells.h5")
    assert (
        model.score(run_of(tmp_path, cal.read_spikes(tmp_path / "cells.h5"), 1, 1)).r[:2] > 0.4
    ).all()

    fired = pd.read_csv(tmp_path / "day1.csv")
    fired.assign(unit=10 - fired.unit).to_csv(tmp_path / "day1.csv", index=False)
    cells = cal.match_units({**days, 1: cal.read_spikes(tmp_path / "day1.csv")})
    with pytest.raises(cal.InputError, match="session 1 stands for two sortings"):
        model.score(run_of(tmp_path, cells[1], 1, 1))
    write_day(tmp_path, 2, [2, 12, 22])
    with pytest.raises(cal.InputError, match="stands for two sortings"):
        cal.update_study(tmp_path / "study.toml")
