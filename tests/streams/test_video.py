import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from av.video.reformatter import ColorRange, Colorspace

from streams.errors import InputError
from streams.frames import scaled_at_source
from streams.io.video import decoder as video_decoder
from streams.io.video.frames import read_video, write_video
from streams.stream import Stream

NTSC = Fraction(30000, 1001)


def numbered(count):
    """Frames that show their number in binary, as eight stripes above some texture."""
    frames = np.random.default_rng(0).integers(90, 110, (1, 32, 64, 3), np.uint8).repeat(count, 0)
    bits = (np.arange(count)[:, None] >> np.arange(8)) & 1
    frames[:, :16] = (60 + 80 * bits).repeat(8, axis=1)[:, None, :, None]
    return frames


def numbers(frames):
    return ((np.asarray(frames)[:, 8, 4::8, 1] > 100) @ (1 << np.arange(8))).tolist()


def encode(path, frames, rate=25, *, codec="libx264", stamps=None, prepare=None, **settings):
    """Written without the code under test: short groups of pictures, with reordered frames."""
    with av.open(str(path), "w", options=settings.pop("muxer", {})) as container:
        options = {"g": "12", "bf": "2", "b_strategy": "0", "sc_threshold": "1000000000"}
        if codec == "libx264":
            options |= {"sc_threshold": "0", "x264-params": settings.pop("x264", "")}
        options = {"mjpeg": {}, "libvpx-vp9": {"g": "12"}}.get(codec, options)
        track = container.add_stream(codec, rate, options)
        track.codec_context.height, track.codec_context.width = frames.shape[1:3]
        layout = track.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if stamps is not None:
            track.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(track)
        for at, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(format=layout, **settings)
            if stamps is not None:
                frame.pts, frame.time_base = int(stamps[at]), Fraction(1, 1000)
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return path


@pytest.fixture
def movie(tmp_path):
    return encode(tmp_path / "a movié.mp4", numbered(60))


@pytest.fixture
def openings(monkeypatch):
    """The files that decoders open."""
    paths, opened = [], video_decoder.opened
    monkeypatch.setattr(video_decoder, "opened", lambda path: paths.append(path) or opened(path))
    return paths


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("rate", [25, 30, NTSC, Fraction(24000, 1001), 2 * NTSC, Fraction(25, 2)])
def test_rates_and_counts_are_exact(tmp_path, suffix, rate):
    video = read_video(encode(tmp_path / f"a.{suffix}", numbered(50), rate), start=1.5)
    assert (video.rate, video.start, video.shape) == (rate, 1.5, (50, 32, 64, 3))
    assert numbers(video) == list(range(50))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {}),
        ("open-gop.mp4", {"x264": "open-gop=1"}),
        ("open-gop.mkv", {"x264": "open-gop=1"}),
        ("a.ts", {}),
        ("a.avi", {}),
        ("a.h264", {}),
        ("mpeg4.avi", {"codec": "mpeg4"}),
        ("mjpeg.avi", {"codec": "mjpeg"}),
        ("a.mpg", {"codec": "mpeg2video"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
    ],
)
def test_seeking_gives_the_frames_of_a_plain_decode(tmp_path, name, settings):
    path = encode(tmp_path / name, numbered(60), **settings)
    with av.open(str(path)) as container:
        expected = np.stack([f.to_ndarray(format="rgb24") for f in container.decode(video=0)])
    video = read_video(path)
    assert (len(video), video.rate) == (60, 25)
    for first in [57, 0, 36, 35, 23, 11, 12, 47, 1]:
        video_decoder.SHELF.trim()
        np.testing.assert_array_equal(video.read(first, first + 3), expected[first : first + 3])
    for first in np.random.default_rng(0).integers(57, size=12):
        np.testing.assert_array_equal(video.read(first, first + 3), expected[first : first + 3])


def test_overlapping_reads_go_on_with_one_decoder_even_through_pickles(movie, openings):
    video = read_video(movie)
    for first in range(0, 60, 5):
        span = (max(0, first - 8), min(60, first + 13))
        assert numbers(pickle.loads(pickle.dumps(video)).read(*span)) == list(range(*span))
    assert len(openings) == 1
    assert len(pickle.dumps(video)) < 5000


def test_threads_can_share_a_video(movie):
    video = read_video(movie)
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda first: numbers(video.read(first, first + 5)), range(0, 60, 5))
    assert [number for part in parts for number in part] == list(range(60))
    assert numbers(video.rechunk(7).data.compute()) == list(range(60))


