import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_haxby(data):
    figures = runpy.run_path(str(EXAMPLES / "haxby.py"))["main"]()
    assert figures["Python"] >= 0.18
    assert figures["command line"] == pytest.approx(figures["Python"], abs=1e-4)
    assert abs(figures["shuffled"]) < 0.03


def test_prf(data):
    figures = runpy.run_path(str(EXAMPLES / "prf.py"))["main"](shuffles=3)
    assert figures["command line"] == pytest.approx(figures["Python"], abs=1e-3)
    assert max(map(abs, figures["shuffled mean"])) < 0.44
    assert min(figures["Python"]) >= 0.88
