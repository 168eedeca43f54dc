import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.metrics import roc_auc_score

import calcarine as cal
from decoding.categories.auc import shift_test
from decoding.categories.scenes import as_scenes, splits_of
from encoding.holdout.showings import first_showings, showings_of

KINDS = {"dog": "animal", "cat": "animal", "car": "vehicle", "$bus$": "vehicle", "yak": "animal"}
SHOWN = ["dog", "cat", "car", "$bus$"]
LENGTH, TUNED = 150, 12


def simulate(seed, shown=SHOWN, gain=1.0):
    """Raw BOLD at 0.5 Hz. The first channels follow the labels by 4 s, and the rest are noise."""
    rng = np.random.default_rng(seed)
    onsets = np.arange(0, 2 * LENGTH, 6)
    kinds = rng.integers(len(shown) + 1, size=len(onsets))
    table = cal.EventTable(onsets[kinds > 0], 6, np.array(shown)[kinds[kinds > 0] - 1])
    tuning = np.random.default_rng(99).normal(size=(6, TUNED))
    bold = lfilter([1], [1, -0.4], rng.normal(size=(LENGTH, 30)), axis=0)
    bold[2:, :TUNED] += gain * tuning[kinds.repeat(3)][:-2]
    bold += 1000 + 50 * seed + 0.2 * np.arange(LENGTH)[:, None]
    return cal.Run(table, cal.Stream.from_array(bold, rate=0.5, kind="bold", name=f"run {seed}"))


@pytest.fixture(scope="module")
def runs():
    return [simulate(seed) for seed in range(6)]


@pytest.fixture(scope="module")
def result(runs):
    return cal.decode_categories(runs[:4], runs[4:], cal.Categories(KINDS, labels=list(KINDS)))


def test_categories_are_decoded_at_the_time_of_the_stimulus(result):
    table = result.table.drop("yak")
    assert table.auc.min() > 0.9 and table.auc_given_parents.min() > 0.9 and table.q.max() < 0.01
    dog = result.taxonomy.column("dog")
    decoded = np.concatenate([stream.read()[:-1, dog] for stream in result.decoded])
    truth = np.concatenate([each[:-1, dog] for each in result.truth])
    assert table.auc["dog"] == pytest.approx(roc_auc_score(truth, decoded))
    assert np.isnan(result.decoded[0].read()[-1]).all()
    weights = result.decoder.weights()
    assert weights.shape == (4, 7, 30) and np.square(weights).sum(axis=(1, 2)).argmax() == 1


def test_a_category_that_never_occurs_is_named(result, runs):
    assert result.table.note["yak"] == "never occurs in training"
    assert result.table.loc["yak", ["auc", "p", "q"]].isna().all()
    assert "6 of 6 categories" in repr(result) and "1 not scored" in repr(result)
    notes = result.decoder.score(simulate(7, ["dog", "cat", "car"])).table.note
    assert notes["$bus$"] == "never occurs in the held-out runs"


def test_noise_gives_chance():
    runs = [simulate(seed, gain=0) for seed in range(6)]
    result = cal.decode_categories(runs[:3], runs[3:], cal.Categories(KINDS))
    assert abs(result.mean_auc - 0.5) < 0.05 and not result.significant().any()


def test_p_values_are_calibrated_under_autocorrelation_and_run_differences():
    rng = np.random.default_rng(0)

    def slow(length):
        return lfilter([1], [1, -0.9], rng.normal(size=(length + 30, 1000)), axis=0)[30:]

    sizes = {120: 0, 200: 2, 90: 1}
    scores = [slow(length) + level for length, level in sizes.items()]
    labels = [slow(length) + level > 2 for length, level in sizes.items()]
    p, z = shift_test(scores, labels, 199, 0)
    assert 0.03 < np.mean(p <= 0.05) < 0.07 and 0.45 < np.mean(p <= 0.5) < 0.55
    assert z.std() == pytest.approx(1, abs=0.1)


