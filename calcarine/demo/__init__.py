"""The main job from start to end, on a simulated experiment that needs no download."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calcarine.demo.anatomy import AREAS, plant_retinotopy
from calcarine.demo.experiment import HEADING, Experiment
from calcarine.demo.movie import DEGREES
from calcarine.demo.pictures import PICTURES, Results, draw_pictures
from calcarine.demo.reconstruction import FILES, reconstruct_movie
from calcarine.jobs.fitting import fit_study
from calcarine.jobs.job import Job
from calcarine.jobs.report.update import update_report
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.values import place
from encoding.tuning.fields import receptive_fields
from streams.compute.devices import resolve_device
from streams.compute.progress import Progress
from streams.storage.files import PathLike, atomic, refuse_existing

_DATA, _STUDY, _FIT = "simulated", "study.toml", "fit"
_NOTE = "The movie and the brain are simulated; these figures say nothing of real brains."
_FULL = Experiment(runs=6, held_out=2, seconds=300, decoded_seconds=120, prior_seconds=3000)
_QUICK = Experiment(
    runs=3, held_out=1, seconds=120, decoded_seconds=40, prior_seconds=300, reach=80
)
# Vertices are drawn if their r is this many of chance's standard deviations, 1 / √volumes.
_SHOWN_FROM = 3.5


def run_demo(
    out: PathLike,
    *,
    quick: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Simulate an experiment, fit its files as any study is fitted, and draw the results.

    `out` gets the folder `simulated` (movies and BOLD), `study.toml`, the folder `fit` with its
    report, three pictures of the maps, and a reconstructed movie with its contact sheet. Anything
    else in it is left alone. `quick` records less, of occipital cortex only.

    Returns
    -------
    A summary of plain data: the mean held-out r in visual cortex (`visual_r`, `r_by_area`) and in
    the rest, which holds only noise (`noise_r`); and, over all of visual cortex, the correlation of
    recovered with planted receptive-field centres (`centre_r`, the lower of x's and y's) and their
    median distance in degrees (`centre_error`); and the `reconstruction`'s scores.
    """
    folder = Path(out).expanduser().absolute()
    for name in (_DATA, _STUDY, _FIT, *PICTURES, *FILES):
        refuse_existing(folder / name, overwrite)
    _refuse_others(folder)
    resolve_device(device)  # so that a wrong device does not wait for the simulation
    report = progress or (lambda stage, done, total: None)
    experiment, truth = _QUICK if quick else _FULL, plant_retinotopy()

    with atomic(folder / _DATA, overwrite=overwrite) as draft:
        experiment.write(draft, truth, report)
    with atomic(folder / _STUDY, overwrite=overwrite) as draft:
        draft.write_text(experiment.study(_DATA, _FIT), "utf-8")
    fit = fit_study(folder / _STUDY, overwrite=overwrite, device=device, progress=progress)

    report("Mapping", 0, 2)
    fields, template = receptive_fields(fit.model), open_surface("fsaverage5")
    r, x, y = (
        place(values, fields.channels, template, None).values
        for values in (fit.maps["r"], fields.x, fields.y)
    )
    # Features are placed in frame heights from the top left corner.
    centre = DEGREES * ((x - 0.5) - 1j * (y - 0.5))
    results = Results(truth, r, centre, round(_SHOWN_FROM / experiment.held_out_volumes**0.5, 2))
    report("Mapping", 1, 2)
    draw_pictures(folder, results, dpi=60 if quick else 140)
    report("Mapping", 2, 2)
    job = Job.of(folder / _STUDY, device=device, progress=progress)
    decoded = reconstruct_movie(folder, job, fit.model, experiment, truth)
    figures = {"note": _NOTE, **_figures(results)}
    shown = {
        "Retinotopy": [figures, folder / "retinotopy.png"],
        "Reconstruction": [decoded, folder / "reconstruction.png"],
    }
    page = update_report(fit.folder, shown, title="Simulated: a synthetic cortex watching a movie")
    return {
        "simulated": True,
        **figures,
        "reconstruction": decoded,
        "study": str(folder / _STUDY),
        "pictures": [str(folder / name) for name in PICTURES],
        "reconstructed": [str(folder / name) for name in FILES],
        "report": str(page),
    }


def _refuse_others(folder: Path) -> None:
    """Overwriting is for an earlier demo, and these are names that anyone might choose."""
    study, data = folder / _STUDY, folder / _DATA
    if study.exists() and not study.read_bytes().startswith(HEADING.encode()):
        raise FileExistsError(f"{study} is not the demo's; choose another folder")
    if data.exists() and not (data / "mask_hemi-L.shape.gii").exists():
        raise FileExistsError(f"{data} is not the demo's; choose another folder")


def _figures(results: Results) -> dict[str, Any]:
    truth = results.truth

    def mean_r(vertices: NDArray[np.bool_]) -> float:
        return float(np.nanmean(results.r[vertices]))

    found = truth.visual & np.isfinite(results.centre)
    recovered, planted = results.centre[found], truth.centre[found]
    return {
        "visual_r": mean_r(truth.visual),
        "r_by_area": {name: mean_r(truth.area == area) for area, name in enumerate(AREAS)},
        "noise_r": mean_r(~truth.visual),
        "centre_r": min(
            float(np.corrcoef(axis(recovered), axis(planted))[0, 1]) for axis in (np.real, np.imag)
        ),
        "centre_error": float(np.median(np.abs(recovered - planted))),
    }
