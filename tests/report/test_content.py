import tracemalloc

import numpy as np
import pytest
from report_fits import AWKWARD, fitted, following, stream
from scipy import sparse

import calcarine as cal
from calcarine.reports import traces, views
from encoding.cortex.drawing.pixels import canvas_of
from encoding.cortex.flatmap import sample
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.values import place
from encoding.scorer import Scorer


def units(count):
    return cal.Columns.of(name=[f"unit {number}" for number in range(count)])


def test_every_channel_has_scores_and_the_best_have_their_responses(written, monkeypatch):
    monkeypatch.setattr(traces, "DETAILED", 7)
    monkeypatch.setattr(traces, "BLOCK_VALUES", 500)
    model, run = fitted(units(30))
    found, scores = written(model, run), model.score(run)
    expected = {"r": scores.r, "r2": scores.r2, "cv_r2": model.cv_r2, "penalty": model.alpha}
    assert list(found["maps"]) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found["maps"][name], values, rtol=1e-4)
    best = np.sort(np.argsort(-scores.r)[:7])
    np.testing.assert_array_equal([found["best"], found["tuning"][0]["channels"]], [best, best])
    measured, predicted = np.asarray(run.response).T[best], np.asarray(model.predict(run)).T[best]
    np.testing.assert_allclose(found["traces"]["measured"], measured, atol=0.06)
    level = (measured - predicted).mean(axis=1, keepdims=True)  # each run has its own baseline
    np.testing.assert_allclose(found["traces"]["predicted"], predicted + level, atol=0.06)


def test_invalid_samples_and_faulty_channels_are_gaps_and_are_counted(written):
    runs = following(np.ones((1, 2, 4)), runs=4)
    valid, responses = np.arange(120) % 3 > 0, [np.array(run.response) for run in runs]
    for response in responses:
        response[:, 0] = 5
    responses[3][:, 1] = np.nan
    runs = [
        cal.Run(r.stimulus, stream(y), valid=valid) for r, y in zip(runs, responses, strict=True)
    ]
    found = written(cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(runs[:2]), runs[2:])
    assert found["best"].tolist() == [1, 2, 3] and np.isnan(found["maps"]["r"][0])
    expected = np.concatenate(
        [np.where(valid, y[:, 1:].T, np.nan)[:, 1:] for y in responses[2:]], 1
    )
    np.testing.assert_allclose(found["traces"]["measured"], expected, atol=0.04)
    assert "1 of 4 channels, which are constant" in found["said"]
    assert "80 of 240 training samples" in found["said"]


def test_a_long_recording_adds_nothing_to_size_and_little_to_memory():
    model, _ = fitted(units(20))
    (run,) = following(
        np.ones((1, 3, 20)), units(20), model.weights().columns, runs=1, length=200_000
    )
    scores, paired = Scorer.of(model).score_paired(run)
    tracemalloc.start()
    kept = traces.Traces.of(paired, scores.r)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kept.measured.shape == (20, 20_000) and kept.length == 200_000
    assert peak < np.asarray(run.response).nbytes


def test_cross_validation_and_bare_scores_are_taken(written):
    runs = following(np.ones((1, 2, 3)))
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0))
    model, crossed = encoder.fit(runs), cal.cross_validate(encoder, runs)
    found = written(model, crossed)
    pairs = zip(found["traces"]["measured"], found["traces"]["predicted"], strict=True)
    np.testing.assert_allclose([np.corrcoef(*pair)[0, 1] for pair in pairs], crossed.r, atol=0.02)
    assert found["cross_validated"] and len(found["traces"]["runs"]) == 3
    found = written(model, encoder.fit(runs[:2]).score(runs[2]))
    assert found["traces"] is None and "r" in found["maps"]
    assert "No held-out runs were scored" in written(model)["said"]


def test_training_runs_are_not_passed_off_as_held_out(written):
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0))
    many, one = following(np.ones((1, 2, 9))), following(np.ones((1, 2, 1)))
    for runs in (many, one):
        with pytest.raises(cal.InputError, match="would not be held-out"):
            written(encoder.fit(runs), runs[1])


def test_checks_find_a_narrow_range_of_penalties_and_a_leak(written):
    runs = following(np.ones((1, 2, 3)), noise=0.01)
    ridge = cal.RidgeCV(alphas=[50, 500])
    said = written(cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor=ridge).fit(runs[:2]), runs[2])[
        "said"
    ]
    assert "3 of the 3 predicted channels took the smallest penalty" in said
    assert "above 0.99 in 3 of the channels" in said


