"""Error rates and power of the three tests, on simulated data that break their usual assumptions.

Each design makes three independent series of one kind: a response and two predictions. As they are,
every finding is false. For power and coverage, the response gets a share of the predictions.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from harness import Report, parser
from scipy import signal, stats
from statistics_speed import AR6, AR9, WHITE, Series, rates, spikes

import calcarine as cal

HAEMODYNAMIC = stats.gamma.pdf(np.arange(12) * 2, 6)


@dataclass
class Design:
    """`orders` says which of the distinct samples each run shows. Without it, none is repeated.

    Responses of the `kind` "counts" keep their drift and share a baseline; "bold" has neither.
    """

    name: str
    lengths: list[int]
    response: Series
    prediction: Series | None = None
    kind: str = "counts"
    orders: list[np.ndarray] = field(default_factory=list)
    lagged: bool = False
    noise: Series = WHITE
    effect: float = 0.15

    def _runs(self, series: Series, rng: np.random.Generator, width: int) -> list[np.ndarray]:
        if not self.orders:
            return [series(rng, n, width) for n in self.lengths]
        locked = series(rng, max(map(max, self.orders)) + 1, width)
        kernel = HAEMODYNAMIC / np.linalg.norm(HAEMODYNAMIC) if self.lagged else [1]
        return [signal.lfilter(kernel, [1], locked[order], axis=0) for order in self.orders]

    def draw(self, rng: np.random.Generator, width: int) -> list[list[np.ndarray]]:
        """The response and two predictions, each by run."""
        y = self._runs(self.response, rng, width)
        if self.orders:
            y = [each + self.noise(rng, *each.shape) for each in y]
        return [y, *(self._runs(self.prediction or self.response, rng, width) for _ in range(2))]

    def runs(self, responses: list[np.ndarray]) -> list[cal.Run]:
        rng = np.random.default_rng(0)
        if self.orders:
            frames = rng.standard_normal((max(map(max, self.orders)) + 1, 40))
            shown = [frames[order] for order in self.orders]
        else:
            shown = [np.zeros(len(each)) for each in responses]
        return [
            cal.Run(cal.Stream.from_array(x, 0.5), cal.Stream.from_array(y, 0.5, kind=self.kind))
            for x, y in zip(shown, responses, strict=True)
        ]


def rare(chance: float, kernel: object = (1,), sign: int = 1) -> Series:
    return lambda rng, n, width: signal.lfilter(
        sign * np.asarray(kernel, float), [1], rng.random((n, width)) < chance, axis=0
    )


def louder(series: Series, period: int, on: int, gain: float) -> Series:
    return lambda rng, n, width: (
        series(rng, n, width) * np.where(np.arange(n) % period < on, gain, 1)[:, None]
    )


def offset(series: Series, size: float) -> Series:
    return lambda rng, n, width: series(rng, n, width) + size * rng.standard_normal(width)


def walk(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    return np.cumsum(rng.standard_normal((n, width)), axis=0)


def longest_walks(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    return (walk if n >= 300 else WHITE)(rng, n, width)


def added(first: Series, second: Series, share: float) -> Series:
    return lambda rng, n, width: first(rng, n, width) + share * second(rng, n, width)


def designs() -> list[Design]:
    rng, clip = np.random.default_rng(0), np.arange(150)

    def shuffled(clips: int, length: int, runs: int) -> list[np.ndarray]:
        frames = np.arange(clips * length).reshape(clips, length)
        return [rng.permutation(frames).ravel() for _ in range(runs)]

    decay = np.exp(-np.arange(30) / 6)
    return [
        Design("ordinary: trials, 1 x 100", [100], WHITE, effect=0.25),
        Design("ordinary: AR(1) 0.6, 2 x 270", [270] * 2, AR6),
        Design("ordinary: fMRI, 3 x 121", [121] * 3, AR6, AR9, "bold", effect=0.3),
        Design("ordinary: AR(1) 0.9, 1 x 3,600", [3600], AR9),
        Design("ordinary: spikes, 1 x 2,000", [2000], spikes, rates, effect=0.008),
        Design("ordinary: 30 trials of 20", [20] * 30, AR6),
        Design("short and smooth: AR(1) 0.9, 1 x 300", [300], AR9, effect=0.5),
        Design("a clip shown 10 times", [], WHITE, kind="bold", orders=[clip] * 10, effect=0.25),
        Design("a smooth clip shown twice", [], AR6, orders=[clip] * 2, noise=AR6, effect=0.3),
        Design("a clip 8 times in a run", [], AR6, orders=[np.tile(clip, 8)], effect=0.3),
        Design("10 clips in 6 orders", [], AR6, orders=shuffled(10, 20, 6), effect=0.3),
        Design("100 images in 8 orders", [], WHITE, orders=shuffled(100, 1, 8), effect=0.3),
        Design(
            "the same through lags", [], WHITE, orders=shuffled(100, 1, 8), lagged=True, effect=0.3
        ),
        Design(
            "a repeated clip beside others", [], AR6, orders=[clip] * 8 + [150 + np.arange(450)]
        ),
        Design("sparse: 0.2 meetings expected", [2000], rare(0.01), effect=1),
        Design("sparse: 2 meetings expected", [1000] * 2, rare(0.05), rare(0.02), effect=0.5),
        Design("sparse, events suppress", [2000], rare(0.05), rare(0.03, sign=-1), effect=0.5),
        Design(
            "sparse, events of either sign",
            [2000],
            rare(0.015),
            added(rare(0.005), rare(0.005), -1),
            effect=0.5,
        ),
        Design("sparse and slow", [3000], rare(0.003, decay), effect=0.5),
        Design("5 times as loud for a tenth", [600], louder(WHITE, 40, 4, 5), effect=0.3),
        Design("twice as loud for a quarter", [300] * 2, louder(WHITE, 20, 5, 2)),
        Design("smooth, 3 times as loud in blocks", [400] * 2, louder(AR9, 200, 40, 3), effect=0.5),
        Design("own offsets, 2 runs", [200] * 2, offset(WHITE, 1), effect=0.3),
        Design("own offsets, 3 runs", [80] * 3, offset(WHITE, 1), effect=0.3),
        Design("small own offsets, 4 runs", [200] * 4, offset(WHITE, 0.3)),
        Design("own offsets, 12 runs", [80] * 12, offset(WHITE, 1), effect=0.3),
        Design("a random walk, 1 x 1,000", [1000], walk, effect=1),
        Design("the same, less its drift", [1000], walk, kind="bold"),
        Design("a walk under noise, 1 x 1,000", [1000], added(WHITE, walk, 0.05), effect=0.3),
        Design("one walk among 4 runs", [250, 250, 250, 300], longest_walks, effect=1),
        Design("random walks, 3 x 300", [300] * 3, walk, effect=1),
    ]


def three_tests(a: list[np.ndarray], b: list[np.ndarray], runs: list[cal.Run]) -> list[float]:
    """How often each finds something."""
    limits = cal.bootstrap(a, runs)
    found = [
        cal.permutation_test(a, runs).p < 0.05,
        (limits.r_low > 0) | (limits.r_high < 0),
        cal.compare(a, b, runs).p < 0.05,
        cal.compare(a, b, runs, metric="r2").p < 0.05,
    ]
    return [float(np.mean(each)) for each in found]


def error_rates(report: Report, width: int, chosen: Callable[[str], bool]) -> None:
    print("Permutation test, interval of r, compare in r and in R²: false findings (power)")
    for seed, design in enumerate(designs()):
        if chosen(design.name):
            y, a, b = design.draw(np.random.default_rng(seed), width)
            false = three_tests(a, b, design.runs(y))
            mixed = [noise + design.effect * own for noise, own in zip(y, a, strict=True)]
            power = three_tests(a, b, design.runs(mixed))
            figure = ", ".join(f"{f:.1%} ({p:.0%})" for f, p in zip(false, power, strict=True))
            report.row(design.name, figure, "at most 7%", max(false) <= 0.07)


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--channels", type=int, default=10_000)
    arguments.add_argument("--only", default="", help="designs whose names contain this")
    options = arguments.parse_args(argv)
    report = Report("Error rates, simulated data", options.quick)
    error_rates(report, 10 if options.quick else options.channels, lambda n: options.only in n)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
