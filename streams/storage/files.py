"""Finding input files, and writing output whole or not at all."""

import errno
import os
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from streams.storage.staging import PREVIOUS, clear_abandoned, staging_folder

PathLike = str | os.PathLike[str]


def composed(text: str) -> str:
    """`text` with each accent as one character, as keyboards type it and macOS may not store it."""
    return unicodedata.normalize("NFC", text)


def spellings(name: str) -> list[str]:
    """`name`, and then the other ways in which a file system may hold its accents."""
    return list(dict.fromkeys([name, composed(name), unicodedata.normalize("NFD", name)]))


def as_on_disk(path: Path) -> Path:
    """`path`, with its accents spelt as those of the files and folders that are there."""
    if str(path).isascii() or path == path.parent or os.path.lexists(path):
        return path
    parent = as_on_disk(path.parent)
    forms = [parent / name for name in spellings(path.name)]
    return next(filter(os.path.lexists, forms), forms[0])


def is_litter(path: Path) -> bool:
    """Whether macOS or Windows put it there, as on merely showing its folder."""
    return path.name.startswith("._") or path.name in (".DS_Store", "Thumbs.db", "desktop.ini")


def contents(folder: Path) -> list[Path]:
    """What a folder holds, litter aside."""
    return [path for path in folder.iterdir() if not is_litter(path)]


def path_from(folder: Path, path: Path) -> str:
    """The way from `folder` to `path`, with slashes. One on another drive stays absolute."""
    with suppress(ValueError):
        path = Path(os.path.relpath(path, folder))
    return path.as_posix()


def existing(path: PathLike, what: str) -> Path:
    """`path` made absolute, so that it still works from another folder or on a worker."""
    found = as_on_disk(Path(path).expanduser().absolute())
    if not found.exists():
        if found.is_symlink():
            raise FileNotFoundError(f"{path}: the {what} is a link whose target is missing")
        raise FileNotFoundError(f"{path}: no such {what}")
    return found


def refuse_existing(path: PathLike, overwrite: bool) -> Path:
    """`path` made absolute, if writing there loses nothing unasked."""
    target = Path(path).expanduser().absolute()
    # A dangling link counts as a file: DataLad leaves such links to files not yet fetched.
    if os.path.lexists(target) and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name, or pass overwrite=True")
    return target


@contextmanager
def atomic(
    path: PathLike, *, overwrite: bool = False, durable: bool = True, tidy: bool = True
) -> Iterator[Path]:
    """Yield a place to write a file or a folder, and move it to `path` once that has worked.

    If `durable`, its bytes reach the disk first, so that a power cut cannot leave a hollow file.
    If `tidy`, what killed writers left in the same folder is cleared first.
    """
    if tidy:
        clear_abandoned(Path(path).expanduser().absolute().parent)
    target = refuse_existing(path, overwrite)
    with explaining_full_disk(target), ExitStack() as stack:
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = stack.enter_context(staging_folder(target.parent))
        yield (draft := staging / target.name)
        for written in (draft, *draft.rglob("*")) if durable else ():
            if written.is_file():
                with written.open("rb+" if os.name == "nt" else "rb") as file:
                    os.fsync(file.fileno())
        refuse_existing(path, overwrite)
        if draft.is_file() and target.is_dir() and contents(target):
            raise FileExistsError(f"{path} is a folder, which a file never replaces; name a file")
        if draft.exists() and target.exists() and (target.is_dir() or draft.is_dir()):
            target.rename(staging / f"{PREVIOUS}{target.name}")  # a rename cannot replace a folder
        draft.replace(target)


class CacheFullError(OSError):
    """The disk that holds the cache has no room."""


@contextmanager
def explaining_full_disk(place: Path) -> Iterator[None]:
    """Where writing to `place` finds no room, say so. The system's own error names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        if isinstance(error, CacheFullError):  # met while computing what was to be written
            raise
        raise no_room(place, os.strerror(error.errno), error.errno) from error


def no_room(place: Path, cause: str, code: int = errno.ENOSPC) -> OSError:
    """The error for a write to `place` that does not fit, for the reason `cause`."""
    cache = cache_folder().absolute()
    if not place.absolute().is_relative_to(cache):
        advice = "make room on that disk, or write to another"
        return OSError(code, f"{place} could not be written ({cause}); {advice}")
    return CacheFullError(
        code,
        f"the cache, {cache}, is full ({cause}); set CALCARINE_CACHE to a folder on a larger disk, "
        "or make room on this one. CALCARINE_CACHE_LIMIT bounds the features that are kept there, "
        "and the folder is safe to delete while nothing is using it",
    )


def cache_folder() -> Path:
    """Where reusable work is kept: `CALCARINE_CACHE`, or the user's cache folder."""
    import platformdirs

    chosen = os.environ.get("CALCARINE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("calcarine")
