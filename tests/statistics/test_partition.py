import numpy as np
import pytest

import calcarine as cal


def test_planted_unique_and_shared_signals(sim):
    def run():
        a, b, c, ab, abc = sim.series(2000, 5).T
        spaces = {"a": np.c_[a, ab, abc], "b": np.c_[b, ab, abc], "c": np.c_[c, abc]}
        return sim.run(spaces, np.c_[a, ab, abc, (b + c) / 2**0.5] + sim.series(2000, 4))

    encoder = cal.Encoder(dict.fromkeys("abc", cal.Raw()), dict.fromkeys("abc", cal.Lags(0, 0)))
    found = cal.partition_variance(encoder, [run(), run()], [run(), run()])
    planted = {
        ("a",): [0.5, 0, 0, 0],
        ("b",): [0, 0, 0, 0.25],
        ("c",): [0, 0, 0, 0.25],
        ("a", "b"): [0, 0.5, 0, 0],
        ("a", "b", "c"): [0, 0, 0.5, 0],
    }
    assert len(found.parts) == 7
    for subset, part in found.parts.items():
        np.testing.assert_allclose(part, planted.get(subset, 0), atol=0.03)
    np.testing.assert_allclose(sum(found.parts.values()), found.scores.r2)
    np.testing.assert_allclose(found.table["unique_a"], found.scores.r2 - found.r2["b", "c"])


def test_one_space_cannot_be_partitioned(sim):
    runs = sim.planted(3)
    with pytest.raises(cal.InputError, match="2 to 5 feature spaces, not 1"):
        cal.partition_variance(cal.Encoder(cal.Raw()), runs[:2], runs[2])
