"""From a `[models.X]` table to the model: loaded, fine-tuned or trained from scratch."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shiftbench.compute import seeded
from shiftbench.data import Dataset, ImageSet, Split
from shiftbench.errors import InputError, NotApplicable, unknown_name
from shiftbench.models.anatomy import head_layers, mark_code, model_fingerprint
from shiftbench.models.catalogue import find_architecture
from shiftbench.models.checkpoints import Checkpoint
from shiftbench.models.copying import copy_model
from shiftbench.models.heads import head_keys, keep_logits, renew_head, tuned_modules
from shiftbench.models.labels import Labels, imagenet_labels, match_classes, plain_labels
from shiftbench.models.normalize import apply_normalization
from shiftbench.models.settings import SourceModel
from shiftbench.models.standardize import standardize_model
from shiftbench.models.state_dicts import load_weights
from shiftbench.models.training import train_classifier
from shiftbench.models.weights import one_line, read_weights


class SourceLoader:
    """Construction checks names, and loads no image or weight. The rest is done once, on demand."""

    def __init__(self, spec: SourceModel, dataset: Dataset, folder: Path, root: Path) -> None:
        """`folder` is the suite's, and `root` the data folder."""
        self._spec, self._dataset, self._folder, self._root = spec, dataset, folder, root
        if spec.domain not in dataset.domains:
            raise unknown_name("domain", spec.domain, dataset.domains)
        self._indices = dataset.class_indices(spec.classes)
        self._classes = spec.classes or dataset.classes
        self._architecture = find_architecture(spec.architecture, folder)
        self._labels = self._head_labels()
        self._logits = self._matched_logits()
        self._model: nn.Module | None = None

    @cached_property
    def images(self) -> ImageSet:
        """The model's training images, labelled by the index of their logit."""
        spec = self._spec
        if not (spec.needs_training or self._has("source")):
            raise NotApplicable(
                f"This needs source images, and the domain {spec.domain!r} has none: "
                "its model was trained elsewhere."
            )
        part = self._dataset.part(spec.domain, "source")
        if spec.classes is None:
            return part
        logit_of_label = np.full(len(self._dataset.classes), -1)
        logit_of_label[self._indices] = np.arange(len(self._indices))
        part = part.select(logit_of_label[part.labels] >= 0)
        return ImageSet(part.images, logit_of_label[part.labels])

    @cached_property
    def checkpoint(self) -> Checkpoint:
        spec = self._spec
        if not spec.needs_training:
            raise NotApplicable("This model's weights are used as they are: nothing is trained.")
        parent = None
        if spec.fine_tune is not None:
            tuned_modules(self._given, spec.fine_tune)
            parent = model_fingerprint(self._given, without=head_keys(self._given))
        return Checkpoint(
            name="source",
            settings=spec,
            seed=spec.seed,
            build=self._untrained,
            train=self._train,
            source=self.images,
            parent=parent,
            code=self._architecture.code,
            users_code=True,
        )

    def model(self, cache: Path, folders: Sequence[Path], train_on: torch.device) -> nn.Module:
        """A fresh copy on the CPU, in eval mode. If it needs training, it is trained now."""
        if self._model is None:
            if self._spec.needs_training:
                path = self.checkpoint.find_or_train(cache, train_on, folders)
                self._model = self.checkpoint.load(path)
            else:
                self._model = self._fixed()
            mark_code(self._model, self._architecture.code)
        return copy_model(self._model)

    def _has(self, split: Split) -> bool:
        return (self._spec.domain, split) in self._dataset.loaders

    def _head_labels(self) -> Labels | None:
        spec = self._spec
        if spec.head_classes == "imagenet":
            return imagenet_labels()
        if spec.head_classes is not None:
            return plain_labels(spec.head_classes)
        if spec.standard:
            return spec.standard.labels()
        return self._architecture.labels if spec.brings_weights else None

    def _matched_logits(self) -> list[int] | None:
        """The given head's logit for each class. None if the head is new, or is kept whole."""
        if self._spec.needs_training:
            return None
        advice = 'To train a new head, set fine_tune = "head" or "all".'
        if self._labels is None:
            if self._spec.brings_weights and self._architecture.pretrained:
                raise InputError(f"{self._spec.architecture} has no named classes. {advice}")
            return None
        try:
            logits = match_classes(self._classes, self._labels)
        except InputError as error:
            raise InputError(f"Its head does not cover the classes. {error} {advice}") from None
        return None if logits == list(range(len(self._labels))) else logits

    @cached_property
    def _image_shape(self) -> tuple[int, ...]:
        """Of the domain's images. They are checked against what the weights were made for."""
        spec = self._spec
        splits: list[Split] = ["source"] if spec.needs_training else ["scored", "tuning", "source"]
        split = next(filter(self._has, splits), splits[0])
        channels, height, width = self._dataset.part(spec.domain, split).images.shape[1:]
        wanted = (spec.standard or self._architecture).preprocessing
        if wanted and channels != wanted.channels:
            raise InputError(
                f"{spec.architecture} takes images with {wanted.channels} channels, and the "
                f"dataset's have {channels}."
            )
        if wanted and wanted.fixed_size and (height, width) != (wanted.size, wanted.size):
            raise InputError(
                f"{spec.architecture} takes images of {wanted.size}×{wanted.size} pixels, and "
                f"the dataset's are {height}×{width}."
            )
        return channels, height, width

    @cached_property
    def _given(self) -> nn.Module:
        with seeded(self._spec.seed):
            return self._build(len(self._labels or self._classes))

    def _build(self, classes: int) -> nn.Module:
        """The architecture, with whatever weights it is given."""
        spec = self._spec
        model = self._architecture.build(classes, self._image_shape[0], spec.brings_weights)
        skip = () if spec.fine_tune is None else head_keys(model)
        if spec.standard:
            load_weights(model, spec.standard.read(self._root / "models"), str(spec.weights), skip)
        elif spec.weights_file:
            path = self._folder / spec.weights_file
            load_weights(model, read_weights(path), str(path), skip)
        self._architecture.simplify_head(model)
        if spec.mean is not None and spec.std is not None:
            channel_count = self._image_shape[0]
            if {len(spec.mean), len(spec.std)} - {1, channel_count}:
                raise InputError(
                    f"mean and std need 1 value or 1 per channel ({channel_count}), got "
                    f"{len(spec.mean)} and {len(spec.std)}."
                )
            model = apply_normalization(model, spec.mean, spec.std)
        return standardize_model(model, self._image_shape, {classes, len(self._classes)})

    def _fixed(self) -> nn.Module:
        model = self._given.eval()
        self._check_answers(model, len(self._labels or self._classes))
        if self._logits is not None:
            keep_logits(model, self._logits)
            self._check_answers(model, len(self._classes))
        return model

    def _untrained(self) -> nn.Module:
        if self._spec.from_scratch:
            model = self._build(len(self._classes))
        else:
            model = copy_model(self._given).requires_grad_(True)
            renew_head(model, len(self._classes))
        self._check_answers(model, len(self._classes))
        return model

    def _train(self, model: nn.Module, images: ImageSet) -> None:
        spec = self._spec
        if spec.fine_tune is None:
            train_classifier(model, images, spec.training)
        else:
            head = nn.ModuleList(head_layers(model).values())
            only = tuned_modules(model, spec.fine_tune)
            train_classifier(model, images, spec.training, new=head, only=only)

    def _check_answers(self, model: nn.Module, classes: int) -> None:
        name, shape = self._spec.architecture, self._image_shape
        try:
            # On a copy, in case the model carries state from call to call.
            with torch.no_grad():
                logits = copy_model(model).eval()(torch.zeros(2, *shape))
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{name} cannot take the dataset's images, whose [C,H,W] is {list(shape)}: "
                f"{one_line(error)}"
            ) from None
        if logits.shape != (2, classes):
            raise InputError(
                f"{name} answers 2 images with shape {list(logits.shape)}, but there are {classes} "
                "classes. If its weights know other classes, list those in head_classes."
            )
