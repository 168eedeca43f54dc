import pytest

from encoding.solvers.ridge import planning


@pytest.fixture
def as_if_large(monkeypatch):
    """Small problems take the path of large ones: float32, and screened penalties."""
    monkeypatch.setattr(planning, "_DOUBLE_BELOW", 0)
    monkeypatch.setattr(planning, "_SCREEN_ABOVE", 0)
