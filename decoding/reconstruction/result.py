"""Bayesian reconstruction: the stimulus as a weighted average of a prior's likeliest clips."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, get_args

import numpy as np
from numpy.typing import NDArray

from decoding.likelihood.likelihood import Likelihood, exposure_of
from decoding.prior.library import Index, Prior
from decoding.prior.screen import Screen
from decoding.reconstruction.choice import Evidence, Method, choose
from decoding.reconstruction.projection import Projection
from decoding.reconstruction.render.frames import Renderer, overlap
from decoding.reconstruction.render.pictures import captioned_frames, contact_sheet, write_movie
from decoding.reconstruction.scores import ReconstructionScores, compare_movies
from decoding.responses import Response, as_run, check_alike, flags
from decoding.unseen import Exposure
from encoding.design.recipe import stimulus_for
from encoding.holdout.record import without
from encoding.holdout.recordings import NOT_HELD_OUT, first_seen
from encoding.results import Quantities, Quantity, Result, titled
from encoding.scorer import refuse_seen_stimuli
from streams.cleaning import Cleaning
from streams.clock import Clock
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.errors import InputError, check_count
from streams.frames import Size
from streams.run import Run, Stimuli
from streams.storage.files import PathLike, atomic, refuse_existing
from streams.stream import Stream

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


MOVIE_ENDINGS, SHEET_ENDINGS = (".mp4", ".gif"), (".png", ".pdf", ".svg")


def reconstruct(
    decoder: Likelihood,
    response: Response,
    prior: Prior,
    method: Method,
    top: int,
    shown: Stimuli | None,
    exclude_shown: bool,
    size: Size | None,
    progress: Progress | None,
) -> "Reconstruction":
    """See `Decoder.reconstruct`."""
    if not isinstance(prior, Prior):
        raise TypeError(
            f"prior must be a Prior, such as Prior(folder), not a {type(prior).__name__}"
        )
    if method not in get_args(Method):
        raise InputError(f"method must be one of {get_args(Method)}, not {method!r}")
    check_count("top", top, 1)
    run, model, exposure = as_run(response), decoder.model, exposure_of(decoder)
    check_alike([run], model.channels, model.design.rate)  # before the wait for an index
    if shown is None and isinstance(response, Run) and response.stimulus != {}:
        shown = response.stimulus
    seen = None if shown is None else _the_stream(shown, Screen.of(model))
    index = prior.index(model, device=decoder.step_device, progress=progress)
    renderer = Renderer.of(index, size)
    left_out = index.occurring_in(seen) if seen is not None and exclude_shown else None
    if left_out is not None and left_out.all():
        raise InputError(f"every clip of {prior!r} also occurs in the shown stimulus; add others")
    evidence = Evidence.of(Projection(decoder, index, progress), run, joint=method == "joint")
    clips, weights = choose(evidence, 1 if method == "map" else top, left_out, progress)
    return Reconstruction(
        clips,
        weights,
        evidence.informed,
        np.flatnonzero(False if left_out is None else left_out),
        seen,
        run.response.clock,
        renderer,
        exclude_shown,
        decoder.device,
        progress,
        first_seen([run], exposure.stretches) is None,
        replace(exposure, reach=dict.fromkeys(index.screen.spaces, (0, 0))),
    )


def _the_stream(shown: Stimuli, screen: Screen) -> Stream:
    stream = stimulus_for(next(iter(screen.spaces)), shown) if isinstance(shown, Mapping) else shown
    if not isinstance(stream, Stream):
        raise TypeError(
            f"the shown stimulus must be a Stream, not a {type(stream).__name__}; use read_video, "
            "read_images or Stream.from_array"
        )
    return stream


@dataclass(frozen=True, eq=False, repr=False)
class Reconstruction(Result):
    """What was decoded for each response sample. Sample t stands for the stimulus at that time.

    Attributes
    ----------
    clips : (samples, top) clip numbers in the prior's `index`, best first, and then -1.
    weights : (samples, top), which sum to one in each row.
    informed : Whether each sample's response was recorded. That of a run's last seconds is not.
    excluded : The clips that were kept out because they occur in the shown stimulus.
    held_out : False if the decoder or its model was fitted on the response.
    """

    clips: NDArray[np.intp]
    weights: NDArray[np.float32]
    informed: NDArray[np.bool_]
    excluded: NDArray[np.intp]
    shown: Stream | None
    clock: Clock
    _renderer: Renderer
    exclude_shown: bool = True
    device: Device = field(default_factory=Device)
    progress: Progress | None = None
    held_out: bool = True
    _exposure: Exposure | None = None

    quantities: ClassVar[Quantities] = {
        "time": Quantity("time", "s"),
        "start": Quantity("clip's start", "s"),
        **titled(rank="rank", source="source", weight="weight"),
    }

    def __repr__(self) -> str:
        sizes = f"{len(self.clips):,} samples from {len(self.index):,} clips"
        caveat = "" if self.held_out else "; of a training run"
        return f"Reconstruction({sizes}, {len(self.excluded):,} excluded{caveat})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.frames, dtype)

    @property
    def index(self) -> Index:
        return self._renderer.index

    @cached_property
    def frames(self) -> Stream:
        """The movie or the images, with the stimulus's rate, colours and units."""
        values = self._renderer.movie(self.clips, self.weights, self.progress)
        options: dict[str, Any] = {"start": self.clock.start, "kind": "signal"}
        return Stream.from_array(values, self._renderer.rate, name="the reconstruction", **options)

    @property
    def details(self) -> list[Any]:
        return [] if self.shown is None else [self.score()]

    def plot(self) -> "Figure | None":
        """The `contact_sheet`. None if the stimulus is not pictures."""
        return self.contact_sheet() if self.index.screen.pictures else None

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each sample and chosen clip, with the file and the second that it is from."""
        import pandas as pd

        samples, ranks = np.nonzero(self.clips >= 0)
        clips, index = self.clips[samples, ranks], self.index
        return pd.DataFrame(
            {
                "time": self.clock.times[samples],
                "rank": ranks + 1,
                "source": [index.items[item].label for item in index.item[clips]],
                "start": index.position[clips] / float(index.screen.clip_rate),
                "weight": self.weights[samples, ranks],
            }
        )

    def score(
        self,
        shown: Stimuli | None = None,
        *,
        allow_fitted: bool = False,
        repeats: str | None = None,
    ) -> ReconstructionScores:
        """Correlations with the `shown` stimulus, in features and in pixels, and their chance.

        Frames that were trained on are left out, unless `repeats="apart"`.
        """
        if not (self.held_out or allow_fitted):
            raise InputError(f"the decoder was fitted on samples of this run, so {NOT_HELD_OUT}")
        seen, screen = self._shown(shown), self.index.screen
        if seen is None:
            raise InputError("scoring needs the stimulus; pass it as score(run.stimulus)")
        informed = self.informed
        if not allow_fitted and informed.any():
            informed = self._unseen(seen, repeats)
        seen, made, first = overlap(seen, self.frames, screen.clip_rate)
        step = float(self.clock.rate / screen.clip_rate)
        scored = informed[np.arange(step / 2, len(informed), step).astype(np.intp)]
        return compare_movies(seen, made, screen, scored[first:], self.device)

    def _unseen(self, shown: Stream, repeats: str | None) -> NDArray[np.bool_]:
        """The informed samples that show no training stimulus."""
        spaces, clock = self.index.screen.spaces, self.clock
        blank = np.zeros(len(self.clips))
        response = Stream.from_array(
            blank, clock.rate, start=clock.start, name="the reconstruction"
        )
        run = Run(shown, response, valid=self.informed, trim=True)
        refuse_seen_stimuli(spaces, [run])
        if self._exposure is None:
            return self.informed
        seen = self._exposure.repeated([run], repeats)
        kept = without([run], seen, Cleaning(None, "shared", False))[0][0]
        first = round((run.response.start - clock.start) * clock.rate)
        return np.pad(flags(kept), (first, len(blank) - first - len(run.response)))

    def save(
        self,
        path: PathLike,
        shown: Stimuli | None = None,
        *,
        title: str = "",
        overwrite: bool = False,
    ) -> None:
        """Write an MP4 or a GIF, or the contact sheet as a PNG, PDF or SVG, by the ending.

        The shown stimulus, where it is known, is put beside the reconstruction.
        """
        ending = check_ending(path)
        refuse_existing(path, overwrite)
        if ending in SHEET_ENDINGS:
            figure = self.contact_sheet(shown, title=title)
            with atomic(path, overwrite=overwrite) as draft:
                figure.savefig(draft)
            return
        screen, seen, made = self._picture_screen(), self._shown(shown), self.frames
        panels = {}
        if seen is not None:
            seen, made, _ = overlap(seen, made, screen.clip_rate)
            panels["shown"] = screen.at_rate(made.rate).show(seen)
        panels["reconstructed"] = made
        pixels = {
            name: itertools.chain.from_iterable(map(screen.as_pixels, movie.blocks()))
            for name, movie in panels.items()
        }
        write_movie(path, captioned_frames(pixels, screen.size, title), made.rate, overwrite)

    def contact_sheet(
        self,
        shown: Stimuli | None = None,
        *,
        samples: int | Sequence[int] = 8,
        top: int = 3,
        title: str = "",
    ) -> Any:
        """A figure of the shown frame, the reconstruction and the `top` clips at some samples.

        `samples` lists them, or is how many to take, evenly spaced.
        """
        screen, seen = self._picture_screen(), self._shown(shown)
        if isinstance(samples, int):
            known = np.flatnonzero(self.informed | ~self.informed.any())
            spaced = (np.arange(samples) + 0.5) * len(known) / max(1, samples)
            samples = np.unique(known[spaced.astype(np.intp)]).tolist()
        chosen = np.array(samples, np.intp)
        if not len(chosen) or chosen.min() < 0 or chosen.max() >= len(self.clips):
            raise InputError(f"samples must be from 0 to {len(self.clips) - 1}, not {samples}")
        times = self.clock.times[chosen]

        def stills(movie: Stream, start: float) -> list[Any]:
            numbers = np.floor((times + 0.5 / float(self.clock.rate) - start) * float(movie.rate))
            return [
                screen.as_pixels(movie.read(n, n + 1))[0] if 0 <= n < len(movie) else None
                for n in numbers.astype(int).tolist()
            ]

        rows = [] if seen is None else [("shown", stills(screen.show(seen), float(seen.start)))]
        rows.append(("reconstructed", stills(self.frames, float(self.clock.start))))
        best = self.clips[chosen, :top]
        middles = {c: screen.as_pixels(f)[len(f) // 2] for c, f in self._renderer.fetch(best)}
        rows += [(f"clip {n}", [middles.get(c) for c in row]) for n, row in enumerate(best.T, 1)]
        return contact_sheet(rows, [f"{time:g} s" for time in times], title)

    def _picture_screen(self) -> Screen:
        if not self.index.screen.pictures:
            raise InputError(
                f"the model's stimulus has samples of shape {self.index.screen.layout.shape}, "
                "which are not pictures; np.asarray(reconstruction) gives the values"
            )
        return self._renderer.screen

    def _shown(self, shown: Stimuli | None) -> Stream | None:
        """A stimulus that comes only now is checked: its own clips would flatter the result."""
        seen = self.shown if shown is None else _the_stream(shown, self.index.screen)
        if seen is not None and seen is not self.shown and self.exclude_shown:
            used = np.unique(self.clips[self.weights > 0])
            if len(leaked := used[self.index.occurring_in(seen, used)]):
                source, start = self.index.describe(leaked[0])
                raise InputError(
                    f"the reconstruction uses {source} at {start:g} s, which also occurs in "
                    f"{seen.name}; call reconstruct with shown=stimulus to keep such clips out, "
                    "or with exclude_shown=False to allow them"
                )
        return seen


def check_ending(path: PathLike) -> str:
    ending = Path(path).suffix.lower()
    if ending not in MOVIE_ENDINGS + SHEET_ENDINGS:
        raise InputError(f"{path}: the name must end in {', '.join(MOVIE_ENDINGS + SHEET_ENDINGS)}")
    return ending
