"""What all our figures have in common."""

import io
import os
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Settings under which dollar signs and underscores are drawn as they were typed."""


class StandaloneFigure(Figure):
    """A figure that pyplot does not hold on to, and that Jupyter shows all the same."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        FigureCanvasAgg(self)

    def savefig(self, fname: Any, **kwargs: Any) -> None:
        """As Matplotlib's, but PNG gets the quickest compression unless `pil_kwargs` are given."""
        suffix = Path(fname).suffix if isinstance(fname, str | os.PathLike) else ""
        if (kwargs.get("format") or suffix[1:] or rcParams["savefig.format"]).lower() == "png":
            kwargs.setdefault("pil_kwargs", {"compress_level": 1})
        super().savefig(fname, **kwargs)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()
