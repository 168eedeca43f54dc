import json
import pickle
import struct
from datetime import UTC, datetime

import numpy as np
import pytest
from scipy import signal

import calcarine as cal
from streams.ephys.detection import noise_levels

RATE = 20_000
RAW = np.random.default_rng(0).integers(-500, 500, (2048, 3)).astype("<i2")


def write_intan(folder):
    def text(value):
        return struct.pack("<I", 2 * len(value)) + value.encode("utf-16-le")

    header = struct.pack("<I2hfh6fh2f", 0xC6912702, 3, 0, RATE, 0, *[1.0] * 6, 0, 1e3, 1e3)
    header += 3 * text("") + struct.pack("<2h", 0, 0) + text("n/a") + struct.pack("<h", 1)
    header += text("Port A") + text("A") + struct.pack("<3h", 1, 3, 3)
    for at in range(3):
        header += 2 * text(f"A-00{at}") + struct.pack("<10h2f", at, at, 0, 1, at, *[0] * 7)
    blocks = np.zeros(16, [("time", "<i4", 128), ("volts", "<u2", (3, 128))])
    blocks["time"] = np.arange(2048).reshape(16, 128)
    blocks["volts"] = (RAW.astype(int) + 32768).reshape(16, 128, 3).transpose(0, 2, 1)
    (folder / "a.rhd").write_bytes(header + blocks.tobytes())
    return folder / "a.rhd", 0.195, "A-002"


def write_spikeglx(folder, trigger=0):
    stem = f"a_g0_t{trigger}.imec0.ap"
    np.column_stack([RAW + trigger, np.zeros(2048, "<i2")]).tofile(folder / f"{stem}.bin")
    meta = {
        "fileName": f"D:/data/{stem}.bin",
        "typeThis": "imec",
        "nSavedChans": 4,
        "snsApLfSy": "3,0,1",
        "imSampRate": RATE,
        "imAiRangeMax": 0.6,
        "imDatPrb_pn": "NP1010",
        "firstSample": 5 * RATE,
        "~imroTbl": "(0,3)" + "".join(f"({at} 0 0 500 250 1)" for at in range(3)),
        "~snsChanMap": "(3,0,1)(AP0;0:0)(AP1;1:1)(AP2;2:2)(SY0;3:3)",
    }
    (folder / f"{stem}.meta").write_text("".join(f"{k}={v}\n" for k, v in meta.items()))
    return folder, 0.6e6 / 512 / 500, "AP2"


def write_open_ephys(folder):
    recording = folder / "Record Node 101/experiment1/recording1"
    place = recording / "continuous/Board-100.Rhythm"
    place.mkdir(parents=True)
    np.column_stack([RAW, np.zeros(2048, "<i2")]).tofile(place / "continuous.dat")
    np.save(place / "sample_numbers.npy", 5 * RATE + np.arange(2048))
    names = ("CH1", "CH2", "CH3", "ADC1")
    channels = [{"channel_name": name, "bit_volts": 0.25, "units": ""} for name in names]
    stream = {"folder_name": f"{place.name}/", "sample_rate": RATE, "channels": channels}
    structure = {"continuous": [stream], "events": [], "spikes": []}
    (recording / "structure.oebin").write_text(json.dumps(structure))
    return folder, 0.25, "CH3"


def write_old_open_ephys(folder):
    fields = [
        ("time", "<i8"),
        ("n", "<u2"),
        ("run", "<u2"),
        ("volts", ">i2", 1024),
        ("end", "u1", 10),
    ]
    for at in range(3):
        header = {"version": 0.4, "channel": f"'CH{at + 1}'", "sampleRate": RATE, "bitVolts": 0.25}
        header |= {"date_created": "'1-Jan-2020 120000'"}
        records = np.zeros(2, fields)
        records["time"], records["n"], records["volts"] = (0, 1024), 1024, RAW[:, at].reshape(2, -1)
        text = "".join(f"header.{key} = {value};\n" for key, value in header.items()).ljust(1024)
        (folder / f"100_CH{at + 1}.continuous").write_bytes(text.encode() + records.tobytes())
    return folder, 0.25, "CH3"


@pytest.mark.parametrize(
    "write", [write_intan, write_spikeglx, write_open_ephys, write_old_open_ephys]
)
def test_each_format_gives_microvolts(tmp_path, write):
    pytest.importorskip("neo")
    path, gain, name = write(tmp_path)
    voltage = cal.read_voltage(path)
    assert (voltage.rate, voltage.start, voltage.kind) == (RATE, 0, "signal")
    packed = pickle.dumps(voltage.rechunk(300))
    assert len(packed) < 3000
    np.testing.assert_allclose(pickle.loads(packed), gain * RAW, rtol=1e-6)
    one = cal.read_voltage(path, channels=[name])
    np.testing.assert_allclose(one, gain * RAW[:, 2:], rtol=1e-6)
    assert len(cal.detect_spikes(voltage, -2)[name]) > 10


