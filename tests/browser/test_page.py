"""The report as a user meets it. Places on the screen are worked out from the brain's own mesh."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import colormaps
from PIL import Image
from report_fits import AWKWARD, fitted, following

import calcarine as cal
from encoding.cortex.surfaces.catalogue import open_surface

pytestmark = pytest.mark.browser

_PIXELS = """(all) => all.map(
  (each) => Array.from(each.getContext("2d").getImageData(0, 0, each.width, each.height).data))"""


@dataclass
class Brain:
    path: Path
    model: cal.Model
    run: cal.Run
    scores: cal.Scores
    points: np.ndarray
    """Each channel's place, from the middle of the flatmap, in its heights, with y down."""
    shape: float
    inner: np.ndarray
    """The channels that are well inside the flat surface, the best first."""

    def at(self, tab, channel):
        box = tab.page.locator("#brain").bounding_box()
        size = np.array([box["width"], box["height"]])
        scale = min(size[1], size[0] / self.shape)
        return [box["x"], box["y"]] + size / 2 + scale * self.points[channel]


@pytest.fixture(scope="module")
def brain(tmp_path_factory):
    folder, whole = tmp_path_factory.mktemp("brain"), np.ones(10242, bool)
    model, run = fitted(cal.Vertices({"left": whole, "right": whole}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALCARINE_CACHE", str(folder))
        path, flat = cal.report(model, run, folder / "r.html"), open_surface("fsaverage5").flat()
    low, high = flat.points[flat.used].min(axis=0), flat.points[flat.used].max(axis=0)
    points = (flat.points - (low + high) / 2) / (high - low)[1] * [1, -1]
    edges = np.linalg.norm(points[flat.faces] - points[np.roll(flat.faces, 1, axis=1)], axis=2)
    cramped = flat.faces[edges.min(axis=1) < 0.012]
    inner = np.bincount(flat.faces.ravel(), minlength=len(points)) == 6
    inner[cramped] = False
    scores = model.score(run)
    ranked = np.argsort(-scores.r)
    return Brain(path, model, run, scores, points, np.divide(*(high - low)), ranked[inner[ranked]])


def number(text):
    return float(text.replace("−", "-"))


def value(tab, name="channel"):
    return number(tab.page.locator(f"#values [data-map='{name}'] dd").inner_text())


def clicked(tab, point):
    tab.page.mouse.click(*point)
    return value(tab)


def colour(tab, point):
    tab.drawn()
    shot = tab.page.screenshot(clip={"x": point[0], "y": point[1], "width": 1, "height": 1})
    return Image.open(io.BytesIO(shot)).convert("RGB").getpixel((0, 0))


def plotted(tab, name):
    """A line of the response plot, in the units that its axis shows."""
    plot = tab.page.locator("#responses svg")
    marks = plot.locator("text[text-anchor='end']").all()
    axis = [(float(mark.get_attribute("y")) - 4, number(mark.text_content())) for mark in marks]
    path = plot.locator(f"path[data-name='{name}']").get_attribute("d")
    heights = np.array(re.findall(r" (-?[\d.]+)", path), float)
    return np.polyval(np.polyfit(*np.transpose(axis), 1), heights)


def column(tab, title, within="#channels"):
    heads = tab.page.locator(f"{within} th").all_text_contents()
    return tab.page.locator(f"{within} td:nth-child({heads.index(title) + 1})").all_text_contents()


def test_a_click_shows_the_vertexs_true_scores_tuning_and_responses(show, brain):
    tab, model = show(brain.path), brain.model
    weights = model.weights().values * model.solution.scales[0][:, None]
    measured, predicted = np.asarray(brain.run.response), np.asarray(model.predict(brain.run))
    for channel in brain.inner[1:4]:
        assert clicked(tab, brain.at(tab, channel)) == channel
        side, vertex = divmod(channel, 10242)
        assert f"{['left', 'right'][side]}, vertex {vertex}" in tab.page.inner_text("#selected")
        assert value(tab, "r") == pytest.approx(brain.scores.r[channel], abs=6e-4)
        assert value(tab, "r2") == pytest.approx(brain.scores.r2[channel], abs=6e-4)
        assert value(tab, "penalty") == pytest.approx(model.alpha[channel], rel=6e-3)
        dots = tab.page.locator("#tuning [data-name='house'] title").all_text_contents()
        shown = [number(text.split(": ")[1]) for text in dots]
        np.testing.assert_allclose(shown, weights[:, 1, channel], rtol=6e-3)
        np.testing.assert_allclose(plotted(tab, "measured"), measured[:, channel], atol=0.1)
        assert np.ptp(plotted(tab, "predicted") - predicted[:, channel]) < 0.2
    tab.page.select_option("#smoothing", "3")
    smooth = np.convolve(measured[:, channel], np.ones(3) / 3, "valid")
    np.testing.assert_allclose(plotted(tab, "measured")[1:-1], smooth, atol=0.1)
    tab.page.check("#matched")
    assert plotted(tab, "predicted").std() == pytest.approx(
        plotted(tab, "measured").std(), rel=0.01
    )

    worst = brain.inner[-1]
    assert clicked(tab, brain.at(tab, worst)) == worst
    assert value(tab, "r") == pytest.approx(brain.scores.r[worst], abs=6e-4)
    assert "best 2,000 vertices" in tab.page.inner_text("#tuning")
    assert tab.page.locator("#responses path").count() == 0


def test_the_map_pans_zooms_and_is_coloured_by_its_scale(show, brain):
    tab = show(brain.path)
    mouse, middle = tab.page.mouse, brain.inner[len(brain.inner) // 2]
    apart = np.linalg.norm(brain.points[brain.inner] - brain.points[middle], axis=1)
    near = brain.inner[np.argsort(apart)[12]]
    origin, other = brain.at(tab, middle).round(), brain.at(tab, near)
    mouse.move(*origin)
    mouse.wheel(0, -np.log(3) / 0.002)
    tab.drawn()
    zoomed = origin + 3 * (other - origin)
    expected = colormaps["inferno"](brain.scores.r[middle] / number(tab.page.input_value("#high")))
    np.testing.assert_allclose(colour(tab, origin), np.multiply(expected[:3], 255), atol=6)
    tab.page.fill("#threshold", "0.999")
    assert len(set(colour(tab, origin))) == 1  # the grey of the curvature
    assert clicked(tab, zoomed) == near

    mouse.move(*origin)
    mouse.down()
    mouse.move(*(origin + np.array([40, -25])), steps=3)
    mouse.up()
    assert value(tab) == near  # a drag is no click
    assert clicked(tab, origin + np.array([40, -25])) == middle
    tab.page.get_by_role("button", name="Whole").click()
    assert clicked(tab, other) == near


def test_the_keyboard_alone_selects_zooms_and_sorts(show, brain):
    tab = show(brain.path)
    keys, start = tab.page.keyboard, brain.inner[5]
    tab.page.locator("#find").focus()
    keys.type(f"{['left', 'right'][start // 10242]} {start % 10242}")
    assert column(tab, "channel") == [str(start)]
    while not tab.page.evaluate("document.activeElement.closest('tbody') !== null"):
        keys.press("Tab")
    keys.press("Enter")
    assert value(tab) == start
    tab.page.locator("#brain").focus()
    for _ in range(3):
        keys.press("ArrowRight")
    across, down = brain.points[int(value(tab))] - brain.points[start]
    assert 0.1 > across > abs(down)
    other = brain.inner[-1]
    for key in ("+", "+", "Shift+ArrowUp"):
        keys.press(key)
    assert clicked(tab, brain.at(tab, other)) != other
    keys.press("0")
    assert clicked(tab, brain.at(tab, other)) == other
    tab.page.fill("#find", "")
    tab.page.get_by_role("button", name="Held-out r").first.press("Enter")
    assert int(column(tab, "channel")[0]) == brain.scores.r.argmin()


def test_a_volume_with_no_surface_has_slices_to_click(show, tmp_path):
    model, run = fitted(cal.Voxels(np.ones((8, 4, 1), bool), np.diag([-2.0, 2, 2, 1])))
    tab = show(cal.report(model, run, tmp_path / "r.html"))
    box, r = tab.page.locator("#brain").bounding_box(), model.score(run).r.reshape(8, 4)
    side = box["height"] / 6
    for i, j in ((0, 0), (6, 3)):  # i runs to the left, and j to the front
        x, y = box["width"] / 2 - (i - 3.5) * side, box["height"] / 2 - (j - 1.5) * side
        tab.page.mouse.click(box["x"] + x, box["y"] + y)
        assert tab.page.inner_text("#selected") == f"Voxel i {i}, j {j}, k 0"
        assert value(tab, "r") == pytest.approx(r[i, j], abs=6e-4)


def test_units_sort_and_each_row_has_its_receptive_field(show, tmp_path):
    weights = (np.eye(30) * np.linspace(0.6, 3, 30)).reshape(1, 5, 6, 30)
    runs = following(weights, cal.Columns.of(name=[f"unit {30 - at}" for at in range(30)]))
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(runs[:2])
    tab, r = show(cal.report(model, runs[2], tmp_path / "r.html")), model.score(runs[2]).r
    assert column(tab, "channel") == list(map(str, np.argsort(-r)[:25]))
    tab.page.get_by_role("button", name="Next").click()
    np.testing.assert_allclose(
        list(map(number, column(tab, "Held-out r"))), np.sort(r)[4::-1], atol=6e-4
    )
    tab.page.get_by_role("button", name="name").click()
    assert column(tab, "name")[:11] == [f"unit {at}" for at in range(1, 12)]
    fields = tab.page.eval_on_selector_all("#channels canvas", _PIXELS)
    reddest = np.reshape(fields, (25, 30, 4))[..., 1].argmin(axis=1)
    assert reddest.tolist() == list(range(29, 4, -1))
    tab.page.get_by_role("cell", name="unit 7", exact=True).click()
    assert value(tab) == 23 and value(tab, "r") == pytest.approx(r[23], abs=6e-4)


def test_labels_stay_text_and_result_tables_sort(show, tmp_path):
    model, run = fitted(cal.Columns.of(name=AWKWARD), AWKWARD, AWKWARD[0])
    table = pd.DataFrame({AWKWARD[1]: AWKWARD, "auc": [0.7, 10, np.nan, 9, -1]})
    results = {AWKWARD[0]: [table, dict(zip(AWKWARD, AWKWARD, strict=True))]}
    results[AWKWARD[2]] = model.score(run).table.assign(PC1=[5, 4, 3, 2, 1])
    options = {"title": AWKWARD[0], "maps": {AWKWARD[1]: np.arange(5)}, "results": results}
    tab = show(cal.report(model, run, tmp_path / "r.html", **options))
    page = tab.page
    assert page.title() == f"{AWKWARD[0]} · calcarine"
    assert page.locator("script").count() == 2 and page.locator("img, b").count() == 0
    for selector in ("h1", "#tuning h3", "#results h2"):
        assert page.inner_text(selector) == AWKWARD[0]
    assert sorted(page.locator(".bars .name").all_text_contents()) == sorted(AWKWARD)
    assert sorted(column(tab, "name")) == sorted(AWKWARD)
    assert page.locator("#results dd").all_text_contents() == AWKWARD
    page.fill("#find", "$&")
    page.locator("#channels tbody button").click()
    assert page.inner_text("#selected") == AWKWARD[3]
    assert value(tab, "PC1") == 2 and page.locator("#values [data-map='r']").count() == 1
    page.get_by_role("button", name="auc").click()
    assert column(tab, AWKWARD[1], "#results") == [AWKWARD[at] for at in (1, 3, 0, 4, 2)]


def test_a_fit_with_no_scores_opens_in_the_dark_on_a_small_screen(show, tmp_path):
    runs = following(np.ones((1, 2, 2)), cal.Voxels(np.ones((2, 1, 1), bool), np.eye(4)))
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor=cal.BoostedVolterra(1, max_rounds=1))
    path = cal.report(model.fit(runs), path=tmp_path / "r.html")
    page = show(path, color_scheme="dark", viewport={"width": 400, "height": 700}).page
    assert "no held-out responses" in page.inner_text("#responses")
    assert page.locator("#tuning .bars .value").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(15, 18, 24)"
    page.get_by_role("button", name="Dark").click()
    assert page.evaluate(background) == "rgb(243, 244, 247)"
