"""Raw voltage from Intan, SpikeGLX and Open Ephys recordings, through neo, and from NWB files."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streams.channels import Columns
from streams.clock import Number, exact, exact_rate
from streams.ephys.voltage.nwb import find_series
from streams.errors import InputError, import_extra, listed
from streams.io.binary import parsing
from streams.sources import Source
from streams.storage.files import PathLike, existing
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
    start: Number | Literal["recorded"] | None = None,
) -> Stream:
    """(samples, channels) microvolts from an Intan, SpikeGLX, Open Ephys or NWB recording.

    Parameters
    ----------
    signal
        Which group of channels, such as "imec1.ap". By default the only wide-band one.
    segment
        Which recording, from 0, if the folder has several.
    channels
        The names of those to read, in order.
    start
        The time of the first sample. "recorded" is the acquisition system's own clock, on which
        Open Ephys gives its events. By default it is 0, from which Kilosort counts, but an NWB
        file keeps the clock of its trials.
    """
    found = existing(path, "recording")
    if found.suffix.lower() == ".nwb":
        return _from_nwb(found, signal, segment, channels, start)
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
    columns = _choose_channels(found, described["name"].tolist(), channels)
    described = described if columns is None else described[columns]
    with parsing(found):
        source = _Voltage(found, reader, place, columns, described)
        begin = reader.get_signal_t_start(*place) if start == "recorded" else start or 0
    rate = exact_rate(float(reader.get_signal_sampling_rate(index)))
    return Stream(source, rate, exact(begin, "start"), Columns.of(name=described["name"].tolist()))


def _from_nwb(
    path: Path,
    signal: str | None,
    segment: int | None,
    channels: Sequence[str] | None,
    start: Number | Literal["recorded"] | None,
) -> Stream:
    if segment:
        raise InputError(f"{path} has no segments; choose its recording with signal=")
    found = find_series(path)
    series = list(found.values())[_choose_signal(path, list(found), signal)]
    columns = _choose_channels(path, series.names, channels)
    source, begin = series.source(columns), series.start if start in (None, "recorded") else start
    names = Columns.of(name=list(channels or series.names))
    return Stream(source, series.hertz(), exact(begin, "start"), names)


def _choose_channels(
    path: Path, names: list[str], channels: Sequence[str] | None
) -> list[int] | None:
    if unknown := [name for name in channels or () if name not in names]:
        raise InputError(f"{path} has no channel {unknown[0]!r}; it has {listed(names)}")
    return None if channels is None else [names.index(name) for name in channels]


def _open(path: Path) -> Any:
    rawio = import_extra("neo.rawio", "ephys", "Reading raw voltage")
    folder = path if path.is_dir() else path.parent
    headers = [path] if path.is_file() else sorted(folder.glob("[!.]*.rh[ds]"))
    if len(headers) > 1:
        raise InputError(f"{path} holds {len(headers)} Intan files; read them one at a time")
    if headers and headers[0].suffix in (".rhd", ".rhs"):
        reader = rawio.IntanRawIO(filename=str(headers[0]))
    elif path.is_file():
        raise InputError(
            f"{path} is not an .rhd, .rhs or .nwb file; for SpikeGLX and Open Ephys give the "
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
