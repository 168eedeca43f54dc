"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class DeviceName(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


Study = Annotated[Path, typer.Argument(help="A study file, in TOML.")]
Model = Annotated[Path, typer.Argument(help="A fit's output folder, or a saved model.")]
Folder = Annotated[Path | None, typer.Option(help="A folder for the tables and the pictures.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="A budget such as 4GB.")]
Device = Annotated[DeviceName | None, typer.Option(help="By default a GPU if there is one.")]
Space = Annotated[
    str | None, typer.Option(metavar="NAME", help="The feature space, if several suit.")
]


def device_name(device: DeviceName | None) -> str | None:
    return None if device is None else device.value
