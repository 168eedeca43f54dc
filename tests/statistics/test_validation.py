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
    np.testing.assert_allclose([found.r, found.r2], [by_hand.r, by_hand.r2], atol=1e-6)
    small = cal.cross_validate(encoder, runs, by="day", memory="3MB")
    np.testing.assert_allclose(small.r, found.r, atol=1e-9)
    assert cal.permutation_test(found).significant().tolist() == [True] * 3 + [False] * 3
    assert np.abs(cal.compare(found, predictions).difference).max() < 1e-6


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