def test_many_runs_leave_few_files_open(movie, tmp_path):
    videos = []
    for run in range(20):
        (tmp_path / f"{run}.mp4").write_bytes(movie.read_bytes())
        videos.append(read_video(tmp_path / f"{run}.mp4"))
        videos[-1].read(0, 2)
    assert sum(file.path.endswith(".mp4") for file in psutil.Process().open_files()) <= 4


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_rate_video_follows_its_time_stamps(tmp_path, suffix):
    slots = np.delete(np.arange(50), [10, 11, 30])
    stamps = 40 * slots + np.resize([0, 3, -2, 1], 47)
    path = encode(tmp_path / f"a.{suffix}", numbered(47), stamps=stamps)
    video = read_video(path)
    assert video.rate == 25
    assert numbers(video) == (np.searchsorted(slots, np.arange(50), "right") - 1).tolist()
    assert numbers(read_video(path, rate=10)) == list(range(47))


def test_frames_that_an_edit_list_hides_are_left_out(movie, tmp_path):
    with av.open(str(movie)) as whole, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        track = cut.add_stream_from_template(whole.streams.video[0])
        for packet in whole.demux():
            if packet.size:
                shift = int(Fraction(17, 25) / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - shift,
                    packet.dts - shift,
                    track,
                )
                cut.mux(packet)
    video = read_video(tmp_path / "cut.mp4")
    assert numbers(video[20:]) == list(range(37, 60))
    assert numbers(video) == list(range(17, 60))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_may_outlast_the_pictures(movie, tmp_path, suffix):
    with av.open(str(movie)) as silent, av.open(str(tmp_path / f"a.{suffix}"), "w") as both:
        track = both.add_stream_from_template(silent.streams.video[0])
        sound = both.add_stream("aac", 8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 32000), np.float32), "fltp", "mono")
        samples.sample_rate, samples.pts = 8000, 0
        both.mux(sound.encode(samples) + sound.encode())
        for packet in silent.demux():
            if packet.size:
                packet.stream = track
                both.mux(packet)
    assert numbers(read_video(tmp_path / f"a.{suffix}")) == list(range(60))


