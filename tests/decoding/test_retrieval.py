import copy
import runpy
from pathlib import Path

import numpy as np
import pytest

import calcarine as cal

WORDS = [f"w{number}" for number in range(40)]
LAGS = cal.Lags(2, 4)


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    path = tmp_path_factory.mktemp("words") / "vectors.txt"
    vectors = np.random.default_rng(0).normal(size=(40, 12)) + 1
    path.write_text("".join(f"w{k} {' '.join(map(str, row))}\n" for k, row in enumerate(vectors)))
    return cal.WordEmbedding(path)


def listen(space, seed, gain=1.0, story=None):
    """A simulated run of one word a sample, common ones first, and responses a sample later."""
    odds = 1 / np.arange(1, 41)
    words = np.random.default_rng(story or seed).choice(WORDS, 150, p=odds / odds.sum())
    signal = np.roll(space.embed(words), 1, axis=0) @ np.random.default_rng(99).normal(
        size=(12, 30)
    )
    values = gain * signal + np.random.default_rng(seed + 100).normal(size=signal.shape)
    return cal.Run(cal.EventTable(2 * np.arange(150), 2, words), cal.Stream.from_array(values, 0.5))


@pytest.fixture(scope="module")
def decoders(space):
    runs = [listen(space, seed) for seed in range(4)]
    forward = cal.Decoder(cal.Encoder(space, LAGS).fit(runs)).fit(runs)
    return {"backward": cal.BackwardModel(space, LAGS).fit(runs), "forward": forward}


@pytest.mark.parametrize("kind", ["backward", "forward"])
def test_passages_are_found_in_signal_and_not_in_noise(space, decoders, kind):
    found = cal.retrieve_passages(decoders[kind], [listen(space, s) for s in (5, 6)], seconds=16)
    assert found.accuracy > 0.95 and found.n_candidates == 36
    assert found.chance == pytest.approx(1 / 36)
    assert (found.run[19], found.time[19]) == (1, 16)
    noise = cal.retrieve_passages(decoders[kind], [listen(space, s, 0) for s in range(5, 9)], 16)
    assert noise.rank.mean() / 73 == pytest.approx(0.5, abs=0.1)


def test_a_repeated_story_is_one_set_of_candidates_and_censored_passages_are_not_asked(
    space, decoders
):
    first, again = listen(space, 5), listen(space, 6, story=5)
    again = cal.Run(again.stimulus, again.response, valid=np.arange(150) >= 31)
    found = cal.retrieve_passages(decoders["backward"], [first, again])
    assert (found.n_candidates, len(found.rank), found.accuracy) == (15, 27, 1)


def test_words_are_found_in_signal_and_not_in_noise(space, decoders):
    decoder, run = decoders["backward"], listen(space, 5)
    found = cal.retrieve_words(decoder, [run, listen(space, 6)], WORDS, top=3, n_shifts=199)
    assert found.accuracy > 0.9 and found.percentile > 0.97 and found.p < 0.02
    assert found.chance_percentile == pytest.approx(0.5, abs=0.05)
    assert found.chance_accuracy == pytest.approx(3 / 40, abs=0.04)
    assert (len(found.table), found.n_skipped) == (298, 2)  # no response follows a run's last word
    noise = cal.retrieve_words(decoder, [listen(space, s, 0) for s in (5, 6)], n_shifts=199)
    assert noise.p > 0.05

    table = cal.decode_words(decoder, run.response, [*WORDS, "W1!", "unknown"], top=2)
    best = table[table["rank"] == 1]
    np.testing.assert_array_equal(best.time, run.stimulus.onset[:-1])
    np.testing.assert_array_equal(best.word == run.stimulus.type[:-1], found.rank[:149] == 1)


def test_a_saved_decoder_and_another_device_give_the_same(space, decoders, other_device, tmp_path):
    decoder, run = decoders["backward"], listen(space, 5, 0.2)
    decoder.save(tmp_path / "decoder")
    elsewhere = copy.copy(decoder)
    elsewhere.device = other_device
    for other in (cal.load_decoder(tmp_path / "decoder"), elsewhere):
        for retrieve in (cal.retrieve_passages, cal.retrieve_words):
            np.testing.assert_array_equal(retrieve(other, run).rank, retrieve(decoder, run).rank)


