import numpy as np
import pytest
from PIL import Image

import calcarine as cal
from calcarine.cli.align import _read


def labels_of(folder, text):
    (folder / "images").mkdir()
    for name in ("a1", "a2", "a10"):
        Image.new("RGB", (4, 4)).save(folder / f"images/{name}.png")
    np.save(folder / "y.npy", np.eye(3, 2))
    (folder / "labels.csv").write_text(text)
    return _read(folder / "images", folder / "y.npy", folder / "labels.csv", False)[2]


@pytest.mark.parametrize(
    "text",
    [
        "label\none\ntwo\nten\n",
        "file,label\na1.png,one\na10.png,ten\na2.png,two\n",
        "label,path\nten,C:\\shown\\A10.PNG\ntwo,shown/a2.png\none,a1.png\n",
        "image,label\na10,ten\na1,one\na2,two\n",
    ],
)
def test_labels_go_with_the_images_that_they_name(tmp_path, text):
    assert labels_of(tmp_path, text) == ["one", "two", "ten"]


def test_a_table_of_other_images_is_refused(tmp_path):
    with pytest.raises(cal.InputError, match=r"labels\.csv names images, but has no row for a10"):
        labels_of(tmp_path, "file,label\na1.png,one\na2.png,two\na3.png,three\n")