def test_damage_in_the_middle_is_named(movie):
    with av.open(str(movie)) as container:
        place, size = [(packet.pos, packet.size) for packet in container.demux()][30]
    content = bytearray(movie.read_bytes())
    content[place : place + size] = bytes(size)
    movie.write_bytes(content)
    with pytest.raises(InputError, match=r"movié\.mp4 is truncated, damaged"):
        read_video(movie).read()


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirror", [False, True])
def test_frames_are_turned_as_the_file_asks(tmp_path, degrees, mirror):
    stored = np.asarray(read_video(encode(tmp_path / "plain.mp4", numbered(3))))
    path = encode(
        tmp_path / "a.mp4",
        numbered(3),
        prepare=lambda track: track.set_display_rotation(degrees, hflip=mirror),
    )
    expected = np.rot90(stored, degrees // 90, axes=(1, 2))[:, :, :: -1 if mirror else 1]
    np.testing.assert_array_equal(read_video(path), expected)
    assert read_video(path, size=16).read().shape == (3, 16, 8 if degrees % 180 else 32, 3)


@pytest.mark.parametrize(("matrix", "tag"), [(Colorspace.ITU709, 1), (Colorspace.ITU601, 6)])
@pytest.mark.parametrize("span", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize("size", [None, 16])
def test_colours_follow_the_tags(tmp_path, matrix, tag, span, size):
    def prepare(track):
        track.codec_context.colorspace, track.codec_context.color_range = tag, span

    colours = np.array([[220, 30, 40], [20, 200, 60], [10, 10, 10], [245, 245, 245]], np.uint8)
    frames = np.tile(colours[:, None, None], (1, 32, 32, 1))
    path = encode(
        tmp_path / "a.mp4", frames, prepare=prepare, dst_colorspace=matrix, dst_color_range=span
    )
    np.testing.assert_allclose(read_video(path, size=size).read()[:, 8, 8], colours * 1.0, atol=4)


def test_slices_are_still_scaled_by_the_decoder(movie):
    small = scaled_at_source(read_video(movie)[10:40][5:].source, (16, 32))
    np.testing.assert_array_equal(small.read(0, 25), read_video(movie, size=16).read(15, 40))


def test_the_fingerprint_follows_bytes_and_settings(movie, tmp_path):
    (tmp_path / "copy.mp4").write_bytes(movie.read_bytes())
    video = read_video(movie)
    assert read_video(tmp_path / "copy.mp4").fingerprint() == video.fingerprint()
    others = [read_video(movie, size=16), read_video(movie, rate=10), video[1:]]
    keys = {one.fingerprint() for one in [video, *others]}
    keys.add(read_video(encode(movie, numbered(60)[::-1].copy())).fingerprint())
    assert len(keys) == 5
    with pytest.raises(InputError, match="has changed"):
        video.read()


def test_a_missing_video_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4"):
        read_video(tmp_path / "gone.mp4")


@pytest.mark.parametrize("kept", [0, 0.02, 0.6, 0.9])
@pytest.mark.parametrize("name", ["a.mp4", "faststart.mp4", "a.mkv", "a.avi"])
def test_a_truncated_video_is_named(tmp_path, name, kept):
    frames = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
    path = encode(
        tmp_path / name, frames, muxer={"movflags": "faststart"} if "fast" in name else {}
    )
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        read_video(path)


@pytest.mark.parametrize("form", [np.asarray, iter, lambda a: Stream.from_array(a, 1, chunk=7)])
def test_written_video_reads_back(tmp_path, form):
    write_video(tmp_path / "a.mp4", form(numbered(20)), NTSC)
    video = read_video(tmp_path / "a.mp4")
    assert (video.rate, numbers(video)) == (NTSC, list(range(20)))


def test_grey_frames_of_odd_size_keep_their_levels(tmp_path):
    frames = np.tile(np.array([0, 64, 128, 255], np.uint8)[:, None, None], (1, 33, 47))
    write_video(tmp_path / "a.mp4", frames, 0.5)
    video = read_video(tmp_path / "a.mp4")
    assert video.rate == 0.5
    np.testing.assert_allclose(video.read()[..., 1], frames * 1.0, atol=2)


@pytest.mark.parametrize(
    "frames", [[], np.zeros((2, 8, 8)), [np.zeros((8, 8), np.uint8), np.zeros((8, 6), np.uint8)]]
)
def test_a_failed_write_leaves_nothing(tmp_path, frames):
    with pytest.raises(InputError, match=r"a\.mp4"):
        write_video(tmp_path / "a.mp4", frames, 10)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_unasked(movie):
    with pytest.raises(FileExistsError):
        write_video(movie, numbered(1), 10)
    write_video(movie, numbered(1), 10, overwrite=True)
    assert (len(read_video(movie)), read_video(movie).rate) == (1, 10)


def test_real_clips(data):
    expected = {"bigbuckbunny": (132, 25), "bikes": (250, 25), "carphone_pristine": (120, NTSC)}
    for name, (count, rate) in expected.items():
        video = read_video(data / "video" / f"{name}.mp4", size=32)
        assert (len(video), video.rate) == (count, rate)
        late = video.read(100, 110)
        np.testing.assert_array_equal(video.read()[100:110], late)


@pytest.mark.parametrize(
    ("name", "settings"), [("a.mp4", {}), ("open-gop.mkv", {"x264": "open-gop=1"}), ("a.h264", {})]
)
def test_cores_that_share_a_read_give_the_same_frames(tmp_path, monkeypatch, name, settings):
    path = encode(tmp_path / name, numbered(60), **settings)
    expected = read_video(path, size=16).read()
    monkeypatch.setattr("streams.io.video.frames._SHORTEST_SHARE", 10)
    monkeypatch.setattr("streams.io.video.frames.core_count", lambda: 3)
    video = read_video(path, size=16)
    assert len(video.source._cuts(np.arange(60), 3)) == (2 if name == "a.h264" else 4)
    for first, last in [(0, 60), (5, 41), (38, 60), (3, 59)]:
        np.testing.assert_array_equal(video.read(first, last), expected[first:last])


@pytest.mark.parametrize("noticed", [True, False])
def test_decoding_does_not_begin_where_the_picture_is_incomplete(tmp_path, monkeypatch, noticed):
    scene = np.random.default_rng(0).integers(256, size=(50, 60, 3), dtype=np.uint8)
    scene = scene.repeat(4, axis=0).repeat(4, axis=1)
    frames = np.stack([scene[at : at + 64, at : at + 96] for at in range(120)])
    path = encode(tmp_path / "a.mp4", frames, x264="intra-refresh=1:keyint=20:bframes=0")
    if not noticed:  # as when a cut between scenes makes the last key frame a true one
        monkeypatch.setattr("streams.io.video.index._refreshes_gradually", lambda *_: False)
    video = read_video(path)
    expected = video.read()
    assert (len(video.source.index.keys) == 0) == noticed
    for first in range(0, 120, 13):
        video_decoder.SHELF.trim()
        np.testing.assert_array_equal(video.read(first, first + 1)[0], expected[first])
