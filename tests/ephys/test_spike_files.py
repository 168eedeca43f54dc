import datetime
import pickle

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import calcarine as cal

SAMPLES = np.sort(np.random.default_rng(0).integers(0, 600_000, 3000)).astype(np.uint64)
CLUSTERS = np.random.default_rng(1).choice([0, 2, 7, 11], 3000).astype(np.int32)


@pytest.fixture
def phy(tmp_path):
    np.save(tmp_path / "spike_times.npy", SAMPLES[:, None])
    np.save(tmp_path / "spike_templates.npy", np.zeros(3000, np.uint32))
    np.save(tmp_path / "spike_clusters.npy", CLUSTERS)
    (tmp_path / "cluster_KSLabel.tsv").write_text("cluster_id\tKSLabel\n0\tgood\n2\tgood\n7\tmua\n")
    (tmp_path / "cluster_group.tsv").write_text("cluster_id\tgroup\n2\tnoise\n")
    (tmp_path / "params.py").write_text(
        "dat_path = 'C:\\Users\\é.bin'\nsample_rate = 30000.  # Hz\n", "cp1252"
    )
    return tmp_path


def test_phy_labels_and_times(phy):
    spikes = cal.read_spikes(phy)
    assert spikes.census()["label"].to_dict() == {"0": "good", "7": "mua", "11": "unsorted"}
    np.testing.assert_array_equal(spikes[7], SAMPLES[CLUSTERS == 7] / 30_000)
    assert cal.read_spikes(phy / "params.py", labels="good").names == ("0",)
    assert cal.read_spikes(phy, units=[11, 2]).names == ("11", "2")
    packed = pickle.dumps(spikes.bin(10))
    assert len(packed) < 4000
    np.testing.assert_array_equal(np.asarray(pickle.loads(packed)).sum(axis=0), spikes.totals)


def test_params_is_never_run(phy):
    (phy / "params.py").write_text(f"open({str(phy / 'ran')!r}, 'w').close()\nsample_rate = 2e4\n")
    assert cal.read_spikes(phy)[7][0] == SAMPLES[CLUSTERS == 7][0] / 20_000
    (phy / "params.py").write_text("sample_rate = float('3e4')\n")
    with pytest.raises(cal.InputError, match="never run; pass sample_rate="):
        cal.read_spikes(phy)
    assert not (phy / "ran").exists()


def test_phy_faults(phy):
    with pytest.raises(cal.InputError, match="in Hz"):
        cal.read_spikes(phy, sample_rate=30)
    with pytest.raises(cal.InputError, match="no unit '5'"):
        cal.read_spikes(phy, units=[5])
    np.save(phy / "spike_clusters.npy", CLUSTERS[1:])
    with pytest.raises(cal.InputError, match="one sorting"):
        cal.read_spikes(phy)


def test_tables_arrays_and_saved_spikes_agree(tmp_path):
    trains = {str(c): SAMPLES[c == CLUSTERS] / 30_000 for c in (0, 2, 7, 11)}
    rows = [f"{c};{s / 30}\n" for s, c in zip(SAMPLES[::-1], CLUSTERS[::-1], strict=True)]
    (tmp_path / "a.csv").write_text("Cluster ID;Time (ms)\n" + "".join(rows))
    np.savez(tmp_path / "a.npz", **trains)
    savemat(tmp_path / "a.mat", {f"u{name}": times for name, times in trains.items()})
    cal.Spikes.from_times(trains, span=(0, 21)).save(tmp_path / "a.h5")
    for name in ("a.csv", "a.npz", "a.mat", "a.h5"):
        spikes = cal.read_spikes(tmp_path / name)
        assert [unit.lstrip("u") for unit in spikes.names] == list(trains)
        np.testing.assert_allclose(spikes[spikes.names[3]], trains["11"])
    assert spikes.span == (0, 21)
    with pytest.raises(FileExistsError):
        spikes.save(tmp_path / "a.h5")
    np.savez(tmp_path / "b.npz", times=SAMPLES / 30_000, clusters=CLUSTERS)
    with pytest.raises(cal.InputError, match="from_times"):
        cal.read_spikes(tmp_path / "b.npz")


def test_a_setting_is_not_taken_for_a_unit(tmp_path):
    savemat(tmp_path / "a.mat", {"u1": [0.1, 0.2], "u2": 0.3, "fs": 30_000.0})
    with pytest.raises(cal.InputError, match="units="):
        cal.read_spikes(tmp_path / "a.mat")
    assert cal.read_spikes(tmp_path / "a.mat", units=["u1", "u2"]).totals.tolist() == [2, 1]
    savemat(tmp_path / "b.mat", {"spikes": np.array([[0.1, 0.2], [0.3]], object)})
    with pytest.raises(cal.InputError, match="cell array"):
        cal.read_spikes(tmp_path / "b.mat")


