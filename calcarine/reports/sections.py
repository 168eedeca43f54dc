"""Other results in a report. Whatever they come as, they become figures, tables and pictures."""

import base64
import io
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calcarine.reports.maps import checked_map, heading, maps_in, pack_maps
from calcarine.reports.paths import without_folders
from encoding.model import Model
from encoding.results import Maps, Quantity, Result
from streams.errors import InputError
from streams.io.binary import parsing
from streams.io.tables.table import read_table
from streams.storage.files import existing

_CELLS, _COLUMNS, _FIGURES, _LISTED, _LETTERS, _MOST_ITEMS = 40_000, 40, 200, 12, 500, 24
_MOST_MAPS, _FEWEST_COLUMNS = 16, 16
_PICTURE_BYTES, _PICTURE_SIDE, _LARGEST_FILE = 300_000, 1800, 50 * 2**20
_PICTURES, _TABLES = (".png", ".jpg", ".jpeg"), (".csv", ".tsv")
# What a job's summary holds for the next job, and not for a reader.
_BOOKKEEPING = {"format", "version", "files", "recording", "content", "stamp", "placement", "marks"}


@dataclass
class Section:
    model: Model
    title: str
    notes: list[str] = field(default_factory=list)
    figures: list[tuple[str, str]] = field(default_factory=list)
    pictures: list[dict[str, str]] = field(default_factory=list)
    tables: list[dict[str, Any]] = field(default_factory=list)
    maps: Maps = field(default_factory=dict)
    quantities: dict[str, Quantity] = field(default_factory=dict)

    def packed(self) -> dict[str, Any]:
        maps, colours = pack_maps(self.maps, self.quantities, self.model)
        shown = {k: value for k, value in vars(self).items() if k not in ("model", "quantities")}
        return {**shown, "notes": without_folders(self.notes), "maps": maps, "colours": colours}

    def add(self, result: Any, name: str = "") -> None:
        import pandas as pd

        if isinstance(result, Result):
            self._add_result(result)
        elif isinstance(result, str | Path):
            self._add_path(existing(result, "result"))
        elif isinstance(result, list | tuple):
            for each in result:
                self.add(each, name)
        elif isinstance(result, Mapping):
            self.figures = [*self.figures, *flatten(result)][:_FIGURES]
        elif isinstance(result, pd.DataFrame | pd.Series):
            self._add_table(name, *_cells(pd.DataFrame(result)))
        elif hasattr(result, "savefig"):
            buffer = io.BytesIO()
            result.savefig(buffer, format="png", dpi=max(130, result.dpi))
            self._add_picture(name, buffer.getvalue())
        else:
            raise InputError(
                f"{self.title}: a report cannot show a {type(result).__name__}; pass a `Result`, "
                "a command's folder, a Matplotlib figure, a DataFrame or a dict"
            )

    def _add_result(self, result: Result, plot: bool = True) -> None:
        text = repr(result)
        if len(text) < _LETTERS and not text.startswith("<") and "array(" not in text:
            self.notes.append(text)
        if plot and (figure := result.plot()) is not None:
            self.add(figure)
        self.add(result.details)
        quantities, channels, on_the_map = result.quantities, result.channels, set[str]()
        if channels is None and result.maps:
            raise InputError(
                f"{self.title}: the result has maps, but does not say what they are of; give it "
                "`channels`, such as `model.channels`"
            )
        if channels is not None:
            maps = {name: checked_map(name, each, channels) for name, each in result.maps.items()}
            described = channels.describe().keys()
            ours = described == self.model.channels.describe().keys()
            if ours and not self.model.channels.difference(channels) and self._add_maps(maps):
                self.quantities |= {name: quantities.get(name, Quantity(name)) for name in maps}
                on_the_map = {*maps, *described}
        if set((table := result.table).columns) <= on_the_map:
            return
        names, rows = _cells(table)
        titles = [heading(str(name), quantities.get(str(name))) for name in names]
        if len(rows) == 1 and len(set(titles)) == len(titles):
            self.add(dict(zip(titles, rows[0], strict=True)))
        else:
            self._add_rows("", titles, rows)

    def _add_maps(self, maps: Maps, name: str = "") -> bool:
        """False if there are none, or there is no room for them."""
        if not maps or len(self.maps) + len(maps) > _MOST_MAPS or maps.keys() & self.maps.keys():
            return False
        self.maps |= maps
        source = f", from {name}" if name else ""
        self.notes.append(f"Shown for each channel under Explore{source}: {_text(list(maps))}.")
        return True

    def _add_path(self, path: Path) -> None:
        if path.is_dir():
            files = sorted(each for each in path.iterdir() if not each.name.startswith("."))
            files.sort(key=lambda each: each.suffix != ".json")
            shown = [each for each in files if _showable(each)][:_MOST_ITEMS]
            if not shown:
                raise InputError(f"{path} holds no JSON summary, CSV table or PNG picture to show")
            if (path / "space.zarr").is_dir():
                self._add_components(path / "space.zarr")
            for each in shown:
                self._add_path(each)
            if others := [each.name for each in files if each not in shown]:
                self.notes.append(f"Also in the folder {path.name}: {_text(others)}.")
        elif not _showable(path):
            raise InputError(
                f"{path}: a report shows JSON, CSV, TSV, PNG and JPEG files of up to 50 MB"
            )
        elif path.suffix.lower() in _TABLES:
            table = read_table(path, header=True)
            self._add_table(path.name, table.names or [], table.rows)
        else:
            with parsing(path):
                if path.suffix.lower() in _PICTURES:
                    self._add_picture(path.name, path.read_bytes())
                else:
                    found = json.loads(path.read_bytes())
                    self.add(_for_readers(found) if isinstance(found, dict) else {path.stem: found})

    def _add_components(self, path: Path) -> None:
        """A semantic space may be a group's, so this model's own place in it is worked out."""
        from encoding.semantics.space import SemanticSpace

        try:
            self._add_result(SemanticSpace.load(path).project(self.model), plot=False)
        except InputError as error:
            self.notes.append(f"The components are not on the map: {error}.")

    def _add_table(self, name: str, columns: list[Any], rows: Any) -> None:
        """One with a row for each of the model's channels goes on the map instead."""
        if not self._add_maps(maps_in(list(map(str, columns)), rows, self.model.channels), name):
            self._add_rows(name, columns, rows)

    def _add_rows(self, name: str, columns: list[Any], rows: Any) -> None:
        height = _CELLS // max(_FEWEST_COLUMNS, min(len(columns), _COLUMNS))
        cut = [
            f"the first {most:,} of {count:,} {what}"
            for what, count, most in (
                ("rows", len(rows), height),
                ("columns", len(columns), _COLUMNS),
            )
            if count > most
        ]
        self.tables.append(
            {
                "name": ": ".join(filter(None, [name, " and ".join(cut)])),
                "columns": [_text(each) for each in columns[:_COLUMNS]],
                "rows": [
                    [str(cell)[:_LETTERS] for cell in row[:_COLUMNS]] for row in rows[:height]
                ],
            }
        )

    def _add_picture(self, name: str, content: bytes) -> None:
        from PIL import Image

        with Image.open(io.BytesIO(content), formats=["PNG", "JPEG"]) as image:
            image.load()
            kind = str(image.format).lower()
            if len(content) > _PICTURE_BYTES:
                small, buffer = image.convert("RGBA"), io.BytesIO()
                small.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
                small.save(buffer, "WEBP", quality=85, method=2)
                content, kind = buffer.getvalue(), "webp"
        source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
        self.pictures.append({"name": name, "source": source})


