"""What release 3213d64 stored opens, predicts, scores and updates as it did. Simulated data.

`stored/archive.py` says how to look at one kind alone.
"""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import calcarine as cal
from streams.storage.tags import MODULES

STORED = Path(__file__).parent / "stored"

RELEASED_TAGS = """
backward fit, backward model, band, boosted volterra, calibration, categories, category decoder,
category fit, category vocabulary, cell, choice, classifier, classifier fit, cleaned, cleaning,
clip axes, clip dynamics, columns, cooccurrence, design, discriminant, ensemble, events, function,
gabors, gaussian prior, general solution, grayordinates, hierarchical fit, history, hrf, kernel,
kernel fit, lab, lags, language model, layout, linear, live decoder, model, moment factor, moments,
motion_energy, network, penalties, pixels, polynomial network, preparation, products, raw,
recording, run record, sample factor, semantic features, semantic space, solution, space,
spectrogram, summary, target moments, targets, taxonomy, vertices, voxels, word embedding, word rate
"""
# A fit's steps are filed under a hash of calcarine's source, so no other version reads them.
ONLY_IN_STEPS = {"choice", "moment factor", "products", "sample factor"}
# This one is worked out from a fit when it is asked for, and is a field of nothing that is saved.
NEVER_WRITTEN = {"polynomial network"}

with tarfile.open(STORED / "released.tar.xz") as archive:
    FILES = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
KINDS = sorted({name.split("/")[1] for name in FILES} - {"expected.npz"})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    environment = {**os.environ, "PYTHONPATH": str(STORED.parents[2])}
    command = [sys.executable, STORED / "archive.py", "use", folder]
    subprocess.run(command, check=True, env=environment)
    with np.load(folder / "found.npz") as found, np.load(folder / "expected.npz") as expected:
        return dict(found), dict(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fresh_process_gets_what_the_release_got(kind, results):
    found, expected = results
    assert f"{kind}/error" not in found, str(found[f"{kind}/error"])
    keys = [key for key in expected if key.startswith(f"{kind}/")]
    assert keys
    for key in keys:
        tolerance = 2e-4 * np.nanmax(np.abs(expected[key]))
        np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("kind", ["kernel", "nystrom", "volterra"])
def test_its_nonlinear_models_refuse_more_runs(kind, tmp_path):
    for name in (name for name in FILES if name.split("/")[1] == kind):
        file = tmp_path.joinpath(*name.split("/")[1:])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(FILES[name])
    values = cal.Stream.from_array(np.ones((40, 3)), 1)
    with pytest.raises(cal.InputError, match=r"by the first release. Fit again on all the runs"):
        cal.load(tmp_path / kind).update(cal.Run(values, values))


def test_every_tag_that_a_user_can_hold_is_in_some_stored_file():
    held = {
        tag.decode() for text in FILES.values() for tag in re.findall(rb'"type": "(.+?)"', text)
    }
    released = {tag.strip() for tag in RELEASED_TAGS.split(",")}
    assert released - ONLY_IN_STEPS - NEVER_WRITTEN - held == set()
    assert released <= MODULES.keys()


def test_no_stored_file_names_a_folder_of_the_machine_that_wrote_it():
    for name, content in FILES.items():
        assert not re.search(rb'"/(tmp|home|root|work|Users|var)/', content), name
