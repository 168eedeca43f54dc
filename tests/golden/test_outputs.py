import numpy as np
import pytest
from golden.outputs import JOBS, RECORD, outputs


@pytest.mark.parametrize("job", JOBS)
def test_the_numbers_are_those_on_record(job):
    found = outputs(job)
    # A descent grows another processor's rounding into a slightly different fit.
    share = 0.1 if "boosted" in job else 2e-3 if "iterative" in job or "direct" in job else 1e-4
    with np.load(RECORD) as record:
        assert sorted(found) == sorted(name for name in record if name.startswith(f"{job}: "))
        for name, values in found.items():
            tolerance = share * np.nanmax(np.abs(record[name]))
            np.testing.assert_allclose(values, record[name], rtol=0, atol=tolerance, err_msg=name)
