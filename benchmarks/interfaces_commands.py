"""The cases of interfaces.py for the commands other than a plain `fit`. `fetch` only downloads."""

import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import interfaces_studies as studies
import numpy as np
from interfaces_fits import decoding_alone
from interfaces_studies import OUT, RUNS, Case, Job, Scale, Study

import calcarine as cal


def _size(study: Study) -> str:
    samples = (RUNS - 1) * study.responses.seconds
    return f"{samples:,} samples x {study.responses.size} voxels"


def _in_a_brain(
    scale: Scale, name: str, stimuli: Any, space: Any, settings: str, voxels: int
) -> Study:
    folder = scale.folder(name)
    responses = studies.driven_by(studies.features_of(space, stimuli), voxels)
    return Study(folder, stimuli, studies.volumes(folder, responses), space, settings)


@cache
def _scans(scale: Scale) -> Study:
    stimuli = studies.columns(scale.folder("columns"), *scale((60, 10), (250, 100)))
    return _in_a_brain(scale, "scans", stimuli, cal.Raw(), "features.raw = {}", scale(300, 10_000))


@cache
def _viewing(scale: Scale) -> Study:
    settings, voxels = "features.motion_energy = {}", scale(200, 3_000)
    return _in_a_brain(scale, "viewing", studies.movie(scale), cal.MotionEnergy(), settings, voxels)


@cache
def _labelled(scale: Scale) -> Study:
    settings, voxels = "features.categories = {}", scale(200, 2_000)
    return _in_a_brain(scale, "labelled", studies.labels(scale), cal.Categories(), settings, voxels)


def _product(study: Study, name: str = "X W") -> tuple[str, Job]:
    """What predicting the held-out run comes to."""
    X = studies.design_of(study.stimuli.in_memory[-1:])
    weights = np.ones((X.shape[1], study.responses.in_memory[0].width), np.float32)
    return name, lambda: X @ weights


def _moments(study: Study, runs: slice) -> tuple[str, Job]:
    X = studies.design_of(studies.features_of(study.space, study.stimuli)[runs])
    Y = np.concatenate(study.responses.in_memory[runs])
    return "XᵀX and XᵀY", lambda: (X.T @ X, X.T @ Y)


def statistics(scale: Scale) -> Case:
    study = _scans(scale)
    path, runs = study.file("tested", "statistics = {}"), study.in_memory

    def bare() -> Any:
        model = study.encoder.fit(runs[:-1])
        return cal.permutation_test(model, runs[-1]), cal.bootstrap(model, runs[-1])

    files, command = partial(cal.fit_study, path, out=OUT), ["fit", path, "--out", OUT]
    return Case(_size(study), bare, files, command, _moments(study, slice(-1)))


@cache
def _one_run_short(scale: Scale) -> tuple[Path, Path]:
    """A study file, and its fit."""
    path = _scans(scale).file("short", f"exclude = [{RUNS - 1}]")
    return path, cal.fit_study(path).folder


def update(scale: Scale) -> Case:
    study, (_, folder) = _scans(scale), _one_run_short(scale)
    path, runs = study.file(), study.in_memory
    model = cal.load(folder)
    return Case(
        _size(study),
        lambda: model.update(runs[-2]).score(runs[-1]),
        partial(cal.update_study, path, out=OUT),
        ["update", path, "--out", OUT],
        _moments(study, slice(-2, -1)),
        before=partial(shutil.copytree, folder, OUT),
    )


def watch(scale: Scale) -> Case:
    path, timing = _scans(scale).file(), {"interval": 0, "settle": 0, "checks": 2}
    return replace(
        update(scale),
        arrays=None,
        files=lambda: list(cal.watch_study(path, out=OUT, **timing)),
        command=["watch", path, "--out", OUT, *(f"--{k}={v}" for k, v in timing.items())],
    )


def score(scale: Scale) -> Case:
    study = _scans(scale)
    fit, path = study.fitted, study.file()
    bare = partial(cal.load(fit).score, study.in_memory[-1])
    files = partial(cal.score_study, fit, path)
    return Case(_size(study), bare, files, ["score", fit, path], _product(study))


def compare(scale: Scale) -> Case:
    study, (other, its_fit) = _scans(scale), _one_run_short(scale)
    paths, fits = (study.file(), other), (study.fitted, its_fit)
    bare = partial(cal.compare, *map(cal.load, fits), study.in_memory[-1])
    files = partial(cal.compare_studies, *paths)
    return Case(_size(study), bare, files, ["compare", *paths], _product(study))


