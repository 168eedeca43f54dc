"""The GPU benchmark seldom runs on a GPU, so it is kept working here at small sizes."""

import doctest

import gpu
import pytest
from harness import Report

from encoding import lags
from encoding.solvers import ridge


def test_every_job_of_the_gpu_benchmark_agrees_with_the_cpu(other_device, capsys):
    gpu.compare(Report("", quick=True), other_device)
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(errors) == len(gpu.jobs(10)) and max(errors) < 0.02


@pytest.mark.parametrize("module", [lags, ridge])
def test_docstring_examples(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed
