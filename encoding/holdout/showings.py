"""Repeats on the responses' clock: which samples see, through their lags, what others have seen."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.marks import Marks
from encoding.holdout.matching import Matches, match
from encoding.holdout.near import roots
from encoding.holdout.shown import DECLARED, LazyShown, Shown
from streams.matrices import Flags, Indices
from streams.run import Run

Reach = Mapping[str, tuple[int, int]]
"""The first and last lag, in samples, at which each stimulus is seen, by its name."""

_BORDER = 1e-6


class _Track:
    """The frames of one stimulus that are shown more than once."""

    def __init__(
        self, marks: Mapping[int, Marks], matches: Matches, lags: tuple[int, int], starts: Indices
    ) -> None:
        self.marks, self.matches, self.lags = marks, matches, lags
        self.starts, self.borders = starts, np.cumsum([0, *map(len, marks.values())])
        self.frames = np.flatnonzero(np.bincount(matches.first)[matches.first] > 1)
        self.first = np.searchsorted(self.frames, matches.first[self.frames])
        self.run, self.extents = self._place(self.frames)
        self.viewers = self._viewers(self.frames)

    def _place(self, frames: Indices) -> tuple[Indices, NDArray[np.float64]]:
        """Ascending frames' runs, and their extents in those runs."""
        cuts = np.searchsorted(frames, self.borders)
        own = zip(self.marks.values(), np.split(frames, cuts[1:-1]), self.borders, strict=False)
        extents = np.hstack([marks.extents(some - border) for marks, some, border in own])
        return np.repeat(list(self.marks), np.diff(cuts)), extents

    def _viewers(self, frames: Indices) -> Indices:
        """(2, frames): the samples [first, last), among all, whose lags see each frame."""
        run, (begin, end) = self._place(frames)
        first = np.floor(begin + self.lags[0] + _BORDER)
        last = np.maximum(np.ceil(end + self.lags[1] - _BORDER), first + 1 + np.ptp(self.lags))
        # Samples that see nothing of their run go with its first or last frame.
        first[np.isin(frames, self.borders)] = -np.inf
        last[np.isin(frames + 1, self.borders)] = np.inf
        edges = np.clip([first, last], 0, np.diff(self.starts)[run])
        return np.asarray(edges.astype(np.intp) + self.starts[run])

    def seen_by(self, samples: Flags) -> Flags:
        total = np.append(0, np.cumsum(samples))
        return np.asarray(total[self.viewers[1]] > total[self.viewers[0]])

    def seeing(self, viewers: Indices) -> Flags:
        opened, closed = (np.bincount(each, minlength=self.starts[-1] + 1) for each in viewers)
        return np.asarray(np.cumsum(opened - closed)[:-1] > 0)

    def elsewhere(self, chosen: Flags) -> Flags:
        """The frames of which another showing is among the `chosen`."""
        return np.asarray(np.bincount(self.first, chosen)[self.first] > chosen)

    def seeing_more_than(self, known: Flags) -> Flags:
        """The samples that see a frame which is neither blank nor among the `known` repeats."""
        new = ~self.matches.blank
        new[self.frames[known]] = False
        return self.seeing(self._viewers(np.flatnonzero(new)))

    def origins(self, lag: int) -> Indices:
        """Each sample's first showing, by the frame at `lag` or, if that is blank, beside it."""
        found, lengths = np.arange(self.starts[-1]), np.diff(self.starts)
        shifts = self.extents[0, self.first] - self.extents[0]
        for (run, marks), border in zip(self.marks.items(), self.borders, strict=False):
            if not np.any(self.first[self.run == run] != np.flatnonzero(self.run == run)):
                continue
            samples, begins = np.arange(lengths[run]), marks.extents(np.arange(len(marks)))[0]
            frames = np.full(len(samples), -1)
            for step in (0, 1, -1):
                if not step or self.lags[0] <= lag + step <= self.lags[1]:
                    # Of the frames that begin in a sample, the last: an event lasts until the next.
                    late = 0.5 if marks.times is None else 1 - _BORDER
                    beside = np.searchsorted(begins, samples + late - lag - step, "right") - 1
                    beside = border + beside.clip(0)
                    better = (frames < 0) | (
                        self.matches.blank[frames] & ~self.matches.blank[beside]
                    )
                    frames = np.where(better, beside, frames)
            again = self.matches.first[frames] < frames
            place = np.searchsorted(self.frames, frames[again])
            other = self.run[self.first[place]]
            moved = np.floor(samples[again] + shifts[place] + 0.5).clip(0, lengths[other] - 1)
            found[self.starts[run] + samples[again]] = self.starts[other] + moved
        return np.minimum(found, np.arange(len(found)))