def test_p_values_are_calibrated_when_the_held_out_runs_repeat_one_movie():
    """The responses follow the movie, but none of its 200 labels."""
    rng = np.random.default_rng(0)

    def run(labels, drive):
        response = cal.Stream.from_array(drive + 0.3 * rng.normal(size=drive.shape), 1)
        return cal.Run(cal.Stream.from_array(labels.astype(float), 1), response)

    labels, drive = rng.random((3, 100, 200)) < 0.3, rng.normal(size=(3, 100, 40))
    training = [run(labels[at], drive[at]) for at in (0, 1)]
    result = cal.decode_categories(
        training, [run(labels[2], drive[2]) for _ in range(8)], cal.Raw()
    )
    assert 0.02 < np.mean(result.p <= 0.05) < 0.09 and not result.significant().any()


@pytest.mark.parametrize(("clips", "scenes", "length"), [(6, 15, 1), (40, 1, 4)])
def test_p_values_are_calibrated_when_clips_recur_within_a_run(clips, scenes, length):
    """Each clip has a response of its own, which has nothing to do with its 600 labels."""
    rng = np.random.default_rng(0)
    labels, drive = (
        rng.random((2, clips, scenes, 600)) < 0.3,
        rng.normal(size=(2, clips, scenes, 80)),
    )

    def run(index, order, length):
        shown, y = (
            np.vstack(each[index, order]).repeat(length, axis=0) for each in (labels, drive)
        )
        streams = (shown.astype(float), y + 0.3 * rng.normal(size=y.shape))
        return cal.Run(*(cal.Stream.from_array(each, 1) for each in streams))

    test = run(1, rng.permutation(np.arange(5 * clips) % clips), length)
    result = cal.decode_categories(run(0, np.arange(clips), 1), test, cal.Raw(), n_permutations=399)
    assert 0.02 < np.mean(result.p <= 0.05) < 0.07 and not result.significant().any()


def scenes(labels, taxonomy=None):
    stream = cal.Stream.from_array(labels.astype(float), 1)
    names = [f"label {at}" for at in range(labels.shape[1])]
    return as_scenes(cal.Run(stream, stream), labels, taxonomy or cal.Taxonomy(names))


def showings(labels):
    return showings_of([scenes(each) for each in labels]).first_runs()


def test_trials_of_a_class_are_no_recurring_clip_however_many_ancestors_it_has():
    chains = {f"{kind}{level}": f"{kind}{level + 1}" for kind in "abcdef" for level in range(8)}
    taxonomy = cal.Taxonomy.from_mapping(chains)
    leaves = [taxonomy.column(f"{kind}0") for kind in "abcdef"]
    order = np.random.default_rng(0).choice(leaves, 100)
    labels = taxonomy.complete(np.eye(len(taxonomy), dtype=bool)[order])
    assert first_showings([scenes(labels, taxonomy)])[0].tolist() == list(range(100))


