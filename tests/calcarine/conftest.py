from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

import calcarine as cal
from calcarine.cli import app

STUDY = """
held_out = [10]
lags = [2, 4]
stimulus = "events/run-{run}.tsv"
{top}
[response]
path = "bold/run-{run}.nii.gz"
mask = "mask.nii.gz"

[features.events]
{bottom}
"""


class Lab:
    """A small simulated experiment on disk. Of 10 voxels, the first 6 follow the events."""

    def __init__(self, folder: Path):
        self.folder = folder
        for name in ("bold", "events"):
            (folder / name).mkdir(parents=True)
        self.image(np.arange(12).reshape(2, 3, 2) < 10, "mask.nii.gz")

    @property
    def out(self):
        return self.folder / "study-results"

    def image(self, values, name):
        image = nib.Nifti1Image(np.asarray(values, np.float32), np.eye(4))
        image.header.set_zooms((1, 1, 1, 2)[: image.ndim])
        image.header.set_xyzt_units("mm", "sec")
        nib.save(image, self.folder / name)

    def record(self, *runs, shown=None):
        for run in runs:
            types = np.random.default_rng(shown or run).integers(3, size=60)
            rows = [f"{2 * at}\t2\t{'ab'[kind]}" for at, kind in enumerate(types) if kind < 2]
            text = "\n".join(["onset\tduration\ttrial_type", *rows])
            (self.folder / f"events/run-{run:02}.tsv").write_text(text)
            values = 500 + np.random.default_rng(100 + run).standard_normal((12, 60))
            values[:3, 2:] += 4 * (types[:-2] == 0)
            values[3:6, 2:] += 4 * (types[:-2] == 1)
            self.image(values.reshape(2, 3, 2, 60), f"bold/run-{run}.nii.gz")

    def study(self, top="", bottom="", *, text=STUDY, name="study.toml", swap=("", "")):
        text = text.replace("{top}", top).replace("{bottom}", bottom).replace(*swap)
        (self.folder / name).write_text(text, "utf-8")
        return self.folder / name

    def runs(self, *runs, **settings):
        return [
            cal.Run(
                cal.read_events(self.folder / f"events/run-{run:02}.tsv"),
                cal.read_fmri(self.folder / f"bold/run-{run}.nii.gz", self.folder / "mask.nii.gz"),
                **settings,
            )
            for run in runs
        ]

    def model(self, *runs):
        return cal.Encoder({"events": cal.Events()}, cal.Lags(2, 4)).fit(self.runs(*runs))

    def assert_fitted_on(self, *runs):
        saved, fresh = cal.load(self.out / "model.zarr"), self.model(*runs)
        assert len(saved.runs) == len(runs)
        np.testing.assert_allclose(saved.weights(), fresh.weights(), atol=1e-4)

    def truncate(self, name):
        content = (self.folder / name).read_bytes()
        (self.folder / name).write_bytes(content[: len(content) // 2])

    def leftovers(self):
        names = (path.name for path in self.folder.iterdir())
        return sorted(name for name in names if "results" in name or name.startswith("."))


@pytest.fixture
def lab(tmp_path):
    found = Lab(tmp_path / "étude [bold] {1}")
    found.record(1, 2, 10)
    return found


@pytest.fixture
def command():
    """Runs the command line, and returns what it printed."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run
