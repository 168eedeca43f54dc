"""Loading a Hugging Face model, of vision or of language, from its own safetensors alone."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streams.errors import import_extra

PURPOSE = "Opening a Hugging Face model"
_INDEX = "model.safetensors.index.json"
# Each of these has the loader fetch other weights, or the code to run them.
_REFUSED_SETTINGS = ("transformers_weights", "quantization_config")


def checked_folder(name: str, revision: str | None = None) -> Path:
    """The model's folder. A ValueError if it asks for more than its own safetensors."""
    cached_file = import_extra("transformers.utils", "torch", PURPOSE).cached_file
    find = functools.partial(cached_file, name, revision=revision)
    perhaps = functools.partial(find, _raise_exceptions_for_missing_entries=False)
    if not (config := find("config.json")):
        raise ValueError("it has no config.json.")
    _check_settings(_json(config))
    if perhaps("adapter_config.json"):
        raise ValueError("it is an adapter, so merge it into its model and save that.")
    if index := perhaps(_INDEX):
        for shard in _json(index)["weight_map"].values():
            if not shard.endswith(".safetensors"):
                raise ValueError(f"its index names {shard}.")
    return Path(config).parent


def load_model(kind: Any, name: str, revision: str | None = None) -> tuple[Any, list[str]]:
    """A model whose folder has been checked, and the weights that were filled in at random."""
    model, report = kind.from_pretrained(
        name,
        revision=revision,
        trust_remote_code=False,
        use_safetensors=True,
        dtype="float32",
        output_loading_info=True,
        # A configuration could name kernels to fetch from the hub.
        attn_implementation=None,
        experts_implementation=None,
    )
    return model, sorted(report["missing_keys"])


def weight_files(folder: Path) -> list[Path]:
    """Under their usual names, and under any others that an index gives."""
    files = set(folder.glob("model*.safetensors"))
    if (index := folder / _INDEX).is_file():
        files |= {folder / shard for shard in _json(index)["weight_map"].values()}
    return sorted(file for file in files if file.is_file())


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars, or its report that lists an unused head as if it were a fault."""
    logging = import_extra("transformers.utils.logging", "torch", PURPOSE)
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _check_settings(config: dict[str, Any]) -> None:
    """The loader also obeys the configurations of a model's parts."""
    for key, value in config.items():
        if key in _REFUSED_SETTINGS and value not in (None, ""):
            raise ValueError(f"its config.json sets {key}, so save it again as a plain model.")
        if isinstance(value, dict) and key != "label2id":
            _check_settings(value)


def _json(path: Path | str) -> Any:
    return json.loads(Path(path).read_bytes())
