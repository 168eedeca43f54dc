import zipfile
from fractions import Fraction

import numpy as np
import pytest

import calcarine as cal
from encoding.features.categories import wordnet
from streams.clock import Clock
from streams.compute.devices import Device

PETS = {"puppy": "dog", "dog": ["animal", "pet"], "cat": ["animal", "pet"], "wolf": "animal"}


def events(*rows):
    return cal.EventTable(*zip(*rows, strict=True))


def columns(stream):
    return dict(zip(stream.channels.table.name, np.asarray(stream).T.tolist(), strict=True))


def write_wordnet(folder):
    """Two verbs that are each a kind of the other, as in Princeton's files, and one noun."""
    folder.mkdir(parents=True)
    files = {
        "index.noun": "  licence\nthing n 1 0 1 0 00000001\n",
        "data.noun": '00000001 03 n 01 thing 0 000 | a gloss; "an example"\n',
        "index.verb": "inhibit v 4 0 4 0 7 8 9 00000002\nrestrain v 1 0 1 0 00000001\n",
        "data.verb": "00000001 41 v 01 restrain 0 001 @ 00000002 v 0000 | hold\n"
        "00000002 41 v 01 inhibit 0 001 @ 00000001 v 0000 | bottle up\n",
        "noun.exc": "",
        "verb.exc": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def no_wordnet(monkeypatch):
    def remove():
        monkeypatch.setattr(wordnet, "_usual_places", list)
        for name in ("WNSEARCHDIR", "WNHOME"):
            monkeypatch.delenv(name, raising=False)

    return remove


def test_a_taxonomy_knows_ancestors_depths_and_closure():
    taxonomy = cal.Taxonomy.from_mapping(PETS)
    assert taxonomy.names == ("puppy", "dog", "animal", "pet", "cat", "wolf")
    assert taxonomy.parents == {0: (1,), 1: (2, 3), 2: (), 3: (), 4: (2, 3), 5: (2,)}
    assert taxonomy.ancestors("puppy") == ("dog", "animal", "pet")
    assert taxonomy.depths.tolist() == [2, 1, 0, 0, 1, 1]
    assert taxonomy.closure.toarray()[0].tolist() == [1, 1, 1, 1, 0, 0]
    assert np.array_equal(taxonomy.complete(np.eye(6)), taxonomy.closure.toarray())
    assert taxonomy.subset(["wolf"]) == cal.Taxonomy(["animal", "wolf"], {1: 0})


def test_a_cycle_is_shown_with_its_file(tmp_path):
    path = tmp_path / "kinds.csv"
    path.write_text("Child,Parent\ncat,animal\na,b\nb,c\nc,a\n")
    with pytest.raises(cal.InputError, match=r"kinds\.csv.*cycle.*'a' -> 'b' -> 'c' -> 'a'"):
        cal.Categories(path)
    with pytest.raises(cal.InputError, match="'a' -> 'a'"):
        cal.Taxonomy.from_mapping({"a": "a"})


def test_a_taxonomy_is_read_with_roots_and_several_parents(tmp_path):
    path = tmp_path / "kinds.tsv"
    path.write_text(
        "child\tparent\npuppy\tdog\ndog\tanimal; pet\ncat\tanimal\ncat\tpet\nwolf\tAnimal\npet\t\n"
    )
    assert cal.Taxonomy.read(path) == cal.Taxonomy.from_mapping(PETS)


def test_wordnet_gives_both_parents_of_dog_and_the_class_of_an_instance():
    taxonomy = cal.Taxonomy.from_wordnet(["dog.n.01", "Giraffes", "n02121620", "paris.n.01"])
    table = taxonomy.table.set_index("name")
    assert table.parents["dog.n.01"] == "canine.n.02; domestic_animal.n.01"
    assert table.parents["paris.n.01"] == "national_capital.n.01"
    assert table.gloss["giraffe.n.01"].startswith("tallest living quadruped")
    assert taxonomy.ancestors("cat.n.01")[0] == "feline.n.01"
    assert len(taxonomy.ancestors("dog.n.01")) == 14
    assert wordnet.open_wordnet().senses("automobile.n.01") == ["car.n.01"]
    assert wordnet.open_wordnet().senses("mice")[0] == "mouse.n.01"


def test_one_message_lists_every_unclear_label_with_its_senses():
    tables = [events((0, 1, "bat"), (0, 1, "giraffe")), events((0, 1, "zebrra"), (0, 1, "car.n.9"))]
    with pytest.raises(cal.InputError) as caught:
        cal.Categories().learn(tables)
    for part in ("3 of 4", "'bat' is ambiguous", "bat.n.01: nocturnal", "zebra.n.01", "car.n.01"):
        assert part in str(caught.value)
    space = cal.Categories(senses={"Bat": "bat.n.01", "zebrra": "zebra"}, ignore=["car.n.9"])
    assert {"bat.n.01", "zebra.n.01", "giraffe.n.01"} < set(space.learn(tables).taxonomy.names)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("men", "man.n.01"),
        ("humans", "homo.n.02"),
        ("legs", "leg.n.01"),
        ("teeth", "tooth.n.01"),
        ("tall", "may be an adjective"),
    ],
)
def test_a_plural_or_an_adjective_is_not_taken_for_a_rare_noun(label, message):
    with pytest.raises(cal.InputError, match=message):
        cal.Taxonomy.from_wordnet([label])


