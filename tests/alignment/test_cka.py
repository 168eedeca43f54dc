import doctest
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist, squareform

import calcarine as cal
from encoding.alignment.similarity.cka import streamed as cka_streamed


def from_kernels(K, L, debiased):
    """The cosine between doubly centred kernels, or between U-centred ones."""
    n = len(K)

    def centred(M):
        if not debiased:
            return M - M.mean(axis=0) - M.mean(axis=1)[:, None] + M.mean()
        M = M - np.diag(M.diagonal())
        M = M - (M.sum(axis=0) + M.sum(axis=1)[:, None]) / (n - 2) + M.sum() / (n - 1) / (n - 2)
        return M - np.diag(M.diagonal())

    K, L = centred(K), centred(L)
    return np.vdot(K, L) / np.linalg.norm(K) / np.linalg.norm(L)


def reference(X, Y, debiased=True):
    X, Y = (each - each.mean(axis=0) for each in (X.astype(float), Y.astype(float)))
    return from_kernels(X @ X.T, Y @ Y.T, debiased)


def related(n, p, q):
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(n, 4))
    return [shared @ rng.normal(size=(4, k)) + 2 * rng.normal(size=(n, k)) for k in (p, q)]


SHAPES = [(150, 400, 30), (500, 260, 30)]  # the sample form, and the feature form


@pytest.mark.parametrize("debiased", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_equals_the_definition_at_any_memory_and_on_any_device(shape, debiased, other_device):
    X, Y = related(*shape)
    expected = pytest.approx(reference(X, Y, debiased), abs=1e-12)
    assert cal.cka(X, Y, debiased) == expected
    assert cal.cka(X, Y, debiased, memory="3MB") == expected
    assert cal.cka(Y, X, debiased, memory="3MB", device=other_device) == expected
    assert float(cal.cka_value(other_device.put(X), other_device.put(Y), debiased)) == expected


@pytest.mark.parametrize("shape", SHAPES)
def test_streams_files_and_dask_arrays_give_the_same(shape, tmp_path):
    X, Y = related(*shape)
    np.save(tmp_path / "x.npy", X)
    stream = cal.Stream.from_array(X.reshape(len(X), 4, -1), rate=2, chunk=7)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for form in (mapped, da.from_array(X, (110, 300)), stream, [stream[:33], stream[33:]]):
        assert cal.cka(form, Y, memory="4MB") == pytest.approx(reference(X, Y), abs=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
def test_single_precision_survives_offsets_units_and_a_wild_sample(shape, monkeypatch):
    monkeypatch.setattr(cka_streamed, "_MOST_FLOAT64_PRODUCTS", 0)
    X, Y = related(*shape)
    wild = X.copy()
    wild[3] *= 1e4
    for changed in (X + 1e6, X * 1e-30, X * 1e30, wild):
        single = changed.astype(np.float32)
        assert cal.cka(single, Y) == pytest.approx(reference(single, Y), abs=2e-6)


@pytest.mark.parametrize("debiased", [True, False])
def test_rbf_kernel(debiased, other_device):
    X, Y = related(120, 20, 6)
    X[1] = X[0]  # a repeat, which the median leaves out

    def kernel(values):
        squares = pdist(values, "sqeuclidean")
        return np.exp(-squareform(squares) / (2 * 0.4**2 * np.median(squares[squares > 0])))

    expected = from_kernels(kernel(X), kernel(Y), debiased)
    options = {"kernel": "rbf", "bandwidth": 0.4, "memory": "3MB", "device": other_device}
    assert cal.cka(X + 50, Y, debiased, **options) == pytest.approx(expected, abs=1e-10)
    assert cal.cka(X, Y, kernel="rbf", bandwidth=1e5) == pytest.approx(cal.cka(X, Y), abs=1e-6)


def test_wide_noise_scores_zero_unless_the_biased_form_is_asked_for():
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal((128, 25_088), np.float32), rng.normal(size=(128, 188))
    assert abs(cal.cka(X, Y)) < 0.03
    assert cal.cka(X, Y, debiased=False) == pytest.approx(0.77, abs=0.01)


@pytest.mark.parametrize("shape", [(700, 2000), (3000, 700)])
def test_memory_is_bounded(shape):
    X, Y = related(*shape, 10)
    tracemalloc.start()
    cal.cka(X, Y, memory="6MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e6 < X.nbytes


def test_gradients_are_right_and_half_precision_does_not_overflow():
    torch = pytest.importorskip("torch")
    X, Y = (torch.tensor(each, requires_grad=True) for each in related(8, 5, 3))
    assert torch.autograd.gradcheck(cal.cka_value, (X, Y))
    assert cal.cka_value((1000 * X).half(), Y).item() == pytest.approx(cal.cka(X, Y), abs=1e-2)


def test_a_dead_column_changes_nothing_and_a_hole_is_named():
    X, Y = related(40, 9, 5)
    padded = np.column_stack([Y, np.full(40, np.nan), np.full(40, 1e18)])
    assert cal.cka(X, padded) == pytest.approx(reference(X, Y))
    for row in (0, 17):
        holed = Y.copy()
        holed[row, 2] = np.nan
        with pytest.raises(cal.InputError, match=f"Y is NaN .* sample {row}, column 2"):
            cal.cka(X, holed)


def test_refusals():
    X, Y = related(40, 9, 5)
    for arguments, options, message in [
        ((X, Y.T), {}, "40 samples but Y has 5"),
        ((np.split(X, 4), np.split(Y, 4)), {}, "runs or samples"),
        ((X[:3], Y[:3]), {}, "at least 4"),
        ((X * 0 + 0.1, Y), {}, "X is the same for every sample"),
        ((np.eye(40)[0], Y), {}, "all samples but one"),
        ((X, Y), {"kernel": "cubic"}, "kernel must be"),
        ((X, Y), {"memory": "1MB"}, "raise memory"),
    ]:
        with pytest.raises(cal.InputError, match=message):
            cal.cka(*arguments, **options)


def test_docstring_example():
    failed, tried = doctest.testmod(cka_streamed)
    assert tried and not failed


def test_lists_tables_and_sparse_matrices_are_read_or_refused_in_words():
    X, Y = np.random.default_rng(0).normal(size=(2, 20, 6))
    for form in (X.reshape(20, 2, 3).tolist(), pd.DataFrame(X).convert_dtypes(), csr_array(X)):
        assert cal.cka(form, Y) == pytest.approx(cal.cka(X, Y))
    for arguments, message in [
        (([[1, 2], [3]], Y), "rows of one length"),
        ((pd.DataFrame(X).assign(name="a"), Y), "only numbers"),
        (("x.npy", Y), "must be an array"),
        ((X, Y, "rbf"), "debiased is True or False"),
    ]:
        with pytest.raises(cal.InputError, match=message):
            cal.cka(*arguments)
    for value in (0.1, 0.3, 0.7, 1000.1):
        assert np.isnan(cal.cka_value(np.full((20, 5), value, np.float32), Y))
