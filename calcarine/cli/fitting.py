"""The commands that fit a study."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.display import progress_bars, show_result, some, user_errors
from calcarine.cli.options import Device, Memory, Overwrite, Study
from streams.errors import InputError

commands = typer.Typer()

_CONNECT_SECONDS = 15

Out = Annotated[Path | None, typer.Option(help="The output folder, in place of the study's.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Fit on this Dask scheduler's workers.")
]


@contextmanager
def _cluster(address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        if not client.nthreads():
            typer.echo(f"Waiting for a worker to join {address} ...", err=True)
        yield


@commands.command()
def fit(
    study: Study,
    out: Out = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every file, print the plan, and stop.")
    ] = False,
    memory: Memory = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit a study, and write its model, scores and maps.

    After an interruption, run the same command: a long fit carries on.
    """
    with user_errors(), _cluster(scheduler):
        from calcarine.jobs.fitting import fit_study, plan_study
        from calcarine.study.file import read_study
        from calcarine.study.finding import find_runs

        if dry_run:
            plan = plan_study(study, device=device, memory=memory)
            found = find_runs(read_study(study))
            for role, held_out in (("to fit", False), ("held out", True)):
                names = [run.name for run in found if run.held_out == held_out]
                typer.echo(f"{role:<10}{some(names) or 'none'}")
            typer.echo(plan)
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
    with user_errors(), _cluster(scheduler):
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
    with user_errors(), _cluster(scheduler):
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
