"""Every block of Python in the manual runs, with what its page takes for granted made here.

A set-up is named after its page. It may shrink a block's sizes, but not change what it calls.
"""

import shutil
import sys
import types
import wave
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import spiking_network
from docs.pages import PAGES, Reader, blocks
from scipy.spatial.distance import pdist, squareform

import calcarine as cal
from docs import material as made

NOT_RUN = {
    "SLURMCluster(": "needs a SLURM cluster",
    "LocalCUDACluster(": "needs GPUs",
}
SET_UPS = {}
RNG = np.random.default_rng


def set_up(function):
    SET_UPS[function.__name__.replace("_", "-")] = function
    return function


@pytest.mark.parametrize(
    "name", [name for name in PAGES if blocks(name, "python") and "tutorial" not in name]
)
def test_the_python_runs(name, monkeypatch):
    reader = Reader()
    reader.give(cal=cal)
    if name.lower() in SET_UPS:
        SET_UPS[name.lower()](reader, monkeypatch)
    for block in blocks(name, "python"):
        if not any(text in block.text for text in NOT_RUN):
            reader.run(block)
    reader.finish()


def test_each_exemption_is_for_one_block():
    every = [block.text for name in PAGES for block in blocks(name, "python")]
    assert all(sum(text in block for block in every) == 1 for text in NOT_RUN)
    assert set(SET_UPS) <= {name.lower() for name in PAGES}


def test_no_python_hides_under_another_label():
    for name in PAGES:
        for block in blocks(name):
            assert block.language == "python" or "cal." not in block.text, (name, block.line)


def fitted(runs):
    return cal.Encoder(cal.Raw(), cal.Lags(2, 4)).fit(runs)


def runs_of_s1():
    return [made.array_run(seed, channels=made.voxels_of_s1()) for seed in range(4)]


