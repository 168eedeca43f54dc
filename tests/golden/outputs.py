"""Fits, decoders and statistics on small simulated data, whose numbers no refactoring may change.

After a change that is meant to alter them, record them again with `python tests/golden/outputs.py`.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from sklearn.linear_model import Lasso
from sklearn.neighbors import KNeighborsRegressor

import calcarine as cal

RECORD = Path(__file__).with_name("outputs.npz")
S, LAGS = cal.Stream.from_array, cal.Lags(0, 2)
PLAIN = cal.Cleaning(None, "shared", False)


def arrays(samples, columns, targets=5, seed=0):
    rng = np.random.default_rng(seed)
    X = lfilter([0.8], [1, -0.6], rng.standard_normal((samples, columns)), axis=0)
    drive = X @ np.random.default_rng(99).standard_normal((columns, targets)) / columns**0.5
    return X, drive + 0.4 * drive**2 + 0.5 * rng.standard_normal(drive.shape)


def runs(count, samples=90, columns=4, kind=None, targets=6):
    """The last channel is constant, and the one before it is missing from the first run."""
    made = []
    for seed in range(count):
        X, Y = arrays(samples, columns, targets, seed)
        Y = np.roll(Y, 1, axis=0) + seed
        Y[:, -1], Y[:, -2] = 3, Y[:, -2] if seed else np.nan
        stimuli = {"a": S(X[:, : columns // 2], 1), "b": S(X[:, columns // 2 :], 1)}
        valid = np.arange(samples) % 17 != 5
        made.append(cal.Run(stimuli | {"features": S(X, 1)}, S(Y, 1, kind=kind), valid=valid))
    return made


def on_arrays(regressor, samples, columns, groups=None, dtype="f8"):
    X, Y = (each.astype(dtype) for each in arrays(samples, columns))
    regressor.fit(X, Y, groups=None if groups is None else np.arange(samples) * groups // samples)
    kept = ("alpha_", "cv_r2_", "stopping_r2_", "coef_")
    found = {name: getattr(regressor, name) for name in kept if hasattr(regressor, name)}
    return found | {"predicted": regressor.predict(arrays(20, columns, seed=1)[0].astype(dtype))}


def on_runs(regressor=None, spaces=("features",), lags=LAGS, **sizes):
    *training, test = runs(4, **sizes)
    model = cal.Encoder(dict.fromkeys(spaces, cal.Raw()), lags, regressor).fit(training)
    scores = model.score(test)
    return {"predicted": model.predict(test), "r": scores.r, "r2": scores.r2, **scores.r2_by_space}


def updated(**sizes):
    *training, new, test = runs(5, **sizes)
    model = cal.Encoder(cal.Raw(), LAGS).fit(training).update(new)
    return {"predicted": model.predict(test), "alpha": model.alpha, "weights": model.weights()}


def decoded(regressor=None):
    *training, test = runs(5, samples=60, targets=30)
    model = cal.Encoder(cal.Raw(), cal.Lags(1, 1), regressor, cleaning=PLAIN).fit(training[1:])
    decoder = cal.Decoder(model, 20).fit(training[1:])
    found = {"channels": decoder.channels, "likelihood": decoder.identify(test).log_likelihood}
    if regressor is None:
        found["frames"] = cal.LinearGaussian(decoder).fit(training).reconstruct(test.response)
    return found


def backward():
    *training, test = runs(5, targets=12)[1:]
    decoder = cal.BackwardModel(lags=LAGS)
    crossed = decoder.cross_validate(training).r
    return {"crossed": crossed, "decoded": decoder.fit(training).predict(test)}


def classes():
    X, Y = arrays(120, 12, 3)
    labels, groups = Y > 0.3, np.arange(120) // 30
    return {
        "classes": cal.classify(X, Y.argmax(axis=1), groups=groups).probabilities,
        "labels": cal.HierarchicalDecoder().fit(X, labels, groups=groups).predict_proba(X[:9]),
    }


def statistics():
    *training, test = runs(4, kind="bold")
    encoder = cal.Encoder({"a": cal.Raw(), "b": cal.Raw()}, LAGS)
    model, crossed = encoder.fit(training), cal.cross_validate(encoder, training)
    other = cal.Encoder({"a": cal.Raw()}, LAGS).fit(training)
    repeats = arrays(40, 3)[1] + np.random.default_rng(1).standard_normal((4, 40, 5))
    return {
        "crossed": [crossed.r, crossed.r2],
        "p": [cal.permutation_test(*given).p for given in ((model, test), (crossed,))],
        "interval": cal.bootstrap(model, test).r_low,
        "compared": cal.compare(model, other, test).p,
        "unique": cal.partition_variance(encoder, training, test).unique["a"],
        "ceiling": cal.noise_ceiling(repeats).cc_max,
    }


def volterra_kernel():
    X, Y = arrays(200, 3)
    return {
        "second": cal.KernelRidgeCV("polynomial", degree=2, gamma="scale")
        .fit(X, Y[:, 0])
        .volterra_kernel(2)
    }


JOBS = {
    "ridge dual": lambda: on_arrays(cal.RidgeCV(), 60, 80, 4),
    "ridge primal": lambda: on_arrays(cal.RidgeCV(), 200, 60, 20),
    "ridge moments": lambda: on_arrays(cal.RidgeCV(), 600, 8),
    "ridge iterative": lambda: on_arrays(cal.RidgeCV(solver="iterative", tol=1e-6), 300, 20, 5),
    "ridge no intercept": lambda: on_arrays(cal.RidgeCV(fit_intercept=False, cv=3), 90, 8),
    "banded": lambda: on_arrays(cal.BandedRidgeCV(bands=[3, 9]), 120, 12, 4),
    "kernel exact": lambda: on_arrays(cal.KernelRidgeCV(gamma="scale"), 120, 4, 4),
    "kernel tanh": lambda: on_arrays(
        cal.KernelRidgeCV("tanh", fit_intercept=False, gamma="scale"), 80, 4
    ),
    "kernel direct": lambda: on_arrays(
        cal.KernelRidgeCV(n_centers=40, gamma="scale"), 400, 4, dtype="f4"
    ),
    "kernel iterative": lambda: on_arrays(
        cal.KernelRidgeCV(n_centers=40, solver="iterative", tol=1e-6, gamma="scale"), 400, 4
    ),
    "kernel polynomial": volterra_kernel,
    "boosted": lambda: on_arrays(cal.BoostedVolterra(max_rounds=2), 600, 4, 6),
    "encoder": on_runs,
    "encoder wide bold": lambda: on_runs(columns=120, kind="bold"),
    "encoder measured": lambda: on_runs(lags=None, samples=300),
    "encoder hrf": lambda: on_runs(lags=cal.HRF(), kind="bold"),
    "encoder banded": lambda: on_runs(spaces="ab", kind="bold"),
    "encoder kernel": lambda: on_runs(cal.KernelRidgeCV(gamma="scale"), kind="bold"),
    "encoder nystrom": lambda: on_runs(cal.KernelRidgeCV(n_centers=50, gamma="scale"), "ab"),
    "encoder boosted": lambda: on_runs(cal.BoostedVolterra(max_rounds=2), samples=300, kind="bold"),
    "encoder lasso": lambda: on_runs(Lasso(0.02), kind="bold"),
    "encoder neighbours": lambda: on_runs(KNeighborsRegressor()),
    "update": updated,
    "update wide": lambda: updated(columns=120, kind="bold"),
    "decoder": decoded,
    "decoder kernel": lambda: decoded(cal.KernelRidgeCV(gamma=0.1, alphas=[0.1])),
    "backward": backward,
    "classes": classes,
    "statistics": statistics,
}


def outputs(job):
    return {f"{job}: {name}": np.asarray(each, float) for name, each in JOBS[job]().items()}


if __name__ == "__main__":
    found = {name: each for job in JOBS for name, each in outputs(job).items()}
    np.savez_compressed(sys.argv[1] if sys.argv[1:] else RECORD, **found)
