import gzip

import numpy as np
import pytest

from streams.ephys.spike_files.reader import read_spikes
from streams.errors import InputError
from streams.io.arrays import read_array
from streams.io.bids.confounds import read_censored, read_confounds
from streams.io.events import read_events
from streams.io.frame_times import read_frame_times

EVENTS = "onset\tduration\ttrial_type\n4.5\t0.25\tcafé noir\n1.5\tn/a\tNA\n8\t2\t007\n"
MOTION = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]


@pytest.fixture(params=["small", "large"])
def saved(tmp_path, request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr("streams.io.tables.rows._LARGE_BYTES", 0)

    def save(content, name="table.tsv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        EVENTS,
        EVENTS.replace("\t", ","),
        EVENTS.replace("\t", ", "),
        EVENTS.replace("\t", ";").replace(".", ","),
        EVENTS.replace("café noir", '"café noir"').replace("\t", "   "),
        "\ufeff" + EVENTS.replace("\n", "\r\n"),
        EVENTS.replace("\n", "\r"),
        EVENTS.replace("\n", "\n\n\t\t\n"),
        EVENTS.replace("\n", "\t\n"),
        EVENTS.replace("onset", " Onset").replace("trial_type", "Trial Type"),
        "Subject 1, day 2\n\n" + EVENTS,
        "Run 1\t\t\n" + EVENTS,
        "# exported\n" + EVENTS,
        EVENTS.encode("utf-16"),
        EVENTS.replace("007", '"007\n"'),
        EVENTS.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    ],
)
def test_events_as_people_save_them(saved, text):
    events = read_events(saved(text))
    assert events.onset.tolist() == [1.5, 4.5, 8]
    assert events.duration.tolist() == [0, 0.25, 2]
    assert events.type.tolist() == ["NA", "café noir", "007"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (EVENTS.encode("cp1252"), "not UTF-8"),
        (EVENTS.encode("utf-16-le"), "not UTF-8"),
        (EVENTS.replace("café", '"café').replace("007", '007"'), "line 2.*takes in the rows"),
        (EVENTS.replace("onset", "start"), "no column 'onset': its columns are 'start'"),
        (EVENTS.replace("trial_type", "condition"), "'condition'.*type_column="),
        (EVENTS.replace("trial_type", "onset"), "2 columns named"),
        (EVENTS.replace("4.5", "4.5s"), "line 2, column 'onset': '4.5s' is not a number"),
        (EVENTS.replace("4.5", "n/a"), "line 2, column 'onset'"),
        (EVENTS.replace("4.5", "4,500"), "decimals or thousands"),
        (EVENTS.replace("0.25", "-1"), "line 2.*cannot last"),
        (EVENTS.replace("café", '"café'), "line 2.*never closed"),
        (EVENTS + "9\t1", "line 5 has 2 cells"),
        (EVENTS + "9\t1\ta\tb", "line 5 has 4 cells"),
    ],
)
def test_unusable_events_name_the_cause(saved, text, cause):
    with pytest.raises(InputError, match=rf"table\.tsv.*{cause}"):
        read_events(saved(text))


def test_event_options(saved):
    path = saved(gzip.compress(b"onset,duration,word,gain\n1,0,a,2\n3,0,,-1\n"), "e.csv.gz")
    events = read_events(path, type_column="word", amplitude_column="gain")
    assert (events.type.tolist(), events.amplitude.tolist()) == (["a", "n/a"], [2, -1])
    assert read_events(path, type_column=None).types == ("event",)
    assert read_events(saved("onset\tduration\n1\t2\n")).types == ("event",)
    assert len(read_events(saved("onset\tduration\ttrial_type\n"))) == 0


def test_motion_files_without_a_header(saved):
    path = saved("  0.1  -2e-3  3  \n -0.4   0.5  6  \n\n", "motion.txt")
    np.testing.assert_array_equal(read_confounds(path), [[0.1, -0.002, 3], [-0.4, 0.5, 6]])
    np.testing.assert_array_equal(read_confounds(path, [2]), [[3], [6]])
    assert read_censored(path).tolist() == [False, False]
    with pytest.raises(InputError, match="no header row"):
        read_confounds(path, ["csf"])


