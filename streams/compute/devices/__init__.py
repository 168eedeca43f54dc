"""Where arithmetic runs. Numerical code is written once, against the array API standard."""

from streams.compute.devices.base import (
    HOST,
    Array,
    Device,
    add_up,
    dtype_of,
    is_device_array,
    is_on_card,
    like,
    rows_of,
    to_host,
    with_rows,
)
from streams.compute.devices.choice import check_device_name, resolve_device
from streams.compute.devices.cuda import Cuda
from streams.compute.devices.tensors import Torch

__all__ = [
    "HOST",
    "Array",
    "Cuda",
    "Device",
    "Torch",
    "add_up",
    "check_device_name",
    "dtype_of",
    "is_device_array",
    "is_on_card",
    "like",
    "resolve_device",
    "rows_of",
    "to_host",
    "with_rows",
]
