"""Files that name or list a hemisphere's vertices: annotations, GIFTI labels and .label files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.io.binary import parsing


def read_annotation(path: Path) -> tuple[NDArray[Any], dict[int, str]]:
    """A number for each vertex, and the numbers' names, from an .annot or a GIFTI file."""
    import nibabel as nib
    from nibabel.freesurfer.io import read_annot

    with parsing(path):
        if path.suffix == ".gii":
            image: Any = nib.load(path)
            # nibabel gives a label whose name is empty no such attribute.
            names = {each.key: getattr(each, "label", None) for each in image.labeltable.labels}
            return image.darrays[0].data, {key: name or "" for key, name in names.items()}
        # A vertex holds its region's colour. nibabel would give an unlisted one the next region.
        colours, table, listed = read_annot(path, orig_ids=True)
        numbers = {colour: at for at, colour in enumerate(table[:, 4].tolist()) if colour}
        labels = np.array([numbers.get(colour, -1) for colour in colours.tolist()])
        return labels, dict(enumerate(name.decode() for name in listed))


def read_label(path: Path) -> NDArray[np.intp]:
    """The vertices that a FreeSurfer .label file lists."""
    with parsing(path):
        _comment, count, *rows = path.read_bytes().splitlines()
        vertices = np.array([int(row.split()[0]) for row in rows if row.strip()], np.intp)
        if len(vertices) != int(count):
            raise InputError(
                f"{path} lists {len(vertices)} of its {int(count)} vertices; copy it again"
            )
    return np.unique(vertices)


def names_a_region(name: str) -> bool:
    """False for what atlases call their background, such as "???" or "L_Medial_wall"."""
    plain = re.sub(r"[\s_?-]", "", name.lower())
    return bool(plain) and not plain.endswith(("unknown", "medialwall"))
