"""The commands that prepare electrophysiology for a fit."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.display import progress_bars, show_figures, user_errors
from calcarine.cli.options import Folder, Overwrite, Study
from streams.errors import InputError

commands = typer.Typer()


class Noise(StrEnum):
    sd = "sd"
    mad = "mad"


@commands.command()
def detect(
    voltage: Annotated[
        Path, typer.Argument(help="An Intan or NWB file, or a SpikeGLX or Open Ephys folder.")
    ],
    out: Annotated[Path, typer.Option(help="The .h5 file to write.")],
    threshold: Annotated[float, typer.Option(help="In standard deviations of the noise.")] = -3,
    band: Annotated[
        tuple[float, float], typer.Option(metavar="LOW HIGH", help="The filter, in Hz.")
    ] = (300, 6000),
    noise: Annotated[Noise, typer.Option(help="mad is not inflated by spikes.")] = Noise.sd,
    dead_time: Annotated[float, typer.Option(help="Seconds to ignore after an event.")] = 0,
    signal: Annotated[str | None, typer.Option(help="Which probe, such as imec1.ap.")] = None,
    segment: Annotated[int | None, typer.Option(help="Which recording, from 0.")] = None,
    recorded_clock: Annotated[
        bool,
        typer.Option("--recorded-clock", help="Keep the acquisition's times, not those from 0."),
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Find multi-unit spikes in raw voltage.

    The file that it writes can be a study's response.
    """
    with user_errors("signal", "segment"):
        from streams.ephys.detection import detect_spikes
        from streams.ephys.voltage.reader import read_voltage

        if out.suffix.lower() not in (".h5", ".hdf5"):
            raise InputError(f"{out}: end the name in .h5")
        stream = read_voltage(
            voltage, signal=signal, segment=segment, start="recorded" if recorded_clock else None
        )
        with progress_bars() as bars:
            spikes = detect_spikes(
                stream,
                threshold,
                band=band,
                noise=noise.value,
                dead_time=dead_time,
                out=out,
                overwrite=overwrite,
                progress=bars,
            )
        show_figures(
            {
                "events": int(spikes.totals.sum()),
                "seconds": stream.duration,
                "channels": len(spikes.names),
                "silent": spikes.silent or "none",
                "wrote": out,
            }
        )


@commands.command()
def quality(
    study: Study,
    blank: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="FIRST LAST", help="Seconds from each onset with no stimulus."),
    ] = None,
    out: Folder = None,
    overwrite: Overwrite = False,
) -> None:
    """Judge a study's units, and list those to keep.

    With a trial table, by drive, reliability and selectivity in the training runs. Otherwise, by
    whether each answers a repeated stimulus alike on every day.
    """
    with user_errors():
        from calcarine.jobs.job import Job
        from calcarine.jobs.quality import judge_study
        from calcarine.jobs.results import Destination

        with progress_bars() as bars:
            figures = judge_study(Job.of(study, progress=bars), blank, Destination(out, overwrite))
        show_figures(figures)
