import os
from pathlib import Path

import pytest
from hypothesis import settings

from streams.compute.devices import resolve_device
from streams.errors import InputError

os.environ["MPLBACKEND"] = "agg"
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has a cache folder of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CALCARINE_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings."""
    folder = os.environ.get("CALCARINE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("CALCARINE_DATA does not name the folder of real recordings")
    return Path(folder).resolve()


@pytest.fixture(
    params=[
        "strict",
        "torch:cpu",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "torch:cuda")),
    ]
)
def other_device(request):
    """A device that is not NumPy's: the strict stand-in, torch, and a real GPU if there is one."""
    if request.param == "strict":
        from strict_device import StrictDevice

        return StrictDevice()
    try:
        return resolve_device(request.param)
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def cluster():
    """Two one-thread workers, each a process."""
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as started:
        yield started
