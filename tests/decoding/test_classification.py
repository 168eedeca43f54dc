"""Classification, on simulated responses and on Haxby's."""

import numpy as np
import pytest

import calcarine as cal


def block_runs(signal=1.0, count=5):
    """Channel 0 prefers faces and channel 1 houses. Channel 2 has only channel 0's noise."""
    rng, runs = np.random.default_rng(0), []
    for _ in range(count):
        types = rng.permutation(["face", "house", "chair"] * 2)
        onsets = 10 + 20 * np.arange(6)
        y = 0.3 * rng.standard_normal((140, 12))
        y[:, [0, 2]] += rng.standard_normal((140, 1))
        for onset, name in zip(onsets, types, strict=True):
            y[onset + 4 : onset + 14, :2] += 2 * signal * (name == np.array(["face", "house"]))
        response = cal.Stream.from_array(1000 + y + np.arange(140)[:, None] / 30, 1, kind="bold")
        runs.append(cal.Run(cal.EventTable(onsets, 10, types), response))
    return runs


def test_held_out_runs_are_classified_and_noise_is_not():
    held = cal.Classifier().cross_validate(block_runs())
    assert held.accuracy > 0.9
    assert held.confusion.sum(axis=1).to_dict() == {"chair": 100, "face": 100, "house": 100}
    assert len(held.by_fold) == 5
    null = cal.Classifier().cross_validate(block_runs(signal=0))
    assert null.accuracy == pytest.approx(null.chance, abs=0.09)
    assert null.probabilities.max(axis=1).mean() < 0.42  # and it knows that it is guessing


def test_patterns_show_the_signal_where_weights_cancel_noise(tmp_path):
    runs = block_runs()
    cal.Classifier(types=["face", "chair"]).fit(runs[:4]).save(tmp_path / "c")
    classifier = cal.load_decoder(tmp_path / "c")
    assert classifier.classes.tolist() == ["chair", "face"]
    weights, patterns = classifier.weights()[1], classifier.patterns()[1]
    assert weights[2] < -0.5 * weights[0] < 0
    assert abs(patterns[2]) < 0.2 * patterns[0]
    assert classifier.score(runs[4]).accuracy > 0.85
    with pytest.raises(cal.InputError, match="classifier was fitted on samples"):
        classifier.score(runs[3:])
    assert classifier.score(runs[3], allow_fitted=True).accuracy > 0.85
    with pytest.raises(cal.InputError, match="same recorded samples"):
        cal.Classifier().cross_validate([*runs, runs[0]])
    onset = int(runs[4].stimulus.onset[runs[4].stimulus.type == "face"][0])
    assert np.mean(classifier.predict(runs[4].response)[onset + 4 : onset + 14] == "face") >= 0.8
    assert classifier.predict_proba(runs[4]).start == -4


def test_events_may_split_one_recording_into_training_and_testing():
    events, response = (run := block_runs()[0]).stimulus, run.response
    firsts = np.isin(range(6), np.unique(events.type, return_index=True)[1])
    early, late = (
        cal.Run(cal.EventTable(events.onset[rows], 10, events.type[rows]), response)
        for rows in (firsts, ~firsts)
    )
    classifier = cal.Classifier().fit(early)
    assert classifier.score(late).accuracy > 0.7
    with pytest.raises(cal.InputError, match="classifier was fitted on samples"):
        classifier.score(run)


def test_slow_noise_in_blocks_is_not_mistaken_for_a_class():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.tile([0, 1], 20), 10)
    y = np.repeat(rng.standard_normal((40, 50)), 10, axis=0) + 0.3 * rng.normal(size=(400, 50))
    assert cal.classify(y, labels).accuracy < 0.7


@pytest.mark.parametrize("blocks", [[0, 1, 2, 3], [0, 1, 0, 1, 2]])
def test_a_class_that_is_one_block_is_refused(blocks):
    labels = np.repeat(blocks, 30)
    drift = np.cumsum(np.random.default_rng(0).standard_normal((len(labels), 2, 20)), axis=0)
    with pytest.raises(cal.InputError, match=r"30 samples of class '[02]' are consecutive"):
        cal.classify(drift[:, 0], labels)
    with pytest.raises(cal.InputError, match="pass `groups`"):
        cal.decode_over_time(drift, 0, 0.2, 0.1, labels=labels)


def test_sorted_trials_are_classified_by_their_groups_or_their_onsets():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], 30)
    y = rng.standard_normal((60, 5)) + 3 * labels[:, None]
    assert cal.classify(y, labels, groups=np.arange(60) % 5).accuracy > 0.95
    onsets = 1.0 + rng.permutation(60)
    spikes = cal.Spikes.from_times([np.sort(onsets[labels == 1]) + 0.05, np.array([0.0, 62.0])])
    assert cal.decode_over_time(spikes.trials(onsets, labels), 0, 0.1, 0.1).accuracy[0] == 1


def test_a_common_class_does_not_raise_chance():
    rng = np.random.default_rng(0)
    held = cal.classify(rng.standard_normal((600, 5)), rng.random(600) < 0.1)
    assert held.accuracy == pytest.approx(0.5, abs=0.1)


def test_decoding_over_time_finds_when_the_code_is_there_and_when_it_changes():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(120) % 2)
    y = rng.standard_normal((120, 4, 6))
    y[:, 2:, 0] += 5 * (labels[:, None] - 0.5) * [1, -1]
    course = cal.decode_over_time(y, -0.2, 0.2, 0.1, labels=labels)
    np.testing.assert_allclose(course.times, [-0.15, -0.05, 0.05, 0.15])
    np.testing.assert_allclose(course.accuracy, [0.5, 0.5, 1, 1], atol=0.13)
    assert course.generalisation[2, 3] < 0.05
    assert len(course.plot().axes) == 3


def test_spike_trials_are_binned_for_decoding():
    rng = np.random.default_rng(0)
    onsets, labels = 1.0 + np.arange(40), np.arange(40) % 2
    evoked = (onsets[labels == 1, None] + rng.uniform(0.1, 0.2, (20, 12))).ravel()
    times = [np.r_[evoked, rng.uniform(0, 42, 300)], rng.uniform(0, 42, 300)]
    spikes = cal.Spikes.from_times(times)
    course = cal.decode_over_time(spikes.trials(onsets, labels), 0, 0.2, 0.1)
    assert course.accuracy[0] < 0.75 < 0.95 < course.accuracy[1]


@pytest.mark.parametrize(
    ("labels", "groups", "words"),
    [
        ([0] * 8, None, "two classes"),
        ([0, 1] * 3, None, "8 samples, but `labels`"),
        ([0] * 4 + [1] * 4, [0] * 4 + [1] * 4, "class '0' occurs in only one fold"),
        ([0, 1, np.nan, 1] * 2, None, "NaN for sample 2"),
    ],
)
def test_unusable_labels_are_refused(labels, groups, words):
    with pytest.raises(cal.InputError, match=words):
        cal.classify(np.eye(8), labels, groups=groups)


def test_haxby_from_its_files(data):
    folder = data / "haxby2001"
    runs = [
        cal.Run(cal.read_events(events), cal.read_fmri(bold, mask=folder / "mask.nii.gz"))
        for events, bold in zip(
            sorted(folder.glob("events/*.tsv")), sorted(folder.glob("runs/*.nii.gz")), strict=True
        )
    ]
    classifier = cal.Classifier().fit(runs[:9])
    assert classifier.state.preparation.cleaning.drift == np.inf  # its blocks are slow
    assert classifier.score(runs[9:]).accuracy > 0.45  # chance is 0.125
