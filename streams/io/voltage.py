"""Raw voltage from Intan, SpikeGLX and Open Ephys recordings, through neo."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streams.channels import Columns
from streams.clock import Number, exact, exact_rate
from streams.errors import InputError, import_extra, listed
from streams.files import PathLike, existing
from streams.io.binary import parsing
from streams.sources import Source
from streams.stream import Stream

_MICROVOLTS = {"uV": 1.0, "mV": 1e3, "V": 1e6}
# Words in the names of signals that are not the wide-band electrodes.
_AUXILIARY = ("sync", "adc", "aux", "nidq", "obx", "supply", "usb ", "stim", "dc ", ".lf", "lfp")


def read_voltage(
    path: PathLike,
    *,
    signal: str | None = None,
    segment: int | None = None,
    channels: Sequence[str] | None = None,
    start: Number | Literal["recorded"] = 0,
) -> Stream:
    """(samples, channels) microvolts from an Intan file, or a SpikeGLX or Open Ephys folder.

    Parameters
    ----------
    signal
        Which group of channels, such as "imec1.ap". By default the only wide-band one.
    segment
        Which recording, from 0, if the folder has several.
    channels
        The names of those to read, in order.
    start
        The time of the first sample. Kilosort counts from 0. "recorded" is the acquisition
        system's own clock, on which Open Ephys gives its events.
    """
    found = existing(path, "recording")
    reader = _open(found)
    header = reader.header
    index = _choose_signal(found, header["signal_streams"]["name"].tolist(), signal)
    blocks = range(reader.block_count())
    segments = [(block, at) for block in blocks for at in range(reader.segment_count(block))]
    if (segment is None and len(segments) > 1) or (segment or 0) not in range(len(segments)):
        raise InputError(
            f"{found} holds {len(segments)} recording(s); choose with segment=, from 0 to "
            f"{len(segments) - 1}"
        )
    place = (*segments[segment or 0], index)
    described = header["signal_channels"]
    described = described[described["stream_id"] == header["signal_streams"]["id"][index]]
    names = described["name"].tolist()
    for name in [name for name in channels or () if name not in names][:1]:
        raise InputError(f"{found} has no channel {name!r}; it has {listed(names)}")
    columns = None if channels is None else [names.index(name) for name in channels]
    described = described if columns is None else described[columns]
    with parsing(found):
        source = _Voltage(found, reader, place, columns, described)
        begin = reader.get_signal_t_start(*place) if start == "recorded" else start
    rate = exact_rate(float(reader.get_signal_sampling_rate(index)))
    return Stream(source, rate, exact(begin, "start"), Columns.of(name=described["name"].tolist()))


def _open(path: Path) -> Any:
    rawio = import_extra("neo.rawio", "ephys", "Reading raw voltage")
    folder = path if path.is_dir() else path.parent
    headers = [path] if path.is_file() else sorted(folder.glob("*.rh[ds]"))
    if len(headers) > 1:
        raise InputError(f"{path} holds {len(headers)} Intan files; read them one at a time")
    if headers and headers[0].suffix in (".rhd", ".rhs"):
        reader = rawio.IntanRawIO(filename=str(headers[0]))
    elif path.is_file():
        raise InputError(
            f"{path} is not an Intan .rhd or .rhs file; for SpikeGLX and Open Ephys give the "
            "recording's folder, and for plain arrays use read_array"
        )
    elif any(folder.rglob("structure.oebin")):
        reader = rawio.OpenEphysBinaryRawIO(dirname=str(folder))
    elif any(folder.rglob("*.meta")):
        reader = rawio.SpikeGLXRawIO(dirname=str(folder))
    elif any(folder.glob("*.continuous")):
        reader = rawio.OpenEphysRawIO(dirname=str(folder))
    else:
        raise InputError(
            f"{path} holds no Intan (.rhd, .rhs), SpikeGLX (.meta) or Open Ephys "
            "(structure.oebin, .continuous) recording"
        )
    with parsing(path):
        reader.parse_header()
    return reader


def _choose_signal(path: Path, names: list[str], signal: str | None) -> int:
    if signal is not None:
        fitting = [name for name in names if name == signal]
    elif len(fitting := names) > 1:
        fitting = [name for name in names if not any(w in name.lower() for w in _AUXILIARY)]
    if len(fitting) != 1:
        raise InputError(f"{path}: choose with signal= from {listed(names)}")
    return names.index(fitting[0])


class _Voltage(Source):
    """It travels as a path, and opens the recording again where it arrives."""

    def __init__(
        self,
        path: Path,
        reader: Any,
        place: tuple[int, int, int],
        columns: list[int] | None,
        described: NDArray[Any],
    ) -> None:
        self.path, self.name, self.place, self.columns = path, str(path), place, columns
        self.shape = (int(reader.get_signal_size(*place)), len(described))
        self.dtype = np.dtype(np.float32)
        scale = np.array([_MICROVOLTS.get(str(unit), 1.0) for unit in described["units"]])
        self.gain = (described["gain"] * scale).astype(np.float32)
        # Taken off before scaling, the offset of unsigned samples costs no precision.
        self.zero = (-described["offset"] / described["gain"]).astype(np.float32)
        self._reader, self._lock = reader, threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def read(self, start: int, stop: int) -> NDArray[Any]:
        block, segment, signal = self.place
        with self._lock, parsing(self.path):
            if self._reader is None:
                self._reader = _open(self.path)
            raw = self._reader.get_analogsignal_chunk(
                block, segment, start, stop, signal, self.columns
            )
        values = np.subtract(np.asarray(raw), self.zero, dtype=np.float32)
        values *= self.gain
        return np.asarray(values)
