"""A transcript through a language model: cut into passages, run once, and cached by layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.language.network import LanguageNetwork
from encoding.features.words.vocabulary import letters
from streams.compute.devices import Device
from streams.errors import InputError, first_true
from streams.matrices import LazyMatrix, write_npy
from streams.storage.cache import DiskCache, read_rows


class States(LazyMatrix):
    """(words, features), computed at the first read and then read from the cache.

    `opener` returns the network, which is too large to hold or to send to a worker. `settings`
    are the layers, the context and the stride.
    """

    def __init__(
        self,
        opener: Callable[[], LanguageNetwork],
        words: list[str],
        settings: tuple[list[int], int, int],
        projection: NDArray[np.float32] | None,
        device: str | Device,
    ) -> None:
        self.opener, self.projection, self.device = opener, projection, device
        network, (self.layers, context, stride) = opener(), settings
        units = sum(network.widths[layer] for layer in self.layers)
        self.shape = (len(words), units if projection is None else projection.shape[1])
        self.dtype = np.dtype(np.float32)
        self.texts, self.picks = _passages(network, words, context, stride)
        # The cache is keyed on the network's inputs alone, so that it survives our other changes.
        sizes = np.array([list(map(len, self.texts)), list(map(len, self.picks))])
        given = np.concatenate([sizes.ravel(), *self.texts, *self.picks])
        self.cache, key = (
            DiskCache("features"),
            (network.digest, network.before, network.after, given),
        )
        self.paths = {layer: self.cache.path(key, layer) for layer in self.layers}
        self.uncached: dict[int, NDArray[np.float32]] = {}

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        parts = {layer: values[start:stop] for layer, values in self.uncached.items()}
        for layer in set(self.layers) - set(parts):
            if (rows := self.cache.read(self.paths[layer], read_rows, start, stop)) is not None:
                parts[layer] = rows
        if missing := [layer for layer in self.layers if layer not in parts]:
            found = self.opener().states(self.texts, self.picks, missing, self.device)
            for layer, values in zip(missing, found, strict=True):
                parts[layer] = values[start:stop]
                what = f"the states of layer {layer}"
                if not self.cache.write(self.paths[layer], what, values.nbytes, write_npy, values):
                    self.uncached[layer] = values
        states = np.hstack([parts[layer] for layer in self.layers])
        if self.projection is None:
            return states[:, columns]
        return np.asarray(states @ self.projection[:-1, columns] + self.projection[-1, columns])


def _passages(
    network: LanguageNetwork, words: list[str], context: int, stride: int
) -> tuple[list[NDArray[np.int64]], list[NDArray[np.int64]]]:
    """The tokens of each pass through the network, and which of them stand for its new words.

    Where a passage begins depends on earlier words alone, so later ones change nothing.
    """
    tokens, edges, last = _tokens(network, words)
    texts, picks, first = [], [], 0
    while first < len(words):
        room = network.room if stride == 1 else network.room * 3 // 4
        fitting = int(np.searchsorted(edges, edges[first + 1] - room))
        begin = min(first, max(0, first - (context + 1 - stride), fitting))
        fitting = int(np.searchsorted(edges, edges[begin] + network.room, "right")) - 1
        end = max(first + 1, min(begin + context + 1, fitting)) if stride > 1 else first + 1
        # Punctuation after a word is not yet heard, and tells what comes next.
        stop = last[end - 1] + 1
        start = max(edges[begin], stop - network.room)
        texts.append(tokens[start:stop])
        picks.append(last[first:end] - start)
        first = end
    return texts, picks


def _tokens(
    network: LanguageNetwork, words: list[str]
) -> tuple[NDArray[np.int64], NDArray[np.intp], NDArray[np.intp]]:
    """All the tokens; where each word's begin; and the one that holds each word's last letter."""
    tokens, places = network.tokenize("".join(f" {word}" for word in words))
    starts = np.cumsum([0, *(len(word) + 1 for word in words)])
    edges = np.searchsorted(np.maximum(places[:, 1], places[:, 0] + 1), starts, "right")
    ends = [letters(word).stop or len(word) for word in words]
    last = np.searchsorted(places[:, 0], starts[:-1] + 1 + np.array(ends, int)) - 1
    if (at := first_true(np.diff(edges) == 0)) is not None:
        raise InputError(f"{network.name} has no token for word {at + 1}, {words[at]!r}; remove it")
    return tokens, edges, np.clip(last, edges[:-1], edges[1:] - 1)
