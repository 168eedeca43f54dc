import subprocess
import sys
from pathlib import Path

import calcarine as cal


def python(code, cwd=None):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, check=False
    )


def test_every_public_name_loads():
    assert all(getattr(cal, name).__doc__ for name in cal.__all__)


def test_importing_calcarine_loads_nothing_heavy():
    assert python("import sys, calcarine; print('numpy' in sys.modules)").stdout == "False\n"


def test_a_small_table_is_read_without_the_wait_for_pandas(tmp_path):
    (tmp_path / "e.csv").write_text("onset,duration,trial_type\n1,n/a,face\n")
    code = "import sys, calcarine as cal; cal.read_events('e.csv'); print('pandas' in sys.modules)"
    assert python(code, cwd=tmp_path).stdout == "False\n"


def test_solvers_and_motion_energy_need_only_the_numerical_libraries():
    absent = [
        "dask",
        "distributed",
        "zarr",
        "pandas",
        "nibabel",
        "av",
        "h5py",
        "matplotlib",
        "PIL",
        "xxhash",
    ]
    result = python(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "import numpy as np, calcarine as cal\n"
        "frames = cal.Stream.from_array(np.random.rand(60, 32, 32), rate=15)\n"
        "X = np.asarray(cal.MotionEnergy()(frames))\n"
        "print(cal.RidgeCV().fit(X, X[:, :2]).predict(X).shape)"
    )
    assert result.stdout == "(60, 2)\n", result.stderr


def test_the_core_works_without_extras_and_the_rest_names_its_extra(tmp_path):
    result = python(Path(__file__).with_name("without_extras.py").read_text(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_users_file_that_hides_a_package_is_named(tmp_path):
    (tmp_path / "encoding.py").write_text("")
    assert f"{tmp_path / 'encoding.py'} hides" in python("import calcarine", cwd=tmp_path).stderr
