"""Movies of activity on the cortex.

Matplotlib draws the outlines and the legend once. Each frame is then only sampled, coloured and
slipped under that drawing.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.flatmap import flatmap
from encoding.cortex.panels import fixed_palette, scale_options
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.surface import Surface
from encoding.cortex.values import Placed, place
from streams.channels import Channels
from streams.clock import Number, exact_rate
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.io.video.frames import write_video
from streams.storage.files import PathLike, refuse_existing
from streams.stream import Stream

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POOLED_VALUES = 1_000_000  # from all through the stream, for the colour scale


def flatmap_movie(
    stream: Stream,
    path: PathLike,
    surface: Surface | PathLike = "fsaverage5",
    *,
    channels: Channels | None = None,
    standardise: bool = False,
    rate: Number | str | None = None,
    clock: bool = True,
    height: int = 512,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> None:
    """Write an MP4 file with a flatmap for each sample, all on one colour scale.

    The stream is read block by block, so it may be of any length.

    Parameters
    ----------
    stream
        Responses or predictions, whose channels are voxels, vertices or grayordinates.
    standardise
        Show each channel in standard deviations from its own mean, as raw recordings need.
    rate
        Frames a second. By default the stream's, so that the movie runs in real time.
    clock
        Whether to show each sample's time.
    options
        Those of `flatmap`.
    """
    from encoding.cortex.drawing.colours import is_cyclic

    if standardise and is_cyclic(options.get("cmap"), options.get("cyclic")):
        raise InputError("angles cannot be standardised; leave out standardise=")
    if not isinstance(stream, Stream):
        raise InputError("a movie needs a Stream; make one with Stream.from_array(values, rate=)")
    if Path(path).suffix.lower() != ".mp4" or "ax" in options:
        raise InputError(
            f"{path}: a movie is written to a file that ends in .mp4, and takes no ax="
        )
    refuse_existing(path, overwrite)
    hertz, cortex = exact_rate(stream.rate if rate is None else rate), open_surface(surface)
    channels = stream.channels if channels is None else channels
    # Where each channel goes is found once, by placing the channels' own numbers.
    numbers = np.arange(stream.width, dtype=np.float64).reshape(stream.shape[1:])
    placed = place(numbers, channels, cortex, options.get("transform"))
    spots = np.flatnonzero(np.isfinite(placed.values))
    sources = placed.values[spots].astype(np.intp)

    mean, deviation = _mean_and_deviation(stream) if standardise else (0.0, 1.0)
    if standardise:
        options.setdefault("label", "z-score")

    def samples() -> Iterator[NDArray[np.float32]]:
        for block in stream.blocks():
            for sample in block.reshape(len(block), -1):
                yield ((sample - mean) / deviation).astype(np.float32)

    pooled = np.zeros(0, np.float32)
    if options.get("vmin") is None or options.get("vmax") is None:
        step = 1 + len(stream) * len(sources) // _POOLED_VALUES
        pooled = np.concatenate([s[sources[at % step :: step]] for at, s in enumerate(samples())])
    options |= scale_options(fixed_palette(pooled, [Placed(pooled)], options))
    numbers = numbers + 0.5  # whole numbers would be taken for labels, which are not blended
    if clock and not options.get("title"):
        options["title"] = " "  # leaves room above
    stage = _Stage(flatmap(numbers, cortex, channels=channels, height=height, **options))
    decimals = 0 if stream.rate.numerator == 1 else max(1, math.ceil(math.log10(stream.rate)))

    def frames() -> Iterator[NDArray[np.uint8]]:
        values = np.full(len(placed.values), np.nan, np.float32)
        for at, sample in enumerate(samples()):
            values[spots] = sample[sources]
            seconds = float(stream.start + at / stream.rate)
            yield stage.frame(values, f"{seconds:.{decimals}f} s" if clock else "")
            if progress:
                progress("Drawing frames", at + 1, len(stream))

    write_video(path, frames(), hertz, overwrite=overwrite)


def _mean_and_deviation(stream: Stream) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each channel's mean and standard deviation, without its gaps. NaN if it never varies."""
    count, total, squares = np.zeros((3, stream.width))
    origin = np.full(stream.width, np.nan)  # a value of its own, so that no digits cancel
    for block in stream.blocks():
        for sample in block.reshape(len(block), -1):
            present = np.isfinite(sample)
            np.copyto(origin, sample, where=present & (count == 0))
            offset = np.where(present, sample - origin, 0)
            count, total, squares = count + present, total + offset, squares + offset**2
    shift = total / np.maximum(count, 1)
    variance = squares / np.maximum(count, 1) - shift**2
    return origin + shift, np.sqrt(np.where(variance > 0, variance, np.nan))


class _Stage:
    """A flatmap's figure, drawn without its picture, under which any picture can be put."""

    def __init__(self, figure: "Figure") -> None:
        from matplotlib.backends.backend_agg import RendererAgg

        from encoding.cortex.drawing.figure import painter_of

        ax, canvas = figure.axes[0], figure.canvas
        self.painter = painter_of(ax)
        ax.images[0].set_visible(False)
        figure.set_facecolor("none")
        canvas.draw()
        drawing = np.array(canvas.buffer_rgba())  # type: ignore[attr-defined]
        share = drawing[..., 3:] / np.float32(255)
        self.ink, self.paper = drawing[..., :3] * share + 0.5, 1 - share
        self.still: NDArray[np.uint8] = (self.ink + 255 * self.paper).astype(np.uint8)

        left, top = round(ax.bbox.x0), len(drawing) - round(ax.bbox.y1)
        rows, columns = self.painter.canvas.mask.shape
        self.box = np.s_[top : top + rows, left : left + columns]
        self.covered = np.nonzero(drawing[self.box][..., 3])
        self.ink, self.paper = self.ink[self.box][self.covered], self.paper[self.box][self.covered]

        self.corner = np.s_[:top, : min(4 * top, drawing.shape[1])]
        new_renderer: Any = RendererAgg
        self.renderer = new_renderer(*self.still[self.corner].shape[1::-1], figure.dpi)
        self.time = figure.text(top / 4, top / 3, "", transform=None, size="large")

    def frame(self, values: NDArray[np.float32], time: str) -> NDArray[np.uint8]:
        frame, picture = self.still.copy(), self.painter.image([values])
        for band in range(3):  # band by band is several times faster than pixel by pixel
            frame[(*self.box, band)] = picture[..., band]
        frame[self.box][self.covered] = self.ink + self.paper * picture[self.covered][:, :3]
        if time:
            self.renderer.clear()
            self.time.set_text(time)
            self.time.draw(self.renderer)
            shade = 255 - np.asarray(self.renderer.buffer_rgba())[..., 3:]
            np.minimum(frame[self.corner], shade, out=frame[self.corner])
        return frame
