"""Align at several neural loss ratios and seeds, and evaluate each network alike."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pandas as pd

from encoding.alignment.evaluation.image_sets import (
    ImageSet,
    as_image_sets,
    images_in_common,
    resized_set,
)
from encoding.alignment.evaluation.measures import COLUMNS, Evaluation, evaluate_network, save_table
from encoding.alignment.evaluation.pgd import PAPER_ATTACK, PGD, as_attacks
from encoding.alignment.evaluation.probe import BRAIN_SCORE_C
from encoding.alignment.evaluation.sweep.points import NETWORK, sweep_points
from encoding.alignment.networks.backend import nn
from encoding.alignment.networks.labels import as_texts
from encoding.alignment.networks.layers import LayerReader, preset_layer
from encoding.alignment.networks.saving import network_hash, save_network
from encoding.alignment.networks.seen import require_unseen
from encoding.alignment.similarity.scales import Scale
from encoding.alignment.training.base import BaseTask
from encoding.alignment.training.data import Population, checked_recordings
from encoding.alignment.training.loop import align_network
from encoding.alignment.training.settings import Training
from encoding.results import Quantities, Result, titled
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.storage.files import PathLike, atomic
from streams.storage.fingerprints import fingerprint

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAPER_RATIOS = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_KEY_FILE = "sweep.json"


@dataclass(frozen=True, eq=False)
class Sweep(Result):
    """`table` has the rows of each network's `Evaluation`, after its `condition` ("base",
    "aligned", "shuffled" or "random"), `ratio` and `seed`."""

    table: pd.DataFrame

    quantities: ClassVar[Quantities] = {
        **titled(condition="condition", ratio="ratio", seed="seed"),
        **Evaluation.quantities,
    }

    def plot(self, by: Literal["image_set", "animal", "categories"] | None = None) -> "Figure":
        """Each measure against neural similarity: a point a network, and a row of panels for each
        value of `by`. What is not split is averaged."""
        from encoding.alignment.evaluation.figures import draw_sweep

        return draw_sweep(sweep_points(self.table, by))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `table` as .csv or .tsv."""
        save_table(self.table, path, overwrite)

    def __repr__(self) -> str:
        whole = self.table[self.table["categories"] == "all"]
        if whole["attack"].nunique() > 2:  # several, beside the blank of the other measures
            whole = whole.assign(
                measure=whole["attack"].where(whole["attack"] != "", whole["measure"])
            )
        groups = whole.groupby(["condition", "ratio", "measure"], sort=False, dropna=False)
        means = groups["value"].mean(skipna=False).unstack("measure")
        return str(means.to_string(float_format="{:.3f}".format))


def sweep_alignment(
    network: nn.Module,
    layer: str,
    recordings: Sequence[Any],
    image_sets: ImageSet | Sequence[ImageSet],
    folder: PathLike,
    *,
    ratios: Iterable[float] = PAPER_RATIOS,
    seeds: Iterable[int] | int = 5,
    controls: Iterable[Literal["shuffled", "random"]] = ("shuffled",),
    attacks: PGD | Iterable[PGD] = PAPER_ATTACK,
    aligned_categories: Iterable[Any] | None = None,
    probe_layer: str | None = None,
    C: float = BRAIN_SCORE_C,
    debiased_scores: bool = True,
    scored_responses: Scale | None = None,
    batch_size: int | None = None,
    shared_images: bool = False,
    keep_networks: bool = False,
    preset: str | None = None,
    base: Any = None,
    device: str = "auto",
    workers: int = 0,
    progress: Progress | None = None,
    **settings: Any,
) -> Sweep:
    """Evaluate `network`, and a copy aligned at each ratio and seed.

    Test images are scaled to the height that training uses. Arguments not described here are
    those of `align_network` and `evaluate_network`.

    Parameters
    ----------
    folder
        Each network's results are written here as they come. Called again, the sweep does only
        what is missing, so it can be resumed or given more ratios and seeds.
    seeds
        The seeds, or how many.
    controls
        Also trained for each seed, at the largest ratio.
    aligned_categories
        By default, the labels of `recordings`, if test images have any of them.
    debiased_scores
        `debiased` of `evaluate_network`. `debiased` itself is that of training.
    scored_responses
        `responses` of `evaluate_network`. By default the scale that training has.
    shared_images
        Allow test images that are also trained on.
    keep_networks
        Also save each aligned network in `folder`.
    """
    for name, plural in (("neural_ratio", "ratios"), ("seed", "seeds"), ("control", "controls")):
        if name in settings:
            raise InputError(f"a sweep sets {name} itself; give {plural}=")
    cells = _cells(ratios, seeds, controls)
    for cell in cells:
        Training.of(preset, settings | cell)
    training = Training.of(preset, settings)
    LayerReader(network, layer)
    layer = preset_layer(network, layer, preset)
    # Balanced responses round differently on another machine, which could then not resume.
    checked = checked_recordings(recordings, replace(training, responses="raw"))
    sets = as_image_sets(image_sets)
    if not shared_images:
        _refuse_images_in_common(network, sets, checked)
    sets = [
        resized_set(each, training.size or max(r.images.shape[1] for r in checked)) for each in sets
    ]
    if aligned_categories is None:
        aligned_categories = _trained_categories(checked, sets)
    elif not isinstance(aligned_categories, str):
        aligned_categories = sorted(set(as_texts(aligned_categories).tolist()))
    scoring: dict[str, Any] = {"aligned_categories": aligned_categories, "C": C}
    scoring |= {"probe_layer": probe_layer, "debiased": debiased_scores}
    attacks = as_attacks(attacks)
    testing: dict[str, Any] = {"attacks": attacks, "shared_images": True}
    testing |= {"device": device, "batch_size": batch_size}
    start = [network_hash(network), repr(network), layer]
    data = [each.fingerprint() for each in checked] + [each.fingerprint() for each in sets]
    task = BaseTask(base, checked, training).fingerprint()

    def key_of(given: dict[str, Any], scale: Scale) -> str:
        scored = scoring if scale == "raw" else scoring | {"responses": scale}
        trained = [*start, Training.of(preset, given).as_key()]
        return fingerprint(trained, [scored, list(map(asdict, attacks))], data, task)

    place, scale = Path(folder).expanduser().absolute(), scored_responses or training.responses
    # The first release did not validate, and scored raw responses. Its sweeps carry on so.
    older = {"validation": 0.0} | settings, scored_responses or "raw"
    if (place / _KEY_FILE).exists() and _read(place / _KEY_FILE) == {"key": key_of(*older)}:
        settings, scale = older
    key, testing["responses"] = key_of(settings, scale), scale
    _check_folder(place, key)
    tables = []
    for done, cell in enumerate([{}, *cells]):
        if progress:
            progress("Sweeping", done, 1 + len(cells))
        condition = (cell["control"] or "aligned") if cell else "base"
        name = f"{condition}_ratio-{cell['neural_ratio']}_seed-{cell['seed']}" if cell else "base"
        file, kept = place / f"{name}.json", place / name
        unsaved = keep_networks and bool(cell) and not kept.exists()
        if unsaved or not file.exists():
            tuned = network
            if cell:
                options: dict[str, Any] = {"device": device, "workers": workers, "base": base}
                options |= {"preset": preset, "progress": progress, **settings, **cell}
                tuned = align_network(network, layer, recordings, **options)
            found = evaluate_network(tuned, layer, sets, **scoring, **testing)
            # Claimed only now, so that a mistake in the arguments leaves the folder free.
            _check_folder(place, key)
            _write(place / _KEY_FILE, {"key": key})
            if unsaved:
                save_network(tuned, kept)
            _write(file, found.table.to_dict("list"))
        labels = (condition, cell.get("neural_ratio", float("nan")), cell.get("seed"))
        tables.append(pd.DataFrame(_read(file)).assign(**dict(zip(NETWORK, labels, strict=True))))
    if progress:
        progress("Sweeping", len(tables), len(tables))
    table = pd.concat(tables, ignore_index=True)[[*NETWORK, *COLUMNS]]
    return Sweep(table.astype({"seed": "Int64"}))


