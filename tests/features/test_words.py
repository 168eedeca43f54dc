import gzip
import pickle
import zipfile

import numpy as np
import pytest

import calcarine as cal
from encoding.features.words import cooccurrence

WORDS = ["the", "cat", "Paris", "café", "don't", "we", "1984", "new_york"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)
PAIRS = list(zip(WORDS, VECTORS, strict=True))
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in PAIRS).encode()
FORMS = {
    "glove.txt": GLOVE,
    "windows.txt": b"\xef\xbb\xbf" + GLOVE.replace(b"\n", b"\r\n") + b"\r\n",
    "tabs.txt": GLOVE.replace(b" ", b"\t").rstrip(),
    "fasttext.vec": b"8 4\n" + GLOVE.replace(b"\n", b" \n"),
    "tool.bin": b"8 4\n" + b"".join(w.encode() + b" " + v.tobytes() + b"\n" for w, v in PAIRS),
    "gensim.bin": b"8 4\n" + b"".join(w.encode() + b" " + v.tobytes() for w, v in PAIRS),
}


@pytest.fixture
def glove(tmp_path):
    (tmp_path / "glove.txt").write_bytes(GLOVE)
    return tmp_path / "glove.txt"


def story(seed, seconds=200, words=WORDS):
    random = np.random.default_rng(seed)
    onsets = random.uniform(0, seconds - 1, 2 * seconds)
    return cal.EventTable(onsets, 0.3, random.choice(words, len(onsets)), name=f"story {seed}")


def runs_that_copy(space):
    return [
        cal.Run(story(s), cal.Stream.from_array(np.asarray(space(story(s))), 1)) for s in range(3)
    ]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_file_gives_the_same_vectors(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FORMS[name]))
    with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
        archive.writestr(name, FORMS[name])
    for ending in ("", ".gz", ".zip"):
        space = cal.WordEmbedding(tmp_path / f"{name}{ending}")
        assert space.vocabulary == tuple(WORDS)
        np.testing.assert_array_equal(space.embed(WORDS[::-1]), VECTORS[::-1])


def test_entries_with_spaces_do_not_hide_words(glove):
    glove.write_bytes(b"a 0 0\n. . . 1 2\nat 5 pm 3 4\nat 5 6\n. 7 8\n")
    found = cal.WordEmbedding(glove).embed([". . .", "at 5 pm", "at", "."])
    assert found.tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"once upon a time\n", "not a word2vec or GloVe file"),
        (pickle.dumps({"the": VECTORS}), "not a word2vec or GloVe file"),
        (GLOVE[:-20], "line 8 is not a word and 4 finite numbers"),
        (b"the 1 2\ncat nan 2\nwe 3 4\n", "line 2"),
        (FORMS["tool.bin"][:-5], "truncated"),
        (FORMS["tool.bin"][:70], "truncated"),
    ],
)
def test_bad_files(glove, content, message):
    glove.write_bytes(content)
    with pytest.raises(cal.InputError, match=f"glove.txt.*{message}"):
        cal.WordEmbedding(glove).embed(WORDS)


def test_words_are_found_as_people_write_them_and_the_rest_counted(glove):
    space = cal.WordEmbedding(glove)
    written = ["“The", "CAT'S", "paris,", "cafe\u0301", "Don’t!", "we'll", "1984.", "New York"]
    np.testing.assert_array_equal(space.embed(written), VECTORS)
    assert not space.embed("dog can't").any() and space.embed([]).shape == (0, 4)
    found = space.coverage(
        [cal.EventTable(range(3), 0, ["the", "dog", "ran"]), story(0, 2, ["ran"])]
    )
    assert (found.words, found.unknown, found.share) == (
        7,
        {"ran": 5, "dog": 1},
        pytest.approx(1 / 7),
    )
    assert space.learn([cal.EventTable(range(4), 0, ["the", "a", "cat", "we"])]).known == 0.75
    with pytest.raises(cal.InputError, match=r"story 0: .* knows only 0%"):
        space(story(0, words=["der", "Hund"]))


