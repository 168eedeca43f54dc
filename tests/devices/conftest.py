from contextlib import ExitStack

import metered_cupy
import pytest


@pytest.fixture
def install():
    """Installs the stand-in for CuPy until the test ends, and returns its Meter."""
    with ExitStack() as stack:
        yield lambda **machine: stack.enter_context(metered_cupy.installed(**machine))


@pytest.fixture
def meter(install):
    return install()


@pytest.fixture
def torch_cards(monkeypatch):
    """Tells torch how many cards it has. Only choices can be tested so: nothing runs on them."""
    import torch

    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr("streams.compute.devices.Torch.free_memory", lambda _: 10**9)
        monkeypatch.setattr("streams.compute.devices.tensors._failure", lambda _: None)

    pretend(0)
    return pretend
