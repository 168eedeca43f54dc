"""The commands that fit a study."""

from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.display import progress_bars, show_result, some, user_errors
from calcarine.cli.options import Device, DryRun, Memory, Overwrite, Scheduler, Study, connected

commands = typer.Typer()


Out = Annotated[Path | None, typer.Option(help="The output folder, in place of the study's.")]


@commands.command()
def fit(
    study: Study,
    out: Out = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    memory: Memory = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit a study, and write its model, scores and maps.

    After an interruption, run the same command: a long fit carries on.
    """
    with user_errors(), connected(scheduler):
        from calcarine.jobs.fitting import fit_study, plans_of
        from calcarine.jobs.job import Job
        from calcarine.study.finding import find_runs

        if dry_run:
            job = Job.of(study, None, device, memory)
            (plan, stages), found = plans_of(job), find_runs(job.study)
            for role, held_out in (("to fit", False), ("held out", True)):
                names = [run.name for run in found if run.held_out == held_out]
                typer.echo(f"{role:<10}{some(names) or 'none'}")
            typer.echo(f"{plan}\n\n{stages}")
            return
        with progress_bars() as bars:
            result = fit_study(
                study,
                out=out,
                overwrite=overwrite,
                device=device,
                memory=memory,
                progress=bars,
            )
        show_result(result)


@commands.command()
def update(
    study: Study,
    out: Out = None,
    memory: Memory = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Add the study's runs that its model lacks."""
    with user_errors(), connected(scheduler):
        from calcarine.jobs.fitting import update_study

        with progress_bars() as bars:
            result = update_study(study, out=out, device=device, memory=memory, progress=bars)
        if result.added or result.maps:
            show_result(result)
        else:
            typer.echo(f"{result.folder} already has every run.")


@commands.command()
def watch(
    study: Study,
    out: Out = None,
    interval: Annotated[float, typer.Option(min=0, help="Seconds between looks.")] = 10,
    settle: Annotated[
        float, typer.Option(min=0, help="Seconds for which a run's files must not change.")
    ] = 30,
    checks: Annotated[
        int | None, typer.Option(min=2, help="Stop after this many looks. By default, never.")
    ] = None,
    memory: Memory = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit a study, and add each run when it is finished."""
    with user_errors(), connected(scheduler):
        from calcarine.jobs.watch import Skipped, watch_study

        typer.echo(f"Watching for the runs of {study}. Ctrl-C stops.", err=True)
        timing = {"interval": interval, "settle": settle}
        for event in watch_study(
            study,
            out=out,
            checks=checks,
            device=device,
            memory=memory,
            progress=None,
            **timing,
        ):
            if isinstance(event, Skipped):
                typer.echo(f"Skipped {event.name}: {event.reason}", err=True)
            else:
                show_result(event)
