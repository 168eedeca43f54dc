"""Paths such as `day{day}/run-{run}_*.nii.gz`, whose files are paired by label, never by order."""

import glob
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from streams.errors import InputError
from streams.io.bids.files import Label, label_of
from streams.ordering import natural_order
from streams.storage.files import composed, spellings
from streams.subjects import names_subjects

_FIELD = re.compile(r"\{([A-Za-z_]\w*)\}")
_AFTER_WORD = re.compile(r"([A-Za-z]+)[-_]?\{([a-z]|id|name|number|num)\}")
_WILD = re.compile(r"(\{[A-Za-z_]\w*\}|\*)")


def fill(text: str, labels: Mapping[str, Label]) -> str:
    return _FIELD.sub(lambda field: str(labels.get(field[1], field[0])), text)


def subject_fields(text: str) -> list[str]:
    """Labels that only their place explains, and that stand for a subject, as in `monkey_{n}`."""
    return [field for word, field in _AFTER_WORD.findall(text) if names_subjects(word)]


class Pattern:
    """A path from `folder`, in which `{label}` and `*` stand for part of one name."""

    def __init__(self, folder: Path, text: str) -> None:
        self.folder, self.text = folder, Path(text).expanduser().as_posix()
        self.fields: list[str] = list(dict.fromkeys(_FIELD.findall(text)))

    @cached_property
    def matches(self) -> dict[tuple[Label, ...], list[Path]]:
        """The files that match, by the values of `fields`, in natural order."""
        wild, expression, seen = "", "", set()
        for at, piece in enumerate(_WILD.split(self.text)):
            name = piece[1:-1]
            if at % 2 == 0:
                wild, expression = wild + glob.escape(piece), expression + re.escape(piece)
                continue
            wild += "*"
            if piece == "*":
                expression += "[^/]*"
            else:
                # A number is never cut in two, so that `{run}*` does not read 12 as 1.
                new = f"(?P<{name}>[^/]+?)(?!(?<=[0-9])[0-9])"
                expression += f"(?P={name})" if name in seen else new
                seen.add(name)
        expression = composed(expression.replace("[^/]*", "[^/]*?"))
        found: dict[tuple[Label, ...], list[Path]] = {}
        # Unlike Path.glob, this leaves out hidden files, such as those that are being copied.
        names = {
            composed(Path(name).as_posix()): name
            for form in reversed(spellings(wild))
            for name in glob.glob(form, root_dir=self.folder)  # noqa: PTH207
        }
        for typed, name in sorted(names.items()):
            if match := re.fullmatch(expression, typed):
                key = tuple(label_of(match[field]) for field in self.fields)
                found.setdefault(key, []).append(self.folder / name)
        return {key: found[key] for key in sorted(found, key=natural_order)}

    def path(self, labels: Mapping[str, Label]) -> Path:
        """The one file with these labels, or else where it was looked for."""
        key = tuple(labels[field] for field in self.fields)
        found = self.matches.get(key, [self.folder / fill(self.text, labels)])
        if len(found) > 1:
            raise InputError(
                f"both {found[0]} and {found[1]} match {fill(self.text, labels)}; write {{run}} "
                "for the part that tells runs apart, or make the pattern narrower"
            )
        return found[0]
