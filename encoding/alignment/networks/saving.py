"""Opening, saving and identifying networks. No file is ever trusted with code."""

import json
import os
from pathlib import Path
from typing import Any

from encoding.alignment.networks.backend import Tensor, copied, nn, require_module, torch
from encoding.alignment.networks.cornet import CORnetS, cornet_from_weights, set_weights
from encoding.alignment.networks.hub.vision import HubNetwork, open_hub_network
from encoding.alignment.networks.seen import SeenImages, alignment_of
from streams.errors import InputError, import_extra
from streams.storage.files import PathLike, atomic, cache_folder, refuse_existing
from streams.storage.fingerprints import fingerprint, fingerprint_blocks

DESCRIPTION, WEIGHTS = "network.json", "model.safetensors"
_FORMAT = ["calcarine network", 1]
_CORNET_URL = "https://s3.amazonaws.com/cornet-models/cornet_s-1d3f7974.pth"


def load_network(name: PathLike, *, like: nn.Module | None = None) -> nn.Module:
    """A torch module, in evaluation mode, that takes RGB NCHW images from 0 to 1.

    Parameters
    ----------
    name
        A folder from `save_network`; a Hugging Face vision model's name or folder; "CORnet-S",
        whose checkpoint is downloaded once; or the path of that checkpoint.
    like : torch module, optional
        Code is never saved, so a module of your own class needs one of the same build. A copy
        of it gets the weights.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a network is named by text or a path, not a {type(name).__name__}")
    path = Path(name).expanduser().absolute()
    if (path / DESCRIPTION).is_file():
        network = _open_folder(path, like)
    elif like is not None:
        raise InputError(f"{name} is not a folder from save_network, so leave out `like`")
    elif path.is_file():
        network = CORnetS.from_checkpoint(path)
    elif path.is_dir():
        network = open_hub_network(str(path))
    elif str(name).lower().replace("_", "-") == "cornet-s":
        network = CORnetS.from_checkpoint(_download_cornet())
    elif not isinstance(name, str) or name.startswith((".", "~", "/")) or name.count("/") > 1:
        raise FileNotFoundError(f"{name}: no such network folder or checkpoint")
    else:
        network = open_hub_network(name)
    vars(network)["origin"] = str(path if path.exists() else name)
    return network.eval()


def save_network(network: nn.Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a folder of safetensors and JSON, which `load_network` opens."""
    require_module(network)
    target = check_destination(path, overwrite)
    description: dict[str, Any] = {"format": _FORMAT, "class": type(network).__name__}
    with atomic(target, overwrite=overwrite) as draft:
        draft.mkdir()
        if type(network) is HubNetwork:
            network.save(draft)
            scales = {key: v.flatten().tolist() for key, v in network.normalise.named_buffers()}
            description |= {"kind": "transformers", **scales}
        else:
            write_tensors(network.state_dict(), draft / WEIGHTS)
            description["kind"] = "cornet-s" if type(network) is CORnetS else "module"
        alignment = alignment_of(network)
        if seen := SeenImages(network):  # also those of an aligned network inside this one
            alignment = alignment | {"seen": seen.as_record()}
        description |= {"hash": network_hash(network), "alignment": alignment}
        (draft / DESCRIPTION).write_text(json.dumps(description), encoding="utf-8")
    vars(network)["origin"] = str(target)


def check_destination(path: PathLike, overwrite: bool) -> Path:
    """`path`, if a network can be saved there: only an earlier network is ever replaced."""
    target = refuse_existing(path, overwrite)
    if target.exists() and not (target / DESCRIPTION).is_file():
        raise FileExistsError(f"{path} exists and is not a saved network; choose another name")
    return target


def origin_of(network: nn.Module) -> str | None:
    """The name or folder that a network was last opened from or saved to."""
    origin = vars(network).get("origin")
    return origin if isinstance(origin, str) else None


def network_hash(network: nn.Module) -> str:
    """A hash of the weights and buffers. Their names are left out, as libraries rename them."""
    tensors = [*network.parameters(), *network.buffers()]
    arrays = (t.detach().float().cpu().numpy() for t in tensors if t.is_floating_point())
    return fingerprint(sorted(fingerprint_blocks([array]) for array in arrays))


def write_tensors(tensors: dict[str, Tensor], path: Path, notes: Any = None) -> None:
    """A safetensors file, with plain data in its header."""
    files = import_extra("safetensors.torch", "torch", "Saving a network")
    # The format takes neither shared memory nor colour-last order.
    plain = {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    files.save_file(plain, path, {"notes": json.dumps(notes)})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """What `write_tensors` wrote."""
    files = import_extra("safetensors", "torch", "Opening a network")
    try:
        with files.safe_open(path, "pt") as file:
            names, notes = file.keys(), (file.metadata() or {}).get("notes", "null")
            return {name: file.get_tensor(name).clone() for name in names}, json.loads(notes)
    except (files.SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged ({error}); write it again") from error


def _open_folder(folder: Path, like: nn.Module | None) -> nn.Module:
    try:
        stored = json.loads((folder / DESCRIPTION).read_bytes())
        version, kind, content = stored["format"], stored["kind"], stored["hash"]
        scales = (stored["mean"], stored["std"]) if kind == "transformers" else None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / DESCRIPTION} is damaged; save the network again") from error
    if version != _FORMAT:
        raise InputError(f"{folder} has the format {version}, not {_FORMAT}; upgrade calcarine")
    network: nn.Module
    if kind == "transformers":
        network = open_hub_network(str(folder), scales)
    elif kind == "cornet-s":
        network = cornet_from_weights(CORnetS, read_tensors(folder / WEIGHTS)[0], folder)
    elif like is None:
        raise InputError(
            f"{folder} holds the weights of a {stored.get('class')}, but never its code; build "
            "one, and call load_network(folder, like=module)"
        )
    else:
        network = copied(like)
        set_weights(network, read_tensors(folder / WEIGHTS)[0], folder)
    if network_hash(network) != content:
        raise InputError(f"{folder}: the weights are not those that were saved; save them again")
    vars(network)["alignment"] = stored.get("alignment", {})
    return network


def _download_cornet() -> Path:
    file = cache_folder() / "networks" / _CORNET_URL.rpartition("/")[2]
    if not file.exists():
        try:
            with atomic(file, overwrite=True) as draft:
                # By torch's convention, a name ends in the first digits of the file's SHA-256.
                torch.hub.download_url_to_file(_CORNET_URL, str(draft), file.stem[-8:], False)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{_CORNET_URL} could not be fetched ({error}); download it yourself, and give "
                "its path in place of the name"
            ) from error
    return file
