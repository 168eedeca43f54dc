"""Every public result meets the one protocol, on small simulated data, and so may a user's own."""

import dataclasses
import inspect
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from report_fits import fitted, following, stream

import calcarine as cal
from calcarine.reports.maps import heading
from calcarine.reports.sections import sections_of
from encoding.cortex.surfaces.surface import Mesh
from encoding.results import quantity_named

LAGS = cal.Lags(0, 1)
# Public records that are inputs, settings, data or fitted models, and no outcome of an analysis.
NO_RESULTS = """BackwardModel Bivariate CategoryDecoder Choices Classifier Cleaning Columns Estimate
EventTable Grayordinates HRF ImageSet Lags LiveDecoder Model PGD PSTH Plan Probe Quantity RGB Spikes
Stream Taxonomy Trials Vertices Volterra Voxels Weights LazyDesign PredictorFit Step Task
JobPlan Stage LagBasis Coupling PoissonGLM SpikeTrains BoostedVolterra KernelRidgeCV
GaussianReadout"""


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@cache
def study():
    runs = following(noise(2, 4, 12), runs=4)
    encoder = cal.Encoder({"low": cal.Raw(), "b": cal.Raw()}, LAGS)
    train, test = runs[:3], runs[3]
    model = cal.Encoder(cal.Raw(), LAGS).fit(train)
    return SimpleNamespace(encoder=encoder, train=train, test=test, model=model)


@cache
def pictures():
    def frames(seed):
        return np.random.default_rng(seed).integers(256, size=(80, 8, 8), dtype=np.uint8)

    def run(seed):
        response = frames(seed)[:, 2:5, 3:6].reshape(80, -1) + noise(80, 9)
        return cal.Run(stream(frames(seed)), stream(response))

    train = [run(0), run(1)]
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(train)
    decoder = cal.Decoder(model).fit(train)
    return SimpleNamespace(model=model, decoder=decoder, test=run(2), prior=stream(frames(3)))


def reconstruction():
    made = pictures()
    return made.decoder.reconstruct(made.test, cal.Prior(made.prior), top=3)


def categories():
    def run(seed):
        kinds = np.random.default_rng(seed).integers(3, size=120)
        table = cal.EventTable(np.arange(120), 1, np.array(["dog", "cat", "car"])[kinds])
        return cal.Run(table, stream(noise(3, 6)[kinds] + noise(120, 6)))

    runs, kinds = [run(seed) for seed in range(4)], {"dog": "pet", "cat": "pet", "car": "thing"}
    space = cal.Categories(kinds)
    return cal.decode_categories(runs[:3], runs[3:], space, cal.Lags(0, 0), n_permutations=20)


def orders():
    X = noise(200, 3)
    return cal.BoostedVolterra(2, max_rounds=2).fit(X, X[:, 0] + X[:, 1] ** 2), X


def evaluation():
    rows = [("cka", "set", "all", "A", "", 0.4, 1.0, 0.0, 9)]
    rows += [("accuracy", "set", "all", "", "", 0.8, 1.0, 0.5, 9)]
    return cal.Evaluation(pd.DataFrame(rows, columns=list(cal.Evaluation.quantities)), None)


def flat_hemisphere():
    points = np.column_stack([*np.indices((4, 4)).reshape(2, -1), noise(16) / 9])
    corners = np.arange(16).reshape(4, 4)[:3, :3].reshape(-1, 1)
    faces = np.vstack([corners + np.array(each) for each in ([0, 4, 5], [0, 5, 1])])
    return cal.FlatHemisphere(points[:, :2], faces, Mesh(points, faces), "left", "none", "none")


def repeats():
    return 5 + noise(1, 40, 3) + noise(6, 40, 3) / 3


def spiking():
    counts = np.random.default_rng(0).poisson(1, (2, 200, 3))
    train, test = (
        cal.Run(stream(x), stream(y)) for x, y in zip(noise(2, 200, 1), counts, strict=True)
    )
    return cal.Encoder(cal.Raw(), LAGS, cal.PoissonGLM([1], coupling=2)).fit(train), test


def output_curves():
    runs = [cal.Run(stream(x), stream(np.exp(x @ np.ones((1, 3))))) for x in noise(3, 200, 1)]
    return cal.Encoder(cal.Raw(), LAGS, nonlinearity=True).fit(runs).nonlinearity


def trials():
    times = np.random.default_rng(0).uniform(0, 60, (2, 2000))
    table = {"onset": np.arange(60), "side": np.arange(60) % 2}
    return cal.Spikes.from_times(list(times)).trials(table, "side")


def over_time():
    train, test = (each.run("side", 0, 0.4, width=0.2) for each in (trials()[:40], trials()[40:]))
    return cal.scores_over_time(cal.Encoder(cal.Events(), cal.Lags(0, 0)).fit(train).score(test))