def test_fmriprep_confounds(saved):
    table = {name: np.arange(4.0) + at for at, name in enumerate([*MOTION, "white_matter", "csf"])}
    default = np.column_stack(list(table.values()))
    table = {
        "global_signal": [1, 2, "n/a", 4],
        **table,
        "csf_derivative1": ["n/a", 5, 6, 7],
        "framewise_displacement": ["n/a", 0.1, 0.9, 0.1],
        "non_steady_state_outlier00": [1, 0, 0, 0],
        "Motion Outlier00": [0, 0, 0, 1],
    }
    rows = [table, *zip(*table.values(), strict=True)]
    path = saved("\n".join("\t".join(map(str, row)) for row in rows))
    np.testing.assert_array_equal(read_confounds(path), default)
    np.testing.assert_array_equal(read_confounds(path, ["rot_*"]), default[:, 3:6])
    assert read_confounds(path, "csf_derivative1")[:, 0].tolist() == [5, 5, 6, 7]
    assert read_censored(path).tolist() == [True, False, False, True]
    assert read_censored(path, max_displacement=0.5).tolist() == [True, False, True, True]
    with pytest.raises(InputError, match="line 4, column 'global_signal'"):
        read_confounds(path, ["global_signal"])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a,b\n1.5,2\n3,n/a\n5,6\n", ["a", "b"]),
        ("Time (s),a,b\n0,1.5,2\n0.5,3,\n1,5,6\n", ["a", "b"]),
        ("time\t0\t1\n0\t1.5\t2\n1\t3\tNaN\n2\t5\t6\n", ["0", "1"]),
        (",0,1\n0,1.5,2\n1,3,\n2,5,6\n", ["0", "1"]),
        ("Timestamps (seconds),a,b\n0,1.5,2\n0.5,3,\n1,5,6\n", ["a", "b"]),
        ("a,b,time\n1.5,2,0\n3,,0.5\n5,6,1\n", ["a", "b"]),
        ("0,1\n1.5,2\n3,\n5,6\n", ["0", "1"]),
        ("1.5 2\n3 nan\n5 6\n", None),
        ("# day 1\n# time a b\n0 1.5 2\n0.5 3 nan\n1 5 6\n", ["a", "b"]),
        ("# two channels\n1.5 2\n3 nan\n5 6\n", None),
        ("time,0.5,10.0\n0,1.5,2\nn/a,3,\n1,5,6\n", ["0.5", "10.0"]),
    ],
)
def test_tables_as_streams(saved, text, names):
    stream = read_array(saved(text), 2)
    np.testing.assert_array_equal(stream, [[1.5, 2], [3, np.nan], [5, 6]])
    assert names == (stream.channels and list(stream.channels.table["name"]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n,\n5,6\n", "line 3 is empty"),
        ("a\n1\n\n5\n", "line 3 is empty"),
        ("0,1\n3,4\n", "header=True"),
        ("0.5,1.o\n3,4\n", "line 1.*not a number"),
        ("about 2.5,0.5\n3,4\n", "line 1.*not a number"),
        ("a,b\n1,True\n2,False\n", "line 2.*not a number"),
        ("#DIV/0!,2\n3,4\n", "line 1.*not a number"),
        ("time,a\nn/a,1\n0.1,1\n0.2,1\n0.3,1\n", "step by 0.1.*2 Hz"),
        ("a\n1,5\n2,5\n3,5\n", "line 2 has 2 cells"),
        ("time,a\n0,1\n1,1\n2,1\n4,1\n", "line 5.*evenly spaced"),
        ("time,a\n0,1\n0.1,1\n0.2,1\n", "step by 0.1.*2 Hz"),
    ],
)
def test_no_sample_is_lost_or_misplaced_silently(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read_array(saved(text), 2)


def test_numbers_are_read_to_the_last_bit(saved):
    # Stored models know their runs by a hash of the values.
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 6)) * 10.0 ** rng.integers(-30, 30, (200, 6))
    text = "\n".join("\t".join(map(repr, row)) for row in values.tolist())
    np.testing.assert_array_equal(read_confounds(saved(text)), values)
    np.testing.assert_array_equal(read_confounds(saved(text.replace(".", ","))), values)


