"""Benchmarks that seldom run are kept working here, at small sizes."""

import doctest

import glm_speed
import gpu
import interfaces
import pytest
import readout
import scale_nonlinear
import slow_paths
import statistics_errors
from harness import Report
from typer.main import get_command

from calcarine.cli import app
from calcarine.study import kinds
from encoding import lags
from encoding.solvers.ridge import estimators as ridge


def test_every_job_of_the_gpu_benchmark_agrees_with_the_cpu(other_device, capsys):
    gpu.compare(Report("", quick=True), other_device)
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(errors) == len(gpu.jobs(10)) and max(errors) < 0.02


def test_the_gpu_benchmark_times_its_peers(capsys):
    assert gpu.main(["--quick", "--device", "torch:cpu", "--only", "wide", "exact", "motion"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("himalaya") == 2 and "pymoten" in printed


@pytest.mark.parametrize("module", [lags, ridge])
def test_docstring_examples(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


def test_every_regressor_feature_space_and_command_is_timed():
    commands = {name.replace("-", "_") for name in get_command(app).commands}
    # Ridge on raw features is how `fit` itself is timed, and `fetch` only downloads.
    wanted = {*kinds.REGRESSORS, *kinds.FEATURES, *commands} - {"ridge", "raw", "fit", "fetch"}
    assert wanted <= interfaces.CASES.keys()


def test_the_table_of_interfaces_has_a_row_a_job(capsys):
    assert interfaces.main(["--quick", "--only", "word_rate"]) == 0
    header, _, row = (line.split("|") for line in capsys.readouterr().out.splitlines())
    assert len(row) == len(header) and float(row[4]) > 0


def test_the_hardest_shapes_are_timed_beside_scikit_learn(capsys):
    assert slow_paths.main(["--quick", "--only", "one-cell", "many-targets", "nystrom"]) == 0
    assert capsys.readouterr().out.count("scikit-learn") == 3


def test_the_table_of_error_rates_has_a_row_a_design(capsys):
    assert statistics_errors.main(["--quick", "--only", "offsets"]) == 0
    assert capsys.readouterr().out.count("own offsets") == 4


def test_the_readout_is_compared_with_ridge_and_a_control(capsys):
    assert readout.main(["--quick"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "All" in line]
    assert len(rows) == 4 and float(rows[0][-1]) > float(rows[3][-1])


def test_a_tenth_day_is_added_to_a_nystrom_model(capsys):
    assert scale_nonlinear.main(["--quick", "--only", "days"]) == 0
    fresh, added = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:])
    assert added == pytest.approx(fresh, abs=0.03) and fresh > 0.1


def test_the_glm_reaches_scikit_learn_s_optimum_in_its_benchmark(capsys):
    assert glm_speed.main(["--quick", "--only", "peers", "--peer-units", "2"]) == 0
    gaps = [line.split()[-3] for line in capsys.readouterr().out.splitlines() if "share" in line]
    assert len(gaps) == 2 and min(map(float, gaps)) > -1e-6
