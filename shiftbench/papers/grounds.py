"""The images and source model of a transfer task, on digits or on photographs."""

from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from shiftbench.agents.factory import own_checkpoint
from shiftbench.agents.spec import parse_agents
from shiftbench.corruptions import corrupt
from shiftbench.data import Dataset, ImageSet, open_dataset
from shiftbench.data.cache import cached_images
from shiftbench.data.images import Framing
from shiftbench.fingerprint import fingerprint
from shiftbench.models.checkpoints import Checkpoint
from shiftbench.models.digit_nets import dtn, lenet
from shiftbench.models.training import Training, train_classifier
from shiftbench.papers.experiment import Lab, joined
from shiftbench.papers.label_splits import SPLITS, SplitName, published_order
from shiftbench.papers.photo_network import Backbone
from shiftbench.settings import Settings

HELD_OUT = "held-out"
"""A target that is a fifth of the source domain, corrupted if written as `held-out+fog`."""
TUNING_DIGITS = "uci"
USPS_AUGMENTATION = {"shift": 4 / 28, "fill": "black", "rotate": 10}


class Images(NamedTuple):
    """Labels are logit indices. Every unknown class has the label `classes`."""

    source: ImageSet
    unlabelled: ImageSet
    scored: ImageSet
    classes: int


def capped(epochs: int, images: int, most_images: int | None) -> int:
    """The epochs that show about `most_images` at most."""
    return epochs if most_images is None else max(1, min(epochs, round(most_images / images)))


@lru_cache(maxsize=8)
def _dataset(lab: Lab, **options: Any) -> Dataset:
    return open_dataset(options, lab.root, Path())


class Digits(Settings):
    source: str
    target: str
    epochs: int
    most_images: int | None
    usps_split: Literal["shot", "official"] = "shot"
    """SHOT's USPS has 7,438 and 1,860 images: four fifths and one fifth of the official two sets.

    We lack its lists, and draw ours at random. The official test set is the harder part.
    """

    def data(self, lab: Lab) -> str:
        return fingerprint([part.fingerprint for part in self.images(lab)[:3]])

    def images(self, lab: Lab) -> Images:
        source, _ = self._train_and_test(lab, self.source)
        if self.target != TUNING_DIGITS:
            return Images(source, *self._train_and_test(lab, self.target), 10)
        uci = _dataset(lab, name="starter-digits").part(TUNING_DIGITS, "scored")
        framing = Framing(size=source.images.shape[2], channels=source.images.shape[1])
        uci = ImageSet(np.stack([framing.reframe(image) for image in uci.images]), uci.labels)
        return Images(source, uci, uci, 10)

    def model(self, lab: Lab, images: Images, seed: int) -> nn.Module:
        augmentation = USPS_AUGMENTATION if self.source == "usps" else {"shift": 0}
        epochs = capped(self.epochs, len(images.source), self.most_images)
        training = Training.model_validate({"epochs": epochs, **augmentation})
        _, validation = self._train_and_test(lab, self.source)
        network = dtn if self.source == "svhn" else lenet
        checkpoint = Checkpoint(
            name=f"{network.__name__}-{seed}",
            settings=training,
            seed=seed,
            build=lambda: network().to(memory_format=torch.channels_last),
            train=lambda model, source: train_classifier(
                model, source, training, validation=validation
            ),
            source=images.source,
        )
        return checkpoint.load(checkpoint.find_or_train(lab.checkpoints, lab.device))

    def _train_and_test(self, lab: Lab, domain: str) -> tuple[ImageSet, ImageSet]:
        size, channels = (32, 3) if self.source == "svhn" else (28, 1)
        dataset = _dataset(lab, name="digits", tuning_share=0, size=size, channels=channels)
        train, test = dataset.part(domain, "source"), dataset.part(domain, "scored")
        if domain != "usps" or self.usps_split == "official":
            return train, test
        both = joined(train, test)
        return both.select(~_a_fifth(both)), both.select(_a_fifth(both))


class Photos(Settings):
    dataset: str
    source: str
    target: str
    backbone: Backbone
    split: SplitName
    unknown_classes: int | None = None
    """Keep only the first so many."""
    source_training: dict[str, Any] | None = None
    """For agents that bring no head: the settings with which LEAD's recipe trains one."""
    most_images: int | None = None

    def data(self, lab: Lab) -> str:
        domains = [self.source] if self.target.startswith(HELD_OUT) else [self.source, self.target]
        return fingerprint(
            [self._dataset(lab).part(name, "scored").fingerprint for name in domains]
        )

    def images(self, lab: Lab) -> Images:
        split, source = SPLITS[self.dataset][self.split], self._domain(lab, self.source)
        if self.target.startswith(HELD_OUT):
            held_out = _a_fifth(source)
            corruption = self.target.partition("+")[2]
            target = self._domain(lab, self.source, corruption).select(held_out)
            source = source.select(~held_out)
        else:
            target = self._domain(lab, self.target)
        present = [*range(split.shared), *split.unknown[: self.unknown_classes]]
        target = _only(target, np.isin(target.labels, present))
        target = ImageSet(target.images, np.minimum(target.labels, split.known))
        return Images(_only(source, source.labels < split.known), target, target, split.known)

    def model(self, lab: Lab, images: Images, seed: int) -> nn.Module:
        model = self.backbone.model(images.classes)
        if self.source_training is None:
            return model
        epochs = capped(self.source_training["epochs"], len(images.source), self.most_images)
        settings = self.source_training | {"epochs": epochs, "training_seed": seed}
        recipe = parse_agents("lead", None, **settings)[0].recipe
        assert recipe
        checkpoint = own_checkpoint(recipe, model, images.source)
        return checkpoint.load(checkpoint.find_or_train(lab.checkpoints, lab.device))

    def _dataset(self, lab: Lab) -> Dataset:
        size = self.backbone.size
        return _dataset(lab, name=self.dataset, size=size, stretch=True, tuning_share=0)

    def _domain(self, lab: Lab, name: str, corruption: str = "") -> ImageSet:
        """What the model takes for a domain's images, labelled by their published position."""
        dataset, backbone = self._dataset(lab), self.backbone
        part = photos = dataset.part(name, "scored")

        def build() -> ImageSet:
            pixels = (
                corrupt(np.array(photos.images), corruption, 5) if corruption else photos.images
            )
            images = ImageSet(np.asarray(pixels), photos.labels)
            return backbone.inputs(images, lab.device) if backbone.frozen_blocks else images

        if corruption or backbone.frozen_blocks:
            entry = f"{self.dataset}-{name}-{fingerprint(corruption, backbone.model_dump_json())}"
            part = cached_images(lab.root, entry, photos.fingerprint, build)
        order = dataset.class_indices(published_order(self.dataset, dataset.classes))
        labels = np.argsort(order)[part.labels]
        return ImageSet(part.images, labels, fingerprint(part.fingerprint, labels))


def _a_fifth(images: ImageSet) -> np.ndarray:
    return np.random.RandomState(0).permutation(len(images)) % 5 == 0


def _only(images: ImageSet, kept: np.ndarray) -> ImageSet:
    return images if kept.all() else images.select(kept)
