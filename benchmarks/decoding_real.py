"""Decoding of five real data sets, each beside a scikit-learn baseline and a shuffled control.

Every decoder has its default settings, and what it tunes it tunes within the training folds.
Intervals are 95%, by Student's t on the differences between paired folds or images.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Report, parser
from scipy import io, signal, stats
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import calcarine as cal

ALPHAS = np.logspace(-1, 6, 15)
SHARED = cal.Cleaning(None, "shared", False)


def stream(values, rate=1, **options) -> cal.Stream:
    return cal.Stream.from_array(values, rate, **options)


def shuffled(values: np.ndarray, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).permutation(np.asarray(values))


def against(ours, theirs, form: str) -> str:
    """The baseline's mean, and our difference from it with its interval."""
    gain = np.asarray(ours, float) - np.asarray(theirs, float)
    margin = stats.t.ppf(0.975, len(gain) - 1) * stats.sem(gain)
    value, low, high = (f"{gain.mean() + side * margin:+{form}}" for side in (0, -1, 1))
    return f"{np.mean(ours):{form}}; baseline {np.mean(theirs):{form}}, {value} [{low}, {high}]"


def image_r(made, shown) -> np.ndarray:
    """Each image's correlation with the true one, over its pixels."""
    made, shown = (np.asarray(each, float).reshape(len(each), -1) for each in (made, shown))
    return stats.pearsonr(made, shown, axis=1).statistic


def logistic(values, labels, groups) -> np.ndarray:
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return cross_val_score(model, values, labels, groups=groups, cv=LeaveOneGroupOut())


def ridge_to_pixels(responses: np.ndarray, pixels: np.ndarray) -> Ridge:
    """`RidgeCV`, with its penalty chosen on a rotation of the pixels: the same, and quicker."""
    centred = pixels - pixels.mean(axis=0)
    sizes, vectors = np.linalg.eigh(centred @ centred.T)
    alpha = RidgeCV(ALPHAS).fit(responses, vectors * np.sqrt(sizes.clip(0))).alpha_
    return Ridge(alpha).fit(responses, pixels)


def haxby(data: Path, report: Report, figures: Path | None) -> None:
    folder, runs = data / "haxby2001", []
    labels = np.loadtxt(folder / "attributes_literal.txt", str)[:, 0].reshape(12, -1)
    labels = labels[: 3 if report.quick else 12]
    for path, names in zip(sorted(folder.glob("runs/*.nii.gz")), labels, strict=False):
        bold, task = cal.read_fmri(path, mask=folder / "mask.nii.gz"), names != "rest"
        events = cal.EventTable(bold.times[task], float(1 / bold.rate), names[task])
        runs.append(cal.Run(events, bold))
    classifier = cal.Classifier(delay=0)  # these labels are the volumes', and allow for the delay
    held, task = classifier.cross_validate(runs), labels != "rest"
    plain = np.array([stats.zscore(signal.detrend(np.asarray(r.response), 0)) for r in runs])
    baseline = logistic(plain[task], labels[task], np.nonzero(task)[0])
    figure = against(held.by_fold, baseline, ".1%")
    report.row("Haxby, 8-way, one run out", figure, "above 65.5%", held.accuracy > 0.655)
    mixed = [
        cal.Run(run.stimulus, stream(shuffled(run.response, i), run.response.rate, kind="bold"))
        for i, run in enumerate(runs)
    ]
    null = classifier.cross_validate(mixed, folds=3)
    report.row("  shuffled volumes", f"{null.accuracy:.1%} (chance {null.chance:.1%})")


def zhang(data: Path, report: Report, figures: Path | None) -> None:
    """Neurons were recorded apart, so the k-th trials of a condition make one pseudo-trial."""
    with np.load(data / "it_zhang2011" / "rasters.npz") as file:
        table = pd.DataFrame({name: file[name] for name in ("neuron", "object", "position")})
        binned = file["raster"].reshape(len(table), 10, 100).sum(axis=2)
    table["repeat"] = table.groupby(list(table)).cumcount()
    table = table[table.repeat < (6 if report.quick else 19)]  # some neurons lack a 20th
    table = table.sort_values(["repeat", "object", "position", "neuron"])
    count = table.neuron.nunique()
    trials = binned[table.index].reshape(-1, count, 10).transpose(0, 2, 1)
    labels, folds = table.object.to_numpy(str)[::count], table.repeat.to_numpy()[::count] // 2
    evoked, before = trials[:, 6:9].sum(axis=1), trials[:, 1:4].sum(axis=1)
    held = cal.classify(evoked, labels, groups=folds)
    figure = against(held.by_fold, logistic(evoked, labels, folds), ".1%")
    report.row("Zhang's IT, 7-way, 100 to 400 ms", figure, "90% or more", held.accuracy >= 0.9)
    for name, values in (("−400 to −100 ms", before), ("shuffled trials", shuffled(evoked))):
        null = cal.classify(values, labels, groups=folds)
        p = stats.binomtest(int(null.correct.sum()), len(labels), null.chance).pvalue
        figure = f"{null.accuracy:.1%} (chance {null.chance:.1%}, p {p:.2f})"
        report.row(f"  {name}", figure, "at chance", p > 0.01)
    course = cal.decode_over_time(trials, -0.5, 0.5, 0.1, labels=labels, groups=folds, folds=5)
    report.row("  100 ms bins from −500 ms", " ".join(f"{a:.0%}" for a in course.accuracy))
    if figures:
        course.plot().savefig(figures / "zhang.png")


