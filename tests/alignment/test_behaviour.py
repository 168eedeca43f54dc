import numpy as np
import pandas as pd
import pytest
from alignment_peers import our_i2n, simulated_choices

import calcarine as cal


@pytest.mark.parametrize(
    ("trials", "raw", "ceiling", "score"),
    [(12_000, 0.50592110, 0.67503699, 0.61583270), (1_500, 0.37803749, 0.29522128, 0.69819940)],
)
def test_i2n_equals_what_brain_score_gave(trials, raw, ceiling, score):
    found = our_i2n(simulated_choices(trials=trials))
    assert (found.raw, found.ceiling, found.score) == pytest.approx((raw, ceiling, score), abs=1e-7)
    assert abs(found.shuffled) < 0.1 and (found.images, found.trials) == (60, trials)


def test_the_order_of_the_models_rows_and_its_spare_images_do_not_matter():
    data = simulated_choices(trials=3000)
    frame = pd.DataFrame(data["probabilities"], data["names"], data["classes"]).iloc[::-1, ::-1]
    frame.loc["never shown"] = 1 / 6
    trials = {key: data[key] for key in ("image", "target", "distractor", "choice")}
    assert cal.i2n(frame, trials).score == pytest.approx(our_i2n(data).score)
    with pytest.raises(cal.InputError, match="has the images 'image059'"):
        cal.i2n(frame.iloc[1:], trials)
    with pytest.raises(cal.InputError, match="softmax"):
        cal.i2n(np.log(frame), trials)


def test_subjects_who_are_never_wrong_give_no_score():
    data = simulated_choices(trials=3000)
    assert np.isnan(our_i2n(data | {"choice": data["target"]}).score)


TABLES = {
    "chosen object": "image,object,distractor,choice\n1,dog,cat,dog\n2,cat,dog,Dog\n1,dog,cat,\n",
    "totals": "image,object,foil,choice,rt\n1,dog,cat,dog,1\n2,cat,dog,dog,1\n1,dog,cat,,2\n"
    "Total,,,,4\n",
    "right or wrong": "Image ID;Target;Foil;Correct\n1;dog;cat;TRUE\n2;cat;dog;0\n1;dog;cat;n/a\n",
    "sides": "stimulus\tlabel\tleft\tright\tresponse\n1\tdog\tcat\tdog\tRight\n"
    "2\tcat\tcat\tdog\tdog\n1\tdog\tdog\tcat\tNA\n",
    "Brain-Score's": "stimulus_id,sample_obj,truth,dist_obj,choice\n1.0,dog,dog,cat,dog\n"
    "2.0,cat,cat,dog,dog\n1.0,dog,dog,cat,none\n",
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_tables_as_people_keep_them(text, tmp_path):
    (path := tmp_path / "trials.csv").write_text(text)
    for source in (path, pd.read_csv(path, sep=None, engine="python")):
        trials = cal.read_choices(source)
        assert trials.image.tolist() == ["1", "2"] and trials.distractor.tolist() == ["cat", "dog"]
        assert trials.correct.tolist() == [True, False] and trials.unanswered == 1


def test_columns_can_be_named():
    table = {"pic": ["a"], "is": [3], "A": [4], "B": [3], "key": ["b"]}
    trials = cal.read_choices(table, image="pic", target="is", distractor=("A", "B"), choice="key")
    assert trials.correct.tolist() == [True] and trials.distractor.tolist() == ["4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,object,foil,choice\na,dog,cat,cow", "line 2, column 'choice': 'cow' is neither"),
        ("image,object,foil,correct\na,dog,cat,0.75", "neither right nor wrong"),
        ("image,object,foil,correct\na,dog,dog,1", "must offer its object"),
        ("image,object,foil,correct\na,dog,cat,1\na,cat,dog,1", "line 3.*'dog' on line 2"),
        ("image,object,foil,correct\na,dog,,1", "column 'foil' is missing"),
        ("image,object,category,foil,correct\na,dog,pet,cat,1", "could be the target"),
        ("image,object,correct\na,dog,1", "Name it with distractor="),
        ("image,object,foil,correct\na,dog,cat,", "no trial with an answer"),
    ],
)
def test_doubtful_tables_are_refused(text, message, tmp_path):
    (path := tmp_path / "trials.csv").write_text(text)
    with pytest.raises(cal.InputError, match=message):
        cal.read_choices(path)


def test_guessing_subjects_give_no_score():
    data = simulated_choices()
    for seed in range(3):
        right = np.random.default_rng(seed).random(len(data["image"])) < 0.5
        guesses = np.where(right, data["target"], data["distractor"])
        assert np.isnan(our_i2n(data | {"choice": guesses}).score)


def test_a_column_of_right_answers_is_not_taken_for_the_subjects():
    trials = {"image": [b"a", b"b"], "object": [b"dog", b"car"], "foil": [b"car", b"dog"]}
    trials |= {"answer": ["dog", "car"], "correct": [1, 0]}
    with pytest.raises(cal.InputError, match="contradicts the choice 'car'"):
        cal.read_choices(trials)
    found = cal.read_choices(trials, correct="correct")
    assert found.correct.tolist() == [True, False] and found.target.tolist() == ["dog", "car"]
