"""A simulated network of units whose connections are known. It shares no code with the GLM.

As a script: PoissonGLM is fitted to 100 units, and asked for the connections and for spike trains.
"""

import sys
from dataclasses import dataclass

import numpy as np
from harness import Report, parser, timed

import calcarine as cal

RATE, REACH = 200, 10
"""Bins a second, and the lags of the true filters."""


@dataclass
class Network:
    """Units of 5 to 15 Hz with stimulus filters, refractory periods, and sparse coupling."""

    baselines: np.ndarray
    tuning: np.ndarray
    """(lags, features, units)."""
    filters: np.ndarray
    """(source, lags, target), with each unit's history on the diagonal."""
    connected: np.ndarray

    @classmethod
    def drawn(cls, units: int, inputs: float = 5, seed: int = 0) -> "Network":
        """A unit has about so many `inputs`. Their peaks, of either sign, are 0.4 to 1."""
        generator, lags = np.random.default_rng(seed), np.arange(1.0, REACH + 1)
        connected = (generator.random((units, units)) < inputs / units) & ~np.eye(units, dtype=bool)
        peaks = generator.uniform(0.4, 1, connected.shape) * generator.choice(
            [-1, 1], connected.shape
        )
        scaled = lags[:, None] / generator.uniform(1, 3, (units, 1, units))
        filters = (peaks * connected)[:, None] * scaled * np.exp(1 - scaled)
        filters[range(units), :, range(units)] = -4 * np.exp(1 - lags) - 0.4 * np.exp(-lags / 5)
        tuning = generator.standard_normal((4, 5, units)) * 0.12
        return cls(
            np.log(generator.uniform(5, 15, units) / RATE) - 0.15, tuning, filters, connected
        )

    def run(self, seconds: float, seed: int, **labels: object) -> cal.Run:
        generator, length = np.random.default_rng([seed, 1]), round(seconds * RATE)
        stimulus = generator.standard_normal((length, self.tuning.shape[1]), np.float32)
        drive = np.tile(self.baselines, (length + REACH, 1))
        for lag, weights in enumerate(self.tuning):
            drive[lag : length + lag] += stimulus @ weights
        counts = np.zeros((length, len(self.baselines)), np.uint8)
        for time, drawn in enumerate(counts):
            drawn[:] = generator.poisson(np.exp(np.minimum(drive[time], 1)))
            for unit in drawn.nonzero()[0]:
                drive[time + 1 : time + 1 + REACH] += drawn[unit] * self.filters[unit]
        response = cal.Stream.from_array(counts, RATE, kind="counts")
        return cal.Run(cal.Stream.from_array(stimulus, RATE), response, labels)


def encoder(**settings: object) -> cal.Encoder:
    return cal.Encoder(cal.Raw(), cal.Lags(0, 3 / RATE), cal.PoissonGLM(**settings))


def intervals(counts: np.ndarray, longest: int = 200) -> np.ndarray:
    """(longest + 1, units): the share of each unit's intervals that are at most so many bins."""
    shares = []
    for train in np.asarray(counts).astype(int).T:
        gaps = np.diff(np.repeat(np.arange(len(train)), train)).clip(max=longest)
        shares.append(np.bincount(gaps, minlength=longest + 1).cumsum() / len(gaps))
    return np.transpose(shares)


def judge_couplings(report: Report, network: Network, coupling: cal.Coupling) -> None:
    from sklearn.metrics import roc_auc_score

    true, found, pairs = network.connected, coupling.found, np.isfinite(coupling.p)
    for name, score in (("statistic", coupling.statistic), ("strength", abs(coupling.strength))):
        auc = roc_auc_score(true[pairs], score[pairs])
        report.row(f"AUC of the {name}", f"{auc:.3f}", "0.95", auc >= 0.95)
    false, count = np.sum(found & ~true), max(found.sum(), 1)
    report.row("Connections found", f"{np.sum(found & true)} of {true.sum()}")
    figure = f"{false} of {found.sum()}, {false / count:.1%}"
    report.row("False discoveries", figure, "5%", false <= 0.05 * count)
    report.row(
        "Absent ones whose filter is zero", f"{np.mean(coupling.strength[pairs & ~true] == 0):.0%}"
    )
    report.row("Absent ones with p < 0.05", f"{np.mean(coupling.p[pairs & ~true] < 0.05):.1%}")


def judge_trains(report: Report, measured: np.ndarray, trains: dict[str, np.ndarray]) -> None:
    """The first of the `trains` is the model's, and the second the true network's."""
    errors = {
        name: (
            np.mean(np.abs(each.mean(axis=0) / measured.mean(axis=0) - 1)),
            np.mean(np.abs(intervals(each) - intervals(measured)).max(axis=0)),
        )
        for name, each in trains.items()
    }
    ours, least, *_ = map(np.array, errors.values())
    for at, (name, (rate, distance)) in enumerate(errors.items()):
        figure = f"rates off by {rate:.1%}, intervals' KS distance {distance:.3f}"
        report.row(name, figure, "1.25 times the network's" * (not at), all(ours <= 1.25 * least))


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args(argv)
    units, seconds = (10, 20) if options.quick else (100, 150)
    network = Network.drawn(units, seed=options.seed)
    *train, test = (network.run(seconds, 10 * options.seed + run) for run in range(5))
    report = Report(f"A simulated network: {units} units, {4 * seconds} s", options.quick)
    taken, model = timed(lambda: encoder(coupling=0.05).fit(train, device=options.device))
    report.row("Fitting", f"{taken:.1f} s")
    judge_couplings(report, network, cal.spike_filters(model).coupling)
    drawn = model.simulate(test, seed=0)
    trains = {
        "Simulated from the model": drawn,
        "The true network again": network.run(seconds, 10 * options.seed + 5).response,
        "Simulated without history or coupling": encoder().fit(train).simulate(test, seed=0),
    }
    judge_trains(report, np.asarray(test.response), {k: np.asarray(v) for k, v in trains.items()})
    report.row("Units that ran away", str(len(drawn.runaway)))
    for history in (True, False):
        found = cal.time_rescaling(model, test, history=history)
        report.row(f"Fail time rescaling, history={history}", str(np.sum(found.q <= 0.05)))
    return report.status


if __name__ == "__main__":
    sys.exit(main())