def test_a_flatmap_pixel_belongs_to_the_vertex_that_flatmap_draws_there(written):
    channels = cal.Vertices({"right": np.arange(10242) % 40 == 0})
    (view,) = written(fitted(channels)[0])["views"]
    surface, height = open_surface("fsaverage5"), len(view["owners"])
    drawn = sample(place(np.arange(len(channels)), channels, surface, None), surface, height)
    expected = canvas_of(surface, height).image(np.nan_to_num(drawn + 1), 0)
    np.testing.assert_array_equal(view["owners"], expected)


def test_a_surface_pixel_belongs_to_the_masked_voxel_that_fills_most_of_its_depth():
    weights = np.array([[0.2, 0.5, 0.3], [0, 0, 0], [0, 1, 0], [0.6, 0, 0.4]], np.float32)
    owners = views.heaviest(sparse.csr_array(weights), np.array([7, 0, 9], np.int32))
    assert owners.tolist() == [9, 0, 0, 7]


@pytest.mark.parametrize("flip", [1, -1])
def test_slices_hold_every_voxel_once_with_the_left_on_the_left(written, flip):
    mask = np.random.default_rng(0).random((6, 5, 4)) < 0.8
    affine = np.array([[0, 0, 3 * flip, 0], [2, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
    planes = written(fitted(cal.Voxels(mask, affine))[0])["views"]
    for view in planes:
        assert sorted(view["owners"][view["owners"] > 0]) == list(range(1, mask.sum() + 1))
    world = np.argwhere(mask) @ affine[:3, :3].T
    # From a pixel to the next on its right, and to the next above.
    steps = [([3, 0, 0], [0, 2, 0]), ([3, 0, 0], [0, 0, 1]), ([0, 2, 0], [0, 0, 1])]
    for view, (right, up) in zip(planes, steps, strict=True):
        at = view["owners"]
        for start, end, step in ((at[:, :-1], at[:, 1:], right), (at[1:], at[:-1], up)):
            both = (start > 0) & (end > 0)
            assert (world[end[both] - 1] - world[start[both] - 1] == step).all()
        assert view["aspect"] == pytest.approx(sum(up) / sum(right))


def test_grayordinates_without_a_surface_get_slices_of_their_voxels(written):
    structures = {"cortex_left": np.arange(5), "thalamus_left": np.array([[1, 2, 3], [2, 2, 3]])}
    channels = cal.Grayordinates(structures, {"cortex_left": 9}, ((4, 4, 4), np.eye(4)))
    found = written(fitted(channels)[0])
    assert found["views"][0]["owners"][1].tolist() == [0, 6, 7, 0]
    assert "no surface was named" in found["said"]


def test_mistakes_are_named_and_nothing_is_overwritten(tmp_path):
    (model, run), path = fitted(units(3)), tmp_path / "report.html"
    for options, message in [
        ({"maps": {"mine": np.ones(4)}}, "each of the 3 channels"),
        ({"maps": {"r": np.ones(3)}}, "a map of its own named 'r'"),
        ({"surface": "fsaverage5"}, "3 values"),
        ({"transform": "mni"}, "but fsaverage5 has"),
        ({"results": [object()]}, "cannot show"),
    ]:
        with pytest.raises(cal.InputError, match=message):
            cal.report(model, run, path, **options)
    with pytest.raises(TypeError, match=r"write path='out\.html'"):
        cal.report(model, "out.html")
    assert not list(tmp_path.iterdir())
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        cal.report(model, run, path)
    assert path.read_text() == "mine"


def test_models_and_scores_display_in_a_notebook():
    spaces = dict.fromkeys(AWKWARD[2:4], cal.Raw())
    runs = following(np.ones((1, 2, 3)))
    model = cal.Encoder(spaces, cal.Lags(0, 0)).fit(runs[:2])
    scores = model.score(runs[2])
    assert f">{scores.r.mean():.3f}<" in scores._repr_html_()
    assert "240 samples at 1 Hz" in model._repr_html_()
    for text in (model._repr_html_(), scores._repr_html_()):
        assert "&lt;b&gt;bold" in text and "<!--" not in text and "$x^2$" not in text
    assert "n/a" in cal.Scores(*np.full((2, 3), np.nan), units(3), 0)._repr_html_()