def test_training_runs_are_refused_even_by_a_saved_decoder(space, decoders, tmp_path):
    decoders["backward"].save(tmp_path / "decoder")
    saved, runs = cal.load_decoder(tmp_path / "decoder"), [listen(space, 5), listen(space, 2)]
    for retrieve, decoder in [
        (cal.retrieve_passages, decoders["forward"]),
        (cal.retrieve_passages, saved),
        (cal.retrieve_words, saved),
    ]:
        with pytest.raises(cal.InputError, match="decoder was fitted on samples"):
            retrieve(decoder, runs)
        with pytest.raises(cal.InputError, match="decoder was fitted on samples"):
            retrieve(decoder, cal.Run(runs[1].stimulus, runs[1].response[10:]))
    assert cal.retrieve_passages(saved, runs, allow_fitted=True).accuracy > 0.5
    assert cal.retrieve_words(saved, runs, n_shifts=9, allow_fitted=True).p == 0.1


def count_words(seed):
    """A simulated run whose responses follow the number of words, and nothing else about them."""
    random = np.random.default_rng(seed)
    counts = random.integers(8, size=200) * (random.random(200) < 0.7)
    onsets = np.concatenate([2 * k + np.linspace(0, 2, n, False) for k, n in enumerate(counts)])
    values = np.roll(counts, 1)[:, None] * np.linspace(-1, 1, 10) + random.normal(size=(200, 10))
    words = cal.EventTable(onsets, 0.2, random.choice(WORDS[:20], len(onsets)))
    return cal.Run(words, cal.Stream.from_array(values, 0.5))


def test_the_rate_of_speech_does_not_pass_for_meaning(space):
    train, test = [count_words(s) for s in range(4)], [count_words(s) for s in range(4, 8)]
    backward = cal.BackwardModel(space, LAGS).fit(train)
    model = cal.Encoder({"meaning": space, "rate": cal.WordRate()}, LAGS).fit(train)
    for decoder in (backward, cal.Decoder(model).fit(train)):
        assert cal.retrieve_passages(decoder, test, word_rate=True).accuracy > 0.9
        assert cal.retrieve_passages(decoder, test).rank.mean() / 81 == pytest.approx(0.5, abs=0.1)
    assert (
        cal.retrieve_passages(cal.BackwardModel(cal.WordRate(), LAGS).fit(train), test).accuracy
        > 0.9
    )
    # Half of these candidates are never spoken, so speech as such can favour the others.
    found = cal.retrieve_words(backward, test, WORDS, n_shifts=199)
    assert found.percentile == pytest.approx(found.chance_percentile, abs=0.015)


def test_a_story_heard_twice_is_no_more_significant(space, decoders):
    run = listen(space, 5, 0.03)
    once, twice = (cal.retrieve_words(decoders["backward"], [run] * n).p for n in (1, 2))
    assert once == twice


def test_errors(space, decoders):
    decoder, run = decoders["backward"], listen(space, 5)
    for seconds in (200, 1000):
        with pytest.raises(cal.InputError, match="fewer than two different passages"):
            cal.retrieve_passages(decoder, run, seconds)
    with pytest.raises(cal.InputError, match="at least a sample"):
        cal.retrieve_passages(decoder, run, 0.1)
    with pytest.raises(cal.InputError, match="0 of the candidates"):
        cal.retrieve_words(decoder, run, "der Hund")
    with pytest.raises(cal.InputError, match="not fitted"):
        cal.retrieve_words(cal.BackwardModel(space), run)


def test_the_story_example_finds_its_simulated_topics():
    figures = runpy.run_path(str(Path(__file__).parents[2] / "examples/story.py"))["main"]([])
    assert figures["gain"] > 0.1 and figures["passages"] > 10 and figures["p"] < 0.05
