"""Held-out bits per spike of PoissonGLM on real recordings, beside nemos and a shuffled control.

    python benchmarks/glm_real.py [--peers PYTHON] [--only place auditory]

- place: 31 hippocampal units on a linear track (through nelpy), in 40 ms bins. The 15 minutes are
  cut into ten runs, of which the third, sixth and ninth are scored.
- auditory: single trials of 73 units (Harper et al. 2016), with auditory.py's bins and sounds.

nemos gets the same bases. Its penalty is chosen from six decades on three folds of the training
runs, both as one for all units and for each unit. With history it fits one unit at a time, at that
unit's penalty and our weak one on the history, and so only some, evenly spaced.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import auditory
import glm_peers
import numpy as np
from harness import Report, parser
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

import calcarine as cal

FOLDS, HISTORY_PENALTY = 3, 0.1


@dataclass
class Recording:
    """`alphas`, `tolerance` and `every` are for nemos.

    `repeats` consecutive runs show the same stimulus.
    """

    train: list[cal.Run]
    test: list[cal.Run]
    space: Any
    lags: Any
    history: float
    alphas: np.ndarray
    tolerance: float
    repeats: int
    every: int

    def encoder(self, **settings: Any) -> cal.Encoder:
        return cal.Encoder(self.space, self.lags, cal.PoissonGLM(**settings))


def place_cells(folder: Path) -> Recording:
    rate, length = 25, 2250
    with np.load(folder / "place_cells_nelpy" / "linear_track.npz") as data:
        edges = data["position_time"][0] + np.arange(10 * length + 1) / rate
        x = np.interp(edges[:-1] + 0.5 / rate, data["position_time"], data["position_xy"][:, 0])
        bins = [edges, np.arange(32) - 0.5]
        counts = np.histogram2d(data["spike_time"], data["spike_unit"], bins)[0].astype(np.uint8)
    signal = np.column_stack([x, np.gradient(gaussian_filter1d(x, 0.25 * rate)) * rate])
    runs = [
        cal.Run(cal.Stream.from_array(x, rate), cal.Stream.from_array(y, rate, kind="counts"))
        for x, y in zip(np.split(signal, 10), np.split(counts, 10), strict=True)
    ]
    space = cal.Basis("spline", (16, 5), span=[None, (-100, 100)])  # place by velocity, in pixels
    train = [run for at, run in enumerate(runs) if at % 3 != 2]
    return Recording(
        train, runs[2::3], space, cal.Lags(0, 0), 0.4, np.logspace(-3, 2, 6), 1e-6, 1, 3
    )


def auditory_units(folder: Path) -> Recording:
    counts, rate = auditory.read_counts(folder / auditory.FOLDER), auditory.RATE
    sounds = [cal.read_audio(folder / auditory.FOLDER / f"sound{at:02}.wav") for at in range(20)]
    spectra = np.array([np.asarray(auditory.FEATURES(each))[: counts.shape[2]] for each in sounds])
    fitted = [sound for sound in range(20) if sound not in auditory.TEST]
    spectra = (spectra - spectra[fitted].mean(axis=(0, 1))) / spectra[fitted].std(axis=(0, 1))
    valid = np.arange(spectra.shape[1]) >= auditory.ONSET * rate

    def trials(chosen: Any) -> list[cal.Run]:
        shown = {sound: cal.Stream.from_array(spectra[sound], rate) for sound in chosen}
        return [
            cal.Run(
                stimulus, cal.Stream.from_array(y[: len(valid)], rate, kind="counts"), valid=valid
            )
            for sound, stimulus in shown.items()
            for y in counts[sound]
        ]

    lags, alphas = cal.LagBasis(0, 0.1, n=6), np.logspace(1, 6, 6)
    return Recording(
        trials(fitted), trials(auditory.TEST), cal.Raw(), lags, 0.1, alphas, 1e-4, 20, 15
    )


def convolved(values: Any, basis: np.ndarray) -> np.ndarray:
    """(samples, bases x columns), for a basis over the lags from 0."""
    return np.hstack([lfilter(each, 1, np.asarray(values, float), axis=0) for each in basis.T])


def shuffled(runs: list[cal.Run]) -> list[cal.Run]:
    """With the bins of all runs dealt out at random."""
    counts = np.random.default_rng(0).permutation(np.vstack([run.response for run in runs]))
    return [
        cal.Run(run.stimulus, cal.Stream.from_array(y, run.response.rate), valid=run.valid)
        for run, y in zip(runs, np.split(counts, len(runs)), strict=True)
    ]


class Nemos:
    """Its predictions of the test runs. `model` lends only its bases."""

    def __init__(self, python: str, data: Recording, model: cal.Model) -> None:
        self.python, self.data, self.model = python, data, model
        space = data.space.learn([run.stimulus for run in data.train])
        self.bases = model.solution.feedback.history_basis
        over_lags = data.lags.basis(data.train[0].response.rate)
        over_lags = np.ones((1, 1)) if over_lags is None else over_lags
        self.train, self.test = (
            [
                convolved(space(run.stimulus), over_lags).astype("f4")
                for run in runs[:: data.repeats]
            ]
            for runs in (data.train, data.test)
        )
        self.valid = slice(None) if data.train[0].valid is None else data.train[0].valid
        self.counts = np.array([np.asarray(run.response)[self.valid] for run in data.train], "f4")

    def _fit(self, problems: list[tuple[Any, Any, Any]]) -> list[np.ndarray]:
        jobs = [("nemos", each, {"tol": self.data.tolerance}) for each in problems]
        return [weights for _, _, weights in glm_peers.call(self.python, jobs)]

    def from_stimulus(self) -> dict[str, list[np.ndarray]]:
        """The mean over repeats has the same optimum as the single trials, and is quicker."""
        data, X = self.data, np.array([each[self.valid] for each in self.train])
        Y = self.counts.reshape(len(X), data.repeats, *self.counts.shape[1:]).mean(axis=1)
        held = [np.arange(len(X)) % FOLDS == fold for fold in range(FOLDS)]
        spiking = Y.any(axis=(0, 1))

        def problem(runs: Any, alpha: float) -> tuple[Any, Any, Any]:
            y = np.vstack(Y[runs])
            y[0] += 0.5 * ~y.any(axis=0)  # nemos refuses a silent unit
            return np.vstack(X[runs]), y, alpha / data.repeats

        taken = [*(~each for each in held), slice(None)]
        found = self._fit([problem(runs, alpha) for alpha in data.alphas for runs in taken])
        found = np.reshape(found, (len(data.alphas), FOLDS + 1, *found[0].shape))
        losses = np.zeros((len(data.alphas), Y.shape[2]))
        for at, fold in np.ndindex(len(data.alphas), FOLDS):
            drive = _drive(np.vstack(X[held[fold]]), found[at, fold])
            losses[at] += np.sum(np.exp(drive) - np.vstack(Y[held[fold]]) * drive, axis=0)
        places, shared = losses.argmin(axis=0), losses[:, spiking].sum(axis=1).argmin()
        self.alphas = data.alphas[places]
        chosen = {
            f"one penalty ({data.alphas[shared]:g})": found[shared, -1],
            "a penalty for each unit": found[places, -1, range(len(places))],
        }
        return {
            name: [np.exp(_drive(x, weights)) for x in self.test for _ in range(data.repeats)]
            for name, weights in chosen.items()
        }

    def with_history(self) -> list[np.ndarray]:
        data, basis = self.data, np.pad(self.bases, ((1, 0), (0, 0)))
        predicted = [np.full(run.response.shape, np.nan) for run in data.test]

        def rows(features: list[np.ndarray], runs: list[cal.Run], unit: int) -> list[np.ndarray]:
            pasts = (convolved(np.asarray(run.response)[:, [unit]], basis) for run in runs)
            return [
                np.hstack([features[at // data.repeats], past], dtype="f4")
                for at, past in enumerate(pasts)
            ]

        units = [u for u in range(0, len(self.alphas), data.every) if u not in self.model.unfitted]
        for batch in np.array_split(units, len(units) if data.repeats > 1 else 1):
            problems = []
            for unit in batch:
                X = np.vstack([each[self.valid] for each in rows(self.train, data.train, unit)])
                alpha = np.full((X.shape[1], 1), self.alphas[unit])
                alpha[-basis.shape[1] :] = HISTORY_PENALTY
                problems.append((X, self.counts[..., unit].reshape(-1, 1), alpha))
            for unit, weights in zip(batch, self._fit(problems), strict=True):
                for values, x in zip(predicted, rows(self.test, data.test, unit), strict=True):
                    values[:, [unit]] = np.exp(_drive(x, weights))
        return predicted


def _drive(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (X @ weights[:, 1:].T.astype(float) + weights[:, 0]).clip(-60, 30)


def summary(bits: np.ndarray, spikes: np.ndarray) -> str:
    kept = np.isfinite(bits)
    pooled = np.average(bits[kept], weights=spikes[kept])
    return f"{pooled:.3f} over all spikes, median unit {np.median(bits[kept]):.3f} ({kept.sum()})"


def measure(report: Report, data: Recording, options: Any) -> None:
    spikes = sum(
        np.asarray(r.response)[slice(None) if r.valid is None else r.valid].sum(axis=0)
        for r in data.test
    )

    def fitted(runs: list[cal.Run], title: str, **settings: Any) -> cal.Model:
        model = data.encoder(history=data.history, **settings).fit(runs, device=options.device)
        scores = model.score(data.test)
        if "coupling" not in settings:
            report.row(f"{title}, stimulus alone", summary(scores.stimulus_bits_per_spike, spikes))
        report.row(f"{title}, with history", summary(scores.bits_per_spike, spikes))
        return model

    model = fitted(data.train, "PoissonGLM")
    fitted(shuffled(data.train), "Shuffled")
    if data.repeats == 1:  # these units were recorded together
        fitted(data.train, "Coupled", coupling=data.history)
    if not options.peers:
        return
    nemos = Nemos(options.peers, data, model)
    for name, alone in (nemos.from_stimulus() | {"with history": None}).items():
        predicted, history = alone or nemos.with_history(), alone is None
        found = cal.compare(model, predicted, data.test, metric="bits_per_spike", history=history)
        report.row(f"nemos, {name}", summary(found.b + 0 * found.a, spikes))
        report.row("  ours on those units", summary(found.a + 0 * found.b, spikes))
        report.row(
            "  ours less theirs, mean unit", str(found.mean), "no lower", found.mean.high > 0
        )


def main(argv: list[str] | None = None) -> int:
    readers, arguments = {"place": place_cells, "auditory": auditory_units}, parser(__doc__)
    arguments.add_argument("--data", default=os.environ.get("CALCARINE_DATA"))
    arguments.add_argument("--peers", help="a Python that has nemos")
    arguments.add_argument("--only", nargs="+", choices=list(readers), default=list(readers))
    options = arguments.parse_args(argv)
    if not options.data:
        print("Skipped: --data or CALCARINE_DATA must name the folder of recordings")
        return 0
    report = Report("Held-out bits per spike", options.quick)
    for name in ["place"] if options.quick else options.only:
        report.row(name, "")
        measure(report, readers[name](Path(options.data)), options)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