def miyawaki(data: Path, report: Report, figures: Path | None) -> None:
    file = io.loadmat(data / "miyawaki2008" / "V1_mean_figure.mat")
    pixels, responses = file["I2"].T.astype(float), file["R2"].T
    which = np.unique(pixels, axis=0, return_inverse=True)[1]
    images, rows = pixels.reshape(-1, 10, 10), []
    for held in (which == each for each in range(2 if report.quick else 10)):
        train = cal.Run(stream(images[~held]), stream(responses[~held]))
        backward = cal.BackwardModel(cleaning=SHARED).fit(train)
        decoder = cal.Decoder(cal.Encoder(cal.Raw(), cleaning=SHARED).fit(train)).fit(train)
        gaussian = cal.LinearGaussian(decoder).fit(train)
        seen, other = stream(responses[held]), stream(shuffled(responses)[held])
        made = {
            "baseline": RidgeCV(ALPHAS).fit(responses[~held], pixels[~held]).predict(seen.read()),
            "gaussian": gaussian.reconstruct(seen),
            "backward": backward.predict(seen),
            "shuffled trials, backward model": backward.predict(other),
            "shuffled trials, linear-Gaussian": gaussian.reconstruct(other),
            "the mean image": np.tile(pixels[~held].mean(axis=0), (held.sum(), 1)),
        }
        rows.append({name: image_r(each, images[held]).mean() for name, each in made.items()})
    r = pd.DataFrame(rows)
    figure, met = against(r.backward, r.baseline, ".3f"), r.backward.mean() >= 0.74
    report.row("Miyawaki, one figure out, r of the backward model", figure, "0.74 or more", met)
    report.row("  linear-Gaussian", against(r.gaussian, r.baseline, ".3f"))
    for name in r.columns[3:]:
        report.row(f"  {name}", f"{r[name].mean():.3f}")


def bar(data: Path, report: Report, figures: Path | None) -> None:
    """The error is the distance from the reconstruction's peak to the bar, along the sweep."""
    folder, rate = data / "prf_szinte2024", 1 / 1.317025
    frames = np.asarray(cal.read_array(folder / "dm_gazecenter.npz", rate=rate))
    bold = cal.read_array(folder / "mask-v1_bold.tsv.gz", rate=rate, kind="bold")
    grid = pd.read_csv(folder / "grid_coordinates.tsv", sep="\t")
    places = [grid.x.to_numpy().reshape(80, 45)[:, 0], grid.y.to_numpy().reshape(80, 45)[0]]
    aperture = frames - frames[0]  # without the fixation mark
    lit = frames.sum(axis=(1, 2))
    sweeps = np.flatnonzero(np.diff(lit > lit.max() / 10)).reshape(4, 2) + 1
    plain = np.asarray(bold, float)
    plain = plain[:, np.isfinite(plain).all(axis=0)]
    plain = np.pad(StandardScaler().fit_transform(signal.detrend(plain, 0)), ((0, 6), (0, 0)))
    lagged = np.hstack([plain[lag : lag + len(bold)] for lag in range(2, 7)])
    samples, rows, pictures = np.arange(len(bold)), [], []
    for first, last in sweeps[: 2 if report.quick else None]:
        # Neither the sweep's frames nor the volumes that follow them are trained on.
        valid, hidden = (samples < first) | (samples >= last + 8), frames.copy()
        hidden[first:last] = frames[0]
        train = cal.Run(stream(hidden, rate), bold, valid=valid)
        decoder = cal.Decoder(cal.Encoder(cal.Raw()).fit(train)).fit(train)
        gaussian = cal.LinearGaussian(decoder).fit(train)
        apart = valid & ~((samples < first) & (samples >= first - 6))
        peer = ridge_to_pixels(lagged[apart], hidden[apart].reshape(apart.sum(), -1))
        made = {
            "ours": gaussian.reconstruct(bold),
            "baseline": peer.predict(lagged).reshape(frames.shape),
            "shuffled": gaussian.reconstruct(stream(shuffled(bold, first), rate)),
        }
        axis = int(np.argmax([aperture[first + 5].mean(axis=1 - a).max() for a in (0, 1)]))
        profile, place = aperture[first:last].mean(axis=2 - axis), places[axis]
        truth = profile @ place / profile.sum(axis=1)
        errors = {"chance": np.abs(truth[:, None] - place).mean()}
        for name, movie in made.items():
            change = np.asarray(movie)[first:last] - hidden.mean(axis=0)
            errors[name] = np.abs(place[change.mean(axis=2 - axis).argmax(axis=1)] - truth).mean()
        rows.append(errors)
        picks = np.linspace(first + 1, last - 2, 8).astype(int)
        pictures += [each[picks].transpose(0, 2, 1) for each in (frames, np.asarray(made["ours"]))]
    error = pd.DataFrame(rows)
    figure, met = against(error.ours, error.baseline, ".2f"), (error.ours < error.chance).all()
    report.row("Moving bar, one sweep out, error in degrees", figure, "under chance", met)
    figure = f"{error.shuffled.mean():.2f} (chance {error.chance.mean():.2f})"
    report.row("  shuffled volumes", figure)
    if figures:
        from matplotlib.image import imsave

        framed = np.pad(pictures, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=frames.max())
        imsave(figures / "bar.png", np.vstack([np.hstack(row) for row in framed]), vmin=0)


