import tracemalloc

import dask.array as da
import numpy as np
import pytest
from metered import metered
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import calcarine as cal

PARENTS = {2: [0, 1], 3: [2], 4: [0]}
LINEAGES = [[0], [1], [0, 1, 2], [0, 1, 2, 3], [0, 4]]


def simulate(count, width, strength=0.4, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.random((count, 5)) < [0.4, 0.4, 0.2, 0.1, 0.1]
    labels = cal.Taxonomy(list("abcde"), PARENTS).complete(labels)
    shared = 2 * rng.normal(size=(count, 3)) @ rng.normal(size=(3, width))
    signal = strength * labels @ rng.normal(size=(5, width))
    return signal + shared + rng.normal(size=(count, width)), labels


@pytest.mark.parametrize("shape", [(400, 12), (150, 300), (200, 120)])
def test_probabilities_are_products_of_scikit_learns_conditionals(shape):
    X, Y = simulate(*shape, strength=0.2)
    decoder = cal.HierarchicalDecoder(PARENTS).fit(X, Y)
    conditionals = np.empty(Y.shape)
    for column, alpha in enumerate(decoder.alpha_):
        rows = Y[:, PARENTS.get(column, [])].all(axis=1)
        plain = LogisticRegression(C=1 / alpha, solver="newton-cholesky", tol=1e-9)
        conditionals[:, column] = plain.fit(X[rows], Y[rows, column]).predict_proba(X)[:, 1]
    expected = np.column_stack([conditionals[:, each].prod(axis=1) for each in LINEAGES])
    np.testing.assert_allclose(decoder.predict_proba(X), expected, atol=3e-3)
    own = expit(X @ decoder.coef_.T + decoder.intercept_)
    np.testing.assert_allclose(own, conditionals, atol=3e-3)
    np.testing.assert_allclose(
        decoder.auc(X, Y), roc_auc_score(Y, decoder.predict_proba(X), average=None)
    )


def test_no_category_outranks_a_parent_and_ancestors_are_implied():
    X, Y = simulate(300, 20)
    sparse = Y.copy()
    sparse[Y[:, 3], :3] = False
    found = cal.HierarchicalDecoder(PARENTS).fit(X, sparse).predict_proba(30 * X)
    assert all((found[:, [child]] <= found[:, above]).all() for child, above in PARENTS.items())
    assert np.array_equal(found, cal.HierarchicalDecoder(PARENTS).fit(X, Y).predict_proba(30 * X))


def test_planted_labels_are_found_and_shuffled_ones_are_not():
    X, Y = simulate(1400, 60)
    assert cal.HierarchicalDecoder(PARENTS).fit(X[:700], Y[:700]).auc(X[700:], Y[700:]).min() > 0.9
    Y = np.random.default_rng(1).permutation(Y)
    null = cal.HierarchicalDecoder(PARENTS).fit(X[:700], Y[:700])
    assert abs(null.score(X[700:], Y[700:]) - 0.5) < 0.04
    assert null.predict_proba(X[700:]).std(axis=0).max() < 0.06


def test_signal_under_far_stronger_noise_is_found_in_any_units():
    X, Y = simulate(900, 30, strength=0.6)
    X[:, :5] = 300 * np.random.default_rng(1).normal(size=(900, 5))
    plain = cal.HierarchicalDecoder().fit(X[:600], Y[:600])
    assert plain.score(X[600:], Y[600:]) > 0.9
    tiny = ((X + 3000) * 1e-13).astype(np.float32)
    other = cal.HierarchicalDecoder().fit(tiny[:600], Y[:600])
    np.testing.assert_allclose(other.predict_proba(tiny), plain.predict_proba(X), atol=0.02)


def test_held_out_groups_expose_what_only_tells_groups_apart():
    rng = np.random.default_rng(0)
    groups = np.tile(np.arange(40), 10)
    X = rng.normal(size=(40, 60))[groups] + 0.1 * rng.normal(size=(400, 60))
    Y = (rng.random((40, 8)) < 0.5)[groups]
    leaky, honest = (cal.HierarchicalDecoder().fit(X, Y, groups=g).alpha_ for g in (None, groups))
    assert np.median(honest) > 1000 * np.median(leaky)


def test_constant_and_rare_categories_get_named_results():
    X, Y = simulate(200, 10)
    once = np.arange(200) == 7
    Y = np.column_stack([Y[:, 0], np.zeros(200), np.ones(200), Y[:, 0], once, np.zeros(200)])
    decoder = cal.HierarchicalDecoder({3: 0, 5: 1}).fit(X, Y)
    assert decoder.unfitted_ == {
        1: "never occurs",
        2: "always occurs",
        3: "always occurs with its parents",
        5: "never occurs",
    }
    found = decoder.predict_proba(X)
    assert (found[:, [1, 2, 5]] == [0, 1, 0]).all() and np.array_equal(found[:, 3], found[:, 0])
    assert found[:, 4].mean() == pytest.approx(1 / 200, rel=0.01)
    assert np.isnan(decoder.auc(X, Y)).tolist() == [False, True, True, False, False, True]
    assert not cal.HierarchicalDecoder().fit(X, np.zeros((200, 2))).predict_proba(X).any()


def test_empty_channels_are_left_out():
    X, Y = simulate(200, 10)
    wider = np.column_stack([X, np.full(200, np.nan), np.full(200, 5.0)])
    found = [cal.HierarchicalDecoder().fit(each, Y).predict_proba(each) for each in (X, wider)]
    np.testing.assert_allclose(*found, atol=1e-3)


def test_bad_input_is_named():
    X, Y = simulate(60, 4)
    gap = X.copy()
    gap[9, 2] = np.inf
    for message, parents, arguments in [
        ("cycle.*'column 0' -> 'column 1' -> 'column 0'", {0: [1], 1: [0]}, (X, Y)),
        ("from 0 to 4, but it holds 5", {0: [5]}, (X, Y)),
        ("column 2 .* inf in sample 9", None, (gap, Y)),
        ("0 or 1.* 2 in sample", None, (X, 2 * Y)),
        ("60 samples, but the labels have 59", None, (X, Y[1:])),
    ]:
        with pytest.raises(cal.InputError, match=message):
            cal.HierarchicalDecoder(parents).fit(*arguments)
    with pytest.raises(cal.InputError, match="sample 9"):
        cal.HierarchicalDecoder().fit(X, Y).predict_proba(gap)
    with pytest.raises(cal.OutOfMemoryError, match="allow memory="):
        cal.HierarchicalDecoder(memory="10kB").fit(X, Y)


@pytest.mark.parametrize("shape", [(200, 10), (80, 120)])
def test_another_device_agrees(other_device, shape):
    X, Y = simulate(*shape)
    here, there = (
        cal.HierarchicalDecoder(PARENTS, alphas=[3, 30], device=each).fit(X, Y)
        for each in ("cpu", other_device)
    )
    np.testing.assert_allclose(there.predict_proba(X), here.predict_proba(X), atol=2e-3)


def test_a_small_budget_is_kept_and_changes_nothing():
    X, Y = simulate(700, 900, strength=0.05)
    X, settings = X.astype(np.float32), {"parents": PARENTS, "alphas": [300]}
    expected = cal.HierarchicalDecoder(**settings).fit(X, Y).predict_proba(X)
    tracemalloc.start()
    small = cal.HierarchicalDecoder(**settings, memory="3MB").fit(X, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6
    np.testing.assert_allclose(small.predict_proba(X), expected, atol=3e-3)
    lazy = cal.HierarchicalDecoder(**settings).fit(da.from_array(X, (300, -1)), Y)
    np.testing.assert_allclose(lazy.predict_proba(X), expected, atol=1e-4)


def test_it_works_in_scikit_learns_pipelines():
    X, Y = simulate(300, 30)
    pipeline = make_pipeline(StandardScaler(), clone(cal.HierarchicalDecoder(PARENTS)))
    assert cross_val_score(pipeline, X, Y, cv=2).min() > 0.8
    assert cal.HierarchicalDecoder().fit(X, Y[:, 0]).predict(X).shape == (300, 1)


def test_the_memory_that_an_error_asks_for_is_enough():
    X = np.random.default_rng(0).normal(size=(60, 200))
    X[:, :20] += X[:, :1]
    with pytest.raises(MemoryError, match="allow memory=") as caught:
        cal.HierarchicalDecoder(memory="1kB").fit(X, X[:, 0] > 0)
    decoder = cal.HierarchicalDecoder(memory=str(caught.value).split("'")[1])
    assert decoder.fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) > 0.9


@pytest.mark.parametrize(
    ("free", "passes"), [(10**9, (1, 1.5)), (10**6, (2, 500)), (10**4, (0, 0))]
)
def test_a_card_holds_the_responses_or_streams_them_and_never_limits_the_host(
    monkeypatch, free, passes
):
    X, Y = simulate(150, 180)
    card, counts = metered(monkeypatch, free)
    found, expected = (
        cal.HierarchicalDecoder(PARENTS, alphas=[30], device=each).fit(X, Y)
        for each in (card, "cpu")
    )
    assert passes[0] <= counts["uploaded"] / X.size <= passes[1]
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-3)