def test_showings_of_one_movie_share_a_fold_but_trials_of_one_class_do_not():
    a, b, c = np.random.default_rng(0).random((3, 60, 5)) < 0.3
    jittered = a[:-1].copy()
    jittered[10, 0] ^= True
    assert showings([a, b, jittered, c, b]).tolist() == [0, 1, 0, 3, 1]
    splits = splits_of(list(map(scenes, [a, b, a, c])), [60] * 4, 0, True)
    assert splits.test[:, ::60].astype(int).tolist() == [[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    assert (
        splits_of([scenes(a)] * 2, [60, 60], 0, True).test[:, ::60].tolist() == np.eye(2).tolist()
    )
    assert showings([np.arange(9)[:, None] < 3] * 3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [1, 4])
def test_channels_chosen_from_noise_give_no_confident_probabilities(count):
    rng = np.random.default_rng(0)

    def noise(length):
        labels = cal.Stream.from_array((rng.random((length, 2)) < 0.5).astype(float), 1)
        return cal.Run(labels, cal.Stream.from_array(rng.normal(size=(length, 3000)), 1))

    decoder = cal.CategoryDecoder(cal.Raw(), n_channels=40)
    decoder.fit([noise(200 // count) for _ in range(count)])
    assert decoder.predict_proba(noise(200)).read().std(axis=0).max() < 0.1


def test_channels_are_chosen_though_a_type_is_in_only_the_last_run(runs):
    training = [*runs[:2], simulate(8, ["dog", "cat", "car", "$bus$", "yak"])]
    decoder = cal.CategoryDecoder(cal.Events(["dog", "yak"]), n_channels=8).fit(training)
    assert decoder.score(runs[4:]).auc[0] > 0.85


def test_channels_are_chosen_on_the_training_runs(runs):
    decoder = cal.CategoryDecoder(cal.Categories(KINDS), cal.Lags(4, 4), n_channels=8).fit(runs[:4])
    used = np.flatnonzero(np.isfinite(decoder.weights()[0, 0]))
    assert len(used) == 8 and used.max() < TUNED and decoder.score(runs[4:]).mean_auc > 0.85


def test_one_run_with_censored_samples_and_several_stimuli(runs):
    valid, bold = np.arange(LENGTH) % 20 > 0, np.asarray(runs[0].response)
    bold[~valid] = np.nan
    response = cal.Stream.from_array(bold, rate=0.5, kind="bold")
    stimuli = {"movie": cal.Stream.from_array(np.zeros(LENGTH), 0.5), "seen": runs[0].stimulus}
    decoder = cal.CategoryDecoder(cal.Events()).fit(cal.Run(stimuli, response, valid=valid))
    assert decoder.score(runs[4:]).mean_auc > 0.8


def test_a_saved_decoder_predicts_alike(result, runs, tmp_path):
    result.decoder.save(tmp_path / "decoder")
    opened = cal.load_decoder(tmp_path / "decoder")
    np.testing.assert_array_equal(opened.predict_proba(runs[4].response), result.decoded[0])
    np.testing.assert_array_equal(opened.score(runs[4:]).p, result.p)


def test_the_table_and_the_timeline(result, tmp_path):
    result.write(tmp_path / "auc.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "auc.csv").auc, result.auc)
    with pytest.raises(FileExistsError):
        result.write(tmp_path / "auc.csv")
    figure = result.plot(["$bus$", "yak"], run=1)
    assert [axes.get_ylabel() for axes in figure.axes] == ["$bus$", "yak"]
    np.testing.assert_array_equal(
        figure.axes[0].lines[0].get_ydata(), result.decoded[1].read()[:, 0]
    )
    assert len(result.plot().axes) == 6


def test_training_runs_are_not_scored_as_held_out(runs):
    with pytest.raises(cal.InputError, match=r"run 3,.*both"):
        cal.decode_categories(runs[:4], runs[3:], cal.Categories(KINDS))


def test_a_training_recording_is_known_when_opened_again_or_cut(result, runs, tmp_path):
    result.decoder.save(tmp_path / "decoder")
    with pytest.raises(cal.InputError, match="fitted on samples of run 2"):
        cal.load_decoder(tmp_path / "decoder").score(simulate(2))
    with pytest.raises(cal.InputError, match="fitted on samples of run 1"):
        cal.decode_categories(runs[:2], simulate(1), cal.Categories(KINDS))

    def part(first, last):
        return cal.Run(runs[0].stimulus, runs[0].response[first:last], trim=True)

    decoder = cal.CategoryDecoder(cal.Categories(KINDS)).fit(part(0, 100))
    assert decoder.score(part(100, 150)).mean_auc > 0.8
    with pytest.raises(cal.InputError, match="fitted on samples"):
        decoder.score(part(99, 150))


def test_the_timeline_passes_over_a_run_without_labels(result, runs):
    rest = cal.Run(cal.EventTable([]), simulate(11, gain=0).response)
    assert len(result.decoder.score([rest, runs[4]]).plot().axes) == 6


def test_an_unknown_held_out_label_stops_the_job_before_the_fit(runs, monkeypatch):
    monkeypatch.delattr(cal.CategoryDecoder, "fit")
    with pytest.raises(cal.InputError, match="'tram'"):
        cal.decode_categories(runs[:2], simulate(9, ["dog", "tram"]), cal.Categories(KINDS))


def test_objects_are_decoded_from_real_fmri(data):
    folder = data / "haxby2001"
    runs = [
        cal.Run(
            cal.read_labels(folder / f"events/sub-1_task-objectviewing_run-{run:02}_events.tsv"),
            cal.read_fmri(folder / f"runs/run-{run:02}_bold.nii.gz", mask=folder / "mask.nii.gz"),
        )
        for run in range(1, 13)
    ]
    words = ("bottle", "cat", "chair", "face", "house", "scissors", "shoe")
    space = cal.Categories(senses={w: f"{w}.n.01" for w in words}, ignore=["scrambledpix"])
    result = cal.decode_categories(runs[:9], runs[9:], space)
    assert result.mean_auc > 0.85 and result.table.auc["house.n.01"] > 0.95
    assert result.significant().all()
