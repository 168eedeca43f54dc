import pytest

from encoding.solvers import plan


@pytest.fixture
def as_if_large(monkeypatch):
    """Small problems take the path of large ones: float32, and screened penalties."""
    monkeypatch.setattr(plan, "_DOUBLE_BELOW", 0)
    monkeypatch.setattr(plan, "_SCREEN_ABOVE", 0)