def sound_fields():
    run = cal.Run(
        cal.Stream.from_array(noise(4000), 2000), cal.Stream.from_array(noise(200, 2), 100)
    )
    return cal.strf(cal.Encoder(cal.Cochleagram(3), cal.Lags(0, 0.02)).fit(run))


def curves():
    run = cal.Run(stream(noise(99, 1)), stream(noise(99, 1) ** 2))
    return cal.tuning_curves(cal.Encoder(cal.Basis(), cal.Lags(0, 0)).fit(run), run)


def study_result():
    scores = study().model.score(study().test)
    return cal.StudyResult(
        None, {"a": 1}, scores, scores.maps, [], scores.channels, scores.quantities
    )


MAKERS = {
    "Scores": lambda s: s.encoder.fit(s.train).score(s.test),
    "CrossValidation": lambda s: cal.cross_validate(s.encoder, s.train),
    "Significance": lambda s: cal.permutation_test(s.model, s.test, n_permutations=50),
    "Intervals": lambda s: cal.bootstrap(s.model, s.test),
    "Comparison": lambda s: cal.compare(s.model, s.encoder.fit(s.train), s.test),
    "Partition": lambda s: cal.partition_variance(s.encoder, s.train, s.test),
    "NoiseCeiling": lambda s: cal.noise_ceiling(repeats()),
    "OrderScores": lambda s: cal.score_orders(*orders(), noise(200)),
    "Components": lambda s: cal.volterra(orders()[0]).components(2, 2),
    "Directions": lambda s: cal.kernel_directions(cal.KernelRidgeCV().fit(noise(60, 3), noise(60))),
    "ReceptiveFields": lambda s: cal.receptive_fields(pictures().model),
    "Tuning": lambda s: cal.probe(pictures().model, 0, experiments=["gratings"]),
    "SiteQuality": lambda s: cal.site_quality(repeats()),
    "Fingerprints": lambda s: cal.compare_days({1: repeats(), 2: repeats()}, 50),
    "SemanticSpace": lambda s: cal.SemanticSpace(s.model, n_components=2),
    "ComponentMaps": lambda s: cal.SemanticSpace(s.model, n_components=2).project(s.model),
    "ComponentTest": lambda s: cal.SemanticSpace(s.model, n_components=2).test(),
    "Identification": lambda s: cal.Decoder(s.model).fit(s.train).identify(s.test),
    "Decoded": lambda s: cal.BackwardModel(lags=LAGS).cross_validate(s.train),
    "Reconstruction": lambda s: reconstruction(),
    "DecodedCategories": lambda s: categories(),
    "Classification": lambda s: cal.classify(noise(20, 2), np.arange(20) % 2),
    "TimeCourse": lambda s: cal.TimeCourse(np.arange(3.0), np.eye(3), 0.5),
    "WordRetrieval": lambda s: cal.WordRetrieval(*np.ones((4, 3), int), 9, 0, 1, *[0.5] * 5),
    "Similarity": lambda s: cal.neural_similarity(noise(40, 5), repeats()),
    "Consistency": lambda s: cal.Consistency(0.5, 0.4, 0.64, 0.0, 20, 400),
    "Robustness": lambda s: cal.Robustness((cal.PGD(),), noise(9) > 0, noise(1, 9) > 1, 0.5),
    "Evaluation": lambda s: evaluation(),
    "Sweep": lambda s: cal.Sweep(evaluation().table.assign(condition="aligned", ratio=1, seed=0)),
    "FlatHemisphere": lambda s: flat_hemisphere(),
    "Distortion": lambda s: flat_hemisphere().distortion,
    "SpikeFilters": lambda s: cal.spike_filters(spiking()[0]),
    "TimeRescaling": lambda s: cal.time_rescaling(*spiking()),
    "Nonlinearity": lambda s: output_curves(),
    "Rasters": lambda s: cal.rasters(trials(), 0, 0.4),
    "ScoresOverTime": lambda s: over_time(),
    "STRF": lambda s: sound_fields(),
    "TuningCurves": lambda s: curves(),
    "StudyResult": lambda s: study_result(),
}
OF_NETWORKS = {"Similarity", "Consistency", "Robustness", "Evaluation", "Sweep"}


def test_every_public_record_is_a_result_or_is_known_to_be_none():
    pytest.importorskip("torch")
    classes = {name: each for name in cal.__all__ if inspect.isclass(each := getattr(cal, name))}
    results = {name for name, each in classes.items() if issubclass(each, cal.Result)}
    assert results - {"Result"} == set(MAKERS)
    records = {name for name, each in classes.items() if dataclasses.is_dataclass(each)}
    spaces = {name for name, each in classes.items() if issubclass(each, cal.FeatureSpace)}
    assert not records - results - spaces - set(NO_RESULTS.split())


