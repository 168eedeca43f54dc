"""Arguments and options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from streams.errors import InputError

_CONNECT_SECONDS = 15


def _checked_device(name: str | None) -> str | None:
    if name is None:
        return None
    from streams.compute.devices import check_device_name

    try:
        return check_device_name(name)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


Study = Annotated[Path, typer.Argument(help="A study file, in TOML.")]
Model = Annotated[Path, typer.Argument(help="A fit's output folder, or a saved model.")]
Folder = Annotated[Path | None, typer.Option(help="A folder for the tables and the pictures.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="A budget such as 4GB.")]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=_checked_device,
        help="auto, cpu, cuda, cuda:1 or torch:cuda. By default a GPU if there is one.",
    ),
]
Space = Annotated[
    str | None, typer.Option(metavar="NAME", help="The feature space, if several suit.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the inputs, print the plan, and stop.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Work on this Dask scheduler's workers.")
]


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A scope in which jobs run on a scheduler's workers, if one is named."""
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
