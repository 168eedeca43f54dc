"""A stand-in for a GPU: its arrays refuse to mix with NumPy's, or to leave the array API."""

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