@pytest.mark.parametrize("name", MAKERS)
def test_it_has_a_titled_table_maps_and_a_plot_and_is_reported(name):
    if name in OF_NETWORKS:
        pytest.importorskip("torch")
    result = MAKERS[name](study())
    assert type(result) is getattr(cal, name)
    for each in (result, *(each for each in result.details if isinstance(each, cal.Result))):
        described = [] if each.channels is None else list(each.channels.describe())
        columns = [str(column) for column in each.table if column not in described]
        assert len(each.table) and columns and all(each.quantities[c].title for c in columns)
        assert bool(each.maps) == (each.channels is not None)
        for column, values in each.maps.items():
            assert values.shape == (len(each.channels),) and each.main_map in each.maps
            np.testing.assert_array_equal(each.table[column], values)

    figure, (section,) = result.plot(), sections_of(result, study().model)
    assert isinstance(figure, Figure | None) and len(section["pictures"]) == (figure is not None)
    shown = {each["title"] for each in section["maps"]} | set(dict(section["figures"]))
    shown |= {column for table in section["tables"] for column in table["columns"]}
    last = str(result.table.dropna(axis=1, how="all").columns[-1])
    assert heading(last, result.quantities[last]) in shown


@pytest.mark.parametrize("name", ["Partition", "Intervals", "NoiseCeiling", "OrderScores"])
def test_a_column_read_from_a_folder_is_titled_as_its_result_has_it(name):
    quantities = MAKERS[name](study()).quantities
    # A feature space called "low" shares its column's name with a bound, and only a result knows.
    for column in quantities.keys() - {"r2_low"}:
        assert quantity_named(column, ["low", "b"]) == quantities[column]
    if name == "Partition":
        assert quantities["r2_low"].title == "held-out R²: low"


@dataclasses.dataclass
class Latency(cal.Result):
    channels: object
    peak: np.ndarray
    r: np.ndarray

    @property
    def quantities(self):
        return {"peak": cal.Quantity("peak latency", "s"), "r": cal.Quantity("radius", "mm", "log")}


def test_a_users_result_goes_on_the_map_under_its_own_titles(written):
    model, run = fitted(cal.Columns(3, {}))
    ours = Latency(model.channels, np.array([0.1, 0.2, 0.4]), np.array([1.0, 10, 100]))
    others = dataclasses.replace(ours, channels=cal.Columns.of(name=list("xyz")))
    mapped, listed = written(model, run, results=[ours, others])["sections"].values()
    titles = [(each["title"], each["log"]) for each in mapped["maps"]]
    assert titles == [("Peak latency (s)", False), ("Radius (mm)", True)] and not mapped["tables"]
    np.testing.assert_allclose(mapped["maps"][0]["values"], ours.peak, rtol=1e-4)
    assert listed["tables"][0]["columns"] == ["channel", "name", "Peak latency (s)", "Radius (mm)"]
    assert not listed["maps"] and ours.plot().axes[0].get_xlabel() == "peak latency (s)"


def test_a_users_result_may_set_each_part_itself():
    class Own(cal.Result):
        def __init__(self, channels, values):
            self.channels, self.maps, self.details = channels, {"gain": values}, [{"n": 3}]
            self.table = pd.DataFrame({"gain": values, "note": "kept"})

    model = study().model
    (section,) = sections_of(Own(model.channels, np.ones(12)), model)
    assert section["maps"][0]["title"] == "gain" and section["figures"] == [("n", "3")]
    assert section["tables"][0]["rows"][0] == ["1.0", "kept"]
    with pytest.raises(cal.InputError, match="'gain' must hold a number for each of the 12"):
        sections_of(Own(model.channels, np.ones(5)), model)
    with pytest.raises(cal.InputError, match="does not say what they are of"):
        sections_of(Own(None, np.ones(12)), model)
    with pytest.raises(cal.InputError, match="cannot show a ndarray; pass a `Result`"):
        sections_of(np.ones(12), model)


@pytest.mark.parametrize("values", [[np.nan] * 2, [0, 0], [1e20] * 2, [1, 1 + 1e-15], [1, np.inf]])
def test_the_default_plot_counts_every_finite_value(values):
    axes = Latency(cal.Columns(2, {}), np.array(values), None).plot().axes[0]
    assert sum(bar.get_height() for bar in axes.patches) == np.isfinite(values).sum()


def test_a_flatmap_draws_a_results_main_map_with_its_label():
    vertices = cal.Vertices(dict.fromkeys(("left", "right"), np.ones(10242, bool)))
    result = Latency(vertices, noise(20484), np.ones(20484))
    drawn = cal.flatmap(result, height=64)
    expected = cal.flatmap(result.peak, height=64, label="peak latency (s)")
    for figure in (drawn, expected):
        figure.canvas.draw()
    np.testing.assert_array_equal(drawn.canvas.buffer_rgba(), expected.canvas.buffer_rgba())
    with pytest.raises(cal.InputError, match="TimeCourse has no map"):
        cal.flatmap(MAKERS["TimeCourse"](None))
