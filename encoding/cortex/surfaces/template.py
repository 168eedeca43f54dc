"""The fsaverage5 template, read from the files that nilearn ships."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoding.cortex.surfaces.freesurfer import MNI305_TO_MNI152
from encoding.cortex.surfaces.meshfiles import MeshFiles, Pair
from encoding.cortex.surfaces.surface import GAP_MM, Mesh, laid_out

_NAMES = {"flat": "flat", "white": "white", "pial": "pial", "inflated": "infl"}


def _pair(name: str) -> tuple[Path, Path]:
    # Importing nilearn would take longer than drawing the map.
    spec: Any = find_spec("nilearn")
    folder = Path(spec.origin).parent / "datasets" / "data" / "fsaverage5"
    return folder / f"{name}_left.gii.gz", folder / f"{name}_right.gii.gz"


@dataclass(frozen=True, repr=False)
class Template(MeshFiles):
    """FreeSurfer's average brain, at 10,242 vertices a hemisphere."""

    was_scanned: ClassVar[bool] = False

    @classmethod
    def open(cls, replaced: dict[str, Pair] | None = None) -> "Template":
        files: dict[str, Pair] = {kind: _pair(name) for kind, name in _NAMES.items()}
        replaced = replaced or {}
        return cls.of("fsaverage5", files | replaced, None, None, "flat" not in replaced)

    def counts(self) -> tuple[int, int]:
        return 10242, 10242

    def flat(self) -> Mesh:
        return laid_out(*self.meshes("flat"), GAP_MM) if self.own_flat else super().flat()

    def curvature(self) -> NDArray[np.float32]:
        import nibabel as nib

        if "curvature" in self.files:
            return super().curvature()
        images: list[Any] = [nib.load(path) for path in _pair("curv")]
        return np.concatenate([image.darrays[0].data for image in images], dtype=np.float32)

    def to_mni(self) -> NDArray[np.float64]:
        return MNI305_TO_MNI152

    def to_scanner(self) -> NDArray[np.float64]:
        return np.eye(4)

    def transform_advice(self) -> str:
        return (
            'fsaverage5 takes a volume in MNI space, with transform="mni"; for any other, name a '
            'pycortex subject or a FreeSurfer folder, as in surface="S1", transform="fullhead"'
        )