def predict(scale: Scale) -> Case:
    study = _scans(scale)
    model, stimuli, out = cal.load(study.fitted), study.stimuli, OUT / "predicted.nii"
    return Case(
        _size(study),
        lambda: np.asarray(model.predict(stimuli.in_memory[-1])),
        lambda: cal.write_stream(
            out, cal.load(study.fitted).predict(stimuli.read(stimuli.paths[-1]))
        ),
        ["predict", study.fitted, stimuli.paths[-1], "--out", out],
        _product(study),
    )


def info(scale: Scale) -> Case:
    study = _scans(scale)
    return Case(_size(study), None, lambda: cal.load(study.fitted).info(), ["info", study.fitted])


def report(scale: Scale) -> Case:
    study, out = _scans(scale), OUT / "report.html"
    bare = partial(cal.report, cal.load(study.fitted), study.in_memory[-1], out)
    files = partial(cal.update_report, study.fitted, out=out)
    return Case(_size(study), bare, files, ["report", study.fitted, "--out", out])


def decode(scale: Scale) -> Case:
    study = _scans(scale)
    model = cal.load(study.fitted)

    def identify(model: cal.Model, runs: list[cal.Run]) -> Any:
        return cal.Decoder(model).fit(runs[:-1]).identify(runs[-1])

    best = np.concatenate(study.responses.in_memory[:-1])[:, :2000].copy()
    return Case(
        _size(study),
        partial(identify, model, study.in_memory),
        lambda: identify(cal.load(study.fitted), study.read()),
        ["decode", study.fitted, study.file()],
        ("a Cholesky factor of YᵀY", lambda: np.linalg.cholesky(_loaded(best.T @ best))),
    )


def _loaded(gram: np.ndarray) -> np.ndarray:
    return gram + gram.diagonal().mean() * np.eye(len(gram), dtype=gram.dtype)


def prior(scale: Scale) -> Case:
    study = _viewing(scale)
    model, clips = cal.load(study.fitted), study.stimuli
    return Case(
        clips.size,
        lambda: cal.Prior(clips.in_memory).index(model),
        lambda: cal.Prior(clips.paths).index(cal.load(study.fitted)),
        ["prior", study.fitted, *clips.paths],
        decoding_alone(clips),
    )


def reconstruct(scale: Scale) -> Case:
    """The prior is indexed beforehand. On files, the movie is scored and written too."""
    study, index = _viewing(scale), scale.folder("index")
    clips = studies.movies(scale.folder("clips"), *scale((12, 40), (30, 96)))
    model, held = cal.load(study.fitted), cal.Prior(clips.in_memory, index=index)
    for each in (held, cal.Prior(clips.paths[0].parent, index=index)):
        each.index(model)

    def seen(model: cal.Model, runs: list[cal.Run], library: cal.Prior) -> Any:
        return cal.Decoder(model).fit(runs[:-1]).reconstruct(runs[-1], library)

    def files() -> None:
        library = cal.Prior(clips.paths[0].parent, index=index)
        found = seen(cal.load(study.fitted), study.read(), library)
        found.score(), found.save(OUT / "seen.mp4")

    options = ["--prior", clips.paths[0].parent, "--index", index, "--out", OUT]
    return Case(
        f"{study.stimuli.seconds} s from {RUNS * clips.seconds} clips",
        lambda: np.asarray(seen(model, study.in_memory, held)),
        files,
        ["reconstruct", study.fitted, study.file(), *options],
        decoding_alone(study.stimuli),
    )


def _decoding(study: Study, job: Any, command: str) -> Case:
    lags = study.encoder.lags
    return Case(
        _size(study),
        partial(job, study.in_memory, study.space, lags),
        lambda: job(study.read(), study.space, lags),
        [command, study.file()],
        _moments(study, slice(-1)),
    )


def decode_categories(scale: Scale) -> Case:
    def job(runs: list[cal.Run], space: Any, lags: cal.Lags) -> Any:
        return cal.decode_categories(runs[:-1], runs[-1], space, lags)

    return _decoding(_labelled(scale), job, "decode-categories")


def retrieve(scale: Scale) -> Case:
    def job(runs: list[cal.Run], space: Any, lags: cal.Lags) -> Any:
        decoder = cal.BackwardModel(space, lags).fit(runs[:-1])
        return cal.retrieve_passages(decoder, runs[-1]), cal.retrieve_words(decoder, runs[-1])

    path = studies.word_vectors(scale)
    space, settings = cal.WordEmbedding(path), f"features.word_embedding.path = '{path}'"
    stories, voxels = studies.stories(scale), scale(200, 2_000)
    study = _in_a_brain(scale, "listening", stories, space, settings, voxels)
    return _decoding(study, job, "retrieve")


def semantics(scale: Scale) -> Case:
    study = _labelled(scale)
    model = cal.load(study.fitted)
    weights = model.weights().values.mean(axis=0)

    def files() -> None:
        space = cal.SemanticSpace(cal.load(study.fitted))
        space.test(), space.save(OUT / "space.zarr"), space.graph().savefig(OUT / "graph.png")

    return Case(
        f"{len(weights):,} categories x {study.responses.size} voxels",
        lambda: cal.SemanticSpace(model).test(),
        files,
        ["semantics", study.fitted, "--out", OUT],
        ("an SVD of the weights", partial(np.linalg.svd, weights, full_matrices=False)),
    )


def flatmap(scale: Scale) -> Case:
    """The command draws a surface's first map, and Python a later one. See also flatmap.py."""
    import nibabel as nib
    from PIL import Image

    rng, path, out = np.random.default_rng(1), scale.root / "map.nii.gz", OUT / "map.png"
    place = scale({"surface": "fsaverage5", "transform": "mni"}, {"surface": "S1"})
    affine, shape = nib.affines.from_matvec(3 * np.eye(3), [-90, -126, -72]), (61, 73, 61)
    if scale.large:
        grid = cal.read_surface("S1").transform("fullhead")
        affine, shape, place["transform"] = grid.affine, grid.shape, "fullhead"
    image = nib.Nifti1Image(rng.standard_normal(shape, np.float32), affine)
    nib.save(image, path)
    cal.flatmap(image, **place).savefig(scale.root / "first.png")
    picture = Image.open(scale.root / "first.png").copy()
    return Case(
        place["surface"],
        lambda: cal.flatmap(image, **place).savefig(out),
        lambda: cal.flatmap(path, **place).savefig(out),
        ["flatmap", path, "--out", out, *(f"--{key}={value}" for key, value in place.items())],
        ("writing the PNG", partial(picture.save, out, compress_level=1)),
        before=OUT.mkdir,
    )


def flatten(scale: Scale) -> Case:
    """fsaverage5's left hemisphere, and the same with each face cut in four."""
    import igl
    import nibabel as nib
    from nilearn.datasets import fetch_surf_fsaverage
    from scipy.sparse.linalg import splu

    points, faces = nib.load(fetch_surf_fsaverage("fsaverage5")["white_left"]).agg_data()
    points, faces = igl.upsample(np.float64(points), np.int64(faces), scale(0, 1))
    laplacian = (igl.massmatrix(points, faces) - igl.cotmatrix(points, faces)).tocsc()
    path = scale.root / "lh.white"
    nib.freesurfer.write_geometry(path, points, faces)
    return Case(
        f"{len(points):,} vertices",
        partial(cal.flatten_hemisphere, (points, faces), "left"),
        None,
        ["flatten", path, "--out", OUT],
        ("factorising its Laplacian", partial(splu, laplacian)),
    )


def align(scale: Scale) -> Case:
    import torch

    folder, images, steps = studies.vision_network(scale), studies.photographs(scale), scale(2, 4)
    frames, path = np.asarray(images.in_memory[0]), scale.root / "units.npy"
    responses = frames[:, ::16, ::16].reshape(len(frames), -1).astype(np.float32)
    np.save(path, responses)
    network = cal.load_network(folder)
    trained = cal.load_network(folder).train().to(memory_format=torch.channels_last)
    batch = torch.from_numpy(frames[:32]).permute(0, 3, 1, 2) / 255

    def files() -> None:
        recording = cal.read_images(images.paths[0]), np.load(path)
        tuned = cal.align_network(cal.load_network(folder), "stages.2", [recording], steps)
        cal.save_network(tuned, OUT)

    options = ["--images", images.paths[0], "--responses", path, "--steps", steps, "--out", OUT]
    return Case(
        f"{steps} steps at {frames.shape[1]} pixels",
        partial(cal.align_network, network, "stages.2", [(frames, responses)], steps),
        files,
        ["align", folder, "--layer", "stages.2", *options],
        ("torch, plain steps", lambda: [trained(batch).sum().backward() for _ in range(steps)]),
    )


def demo(scale: Scale) -> Case:
    return Case("`--quick`", None, None, scale(["demo", "--quick", "--out", OUT], []))


_ON_SCANS = statistics, update, watch, score, compare, predict, info, report, decode
_OTHERS = prior, reconstruct, decode_categories, retrieve, semantics, flatmap, flatten, align, demo
COMMANDS = {each.__name__: each for each in (*_ON_SCANS, *_OTHERS)}
