"""Whether this code is a Dask cluster's client, one of its workers, or neither."""

import sys
from typing import Any


def _ask_distributed(question: str) -> Any:
    # Nothing can be in scope unless the user has imported it, and the import is slow.
    distributed = sys.modules.get("distributed")
    try:
        return distributed and getattr(distributed, question)()
    except ValueError:
        return None


def current_worker() -> Any:
    """The Dask worker that this code runs on, if any."""
    return _ask_distributed("get_worker")


def current_client() -> Any:
    """The dask.distributed Client in scope, if there is one and this is not one of its workers."""
    return _ask_distributed("default_client") if current_worker() is None else None
