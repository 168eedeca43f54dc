"""Poisson regressions by scikit-learn, glum and nemos. It runs in their environment, not ours.

Each minimises Σ (μ − y log μ) + Σ penalty · w² / 2 for every column of Y, and gives (units,
1 + columns) with the intercepts first. `call` runs one of the functions here in another Python.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def scikit_learn(X: Any, Y: Any, alpha: float, **settings: Any) -> Any:
    from sklearn.linear_model import PoissonRegressor

    return _one_by_one(PoissonRegressor(alpha=alpha / len(X), max_iter=1000, **settings), X, Y)


def glum(X: Any, Y: Any, alpha: float, **settings: Any) -> Any:
    from glum import GeneralizedLinearRegressor

    settings |= {"family": "poisson", "alpha": alpha / len(X), "l1_ratio": 0, "max_iter": 1000}
    return _one_by_one(GeneralizedLinearRegressor(**settings), X, Y)


def _one_by_one(model: Any, X: Any, Y: Any) -> Any:
    return np.array([np.r_[model.fit(X, y).intercept_, model.coef_] for y in Y.T.copy()])


def nemos(X: Any, Y: Any, alpha: Any, solver: str = "LBFGS", tol: float = 1e-8) -> Any:
    """`alpha` may also be (columns, units)."""
    import jax
    from nemos.glm import PopulationGLM

    jax.config.update("jax_enable_x64", bool(X.dtype == np.float64))
    model = PopulationGLM(
        regularizer="Ridge",
        regularizer_strength=alpha / len(X),
        solver_name=solver,
        solver_kwargs={"tol": tol, "maxiter": 2000},
    ).fit(X, Y)
    return np.column_stack([model.intercept_, np.asarray(model.coef_).T])


def call(python: str, jobs: list[tuple[str, tuple[Any, ...], dict[str, Any]]]) -> list[Any]:
    """Wall seconds, processor seconds and the result of each (function, arguments, settings)."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "jobs").write_bytes(pickle.dumps(jobs))
        subprocess.run([python, __file__, path], check=True, env=os.environ | ONE_THREAD)
        return pickle.loads(path.read_bytes())


def _serve(path: Path) -> None:
    warnings.simplefilter("ignore")
    found, warm = [], set()
    for name, (X, Y, alpha), settings in pickle.loads(path.read_bytes()):
        if name not in warm:  # imports are not timed
            globals()[name](X[:500, :2], Y[:500] + 1, 1.0, **settings)
            warm.add(name)
        wall, processor = time.perf_counter(), time.process_time()
        weights = globals()[name](X, Y, alpha, **settings)
        found.append((time.perf_counter() - wall, time.process_time() - processor, weights))
    path.write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
