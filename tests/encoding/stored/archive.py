"""Write `released.tar.xz`, or use the files in it.

    PYTHONPATH=<a checkout of 3213d64> python archive.py write
    python archive.py use FOLDER [KIND ...]

That commit needs PyAV 18. The archive stands for what users hold, so it is only ever written
by that commit. `use` unpacks it into FOLDER, and leaves there `found.npz` beside the
`expected.npz` that the commit gave.
"""

import os
import shutil
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path

import numpy as np
from kinds import KINDS

ARCHIVE = Path(__file__).with_name("released.tar.xz")


def results(folder, names):
    """Values by "kind/what". A kind that fails has its traceback as "kind/error"."""
    found = {}
    for name in names:
        try:
            values = KINDS[name].use(folder / name)
            found |= {f"{name}/{key}": np.asarray(each, np.float32) for key, each in values.items()}
        except Exception:
            found[f"{name}/error"] = traceback.format_exc()
    return found


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write(root):
    folder = root / "stored"
    folder.mkdir()
    for name, kind in KINDS.items():
        kind.write(folder / name)
    for file in [*folder.rglob("*.json"), *folder.rglob("*.html")]:
        file.write_bytes(file.read_bytes().replace(os.fsencode(folder), b"/srv/study"))
    expected = results(shutil.copytree(folder, root / "used"), KINDS)
    if errors := [text for key, text in expected.items() if key.endswith("/error")]:
        sys.exit("\n".join(errors))
    np.savez(folder / "expected.npz", **expected)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(folder, ".", filter=anonymous)


def use(folder, names):
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    np.savez(folder / "found.npz", **results(folder, names or KINDS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CALCARINE_CACHE"] = str(Path(scratch) / "cache")
        if sys.argv[1] == "write":
            write(Path(scratch).resolve())
        else:
            use(Path(sys.argv[2]), sys.argv[3:])
