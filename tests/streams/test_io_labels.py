import pytest

import calcarine as cal

SHOWN = {"dog": [1, 1, 0, 0], "polar bear": [0, 1, 0, 1]}


def read(tmp_path, text, **options):
    path = tmp_path / "labels.csv"
    path.write_text(text)
    return cal.read_labels(path, **options)


def by_second(table):
    stream = cal.Categories("flat")(table)
    return dict(zip(stream.channels.table.name, stream.read().T.round(4).tolist(), strict=True))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("onset,duration,label\n0,2,dog\n1,1,polar bear\n3,1,polar bear\n", {}),
        ("Start (s);End (s);Object\n3,0;4,0;polar bear\n0;2;dog\n1;2;polar bear\n", {}),
        ("start_ms,end_ms,labels\n0,1000,dog\n1000,2000,dog|polar bear\n3000,4000,polar bear", {}),
        ("start,stop,label\n00:00,00:02,dog\n0:01,0:02,polar bear\n0:00:03,0:04.0,polar bear", {}),
        ("time\tlabels\n0\tdog\n1\tdog, polar bear\n2\tn/a\n3\tpolar bear\n", {}),
        ('time,labels\n0,dog\n1,"dog\npolar bear"\n2,\n3,polar bear\n', {}),
        ("second,label\n1,dog\n2,dog\n2,polar bear\n4,polar bear\n", {"first": 1}),
        ("second,label 1,label 2\n0,dog,\n1,dog,polar bear\n2,,\n3,polar bear,\n", {}),
        (",labels\n0,['dog']\n1,\"['dog', 'polar bear']\"\n2,[]\n3,['polar bear']\n", {"rate": 1}),
        (
            "second,category,value\n0,dog,1\n1,dog,1\n2,dog,0\n3,dog,0\n"
            "0,polar bear,0\n1,polar bear,1\n2,polar bear,0\n3,polar bear,1\n",
            {},
        ),
        ("onset,duration,trial_type,value\n0,2,dog,0\n1,1,polar bear,1\n3,1,polar bear,1\n", {}),
        ("movie,onset,end,label\na,0,2,dog\na,1,2,polar bear\nb,3,4,polar bear\n", {}),
        ("frame,dog,polar bear\n0,1,0\n1,1,1\n2,0,0\n3,0,1\n", {"rate": 1}),
        ("dog,polar bear\nTRUE,FALSE\nx,yes\n0,\n0.0,1.0\n", {"rate": 1}),
        (
            "onset,offset,who,what\n0,2,a,dog\n1,2,b,polar bear\n3,4,a,polar bear",
            {"label_column": "what"},
        ),
    ],
)
def test_tables_as_people_keep_them_give_the_same_labels(tmp_path, text, options):
    assert by_second(read(tmp_path, text, **options)) == SHOWN


def test_frames_at_rounded_times_leave_no_gaps(tmp_path):
    rows = "".join(f"{frame / 30:.3f},dog.n.01 run.v.01\n" for frame in range(61))
    found = by_second(read(tmp_path, f"time,labels\n{rows}"))
    assert found.keys() == {"dog.n.01", "run.v.01"} and found["dog.n.01"][:2] == [1, 1]


def test_a_second_lasts_one_however_far_off_the_next_is(tmp_path):
    assert read(tmp_path, "second,label\n5,dog\n20,car\n").duration.tolist() == [1, 1]


def test_a_category_that_is_never_marked_keeps_its_column(tmp_path):
    assert by_second(read(tmp_path, "time,cat,dog\n0,0,1\n1,0,1\n")) == {
        "cat": [0, 0],
        "dog": [1, 1],
    }


def test_categories_may_be_named_like_columns_of_times_or_labels(tmp_path):
    table = read(tmp_path, "time,stop,tag,go,Notes\n0,0,1,0,\n1,1,0,0,dark\n2,0,0,1,\n")
    assert by_second(table) == {"go": [0, 0, 1], "stop": [0, 1, 0], "tag": [1, 0, 0]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("frame,label\n0,dog\n", {}, "rate="),
        ("frame,label\n1,dog\n2,cat\n", {"rate": 15}, "line 2.*first=1"),
        ("time,label\n0,dog\n1,cat\n5,dog\n", {}, "not evenly spaced"),
        ("onset,offset,label\n5,2,dog\n", {}, "line 2.*cannot last -3 s"),
        ("onset,duration,label\n,2,dog\n", {}, "line 2.*give the row a time"),
        ("time,dog,cat\n0,1,0\n1,0.5,1\n", {}, "line 3, column 'dog' has '0.5'"),
        ("onset,duration,who,what\n0,1,ann,dog\n", {}, "label_column="),
        ("start_frame,label\n30,dog\n", {"rate": 15}, "may hold times"),
        ("label\ndog\n\ncat\n", {"rate": 1}, "line 3 is empty"),
        ("frame,end,label\n0,30,dog\n", {"rate": 15}, "no `onset`"),
        ("onset,label\n0,dog\n12,cat\n24,dog\n", {}, "no row has an end"),
        ("second,label\n0,dog\n2,cat\n4,dog\n", {}, "how long a row lasts"),
        ("second,label\ninf,dog\n", {}, "line 2.*number the row"),
        ("start,end,label\n0,30,dog\n", {"rate": 15}, "write those in seconds"),
        ("time,label\n1,dog\n2,cat\n", {"first": 1}, "does not shift"),
        ("onset_ms,duration,label\n1000,500,dog\n", {}, "names its unit"),
        ("run,onset,duration,label\n1,0,1,dog\n1,5,1,cat\n2,3,1,dog\n", {}, "a table of its own"),
        ("0.5,2,dog\n3.5,1,cat\n", {}, "no header"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, options, message):
    with pytest.raises(cal.InputError, match=message):
        read(tmp_path, text, **options)
