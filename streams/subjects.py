"""Whose brain a run comes from, so that one model never holds two.

Channel 7 of one subject is not channel 7 of another, even where their numbers of channels agree.
A run's subject is told by a label such as `subject`, or else by a `sub-01` in its response's path.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from streams.errors import InputError
from streams.run import Run
from streams.storage.files import composed

Subject = tuple[str, str]
"""As a run's labels name it, and as its path does. Either may be empty."""

_PEOPLE = "subject|subj|sub|sbj|participant|patient|volunteer|observer"
_ANIMALS = "animal|monkey|macaque|marmoset|ferret|mouse|rat"
_LABEL = re.compile(
    rf"(?:{_PEOPLE}|{_ANIMALS})s?[-_ ]?(?:id|name|label|code|number|num|no|nr|index|idx)?", re.I
)
_IN_PATH = re.compile(rf"(?<![^\W_])(?:sub-([^\W_]+)|(?:{_PEOPLE})[-_]?(\d+)(?![^\W_]))", re.I)

RELABEL = (
    "If their channels do correspond, give every run the same `subject` label; if a label means "
    "something else, rename it"
)


def names_subjects(word: object) -> bool:
    """Whether a label of this name, such as "subject" or "monkey_id", says whose run it is."""
    return _LABEL.fullmatch(str(word)) is not None


def subject_of(labels: Mapping[str, Any], path: str) -> Subject:
    """The subject of a run with these labels, whose response was read from `path`."""
    told = [labels[key] for key in sorted(filter(names_subjects, labels))]
    in_path = _IN_PATH.findall(path)
    return (
        " ".join(_plain(value) for value in told if value is not None),
        _plain("".join(in_path[-1])) if in_path else "",
    )


def subjects_of(runs: Iterable[Run]) -> tuple[Subject, ...]:
    """What a fit keeps, for `refuse_other_subjects`."""
    return tuple(dict.fromkeys(subject_of(run.labels, run.response.name) for run in runs))


def first_clash(named: Iterable[tuple[str, Subject]]) -> str | None:
    """Two of these runs that come from different subjects, in words, if there are any."""
    met: dict[Subject, str] = {}
    for name, subject in named:
        if subject in met:
            continue
        for other, its_name in met.items():
            if (pair := _compared(other, subject)) and pair[0] != pair[1]:
                return f"{its_name} is of subject {pair[0]}, but {name} is of subject {pair[1]}"
        met[subject] = name
    return None


def refuse_pooling(runs: Iterable[Run]) -> None:
    """Refuse runs of more than one subject."""
    if clash := first_clash(
        (f"({run})", subject_of(run.labels, run.response.name)) for run in runs
    ):
        raise InputError(
            f"{clash}, and one model is of one brain; take each subject's runs by themselves. "
            + RELABEL
        )


def refuse_other_subjects(runs: Iterable[Run], fitted: Iterable[Subject], what: str) -> None:
    """Refuse a run whose subject is none of those that `what` was `fitted` on."""
    fitted = list(dict.fromkeys(fitted))
    for run in runs:
        subject = subject_of(run.labels, run.response.name)
        pairs = [pair for each in fitted if (pair := _compared(each, subject))]
        if pairs and all(then != now for then, now in pairs):
            raise InputError(
                f"({run}) is of subject {pairs[0][1]}, but the {what} was fitted on subject "
                f"{pairs[0][0]}; fit one for each subject. {RELABEL}"
            )


def _compared(first: Subject, second: Subject) -> tuple[str, str] | None:
    """The two subjects as the labels name them, or failing that as the paths do."""
    return next((pair for pair in zip(first, second, strict=True) if all(pair)), None)


def _plain(value: object) -> str:
    """1, "01" and "sub-01" are one subject."""
    text = composed(str(value)).removeprefix("sub-")
    return str(int(text)) if text.isascii() and text.isdigit() else text
