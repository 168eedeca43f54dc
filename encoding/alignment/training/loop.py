"""Training a network toward recorded neurons, after Dapello et al. (2023)."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.backend import Tensor, nn, release, torch, torch_device
from encoding.alignment.networks.layers import LayerReader, preset_layer
from encoding.alignment.networks.saving import network_hash, origin_of
from encoding.alignment.networks.seen import SeenImages
from encoding.alignment.training.base import BaseTask
from encoding.alignment.training.data import Population, checked_recordings
from encoding.alignment.training.losses import Losses
from encoding.alignment.training.settings import Training
from encoding.alignment.training.state import Checkpoint, holds
from encoding.alignment.training.validation import Validation, hold_out
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.storage.files import PathLike
from streams.storage.fingerprints import fingerprint

_MOMENTUM = 0.9
_LOG = logging.getLogger("calcarine")


def align_network(
    network: nn.Module,
    layer: str,
    recordings: Sequence[Any],
    steps: int | None = None,
    *,
    preset: str | None = None,
    base: Any = None,
    device: str = "auto",
    workers: int = 0,
    checkpoint: PathLike | bool | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> nn.Module:
    """A copy of `network` whose `layer` has been trained to resemble recorded neurons.

    Each step takes one batch from one recording, and one for the base task, and descends

        log(1 - CKA(layer, responses)) + cross-entropy of the recording's labels + base loss

    A tenth of the images are held out, and the step at which their CKA is highest is kept.

    Parameters
    ----------
    network : torch module
        It takes RGB NCHW images from 0 to 1, as those from `load_network` do, and is not changed.
    layer : str
        Such as "stages.2", or "IT@0" for a time step.
    recordings : list of (images, responses), (images, responses, labels) or Run
        uint8 (images, rows, columns[, 3]), and (images, units). Each has images and units of its
        own. Labels add a logit for each class after the network's own, in sorted order.
    steps : int
        By default 300, or the preset's.
    preset : "paper", optional
        The paper's settings, under any that you give.
    base : optional
        What the network must stay good at: (images, classes), a folder with a subfolder for each
        class, or a torch Dataset of (image, class). Given images alone, or by default on the
        recordings' images, it learns to keep the starting network's outputs.
    device : str
        "auto", "cpu", "cuda", or a card such as "cuda:1".
    workers : int
        Processes that read a folder or a Dataset.
    checkpoint : folder or bool
        Where to keep the state each minute, so that a killed run carries on exactly. By default
        in the cache until it is done. A folder that you name is yours to delete.
    progress : callable
        Called with a stage's name, the steps done and the steps in all.
    **settings
        Such as `learning_rate`, `frozen`, `neural_ratio`, `validation`, `control` and `seed`.
        docs/alignment.md lists them.

    Returns
    -------
    The copy, in evaluation mode and on the device that `network` is on. Its `alignment` is a
    dict of the layer, the settings, the added classes, each step's losses, and the `validation`.
    It also has a hash of each image, by which later scores on those images are refused.
    """
    training = Training.of(preset, settings if steps is None else {**settings, "steps": steps})
    where = torch_device(device)
    LayerReader(network, [layer, training.frozen or layer])  # a wrong name fails before any reading
    layer = preset_layer(network, layer, preset)
    checked = checked_recordings(recordings, training)
    task = BaseTask(base, checked, training)
    distils = bool(training.base_weight) and not task.classifies
    start = network_hash(network)
    contents = [each.fingerprint() for each in checked], task.fingerprint()
    older = replace(training, validation=0.0)
    key, older_key = (
        fingerprint(start, repr(network), layer, each.as_key(), contents)
        for each in (training, older)
    )
    # The first release did not validate, and what it began ends as it would have.
    if "validation" not in settings and holds(checkpoint, older_key):
        training, key = older, older_key
    trained, held = hold_out(checked, training)
    with (
        torch.random.fork_rng(devices=[where] if where.type == "cuda" else []),
        torch.enable_grad(),
    ):
        _seed(training.seed, where)
        losses = Losses(
            network, layer, trained, training, where, distils, _classes(checked, training)
        )
        task.check(losses.outputs)
        validation = Validation(held, losses)
        history = _train(validation, task, workers, checkpoint, key, progress)
        validation.keep_best()
    if training.steps and not validation.best_step:
        _LOG.warning(
            "No step raised the CKA of the held-out images, so the starting weights are kept. Try "
            "a lower learning_rate, or validation=0 to keep the last step."
        )
    tuned = losses.network.eval().to(next(network.parameters()).device)
    tuned.zero_grad()
    release(where)
    seen = SeenImages(network)  # from any earlier alignment
    for each in checked:
        seen.remember(each.images, each.rows)
    for new, old in zip(tuned.parameters(), network.parameters(), strict=True):
        new.requires_grad_(old.requires_grad)
    vars(tuned).pop("origin", None)
    vars(tuned)["alignment"] = {
        "start": {"name": origin_of(network), "hash": start},
        "layer": layer,
        "rows": max(each.images.shape[1] for each in checked),
        "recordings": [list(each.responses.shape) for each in checked],
        "classes": losses.classes.tolist() if losses.head is None else [],
        "settings": asdict(training),
        "history": history,
        "validation": validation.as_record(),
        "seen": seen.as_record(),
    }
    return tuned


def _classes(recordings: Sequence[Population], training: Training) -> NDArray[Any]:
    labelled = [each.labels for each in recordings if each.labels is not None]
    return np.unique(np.concatenate(labelled)) if labelled and training.label_loss else np.array([])


def _train(
    validation: Validation,
    task: BaseTask,
    workers: int,
    place: PathLike | bool | None,
    key: str,
    progress: Progress | None,
) -> list[dict[str, float]]:
    losses = validation.losses
    training, device = task.training, losses.device
    on_gpu = device.type == "cuda"
    mixed = on_gpu if training.mixed_precision is None else training.mixed_precision
    # Half precision has so little range that its losses must be scaled; bfloat16's need not be.
    half = on_gpu and not _has_bfloat16(device)
    precision = torch.autocast(device.type, torch.float16 if half else torch.bfloat16, mixed)
    scaler = torch.amp.GradScaler(device.type, enabled=mixed and half)
    optimiser = _optimiser([each for each in losses.parameters() if each.requires_grad], training)
    checkpoint = Checkpoint(place, key, validation, optimiser, scaler)
    history = checkpoint.restore()
    batches = task.batches(len(history), device, workers)

    def descend(step: int, terms: Iterable[tuple[str, Tensor, float]]) -> dict[str, float]:
        found = list(terms)
        for name, _, figure in found:
            if not math.isfinite(figure):
                raise InputError(
                    f"step {step + 1}: the {name} loss is {figure}; the layer is the same for "
                    "every image or training has diverged, so try a lower learning_rate"
                )
        if found:
            torch.autograd.backward([scaler.scale(loss) for _, loss, _ in found])
        return {name: figure for name, _, figure in found}

    validation.check_if_due(len(history))
    for step in range(len(history), training.steps):
        if progress:
            progress("Aligning", step, training.steps)
        batch = next(batches) if training.base_weight else None
        _seed(hash((training.seed, step)) % 2**63, device)  # for dropout
        optimiser.zero_grad()
        # One batch's activations are freed before the other's are made.
        figures = descend(step, losses.recorded(step, precision))
        figures |= descend(step, losses.base(batch, precision) if batch else [])
        if figures:
            optimiser.param_groups[0]["lr"] = training.rate_at(step)
            if training.clip:
                scaler.unscale_(optimiser)
                nn.utils.clip_grad_norm_(losses.parameters(), training.clip)
            scaler.step(optimiser)
            scaler.update()
        history.append(figures)
        validation.check_if_due(len(history))
        checkpoint.save_if_due(history)
    checkpoint.finish(history)
    if progress:
        progress("Aligning", training.steps, training.steps)
    return history


def _has_bfloat16(card: "torch.device") -> bool:
    with torch.cuda.device(card):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def _seed(seed: int, device: "torch.device") -> None:
    """torch.manual_seed would also reseed the other GPUs, whose states are not put back."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def _optimiser(weights: list[nn.Parameter], training: Training) -> "torch.optim.Optimizer":
    rate, decay = training.learning_rate, training.weight_decay
    if training.optimiser == "sgd":
        return torch.optim.SGD(weights, rate, _MOMENTUM, weight_decay=decay, nesterov=True)
    # On a GPU the fused form refuses a gradient whose strides are not its weight's, which has been
    # reported of 1 x 1 convolutions. torch's default there has no such condition.
    return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=weights[0].is_cpu or None)
