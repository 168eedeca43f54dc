import pickle
from fractions import Fraction

import av
import numpy as np
import pytest
from scipy.io import wavfile

import calcarine as cal

RATE = 16000
TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(3 * RATE) / RATE)).astype(np.float32)


def write(path, codec, pieces, video=False):
    """`pieces` are (first sample, values)."""
    with av.open(str(path), "w") as container:
        sound = container.add_stream(codec, rate=RATE, layout="mono")
        if video:
            picture = container.add_stream("mpeg4", rate=5, width=16, height=16)
            for _ in range(20):
                black = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                container.mux(picture.encode(black))
            container.mux(picture.encode())
        for first, values in pieces:
            frame = av.AudioFrame.from_ndarray(values[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, first, Fraction(1, RATE)
            container.mux(sound.encode(frame))
        container.mux(sound.encode())
    if codec == "mp3":
        state_delay(path)
    return path


def state_delay(path):
    """LAME delays sound by 576 samples. PyAV 19 writes 47 in the header, which readers believe."""
    content = bytearray(path.read_bytes())
    at = content.index(b"Info") + 141
    padding = int.from_bytes(content[at : at + 3]) % 4096
    content[at : at + 3] = (576 * 4096 + padding).to_bytes(3)
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero"), [("i2", 2**15, 0), ("i4", 2**31, 0), ("u1", 128, 128), ("f4", 1, 0)]
)
def test_wav_values(tmp_path, dtype, scale, zero):
    stored = (np.c_[TONE, -TONE / 2] * scale + zero).astype(dtype)
    wavfile.write(tmp_path / "a.wav", RATE, stored)
    expected = (stored.astype(float) - zero) / scale
    sound = cal.read_audio(tmp_path / "a.wav", start=2)
    assert (sound.rate, sound.start, sound.shape) == (RATE, 2, TONE.shape)
    np.testing.assert_allclose(sound, expected.mean(axis=1), atol=1e-6)
    np.testing.assert_allclose(cal.read_audio(tmp_path / "a.wav", mono=False), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.flac", "flac"), ("a.m4a", "aac"), ("a.mp3", "mp3")]
)
def test_any_order_of_reading_gives_the_same_sound(tmp_path, name, codec):
    sound = cal.read_audio(write(tmp_path / name, codec, [(0, TONE)]))
    whole = np.asarray(sound)
    assert np.abs(whole[: len(TONE)] - TONE)[2000:-2000].mean() < 0.03
    for first, last in [(9000, 9001), (8000, 20000), (19990, 30000), (5, 70), (40000, len(sound))]:
        np.testing.assert_array_equal(sound.read(first, last), whole[first:last])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sound)).rechunk(777), whole)


def test_the_sound_of_a_video_keeps_its_delay_and_its_gaps(tmp_path):
    pieces = [(RATE // 2, TONE[:RATE]), (5 * RATE // 2, TONE[:RATE])]
    sound = cal.read_audio(write(tmp_path / "a.mkv", "pcm_f32le", pieces, video=True))
    assert sound.start == 0.5
    np.testing.assert_array_equal(sound, np.r_[TONE[:RATE], np.zeros(RATE), TONE[:RATE]])


def test_errors_name_the_file(tmp_path):
    cal.write_video(tmp_path / "a.mp4", np.zeros((3, 16, 16, 3), np.uint8), rate=5)
    with pytest.raises(cal.InputError, match=r"a\.mp4 has no sound track"):
        cal.read_audio(tmp_path / "a.mp4")
    (tmp_path / "b.wav").write_text("no sound")
    with pytest.raises(cal.InputError, match=r"b\.wav is truncated or corrupt"):
        cal.read_audio(tmp_path / "b.wav")
    sound = cal.read_audio(path := write(tmp_path / "c.flac", "flac", [(0, TONE)]))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(cal.InputError, match="has changed"):
        sound.read()
    with pytest.raises(cal.InputError, match="truncated"):
        cal.read_audio(path)
    wavfile.write(path := tmp_path / "d.wav", RATE, TONE)
    path.write_bytes(path.read_bytes()[:40000])
    with pytest.raises(cal.InputError, match="truncated"):
        cal.read_audio(path)
