import numpy as np

import calcarine as cal


def test_fields_of_raw_frames_are_in_pixels_and_have_a_table():
    frames = np.random.default_rng(0).standard_normal((800, 8, 10))
    response = np.column_stack([frames[:, 2:5, 6:9].sum(axis=(1, 2)), np.zeros(800)])
    run = cal.Run(*(cal.Stream.from_array(each, 1) for each in (frames, response)))
    fields = cal.receptive_fields(cal.Encoder(cal.Raw()).fit(run))
    np.testing.assert_allclose(
        fields.table[["field_x", "field_y"]], [[7, 3], [np.nan] * 2], atol=0.3
    )
    assert repr(fields).startswith("ReceptiveFields(1 of 2 channels; median size ")
