"""HierarchicalDecoder: logistic regression along a graph of categories, on arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, MultiOutputMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from decoding.categories.auc import area_under_curve
from decoding.categories.hierarchical.fit import fit_hierarchy
from encoding.features.categories.taxonomy import Taxonomy
from encoding.holdout.folds import contiguous_blocks, dealt_groups
from encoding.solvers.arrays import band_matrices, checked_array
from streams.compute.devices import HOST, Device, like, to_host
from streams.compute.memory import memory_budget, on_budget
from streams.compute.spool import spooled
from streams.errors import InputError
from streams.matrices import Matrix


class HierarchicalDecoder(MultiOutputMixin, BaseEstimator):  # type: ignore[misc]
    """The probability of each category, which never exceeds that of any of its parents.

    Each category has a logistic regression on the samples in which all its parents are present,
    which minimises the summed log loss + α‖w‖²/2, so that α is scikit-learn's 1/C. A category's
    probability is the product of these conditionals over itself and its ancestors.

    Parameters
    ----------
    parents : mapping or Taxonomy
        From a column of the labels to its parent columns. By default no category has a parent.
    alphas : sequence of float
        The penalties among which each category chooses, by its log loss on held-out samples. By
        default they follow the responses' scale. A single one is used without a search.
    device, memory
        Where it runs, such as "cpu" or "cuda:1", and the most to use on the host and on a card.

    Attributes
    ----------
    coef_, intercept_ : (categories, columns) and (categories,), of the conditional logits.
    alpha_ : Each category's penalty, or NaN where it needs no regression.
    unfitted_ : Why, for those columns: "never occurs" (probability 0), "always occurs" (1), or
        "always occurs with its parents".
    """

    def __init__(
        self,
        parents: Mapping[int, int | Sequence[int]] | Taxonomy | None = None,
        *,
        alphas: ArrayLike | None = None,
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> None:
        self.parents, self.alphas, self.device, self.memory = parents, alphas, device, memory

    @spooled
    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Fit (samples, columns) responses to (samples, categories) labels of 0 and 1.

        A label implies its ancestors, whether or not they are marked. Whole `groups`, such as
        runs, are held out in up to five folds. Without them, contiguous blocks are.
        """
        responses = self._responses(X, reset=True)
        labels = _checked_labels(y, len(responses))
        taxonomy, alphas = self._taxonomy(labels.shape[1]), _checked_alphas(self.alphas)
        if groups is None:
            folds = contiguous_blocks(len(labels))
        elif (groups := to_host(groups)).shape[:1] == (len(labels),):
            folds = dealt_groups(groups)
        else:
            raise InputError(f"X has {len(labels)} samples, but `groups` is {groups.shape}")
        device, budget = on_budget(self.device, self.memory, X), memory_budget(self.memory, HOST)
        self.fit_ = found = fit_hierarchy(
            responses, labels, taxonomy, folds, alphas, device, budget
        )
        self.coef_, self.intercept_ = found.weights, found.intercepts - found.weights @ found.mean
        self.alpha_, self.unfitted_ = found.alphas, found.unfitted
        return self

    def predict_proba(self, X: Any) -> Any:
        """(samples, categories). A CuPy array or a tensor gives one of its own kind."""
        return like(X, self._probabilities(X))

    def predict(self, X: Any) -> Any:
        """1 where a category is more likely present than not, and otherwise 0."""
        return like(X, (self._probabilities(X) > 0.5).astype(int))

    def _probabilities(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        device = on_budget(self.device, self.memory, X)
        return self.fit_.probabilities(self.fit_.logits(self._responses(X, reset=False), device))

    def auc(self, X: Any, y: Any) -> NDArray[np.float64]:
        """The area under each category's ROC curve. NaN if it is never, or always, present."""
        probabilities = self._probabilities(X)
        labels = self.fit_.taxonomy.complete(_checked_labels(y, len(probabilities)))
        return area_under_curve(probabilities, labels)

    def score(self, X: Any, y: Any) -> float:
        """The mean AUC of the categories that have one."""
        areas = self.auc(X, y)
        return float(np.nanmean(areas)) if np.isfinite(areas).any() else np.nan

    def _responses(self, X: Any, reset: bool) -> Matrix:
        values = checked_array(X, "X", estimator=self)
        validate_data(
            self, X if hasattr(X, "columns") else values, reset=reset, skip_check_array=True
        )
        return band_matrices(values, None)[0]

    def _taxonomy(self, count: int) -> Taxonomy:
        if isinstance(self.parents, Taxonomy):
            if len(self.parents) != count:
                raise InputError(
                    f"the labels have {count} columns, but the taxonomy {len(self.parents)}"
                )
            return self.parents
        if not isinstance(self.parents, Mapping | None):
            raise InputError("`parents` must map each column to its parents, as in {2: [0, 1]}")
        parents: Any = self.parents or {}
        return Taxonomy([f"column {at}" for at in range(count)], parents)


def _checked_alphas(alphas: ArrayLike | None) -> NDArray[np.float64] | None:
    if alphas is None:
        return None
    values = np.atleast_1d(np.asarray(to_host(alphas), np.float64))
    if values.ndim > 1 or not len(values) or not (np.isfinite(values) & (values > 0)).all():
        raise InputError(f"`alphas` must list penalties above zero, not {alphas!r}")
    return values


def _checked_labels(y: Any, count: int) -> NDArray[np.bool_]:
    if y is None:
        raise InputError("HierarchicalDecoder requires y to be passed, but the target y is None")
    values = y.toarray() if hasattr(y, "toarray") else to_host(y)
    if values.dtype.kind in "UST":
        raise InputError("the labels must be 0 or 1, with a column for each category, not names")
    values = check_array(values, ensure_2d=False, ensure_all_finite=False, input_name="y")
    if len(values) != count:
        raise InputError(f"X has {count} samples, but the labels have {len(values)}")
    values = values.reshape(count, -1)
    if len(places := np.argwhere((values != 0) & (values != 1))):
        sample, column = places[0]
        raise InputError(
            f"the labels must be 0 or 1, with a column for each category, but column {column} is "
            f"{values[sample, column]} in sample {sample}"
        )
    return np.asarray(values, bool)