def test_columns_come_in_the_order_asked_for_in_any_spelling(saved):
    path = saved("a\tb\tc\td\te\n1\tx\t 3 \t4\t5\n6\ty\t\N{MINUS SIGN}8\t9\t10\n")
    assert read_confounds(path, ["e", "a"]).tolist() == [[5, 1], [10, 6]]
    assert read_confounds(path, ["d", "c"]).tolist() == [[4, 3], [9, -8]]


def test_a_first_value_that_a_spreadsheet_lacks_is_no_comment(saved):
    np.testing.assert_array_equal(read_array(saved("#N/A,2\n3,4\n"), 2), [[np.nan, 2], [3, 4]])


@pytest.mark.parametrize(
    "text",
    [
        "1.5\nn/a\n2.5\n",
        "1.5,n/a,2.5\n",
        "photodiode\n1.5\nn/a\n2.5\n",
        "Frame;Time (s)\n1;1,5\n2;\n3;2,5\n",
        "flip_time_ms,frame,image\n1500,0,a.png\nn/a,1,b.png\n2500,2,c.png\n",
        ",0\n0,1.5\n1,\n2,2.5\n",
        "frameN,Flip time (msec)\n0,1500\n1,\n2,2500\n",
        "time\n00:00:01.5\nn/a\n00:00:02.5\n",
    ],
)
def test_frame_times_as_people_log_them(saved, text):
    np.testing.assert_array_equal(read_frame_times(saved(text)), [1.5, np.nan, 2.5])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.1,1.5\n0.2,2\n", "one column of frame times"),
        ("onset,time\n0.1,1.5\n0.2,2\n", "one column of frame times"),
        ("frame,time\n0,1.5\n2,2.5\n", "line 3.*frame 2 follows frame 0"),
    ],
)
def test_unclear_frame_times_name_the_cause(saved, text, cause):
    with pytest.raises(InputError, match=rf"table\.tsv.*{cause}"):
        read_frame_times(saved(text))


@pytest.mark.parametrize(("pack", "name"), [(bytes, "e.tsv"), (gzip.compress, "e.tsv.gz")])
def test_too_much_text_is_refused(saved, monkeypatch, pack, name):
    monkeypatch.setattr("streams.io.text._MOST_BYTES", 1000)
    with pytest.raises(InputError, match=r"e\.tsv.* holds over .* of text"):
        read_events(saved(pack(EVENTS.encode() + b"\n" * 1000), name))


def test_a_spike_of_no_unit_is_refused(saved):
    with pytest.raises(InputError, match="line 3, column 'unit' is empty or n/a"):
        read_spikes(saved("time,unit\n0.1,1\n0.2,NaN\n"))


def test_a_single_column_may_have_a_space_in_its_name(saved):
    stream = read_array(saved("unit 1\n4\n5\n"), 2)
    assert np.asarray(stream).tolist() == [[4], [5]]
    assert list(stream.channels.table["name"]) == ["unit 1"]


def test_real_tables(data):
    haxby = data / "haxby2001"
    events = read_events(haxby / "events/sub-1_task-objectviewing_run-01_events.tsv")
    assert (len(events), len(events.types)) == (96, 8)
    motion = haxby / "runs/run-01_motion.txt"
    np.testing.assert_array_equal(read_confounds(motion), np.loadtxt(motion))
    path = data / "prf_szinte2024/mask-v1_bold.tsv.gz"
    stream = read_array(path, 1 / 1.317025)
    assert stream.shape == (150, 2365)
    np.testing.assert_array_equal(stream, np.loadtxt(path, skiprows=1)[:, 1:])
