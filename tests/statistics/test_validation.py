from dataclasses import dataclass, field

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import calcarine as cal


def test_it_equals_fitting_each_fold_by_hand(sim):
    runs, encoder = sim.planted(6), cal.Encoder(cal.Raw(), lags=cal.Lags(0, 2))
    predictions = []
    for day in range(3):
        model = encoder.fit([run for run in runs if run.labels["day"] != day])
        predictions += [model.predict(run) for run in runs if run.labels["day"] == day]
    by_hand, found = cal.bootstrap(predictions, runs), cal.cross_validate(encoder, runs, by="day")
    assert found.folds == ["day 0", "day 1", "day 2"] and found.n_samples == 720
    np.testing.assert_allclose(found.r2, by_hand.r2, atol=1e-6)
    np.testing.assert_allclose(found.r[:3], by_hand.r[:3], atol=1e-3)
    small = cal.cross_validate(encoder, runs, by="day", memory="3MB")
    np.testing.assert_allclose(small.r, found.r, atol=1e-9)
    assert cal.permutation_test(found).significant().tolist() == [True] * 3 + [False] * 3
    assert np.abs(cal.compare(found, predictions, metric="r2").difference).max() < 1e-6


@pytest.mark.parametrize("repeats", ["together", "apart"])
@pytest.mark.parametrize("gain", [0, 0.05])
def test_pooled_r_is_the_mean_of_the_folds_though_their_penalties_differ(sim, repeats, gain):
    shown, weights = sim.series(60, 30), gain * sim.series(30, 600)
    stimuli = [
        shown[sim.rng.permutation(60)] if repeats == "apart" else sim.series(60, 30)
        for _ in range(4)
    ]
    runs = [sim.run(x, x @ weights + sim.series(60, 600), "bold") for x in stimuli]
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), repeats=repeats)
    models = [encoder.fit(runs[:at] + runs[at + 1 :]) for at in range(4)]
    assert np.median(np.ptp(np.log10([model.alpha for model in models]), axis=0)) > 0.9
    by_fold = np.mean([model.score(run).r for model, run in zip(models, runs, strict=True)])
    assert cal.cross_validate(encoder, runs).r.mean() == pytest.approx(by_fold, abs=0.005)


def test_a_kernel_model_s_level_is_not_scaled_with_its_folds(sim):
    runs = [
        sim.run(x, 50 + x[:, :1] ** 2 + 0.3 * sim.series(80, 1))
        for x in sim.series(240, 2).reshape(3, 80, 2)
    ]
    encoder = cal.Encoder(
        cal.Raw(), cal.Lags(0, 0), cal.KernelRidgeCV(), cleaning=cal.Cleaning(None, "shared", False)
    )
    assert cal.cross_validate(encoder, runs).r[0] > 0.85


@dataclass(frozen=True)
class Counted(cal.FeatureSpace):
    rows: list = field(default_factory=list)

    def __call__(self, stimulus, *, device="auto"):
        def count(block):
            self.rows.append(len(block))
            return block

        return stimulus.map_blocks(count, sample_shape=stimulus.shape[1:])


def test_features_are_computed_once(sim):
    space = Counted()
    assert cal.cross_validate(cal.Encoder(space), sim.planted(4)).r[:3].min() > 0.5
    assert sum(space.rows) == 4 * 120


def memorable(sim, orders):
    """Responses that are reliable but have nothing to do with the features."""
    x, y = sim.series(90, 150), sim.series(90, 30)
    return [
        sim.run(x[order], y[order] + 0.1 * sim.series(len(order), 30), labels={"day": day})
        for day, order in enumerate(orders)
    ]


def test_repeated_runs_stay_on_one_side(sim):
    runs = memorable(sim, [*np.arange(90).reshape(3, 30)] * 2)
    encoder = cal.Encoder(cal.Raw(), regressor=cal.RidgeCV([1.0]))
    found = cal.cross_validate(encoder, runs)
    assert [set(each) for each in found.fold_of_sample] == [{0}, {1}, {2}] * 2
    assert abs(found.r.mean()) < 0.1
    assert abs(cal.cross_validate(encoder, runs, by="day").r.mean()) < 0.1


def test_images_repeated_in_any_order_stay_on_one_side(sim):
    orders = [sim.rng.permutation(90) for _ in range(3)]
    runs, encoder = memorable(sim, orders), cal.Encoder(cal.Raw(), regressor=cal.RidgeCV([1.0]))
    found = cal.cross_validate(encoder, runs)
    by_image = [f[np.argsort(o)] for f, o in zip(found.fold_of_sample, orders, strict=True)]
    assert np.all(by_image == by_image[0]) and abs(found.r.mean()) < 0.1
    with pytest.raises(cal.InputError, match="day 0 leaves nothing to train on"):
        cal.cross_validate(encoder, runs, by="day")


def test_one_slow_run_is_cut_into_blocks_and_scores_chance(sim):
    x, y = sim.series(600, 40, 0.9), sim.series(600, 200, 0.9)
    y[:, 0] = 0.1 * y[:, 0] + x[:, 0]
    # With one penalty, since choosing among several biases a null channel's r downwards.
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 2), cal.RidgeCV([100.0]))
    found = cal.cross_validate(encoder, sim.run(x, y))
    np.testing.assert_array_equal(found.fold_of_sample[0], np.arange(600) // 120)
    assert found.r[0] > 0.9 and abs(found.r[1:].mean()) < 0.04
    assert np.mean(cal.permutation_test(found).p[1:] < 0.05) < 0.08


def test_cross_validated_null_data_are_significant_as_often_as_stated(sim):
    runs = [sim.run(sim.series(60, 200), sim.series(60, 3000)) for _ in range(4)]
    found = cal.cross_validate(cal.Encoder(cal.Raw(), regressor=cal.RidgeCV([1e3])), runs)
    assert 0.035 < np.mean(cal.permutation_test(found).p < 0.05) < 0.06


def test_another_regressor_and_a_channel_that_cannot_be_fitted(sim):
    runs = sim.planted(3)
    for run in runs:
        run.response.source.array[:, 5] = 1
    found = cal.cross_validate(cal.Encoder(cal.Raw(), regressor=Ridge()), runs)
    assert found.r[:3].min() > 0.5 and np.isnan(found.r).tolist() == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "site"}, "no 'site' label"),
        ({"by": "day"}, r"have \['0'\]"),
        ({"folds": 1}, "folds"),
    ],
)
def test_impossible_folds_are_refused(sim, options, message):
    with pytest.raises(cal.InputError, match=message):
        cal.cross_validate(cal.Encoder(cal.Raw()), sim.planted(2), **options)
