"""A Hugging Face language model, opened without running its code, and run up to one layer."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.hub.loading import (
    checked_folder,
    load_model,
    quietly,
    weight_files,
)
from streams.compute.devices import Device
from streams.errors import InputError, import_extra
from streams.storage.fingerprints import file_stamp, fingerprint, fingerprint_file

_PURPOSE = "LanguageModel"
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
# For models that state no limit to their input.
_MOST_TOKENS = 4096
# The two latest models, as each takes seconds to load.
_OPEN: list["LanguageNetwork"] = []
_OPENING = threading.Lock()


def open_network(name: str, revision: str | None) -> "LanguageNetwork":
    """The model, loaded once. One in a folder is loaded again if the folder changes."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    stamps = tuple(map(file_stamp, files))
    with _OPENING:
        for network in _OPEN:
            if network.asked[:2] == (name, stamps) and revision in network.asked[2:]:
                return network
        del _OPEN[:-1]
        network = LanguageNetwork(name, revision)
        network.asked = (name, stamps, revision, network.revision)
        _OPEN.append(network)
        return network


class _Reached(Exception):
    """The deepest layer that was asked for has been computed."""


class LanguageNetwork:
    """Layer 0 is what enters the first block, and layer k is what leaves block k.

    Attributes
    ----------
    widths : Of each layer.
    causal : Whether later tokens leave earlier ones as they are. It is measured, not assumed.
    room : How many tokens of text fit between the special ones.
    digest : A hash of the weights, the configuration and the vocabulary.
    """

    asked: tuple[Any, ...]

    def __init__(self, name: str, revision: str | None) -> None:
        self.torch = import_extra("torch", "torch", _PURPOSE)
        self.name, self.lock = name, threading.Lock()
        self.model, self.tokenizer, folder = _load(name, revision)
        self.revision = None if Path(name).is_dir() else folder.name
        files = [folder / "config.json", *weight_files(folder)]
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        self.digest = fingerprint([fingerprint_file(file) for file in files], repr(vocabulary))

        ids = self.tokenize(" one two three four")[0].tolist()
        probe = self.torch.tensor([[*ids, *ids], [*ids, *reversed(ids)], [*ids, *[0] * len(ids)]])
        states = self._all_layers(probe, self.torch.ones_like(probe))
        self.widths = [int(state.shape[-1]) for state in states]
        early = states[-1][:, : len(ids)]
        self.causal = bool((early - early[0]).abs().max() <= 1e-6 * early.abs().max())
        self.blocks = self._find_blocks(probe, states)
        self.before, self.after = self._special_tokens()
        limits = [getattr(self.model.config, "max_position_embeddings", None)]
        limit = min(n for n in (*limits, self.tokenizer.model_max_length, 2**20) if n and n > 0)
        # RoBERTa counts two positions that no token can take.
        self.room = (_MOST_TOKENS if limit == 2**20 else limit) - len(self.before + self.after) - 2

    def tokenize(self, text: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens, and the (first, last + 1) characters of each."""
        with self.lock:
            found = self.tokenizer(
                text,
                add_special_tokens=False,
                split_special_tokens=True,
                return_offsets_mapping=True,
                verbose=False,
            )
        places = np.array(found["offset_mapping"], np.int64).reshape(-1, 2)
        return np.array(found["input_ids"], np.int64), places

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        wrapped = self.tokenizer("one", return_special_tokens_mask=True)
        ids, text = (
            wrapped["input_ids"],
            np.flatnonzero(np.equal(wrapped["special_tokens_mask"], 0)),
        )
        before, after = ids[: text[0]], ids[text[-1] + 1 :]
        if not self.causal:
            return before, after
        # The first position holds huge values whatever its token, so no word may stand there.
        starts = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return before or [token for token in starts if token is not None][:1], []

    def _all_layers(self, ids: Any, mask: Any) -> Sequence[Any]:
        with self.torch.inference_mode():
            output = self.model(input_ids=ids, attention_mask=mask, output_hidden_states=True)
        return list(output.hidden_states)

    def _find_blocks(self, probe: Any, states: Sequence[Any]) -> Any:
        """The list of blocks, if what enters each is the hidden state that the model reports."""
        inner = range(len(states) - 1)
        for blocks in self.model.modules():
            if isinstance(blocks, self.torch.nn.ModuleList) and len(blocks) == len(inner):
                found = self._up_to(blocks, probe, self.torch.ones_like(probe), inner)
                if all(k in found and self.torch.equal(found[k], states[k]) for k in inner):
                    return blocks
        return None

    def _up_to(self, blocks: Any, ids: Any, mask: Any, layers: Sequence[int]) -> dict[int, Any]:
        found: dict[int, Any] = {}

        def keep(layer: int, block: Any, args: Any, named: Any) -> None:
            state = args[0] if args else named.get("hidden_states")
            if isinstance(state, self.torch.Tensor):
                found[layer] = state
            if layer == max(layers):
                raise _Reached

        with ExitStack() as hooks, suppress(_Reached), self.torch.inference_mode():
            for layer in layers:
                hook = functools.partial(keep, layer)
                hooks.enter_context(blocks[layer].register_forward_pre_hook(hook, with_kwargs=True))
            self.model(input_ids=ids, attention_mask=mask)
        return found

    def states(
        self,
        texts: Sequence[NDArray[np.int64]],
        picks: Sequence[NDArray[np.int64]],
        layers: Sequence[int],
        device: str | Device,
    ) -> list[NDArray[np.float32]]:
        """For each layer, (picks, width): its state at the picked tokens of each text in turn."""
        from encoding.alignment.networks.backend import release, torch_device

        place = torch_device(device)
        starts = np.cumsum([0, *map(len, picks)])
        results = [np.empty((starts[-1], self.widths[layer]), np.float32) for layer in layers]
        wrapped = [[*self.before, *text.tolist(), *self.after] for text in texts]
        with self.lock:
            self.model.to(place)
            lengths, size = list(map(len, wrapped)), _BATCH_TOKENS[place.type]
            for batch in _batches(lengths, size, padded=self.causal):
                ids = np.zeros((len(batch), lengths[batch[0]]), np.int64)
                for row, text in enumerate(batch):
                    ids[row, : len(wrapped[text])] = wrapped[text]
                rows = np.repeat(np.arange(len(batch)), [len(picks[text]) for text in batch])
                places = np.concatenate([picks[text] for text in batch]) + len(self.before)
                words = np.concatenate([np.arange(*starts[text : text + 2]) for text in batch])
                # Padding comes last, where a causal model cannot see it, and no mask is faster.
                given = self.torch.from_numpy(ids).to(place)
                found = self._layers(given, self.torch.ones_like(given), layers)
                for result, layer in zip(results, layers, strict=True):
                    result[words] = found[layer][rows, places].cpu().numpy()
        release(place)
        return results

    def _layers(self, ids: Any, mask: Any, layers: Sequence[int]) -> Any:
        if self.blocks is None or max(layers) == len(self.blocks):
            return self._all_layers(ids, mask)
        return self._up_to(self.blocks, ids, mask, layers)


def _batches(lengths: list[int], tokens: int, *, padded: bool) -> Iterator[list[int]]:
    """Texts of like length together, longest first.

    Unless `padded`, of equal length: no mask hides padding from a convolution, as in ConvBERT.
    """
    order, at = np.argsort(lengths, kind="stable")[::-1].tolist(), 0
    while at < len(order):
        count = max(1, tokens // lengths[order[at]])
        batch = [i for i in order[at : at + count] if padded or lengths[i] == lengths[order[at]]]
        yield batch
        at += len(batch)


def _load(name: str, revision: str | None) -> tuple[Any, Any, Path]:
    torch = import_extra("torch", "torch", _PURPOSE)
    transformers = import_extra("transformers", "torch", _PURPOSE)
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise FileNotFoundError(f"{name}: no such folder of a language model")
    try:
        with quietly():
            folder = checked_folder(name, revision)
            model, unfilled = load_model(transformers.AutoModel, name, revision)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
    except Exception as error:  # the hub, the loader and safetensors each have their own
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"cannot open the language model {name!r}: {cause} It must be a Hugging Face name or "
            "a folder from save_pretrained, with a tokenizer and safetensors weights. Models that "
            "bring their own code are never run"
        ) from error
    missing = [key for key in unfilled if "pooler" not in key]
    if missing:
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}")
    if model.main_input_name != "input_ids" or not getattr(tokenizer, "is_fast", False):
        raise InputError(f"{name} is not a text model with a tokenizer.json; choose another")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{name} has no tokenizer; save one beside it with save_pretrained")
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    model.config.use_cache = False
    for module in list(model.modules()):
        for key, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":  # the same formula, in one pass
                setattr(module, key, torch.nn.GELU("tanh"))
    return model.eval(), tokenizer, folder
