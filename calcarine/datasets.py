"""Public recordings for the examples, fetched from their origins and checked by their hashes."""

import filecmp
import os
import shutil
from pathlib import Path

from streams.errors import InputError
from streams.storage.files import PathLike, atomic, cache_folder

REGISTRY = Path(__file__).with_name("datasets.txt")
CREDITS = {
    "haxby2001": "Haxby et al. (2001), subject 1: one slice from PyMVPA (CC BY-SA 3.0), with "
    "events from OpenNeuro ds000105 (CC0).",
    "prf_szinte2024": "Szinte (2024), from the braincoder repository (MIT).",
    "v1_rust2005": "Rust et al. (2005), from the Pillow lab's repository subunit_mele "
    "(terms not stated).",
}


def fetch_dataset(name: str, folder: PathLike | None = None) -> Path:
    """The folder of "haxby2001", "prf_szinte2024" or "v1_rust2005", which is downloaded once.

    If CALCARINE_DATA names a folder, the data are taken from there and nothing is downloaded.
    With `folder`, they are copied into `folder/name`.
    """
    import pooch

    if name not in CREDITS:
        raise InputError(f"there is no data set {name!r}; choose from {', '.join(CREDITS)}")
    local = os.environ.get("CALCARINE_DATA")
    root = Path(local).expanduser().absolute() if local else cache_folder() / "datasets"
    store = pooch.create(root, base_url="")
    store.load_registry(REGISTRY)
    files = [file for file in store.registry if file.startswith(f"{name}/")]
    for file in files:
        if local and not (root / file).is_file():
            raise InputError(f"{root / file} is missing; unset CALCARINE_DATA to download it")
        try:
            if not local:
                store.fetch(file)
        except (OSError, ValueError) as error:
            raise InputError(f"{store.get_url(file)} could not be fetched: {error}") from error
    if folder is None:
        return root / name
    place = Path(folder).expanduser().absolute()
    for file in files:
        if not (place / file).exists():
            with atomic(place / file) as draft:
                shutil.copyfile(root / file, draft)
        elif not filecmp.cmp(root / file, place / file, shallow=False):
            raise FileExistsError(f"{place / file} exists and differs; choose another folder")
    return place / name
