"""Reading the outlines of regions from a pycortex overlay, without Inkscape."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError

_SVG = "{http://www.w3.org/2000/svg}"
_LABEL = "{http://www.inkscape.org/namespaces/inkscape}label"
_POINTS_A_PAGE_HEIGHT = 1000

Points = NDArray[np.float64]


@contextmanager
def _reading(path: Path) -> Iterator[tuple[ElementTree.Element, list[float]]]:
    """The drawing, and the left, top, width and height of its page."""
    try:
        root = ElementTree.parse(path).getroot()
        page = [float(root.attrib[key].removesuffix("px")) for key in ("width", "height")]
        yield root, _numbers(root.get("viewBox", "")) or [0, 0, *page]
    except (ElementTree.ParseError, KeyError, ValueError, IndexError, ZeroDivisionError) as error:
        raise InputError(
            f"{path}: cannot be read as a pycortex overlay ({error}); rois=False draws without it"
        ) from error


def page_aspect(path: Path) -> float:
    """Width over height. pycortex gives the page the shape of the flat map that it is drawn on."""
    with _reading(path) as (_, (_, _, width, height)):
        return width / height


def read_outlines(path: Path, layer: str = "rois") -> dict[str, list[Points]]:
    """Each named shape's lines, as closely spaced (x, y) with the page from 0 to 1 and y up."""
    with _reading(path) as (root, (left, top, width, height)):
        to_page = np.array(
            [[1 / width, 0, -left / width], [0, -1 / height, 1 + top / height], [0, 0, 1]]
        )
        outlines: dict[str, list[Points]] = {}
        for names, commands, matrix in _paths(root, (), to_page):
            if names[:2] == (layer, "shapes") and len(names) > 2:
                outlines.setdefault(names[2], []).extend(_lines(commands, matrix))
    return outlines


def _paths(
    group: ElementTree.Element, names: tuple[str, ...], matrix: Points
) -> Iterator[tuple[tuple[str, ...], str, Points]]:
    """Every path below `group`, with the names of the groups around it and their transform."""
    for child in group:
        placed = matrix @ _matrix(child.get("transform", ""))
        if child.tag == f"{_SVG}g":
            yield from _paths(child, (*names, child.get(_LABEL, child.get("id", ""))), placed)
        elif child.tag == f"{_SVG}path":
            yield names, child.get("d", ""), placed


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?", text)]


def _matrix(transform: str) -> Points:
    from matplotlib.transforms import Affine2D

    total = np.eye(3)
    for name, arguments in re.findall(r"(\w+)\s*\(([^)]*)\)", transform):
        match name, _numbers(arguments):
            case "matrix", [a, b, c, d, e, f]:
                step = Affine2D.from_values(a, b, c, d, e, f)
            case "translate", [x, *y]:
                step = Affine2D().translate(x, sum(y))
            case "scale", [x, *y]:
                step = Affine2D().scale(x, *y)
            case "rotate", [degrees, *centre]:
                about_x, about_y = centre or (0, 0)
                step = Affine2D().rotate_deg_around(about_x, about_y, degrees)
            case _:
                raise ValueError(f"the transform {name}({arguments}) is not supported")
        total = total @ step.get_matrix()
    return total


def _lines(commands: str, matrix: Points) -> Iterator[Points]:
    from fontTools.pens.recordingPen import RecordingPen
    from fontTools.svgLib.path import parse_path
    from matplotlib.bezier import BezierSegment

    # fontTools, which Matplotlib depends on, reduces all of SVG's path syntax to Bézier curves.
    pen = RecordingPen()
    parse_path(commands, pen)
    pieces: list[Points] = []
    for action, points in pen.value:
        if action in ("closePath", "endPath"):
            if len(pieces) > 1:
                yield np.concatenate(pieces)
            continue
        controls = np.array(points) @ matrix[:2, :2].T + matrix[:2, 2]
        if action == "moveTo":
            pieces = [controls]
            continue
        controls = np.concatenate([pieces[-1][-1:], controls])
        length = np.hypot(*np.diff(controls, axis=0).T).sum()
        steps = np.linspace(0, 1, 2 + int(min(length, 4) * _POINTS_A_PAGE_HEIGHT / 2))[1:]
        pieces.append(BezierSegment(controls)(steps))