def test_an_nwb_file_gives_microvolts_on_the_clock_of_its_trials(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    nwb = pynwb.NWBFile("simulated", "a", datetime(2020, 1, 1, tzinfo=UTC))
    group = nwb.create_electrode_group("array", "", "V4", nwb.create_device("amplifier"))
    for name in (7, 8, 9):
        nwb.add_electrode(group=group, location="V4", id=name)
    shared = {
        "data": RAW,
        "conversion": 2e-7,
        "offset": 1e-5,
        "channel_conversion": [1.0, 2.0, 3.0],
    }
    times = 5 + np.arange(2048) / RATE
    clocks = {
        "even": {"rate": float(RATE), "starting_time": 5.0},
        "stamped": {"timestamps": times},
        "paused": {"timestamps": times + (times > 5.05)},
    }
    for name, clock in clocks.items():
        rows = nwb.create_electrode_table_region([2, 1, 0], "all")
        series = pynwb.ecephys.ElectricalSeries(name=name, electrodes=rows, **shared, **clock)
        nwb.add_acquisition(series)
    with pynwb.NWBHDF5IO(path := tmp_path / "a.nwb", "w") as file:
        file.write(nwb)
    expected = 0.2 * RAW * [1, 2, 3] + 10
    voltage = cal.read_voltage(path, signal="even")
    assert (voltage.rate, voltage.start, voltage.kind) == (RATE, 5, "signal")
    np.testing.assert_allclose(pickle.loads(pickle.dumps(voltage)), expected, atol=1e-4)
    one = cal.read_voltage(path, signal="stamped", channels=["7"], start=0)
    assert one.start == 0 and one.rate == pytest.approx(RATE)
    np.testing.assert_allclose(one, expected[:, 2:], atol=1e-4)
    with pytest.raises(cal.InputError, match="not evenly spaced"):
        cal.read_voltage(path, signal="paused")


def test_several_recordings_are_never_guessed_between(tmp_path):
    pytest.importorskip("neo")
    with pytest.raises(cal.InputError, match="holds no Intan"):
        cal.read_voltage(tmp_path)
    write_spikeglx(tmp_path)
    _, gain, _ = write_spikeglx(tmp_path, 1)
    with pytest.raises(cal.InputError, match="choose with segment="):
        cal.read_voltage(tmp_path)
    with pytest.raises(cal.InputError, match=r"signal= from 'imec0\.ap'"):
        cal.read_voltage(tmp_path, signal="imec1.ap")
    second = cal.read_voltage(tmp_path, segment=1, start="recorded")
    np.testing.assert_allclose(second, gain * (RAW + 1), rtol=1e-6)
    assert second.start == 5
    path, _, _ = write_intan(tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(cal.InputError, match=r"a\.rhd is truncated"):
        cal.read_voltage(path)


def recording(samples=(), length=30_000):
    """Noise on a large offset and slow wave, with spikes on channel 0. Channel 2 is dead."""
    values = np.random.default_rng(1).normal(0, 10, (length, 3))
    values += 3000 + 400 * np.sin(2 * np.pi * 8 * np.arange(length) / RATE)[:, None]
    for sample in samples:
        values[sample - 10 : sample + 11, 0] -= 150 * np.exp(-0.5 * (np.arange(-10, 11) / 2.5) ** 2)
    values[:, 2] = 1234.5
    return cal.Stream.from_array(values.astype(np.float32), RATE, start=2, name="probe")


def plain_filter(voltage):
    sections = signal.butter(3, (300, 6000), "bandpass", fs=RATE, output="sos")
    return signal.sosfiltfilt(sections, np.asarray(voltage, float), axis=0, padlen=2000)


@pytest.mark.parametrize("chunk", [None, 997])
def test_the_filter_has_no_seams(chunk):
    voltage = recording()
    filtered = cal.bandpass(voltage if chunk is None else voltage.rechunk(chunk))
    np.testing.assert_allclose(filtered, plain_filter(voltage), atol=1e-5)


def test_planted_spikes_are_found_once_across_chunk_borders():
    planted = 1000 * np.arange(1, 26) + np.arange(-12, 13)  # at every offset from a border
    voltage = recording(planted)
    spikes = cal.detect_spikes(voltage.rechunk(1000))
    filtered = plain_filter(voltage)[:, :2]
    below = filtered < -3 * filtered.std(axis=0)
    for channel in (0, 1):
        found = np.round((spikes[channel] - 2) * RATE)
        np.testing.assert_array_equal(
            found, 1 + np.flatnonzero(below[1:, channel] > below[:-1, channel])
        )
    lead = planted[:, None] - np.round((spikes[0] - 2) * RATE)
    assert (((lead >= 0) & (lead <= 6)).sum(axis=1) == 1).all()
    assert spikes.silent == ["2"] and spikes.span == (2, 3.5)
    np.testing.assert_allclose(spikes.census()["threshold"][:2], -3 * filtered.std(axis=0))


def test_dead_time_and_rising_edges_and_writing_out(tmp_path):
    values = np.zeros((100, 2))
    values[[0, 9, 10, 12, 19, 21, 50], 0] = values[20, 1] = 5
    for chunk in (10, 100):
        voltage = cal.Stream.from_array(values, 1000, chunk=chunk)
        out = tmp_path / f"{chunk}.h5"
        spikes = cal.detect_spikes(voltage, 3, band=None, noise=1, dead_time=0.003, out=out)
        np.testing.assert_allclose(spikes[0], [0.009, 0.019, 0.05])
        np.testing.assert_allclose(cal.read_spikes(out)[1], [0.02])
    assert cal.detect_spikes(voltage, band=None, out=tmp_path / "none.h5").silent == ["0", "1"]


def test_the_robust_noise_level_ignores_spikes_in_a_long_recording():
    values = np.random.default_rng(0).normal(0, 2, (60_000, 1))
    values[::100] = -60
    voltage = cal.Stream.from_array(values, 1000)
    assert noise_levels(voltage, "mad") == pytest.approx(2, rel=0.03)
    assert noise_levels(voltage) == pytest.approx(values.std(), rel=0.03)


def test_voltage_that_cannot_be_filtered():
    with pytest.raises(cal.InputError, match="sampled at 2500 Hz"):
        cal.detect_spikes(cal.Stream.from_array(np.zeros((100, 2)), 2500))
    with pytest.raises(cal.InputError, match="channel 1 has values that are not finite"):
        cal.detect_spikes(cal.Stream.from_array(np.tile([0, np.nan], (100, 1)), RATE))
