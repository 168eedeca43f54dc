"""A simulation at the size of Nishimoto et al. 2011: identification, and reconstruction.

Movies and brain are simulated (see reconstruction_brain.py), so the figures compare methods, and
say nothing of real brains. Seeds below 100 served to choose the default method.
"""

import sys
import tempfile
from dataclasses import dataclass

import numpy as np
from harness import Report, parser
from reconstruction_brain import PIXELS, RATE, Brain

import calcarine as cal
from calcarine.demo.scenes import generate_scenes

RELIABILITY = 0.2


@dataclass(frozen=True)
class Size:
    runs: int
    seconds: int
    test_seconds: int
    voxels: int
    clips: int
    blends: int


FULL, QUICK = Size(12, 600, 540, 2000, 10_000, 1_000_000), Size(3, 60, 40, 60, 150, 1000)


def blended_accuracy(y, truth, rivals, count, rng):
    """How often `truth` beats `count` predictions (a + b) / √2, for random pairs of `rivals`.

    Blends keep the rivals' covariance, and cost no rendering.
    """
    rivals = rivals - rivals.mean(axis=0)
    products, gram, best = rivals @ y.T, rivals @ rivals.T, np.full(len(y), -np.inf)
    for size in np.diff([*range(0, count, 20_000), count]):
        a = rng.integers(len(rivals), size=size)
        b = (a + rng.integers(10, len(rivals) - 10, size=size)) % len(rivals)
        norms = (gram[a, a] + gram[b, b]) / 2 + gram[a, b]
        scores = (products[a] + products[b]) * 0.5**0.5 - norms[:, None] / 2
        best = np.maximum(best, scores.max(axis=0))
    return truth > best


def identification(report, decoder, test, index, size, rng):
    found = decoder.identify(test, tolerance=1)
    figure = f"{found.accuracy:.1%} (chance {found.chance:.1%}; the paper, real: 95%)"
    report.row(f"identified within 1 s, among {found.n_candidates}", figure)
    y = decoder.whitened(test)[found.time.astype(int)]
    near = np.abs(found.time[:, None] - found.time) <= 1
    truth = np.where(near, found.log_likelihood, -np.inf).max(axis=1) + (y**2).sum(axis=1) / 2
    rivals = decoder.predict_features([index.features(np.arange(len(index)))])
    rivals -= rivals.mean(axis=0)
    rendered = truth > (y @ rivals.T - (rivals**2).sum(axis=1) / 2).max(axis=1)
    report.row(f"  and {len(index):,} rendered clips", f"{np.mean(found.correct & rendered):.1%}")
    for count, note in ((len(index), "a check on blending"), (size.blends, "the paper: over 75%")):
        right = found.correct & blended_accuracy(y, truth, rivals, count, rng)
        report.row(f"  and {count:,} blends of their predictions", f"{right.mean():.1%} ({note})")


def reconstruction(report, decoder, test, prior, rng):
    def scored(name, response, **options):
        scores = decoder.reconstruct(response, prior, shown=test.stimulus, **options).score()
        report.row(name, f"features {scores.features}; pixels {scores.pixels}")
        return scores

    scored("the likeliest clip", test.response, method="map")
    paper = scored("the paper's method: the mean of the top 100", test.response, method="average")
    ours = scored("the default", test.response)
    gain = ours.features.r / paper.features.r - 1
    report.row("the default's gain in features", f"{gain:+.0%}", "20% or more", gain >= 0.2)
    gain = ours.pixels.r - paper.pixels.r
    report.row("the default's gain in pixel r", f"{gain:+.3f}", "no worse", gain >= 0)
    shuffled = rng.permutation(np.asarray(test.response))
    scored("the default, on shuffled volumes", cal.Stream.from_array(shuffled, 1, kind="bold"))


def main(argv=None):
    arguments = parser(__doc__)
    arguments.add_argument("--seed", type=int, default=100)
    options = arguments.parse_args(argv)
    size, rng = QUICK if options.quick else FULL, np.random.default_rng(options.seed)
    report = Report("Identification and reconstruction, simulated", options.quick)
    brain = Brain(size.voxels * 6 // 5, RELIABILITY, rng)

    def movie(seconds):
        return cal.Stream.from_array(generate_scenes(seconds, rng, RATE, PIXELS), RATE)

    def run(seconds):
        shown = movie(seconds)
        return cal.Run(shown, cal.Stream.from_array(brain.record(shown.read()), 1, kind="bold"))

    train, test = [run(size.seconds) for _ in range(size.runs)], run(size.test_seconds)
    features = cal.MotionEnergy() if options.quick else cal.MotionEnergy.nishimoto()
    model = cal.Encoder(features, lags=cal.Lags(3, 6)).fit(train, device=options.device)
    decoder = cal.Decoder(model, size.voxels, device=options.device).fit(train)
    r = model.score(test).r[decoder.channels].mean()
    name = f"held-out r of the {len(decoder.channels):,} chosen voxels"
    report.row(name, f"{r:.3f}", "about 0.4", abs(r - 0.4) < 0.05)
    with tempfile.TemporaryDirectory() as folder:
        prior = cal.Prior(movie(size.clips), index=folder)
        index = prior.index(model, device=options.device)
        identification(report, decoder, test, index, size, rng)
        reconstruction(report, decoder, test, prior, rng)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
