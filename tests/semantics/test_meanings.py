import csv
import json
import runpy
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import calcarine as cal
from calcarine.cli.semantics import commands
from encoding.semantics.figures import colours

PARENTS = {f"{kind} {at}": kind for kind in ("animal", "$tool$", "=place") for at in range(8)}
PLACES = {"animal": (2, 0), "$tool$": (-1, 1), "=place": (-1, -1)}
EVERY_50TH = np.arange(10242) % 50 == 0


def fit(seed, features=None, names=tuple(PARENTS)):
    random = np.random.default_rng(seed)
    places = np.array([PLACES[PARENTS[name]] for name in PARENTS])
    tuning = places @ random.standard_normal((2, 410)) + random.standard_normal((len(names), 410))
    channels, runs = cal.Vertices({"left": EVERY_50TH, "right": EVERY_50TH}), []
    for _ in range(4):
        shown = random.integers(len(names), size=100)
        response = tuning[shown] + 2 * random.standard_normal((100, 410))
        events = cal.EventTable(np.arange(100), 1, np.array(names)[shown])
        runs.append(cal.Run(events, cal.Stream.from_array(response, 1, channels=channels)))
    return cal.Encoder(features or cal.Categories(PARENTS), cal.Lags(0, 0)).fit(runs)


@pytest.fixture(scope="module")
def models():
    return {"ann": fit(0), "bo": fit(1)}


@pytest.fixture(scope="module")
def space(models):
    return cal.SemanticSpace(models, n_components=4)


def test_ends_are_the_planted_kinds(space):
    ends = space.ends(5).query("component == 1 and end == 'high'")
    assert all(name.startswith("animal") for name in ends["name"]) and len(ends) == 5
    assert ends["value"].is_monotonic_decreasing
    assert space.items.std(ddof=0).tolist() == pytest.approx([1] * 4)
    assert space.project("animal 3").to_numpy() == pytest.approx(
        space.items.loc[["animal 3"]].to_numpy()
    )
    with pytest.raises(cal.InputError, match="unicorn"):
        space.project(["animal", "unicorn"])


