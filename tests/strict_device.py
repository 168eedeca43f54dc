"""A stand-in for a GPU: its arrays refuse to mix with NumPy's, or to leave the array API."""

import os
from dataclasses import dataclass

import array_api_strict
import numpy as np

from streams.compute.devices import Device, to_host

ELSEWHERE = array_api_strict.Device("device1")


@dataclass(frozen=True)
class StrictDevice(Device):
    name: str = "strict"

    @property
    def xp(self):
        return array_api_strict

    def put(self, values, dtype=None):
        return array_api_strict.asarray(np.array(to_host(values), dtype=dtype), device=ELSEWHERE)

    def zeros(self, shape, dtype):
        return self.put(np.zeros(shape, dtype))


@dataclass(frozen=True)
class FarDevice(StrictDevice):
    """A card that the process `client` cannot reach."""

    client: int = 0

    def _reach(self):
        assert os.getpid() != self.client, "the client used the workers' card"

    @property
    def xp(self):
        self._reach()
        return super().xp

    def put(self, values, dtype=None):
        self._reach()
        return super().put(values, dtype)

    def free_memory(self):
        self._reach()
        return 10**9