class Showings:
    """The repeats among some runs. Arrays have an entry for each sample of all runs, end to end.

    Each stimulus is compared on its own, so a covariate hides nothing. If every run declares what
    it shows, only that counts. `since` and the `options` are `match`'s.
    """

    def __init__(
        self, shown: Sequence[Shown], reach: Reach, since: int = 0, **options: bool
    ) -> None:
        self.starts = np.cumsum([0, *(each.length for each in shown)])
        self.span = max(last - first for first, last in reach.values())
        widest = (min(a for a, _ in reach.values()), max(b for _, b in reach.values()))
        declared = all(DECLARED in each.marks for each in shown)
        self.tracks = [
            _Track(marks, matches, lags, self.starts)
            for marks, lags in _comparable(shown, {**({} if declared else reach), DECLARED: widest})
            if (
                matches := match(
                    list(marks.values()), since=sum(run < since for run in marks), **options
                )
            )
            is not None
        ]

    def by_run(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(values, self.starts[1:-1])

    def origins(self) -> Indices:
        """Where each sample's stimulus is first shown, going by what its middle lag sees."""
        found = np.arange(self.starts[-1])
        for track in self.tracks:
            np.minimum(found, track.origins(sum(track.lags) // 2), out=found)
        return roots(found) if self.tracks else found

    def repeated_whole(self) -> Flags:
        """The last run's samples that see, at every lag, what one earlier sample sees."""
        found, samples = np.zeros(self.starts[-1], bool), np.arange(self.starts[-1])
        for track in self.tracks:
            first, last = (track.origins(lag) for lag in track.lags)
            found |= (np.abs(first - last) <= 1) & (first < self.starts[-2])
        return np.asarray(found & (samples >= self.starts[-2]))

    def first_runs(self) -> Indices:
        """For each run, the one that first showed most of what it shows."""
        owners = np.searchsorted(self.starts, self.origins(), "right") - 1
        pairs = zip(self.by_run(owners), self.by_run(~self.blanks()), strict=True)
        most = [np.bincount(own[shown] if shown.any() else own).argmax() for own, shown in pairs]
        return roots(np.array(most))

    def blanks(self) -> Flags:
        """The samples that see nothing of the stimuli that have repeats."""
        found = np.full(self.starts[-1], bool(self.tracks))
        for track in self.tracks:
            found &= ~track.seeing_more_than(np.zeros(len(track.frames), bool))
        return found

    def sharing(self, samples: Flags) -> Flags:
        """The samples that see, at any lag, another showing of what `samples` see at any."""
        found = np.zeros(self.starts[-1], bool)
        for track in self.tracks:
            found |= track.seeing(track.viewers[:, track.elsewhere(track.seen_by(samples))])
        return found

    def left_out(self, trained: Flags, tested: Flags) -> Flags:
        """The `tested` samples that share a stimulus with the `trained`.

        A run that shows nothing else but blanks goes whole.
        """
        found = np.zeros(self.starts[-1], bool)
        for track in self.tracks:
            known = track.elsewhere(track.seen_by(trained))
            own = track.seeing(track.viewers[:, known]) & tested
            if own.any():
                new = track.seeing_more_than(known) & tested & ~own
                for out, rest, all_tested in zip(
                    *map(self.by_run, (own, new, tested)), strict=True
                ):
                    out |= all_tested & (out.any() and not rest.any())
                found |= own
        return found


def _comparable(
    shown: Sequence[Shown], reach: Reach
) -> Iterator[tuple[dict[int, Marks], tuple[int, int]]]:
    """Each stimulus's marks by run, once however many spaces see it, with all their lags."""
    groups: dict[Any, tuple[dict[int, Marks], tuple[int, int]]] = {}
    for name, (first, last) in reach.items():
        forms: dict[tuple[str, int], dict[int, Marks]] = {}
        for run, each in enumerate(shown):
            if marks := each.of(name):
                forms.setdefault((marks.kind, marks.width), {})[run] = marks
        for by_run in forms.values():
            key = tuple((run, id(marks)) for run, marks in by_run.items())
            _, lags = groups.get(key, (by_run, (first, last)))
            groups[key] = by_run, (min(first, lags[0]), max(last, lags[1]))
    yield from groups.values()


def showings_of(runs: Sequence[Run], reach: Reach | None = None, **options: bool) -> Showings:
    """Without a `reach`, all the runs' stimuli are compared, each as seen at once."""
    if not reach:
        named = [run.stimulus for run in runs if isinstance(run.stimulus, Mapping)]
        reach = {name: (0, 0) for each in named for name in each} or {"stimulus": (0, 0)}
    return Showings([LazyShown.of(run, reach).read() for run in runs], reach, 0, **options)


def no_repeats(lengths: Sequence[int], reach: Reach) -> Showings:
    """For runs whose repeats are to count as new stimuli."""
    return Showings([Shown(length, {}) for length in lengths], reach)


def first_showings(
    runs: Sequence[Run], reach: Reach | None = None, **options: bool
) -> list[Indices]:
    """For each run, where among all samples each of its samples' stimulus is first shown."""
    showings = showings_of(runs, reach, **options)
    return showings.by_run(showings.origins())