def test_unseen_senses_are_looked_up_in_the_models_own_wordnet(tmp_path):
    kinds, shown = ["zorb", "quib", "flim"], [f"made{at}" for at in range(24)]
    parents = dict.fromkeys(kinds) | {name: at // 8 for at, name in enumerate(shown)}
    entries = list(enumerate((parents | {"unmade": 1}).items()))
    links = {None: "000"} | {at: f"001 @ {at:08} n 0000" for at in range(3)}
    files = dict.fromkeys(["index.verb", "data.verb", "noun.exc", "verb.exc"], ()) | {
        "index.noun": [f"{name} n 1 0 1 0 {at:08}\n" for at, (name, _) in entries],
        "data.noun": [f"{at:08} 03 n 01 {name} 0 {links[up]} | a\n" for at, (name, up) in entries],
    }
    (folder := tmp_path / "wordnet").mkdir()
    for name, lines in files.items():
        (folder / name).write_text("".join(lines))
    model = fit(0, cal.Categories(wordnet=folder, senses={"Novelty": "unmade.n.01"}), shown)
    cal.SemanticSpace(model, n_components=2).save(tmp_path / "space.zarr")
    space = cal.SemanticSpace.load(tmp_path / "space.zarr")
    parent = space.items.loc[["quib.n.01"] * 2].to_numpy()
    assert space.project(["unmade.n.01", "novelty"]).to_numpy() == pytest.approx(parent)
    moved = folder.rename(tmp_path / "moved")
    assert space.project("unmade", wordnet=moved).to_numpy() == pytest.approx(parent[:1])


def test_names_on_the_graph_stay_text_and_never_collide(space):
    figure = space.graph()
    figure.canvas.draw()
    texts = figure.axes[0].texts
    assert {"animal", "$tool$"} <= {text.get_text() for text in texts}
    assert not any(text.get_parse_math() for text in texts)
    boxes = [text.get_window_extent() for text in texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    with pytest.raises(cal.InputError, match="numbered 1 to 4"):
        space.graph([0, 1, 2])


def test_categories_without_parents_are_drawn_where_they_lie():
    space = cal.SemanticSpace(fit(0, cal.Categories("flat")), n_components=2)
    points = np.asarray(space.graph().axes[0].collections[0].get_offsets())
    assert np.corrcoef(points.T, space.items.T).diagonal(2) == pytest.approx(1)


def test_slips_get_messages(space, models):
    assert cal.SemanticSpace(models.values(), sharpen=False).subjects == ["subject 1", "subject 2"]
    for slip, message in [
        (lambda: space.flatmap([2, 3, 4]), "and then the components"),
        (lambda: space.graph(labels=None), "labels"),
        (lambda: space.test(seed=-1), "seed"),
        (lambda: cal.SemanticSpace(models, lags=(4, 6)), "such as Lags"),
    ]:
        with pytest.raises(cal.InputError, match=message):
            slip()


def test_the_flatmap_has_the_colours_of_the_graph(space, models):
    nodes = space.graph([2, 1, 3]).axes[0].collections[2].get_facecolors()[:, :3]
    assert nodes == pytest.approx(colours(space.items[["PC2", "PC1", "PC3"]].to_numpy()))
    maps = space.project(models["ann"])
    everywhere = np.repeat(space.items.to_numpy()[:1].T, 410, axis=1)
    uniform = cal.ComponentMaps(everywhere, np.ones(410), maps.channels)
    picture = space.flatmap(uniform, [2, 1, 3], height=128, interpolate=False).axes[0].images[0]
    pixels = np.asarray(picture.get_array())[..., :3].reshape(-1, 3)
    coloured = pixels[np.ptp(pixels, axis=1) > 0]
    assert np.median(coloured, axis=0) == pytest.approx(255 * nodes[0], abs=1.5)


def test_words_are_placed_by_their_vectors(tmp_path):
    random, words = np.random.default_rng(0), [f"word{at}" for at in range(len(PARENTS))]
    vectors = random.standard_normal((len(words), 30))
    vectors = np.vstack([vectors, vectors[:8].mean(axis=0)])
    for name, sign in (("a", 1), ("b", -1)):
        rows = zip([*words, "unheard"], sign * vectors, strict=True)
        (tmp_path / name).write_text("".join(f"{w} {' '.join(map(str, v))}\n" for w, v in rows))
    model = fit(0, cal.WordEmbedding(tmp_path / "a", at="onset"), words)
    found = cal.SemanticSpace(model, n_components=2)
    found.save(tmp_path / "space.zarr")
    first = cal.SemanticSpace.load(tmp_path / "space.zarr").project(["unheard", *words])["PC1"]
    assert first["unheard"] == pytest.approx(first[words[:8]].mean(), abs=1e-4)
    assert first["unheard"] * first[words[8:]].mean() < -0.3
    assert len(cal.SemanticSpace(model, words="word1, word2 nonsense").items) == 2
    text = tmp_path / "story.txt"
    text.write_text("Word3 word1's word3. WORD2, Word2", "utf-8")
    for given in (text, [str(text)]):
        assert list(cal.SemanticSpace(model, words=given).items.index) == [
            "word1's",
            "word3",
            "WORD2",
        ]
    with pytest.raises(FileNotFoundError, match="stroy"):
        cal.SemanticSpace(model, words=[text, "stroy.txt"])
    with pytest.raises(cal.InputError, match="not a Model"):
        cal.SemanticSpace(model, words=[model])
    with pytest.raises(cal.InputError, match="nonsense"):
        found.project("nonsense")
    with pytest.raises(cal.InputError, match="other vectors"):
        found.project(fit(1, cal.WordEmbedding(tmp_path / "b", at="onset"), words))


def test_the_command_writes_its_folder_and_loses_nothing(models, space, tmp_path):
    app = typer.Typer()
    app.add_typer(commands)
    for name, model in models.items():
        model.save(tmp_path / name / "model.zarr")
    out = tmp_path / "out"

    def run(*more, out=out):
        arguments = [tmp_path / "ann", tmp_path / "bo", "--out", out, "--components", 4, *more]
        return CliRunner().invoke(app, ["semantics", *map(str, arguments)])

    assert "numbered 1 to 4" in run("--colour", 5).output and not out.exists()
    assert run().exit_code == 0
    summary = json.loads((out / "semantics.json").read_bytes())
    assert summary["files"] == sorted(path.name for path in out.iterdir())
    assert {"graph.png", "test.csv", "bo_flatmap.png", "space.zarr"} <= set(summary["files"])
    assert summary["explained"] == pytest.approx(space.explained.tolist())
    with (out / "ends.csv").open(encoding="utf-8") as file:
        names = [row["name"] for row in csv.DictReader(file)]
    assert [name.removeprefix("'") for name in names] == space.ends()["name"].tolist()
    assert not any(name.startswith("=") for name in names)
    assert "--overwrite" in run().output
    assert "holds a model" in run("--overwrite", out=tmp_path / "ann").output


def test_the_example_runs_on_its_simulated_files(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "categories.py"))
    figures = example["main"](["--out", str(tmp_path / "out")])
    assert figures["r"] > 0.3 and figures["auc"] > 0.9 and figures["components"] <= 2
    found = cal.SemanticSpace.load(tmp_path / "out" / "space.zarr")
    placed = found.project(["poodle.n.01", "dog.n.01"]).to_numpy()
    assert placed[0] == pytest.approx(placed[1])  # never shown, so where its hypernyms put it
