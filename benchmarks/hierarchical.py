"""HierarchicalDecoder against a loop over scikit-learn's LogisticRegression, on simulated BOLD.

Only a sample of the loop is timed. Categories are sorted into strata by the size of their
conditional subset, some of each that have held-out cases are drawn at random, and each stratum's
time is scaled up by its total size. Our time always includes the penalty search. The loop is handed
our penalties and fits each category once, unless --search makes it search the same five folds.
"""

import sys
import time

import numpy as np
from harness import Report, parser
from hierarchical_simulation import RUN, simulate
from scipy.special import log_expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import calcarine as cal
from decoding.categories.hierarchical.search import PENALTIES
from encoding.holdout.folds import dealt_groups

# Each stratum's largest subset, as a share of the samples, and the categories that it gives to
# the loop of single fits and to the loop with a search.
STRATA = ((0.015, 12, 5), (0.05, 12, 5), (0.15, 12, 4), (0.35, 8, 2), (0.7, 4, 1), (1, 5, 1))
# We go on down the path for as long as the loss falls, which is at least this far here.
SEARCHED = PENALTIES[:8]
# Two solvers that stop near one optimum order a few samples differently.
SOLVER_ROUNDING = 0.001


def logistic(alpha):
    return LogisticRegression(C=1 / alpha, max_iter=1000, warm_start=True)


def searched_penalty(X, y, folds, alphas):
    """As LogisticRegressionCV does, each fit starts from that at the penalty before."""
    losses = np.zeros(len(alphas))
    for held in folds:
        if held.any() and len(np.unique(y[~held])) == 2:
            model, training, testing = logistic(1), X[~held], X[held]
            for at, alpha in enumerate(alphas):
                logits = (
                    model.set_params(C=1 / alpha).fit(training, y[~held]).decision_function(testing)
                )
                losses[at] -= log_expit(np.where(y[held], logits, -logits)).sum()
    return alphas[losses.argmin()]


def main(argv=None):
    arguments = parser(__doc__)
    arguments.add_argument("--search", action="store_true", help="the loop chooses its penalties")
    arguments.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = arguments.parse_args(argv)
    clock = time.process_time if options.cpu_time else time.perf_counter
    sizes = (60, 40, 1800, 600) if options.quick else (1705, 5000, 7200, 1800)
    taxonomy, (X, Y), (X_test, Y_test) = simulate(*sizes)
    title = f"{sizes[0]:,} categories, {sizes[1]:,} voxels x 3 lags x {sizes[2]:,} samples"
    report, runs = Report(f"{title}, simulated", options.quick), np.arange(len(X)) // RUN

    decoder = cal.HierarchicalDecoder(taxonomy.parents, device=options.device)
    started = clock()
    decoder.fit(X, Y, groups=runs)
    seconds = clock() - started
    report.row("HierarchicalDecoder, with its penalty search", f"{seconds:.1f} s")
    auc = decoder.auc(X_test, Y_test)
    scored = f"{np.isfinite(auc).sum():,} categories"
    report.row(f"mean held-out AUC of {scored}", f"{np.nanmean(auc):.3f}")
    shifted = decoder.score(X_test, np.roll(Y_test, len(Y_test) // 2, axis=0))
    report.row("the same with the labels shifted in time", f"{shifted:.3f}")

    def subset(labels, column):
        return labels[:, list(taxonomy.parents[column])].all(axis=1)

    def fit_one(column):
        rows = subset(Y, column)
        X_own, y, alpha = X if rows.all() else X[rows], Y[rows, column], decoder.alpha_[column]
        if options.search:
            alpha = searched_penalty(X_own, y, folds[:, rows], alphas)
        return logistic(alpha).fit(X_own, y)

    folds, alphas = dealt_groups(runs).test, SEARCHED * X.var(axis=0).sum()
    fitted = np.flatnonzero(np.isfinite(decoder.alpha_))
    size = np.array([subset(Y, column).sum() for column in range(len(taxonomy))])
    stratum = np.searchsorted([share for share, *_ in STRATA], size[fitted] / len(X))
    testable = [len(np.unique(Y_test[subset(Y_test, c), c])) == 2 for c in fitted]
    rng = np.random.default_rng(0)
    total, areas = 0.0, []
    for index, (_, *counts) in enumerate(STRATA):
        drawn = rng.permutation(fitted[(stratum == index) & testable])[: counts[options.search]]
        started = clock()
        models = [fit_one(column) for column in drawn]
        total += (
            (clock() - started) * size[fitted[stratum == index]].sum() / max(size[drawn].sum(), 1)
        )
        for column, model in zip(drawn, models, strict=True):
            rows, both = subset(Y_test, column), (decoder.coef_[column], model.coef_[0])
            areas.append([roc_auc_score(Y_test[rows, column], X_test[rows] @ w) for w in both])
    ratio, (ours, theirs) = total / seconds, np.mean(areas, axis=0)
    name = "with the same search" if options.search else "given our penalties"
    report.row(
        f"loop {name}, from {len(areas)} of {len(fitted):,} fits",
        f"{total:,.0f} s, {ratio:.1f} times ours",
        "at least 10",
        ratio >= 10,
    )
    report.row(
        "their AUC given the parents, ours and the loop's",
        f"{ours:.4f}, {theirs:.4f}",
        f"no lower, to {SOLVER_ROUNDING}",
        ours >= theirs - SOLVER_ROUNDING,
    )
    return report.status


if __name__ == "__main__":
    sys.exit(main())
