"""Models of timm and torchvision. Each library is imported only when it is asked for."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shiftbench.errors import InputError, unknown_name
from shiftbench.models.anatomy import head_layers
from shiftbench.models.architecture import Architecture, Preprocessing
from shiftbench.models.heads import PooledLinear
from shiftbench.models.labels import imagenet_labels
from shiftbench.models.normalize import normalized
from shiftbench.models.weights import one_line


class TimmModel(Architecture):
    """`NAME` or `NAME.TAG`."""

    pretrained = True

    def __init__(self, name: str) -> None:
        import timm
        from timm.data import infer_imagenet_subset
        from timm.models import get_pretrained_cfg

        known = {*timm.list_models(), *timm.list_models(include_tags=True)}
        if name not in known or (config := get_pretrained_cfg(name)) is None:
            raise unknown_name("timm model", name, known)
        self._name, self._config = name, config
        channels, height, width = config.input_size
        self.preprocessing = Preprocessing(
            size=height,
            resize=int(height / config.crop_pct),
            interpolation=config.interpolation,
            fixed_size=config.fixed_input_size and height == width,
            channels=channels,
        )
        subset = infer_imagenet_subset({"num_classes": config.num_classes})
        # Some self-supervised models have 1,000 outputs too. Only the tag tells them apart.
        if subset and re.search(r"in\d+k", config.tag or ""):
            self.labels = imagenet_labels(subset)

    def build(self, classes: int, channels: int, pretrained: bool) -> nn.Module:
        import timm

        if not pretrained:
            model = timm.create_model(self._name, num_classes=classes)
        elif not self._config.has_weights:
            raise InputError(f"timm has no weights for {self._name}. Set pretrained = false.")
        else:
            with _fetching(f"timm:{self._name}"):
                model = timm.create_model(
                    self._name,
                    pretrained=True,
                    pretrained_cfg_overlay=self._downloaded(),
                    num_classes=self._config.num_classes or classes,
                )
        return normalized(model, self._config.mean, self._config.std)

    def simplify_head(self, model: nn.Module) -> None:
        for name, layer in head_layers(model).items():
            if isinstance(layer, nn.Conv2d):
                model.set_submodule(name, PooledLinear(layer))

    def _downloaded(self) -> dict[str, Any]:
        """Points timm at a file that it has fetched before, or it would ask the hub again."""
        from huggingface_hub import try_to_load_from_cache

        config = self._config
        if not config.hf_hub_id or config.hf_hub_filename:
            return {}
        file = try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        return {"file": file, "custom_load": False} if isinstance(file, str) else {}


class TorchvisionModel(Architecture):
    """`NAME` or `NAME@WEIGHTS`."""

    pretrained = True

    def __init__(self, name: str) -> None:
        from torchvision import models

        self._name, _, version = name.partition("@")
        if self._name not in (known := models.list_models(module=models)):
            raise unknown_name("torchvision model", self._name, known)
        published = models.get_model_weights(self._name).__members__
        # Weights without categories have no head, and torchvision cannot build a model from them.
        versions = {
            key: weights for key, weights in published.items() if weights.meta["categories"]
        }
        if (version := version or "DEFAULT") not in versions:
            raise unknown_name(f"weights of {self._name}", version, versions)
        self._weights = versions[version]
        self._transform = self._weights.transforms()
        size = self._transform.crop_size[0]
        self.preprocessing = Preprocessing(
            size=size,
            resize=self._transform.resize_size[0],
            interpolation=self._transform.interpolation.value,
            fixed_size=min(self._weights.meta["min_size"]) >= size,
        )
        if self._weights.name.startswith("IMAGENET1K"):
            self.labels = imagenet_labels()

    def state_dict(self) -> dict[str, Tensor]:
        with _fetching(f"torchvision:{self._name}"):
            return self._weights.get_state_dict(check_hash=True, weights_only=True)

    def build(self, classes: int, channels: int, pretrained: bool) -> nn.Module:
        from torchvision.models import get_model

        if pretrained:
            # torchvision would unpickle anything, so first prove that the file is only tensors.
            self.state_dict()
            model = get_model(self._name, weights=self._weights)
        else:
            model = get_model(self._name, weights=None, num_classes=classes)
        return normalized(model, self._transform.mean, self._transform.std)

    def simplify_head(self, model: nn.Module) -> None:
        """Inception and GoogLeNet would answer with a tuple in train mode."""
        inner: Any = model.model
        if getattr(inner, "aux_logits", False):
            inner.aux_logits = False
            for name in {"AuxLogits", "aux1", "aux2"} & dict(inner.named_children()).keys():
                setattr(inner, name, None)


HUBS: dict[str, Callable[[str], Architecture]] = {
    "timm": TimmModel,
    "torchvision": TorchvisionModel,
}


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    # The clients' errors for a lost connection, a refusal and a bad file share no other base.
    except Exception as error:
        raise InputError(f"Cannot get the weights of {name}: {one_line(error)}") from None
