"""The commands that run a model backwards."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.display import progress_bars, show_figures, user_errors
from calcarine.cli.options import (
    Device,
    DryRun,
    Folder,
    Memory,
    Model,
    Overwrite,
    Scheduler,
    Space,
    Study,
    connected,
)

commands = typer.Typer()


class Method(StrEnum):
    joint = "joint"
    average = "average"
    map = "map"


_SOURCE = "A folder, a zip of images, a video or an image."
Index = Annotated[Path | None, typer.Option(help="A folder for the index, in place of the cache.")]
Channels = Annotated[int, typer.Option(min=1, help="Decode from at most this many channels.")]


@commands.command()
def prior(
    model: Model,
    sources: Annotated[list[Path], typer.Argument(help=_SOURCE)],
    index: Index = None,
    device: Device = None,
    dry_run: DryRun = False,
    scheduler: Scheduler = None,
) -> None:
    """Index clips or images to reconstruct from.

    The same command carries on after an interruption, and adds new or changed files.
    """
    with user_errors(), connected(scheduler):
        from calcarine.jobs.results import open_model
        from decoding.prior.library import Prior
        from streams.compute.stages import plan

        library, (loaded, _) = Prior(sources, index=index), open_model(model)
        if dry_run:
            typer.echo(plan(library.index, loaded, device=device or "auto"))
            return
        with progress_bars() as bars:
            found = library.index(loaded, device=device or "auto", progress=bars)
        counts = {"clips": len(found), "files": len(found.items), "newly indexed": found.added}
        show_figures({**counts, "skipped": len(found.skipped), "index": found.folder})
        for name in found.skipped:
            typer.echo(f"Skipped {name}")


@commands.command()
def decode(
    model: Model,
    study: Study,
    tolerance: Annotated[float, typer.Option(min=0, help="Seconds off that count as right.")] = 0,
    channels: Channels = 2000,
    out: Folder = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
    dry_run: DryRun = False,
    scheduler: Scheduler = None,
) -> None:
    """Identify the moment behind each held-out response."""
    with user_errors(), connected(scheduler):
        from calcarine.jobs.decoding import identify_study, plan_decoding
        from calcarine.jobs.job import Job
        from calcarine.jobs.results import Destination

        if dry_run:
            typer.echo(plan_decoding(Job.of(study, None, device, memory), model, channels))
            return
        with progress_bars() as bars:
            job = Job.of(study, None, device, memory, bars)
            figures = identify_study(job, model, channels, tolerance, Destination(out, overwrite))
        show_figures(figures)


@commands.command()
def reconstruct(
    model: Model,
    study: Study,
    prior: Annotated[list[Path], typer.Option(help=f"{_SOURCE} May be repeated.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    index: Index = None,
    method: Annotated[Method, typer.Option(help="How clips are chosen.")] = Method.joint,
    top: Annotated[int, typer.Option(min=1, help="The most clips to average.")] = 100,
    channels: Channels = 2000,
    gif: Annotated[bool, typer.Option("--gif", help="Write GIFs, not MP4s.")] = False,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
    dry_run: DryRun = False,
    scheduler: Scheduler = None,
) -> None:
    """Reconstruct and score a study's held-out stimuli."""
    with user_errors(), connected(scheduler):
        from calcarine.jobs.decoding import plan_decoding, reconstruct_study
        from calcarine.jobs.job import Job
        from calcarine.jobs.results import Destination
        from decoding.prior.library import Prior

        library = Prior(prior, index=index)
        if dry_run:
            typer.echo(plan_decoding(Job.of(study, None, device, memory), model, channels, library))
            return
        settings = {"prior": library, "method": method.value, "top": top}
        with progress_bars() as bars:
            job = Job.of(study, None, device, memory, bars)
            figures = reconstruct_study(
                job, model, channels, settings, gif, Destination(out, overwrite)
            )
        show_figures(figures)


@commands.command()
def decode_categories(
    study: Study,
    features: Space = None,
    channels: Annotated[int | None, typer.Option(min=1, help="Keep only the best N.")] = None,
    permutations: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="For the p-values.")
    ] = 1000,
    out: Folder = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
) -> None:
    """Decode the categories in a study's held-out runs."""
    with user_errors():
        from calcarine.jobs.job import Job
        from calcarine.jobs.meaning import decode_study_categories
        from calcarine.jobs.results import Destination

        with progress_bars() as bars:
            job = Job.of(study, None, device, memory, bars)
            figures = decode_study_categories(
                job, features, channels, permutations, Destination(out, overwrite)
            )
        show_figures(figures)


@commands.command()
def retrieve(
    study: Study,
    features: Space = None,
    seconds: Annotated[float, typer.Option(help="The length of a passage, in seconds.")] = 20,
    out: Folder = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
) -> None:
    """Retrieve held-out passages and words from responses."""
    with user_errors():
        from calcarine.jobs.job import Job
        from calcarine.jobs.meaning import retrieve_study
        from calcarine.jobs.results import Destination

        with progress_bars() as bars:
            job = Job.of(study, None, device, memory, bars)
            figures = retrieve_study(job, features, seconds, Destination(out, overwrite))
        show_figures(figures)
