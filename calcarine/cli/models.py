"""The commands that start from a fitted model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from calcarine.cli.display import (
    progress_bars,
    show_figures,
    show_pairs,
    show_result,
    show_scores,
    user_errors,
)
from calcarine.cli.options import (
    Device,
    Folder,
    Memory,
    Model,
    Overwrite,
    Scheduler,
    Study,
    connected,
)

commands = typer.Typer()


class Metric(StrEnum):
    r = "r"
    r2 = "r2"
    bits_per_spike = "bits_per_spike"
    log_likelihood = "log_likelihood"
    pseudo_r2 = "pseudo_r2"


@commands.command()
def score(
    model: Model,
    study: Study,
    out: Folder = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Score a model on a study's held-out runs.

    If the study holds none out, all its runs are scored. A run that the model was fitted on is
    refused.
    """
    with user_errors(), connected(scheduler):
        from calcarine.jobs.scoring import score_study

        with progress_bars() as bars:
            result = score_study(
                model,
                study,
                out=out,
                overwrite=overwrite,
                device=device,
                memory=memory,
                progress=bars,
            )
        show_result(result)


@commands.command()
def compare(
    a: Study,
    b: Study,
    metric: Annotated[Metric, typer.Option(help="The score to compare.")] = Metric.r,
    out: Folder = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Test which of two studies predicts better."""
    with user_errors(), connected(scheduler):
        from calcarine.jobs.scoring import compare_studies

        with progress_bars() as bars:
            result = compare_studies(
                a,
                b,
                metric=metric.value,
                out=out,
                overwrite=overwrite,
                device=device,
                memory=memory,
                progress=bars,
            )
        show_result(result)


@commands.command()
def predict(
    model: Model,
    stimulus: Annotated[list[str], typer.Argument(help="A file, or NAME=FILE a feature space.")],
    out: Annotated[Path, typer.Option(help="The file to write. Its ending picks the format.")],
    rate: Annotated[str | None, typer.Option(metavar="HZ", help="The stimulus's rate.")] = None,
    key: Annotated[str | None, typer.Option(help="Which array, in a file of several.")] = None,
    duration: Annotated[float | None, typer.Option(min=0, help="Seconds to predict.")] = None,
    space: Annotated[str | None, typer.Option(help="Only what this feature space adds.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Write a model's predicted response to a stimulus."""
    with user_errors("key", "duration", "space"):
        from calcarine.jobs.predicting import predict_files

        options = {name: value for name, value in (("rate", rate), ("key", key)) if value}
        with progress_bars() as bars:
            bars("Predicting", 0, 1)
            files = predict_files(
                model,
                stimulus,
                out,
                options,
                duration=duration,
                space=space,
                overwrite=overwrite,
                device=device or "auto",
            )
        typer.echo("Wrote " + " and ".join(map(str, files)))


@commands.command()
def info(model: Model) -> None:
    """Describe a model, with the scores of its fit."""
    with user_errors():
        from calcarine.jobs.results import open_model

        loaded, summary = open_model(model)
        show_pairs(loaded.info())
        if summary:
            show_scores(summary)


@commands.command()
def probe(
    model: Model,
    channel: Annotated[
        list[str] | None, typer.Option(help="A channel's name or position. May be repeated.")
    ] = None,
    best: Annotated[int, typer.Option(min=1, help="Or else this many of the best predicted.")] = 5,
    experiment: Annotated[
        list[str] | None,
        typer.Option(help="colour, constancy, shape, gratings or best_stimulus; by default all."),
    ] = None,
    contrast: Annotated[float, typer.Option(help="In standard deviations of the stimulus.")] = 1,
    study: Annotated[
        Path | None, typer.Option(help="Seek the best frames in this study's held-out runs.")
    ] = None,
    out: Folder = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Measure a model's tuning to colour, shape and gratings."""
    with user_errors():
        from calcarine.jobs.job import Job
        from calcarine.jobs.probing import probe_files
        from calcarine.jobs.results import Destination

        settings: dict[str, Any] = {"experiments": experiment} if experiment else {}
        with progress_bars() as bars:
            job = Job.of(study, None, device, None, bars) if study else None
            figures = probe_files(
                model,
                job,
                channel or [],
                best,
                Destination(out, overwrite),
                bars,
                contrast=contrast,
                device=device or "auto",
                **settings,
            )
        show_figures(figures)
