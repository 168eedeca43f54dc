"""One model is of one brain. Simulated data."""

from dataclasses import replace

import numpy as np
import pytest

import calcarine as cal

ENCODER = cal.Encoder(cal.Raw(), cal.Lags(0, 0))


def recording(brain, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((100, 4))
    tuning = np.random.default_rng(ord(brain)).standard_normal((4, 6))
    return x, x @ tuning + 0.3 * rng.standard_normal((100, 6))


def run(brain, seed, name="bold", **labels):
    x, y = recording(brain, seed)
    return cal.Run(cal.Stream.from_array(x, 1), cal.Stream.from_array(y, 1, name=name), labels)


def write_study(folder, response, settings="held_out = [2]", brains="ab"):
    for brain in brains:
        for number in range(3):
            x, y = recording(brain, number)
            path = folder / response.format_map({"run": number, "subject": brain, "n": brain})
            path.parent.mkdir(exist_ok=True)
            np.save(folder / f"x{number}.npy", x)
            np.save(path, y)
    (folder / "s.toml").write_text(
        f'{settings}\nlags = [0, 0]\nstimulus = {{path = "x{{run}}.npy", rate = 1}}\n'
        f'response = {{path = "{response}", rate = 1}}\n[features.raw]\n'
    )
    return folder / "s.toml"


@pytest.mark.parametrize("label", ["subject", "sub", "Participant", "subject_id", "monkey"])
def test_a_fit_refuses_two_subjects(label):
    runs = [run("a", 0, **{label: "a"}), run("a", 1), run("b", 2, **{label: "b"})]
    with pytest.raises(cal.InputError, match=r"of subject a, but .* of subject b.*one brain"):
        ENCODER.fit(runs)


@pytest.mark.parametrize(
    "job",
    [
        lambda runs: cal.cross_validate(ENCODER, runs, by="subject"),
        lambda runs: cal.BackwardModel(lags=cal.Lags(0, 0)).fit(runs),
        lambda runs: cal.Decoder(ENCODER.fit(runs[0])).fit(runs),
        lambda runs: ENCODER.fit(run("a", 5)).score(runs),
    ],
)
def test_so_does_all_else_that_takes_runs_together(job):
    with pytest.raises(cal.InputError, match="subject b"):
        job([run("a", 0, subject="a"), run("b", 1, subject="b")])


@pytest.mark.parametrize("path", ["sub-0{}_task-a_bold.nii", "d/subj{}/y.npy", "Subject_{}.mat"])
def test_a_path_names_the_subject_unless_a_label_does(path):
    with pytest.raises(cal.InputError, match=r"subject 1, but .* subject 2"):
        ENCODER.fit([run("a", n, path.format(n)) for n in (1, 2)])
    model = ENCODER.fit([run("a", n, path.format(n), subject="aligned") for n in (1, 2)])
    assert model.score(run("a", 3)).r.min() > 0.8


def test_one_subject_has_many_spellings_and_other_labels_name_none():
    runs = [
        run("a", n, f"subset{n}/subjective{n}.npy", subject=spelt, subtask=n, rate=n)
        for n, spelt in enumerate([1, "01", "sub-01", np.int64(1)])
    ]
    assert ENCODER.fit(runs[:3]).score(runs[3]).r.min() > 0.8


@pytest.mark.parametrize(
    "response", ["{subject}_{run}.npy", "sub-{n}_run-{run}.npy", "monkey_{n}/{run}.npy"]
)
def test_a_study_is_of_one_subject(tmp_path, response):
    with pytest.raises(cal.InputError, match=r"s\.toml: .*subject a, but .*subject b.*`exclude`"):
        cal.fit_study(write_study(tmp_path, response))
    study = write_study(tmp_path, response, 'held_out = [2]\nexclude = {subject = "b"}')
    assert cal.fit_study(study).scores.r.min() > 0.8


def test_a_label_that_explains_itself_names_no_subject(tmp_path):
    study = write_study(tmp_path, "monkey_{run}.npy", brains="a")
    assert cal.fit_study(study).scores.r.min() > 0.8


@pytest.mark.parametrize(
    "use",
    [
        lambda model, own, other: model.score(other),
        lambda model, own, other: model.update(other),
        lambda model, own, other: cal.permutation_test(model, other),
        lambda model, own, other: cal.Decoder(model).fit(other),
        lambda model, own, other: cal.Decoder(model).fit(own).identify(other),
        lambda model, own, other: cal.BackwardModel(lags=cal.Lags(0, 0)).fit(own).score(other),
    ],
)
@pytest.mark.parametrize("told", ["label", "path"])
def test_a_saved_model_refuses_another_subject(tmp_path, use, told):
    own, other = (
        run(brain, n, subject=brain) if told == "label" else run(brain, n, f"sub-{brain}_bold.nii")
        for n, brain in enumerate("ab")
    )
    ENCODER.fit(own).save(tmp_path / "model")
    with pytest.raises(cal.InputError, match=r"of subject b, but the \w+ was fitted on subject a"):
        use(cal.load(tmp_path / "model"), own, other)


def test_an_update_tells_a_model_whose_it_is():
    model = ENCODER.fit(run("a", 0)).update(run("a", 1, subject="a"))
    with pytest.raises(cal.InputError, match="fitted on subject a"):
        model.update(run("b", 2, subject="b"))


def test_a_study_neither_adds_nor_scores_another_subject(tmp_path):
    study = write_study(tmp_path, "sub-{subject}_{run}.npy", brains="a")
    folder = cal.fit_study(study).folder
    for path in tmp_path.glob("sub-a*"):
        path.unlink()
    write_study(tmp_path, "sub-{subject}_{run}.npy", brains="b")
    for job in (cal.update_study, lambda study: cal.score_study(folder, study)):
        with pytest.raises(cal.InputError, match="fitted on subject a"):
            job(study)


def test_a_model_that_was_pooled_still_serves_each_of_its_subjects():
    model = ENCODER.fit([run("a", 0), run("a", 1)])
    records = [replace(each, labels={"subject": n}) for n, each in enumerate(model.runs)]
    pooled = replace(model, runs=records)
    assert pooled.score(run("a", 2, subject=1)).r.min() > 0.8
    with pytest.raises(cal.InputError, match="of subject 2"):
        pooled.score(run("a", 2, subject=2))
