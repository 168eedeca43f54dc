import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import calcarine as cal
from encoding.alignment.evaluation.image_sets import probe_folds

torch = pytest.importorskip("torch")
nn = torch.nn

OBJECTS = np.array(["bear", "car", "dog", "face"])


def tiny_network():
    torch.manual_seed(0)
    early = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*early, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval()


def tinted(count, seed):
    """Noise with a tint for each object."""
    rng, which = np.random.default_rng(seed), np.arange(count) % 4
    tints = 60 * np.eye(4, 3)[which] + rng.normal(0, 12, (count, 3))
    images = np.clip(rng.normal(100, 20, (count, 8, 8, 3)) + tints[:, None, None], 0, 255)
    return images.astype(np.uint8), OBJECTS[which]


def recorded(images, seed, repeats=4):
    rng = np.random.default_rng(seed)
    signal = images.mean(axis=(1, 2)) @ rng.normal(size=(3, 10))
    return signal + rng.normal(0, 40, (repeats, *signal.shape))


def values(evaluation, **where):
    table = evaluation.table
    return table[(table[list(where)] == pd.Series(where)).all(axis=1)].value.tolist()


def test_every_measure_equals_its_own_function_in_every_split(tmp_path):
    network, (images, labels), (others, other_labels) = tiny_network(), tinted(40, 0), tinted(32, 1)
    animals = {"M1": recorded(images, 2), "M2": recorded(images, 3).mean(axis=0)}
    rng = np.random.default_rng(0)
    shown = rng.integers(40, size=4000)
    foil = OBJECTS[(shown + rng.integers(1, 4, 4000)) % 4]
    trials = {"image": shown, "target": labels[shown], "distractor": foil}
    trials = cal.read_choices(trials | {"correct": rng.random(4000) > shown / 60})
    matrix = cal.rdm(animals["M2"])
    like = cal.ImageSet(
        "like",
        images,
        recordings=animals,
        dissimilarities={"people": matrix},
        probe_images=others,
        probe_labels=other_labels,
        choices={"people": trials},
        names=range(40),
    )
    unlike = cal.ImageSet("unlike", others, recordings={"M1": recorded(others, 2)})
    attack, inside = cal.PGD(0.03), ["car", "dog"]
    found = cal.evaluate_network(
        network, "3", [like, unlike], attacks=attack, aligned_categories=inside, responses="raw"
    )
    features = cal.activations(network, "3", images)
    for part, kept in (("all", OBJECTS), ("inside", inside), ("outside", ["bear", "face"])):
        rows, fit = np.isin(labels, kept), np.isin(other_labels, kept)
        probe = cal.fit_probe(network, others[fit], other_labels[fit])
        robustness = cal.adversarial_accuracy(probe, images[rows], labels[rows], attack)
        own = trials[np.isin(trials.target, kept) & np.isin(trials.distractor, kept)]
        probabilities = probe.predict_proba(images)
        expected = {
            "similarity": [cal.neural_similarity(features[rows], animals["M1"][:, rows]).score],
            "cka": [
                cal.cka(features[rows], each[rows])
                for each in (animals["M1"].mean(axis=0), animals["M2"])
            ],
            "rsa": [cal.rsa(features[rows], dissimilarities=matrix[rows][:, rows])],
            "accuracy": [robustness.clean.mean()],
            "adversarial accuracy": [robustness.accuracy],
            "i2n": [cal.i2n(probabilities, own, images=range(40), classes=probe.classes).score],
        }
        for measure, each in expected.items():
            got = values(found, image_set="like", categories=part, measure=measure)
            assert got == pytest.approx(each, abs=1e-4), (part, measure)
    assert set(found.table.query("image_set == 'unlike'").measure) == {"similarity", "cka"}
    means = found.summary.query("measure == 'cka' and image_set == 'like'").value
    both = values(found, image_set="like", categories="all", measure="cka")
    assert means.iloc[0] == pytest.approx(np.mean(both))
    found.save(tmp_path / "results.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "results.csv").value, found.table.value)
    with pytest.raises(FileExistsError):
        found.save(tmp_path / "results.csv")


def test_cross_validation_finds_real_labels_and_gains_nothing_from_copies():
    network, (images, labels) = tiny_network(), tinted(60, 0)
    whole = cal.ImageSet("s", images, labels=labels)
    real = cal.evaluate_network(network, "3", whole, attacks=(), C=1)
    peer = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8))
    pooled, folds = (
        cal.activations(network, "4", images).astype(float),
        probe_folds(whole, np.arange(60)),
    )
    expected = cross_val_predict(peer, pooled, labels, cv=folds) == labels
    np.testing.assert_array_equal(real.outcomes.correct, expected)
    assert real.table.value[0] == expected.mean() > 2 * real.table.chance[0]
    arbitrary = np.tile(np.random.default_rng(0).permutation(labels), 3)
    options = {"attacks": (), "probe_layer": "3", "C": 100}
    copies = cal.ImageSet("s", np.tile(images, (3, 1, 1, 1)), labels=arbitrary)
    views = np.concatenate([images, images | 1, images | 2])
    grouped = cal.ImageSet("s", views, labels=arbitrary, groups=np.arange(180) % 60)
    for each in (copies, grouped):
        assert cal.evaluate_network(network, "3", each, **options).table.value[0] < 0.45


