"""The JSON files that stand beside BIDS data."""

import json
from pathlib import Path
from typing import Any

from streams.errors import InputError


def own_sidecars(path: Path) -> list[Path]:
    """The two names that a file's sidecar may have, as a.func.json and a.json for a.func.gii."""
    forms = (path.name.removesuffix(".gz").rpartition(".")[0], path.name.partition(".")[0])
    return [path.with_name(f"{form}.json") for form in forms]


def sidecar_of(path: Path) -> Path:
    """The one that exists, or else where BIDS would have it."""
    longer, usual = own_sidecars(path)
    return longer if longer.exists() and not usual.exists() else usual


def read_json(path: Path) -> dict[str, Any]:
    """The fields of a file, and none if it is not there."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it, or copy it again") from None