def sections_of(results: Any, model: Model) -> list[dict[str, Any]]:
    """From results by title, a list of them, or one. Those with no title go by their own names."""
    if not isinstance(results, Mapping):
        listed = results if isinstance(results, list | tuple) else [results]
        results = {}
        for each in listed:
            title = name = _own_title(each)
            for number in range(2, len(results) + 2):
                title = f"{name} ({number})" if title in results else title
            results[title] = each
    sections = [Section(model, str(title)) for title in results]
    for section, result in zip(sections, results.values(), strict=True):
        section.add(result)
    return [section.packed() for section in sections]


def _own_title(result: Any) -> str:
    if isinstance(result, str | Path):
        return existing(result, "result").resolve().name
    if isinstance(result, Mapping):
        return "Results"
    return "Figure" if hasattr(result, "savefig") else type(result).__name__


def flatten(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested settings or figures as pairs of text."""
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key} · ")
        elif value is not None and (text := _text(value)):
            yield without_folders(f"{prefix}{key}"), text


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {text}" for key, text in flatten(value))
    if isinstance(value, list | tuple):
        more = f" and {len(value) - _LISTED:,} more" * (len(value) > _LISTED)
        texts = [_text(each) for each in value[:_LISTED]]
        return ("; " if any(", " in each for each in texts) else ", ").join(texts) + more
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(without_folders(str(value)))[:_LETTERS]


def _for_readers(summary: dict[str, Any]) -> dict[str, Any]:
    if not str(summary.get("format")).startswith("calcarine"):
        return summary
    kept = {key: value for key, value in summary.items() if key not in _BOOKKEEPING}
    for key in kept.keys() & {"held_out", "fitted"}:
        if isinstance(kept[key], list):
            kept[key] = [each.get("name") if isinstance(each, dict) else each for each in kept[key]]
    return {**kept.pop("decoding"), **kept} if isinstance(kept.get("decoding"), dict) else kept


def _showable(path: Path) -> bool:
    known = path.suffix.lower() in (".json", *_PICTURES, *_TABLES)
    return known and path.is_file() and path.stat().st_size <= _LARGEST_FILE


def _cells(frame: Any) -> tuple[list[Any], Any]:
    """A DataFrame's columns and rows, with its index if that says anything."""
    import pandas as pd

    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
        names = [each or "" for each in frame.index.names]
        frame = frame.reset_index(allow_duplicates=True, names=names)
    return list(frame.columns), frame.astype(object).to_numpy()
