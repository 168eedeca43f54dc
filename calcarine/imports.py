"""Finding the public names, and making sure that they lead to our own packages."""

import ast
from importlib.util import find_spec
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def public_names() -> dict[str, str]:
    """Each public name's module, read from `api.py` without running its imports."""
    statements = ast.parse((_HERE / "api.py").read_bytes()).body
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    return {alias.name: str(each.module) for each in imports for alias in each.names}


def refuse_hidden_packages() -> None:
    for package in ("streams", "encoding", "decoding"):
        found = find_spec(package)
        origin = found.origin if found else None
        if origin and Path(origin).resolve().parent != _HERE.parent / package:
            raise ImportError(
                f"{origin} hides calcarine's own `{package}` package; rename it, or move it off "
                "Python's path"
            )
