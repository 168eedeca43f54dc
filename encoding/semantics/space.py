"""SemanticSpace: the principal components of well-predicted channels' weights."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import NDArray

from encoding.features.words.space import as_words
from encoding.lags import Lags
from encoding.model import Model
from encoding.results import Quantities, Quantity, Result, titled
from encoding.semantics.features import SharedFeatures
from encoding.semantics.fitted import SemanticFit, places_of
from encoding.semantics.group import Models, SubjectGroup, by_subject
from encoding.semantics.items import Transcripts, item_names
from encoding.semantics.maps import ComponentMaps, component_names
from encoding.semantics.significance import ComponentTest
from encoding.semantics.subjects import Subject
from streams.compute.devices import Device, resolve_device
from streams.errors import InputError, check_count
from streams.matrices import Values
from streams.storage.archive import load_archive, save_archive
from streams.storage.files import PathLike

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT = ("calcarine semantic space", 1)


class SemanticSpace(Result):
    """The axes along which channels' tuning varies most, in one subject or a group.

    Each channel's weights are brought to unit length and averaged over the lags, and count in
    proportion to its cross-validated R². Subjects count alike. No test data are used.

    Parameters
    ----------
    models : a ridge Model, a list of them, or a mapping of them by subject
    space : str
        Which feature space, if the models have several.
    n_components : int
        At most this many are kept.
    n_channels, min_r2
        Each subject gives at most its `n_channels` best, of those whose R² exceeds `min_r2`.
    channels
        A mask or indices to choose among, or a mapping of them by subject.
    lags : Lags
        Average only over these.
    words
        For word features, the words, transcripts or text files to describe the axes with. By
        default the first 10,000 of the vocabulary; a language model has no default.
    sharpen : bool
        Place words and categories by each component's own regression on the stimulus, and not by
        the weights, which ridge has shrunk for the noise of single channels. Not done with `lags`.
    runs
        The training runs, or a mapping of them by subject, for models that did not keep them.
    """

    quantities: ClassVar[Quantities] = {
        **titled(component="component", end="end", rank="rank", name="name"),
        "value": Quantity("place", "SD"),
    }

    def __init__(
        self,
        models: Models,
        space: str | None = None,
        *,
        n_components: int = 10,
        n_channels: int | None = 10_000,
        min_r2: float = 0.0,
        channels: Any = None,
        lags: Lags | None = None,
        words: Transcripts | None = None,
        sharpen: bool = True,
        runs: Any = None,
        device: str | Device = "auto",
        memory: str | float | None = None,
    ) -> None:
        check_count("n_components", n_components, 1)
        check_count("n_channels", 1 if n_channels is None else n_channels, 1)
        if not 0 <= min_r2 < 1:
            raise InputError(f"min_r2 must be at least 0 and below 1, not {min_r2!r}")
        subjects = [
            Subject.of(name, each, space, lags) for name, each in by_subject(models).items()
        ]
        features = SharedFeatures.of(subjects)
        items = item_names(features, words)
        group = SubjectGroup.of(
            subjects, features, n_channels, min_r2, channels, runs, device, memory
        )
        self._fitted = SemanticFit.of(group, items, n_components, sharpen, space, lags, min_r2)
        self._group: SubjectGroup | None = group

    def __repr__(self) -> str:
        fitted, count = self._fitted, len(self.subjects)
        channels = sum(map(len, fitted.chosen.values()))
        return (
            f"SemanticSpace({self.n_components} components of {len(fitted.features):,} features, "
            f"{self.explained.sum():.0%} of the variance; {channels:,} channels of {count} "
            f"subject{'s' * (count > 1)})"
        )

    @property
    def n_components(self) -> int:
        return len(self._fitted.variance)

    @property
    def subjects(self) -> list[str]:
        return list(self._fitted.chosen)

    @property
    def chosen(self) -> dict[str, NDArray[np.intp]]:
        """The channels that each subject gave."""
        return dict(self._fitted.chosen)

    @property
    def explained(self) -> Values:
        """Each component's share of the variance of the channels that it was found in."""
        return self._fitted.variance / self._fitted.total

    @property
    def features(self) -> "pd.DataFrame":
        """A row for each column of `components`. `shared` says whether every subject has it."""
        table = self._fitted.features.columns.table.rename_axis("feature")
        return table.assign(shared=np.isin(table.index, self._fitted.common))

    @property
    def components(self) -> Values:
        """(components, features), as weights for features in their own units."""
        return self._fitted.axes.T / self._fitted.features.scale

    @property
    def tuning(self) -> Values:
        """(components, features): the weights that place words and categories."""
        return self._fitted.tuning.T.copy()

    @property
    def sharpened(self) -> bool:
        """Whether `tuning` was fitted again. If not, it is `components`."""
        return self._fitted.sharpened

    @property
    def items(self) -> "pd.DataFrame":
        """Where the space's words, categories or features lie, in standard deviations of them."""
        return self._table(self._fitted.items, self._fitted.places)

    @overload
    def project(self, what: Model, *, channels: Any = ..., device: Any = ...) -> ComponentMaps: ...
    @overload
    def project(self, what: str | Iterable[str], *, wordnet: Any = ...) -> "pd.DataFrame": ...
    def project(
        self,
        what: Any,
        *,
        channels: Any = None,
        device: Any = "auto",
        wordnet: PathLike | None = None,
    ) -> Any:
        """Place words or categories, as `items` does, or the channels of any subject's model.

        A category that no subject saw lies where its hypernyms put it, in the models' WordNet;
        `wordnet` names its folder if that has moved. Of a model, the channels above the space's
        `min_r2` are placed, unless `channels` picks others.
        """
        if isinstance(what, Model):
            return self._fitted.maps(what, channels, resolve_device(device))
        names, features = [what] if isinstance(what, str) else as_words(what), self._fitted.features
        features = replace(features, wordnet=str(wordnet)) if wordnet else features
        return self._table(names, places_of(names, features, self._fitted.tuning))

    def ends(self, n: int = 10) -> "pd.DataFrame":
        """The `n` words or categories at each end of each component, the most extreme first."""
        import pandas as pd

        check_count("n", n, 1)
        items, rows = self.items, []
        for number, (_, values) in enumerate(items.items(), 1):
            for end, sign in (("high", 1), ("low", -1)):
                order = np.argsort(-sign * values.to_numpy(), kind="stable")
                for rank, at in enumerate(order[: min(n, max(1, len(order) // 2))], 1):
                    rows.append((number, end, rank, items.index[at], values.iloc[at]))
        return pd.DataFrame(rows, columns=["component", "end", "rank", "name", "value"])

    @property
    def table(self) -> "pd.DataFrame":
        """The `ends` of the components."""
        return self.ends()

    def plot(self) -> "Figure":
        """The `graph` of the first components."""
        return self.graph()

    def test(
        self, *, n_bootstraps: int = 2000, level: float = 0.05, seed: int = 0
    ) -> ComponentTest:
        """Which components explain held-out weights better than any axis of the stimulus does.

        Each subject is left out in turn. A single subject is fitted again on four stretches of its
        data, and each is left out with half of the channels.
        `level` is the chance of calling any component significant when none is.
        """
        check_count("n_bootstraps", n_bootstraps, 1)
        check_count("seed", seed, 0)
        if not 0 < level < 1 or self.n_components / (n_bootstraps + 1) > level:
            raise InputError(
                f"level must lie between 0 and 1, and {n_bootstraps} bootstraps of "
                f"{self.n_components} components cannot reach {level!r}; raise one of them"
            )
        if self._group is None:
            raise InputError(
                "a saved space does not keep its models' weights; to test it, build it again from "
                "the models"
            )
        common = self._fitted.common
        return self._group.test(common, self.n_components, n_bootstraps, level, seed)

    def graph(self, components: Sequence[int] | None = None, *, labels: int = 120) -> "Figure":
        """The taxonomy in the colours of up to three components, which are numbered from 1.

        Features with no taxonomy are drawn where the first two of `components` put them.
        """
        from encoding.semantics.figures import draw_graph

        check_count("labels", labels, 0)
        shown = self.items[component_names(colour_numbers(components, self.n_components))]
        return draw_graph(shown, self._fitted.features.taxonomy, labels)

    def flatmap(
        self,
        subject: Model | ComponentMaps | str | None = None,
        components: Sequence[int] | None = None,
        **options: Any,
    ) -> "Figure":
        """A subject's cortex in the colours of `graph`. The `options` are `flatmap`'s."""
        from encoding.semantics.figures import draw_flatmap

        numbers = colour_numbers(components, self.n_components)
        if subject is None or isinstance(subject, str):
            models = {s.name: s.model for s in self._group.subjects} if self._group else {}
            name = next(iter(models)) if subject is None and len(models) == 1 else subject
            if name not in models:
                known = f", or name one of {list(models)}" if models else ""
                raise InputError(f"pass a model to draw{known}")
            subject = models[name]
        maps = self.project(subject) if isinstance(subject, Model) else subject
        if not isinstance(maps, ComponentMaps) or len(maps.values) != self.n_components:
            raise InputError(
                "flatmap takes a subject's name, a model or its maps in this space, and then the "
                f"components, as flatmap(model, [2, 3, 4]); not {subject!r}"
            )
        shown = self.items[component_names(numbers)] if self._fitted.items else None
        return draw_flatmap(maps, numbers, shown, options)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a Zarr folder of JSON and arrays, whole or not at all. The models stay out."""
        save_archive(path, self._fitted, *FORMAT, overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Open a space that `save` wrote. No code from it is run."""
        space = cls.__new__(cls)
        space._fitted, space._group = load_archive(path, *FORMAT), None
        return space

    def _table(self, names: list[str], places: Values) -> "pd.DataFrame":
        import pandas as pd

        own = self._fitted.places
        if not len(own):
            raise InputError(
                "a language model has no list of words to describe the axes with; build the space "
                "with words=, such as the training transcripts"
            )
        spread = own.std(axis=0)
        standard = (places - own.mean(axis=0)) / np.where(spread > 0, spread, 1)
        columns = component_names(range(1, self.n_components + 1))
        return pd.DataFrame(standard, pd.Index(names, name="name"), columns)


def colour_numbers(components: Sequence[int] | None, count: int) -> list[int]:
    """Which of `count` components are red, green and blue. By default the first three."""
    known = range(1, count + 1)
    numbers = list(known[:3]) if components is None else np.atleast_1d(components).tolist()
    if not 0 < len(set(numbers)) == len(numbers) <= 3 or any(n not in known for n in numbers):
        raise InputError(
            f"colours come from up to three different components, numbered 1 to {count}, not "
            f"{components!r}"
        )
    return [int(number) for number in numbers]
