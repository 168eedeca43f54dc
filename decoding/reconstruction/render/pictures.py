"""Reconstructions to look at: shown beside reconstructed, and a contact sheet."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.io.video.frames import write_video
from streams.storage.files import PathLike, atomic

_PANEL_ROWS, _MARGIN, _LINE = 192, 6, 20
_PAPER, _INK = (24, 24, 24), (235, 235, 235)
# Browsers slow down a GIF whose frames last less than two hundredths of a second.
_FASTEST_GIF = 50


def captioned_frames(
    panels: Mapping[str, Iterable[NDArray[np.uint8]]], shape: tuple[int, int], title: str
) -> Iterator[NDArray[np.uint8]]:
    """RGB frames with each panel's frame under its name, and `title` below."""
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter
    from matplotlib import font_manager
    from PIL import Image, ImageDraw, ImageFont

    rows = max(_PANEL_ROWS, shape[0])
    rows, columns = (2 * round(side * rows / shape[0] / 2) or 2 for side in shape)
    width = len(panels) * (columns + _MARGIN) + _MARGIN
    page = Image.new("RGB", (width, _LINE + rows + (_LINE if title else _MARGIN)), _PAPER)
    font = ImageFont.truetype(str(font_manager.findfont("DejaVu Sans")), 12)
    pen, lefts = ImageDraw.Draw(page), range(_MARGIN, width, columns + _MARGIN)
    for left, name in zip(lefts, panels, strict=True):
        pen.text((left + columns / 2, _LINE / 2), name, _INK, font, "mm")
    pen.text((width / 2, rows + 1.5 * _LINE), title, _INK, font, "mm")
    blank, scaler = np.asarray(page), VideoReformatter()  # three times as quick as Pillow's
    for frames in zip(*panels.values(), strict=False):
        filled = blank.copy()
        for left, frame in zip(lefts, frames, strict=True):
            small = VideoFrame.from_ndarray(frame, "rgb24" if frame.ndim == 3 else "gray")
            large = scaler.reformat(
                small, columns, rows, "gbrp", interpolation="BICUBIC", threads=1
            )
            filled[_LINE : _LINE + rows, left : left + columns] = large.to_ndarray()
        yield filled


def write_movie(
    path: PathLike, frames: Iterator[NDArray[np.uint8]], rate: Fraction, overwrite: bool
) -> None:
    """An MP4 or a GIF, by the ending."""
    if Path(path).suffix.lower() != ".gif":
        write_video(path, frames, rate, overwrite=overwrite)
        return
    from PIL import Image

    step = -(-rate // _FASTEST_GIF)
    pictures = [
        Image.fromarray(frame).quantize(128) for frame in itertools.islice(frames, 0, None, step)
    ]
    # A GIF counts hundredths of a second, so rounding each frame's end keeps it from drifting.
    ends = np.rint(np.arange(len(pictures) + 1) * float(100 * step / rate))
    durations = (10 * np.diff(ends)).astype(int).tolist()
    with atomic(path, overwrite=overwrite) as draft:
        duration = durations if len(pictures) > 1 else durations[0]
        pictures[0].save(
            draft, "GIF", save_all=True, append_images=pictures[1:], duration=duration, loop=0
        )


def contact_sheet(
    rows: Sequence[tuple[str, Sequence[NDArray[np.uint8] | None]]],
    columns: Sequence[str],
    title: str,
) -> Any:
    """A Matplotlib figure with a named row of pictures for each of `rows`."""
    from encoding.figures import PLAIN_TEXT, StandaloneFigure

    shape = next(frame.shape for _, frames in rows for frame in frames if frame is not None)
    size = (
        1.2 + 1.1 * len(columns),
        0.3 + 0.3 * bool(title) + 1.1 * len(rows) * shape[0] / shape[1],
    )
    figure = StandaloneFigure(figsize=size, dpi=110, layout="constrained")
    grid = figure.subplots(len(rows), len(columns), squeeze=False)
    for axes, (name, frames) in zip(grid, rows, strict=True):
        for ax, frame in zip(axes, frames, strict=True):
            if frame is not None:
                ax.imshow(frame, cmap="gray", vmin=0, vmax=255)
            ax.set(xticks=[], yticks=[], frame_on=False)
        axes[0].set_ylabel(name, rotation=0, ha="right", va="center", size=9)
    for ax, name in zip(grid[0], columns, strict=True):
        ax.set_title(name, size=9, pad=3)
    if title:
        figure.suptitle(title, size=11, **PLAIN_TEXT)
    return figure
