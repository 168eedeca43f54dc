"""The fsaverage5 template, read from the files that nilearn ships."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surface import SIDES, Mesh, Surface, Transform, side_by_side
from streams.errors import InputError
from streams.fingerprints import fingerprint, fingerprint_file

_GAP_MM = 8.0


def _files(kind: str) -> list[Path]:
    # Importing nilearn would take longer than drawing the map.
    spec: Any = find_spec("nilearn")
    folder = Path(spec.origin).parent / "datasets" / "data" / "fsaverage5"
    return [folder / f"{kind}_{side}.gii.gz" for side in SIDES]


@dataclass(frozen=True)
class Template(Surface):
    """FreeSurfer's average brain, at 10,242 vertices a hemisphere."""

    @classmethod
    def open(cls) -> "Template":
        hashes = [fingerprint_file(path) for path in _files("flat") + _files("curv")]
        return cls(fingerprint(hashes, _GAP_MM), "fsaverage5")

    def counts(self) -> tuple[int, int]:
        return 10242, 10242

    def flat(self) -> Mesh:
        left, right = map(Mesh.read, _files("flat"))
        return side_by_side(left, right, _GAP_MM)

    def curvature(self) -> NDArray[np.float32]:
        import nibabel as nib

        images: list[Any] = [nib.load(path) for path in _files("curv")]
        return np.concatenate([image.darrays[0].data for image in images], dtype=np.float32)

    def ribbon(self) -> tuple[Mesh, Mesh]:
        white, pial = (Mesh.joined(*map(Mesh.read, _files(kind))) for kind in ("white", "pial"))
        return white, pial

    def transform(self, name: str | None) -> Transform:
        raise InputError(
            "fsaverage5 takes one value a vertex, not a volume; to draw a volume, name a pycortex "
            'subject and its transform, as in surface="S1", transform="fullhead"'
        )
