"""Vision models from Hugging Face, as modules that take images from 0 to 1."""

import inspect
from contextlib import suppress
from typing import Any

from encoding.alignment.networks.backend import IMAGENET_MEAN, IMAGENET_STD, Normalise, Tensor, nn
from encoding.alignment.networks.hub.loading import PURPOSE, checked_folder, load_model, quietly
from streams.errors import InputError, import_extra


class HubNetwork(nn.Module):
    """A `transformers` model with its normalisation. It returns logits, or else an embedding.

    Images are not resized: a transformer's position embeddings are interpolated to fit them.
    """

    def __init__(self, model: Any, mean: Any = IMAGENET_MEAN, std: Any = IMAGENET_STD) -> None:
        super().__init__()
        self.normalise, self.model = Normalise(mean, std), model
        any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if any_size else {}

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(pixel_values=self.normalise(images), **self._options)
        kinds = ("logits", "image_embeds", "pooler_output", "last_hidden_state")
        output: Tensor = next((outputs[kind] for kind in kinds if kind in outputs), outputs[0])
        return output.flatten(1)

    def name_new_classes(self, classes: list[Any]) -> None:
        """Tell the configuration of logits added to the head, so that the model opens again."""
        config = self.model.config
        names = [*config.id2label.values(), *map(str, classes)]
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}

    def settings(self) -> str:
        return str(self.model.config.to_json_string())

    def save(self, folder: Any) -> None:
        with quietly():
            self.model.save_pretrained(folder)


def open_hub_network(name: str, normalisation: tuple[Any, Any] | None = None) -> HubNetwork:
    """A model by its name on the hub or its folder. Code that comes with it is never run."""
    transformers = import_extra("transformers", "torch", PURPOSE)
    try:
        with quietly():
            checked_folder(name)
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            kind = getattr(transformers, (config.architectures or [""])[0], None)
            if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
                kind = transformers.MODEL_MAPPING[type(config)]
            model, unfilled = load_model(kind, name)
    except Exception as error:  # the hub, the loader and safetensors each have their own
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"cannot open the network {name!r}: {cause} It must be a saved network, or a Hugging "
            "Face name or folder with safetensors weights; check the name, and the connection"
        ) from error
    if missing := [key for key in unfilled if "num_batches" not in key]:
        raise InputError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    if hasattr(config, "vision_config") or config.is_encoder_decoder:
        tower = getattr(model, "vision_model", None) or getattr(model, "encoder", model)
        model = tower if isinstance(tower, transformers.PreTrainedModel) else model
    if model.main_input_name != "pixel_values":
        raise InputError(f"{name} is a {type(model).__name__}, which does not take images alone")
    return HubNetwork(model, *(normalisation or _normalisation(name))).eval()


def _normalisation(name: str) -> tuple[Any, Any]:
    """From the model's preprocessor's settings. Its class would need torchvision."""
    reader = import_extra(
        "transformers.image_processing_base", "torch", PURPOSE
    ).ImageProcessingMixin
    settings = {}
    with suppress(OSError), quietly():
        settings = reader.get_image_processor_dict(name)[0]
    if not settings.get("do_normalize", True):
        return 0.0, 1.0
    if "image_mean" not in settings or "image_std" not in settings:
        raise InputError(
            f"{name} does not say how to normalise images; put a preprocessor_config.json with "
            "image_mean and image_std in its folder"
        )
    return settings["image_mean"], settings["image_std"]