def test_a_sense_settles_a_word_that_is_also_an_adjective():
    names = cal.Taxonomy.from_wordnet(["animal", "tall.n"], senses={"animal": "animal.n.01"}).names
    assert {"animal.n.01", "tall.n.01"} < set(names)


def test_wordnet_is_found_in_a_folder_a_variable_or_nltks_zip(tmp_path, monkeypatch, no_wordnet):
    folder = write_wordnet(tmp_path / "home" / "dict")
    with zipfile.ZipFile(tmp_path / "wordnet.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, f"wordnet/{file.name}")
    for place in (folder, folder.parent, tmp_path / "wordnet.zip"):
        taxonomy = cal.Taxonomy.from_wordnet(["things", "inhibit.v.04"], wordnet=place)
        assert taxonomy.parents == {0: (1,), 1: (), 2: ()} and taxonomy.glosses[2] == "a gloss"
    no_wordnet()
    with pytest.raises(cal.InputError, match="apt install wordnet-base"):
        cal.Taxonomy.from_wordnet(["thing"])
    with pytest.raises(cal.InputError, match="lacks WordNet's files"):
        cal.Taxonomy.from_wordnet(["thing"], wordnet=tmp_path)
    monkeypatch.setenv("WNHOME", str(folder.parent))
    assert cal.Taxonomy.from_wordnet(["thing"]).names == ("thing.n.01",)


def test_overlapping_labels_count_once():
    table = events(
        (0, 1.5, "dog"),
        (1, 0.25, "Cat"),
        (0.5, 1, "dog"),
        (1.75, 0.25, "wolf"),
        (2, 0.5, "dog"),
        (2.1, 0, "cat"),
    )
    assert columns(cal.Categories(PETS)(table)) == {
        "animal": [1, 0.75, 1],
        "cat": [0, 0.25, 1],
        "dog": [1, 0.5, 0.5],
        "pet": [1, 0.5, 1],
        "wolf": [0, 0.25, 0],
    }


def test_a_new_label_counts_for_its_known_ancestors():
    clock = Clock(Fraction(1), Fraction(0), 2)
    space = cal.Categories(PETS).learn([events((0, 1, "dog"))])
    found = columns(space.on_clock(events((0, 1, "puppy"), (1, 1, "wolf")), clock, Device()))
    assert found == {"animal": [1, 1], "dog": [1, 0], "pet": [1, 0]}
    space = cal.Categories().learn([events((0, 1, "dog.n.01"))])
    found = columns(space.on_clock(events((1, 1, "giraffe")), clock, Device()))
    assert found["mammal.n.01"] == [0, 1] and found["carnivore.n.01"] == [0, 0]


def test_labels_outside_a_users_taxonomy_are_listed():
    with pytest.raises(cal.InputError, match=r"(?s)2 of 3.*'dgo'.*'wolff': the nearest are 'wolf'"):
        cal.Categories(PETS).learn([events((0, 1, "dgo"), (0, 1, "wolff"), (0, 1, "cat"))])


def test_listed_labels_fix_the_columns_and_flat_labels_have_no_parents():
    table = events((0, 1, "Indoors"), (1, 1, "indoors"), (1, 1, "speech"))
    assert columns(cal.Categories("flat")(table)) == {"Indoors": [1, 1], "speech": [0, 1]}
    chosen = cal.Categories("flat", labels=["music", "speech"])
    assert columns(chosen(table)) == {"music": [0, 0], "speech": [0, 1]}
    with pytest.raises(cal.InputError, match="no labels"):
        cal.Categories().learn([cal.EventTable([])])


def test_a_saved_model_needs_no_wordnet(tmp_path, no_wordnet):
    rng = np.random.default_rng(0)
    table = cal.EventTable(np.arange(200), 1, rng.choice(["giraffe", "zebra", "car.n.01"], 200))
    response = (table.type == "car.n.01")[:, None] + rng.normal(0, 0.1, (200, 3))
    run = cal.Run(table, cal.Stream.from_array(response, rate=1))
    model = cal.Encoder(cal.Categories()).fit(run)
    model.save(tmp_path / "model.zarr")
    no_wordnet()
    scores = cal.load(tmp_path / "model.zarr").score(run, allow_fitted=True)
    assert np.array_equal(scores.r, model.score(run, allow_fitted=True).r)
    assert scores.r.min() > 0.95
