"""Categories, words, sound and networks through study files, on simulated responses."""

import json
import wave

import numpy as np
import pandas as pd
import pytest

import calcarine as cal
from calcarine.study.file import read_study

TOP = """
held_out = [3]
lags = [2, 2]
response = {{ path = "response-{{run}}.npy", tr = 2 }}
{}
"""
WORDS = [f"{a}{b}" for a in "bdgklm" for b in ("an", "en", "in", "on", "un")]


def write_study(folder, text):
    (folder / "study.toml").write_text(TOP.format(text))
    return folder / "study.toml"


def respond(folder, run, drive):
    noise = np.random.default_rng(run).normal(0, 0.3 * drive.std(), drive.shape)
    np.save(folder / f"response-{run}.npy", np.roll(drive, 1, axis=0) + noise)


@pytest.fixture
def stories(tmp_path):
    folder, rng = tmp_path / "mes histoires", np.random.default_rng(0)
    folder.mkdir()
    vectors, weights = rng.normal(size=(len(WORDS), 8)), rng.normal(size=(8, 20))
    lines = [" ".join([w, *map(str, row)]) for w, row in zip(WORDS, vectors, strict=True)]
    (folder / "vectors.txt").write_text("\n".join(lines))
    for run in (1, 2, 3, 4):
        said = rng.integers(len(WORDS), size=100)
        rows = [f"{2 * at + 0.8},{2 * at + 1.2},{WORDS[word]}" for at, word in enumerate(said)]
        (folder / f"story-{run}.csv").write_text("\n".join(["onset,offset,word", *rows]))
        respond(folder, run, vectors[said] @ weights)
    (folder / "response-4.npy").rename(folder / "later.npy")
    text = 'stimulus = "story-{run}.csv"\n[features.meaning]\nkind = "word_embedding"\n'
    return write_study(folder, text + 'path = "vectors.txt"\n')


def test_a_story_study_is_fitted_and_decoded(stories, command, tmp_path):
    assert cal.fit_study(stories).scores.r.min() > 0.8
    command("retrieve", stories, "--seconds", "10", "--out", tmp_path / "found")
    found = json.loads((tmp_path / "found/summary.json").read_text())["decoding"]
    assert found["passages"] == {"accuracy": 1, "chance": pytest.approx(1 / 20), "candidates": 20}
    assert found["words"]["percentile"] > 0.9 > 0.6 > found["words"]["chance"]
    words = pd.read_csv(tmp_path / "found/words.tsv", sep="\t")
    assert set(words["word"]) <= set(WORDS) and set(words["run"]) == {"run 3"}
    assert "exists" in command("retrieve", stories, "--out", tmp_path / "found", code=1)
    assert "no feature space of the kind" in command("decode-categories", stories, code=1)


def test_a_study_moves_with_its_vectors(stories, command, tmp_path):
    command("fit", stories)
    moved = stories.parent.rename(tmp_path / "elsewhere")
    (moved / "later.npy").rename(moved / "response-4.npy")
    assert cal.update_study(moved / "study.toml").added == ["run 4"]
    assert cal.score_study(moved / "study-results", moved / "study.toml").scores.r.min() > 0.8
    with (moved / "vectors.txt").open("a") as file:
        file.write("\nnew" + " 0" * 8)
    assert "vectors.txt" in command("score", moved / "study-results", moved / "study.toml", code=1)


def test_a_category_study_is_fitted_and_decoded(tmp_path, command):
    rng, labels = np.random.default_rng(0), ["dog", "cat", "car", "bus"]
    weights = rng.normal(size=(4, 20))
    (tmp_path / "kinds.csv").write_text("child,parent\ndog,pet\ncat,pet\ncar,ride\nbus,ride")
    for run in (1, 2, 3):
        shown = rng.integers(4, size=100)
        rows = [f"{2 * at}\t2\t{labels[label]}" for at, label in enumerate(shown)]
        (tmp_path / f"labels-{run}.tsv").write_text("\n".join(["onset\tduration\tlabel", *rows]))
        respond(tmp_path, run, weights[shown])
    text = 'stimulus = "labels-{run}.tsv"\n[features.categories]\ntaxonomy = "kinds.csv"'
    study = write_study(tmp_path, text)
    assert cal.fit_study(study).scores.r.mean() > 0.8
    command("decode-categories", study, "--permutations", "99", "--out", tmp_path / "found")
    table = pd.read_csv(tmp_path / "found/categories.tsv", sep="\t", index_col="name")
    assert set(table.index) == {*labels, "pet", "ride"} and table["auc"].min() > 0.95
    assert cal.load_decoder(tmp_path / "found/decoder").taxonomy.names == tuple(table.index)
    assert "choose among categories" in command(
        "decode-categories", study, "--features", "x", code=1
    )
    (tmp_path / "labels-3.tsv").write_text("onset\tduration\tlabel")
    command("decode-categories", study, "--out", tmp_path / "rest")
    figures = json.loads((tmp_path / "rest/summary.json").read_text())["decoding"]
    assert figures["mean_auc"] is None and figures["scored"] == 0


def test_sound_is_a_stimulus(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(2 * 2000) / 2000
    for run in (1, 2, 3):
        loudness = rng.uniform(-3, 0, size=(40, 1))
        with wave.open(str(tmp_path / f"sound-{run}.wav"), "wb") as file:
            file.setparams((1, 2, 2000, 0, "NONE", ""))
            file.writeframes((2e4 * np.exp(loudness) * np.sin(2e3 * time)).astype("<i2").tobytes())
        respond(tmp_path, run, loudness * np.ones(3))
    study = write_study(tmp_path, 'stimulus = "sound-{run}.wav"\n[features.spectrogram]\nbands = 8')
    assert cal.fit_study(study).scores.r.min() > 0.8


def test_a_networks_layers_become_bands(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 4], depths=[1, 1], layer_type="basic"
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "my network")
    levels = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "my network/preprocessor_config.json").write_text(json.dumps(levels))
    frames = np.random.default_rng(0).integers(256, size=(3, 80, 16, 16, 3), dtype=np.uint8)
    first = cal.Network(tmp_path / "my network", "stages.0", grid=1)
    for run, shown in enumerate(frames, 1):
        np.save(tmp_path / f"frames-{run}.npy", shown)
        drive = np.asarray(first(cal.Stream.from_array(shown, rate=0.5)))
        respond(tmp_path, run, (drive - drive.mean(axis=0)) / drive.std(axis=0))
    text = """stimulus = { path = "frames-{run}.npy", rate = 0.5 }
    [features.network]
    network = "my network"
    layers = ["stages.0", "stages.1"]
    grid = 1
    bands = true
    """
    maps = cal.fit_study(write_study(tmp_path, text)).maps
    assert maps["r2_network_stages_0"].mean() > 0.6 > 0.2 > maps["r2_network_stages_1"].mean()
    with pytest.raises(cal.InputError, match="list of `layers`"):
        read_study(write_study(tmp_path, text.replace("layers =", "# layers =")))
