"""The other tests here are worth only as much as the stand-in is strict."""

import sys
from concurrent.futures import ThreadPoolExecutor

import array_api_compat
import metered_cupy
import numpy as np
import pytest

from streams.compute.devices import Cuda, to_host


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + np.ones(3),
        lambda x: np.ones(3) @ x,
        lambda x: x.__setitem__(..., np.ones(3)),
        lambda x: Cuda().xp.concat([x, np.ones(3)]),
        np.asarray,
        np.sqrt,
        np.sum,
    ],
)
def test_its_arrays_do_not_mix_with_numpys(misuse, meter):
    with pytest.raises(TypeError):
        misuse(Cuda().put(np.ones(3)))


def test_it_counts_operations_waits_and_bytes(meter):
    import cupy

    x = cupy.asarray(np.ones((4, 5)))
    view = x.T[1:].reshape(4, 4)[0]
    assert not hasattr(cupy, "vecdot")
    assert +meter.counts == {"uploaded": 160} and meter.live == [160, 0]
    x += 1
    assert float(cupy.sum(x[x > 0])) == 40
    assert meter.counts == {"uploaded": 160, "operations": 4, "waits": 2, "downloaded": 8}
    del x
    assert meter.live == [160, 0]
    del view
    assert meter.live == [0, 0]


def test_a_card_runs_out_of_memory(install):
    install(memory=1000)
    with pytest.raises(MemoryError):
        Cuda().zeros((200,), float)


def test_each_thread_computes_on_its_own_current_card(meter):
    x = Cuda("cuda:1").put(np.ones(3))
    assert (x + 1).device.id == 1
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="current card"):
        pool.submit(lambda: x + 1).result()


def test_it_leaves_no_trace():
    def traces():
        return {name: each for name, each in sys.modules.items() if "cupy" in name}

    before = traces()
    with metered_cupy.installed():
        x = Cuda().xp.ones(3)
        assert to_host(array_api_compat.array_namespace(x).sum(x)) == 3
    assert traces() == before
    assert not hasattr(array_api_compat, "cupy") and not array_api_compat.is_cupy_array(x)