def test_refusals():
    images, labels = tinted(16, 0)
    trials = {"image": [0], "target": ["dog"], "distractor": ["car"], "correct": [1]}
    for options, message in [
        ({}, "nothing to measure"),
        (
            {"labels": labels, "probe_images": images / 255, "probe_labels": labels},
            "among the probe",
        ),
        ({"labels": ["rare", *labels[1:]]}, "'rare' has too few"),
        ({"labels": [None, *labels[1:]]}, "image 0 has no label"),
        ({"choices": trials}, "give names="),
        ({"choices": trials, "names": range(16), "labels": labels}, "is labelled 'bear'"),
        ({"recordings": {"M1": np.ones((5, 16))}}, "transpose"),
    ]:
        with pytest.raises(cal.InputError, match=message):
            cal.ImageSet("s", images, **options)
    labelled = cal.ImageSet("s", images, labels=labels)
    with pytest.raises(cal.InputError, match="no test image is labelled with"):
        cal.evaluate_network(tiny_network(), "3", labelled, aligned_categories=["Dog"])


class Killed(Exception):
    pass


def test_a_sweep_resumes_and_plots_its_table(tmp_path):
    network, (images, labels), (seen, seen_labels) = tiny_network(), tinted(24, 0), tinted(32, 1)
    kept = np.isin(seen_labels, ["car", "dog"])
    recordings = [(seen[kept], recorded(seen, 2).mean(axis=0)[kept], seen_labels[kept])]
    animals = {"M1": recorded(images, 2), "M$2": recorded(images, 3)}
    test = cal.ImageSet(
        "test", images, recordings=animals, labels=labels, groups=np.arange(24) // 12
    )
    folder, started = tmp_path / "sweep", []

    def sweep(stop=None, images=test, **options):
        def progress(stage, done, _):
            started.extend([stage] * (stage == "Aligning" and done == 0))
            if (stage, done) == ("Sweeping", stop):
                raise Killed

        options = {"ratios": [0, 1], "seeds": 1, "steps": 3, "learning_rate": 0.01} | options
        options |= {"attacks": cal.PGD(steps=1), "progress": progress}
        return cal.sweep_alignment(network, "3", recordings, images, folder, **options)

    with pytest.raises(Killed):
        sweep(stop=2)
    found = sweep()
    assert len(started) == 3
    direct = cal.align_network(network, "3", recordings, 3, learning_rate=0.01)
    expected = cal.evaluate_network(
        direct, "3", test, attacks=cal.PGD(steps=1), aligned_categories=["car", "dog"]
    )
    np.testing.assert_allclose(values(found, condition="aligned", ratio=1), expected.table.value)
    found.save(tmp_path / "sweep.csv")
    assert pd.read_csv(tmp_path / "sweep.csv").seed.isna().sum() == len(expected.table)

    x = values(found, condition="shuffled", categories="all", measure="similarity")
    y = values(found, condition="shuffled", measure="accuracy")
    for by, panel, point in [
        (None, 0, (np.mean(x), y[0])),
        ("animal", 2, (x[1], y[0])),
        ("categories", 4, (np.mean(x), y[2])),
    ]:
        drawn = {each.get_label(): each for each in found.plot(by).axes[panel].collections}
        np.testing.assert_allclose(drawn["Shuffled control"].get_offsets(), [point])

    with pytest.raises(cal.InputError, match="other settings"):
        sweep(steps=4)
    with pytest.raises(cal.InputError, match="shares 16 images with recording 0"):
        sweep(images=cal.ImageSet("seen", seen, labels=seen_labels))
    with pytest.raises(cal.InputError, match="neural_ratio should be less"):
        sweep(ratios=[0.5, 2])
    (folder / "sweep.json").unlink()
    with pytest.raises(FileExistsError, match="not a sweep's folder"):
        sweep()
    assert len(started) == 3


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.each_step = nn.Conv2d(3, 3, 3, padding=1), nn.Identity()

    def forward(self, state):
        for _ in range(2):
            state = self.each_step(self.conv(state).tanh())
        return state


def test_a_sweep_scores_the_time_step_that_it_trains_and_knows_its_network(tmp_path):
    torch.manual_seed(0)
    network, seen, images = (
        nn.Sequential(Recurrent(), *tiny_network()),
        tinted(16, 1)[0],
        tinted(16, 0)[0],
    )
    means = recorded(images, 2).mean(axis=0)
    options = {"ratios": 1, "seeds": 1, "controls": [], "preset": "paper", "steps": 1, "size": 8}

    def sweep(images=images):
        test = cal.ImageSet("test", images, recordings={"M1": means})
        return cal.sweep_alignment(
            network,
            "0",
            [(seen, recorded(seen, 2)[0])],
            test,
            tmp_path,
            debiased_scores=False,
            **options,
        )

    expected = cal.cka(cal.activations(network, "0@0", images), means, debiased=False)
    assert values(sweep(), condition="base") == pytest.approx([expected])
    network[2] = nn.Tanh()
    with pytest.raises(cal.InputError, match="another network"):
        sweep()
    for options["size"] in (6, 12):
        with pytest.raises(cal.InputError, match="shares 16 images"):
            sweep(seen / 255)


def test_categories_are_compared_within_each_image_set():
    rows = [
        ("cka", "HVM", "all", 0.4),
        ("accuracy", "HVM", "all", 0.9),
        ("accuracy", "HVM", "inside", 0.9),
        ("accuracy", "Objectome", "all", 0.5),
        ("accuracy", "Objectome", "inside", 0.7),
        ("accuracy", "Objectome", "outside", 0.3),
    ]
    table = pd.DataFrame(rows, columns=["measure", "image_set", "categories", "value"])
    table = table.assign(condition="base", ratio=np.nan, seed=0, animal="", attack="", chance=0)
    drawn = {
        ax.get_title("left"): ax.collections[0].get_offsets().tolist()
        for ax in cal.Sweep(table).plot("categories").axes
    }
    assert drawn == {
        f"Objectome\n{part} categories": [[0.4, value]]
        for part, value in (("All", 0.5), ("Inside", 0.7), ("Outside", 0.3))
    }
