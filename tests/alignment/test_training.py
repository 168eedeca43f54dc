import copy

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_networks import convnet, hub_folder, pictures, recording, tensor
from torch.nn import functional
from torch.nn.utils import prune
from typer.testing import CliRunner

import calcarine as cal
from calcarine.cli.align import commands
from encoding.alignment.training import state as training_state
from encoding.alignment.training.augmentation import jitter
from encoding.alignment.training.data import batch_at, checked_recordings
from encoding.alignment.training.settings import Training
from encoding.alignment.training.validation import hold_out

DAYS = [recording(96, 7, 1), recording(70, 12, 2)]
NEW_IMAGES, NEW_RESPONSES = recording(200, 9, 3)
STILL = {"shift": 0, "rotation": 0, "scale": 0, "shear": 0}


def align(recordings=DAYS, steps=4, network=None, **settings):
    settings = {"batch": 32, "learning_rate": 0.01, **settings}
    return cal.align_network(network or convnet(), "last", recordings, steps, **settings)


def similarity(network):
    return cal.cka(network[:5](tensor(NEW_IMAGES)).detach().numpy(), NEW_RESPONSES)


def same(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def used_to_pictures():
    """A network whose stored statistics are those of its inputs, as a trained network's are."""
    network = convnet()
    network.norm.momentum = 1
    network[:2].train()(tensor(pictures(200, 7)))
    network.norm.momentum = 0.1
    return network.eval()


def test_similarity_rises_for_a_new_animal_but_not_under_the_controls():
    start = used_to_pictures()
    state = torch.get_rng_state()
    options = {"steps": 60, "network": start}
    assert similarity(align(**options)) > similarity(start) + 0.2
    for control in ("shuffled", "random"):
        assert similarity(align(**options, control=control)) < similarity(start) + 0.05
    assert same(start, used_to_pictures()) and torch.equal(state, torch.get_rng_state())


def overfitted(steps=40, **settings):
    """Half of what these units do is noise, which a high rate soon learns."""
    images, responses = recording(80, 7, 1)
    noisy = responses + np.random.default_rng(0).normal(size=responses.shape)
    options = {"validation": 0.3, "learning_rate": 0.05, "base_weight": 0, **settings}
    return align([(images, noisy)], steps, used_to_pictures(), schedule="constant", **options)


def test_the_step_with_the_best_held_out_cka_is_kept():
    tuned = overfitted()
    record = tuned.alignment["validation"]
    assert record["images"] == 24 and record["steps"] == [*range(0, 41, 4)]
    assert 0 < record["kept"] == record["steps"][np.argmax(record["cka"])] < 40
    # A control or a network without a neural loss is trained in full.
    for options in ({"control": "shuffled"}, {"neural_ratio": 0, "base_weight": 1}):
        assert overfitted(10, **options).alignment["validation"]["kept"] == 10
    assert same(tuned, overfitted(record["kept"]))


def test_training_that_only_harms_gives_the_start_back(caplog):
    start = overfitted(validation=0.3)
    images, responses = recording(80, 7, 4)
    tuned = align([(images, responses)], 1, start, validation=0.5, learning_rate=30.0)
    assert same(tuned, start) and "starting weights are kept" in caplog.text


def test_no_recording_trains_on_a_held_out_image_or_a_copy_of_it():
    images, responses = recording(200, 3, 1)
    twice = np.concatenate([images, images]), np.concatenate([responses, responses])
    larger = images[::-1].repeat(2, axis=1).repeat(2, axis=2), responses[::-1]
    trained, held = hold_out(checked_recordings([twice, larger], Training()), Training())
    tested = {*held[0].rows, *(199 - held[1].rows)}
    assert [len(each.rows) for each in held] == [20, 20] and held[0].rows.max() < 200
    assert {*(trained[0].rows % 200)} == {*(199 - trained[1].rows)} == {*range(200)} - tested
    assert not hold_out(checked_recordings(DAYS, Training()), Training())[1]  # too few


def test_an_interrupted_run_remembers_its_best_step(monkeypatch):
    def late(stage, done, total):
        if done == 38:
            raise KeyboardInterrupt

    monkeypatch.setattr(training_state, "SECONDS_BETWEEN", 0)
    with pytest.raises(KeyboardInterrupt):
        overfitted(progress=late)
    resumed, whole = overfitted(), overfitted(checkpoint=False)
    assert same(resumed, whole) and resumed.alignment == whole.alignment


def test_similarity_is_reported_on_the_scale_of_training():
    loud = NEW_RESPONSES * np.geomspace(1, 1000, 9)
    network, images = convnet(), cal.ImageSet("new", NEW_IMAGES, recordings={"M": loud})
    layer = cal.activations(network, "last", NEW_IMAGES)
    for options, scaled in (({}, loud / loud.std(axis=0)), ({"responses": "raw"}, loud)):
        found = cal.evaluate_network(network, "last", images, **options).table["value"].item()
        assert found == pytest.approx(cal.cka(layer, scaled), abs=1e-4)
    trials = loud + np.random.default_rng(0).normal(size=(4, *loud.shape)) * loud.std(axis=0)
    one, other = (
        cal.neural_similarity(layer, each, responses="standardized").score
        for each in (trials, trials / loud.std(axis=0))
    )
    assert one == pytest.approx(other, abs=1e-4)


def test_distillation_keeps_the_outputs():
    images = tensor(NEW_IMAGES)
    free, held = (align(steps=40, base_weight=weight)(images) for weight in (0, 1))
    before = convnet()(images)
    assert (held - before).square().mean() < 0.1 * (free - before).square().mean()


def test_distillation_starts_from_no_loss_and_leaves_the_statistics_alone():
    tuned = align(steps=1, neural_ratio=0)
    assert tuned.alignment["history"][0]["base"] == pytest.approx(0, abs=1e-8)
    assert torch.equal(tuned.norm.running_mean, convnet().norm.running_mean)
    assert not torch.equal(align(steps=1).norm.running_mean, convnet().norm.running_mean)


def test_each_optimiser_brings_its_own_rate():
    rates = [
        Training.of(preset, {"optimiser": name}).learning_rate
        for preset in (None, "paper")
        for name in ("adam", "sgd")
    ]
    assert rates == [3e-4, 0.02, 3e-4, 1e-3]


def test_the_papers_step_equals_one_written_out():
    images, responses = recording(16, 6, 0)
    labels, start = np.arange(16) % 2, convnet()
    start.flat[2].p = 0
    base = [(image, index % 5) for index, image in enumerate(tensor(pictures(8, 9)))]
    options = {"preset": "paper", "size": 16, "base": base, "learning_rate": 0.1, **STILL}
    plain, found = (align([(images, responses, labels)], n, start, **options) for n in (0, 1))
    assert torch.equal(plain.head.weight[:5], start.head.weight)
    X = plain.train()[:5](tensor(images))
    logits, X, Y = plain[5:](X), X.flatten(1), torch.tensor(responses).float()
    X, Y = X - X.mean(0), Y - Y.mean(0)
    loss = torch.log(1 - (Y.T @ X).norm() ** 2 / ((X.T @ X).norm() * (Y.T @ Y).norm()))
    loss += functional.cross_entropy(logits[:, 5:], torch.tensor(labels))
    logits = plain(torch.stack([image for image, _ in base]))
    (loss + functional.cross_entropy(logits[:, :5], torch.arange(8) % 5)).backward()
    torch.optim.SGD(plain.parameters(), 0.1, 0.9, weight_decay=1e-4, nesterov=True).step()
    torch.testing.assert_close(found.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)


def test_the_ratio_the_delay_and_the_label_switch():
    labelled = [(*DAYS[0], ["b", "a", "c"] * 32), DAYS[1]]
    options = {"batch": 8, "base_weight": 0, "neural_delay": 0.2}
    tuned = align(labelled, 100, neural_ratio=0.25, **options)
    used = ["cka" in step for step in tuned.alignment["history"]]
    assert not any(used[:20]) and 10 < sum(used) < 32
    assert tuned.alignment["classes"] == ["a", "b", "c"] and tuned.head.out_features == 8
    untouched = align(labelled, neural_ratio=0, label_loss=False, **options)
    assert same(untouched, convnet())


def test_labels_train_a_network_without_a_head():
    tuned = align([(*DAYS[0], np.arange(96) % 2)], network=convnet()[:6])
    assert tuned(tensor(NEW_IMAGES)).shape == (200, 32)
    assert all("labels" in step for step in tuned.alignment["history"])


def test_frozen_layers_keep_their_weights_and_statistics():
    tuned = align(frozen="relu")
    assert same(tuned[:3], convnet()[:3]) and not same(tuned[3:], convnet()[3:])
    assert all(each.requires_grad for each in tuned.parameters())


def test_weights_that_the_user_froze_stay_unless_all_are():
    start = convnet()
    start.early.requires_grad_(False)
    tuned = align(network=start)
    assert same(tuned.early, start.early) and not same(tuned.late, start.late)
    assert same(align(network=start.requires_grad_(False)), align())


def test_a_module_that_holds_results_of_a_pass_is_copied():
    start = convnet()
    prune.l1_unstructured(start.late, "weight", 0.5)
    before = start.late.weight_orig.clone()
    tuned = align(network=start)
    assert torch.equal(start.late.weight_orig, before)
    assert (tuned.late.weight_orig != before).any() and (tuned.late.weight == 0).sum() == 216
    assert cal.Network(start, "last")(cal.Stream.from_array(NEW_IMAGES, 1)).width == 128


def stop(stage, done, total):
    if done == 3:
        raise KeyboardInterrupt


class Noisy(list):
    def __getitem__(self, index):
        return torch.rand(3, 16, 16), index % 5


@pytest.mark.parametrize("options", [{}, {"optimiser": "sgd", "base": Noisy(range(20))}])
def test_an_interrupted_run_carries_on_exactly(options, monkeypatch, cache):
    monkeypatch.setattr(training_state, "SECONDS_BETWEEN", 0)
    days, seen = [(*DAYS[0], np.arange(96) % 2), DAYS[1]], []
    with pytest.raises(KeyboardInterrupt):
        align(days, 6, progress=stop, **options)
    resumed = align(days, 6, progress=lambda stage, done, total: seen.append(done), **options)
    whole = align(days, 6, checkpoint=False, **options)
    assert seen == [3, 4, 5, 6] and same(resumed, whole) and resumed.alignment == whole.alignment
    assert not list(cache.rglob("*.safetensors"))


def test_another_runs_checkpoint_is_refused(tmp_path):
    first = align(checkpoint=tmp_path)
    assert same(first, align(checkpoint=tmp_path))
    with pytest.raises(cal.InputError, match="other settings"):
        align(checkpoint=tmp_path, seed=1)


def test_a_checkpoint_of_a_network_whose_code_has_changed_is_not_resumed(monkeypatch, tmp_path):
    monkeypatch.setattr(training_state, "SECONDS_BETWEEN", 0)
    with pytest.raises(KeyboardInterrupt):
        align(progress=stop)
    align(steps=1, checkpoint=tmp_path)
    edited = convnet()
    edited.last.forward = torch.tanh
    assert same(align(network=edited), align(network=edited, checkpoint=False))
    with pytest.raises(cal.InputError, match="another network"):
        align(steps=1, network=edited, checkpoint=tmp_path)


def test_mixed_precision_changes_the_losses_only_by_rounding():
    full, mixed = (align(steps=1, mixed_precision=m).alignment["history"][0] for m in (False, True))
    assert mixed["cka"] != full["cka"] and mixed["cka"] == pytest.approx(full["cka"], abs=0.02)


def test_shifts_are_in_degrees_on_frames_of_any_shape():
    images = torch.full((200, 3, 40, 80), 127 / 255)
    images[:, :, 19:21, 39:41] = 1
    training = Training(**STILL | {"shift": 1.0}, image_degrees=10)
    spot = jitter(images, training, np.random.default_rng(0))[:, 0].numpy() - 127 / 255
    for axis, side in ((2, 40), (1, 80)):
        moved = spot.sum(axis) @ (np.arange(side) - (side - 1) / 2) / spot.sum((1, 2))
        assert 3.8 < np.abs(moved).max() < 4.01


def test_each_pass_shows_each_image_at_most_once():
    batches = [batch_at(step, [25, 6], 8, (0,)) for step in range(4)]
    shown = [(index, row) for index, rows in batches for row in rows]
    assert len(set(shown)) == len(shown) == 24 + 6


def test_lost_units_and_images_are_left_out():
    images, responses = DAYS[0]
    wider = np.pad(responses, ((0, 1), (0, 2)), constant_values=np.nan)
    wider[:-1, -1] = 3
    longer = np.concatenate([images, images[:1]])
    assert same(align([(longer, wider)], base_weight=0), align([DAYS[0]], base_weight=0))
    run = cal.Run(cal.Stream.from_array(images, 1), cal.Stream.from_array(responses, 1))
    assert same(align([run]), align([DAYS[0]]))


def test_masked_responses_and_a_runs_confounds_are_left_out():
    images, responses = DAYS[0]
    masked = np.ma.masked_array(responses, np.arange(96).repeat(7) < 6)
    assert checked_recordings([(images, masked)], Training())[0].rows.tolist() == [*range(6, 96)]
    drift = np.arange(96.0)[:, None]
    run = cal.Run(
        *(cal.Stream.from_array(x, 1) for x in (images, responses + drift)), confounds=drift
    )
    left = checked_recordings([run], Training(responses="raw"))[0].responses
    assert np.abs(drift.T @ left).max() < 0.01 and cal.cka(left, responses) > 0.95


def a_sample_late():
    images, responses = DAYS[0]
    late = cal.Stream.from_array(responses, 1, start=1)
    return [cal.Run(cal.Stream.from_array(images, 1), late, trim=True)]


def test_a_folder_of_classes_is_the_base_task(tmp_path):
    for index, image in enumerate(pictures(5, side=24)):
        (tmp_path / f"n{index}").mkdir()
        Image.fromarray(image).save(tmp_path / f"n{index}/a.JPEG")
    history = align(base=tmp_path, size=16, steps=1).alignment["history"]
    assert history[0]["base"] == pytest.approx(np.log(5), abs=0.3)
    with pytest.raises(cal.InputError, match="has 5 subfolders of images, but the network has 32"):
        align(base=tmp_path, network=convnet()[:6])


def holed():
    responses = copy.copy(DAYS[0][1])
    responses[4, 2] = np.nan
    return [(DAYS[0][0], responses)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recordings": DAYS[0]}, "goes in a list"),
        ({"recordings": [(DAYS[0][0], DAYS[0][1].T)]}, "transpose"),
        ({"recordings": [(DAYS[0][0] / 255, DAYS[0][1])]}, "must be uint8"),
        ({"recordings": holed()}, "unit 2 has no response to image 4"),
        ({"recordings": a_sample_late()}, "at the same times"),
        ({"network": torch.nn.DataParallel(convnet())}, "give its `module`"),
        ({"network": torch.nn.ModuleDict({"last": convnet().head})}, "with images alone"),
        ({"neural_ratio": 2}, "less than or equal to 1"),
        ({"lr": 0.1}, "not a setting"),
        ({"frozen": "late"}, "freeze less"),
        ({"base": (NEW_IMAGES, np.arange(200))}, "from 0 to 4"),
        ({"base": [(torch.full((3, 16, 16), -2.0), 0)] * 4}, "leave normalising"),
        ({"learning_rate": 1e30}, "diverged"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(cal.InputError, match=message):
        align(**options)


def test_the_command_writes_a_network_that_opens(tmp_path):
    hub_folder(tmp_path / "start")
    words = [tmp_path / "start", "--layer", "stages.1", "--out", tmp_path / "out", "--steps", 2]
    held = tuple(
        np.concatenate([each[:20], new])
        for each, new in zip(DAYS[0], recording(30, 7, 5), strict=True)
    )
    for day, (images, responses) in enumerate([DAYS[0], held]):
        np.save(tmp_path / f"images{day}.npy", images)
        np.save(tmp_path / f"responses{day}.npy", responses.T)
        (tmp_path / f"labels{day}.csv").write_text("label\n" + "cat\ndog\n" * (len(images) // 2))
        for name, ending in (("images", "npy"), ("responses", "npy"), ("labels", "csv")):
            words += [f"--{name}", tmp_path / f"{name}{day}.{ending}"]

    def run(*more):
        return CliRunner().invoke(commands, [*map(str, words), "--hold-out", "1", *more])

    assert "add --transpose" in run().output
    result = run("--transpose", "--set", "frozen=stages.0", "--set", "batch=16")
    assert result.exit_code == 0 and "new images 30" in result.output, result.output
    network = cal.load_network(tmp_path / "out")
    assert network(tensor(NEW_IMAGES)).shape == (200, 7)
    assert network.alignment["classes"] == ["cat", "dog"]
    assert network.alignment["settings"]["batch"] == 16
    assert "--overwrite" in run("--transpose").output
