"""The repetition time of a scan: from the user, else a BIDS sidecar, else the header."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from streams.clock import Number, exact
from streams.errors import InputError
from streams.io.brain.scans import Scan
from streams.io.sidecars import own_sidecars, read_json

_SHORTEST, _LONGEST = Fraction(1, 50), Fraction(60)
_SECONDS = {"s": Fraction(1), "ms": Fraction(1, 10**3), "µs": Fraction(1, 10**6)}
# A scan is at most this far below its data set: sub-01/ses-1/func.
_BIDS_DEPTH = 3


def repetition_time(scan: Scan, given: Number | str | None) -> Fraction:
    """Seconds from one volume to the next."""
    if given is None:
        return _from_sidecar(scan.path) or _from_header(scan)
    seconds = exact(given, "tr")
    if not 0 < seconds <= _LONGEST:
        raise InputError(f"{scan.path}: tr is in seconds, from 0 to {_LONGEST}, not {given!r}")
    return seconds


def _from_header(scan: Scan) -> Fraction:
    step = scan.time_step()
    if not np.isfinite(step.value) or step.value == 0 or (step.value == 1 and not step.signed):
        raise InputError(
            f"{scan.path}: the repetition time is unknown. The header gives {step.value:g}, which "
            "programs write when they do not know it, and no BIDS sidecar gives RepetitionTime. "
            "Pass tr= in seconds, or trials=True for single-trial estimates"
        )
    # Headers hold single precision. A person typed either a short decimal or a simple fraction.
    single: Any = np.float32(step.value)
    value = exact(single)
    if value.denominator > 100:
        value = Fraction(str(single))
    unit = step.unit
    if unit == "unknown":
        unit = "s" if value <= _LONGEST else "ms"
    if step.signed and value > 0:
        return value * _SECONDS.get(unit, 1)
    seconds = value * _SECONDS.get(unit, 0)
    return _plausible(seconds, f"{scan.path}: the header gives {step.value:g} {unit}")


def _from_sidecar(path: Path) -> Fraction | None:
    for sidecar in applicable_sidecars(path):
        if (value := read_json(sidecar).get("RepetitionTime")) is not None:
            seconds = exact(value, f"RepetitionTime in {sidecar}")
            return _plausible(seconds, f"{sidecar} gives {value} s")
    return None


def _plausible(seconds: Fraction, claim: str) -> Fraction:
    if not _SHORTEST <= seconds <= _LONGEST:
        raise InputError(
            f"{claim} as the repetition time, which is implausible: the unit may be wrong. "
            "Pass tr= in seconds"
        )
    return seconds


def applicable_sidecars(path: Path) -> Iterator[Path]:
    """The JSON files that apply by BIDS's inheritance principle, the most specific first."""
    yield from own_sidecars(path)
    *entities, suffix = path.name.partition(".")[0].split("_")
    if not entities or not all("-" in entity for entity in entities):
        return
    for folder in [path.parent, *path.parent.parents][: _BIDS_DEPTH + 1]:
        named = {tuple(file.stem.split("_")): file for file in sorted(folder.glob("*.json"))}
        for parts in sorted(named, key=len, reverse=True):
            if parts[-1] == suffix and set(parts[:-1]) <= set(entities):
                yield named[parts]
        # Above the subject's folder lies the top of the data set, and above that another one.
        inside = folder.name.startswith(("sub-", "ses-")) or folder.name == "func"
        if not inside or (folder / "dataset_description.json").exists():
            return