def _cells(ratios: Any, seeds: Any, controls: Any) -> list[dict[str, Any]]:
    """The settings that differ between networks, one whole seed after another."""
    try:
        ratios = list(
            dict.fromkeys(map(float, ratios if isinstance(ratios, Iterable) else [ratios]))
        )
        seeds = list(dict.fromkeys(seeds if isinstance(seeds, Iterable) else range(seeds)))
    except (TypeError, ValueError):
        raise InputError(
            f"ratios are numbers from 0 to 1, and seeds whole numbers, not {ratios!r} and {seeds!r}"
        ) from None
    if not ratios or not seeds:
        raise InputError("a sweep needs at least one ratio and one seed; seeds=3 means three")
    controls = dict.fromkeys([controls] if isinstance(controls, str) else controls or ())
    conditions = [(ratio, None) for ratio in ratios] + [(max(ratios), each) for each in controls]
    return [
        {"neural_ratio": ratio, "seed": seed, "control": control}
        for seed in seeds
        for ratio, control in conditions
    ]


def _refuse_images_in_common(
    network: nn.Module, sets: list[ImageSet], recordings: list[Population]
) -> None:
    """Before any training, and not when the first aligned network is evaluated."""
    for each in sets:
        require_unseen(network, each.images, f"the set {each.name!r}")
        for index, recording in enumerate(recordings):
            if shared := images_in_common(each, recording.images[recording.rows]):
                raise InputError(
                    f"{each} shares {len(shared)} images with recording {index}, such as number "
                    f"{shared[0]}, which would flatter alignment; take them out of one, or pass "
                    "shared_images=True"
                )


def _trained_categories(recordings: list[Population], sets: list[ImageSet]) -> list[str] | None:
    def names(labelled: Iterable[Any]) -> set[str]:
        given = (each.labels for each in labelled if each.labels is not None)
        return {name for labels in given for name in as_texts(labels).tolist()}

    trained, tested = names(recordings), names(sets)
    return sorted(trained) if trained & tested and tested - trained else None


def _check_folder(folder: Path, key: str) -> None:
    if (folder / _KEY_FILE).exists():
        if _read(folder / _KEY_FILE) != {"key": key}:
            raise InputError(
                f"{folder} holds a sweep of another network, other data or other settings; name "
                "another folder"
            )
    elif folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise FileExistsError(f"{folder} exists and is not a sweep's folder; name a new one")


def _write(file: Path, content: Any) -> None:
    with atomic(file, overwrite=True) as draft:
        draft.write_text(json.dumps(content), encoding="utf-8")


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        remedy = "name another folder" if file.name == _KEY_FILE else "delete it to make it again"
        raise InputError(f"{file} is damaged; {remedy}") from None