def v4(data: Path, report: Report, figures: Path | None) -> None:
    """One day of animal PE: its last 200 images are held out. Other days' images are the prior."""
    folder, day = data / "v4_cowley2023", "210225"
    others = ["210325"] if report.quick else ["190923", "190925", "190927", "210224", "210325"]
    zips = [folder / f"images_{each}.zip" for each in others]
    images = cal.read_images(folder / f"images_{day}.zip")
    responses = np.load(folder / f"responses_{day}.npy").T
    end, count = (240, 40) if report.quick else (len(images), 200)
    whole = stream(responses, kind="counts")
    train, test = (
        cal.Run(images[s], whole[s]) for s in (slice(end - count), slice(end - count, end))
    )
    features = {"edges": cal.Gabors(size=64), "colour": cal.Lab(8)}
    decoder = cal.Decoder(cal.Encoder(features).fit(train)).fit(train)
    mixed = stream(shuffled(test.response), kind="counts", start=test.response.start)

    # The baseline picks the image whose ridge prediction correlates best with the response.
    X = np.hstack([np.asarray(space(images[:end])) for space in features.values()]).astype(float)
    Y = StandardScaler().fit(responses[: end - count]).transform(responses[:end])
    peer = make_pipeline(StandardScaler(), RidgeCV(ALPHAS, alpha_per_target=True))
    predicted = peer.fit(X[:-count], Y[:-count]).predict(X[-count:])
    picks = np.corrcoef(Y[-count:], predicted)[:count, count:].argmax(axis=1)
    found = decoder.identify(test)
    figure = against(found.correct, picks == np.arange(count), ".1%")
    report.row(f"V4, identified among {count}", figure, "above chance", found.accuracy > 5 / count)
    null = decoder.identify(cal.Run(test.stimulus, mixed))
    report.row("  shuffled responses", f"{null.accuracy:.1%} (chance {null.chance:.1%})")
    many = decoder.identify(test, distractors=(cal.read_images(path) for path in zips))
    report.row(f"  with other days' images ({many.n_excluded} also shown)", repr(many))

    prior, shown = cal.Prior(zips), np.asarray(test.stimulus)
    made = decoder.reconstruct(test, prior)
    control = decoder.reconstruct(mixed, prior, shown=test.stimulus)
    pixels = np.asarray(train.stimulus, np.float32).reshape(end - count, -1)
    inverse = ridge_to_pixels(Y[:-count], pixels).predict(Y[-count:])
    inverse = inverse.reshape(shown.shape).clip(0, 255).astype(np.uint8)
    for name, space in (("Gabor energy", features["edges"]), ("Lab pixels", cal.Lab(16))):
        # Each feature's training mean is taken out, so that the mean image scores nothing.
        mean = np.asarray(space(train.stimulus)).mean(axis=0)
        true, ours, theirs, null = (
            np.asarray(space(stream(np.asarray(each)))) - mean
            for each in (shown, made, inverse, control)
        )
        figure = against(image_r(ours, true), image_r(theirs, true), ".3f")
        report.row(f"V4, reconstructed, r in {name}", figure)
        report.row("  shuffled responses", f"{image_r(null, true).mean():.3f}")
    if figures:
        many.plot().savefig(figures / "v4_identification.png")
        made.save(figures / "v4_reconstruction.png", overwrite=True)


SETS = {each.__name__: each for each in (haxby, zhang, miyawaki, bar, v4)}


def main(argv: list[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--data", type=Path, default=os.environ.get("CALCARINE_DATA"))
    arguments.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    arguments.add_argument("--figures", type=Path, help="a folder to draw the results in")
    options = arguments.parse_args(argv)
    if options.data is None:
        arguments.error("name the folder of real recordings with --data or CALCARINE_DATA")
    if options.figures:
        options.figures.mkdir(parents=True, exist_ok=True)
    report = Report("Decoding real recordings", options.quick)
    for name in options.only:
        SETS[name](options.data, report, options.figures)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