@pytest.mark.parametrize("count", [2, 30])
def test_times_that_start_again_with_each_trial_are_refused(tmp_path, count):
    def read(spacing):
        rows = [f"{k},0,{spacing * k + t}\n" for k in range(count) for t in (0.1, 0.2, 0.9)]
        (tmp_path / "a.csv").write_text("trial,unit,time\n" + "".join(rows))
        return cal.read_spikes(tmp_path / "a.csv")

    assert read(1).totals == 3 * count
    with pytest.raises(cal.InputError, match="each trial's onset"):
        read(0)


def test_nwb_units_trials_and_unobserved_time(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    nwb = pynwb.NWBFile("a test", "id", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    nwb.add_unit_column("quality", "a label")
    regular = np.arange(0.05, 10, 0.1)
    nwb.add_unit(
        id=4, spike_times=regular[::-1], obs_intervals=[[0.0, 5.0], [5.0, 10.0]], quality="good"
    )
    nwb.add_unit(id=9, spike_times=[], obs_intervals=[[0.0, 10.0]], quality="mua")
    nwb.add_unit(id=1, spike_times=regular[:40], obs_intervals=[[0.0, 4.0]], quality="lost")
    nwb.add_trial_column("image", "what was shown")
    for onset, image in ((1.0, 10), (3.0, 2), (6.0, 10)):
        nwb.add_trial(start_time=onset, stop_time=onset + 0.5, image=image)
    path = tmp_path / "a.nwb"
    with pynwb.NWBHDF5IO(str(path), "w") as file:
        file.write(nwb)
    spikes = cal.read_spikes(path)
    assert spikes.silent == ["9"] and spikes.census()["quality"].tolist() == ["good", "mua", "lost"]
    expected = np.tile([10.0, 0, 10], (10, 1))
    expected[4:, 2] = np.nan
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(spikes.bin(1))), expected)
    spikes.save(tmp_path / "b.h5")
    np.testing.assert_array_equal(cal.read_spikes(tmp_path / "b.h5").bin(1), expected)
    frames = cal.Stream.from_array(np.zeros((10, 1)), 1)
    assert spikes.select([1]).run(frames, 0).valid.tolist() == [True] * 4 + [False] * 6
    trials = spikes.trials(cal.read_trials(path, "image"))
    assert trials.stimuli.tolist() == [2, 10]
    np.testing.assert_array_equal(trials.rates(0, 0.5)[:, 1], [[10, 0, 10], [10, 0, np.nan]])
    with pytest.raises(cal.InputError, match="has no column 'picture'"):
        cal.read_trials(path, "picture")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(cal.InputError, match="truncated or corrupt"):
        cal.read_spikes(path)


def test_real_nwb(data):
    pytest.importorskip("pynwb")
    path = data / "formats/nwb/A8604-211122.nwb"
    with h5py.File(path) as file:
        trains = np.split(file["units/spike_times"][:], file["units/spike_times_index"][:-1])
    spikes, edges = cal.read_spikes(path), np.arange(10_001) / 10 - 1e-9
    assert spikes.names == ("6", "191", "206")
    expected = np.column_stack([np.histogram(train, edges)[0] for train in trains])
    np.testing.assert_array_equal(spikes.bin(10, 0, 1000), expected)
    with pytest.raises(cal.InputError, match="do not look like seconds"):
        cal.Spikes.from_times([1000 * train for train in trains])
    with pytest.raises(cal.InputError, match=r"to 1087\.353 s"):
        spikes.bin(10, 1000, 1200)


def test_real_phy(data):
    folder = data / "formats/phy"
    with pytest.raises(cal.InputError, match=r"no params\.py"):
        cal.read_spikes(folder)
    spikes = cal.read_spikes(folder, sample_rate=25_000)
    samples, clusters = (np.load(folder / f"spike_{n}.npy").ravel() for n in ("times", "clusters"))
    expected = np.zeros((120, 64), int)
    np.add.at(expected, (samples // 2500, clusters), 1)
    np.testing.assert_array_equal(spikes.bin(10, 0, 12), expected[:, np.unique(clusters)])
    assert cal.read_spikes(folder, sample_rate=25_000, labels="good").names == ("4",)
