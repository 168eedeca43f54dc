import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import calcarine as cal
from streams.storage import archive

ENCODER = cal.Encoder({"x": cal.Raw()}, cal.Lags(0, 2))


def predictions(model, run):
    return np.asarray(model.predict(run.stimulus))


@pytest.fixture(params=["loaded whole", "left on disk"])
def storage(request, monkeypatch):
    if request.param == "left on disk":
        monkeypatch.setattr(archive, "LARGE_BYTES", 1000)
        monkeypatch.setattr(archive, "_CHUNK_BYTES", 40_000)
        monkeypatch.setattr(archive, "_LOADED_WHOLE_BYTES", 0)


def test_a_saved_model_predicts_and_updates_as_before(study, as_runs, shape, storage, tmp_path):
    runs = as_runs(*study(**shape[0])[:2], "bold", days=np.arange(8))
    model = ENCODER.fit(runs[:-1])
    model.save(tmp_path / "modèle 1.zarr")
    loaded = cal.load(tmp_path / "modèle 1.zarr")
    np.testing.assert_array_equal(predictions(loaded, runs[-1]), predictions(model, runs[-1]))
    np.testing.assert_array_equal(loaded.score(runs[-1]).r, model.score(runs[-1]).r)
    assert loaded.info() == model.info()
    updated = loaded.update(runs[-1])
    np.testing.assert_allclose(
        updated.weights().values, ENCODER.fit(runs).weights().values, atol=1e-8
    )


@pytest.mark.parametrize("sizes", [(300, 4), (30, 25), (30, 100)])
@pytest.mark.parametrize("kind", ["bold", "counts"])
def test_adding_runs_equals_a_fresh_fit_without_reading_the_old_ones(study, as_runs, sizes, kind):
    stimuli, responses, _ = study(7, *sizes)
    stimuli[4], responses[5, :, 0], responses[0, :, 1] = stimuli[1], np.nan, np.nan
    days = np.arange(7) // 2
    fresh = ENCODER.fit(as_runs(stimuli.copy(), responses.copy(), kind, days=days))
    runs = as_runs(stimuli, responses, kind, days=days)
    model = ENCODER.fit(runs[:1])
    for first, last in ((1, 2), (2, 3), (3, 7)):
        stimuli[:first] = responses[:first] = np.nan
        model = model.update(runs[first:last], memory="30MB")
    np.testing.assert_allclose(model.alpha, fresh.alpha)
    np.testing.assert_allclose(predictions(model, runs[6]), predictions(fresh, runs[6]), atol=1e-8)


def test_a_model_saved_without_history_holds_no_copy_of_the_responses(study, as_runs, tmp_path):
    stimuli, responses, _ = study(4, 40, 70)
    runs = as_runs(stimuli, responses)
    ENCODER.fit(runs).save(tmp_path / "m", updatable=False)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "m").rglob("*") if path.is_file())
    assert responses[0, 0].tobytes() not in stored
    with pytest.raises(cal.InputError, match="Fit again"):
        cal.load(tmp_path / "m").update(runs[0])


def test_a_fits_output_folder_opens_as_its_model(study, as_runs, tmp_path):
    ENCODER.fit(as_runs(*study()[:2])).save(tmp_path / "model.zarr")
    assert len(cal.load(tmp_path).runs) == 4


def test_a_function_is_not_stored_but_can_be_given_back(study, as_runs, tmp_path):
    runs = as_runs(*study()[:2])
    model = cal.Encoder({"squashed": np.tanh}).fit(runs)
    model.save(tmp_path / "m")
    with pytest.raises(cal.InputError, match="features="):
        cal.load(tmp_path / "m").predict(runs[0].stimulus)
    loaded = cal.load(tmp_path / "m", features={"squashed": np.tanh})
    np.testing.assert_array_equal(predictions(loaded, runs[0]), predictions(model, runs[0]))


def test_nothing_is_overwritten_unasked_or_left_half_written(study, as_runs, tmp_path, monkeypatch):
    runs = as_runs(*study()[:2])
    model = ENCODER.fit(runs)
    model.save(tmp_path / "m")
    with pytest.raises(FileExistsError):
        model.save(tmp_path / "m")
    with pytest.raises(cal.InputError, match="not a calcarine model"):
        model.save(tmp_path, overwrite=True)

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(archive, "encode", full_disk)
        ENCODER.fit(runs[:2]).save(tmp_path / "m", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
    assert len(cal.load(tmp_path / "m").runs) == 4


@pytest.mark.parametrize(
    "damage", ["lost chunk", "short chunk", "changed chunk", "newer", "no json"]
)
def test_damage_is_named(study, as_runs, tmp_path, damage):
    folder = tmp_path / "m"
    ENCODER.fit(as_runs(*study()[:2])).save(folder)
    chunk, description = folder / "packed" / "c" / "0", folder / "zarr.json"
    if damage == "newer":
        content = json.loads(description.read_text())
        content["attributes"]["version"] += 1
        description.write_text(json.dumps(content))
    elif damage == "no json":
        description.unlink()
    elif damage == "lost chunk":
        shutil.rmtree(chunk.parent)
    else:
        chunk.write_bytes(chunk.read_bytes()[:-8] + b"changed!" * (damage == "changed chunk"))
    with pytest.raises(cal.InputError, match=r"m is .*(damaged|upgrade)"):
        cal.load(folder)


@pytest.mark.parametrize("solver", ["moments", "dual", "kernel", "volterra"])
def test_models_stored_in_format_1_open_whole(solver, tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "format-1.zip", tmp_path)
    model = cal.load(tmp_path / f"{solver}.zarr")
    with np.load(tmp_path / f"{solver}.npz") as stored:
        case = dict(stored)
    run = cal.Run(cal.Stream.from_array(case["x"], 1), cal.Stream.from_array(case["y"], 1))
    np.testing.assert_allclose(predictions(model, run), case["predicted"], atol=1e-5)
    if solver == "moments":
        assert (
            cal.load_decoder(tmp_path / "decoder.zarr").identify(run).accuracy == case["accuracy"]
        )
    if "updated" not in case:
        return
    np.testing.assert_allclose(model.update(run).weights().values, case["updated"], atol=1e-7)


def test_adding_a_run_that_turns_blocks_into_whole_runs_equals_a_fresh_fit(as_runs):
    rng = np.random.default_rng(0)
    stimuli = [rng.standard_normal((length, 8)) for length in (500, 100, 500)]
    stimuli[1][:9] = stimuli[0][50:59]
    runs = as_runs(stimuli, [x[:, :3] + rng.standard_normal((len(x), 3)) for x in stimuli])
    recipe = cal.Encoder(cal.Raw())
    updated = recipe.fit(runs[:2]).update(runs[2])
    np.testing.assert_allclose(updated.cv_r2, recipe.fit(runs).cv_r2, atol=1e-9)
