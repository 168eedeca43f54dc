"""The `calcarine` command. Each sub-command imports what it needs, so that --help is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import calcarine
from calcarine.cli import align, decoding, flatmap, flatten, report, semantics
from calcarine.cli.display import (
    progress_bars,
    show_figures,
    show_pairs,
    show_result,
    show_scores,
    user_errors,
)
from calcarine.cli.options import Device, Memory, Model, Overwrite, Study, device_name
from streams.errors import InputError

_CONNECT_SECONDS = 15

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Metric(StrEnum):
    r = "r"
    r2 = "r2"


Out = Annotated[Path | None, typer.Option(help="The output folder, in place of the study's.")]
Report = Annotated[Path | None, typer.Option(help="A folder for the table and the maps.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Fit on this Dask scheduler's workers.")
]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"calcarine {calcarine.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Encoding and decoding models for fMRI and electrophysiology."""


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


@app.command()
def fit(
    study: Study,
    out: Out = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, with its memory and time, and stop.")
    ] = False,
    memory: Memory = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit a study, and write its model, scores and maps.

    After any interruption, the same command carries on.
    """
    with user_errors(), _cluster(scheduler):
        from calcarine.jobs.fitting import fit_study, plan_study

        if dry_run:
            typer.echo(plan_study(study, device=device_name(device), memory=memory))
            return
        with progress_bars() as bars:
            result = fit_study(
                study,
                out=out,
                overwrite=overwrite,
                device=device_name(device),
                memory=memory,
                progress=bars,
            )
        show_result(result)


@app.command()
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
            result = update_study(
                study, out=out, device=device_name(device), memory=memory, progress=bars
            )
        if result.added or result.maps:
            show_result(result)
        else:
            typer.echo(f"{result.folder} already has every run.")


@app.command()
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
    """Fit the study's runs, and add each new one when it is finished."""
    with user_errors(), _cluster(scheduler):
        from calcarine.jobs.watch import Skipped, watch_study

        typer.echo(f"Watching for the runs of {study}. Ctrl-C stops.", err=True)
        timing = {"interval": interval, "settle": settle}
        for event in watch_study(
            study,
            out=out,
            checks=checks,
            device=device_name(device),
            memory=memory,
            progress=None,
            **timing,
        ):
            if isinstance(event, Skipped):
                typer.echo(f"Skipped {event.name}: {event.reason}", err=True)
            else:
                show_result(event)


@app.command()
def score(
    model: Model,
    study: Study,
    out: Report = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
) -> None:
    """Score a model on a study's held-out runs.

    If the study holds none out, all its runs are scored. A run that the model was fitted on is
    refused.
    """
    with user_errors():
        from calcarine.jobs.scoring import score_study

        with progress_bars() as bars:
            result = score_study(
                model,
                study,
                out=out,
                overwrite=overwrite,
                device=device_name(device),
                memory=memory,
                progress=bars,
            )
        show_result(result)


@app.command()
def compare(
    a: Study,
    b: Study,
    metric: Annotated[Metric, typer.Option(help="The score to compare.")] = Metric.r,
    out: Report = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
) -> None:
    """Test which of two studies predicts their held-out runs better."""
    with user_errors():
        from calcarine.jobs.scoring import compare_studies

        with progress_bars() as bars:
            result = compare_studies(
                a,
                b,
                metric=metric.value,
                out=out,
                overwrite=overwrite,
                device=device_name(device),
                memory=memory,
                progress=bars,
            )
        show_result(result)


@app.command()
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
    """Write the response that a model predicts for a stimulus."""
    with user_errors():
        from calcarine.jobs.scoring import predict_files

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
                device=device_name(device) or "auto",
            )
        typer.echo("Wrote " + " and ".join(map(str, files)))


@app.command()
def info(model: Model) -> None:
    """Describe a model, with the scores of its fit."""
    with user_errors():
        from calcarine.jobs.results import open_model

        loaded, summary = open_model(model)
        show_pairs(loaded.info())
        if summary:
            show_scores(summary)


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(help="haxby2001 or prf_szinte2024.")],
    out: Annotated[Path, typer.Option(help="The folder to put it in.")] = Path(),
) -> None:
    """Download a public data set that the examples use."""
    with user_errors():
        from calcarine.datasets import CREDITS, fetch_dataset

        typer.echo(f"Wrote {fetch_dataset(name, out)}\n{CREDITS[name]}")


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("calcarine-demo"),
    quick: Annotated[bool, typer.Option("--quick", help="A smaller study.")] = False,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Fit a simulated retinotopy study, draw its flatmaps, and reconstruct a movie."""
    with user_errors():
        from calcarine.demo import run_demo

        with progress_bars() as bars:
            result = run_demo(
                out,
                quick=quick,
                device=device_name(device) or "auto",
                overwrite=overwrite,
                progress=bars,
            )
        show_figures(result)


for _module in (report, decoding, semantics, flatmap, flatten, align):
    app.add_typer(_module.commands)


def main() -> None:
    app(prog_name="calcarine")
