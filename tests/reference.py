"""Plain float64 ridge, written for clarity, that the fast solvers are checked against."""

import numpy as np


def ridge(X, Y, alpha, baselines=None):
    """Weights, and the baselines' coefficients, with the baselines unpenalised."""
    X, Y = np.asarray(X, float), np.asarray(Y, float)
    B = np.ones((len(X), 1)) if baselines is None else baselines
    Xc, Yc = (A - B @ np.linalg.lstsq(B, A)[0] for A in (X, Y))
    U, s, Vt = np.linalg.svd(Xc, full_matrices=False)
    W = Vt.T @ ((s / (s**2 + alpha))[:, None] * (U.T @ Yc))
    return W, np.linalg.lstsq(B, Y - X @ W)[0]


def held_out_losses(X, Y, alphas, splits, intercept=True):
    """(alphas, targets), by refitting for every fold and penalty."""
    B = np.ones((len(X), int(intercept)))
    losses = np.zeros((len(alphas), Y.shape[1]))
    for index, alpha in enumerate(alphas):
        for train, test in splits:
            W, b = ridge(X[train], Y[train], alpha, B[train])
            losses[index] += ((Y[test] - X[test] @ W - B[test] @ b) ** 2).sum(axis=0)
    return losses


def predict(X, Y, alphas, X_new, intercept=True):
    """Predictions with one penalty a target."""
    predicted = np.empty((len(X_new), Y.shape[1]))
    for alpha in np.unique(alphas):
        W, b = ridge(X, Y[:, alphas == alpha], alpha, np.ones((len(X), int(intercept))))
        predicted[:, alphas == alpha] = X_new @ W + b.sum(axis=0)
    return predicted


def group_splits(groups):
    return [(groups != group, groups == group) for group in np.unique(groups)]


def lagged(features, lags, rest):
    """(samples, lags x features), with `rest` outside the run."""
    padded = np.vstack([np.asarray(features, float), np.broadcast_to(rest, features.shape[1:])])
    times = np.arange(len(features))[:, None] - np.asarray(lags)
    times[(times < 0) | (times >= len(features))] = -1
    return padded[times].reshape(len(features), -1)


def simulate(n, p, v, seed=0, dtype=np.float64, noise=1.0):
    """Correlated features, and targets whose signal runs from none to strong."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p)) / np.sqrt(np.arange(1, p + 1))
    X[1:] += 0.6 * X[:-1]
    Y = X @ rng.standard_normal((p, v)) * np.linspace(0, 1, v) + noise * rng.standard_normal((n, v))
    return X.astype(dtype), (Y + 3).astype(dtype)


def correlation(a, b):
    a, b = (np.asarray(m, float) - np.mean(m, axis=0) for m in (a, b))
    return (a * b).sum(axis=0) / np.sqrt((a * a).sum(axis=0) * (b * b).sum(axis=0))
