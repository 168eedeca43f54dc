"""Calls that take arrays take tensors, with gradients and in bfloat16, and CuPy arrays."""

import numpy as np
import pytest

import calcarine as cal
from streams.compute.devices import resolve_device, to_host


@pytest.fixture(
    params=[
        "torch:cpu",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "torch:cuda")),
    ]
)
def given(request):
    try:
        device = resolve_device(request.param)
    except cal.InputError as error:
        pytest.skip(str(error))

    def convert(values):
        array = device.put(values)
        is_tensor = hasattr(array, "bfloat16") and array.is_floating_point()
        return array.bfloat16().requires_grad_() if is_tensor else array

    return convert


RNG = np.random.default_rng(0)
# Sixteenths, which bfloat16 holds exactly.
X = (np.round(16 * RNG.normal(size=(80, 6))) / 16).astype(np.float32)
TRIALS = (X + np.round(16 * RNG.normal(size=(4, 80, 6))) / 16).astype(np.float32)
LABELS, GROUPS = TRIALS[0, :, :2] > 0, np.arange(80) % 4


def run_of(given, repeat=0):
    return cal.Run(*(cal.Stream.from_array(given(each), 1) for each in (X, TRIALS[repeat])))


def hierarchical(given):
    decoder = cal.HierarchicalDecoder().fit(given(X), given(LABELS), groups=given(GROUPS))
    answers = [decoder.predict_proba(given(X)), decoder.predict(given(X))]
    assert all(type(each) is type(given(X)) for each in answers)
    return [*to_host(answers[0]).ravel(), decoder.score(given(X), given(LABELS))]


def orders(given):
    fit = cal.BoostedVolterra(order=2, random_state=0, device="cpu").fit(X, TRIALS[0, :, 0])
    about = cal.volterra(fit, about=given(X[0])).kernel(1)
    return [*cal.score_orders(fit, given(X), given(TRIALS[0, :, 0])).r.ravel(), *about]


def decoder(given):
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(run := run_of(given))
    fitted = cal.Decoder(model, among=given(np.arange(4))).fit(run)
    weights = model.weights(channels=given(np.arange(2))).values
    return [*fitted.whiten(given(X[:, :4])).ravel(), *weights.ravel()]


CALLS = {
    "cka": lambda g: cal.cka(g(X), g(TRIALS[0])),
    "rdm": lambda g: cal.rdm(g(X)),
    "rsa": lambda g: cal.rsa(g(X), g(TRIALS[0])),
    "compare_rdms": lambda g: cal.compare_rdms(g(X[:78, 0]), g(TRIALS[0, :78, 0])),
    "neural_similarity": lambda g: cal.neural_similarity(g(X), list(map(g, TRIALS))).score,
    "ceiling": lambda g: cal.noise_ceiling(g(TRIALS), g(X)).cc_norm,
    "ceiling of a list": lambda g: cal.noise_ceiling(list(map(g, TRIALS))).cc_max,
    "ceiling of runs": lambda g: cal.noise_ceiling([run_of(g), run_of(g, 1)], g(X)).cc_norm,
    "permutation_test": lambda g: cal.permutation_test(g(X), run_of(g)).r,
    "bootstrap": lambda g: cal.bootstrap(g(X), run_of(g)).r_low,
    "compare": lambda g: cal.compare(g(X), g(TRIALS[1]), run_of(g)).low,
    "classify": lambda g: cal.classify(g(X), g(LABELS[:, 0]), groups=g(GROUPS)).probabilities,
    "decode_over_time": lambda g: (
        cal.decode_over_time(g(TRIALS.swapaxes(0, 1)), 0, 4, 1, labels=g(LABELS[:, 0])).accuracy
    ),
    "hierarchical": hierarchical,
    "orders": orders,
    "decoder": decoder,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_that_of_numpy_s_arrays(given, name):
    np.testing.assert_allclose(CALLS[name](given), CALLS[name](np.asarray), atol=1e-3)
