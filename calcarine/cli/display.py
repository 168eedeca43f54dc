"""What the command line shows. Text is printed as it is, never read as Rich markup."""

import errno
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from streams.compute.progress import Progress
from streams.errors import InputError

if TYPE_CHECKING:
    from calcarine.jobs.results import StudyResult

_MEANINGS = {"cv_r2": "within the training runs; a little optimistic"}
_IN_A_STUDY = {
    "trim=True": "`trim = true`",
    "Run(valid=)": "`censor`",
    "Network(..., shared_images=True)": "`shared_images = true`",
}


@contextmanager
def user_errors(*options: str) -> Iterator[None]:
    """Show a fault in the user's files or machine as one message. Our own keep their traceback.

    Where a message names one of `options` as a Python argument, it is spelt as the command's.
    """
    try:
        yield
    except KeyboardInterrupt:
        typer.echo(
            "Stopped. The same command carries on from the last step that was kept.", err=True
        )
        raise typer.Exit(130) from None
    except (InputError, OSError, MemoryError, ModuleNotFoundError) as error:
        typer.echo(f"Error: {_message(error, options)}", err=True)
        raise typer.Exit(1) from None


def _message(error: Exception, options: Sequence[str]) -> str:
    if isinstance(error, OSError) and error.strerror:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        place = f"{error.filename}: " if error.filename else ""
        advised = "make room" in error.strerror
        then = ". Then" if advised else "; make room, and"
        return place + error.strerror + f"{then} the same command carries on" * full
    if isinstance(error, MemoryError) and not isinstance(error, InputError):
        return "out of memory; give a smaller budget with --memory"
    text = str(error)
    for python, study in _IN_A_STUDY.items():
        text = text.replace(python, study)
    argument = rf'(?<![^\s(`])({"|".join([*options, "overwrite"])})=(?:True|"([^"]*)")?(?=\W|$)'
    return re.sub(argument, lambda found: f"--{found[1]} {found[2] or ''}".strip(), text)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars on a terminal. In a log, a line as each stage begins."""
    tasks: dict[str, Any] = {}
    if not sys.stderr.isatty():

        def log(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                typer.echo(f"{stage} ...", err=True)
            tasks[stage] = done

        yield log
        return
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    )

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    with bars:
        yield report


def show_pairs(pairs: Mapping[str, str]) -> None:
    width = max(map(len, pairs), default=0) + 2
    for key, text in pairs.items():
        typer.echo(f"{key:<{width}}{text}")


def some(names: Sequence[str]) -> str:
    return "; ".join(names if len(names) <= 6 else [*names[:3], "...", names[-1]])


def show_scores(summary: Mapping[str, Any]) -> None:
    names = [entry["name"] for entry in summary.get("held_out", [])]
    if "folds" in summary:
        names = [f"each of {len(summary['folds'])} folds in turn"]
    typer.echo(f"Held out: {some(names) or 'nothing'}")
    width = max(map(len, summary["scores"]), default=0)
    columns = ("mean", "median", "lowest", "highest")
    if width:
        typer.echo(" " * width + "".join(f"{column:>10}" for column in (*columns, "channels")))
    for name, row in summary["scores"].items():
        cells = "".join(f"{row[column]:>10.3f}" for column in columns)
        note = f"  ({_MEANINGS[name]})" if name in _MEANINGS else ""
        typer.echo(f"{name:<{width}}{cells}{row['channels']:>10,}{note}")
    for line in summary.get("findings", []):
        typer.echo(line)


def show_figures(figures: Mapping[str, Any]) -> None:
    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key} {text(each)}" for key, each in value.items())
        if isinstance(value, list):
            return ", ".join(map(text, value))
        return f"{value:.3f}" if isinstance(value, float) else str(value)

    show_pairs({key: text(value) for key, value in figures.items()})


def show_result(result: "StudyResult") -> None:
    if result.added:
        count, total = len(result.added), len(result.summary["fitted"])
        typer.echo(f"Fitted ({count} of the model's {total}): {some(result.added)}")
    for key, text in result.summary.get("model", {}).items():
        if result.added and key.startswith("lags"):
            typer.echo(f"{key[0].upper()}{key[1:]}: {text}")
        elif result.added and key == "why this cleaning":
            typer.echo(f"{result.summary['model']['cleaning']}, {text}")
    show_scores(result.summary)
    if "files" in result.summary:
        typer.echo(f"Wrote {result.folder}")
    if result.report:
        typer.echo(f"Open {result.report} in a browser.")
