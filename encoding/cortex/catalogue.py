"""Finding a surface by its name or its folder."""

from importlib.util import find_spec
from pathlib import Path

from encoding.cortex.filestore import Subject, subject_folders
from encoding.cortex.surface import Surface
from encoding.cortex.template import Template
from streams.errors import InputError, import_extra
from streams.files import PathLike


def open_surface(surface: Surface | PathLike) -> Surface:
    """The template "fsaverage5", a pycortex subject's name, or a subject's folder."""
    if isinstance(surface, Surface):
        return surface
    if surface == "fsaverage5":
        return Template.open()
    folder = Path(surface).expanduser()
    is_name = isinstance(surface, str) and folder.name == surface
    known = subject_folders() if is_name or not folder.is_dir() else {}
    if is_name and surface in known:
        return Subject.open(known[str(surface)])
    if folder.is_dir():
        return Subject.open(folder.resolve())
    if surface == "S1" and find_spec("cortex") is None:
        import_extra("cortex", "cortex", "The subject S1")
    raise InputError(
        f"no surface {str(surface)!r}: choose from {', '.join(['fsaverage5', *known])}, or pass "
        "the folder of a pycortex subject"
    )
