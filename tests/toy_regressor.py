"""A regressor and a feature space as a user would write them, with only the public names."""

import os
from dataclasses import dataclass

import numpy as np

import calcarine as cal


@dataclass(frozen=True)
class Line(cal.Predictor):
    weights: np.ndarray
    level: np.ndarray
    processes: tuple

    def predict_rows(self, rows, device):
        return rows @ device.put(self.weights.T) + device.put(self.level)

    def coefficients(self):
        return self.weights


def products(design, run):
    X, Y = design.whole_run(run)
    return X.T @ X, X.T @ (Y - design.level), os.getpid()


@dataclass
class FixedRidge(cal.Regressor):
    alpha: float = 1.0

    def plan_design(self, task):
        n, p, v = task.shape.samples, task.shape.columns, task.shape.targets
        steps = [cal.Step("Summing products", 2 * n * p * (p + v))]
        return cal.Plan.of(task, "normal equations", steps, memory=8 * (n + p) * (p + v))

    def fit_design(self, design):
        steps = {str(run): (design, run) for run in range(len(design.recordings))}
        grams, crosses, processes = zip(
            *design.work.map("Summing products", products, steps), strict=True
        )
        gram = sum(map(np.asarray, grams)) + self.alpha * np.eye(design.shape[1])
        weights = np.linalg.solve(gram, sum(map(np.asarray, crosses))).T
        return cal.PredictorFit.of(design, Line(weights, design.level, processes))


@dataclass(frozen=True)
class Clipped(cal.FeatureSpace):
    """The stimulus, cut off at a `share` of the largest value in training."""

    share: float
    largest: float = np.inf

    def learn(self, stimuli):
        return Clipped(self.share, max(float(np.abs(each).max()) for each in stimuli))

    def __call__(self, stimulus, *, device="auto"):
        limit = self.share * self.largest
        return stimulus.map_blocks(
            lambda block: block.clip(-limit, limit), sample_shape=stimulus.shape[1:]
        )
