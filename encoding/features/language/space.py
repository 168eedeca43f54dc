"""Words in their context, from any layer of a Hugging Face language model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from encoding.features.base import Stimulus
from encoding.features.language.network import LanguageNetwork, open_network
from encoding.features.language.states import States
from encoding.features.words.space import (
    Words,
    WordSpace,
    as_words,
    numbered_columns,
    require_words,
    without_capitals,
)
from streams.channels import Columns
from streams.compute.cluster import current_client
from streams.compute.devices import Device
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.matrices import Matrix, row_blocks
from streams.storage.files import PathLike
from streams.storage.records import storable

_CAUSAL_CONTEXT, _BIDIRECTIONAL_CONTEXT = 256, 16
_USUAL_COMPONENTS = 256


@storable("language model")
@dataclass(frozen=True)
class LanguageModel(WordSpace):
    """A layer's state at each word's last token, having read only the words up to that one.

    States are cached on disk. A fitted model keeps the network's revision and a hash of its
    weights, and refuses other weights.

    Parameters
    ----------
    name
        A name on the Hugging Face hub, or a folder that `save_pretrained` wrote.
    layer : int or several
        0 is the input to the first block, k the output of block k, and −1 the last. By default
        two thirds of the way up. Several are computed in one pass, and cached one by one.
    context : int
        The most past words that a word sees. By default 256, or 16 for a bidirectional model.
    stride : int
        How many words are read from one pass, so that each sees at least `context + 1 − stride`.
        By default about half of `context`. With 1 the context is exact, and the cost greatest.
        A bidirectional model needs 1, as it would otherwise see later words.
    components : int or "all"
        Keep only this many principal components of the training words' z-scored states. A fit's
        time grows with the cube of the columns, so by default it keeps 256, if there are more
        units and more words than that. "all" keeps the units as they are.
    revision : str
        A branch, tag or commit on the hub.
    """

    name: PathLike
    layer: int | Sequence[int] | None = None
    context: int | None = None
    stride: int | None = field(default=None, kw_only=True)
    components: int | Literal["all"] | None = field(default=None, kw_only=True)
    revision: str | None = field(default=None, kw_only=True, repr=False)
    digest: str | None = field(default=None, kw_only=True, repr=False)
    projection: NDArray[np.float32] | None = field(
        default=None, kw_only=True, repr=False, compare=False
    )
    """(units + 1, components), with the offsets last."""

    def __post_init__(self) -> None:
        super().__post_init__()
        folder = Path(self.name).expanduser()
        local = (
            not isinstance(self.name, str) or folder.is_dir() or self.name.startswith(("~", "."))
        )
        object.__setattr__(self, "name", str(folder.absolute()) if local else self.name)
        if self.layer is not None and not isinstance(self.layer, Integral):
            layers = tuple(np.atleast_1d(self.layer).tolist())
            if not layers or not all(type(layer) is int for layer in layers):
                raise InputError(f"LanguageModel: layer must be whole numbers, not {self.layer!r}")
            object.__setattr__(self, "layer", layers)
        for key, least in (("context", 0), ("stride", 1), ("components", 1)):
            value: Any = getattr(self, key)
            if value is None or (key, value) == ("components", "all"):
                continue
            if not (isinstance(value, Integral) and int(value) >= least):
                raise InputError(
                    f"LanguageModel: {key} must be a whole number from {least}, not {value!r}"
                )

    def _network(self) -> LanguageNetwork:
        network = open_network(str(self.name), self.revision)
        if self.digest not in (None, network.digest):
            raise InputError(
                f"{self.name} is not the language model that was fitted with: its weights, "
                "configuration or vocabulary differ. Put that one back, or fit again"
            )
        return network

    def _settings(self, network: LanguageNetwork) -> tuple[list[int], int, int]:
        """The layers, the context and the stride, with defaults filled in."""
        count = len(network.widths)
        asked = np.atleast_1d(round(2 * (count - 1) / 3) if self.layer is None else self.layer)
        layers = (asked % count).tolist()
        if asked.min() < -count or asked.max() >= count or len(set(layers)) < len(layers):
            raise InputError(
                f"{self.name} has layers 0 to {count - 1}; choose among them, each only once, "
                f"not {self.layer}"
            )
        usual = _CAUSAL_CONTEXT if network.causal else _BIDIRECTIONAL_CONTEXT
        context = min(usual, network.room // 2) if self.context is None else int(self.context)
        if context >= network.room:
            raise InputError(
                f"{self.name} reads {network.room} tokens at most, so a context of {context} "
                f"words cannot fit; try {network.room // 2}"
            )
        stride = int(self.stride or (context // 2 + 1 if network.causal else 1))
        if stride > 1 and not network.causal:
            raise InputError(
                f"{self.name} is bidirectional, so with stride={stride} a word would see those "
                "after it; leave `stride` out"
            )
        if stride > context + 1:
            raise InputError(f"LanguageModel: stride can be {context + 1} at most, the context + 1")
        return layers, context, stride

    def learn(self, stimuli: Sequence[Stimulus]) -> Self:
        network = self._network()
        layers, context, stride = self._settings(network)
        settled = replace(
            self,
            layer=layers if len(layers) > 1 else layers[0],
            context=context,
            stride=stride,
            revision=network.revision,
            digest=network.digest,
        )
        whole = replace(settled, components="all", projection=None)
        tables, count = [require_words(stimulus, self) for stimulus in stimuli], self.components
        if count is None and min(len(whole.columns()), sum(map(len, tables))) > _USUAL_COMPONENTS:
            count = _USUAL_COMPONENTS
        if count is None or count == "all":
            return whole
        work = Workspace(client=current_client())
        if work.client is not None:  # into the cache, side by side
            work.run("", _read_transcript, [(whole, table) for table in tables])
        projection = work.call(_principal_axes, map(whole.in_context, tables), count)
        return replace(settled, components=count, projection=projection)

    @property
    def _reduced(self) -> bool:
        return self.components not in (None, "all")

    def shares_scale(self, stimulus: Stimulus) -> bool:
        # Scaled one by one, the weakest components would count as much as the strongest.
        return self._reduced

    def _projection(self) -> NDArray[np.float32] | None:
        if self._reduced and self.projection is None:
            raise InputError(
                "a LanguageModel has no components until it is fitted; use the model's, or call "
                ".learn(transcripts)"
            )
        return np.asarray(self.projection) if self._reduced else None

    def moved_to(self, other: "LanguageModel") -> Self:
        """A copy that finds the same network where `other` does."""
        moved = replace(self, name=other.name, revision=other.revision)
        moved.content()
        return moved

    def content(self) -> str:
        return self._network().digest

    def columns(self) -> Columns:
        network = self._network()
        if (projection := self._projection()) is not None:
            return numbered_columns("component", projection.shape[1])
        units = [(k, unit) for k in self._settings(network)[0] for unit in range(network.widths[k])]
        names = [f"layer {layer} unit {unit}" for layer, unit in units]
        return Columns.of(name=names, layer=[layer for layer, _ in units])

    def embed(self, words: Words, *, device: str | Device = "auto") -> NDArray[np.float32]:
        distinct, which = np.unique(np.array(as_words(words), str), return_inverse=True)
        alone = replace(self, context=0, stride=1)
        return np.asarray(alone._states(distinct.tolist(), device))[which]

    def in_context(self, words: Words, *, device: str | Device = "auto") -> Matrix:
        return self._states(without_capitals(as_words(words)), device)

    def _states(self, words: list[str], device: str | Device) -> States:
        settings = self._settings(self._network())
        return States(self._network, words, settings, self._projection(), device)


def _read_transcript(space: LanguageModel, words: Words) -> None:
    space.in_context(words)[:1]


def _principal_axes(transcripts: Iterable[Matrix], count: int) -> NDArray[np.float32]:
    """A projection onto the leading eigenvectors of the units' correlations, and its offsets."""
    words, origin = 0, None
    total: Any = 0
    products: Any = 0
    for block in (block for states in transcripts for block in row_blocks(states)):
        origin = block.mean(axis=0) if origin is None else origin  # keeps float32 accurate
        block = block - origin
        words, total = words + len(block), total + block.sum(axis=0, dtype=np.float64)
        products += (block.T @ block).astype(np.float64)
    if origin is None or count > min(len(origin), words - 1):
        raise InputError(
            f"LanguageModel: {count} components are more than the layer's units or the {words:,} "
            "training words allow; ask for fewer"
        )
    covariance = products / words - np.outer(total, total) / words**2
    spread = np.sqrt(np.maximum(np.diag(covariance), 0))
    spread[spread <= 1e-6 * np.abs(origin)] = np.inf
    axes = np.linalg.eigh(covariance / np.outer(spread, spread))[1][:, : -count - 1 : -1]
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(count)]) / spread[:, None]
    return np.vstack([axes, -(origin + total / words) @ axes]).astype(np.float32)