def arrays(page):
    X = RNG(0).normal(size=(120, 6))
    Y = made.respond(X, 0, n_channels=3)
    page.give(X=X, Y=Y, y=Y[:, 0], X_new=X[:5], run_of_each_sample=np.arange(120) // 30)


@set_up
def readme(page, _):
    page.give(files=made.movie_files(4, made.voxels_of_s1(), volumes=24))
    made.write_movie("clips/a.mp4", 9)


@set_up
def encoding(page, _):
    page.give(files=made.movie_files())


@set_up
def reading(page, _):
    made.write_bold("sub-01_task-movie_bold.nii.gz", np.ones((5, 1)), 0)
    made.write_rows("sub-01_task-movie_events.tsv", "onset duration trial_type", [(0, 2, "face")])
    columns = "trans_x trans_y trans_z rot_x rot_y rot_z white_matter csf"
    made.write_rows(
        "sub-01_task-movie_desc-confounds_timeseries.tsv", columns, RNG(0).random((5, 8))
    )


@set_up
def features(page, _):
    made.write_movie("movie.mp4", 0, count=2)


@set_up
def ridge(page, _):
    arrays(page)
    wide = RNG(1).normal(size=(120, 2660))
    page.give_at("BandedRidgeCV", X=wide, X_new=wide[:5])


@set_up
def glm(page, _):
    network = spiking_network.Network.drawn(3, inputs=1)
    *train, test = (network.run(10, seed) for seed in range(3))
    page.give(train=train, test=test, X=np.asarray(test.stimulus), counts=np.asarray(test.response))


@set_up
def long_recordings(page, _):
    runs = [made.array_run(seed) for seed in range(4)]
    fitted(runs[:3]).save("v4.zarr")
    page.give(encoder=cal.Encoder(cal.Raw(), cal.Lags(2, 4)), runs=runs, todays_runs=runs[3:])
    in_this_process = 'host="127.0.0.1", protocol="tcp", n_workers=1, processes=False'
    page.swap('"127.0.0.1:8787"', f'"127.0.0.1:0", {in_this_process}')


@set_up
def architecture(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "manual", types.ModuleType("manual"))  # for dataclasses
    page.give(runs=[made.array_run(seed) for seed in range(3)])


@set_up
def held_out(page, monkeypatch):
    *train, test = [made.array_run(seed) for seed in range(3)]
    page.give(encoder=cal.Encoder(cal.Raw(), cal.Lags(2, 4)), train=train, test=test)
    page.give(features=test.stimulus, movie=test.stimulus, betas=test.response, bold=test.response)
    page.give(trials={"image_id": range(len(test.response))})
    page.give(onsets=[0, 20], durations=20, clip_names=["a", "b"])


@set_up
def statistics(page, _):
    runs = [made.array_run(seed) for seed in range(6)]
    encoder = cal.Encoder({"motion": cal.Raw(), "size": np.abs}, cal.Lags(2, 4))
    again = made.array_run(5).response.data + RNG(0).normal(size=(made.N_VOLUMES, 1))
    repeats = [runs[5], cal.Run(runs[5].stimulus, cal.Stream.from_array(again, 0.5))]
    page.give(encoder=encoder, runs=runs, train=runs[:4], test=runs[4:], repeats=repeats)
    page.give(other=fitted(runs[:4]))


@set_up
def electrophysiology(page, _):
    made.write_phy_folder("day1/kilosort", seconds=60)
    made.write_phy_folder("day2/kilosort", seconds=59)
    made.write_rows("matches.csv", "cell session unit", [("a", 1, 7), ("a", 2, 12)])
    rows = [(1 + k, ["car", "face"][k % 2], k % 3) for k in range(48)]
    made.write_rows("trials.csv", "onset object position", rows)
    made.write_intan_folder("day1")
    made.write_movie("movie.mp4", 0, count=10)
    made.write_images("images", made.patches(6, 0)[0])
    movie = cal.read_video("movie.mp4")
    sent = movie.times[::60]
    page.give(movie=movie, frame_times=1 + movie.times, logged=movie.times[:120])
    patch = np.searchsorted(1 + movie.times, np.arange(22_000) / 1000) % 2
    page.give(photodiode=cal.Stream.from_array(patch, 1000))
    page.give(pulses_sent=sent, pulses_received=1 + 1.0001 * sent)
    page.give(onsets=np.arange(1.0, 49), image_numbers=np.arange(48) % 6)
    # Two units that fire within 100 ms of each onset, and more for later images.
    onsets = np.arange(1.0, 49).repeat(3 * (np.arange(48) % 6) + 1)
    evoked = {u: onsets + RNG(int(u)).uniform(0.07, 0.17, len(onsets)) for u in ("7", "12")}
    driven = cal.Spikes.from_times(evoked, span=(0, 60))
    page.give_at("spikes.trials(", spikes=driven)
    page.give_at("site_quality", spikes=driven)
    shown = [start + movie.times[:48] for start in (1, 7, 13, 19)]
    days = {"days": ["a", "b"], "shown": {"a": shown, "b": shown}, "clip": movie[:48]}
    page.give_at("spikes[day]", spikes={"a": driven, "b": driven}, **days)


@set_up
def behaviour(page, _):
    made.write_phy_folder("kilosort", seconds=60)
    made.write_movie("movie.mp4", 0, count=10)
    times = np.arange(0, 60, 0.03)
    made.write_rows("tracking.csv", "time x y", np.c_[times, np.sin(times), np.cos(0.7 * times)])
    page.give(wheel_speed=np.sin(times) ** 2, wheel_times=times, frame_times=1 + np.arange(160) / 8)


@set_up
def kernel_ridge(page, _):
    arrays(page)
    page.give(runs=[made.array_run(seed, rate=20) for seed in range(3)])
    page.give(todays_runs=[made.array_run(3, rate=20)])
    page.swap("n_centers=2000", "n_centers=40")


@set_up
def volterra(page, _):
    runs = [made.image_run(seed, 200, rate=10, side=4) for seed in range(4)]
    runs = [cal.Run(run.stimulus, one_unit(run.response)) for run in runs]
    page.give(runs=runs[:3], todays_runs=runs[3:])
    X = RNG(0).normal(size=(900, 14 * 24)) * (np.arange(14 * 24) < 4)
    y = X[:, 0] + X[:, 0] ** 2 + X[:, 0] ** 3
    page.give(X=X[:800], y=y[:800], X_test=X[800:], y_test=y[800:])
    page.give(run_of_each_row=np.arange(800) // 100)
    page.swap("BoostedVolterra(", "BoostedVolterra(max_rounds=1, n_units=4, ")


def one_unit(response):
    values = np.asarray(response)[:, :1]
    return cal.Stream.from_array(values + values**2, response.rate, channels=["unit 12"])


@set_up
def experiments(page, _):
    runs = [made.image_run(seed) for seed in range(3)]
    page.give(model=cal.Encoder(cal.Raw()).fit(runs[:2]), test_runs=runs[2:])
    page.swap("range(20)", "range(1)")


@set_up
def decoding(page, _):
    runs = made.movie_runs()
    made.write_movie("other.mp4", 9, count=10)
    page.give(train=runs[:3], test=runs[3], paths=["other.mp4"])
    stills = [made.image_run(seed) for seed in range(4)]
    made.write_images("other_photographs", made.patches(30, 9)[0])
    page.give_at("cal.Pixels()", train=stills[:3], test=stills[3])
    fast = [made.array_run(seed, 100, rate=10) for seed in range(4)]
    page.give_at("cal.BackwardModel(", train=fast[:3], test=fast[3], runs=fast)
    files = made.table_files("trial_type", ["face", "house"], count=3, hold=3)
    page.give(files=files, mask="mask.nii.gz", response=cal.read_fmri(files[0][1], "mask.nii.gz"))
    labels, onsets = np.arange(40) % 2, np.arange(1.0, 41)
    page.give(
        counts=made.respond(np.eye(2)[labels], 0), labels=labels, sessions=np.arange(40) // 10
    )
    made.write_phy_folder("sorted", seconds=42)
    page.give(spikes=cal.read_spikes("sorted"), onsets=onsets)
    page.swap("width=0.05", "width=0.35")
    page.give(acquisition=np.asarray(fast[3].response))


@set_up
def reconstruction(page, _):
    runs = [made.image_run(seed, 30) for seed in range(4)]
    made.write_images("clips", made.patches(40, 9)[0])
    page.give(model=cal.Encoder(cal.Pixels()).fit(runs[:3]), training_runs=runs[:3], run=runs[3])


@set_up
def moving_over(page, _):
    runs = [made.array_run(seed) for seed in range(3)]
    page.give(features_by_run=[np.asarray(run.stimulus) for run in runs])
    page.give(responses_by_run=[np.asarray(run.response) for run in runs])
    page.give(luminance=100 * RNG(0).random((20, 32, 32)))


@set_up
def report(page, _):
    runs = runs_of_s1()
    page.give(runs=runs, encoder=cal.Encoder(cal.Raw(), cal.Lags(2, 4)))
    small = [made.array_run(seed) for seed in range(4)]
    model = fitted(small[:3])
    files = made.table_files("trial_type", ["face", "house"], count=2)
    study = 'stimulus = "trial_type-{run}.tsv"\nresponse = "trial_type-{run}.nii"\n'
    Path("study.toml").write_text(f"{study}held_out = [{len(files) - 1}]\n[features.events]")
    cal.fit_study("study.toml", out="results")
    decoder, space = cal.Decoder(model).fit(small[:3]), cal.SemanticSpace(model)
    page.give_at("decoder.identify", model=model, test=small[3:], decoder=decoder, space=space)


@set_up
def surfaces(page, monkeypatch):
    made.write_freesurfer_subject("subjects/bert")
    for side, short in (("left", "lh"), ("right", "rh")):
        made.write_flat(f"flat/flat_{short}.gii", side)
        made.write_flat(f"{short[0].upper()}.flat.32k_fs_LR.surf.gii", side)
        for folder in ("converted", "MNINonLinear/fsaverage_LR32k"):
            made.write_mesh(f"{folder}/{short}.white.gii", *made.coarse_mesh("white", side))
    axis = nib.cifti2.BrainModelAxis.from_mask
    cortex = axis(np.ones(642), "cortex_left") + axis(np.ones(642), "cortex_right")
    header = (nib.cifti2.ScalarAxis(["myelin"]), cortex)
    nib.Cifti2Image(RNG(0).random((1, 1284)), header).to_filename("myelin.dscalar.nii")
    runs = runs_of_s1()
    model = fitted(runs[:3])
    page.give(scores=model.score(runs[3]), test=cal.permutation_test(model, runs[3]))
    # It would start a server, and open a browser.
    monkeypatch.setattr("cortex.webshow", lambda view: view.subject)


@set_up
def flatmaps(page, _):
    on_vertices = [made.array_run(seed, channels=made.all_vertices()) for seed in range(3)]
    model, held_out = fitted(on_vertices[:2]), on_vertices[2]
    scores = model.score(held_out)
    maps = RNG(0).normal(size=(3, len(scores.r)))
    page.give(model=model, held_out=held_out, scores=scores, stimulus=held_out.stimulus[:3])
    page.give(motion_scores=scores, word_scores=scores, angle=maps[0], weight=maps[1])
    page.give(pc1=maps[0], pc2=maps[1], pc3=maps[2], components=maps, names=list("abc"))
    page.give(test=cal.permutation_test(model, held_out, n_permutations=19))

    # The page draws vertices and voxels by turns, under the same names.
    runs = runs_of_s1()
    of_s1 = fitted(runs[:3])
    in_s1, voxels = of_s1.score(runs[3]), made.voxels_of_s1()
    for name in ("vt.nii.gz", "parcels.nii.gz"):
        nib.Nifti1Image(np.uint8(voxels.mask), voxels.affine).to_filename(name)
    page.give_at("voxel_scores", voxel_scores=in_s1)
    page.give_at("by_hemisphere", scores=in_s1, test=cal.permutation_test(of_s1, runs[3]))
    page.give_at("flatmap_panels({", motion_scores=in_s1, word_scores=in_s1)
    page.give(run=cal.Run(runs[3].stimulus[:3], runs[3].response[:3]))


@set_up
def flattening(page, monkeypatch):
    made.write_freesurfer_subject("subjects/bert")
    made.write_flat("flat/flat_lh.gii", "left")
    made.write_flat("flat/flat_rh.gii", "right")
    points, faces = made.coarse_mesh("sphere", "left")
    page.give(vertices=points, faces=faces[(points[faces, 0] < -50).all(axis=1)])
    page.give(values=RNG(0).random(2 * len(points)))


@set_up
def categories(page, _):
    page.give(files=made.table_files("label", made.LABELS))
    labels = np.eye(4, dtype=int)[RNG(0).integers(4, size=120)]
    responses = made.respond(labels, 0)
    data = {"responses": responses[:90], "new_responses": responses[90:], "new_labels": labels[90:]}
    page.give(labels=labels[:90], run_of_sample=np.arange(90) // 30, **data)


@set_up
def semantic_space(page, _):
    tables = [table for table, _ in made.table_files("label", [*made.LABELS[1:], "dog.n.01"], 3)]
    some = cal.Vertices({side: np.arange(10242) < 40 for side in ("left", "right")})

    def run(table, seed):
        labels = cal.read_labels(table)
        causes = np.asarray(cal.Categories()(labels, rate=0.5))
        values = made.respond(3 * causes, seed, 2, len(some))
        return cal.Run(labels, cal.Stream.from_array(values, 0.5, channels=some))

    subjects = {f"sub-0{k}": [run(t, 3 * k + n) for n, t in enumerate(tables)] for k in (1, 2)}
    page.give(training_runs=subjects)


@set_up
def words(page, _):
    from praatio import textgrid

    made.write_language_model("openai-community/gpt2")
    files = made.table_files("word", made.WORDS)
    page.give(files=files, response=cal.read_fmri(files[0][1], "mask.nii.gz"))
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("words", [(0.5, 1, "red"), (1, 2, "river")]))
    grid.save("story.TextGrid", "long_textgrid", includeBlankSpaces=True)
    with wave.open("story.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(RNG(0).integers(-999, 999, 8000 * 20, np.int16).tobytes())


@set_up
def networks(page, _):
    made.write_vision_network("microsoft/resnet-18")
    runs = [made.image_run(seed) for seed in range(3)]
    page.give(train=runs[:2], test=runs[2])
    made.write_vision_network("old/place")
    cal.Encoder(cal.Network("old/place", "stages.1")).fit(runs[:2]).save("v4.zarr")
    shutil.move("old", "new")


def recorded(seed, count=24):
    images, causes = made.patches(count, seed)
    return (
        images,
        made.respond(causes, seed),
        np.array(["car", "dog", "bear"])[np.arange(count) % 3],
    )


def with_an_it():
    import tiny_networks
    import torch

    layers = tiny_networks.convnet().named_children()
    network = torch.nn.Sequential()
    for name, layer in layers:
        network.add_module("IT" if name == "late" else name, layer)
    return network.eval()


@set_up
def alignment(page, _):
    made.write_vision_network("microsoft/resnet-18")
    for day in (1, 2):
        page.give(**dict(zip((f"images_{day}", f"responses_{day}"), recorded(day), strict=False)))
    page.give(runs_of_another_animal=[made.image_run(3)])
    page.swap("steps=300", "steps=2")
    page.give(**dict(zip(("images", "responses", "labels"), recorded(4), strict=True)))
    for number in range(5):
        made.write_images(f"imagenet/train/{number}", made.patches(2, number)[0])
    page.give(stand_in=with_an_it())
    page.swap('cal.load_network("CORnet-S")', "stand_in")
    page.swap("workers=8", "steps=2, size=16, batch=8, base_batch=4")


@set_up
def similarity(page, _):
    causes = RNG(0).normal(size=(30, 5))
    trials = [made.repeats_of(causes, seed) for seed in range(3)]
    page.give(features=causes, responses=trials[0][0], matrix=squareform(pdist(causes)))
    page.give(trials_1=trials[0], trials_2=trials[1], other_trials=trials[2])
    page.give(counts=np.concatenate(trials[0]), image_of_each_trial=np.tile(np.arange(30), 4))


@set_up
def network_evaluation(page, _):
    images, _, objects = recorded(0)
    names = [f"im_{number}.png" for number in range(len(images))]
    rng = RNG(0)
    rows = [
        (name, shown, other, other if rng.random() < hard else shown)
        for name, shown, hard in zip(names, objects, rng.random(len(names)) / 2, strict=True)
        for other in sorted(set(objects) - {shown}) * 20
    ]
    made.write_rows("trials.csv", "image object distractor choice", rows)
    causes = made.patches(len(images), 0)[1]
    page.give(network=with_an_it(), images=images, photos=images, file_names=names)
    page.give(objects=objects, things=objects, labels=objects, recordings=[recorded(1)])
    page.give(trials_1=made.repeats_of(causes, 0), trials_2=made.repeats_of(causes, 1))
    page.give(fit_images=recorded(2)[0], fit_labels=objects)
    page.swap('cal.PGD.curve("linf") + cal.PGD.curve("l2")', 'cal.PGD.curve("l2")[:2]')
    page.swap("ratios=[0, 1 / 4, 1], seeds=3, steps=600", "ratios=[1], seeds=1, steps=2")
