"""Two-choice trials: an image is shown, and its object is offered beside a distractor."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from encoding.alignment.networks.labels import Texts, as_texts
from streams.errors import InputError, first_true, listed
from streams.io.tables.cells import MISSING, plain
from streams.io.tables.rows import Rows
from streams.io.tables.table import Table, read_table
from streams.storage.files import PathLike

_USUAL_NAMES = {
    "image": "image image_id image_name stimulus_id stimulus stim filename",
    "target": "sample_obj truth target target_object object true_object correct_answer label "
    "category",
    "distractor": "dist_obj distractor distractor_object distracter foil",
    "choice": "choice response chosen answer selected",
    "correct": "correct is_correct accuracy",
    "left": "left left_choice left_option left_object",
    "right": "right right_choice right_option right_object",
}
_VERDICTS = {
    **dict.fromkeys(("1", "true", "yes", "y", "correct"), True),
    **dict.fromkeys(("0", "false", "no", "n", "incorrect", "wrong"), False),
}


@dataclass(frozen=True, eq=False)
class Choices:
    """Trials, in the order of their table. `unanswered` counts those that were left out."""

    image: Texts
    target: Texts
    distractor: Texts
    correct: NDArray[np.bool_]
    name: str = "the trials"
    unanswered: int = 0

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, trials: Any) -> "Choices":
        columns = ("image", "target", "distractor", "correct")
        return replace(self, **{name: getattr(self, name)[trials] for name in columns})

    def __repr__(self) -> str:
        return (
            f"Choices({len(self):,} trials of {len(set(self.image)):,} images and "
            f"{len(set(self.target))} objects, {self.correct.sum():,} correct, "
            f"{self.unanswered:,} more unanswered)"
        )


def read_choices(
    table: "PathLike | pd.DataFrame | Mapping[str, Any] | Choices",
    *,
    image: str | None = None,
    target: str | None = None,
    distractor: str | tuple[str, str] | None = None,
    choice: str | None = None,
    correct: str | None = None,
) -> Choices:
    """Trials from a text table or a DataFrame, one row a trial.

    Columns with the usual names are found; the arguments name others. A trial with no answer is
    left out and counted.

    Parameters
    ----------
    image, target
        The image that was shown, and the object in it.
    distractor
        The other object on offer; or the two columns that hold both, such as ("left", "right").
    choice
        The object that was chosen; or, with two columns on offer, the name of the chosen one.
    correct
        In place of `choice`: 1 or 0, true or false, yes or no.
    """
    if isinstance(table, Choices):
        return table
    found = (
        read_table(table, "table of trials", header=True)
        if isinstance(table, str | os.PathLike)
        else _as_table(table)
    )
    answer, is_verdict = _answer_column(found, choice, correct)
    answered = [cell.casefold() not in MISSING for cell in found.texts(answer)]
    kept = np.flatnonzero(answered)
    if not len(kept):
        raise InputError(f"{found.path} has no trial with an answer")
    image_column = _required(found, "image", image)
    target_column = _required(found, "target", target)
    # A row of totals or of units has no answer either, but is no trial.
    unanswered = sum(
        bool(row[image_column] and row[target_column]) and not given
        for row, given in zip(found.rows, answered, strict=True)
    )
    found = found.select(kept.tolist())
    images, targets = _filled(found, image_column), _filled(found, target_column)
    offered = _offered_columns(found, distractor)
    distractors = _distractors(found, offered, targets)
    _, first, which = np.unique(images, return_index=True, return_inverse=True)
    if (row := first_true(targets != targets[first[which]])) is not None:
        before = first[which[row]]
        raise InputError(
            f"{found.where(row, target_column)}: the image '{images[row]}' shows '{targets[row]}' "
            f"here but '{targets[before]}' on line {found.body.lines[before]}; give each image one "
            "name and one object"
        )
    if is_verdict:
        right = _verdicts(found, answer)
    else:
        right = _chose_target(found, answer, offered, targets, distractors)
        if choice is None:
            _check_against_verdicts(found, answer, right)
    return Choices(images, targets, distractors, right, str(found.path), unanswered)


def _as_table(columns: Any) -> Table:
    try:
        frame = pd.DataFrame(columns)
    except ValueError as error:
        raise InputError(
            f"give the trials as a file, a DataFrame, or a dict of equally long columns ({error})"
        ) from None
    cells = frame.astype(object).where(frame.notna(), "").to_numpy()
    rows = as_texts(cells.ravel()).reshape(cells.shape).tolist()
    names = [str(name) for name in frame.columns]
    return Table(Path("the table of trials"), names, len(names), Rows.of(rows), [])


def _usual_columns(table: Table, role: str) -> list[int]:
    # "Image ID", "imageId" and "image_id" are one name.
    names = [plain(each).replace("_", "") for each in table.names or []]
    usual = _USUAL_NAMES[role].replace("_", "").split()
    return [at for at, each in enumerate(names) if each in usual]


def _column(table: Table, role: str, name: str | None) -> int | None:
    if name is not None:
        return table.column(name)
    found = _usual_columns(table, role)
    if len({tuple(as_texts(table.texts(at))) for at in found}) > 1:
        rivals = [(table.names or [])[at] for at in found]
        raise InputError(f"{table.path}: any of {listed(rivals)} could be the {role}; pass {role}=")
    return found[0] if found else None


def _required(table: Table, role: str, name: str | None) -> int:
    if (found := _column(table, role, name)) is None:
        raise InputError(
            f"{table.path} has no column for the {role}: {table.contents}. Name it with {role}="
        )
    return found


def _answer_column(table: Table, choice: str | None, correct: str | None) -> tuple[int, bool]:
    """The column of answers, and whether it says right or wrong rather than what was chosen."""
    if choice is not None and correct is not None:
        raise InputError("give choice= or correct=, not both")
    if correct is None and (found := _column(table, "choice", choice)) is not None:
        return found, False
    if (found := _column(table, "correct", correct)) is not None:
        return found, True
    return _required(table, "choice", None), False


def _offered_columns(table: Table, distractor: str | tuple[str, str] | None) -> list[int]:
    if distractor is not None and not isinstance(distractor, str):
        if len(distractor) != 2:
            raise InputError(f"distractor names one column or two, not {distractor!r}")
        return [table.column(name) for name in distractor]
    if distractor is None:
        left, right = _column(table, "left", None), _column(table, "right", None)
        if left is not None and right is not None:
            return [left, right]
    return [_required(table, "distractor", distractor)]


def _filled(table: Table, column: int) -> Texts:
    texts = as_texts(table.texts(column))
    if (row := first_true(np.isin(texts, ["", "n/a", "NA", "NaN", "nan", "#N/A"]))) is not None:
        raise InputError(f"{table.where(row, column)} is missing; fill it in, or delete the trial")
    return texts


def _distractors(table: Table, offered: list[int], targets: Texts) -> Texts:
    options = [_filled(table, column) for column in offered]
    matches = np.sum([option == targets for option in options], axis=0)
    if (row := first_true(matches != len(options) - 1)) is not None:
        raise InputError(
            f"{table.where(row, offered[0])}: a trial must offer its object, '{targets[row]}', "
            "and one other; correct the trial or delete it"
        )
    return np.where(options[0] == targets, options[-1], options[0])


def _verdicts(table: Table, column: int) -> NDArray[np.bool_]:
    verdicts = [_VERDICTS.get(text.casefold()) for text in as_texts(table.texts(column))]
    if None in verdicts:
        row = verdicts.index(None)
        raise InputError(
            f"{table.where(row, column)}: {table.rows[row][column]!r} says neither right nor "
            "wrong; write 1 or 0, with one row a trial"
        )
    return np.array(verdicts, bool)


def _check_against_verdicts(table: Table, column: int, right: NDArray[np.bool_]) -> None:
    """A column such as "answer" may hold the right answer, and not the subject's."""
    for at in _usual_columns(table, "correct"):
        for row, text in enumerate(as_texts(table.texts(at)).tolist()):
            if _VERDICTS.get(text.casefold(), right[row]) != right[row]:
                raise InputError(
                    f"{table.where(row, at)}: {text!r} contradicts the choice "
                    f"{table.rows[row][column]!r}; say which to go by with choice= or correct="
                )


def _chose_target(
    table: Table, column: int, offered: list[int], targets: Texts, distractors: Texts
) -> NDArray[np.bool_]:
    sides = {}
    if len(offered) == 2:
        for at in offered:
            name = plain((table.names or [])[at])
            side = next((s for s in ("left", "right") if name.startswith(s)), name)
            sides[name] = sides[side] = as_texts(table.texts(at))
    right = np.empty(len(targets), bool)
    for row, answer in enumerate(as_texts(table.texts(column)).tolist()):
        pair = [str(targets[row]), str(distractors[row])]
        if answer not in pair and plain(answer) in sides:
            answer = str(sides[plain(answer)][row])
        if answer not in pair:
            answer, pair = answer.casefold(), [each.casefold() for each in pair]
        if pair.count(answer) != 1:
            raise InputError(
                f"{table.where(row, column)}: {table.rows[row][column]!r} is neither "
                f"'{targets[row]}' nor '{distractors[row]}'; leave it blank for no answer, "
                "or name a column of right and wrong with correct="
            )
        right[row] = answer == pair[0]
    return right
