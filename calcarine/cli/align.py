"""The command that trains a network toward recorded neurons."""

import math
import tomllib
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import typer

from calcarine.cli.display import progress_bars, show_figures, user_errors
from calcarine.cli.options import Device, Overwrite
from streams.errors import InputError

commands = typer.Typer()


class Control(StrEnum):
    shuffled = "shuffled"
    random = "random"


_NETWORK = "A Hugging Face name, CORnet-S or its checkpoint, or a saved network."
_BASE = "A folder with a subfolder of images for each class. By default, distillation."
_SET = "Any other setting, such as frozen=stages.1 or learning_rate=1e-4. May be repeated."
Paths = list[Path] | None


@commands.command()
def align(
    network: Annotated[str, typer.Argument(help=_NETWORK)],
    layer: Annotated[str, typer.Option(help="The layer to align, such as stages.2 or IT@0.")],
    images: Annotated[list[Path], typer.Option(help="A folder, zip or array; one a recording.")],
    responses: Annotated[list[Path], typer.Option(help="Images x units; one a recording.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    labels: Annotated[
        Paths,
        typer.Option(
            help="A table with a `label` column; one each. A column of file names orders it."
        ),
    ] = None,
    transpose: Annotated[bool, typer.Option("--transpose", help="Units x images.")] = False,
    hold_out: Annotated[int, typer.Option(min=0, help="Only score the last N recordings.")] = 0,
    steps: Annotated[int | None, typer.Option(min=1, help="By default 300.")] = None,
    paper: Annotated[bool, typer.Option("--paper", help="The paper's settings.")] = False,
    base: Annotated[Path | None, typer.Option(help=_BASE)] = None,
    control: Annotated[Control | None, typer.Option(help="Train on false responses.")] = None,
    others: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET)
    ] = None,
    workers: Annotated[int, typer.Option(min=0, help="Processes that read --base.")] = 0,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Train a network's layer toward recorded neurons, and save it for use as a feature space.

    The same command carries on after an interruption.
    """
    with user_errors():
        from encoding.alignment.networks.saving import check_destination, load_network, save_network
        from encoding.alignment.training.data import checked_recordings
        from encoding.alignment.training.loop import align_network
        from encoding.alignment.training.settings import Training

        check_destination(out, overwrite)
        settings = dict(map(_setting, others or []))
        given = {"steps": steps, "control": control and control.value}
        settings |= {key: value for key, value in given.items() if value is not None}
        preset, where = "paper" if paper else None, device or "auto"
        training = Training.of(preset, settings)
        for option, files in (("--responses", responses), ("--labels", labels or images)):
            if len(files) != len(images):
                raise InputError(
                    f"there are {len(images)} --images but {len(files)} {option}; give one of "
                    "each for every recording, in the same order"
                )
        kept = len(images) - hold_out
        if kept < 1:
            raise InputError(f"--hold-out {hold_out} leaves no recording to train on")
        tables: Sequence[Path | None] = labels or [None for _ in images]
        recordings = [
            _read(*each, transpose) for each in zip(images, responses, tables, strict=True)
        ]
        as_trained = Training(size=training.size, responses=training.responses)
        held = checked_recordings(recordings, as_trained)[kept:] if hold_out else []
        start = load_network(network)
        with progress_bars() as bars:
            settings |= {"base": base, "device": where, "workers": workers, "progress": bars}
            tuned = align_network(start, layer, recordings[:kept], preset=preset, **settings)
        save_network(tuned, out, overwrite=overwrite)
        figures = _training_figures(tuned.alignment)
        for path, recording, read in zip(responses[kept:], held, recordings[kept:], strict=True):
            scores = _held_out(recording, read[0], start, tuned, where)
            figures[f"held-out CKA, {path}"] = scores
        show_figures(figures)
        typer.echo(f"Wrote {out}")


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as batch=32, not {text!r}")
    key = key.replace("-", "_")
    try:
        return key, value if key == "frozen" else tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value  # a bare word


def _read(images: Path, responses: Path, labels: Path | None, transpose: bool) -> tuple[Any, ...]:
    from calcarine.study.kinds import ENDINGS
    from streams.io.arrays import read_array
    from streams.io.images import read_images
    from streams.io.tables.cells import MISSING
    from streams.io.tables.table import read_table

    stored = images.suffix.lower() in ENDINGS["array"]
    frames = read_array(images, 1) if stored else read_images(images)
    values = read_array(responses, 1, time_axis=int(transpose))
    if len(values) != len(frames):
        flipped = values.shape[1:] == (len(frames),)
        advice = f"{'leave out' if transpose else 'add'} --transpose"
        raise InputError(
            f"{images} has {len(frames)} images, but {responses} has responses to {len(values)}; "
            + (advice if flipped else "it needs a row for each image, in order of name")
        )
    if labels is None:
        return frames, values
    table = read_table(labels, "table of labels", header=True)
    column = table.column("label")
    names = table.texts(column)
    if blank := [row for row, name in enumerate(names) if name.casefold() in MISSING]:
        raise InputError(f"{table.where(blank[0], column)}: the label is missing; fill it in")
    if len(names) != len(frames):
        raise InputError(f"{images} has {len(frames)} images, but {labels} has {len(names)} labels")
    return frames, values, [names[row] for row in _image_rows(table, column, frames.source)]


def _image_rows(table: Any, labels: int, images: Any) -> Sequence[int]:
    """Each image's row: by a column of the images' file names, and in order if there is none."""
    from streams.io.images import IMAGE_ENDINGS

    files = [Path(name).name.casefold() for name in getattr(images, "files", ())]
    for column in (column for column in range(table.width) if column != labels):
        cells = [PureWindowsPath(text).name.casefold() for text in table.texts(column)]
        rows = {cell: row for row, cell in enumerate(cells)}
        stems = [Path(name).stem for name in files]
        # Names that are bare numbers could be row numbers, so they are not matched as file names.
        for names in (files, [] if all(map(str.isdigit, stems)) else stems):
            if len(rows) == len(names) and rows.keys() == set(names):
                return [rows[name] for name in names]
        unlisted = [name for name in files if name not in rows]
        if unlisted and all(cell.endswith(IMAGE_ENDINGS) for cell in cells):
            raise InputError(f"{table.path} names images, but has no row for {unlisted[0]}")
    return range(len(table))


def _training_figures(record: Any) -> dict[str, Any]:
    """Each figure's mean over the first and the last tenth of the steps that have it."""
    figures = {}
    for key, name in (("cka", "training CKA"), ("labels", "label loss"), ("base", "base loss")):
        if values := [step[key] for step in record["history"] if key in step]:
            count = -(-len(values) // 10)
            figures[name] = {
                "first": sum(values[:count]) / count,
                "last": sum(values[-count:]) / count,
            }
    if (checks := record["validation"])["images"]:
        scores = dict(zip(checks["steps"], checks["cka"], strict=True))
        figures["validation CKA"] = {
            "before": scores.get(0, math.nan),
            "after": scores.get(checks["kept"], math.nan),
            "step kept": checks["kept"],
        }
    return figures


def _held_out(held: Any, images: Any, start: Any, tuned: Any, device: str) -> Any:
    """Debiased CKA before and after, on the scale of training, of the `images` that are new."""
    from encoding.alignment.networks.inference import activations
    from encoding.alignment.networks.seen import SeenImages
    from encoding.alignment.similarity.cka.streamed import cka

    new = ~SeenImages(tuned).among(images)[held.rows]
    if new.sum() < 8:
        return "not scored, as its images were trained on"
    frames, responses = held.images[held.rows[new]], held.responses[new]
    before, after = (
        cka(activations(each, tuned.alignment["layer"], frames, device=device), responses)
        for each in (start, tuned)
    )
    return {"before": before, "after": after, "new images": len(frames)}