@pytest.mark.parametrize(("at", "shift"), [("middle", 0.15), ("onset", 0)])
def test_resampling_is_the_unnormalised_lanczos_sum(glove, at, shift):
    words = story(0)
    u = (2 * np.arange(100)[:, None] + 1 - words.onset - shift) / 2
    weights = np.sinc(u) * np.sinc(u / 3) * (np.abs(u) < 3)
    features = cal.WordEmbedding(glove, at=at)(words, rate=0.5)
    expected = weights @ VECTORS[[WORDS.index(word) for word in words.type]]
    for stream in (features, features.rechunk(3), pickle.loads(pickle.dumps(features))):
        np.testing.assert_allclose(stream, expected, atol=1e-5)
    rate = np.asarray(cal.WordRate(at=at)(words, rate=0.5))
    np.testing.assert_allclose(rate[:, 0], weights.sum(axis=1), atol=1e-5)


def test_a_saved_model_notices_that_its_file_has_changed_or_moved(glove, tmp_path):
    space = cal.WordEmbedding(glove)
    runs = runs_that_copy(space)
    encoder = cal.Encoder({"words": space, "rate": cal.WordRate()}, cal.Lags(0, 1))
    encoder.fit(runs[:2]).save(tmp_path / "model")
    assert cal.load(tmp_path / "model").score(runs[2]).r.min() > 0.99
    moved = cal.WordEmbedding(glove.rename(tmp_path / "moved.txt"))
    assert cal.load(tmp_path / "model", features={"words": moved}).score(runs[2]).r.min() > 0.99
    with pytest.raises(FileNotFoundError, match="if it has moved"):
        cal.load(tmp_path / "model").score(runs[2])
    glove.write_bytes(GLOVE.replace(b"cat", b"dog"))
    with pytest.raises(cal.InputError, match="not the file of word vectors that the model"):
        cal.load(tmp_path / "model").score(runs[2])


def test_stimuli_that_are_no_transcripts():
    with pytest.raises(cal.InputError, match="empty transcript"):
        cal.WordRate()(cal.EventTable([]))
    with pytest.raises(cal.InputError, match="read_words"):
        cal.WordRate()(cal.Stream.from_array(np.zeros(5), 1))


def test_cooccurrence_agrees_with_plain_counting(tmp_path, monkeypatch):
    monkeypatch.setattr(cooccurrence, "_BLOCK_WORDS", 7)
    letters = list("abcdefgh")
    texts = [story(seed, 40, letters).type.tolist() for seed in range(2)]
    counts = np.zeros((8, 3))
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(", - ".join(text).upper())
        for i, j in np.ndindex(len(text), len(text)):
            if 0 < abs(i - j) <= 4 and text[j] in "abc":
                counts[letters.index(text[i]), letters.index(text[j])] += 1
    expected = np.log1p(counts)
    for axis in (0, 1):
        expected -= expected.mean(axis, keepdims=True)
        expected /= expected.std(axis, keepdims=True)
    from_files = cal.Cooccurrence(tmp_path, basis=["a", "B", "c"], window=4)
    stories = [story(seed, 40, letters) for seed in (0, 1, 1)]
    from_stories = cal.Cooccurrence(basis=["a", "b", "c"], window=4).learn(stories)
    for space in (from_files, from_stories):
        np.testing.assert_allclose(space.embed(letters), expected, atol=1e-5)


def test_cooccurrence_learns_from_training_stories_alone_and_is_saved(tmp_path):
    space = cal.Cooccurrence(basis=5).learn([story(0), story(1)])
    runs = runs_that_copy(space)
    cal.Encoder(cal.Cooccurrence(basis=5), cal.Lags(0, 0)).fit(runs[:2]).save(tmp_path / "model")
    model = cal.load(tmp_path / "model")
    assert model.score(runs[2]).r.min() > 0.99
    np.testing.assert_array_equal(
        model.design.spaces["features"].features.embed(WORDS), space.embed(WORDS)
    )
    with pytest.raises(cal.InputError, match="no vectors until it is fitted"):
        cal.Cooccurrence().embed("the")
