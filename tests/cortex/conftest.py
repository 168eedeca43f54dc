import json

import nibabel as nib
import numpy as np
import pytest

from encoding.cortex.drawing import pixels

AFFINE = np.array([[-2.0, 0, 0, 43], [0, 2, 0, -1], [0, 0, 2, -3], [0, 0, 0, 1]])
OVERLAY = """<svg xmlns="http://www.w3.org/2000/svg" width="160" height="80"
xmlns:i="http://www.inkscape.org/namespaces/inkscape"><g i:label="rois"><g i:label="shapes">
<g i:label="top $left$"><path d="m 10,10 h 20 v 20 l -20,0 z"/></g>
<g i:label="moved" transform="translate(100,40)"><path d="M0 0 H80 V20 H0 Z"/></g>
<g i:label="empty"/></g></g></svg>"""


@pytest.fixture(autouse=True)
def settings_home(tmp_path, monkeypatch):
    """Where pycortex's settings are looked for, in place of the user's own."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    return tmp_path / "settings"


@pytest.fixture
def forget():
    """Empties what is kept in memory, as a new process would find it."""

    def clear():
        for kept in (
            pixels._canvas,
            pixels.vertex_sampler,
            pixels.voxel_sampler,
            pixels._projection,
        ):
            kept.cache_clear()

    clear()
    return clear


@pytest.fixture
def slab(tmp_path):
    """A subject of two flat 40 mm squares, from x = -40 to 40, white at z = 0 and pial at z = 4."""
    folder = tmp_path / "store" / "slab"
    (folder / "surfaces").mkdir(parents=True)
    y, x = np.mgrid[0:41:4, 0:41:4].reshape(2, -1)
    a = np.flatnonzero((x < 40) & (y < 40))
    faces = np.concatenate([np.c_[a, a + 1, a + 12], np.c_[a, a + 12, a + 11]])
    for side, shift in (("lh", -40), ("rh", 0)):
        for kind, z in (("flat", 0), ("wm", 0), ("pia", 4)):
            points = np.c_[x + shift, y, np.full(len(x), z)]
            np.savez(folder / "surfaces" / f"{kind}_{side}.npz", pts=points, polys=faces)
    scan = folder / "transforms" / "scan"
    scan.mkdir(parents=True)
    (scan / "matrices.xfm").write_text(json.dumps({"coord": np.linalg.inv(AFFINE).tolist()}))
    nib.Nifti1Image(np.zeros((44, 22, 6), np.float32), AFFINE).to_filename(
        scan / "reference.nii.gz"
    )
    (folder / "overlays.svg").write_text(OVERLAY)
    return folder
