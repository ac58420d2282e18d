"""The fine-tuning that `lstm-affine`, `metaafn` and their control `bn-augmented` share."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import RandomState
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .drift_augmentations import drifting_chunks
from .generated_affine import GeneratedAffine, add_sites, calibrate, forget, sites_of

CHUNK = 64
FORGET_PROBABILITY = 0.1
WEIGHT_DECAY = 1e-4
VALIDATIONS = 10
VALIDATION_SHARE = 0.1
MOST_VALIDATION_CHUNKS = 100


class DriftTraining(sb.Recipe):
    """Truncated backpropagation along a stream of source images, keeping the best validation.

    BatchNorm statistics stay frozen, as they are inside a generated affine, so all three agents
    start as the same function and see the same images.
    """

    data: Literal["drift", "iid"] = "drift"
    chunks: int = Field(default=2000, ge=1)
    """Training steps, of 64 images each."""
    backbone_lr: float = Field(default=1e-4, ge=0)
    generator_lr: float = Field(default=1e-3, ge=0)

    def train(self, model: nn.Module, source: sb.ImageSet) -> None:
        if len(source) < 2:
            raise sb.InputError(f"Training needs at least 2 source images, not {len(source)}.")
        device, rng = sb.device_of(model), RandomState(self.training_seed)
        held_out, kept = np.split(
            rng.permutation(len(source)), [max(1, round(VALIDATION_SHARE * len(source)))]
        )
        drift, validation = self.data == "drift", source.select(held_out)
        optimizer, sites = self._optimizer(model), sites_of(model)
        calibrate(model, [site for site in sites if site.added], source, as_identity=True)
        model.eval().requires_grad_(True)
        validation_chunks = min(-(-self.chunks // (2 * VALIDATIONS)), MOST_VALIDATION_CHUNKS)
        kept_up: dict[str, Any] = {"loss": np.inf, "weights": None, "states": [None] * len(sites)}
        steps = enumerate(self._steps(source.select(kept), rng, device), start=1)
        for step, (afresh, images, labels) in sb.resumable(
            steps, "Chunks", model, optimizer, kept_up, total=self.chunks
        ):
            for site, state in zip(sites, kept_up["states"], strict=True):
                site.state = None if afresh else state
                site.train()  # cuDNN differentiates an LSTM only in train mode
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            kept_up["states"] = [site.state for site in sites]
            if step * VALIDATIONS % self.chunks < VALIDATIONS:
                chunks = drifting_chunks(validation, CHUNK, drift, RandomState(0), device)
                loss = _validation_loss(model, islice(chunks, validation_chunks))
                if loss < kept_up["loss"]:
                    kept_up.update(loss=loss, weights=deepcopy(model.state_dict()))
        if kept_up["weights"]:
            model.load_state_dict(kept_up["weights"])

    def _steps(
        self, source: sb.ImageSet, rng: RandomState, device: torch.device
    ) -> Iterator[tuple[bool, Tensor, Tensor]]:
        """Whether to drop the carried state, and the next chunk's images and labels."""
        stream = drifting_chunks(source, CHUNK, self.data == "drift", rng, device)
        for _ in range(self.chunks):
            yield rng.random_sample() < FORGET_PROBABILITY, *next(stream)

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        sites = sites_of(model)
        norms = [module for module in model.modules() if isinstance(module, sb.BatchNorm)]
        # The control's γ and β play the part of a site's b, so they are trained alike.
        affines = [site.affine for site in sites] + [p for bn in norms for p in bn.parameters()]
        generators = [p for site in sites for p in site.parameters() if p is not site.affine]
        special = {*affines, *generators}
        backbone = [p for p in model.parameters() if p not in special]
        groups = [
            {"params": affines, "lr": self.generator_lr, "weight_decay": 0},
            {"params": generators, "lr": self.generator_lr},
            {"params": backbone, "lr": self.backbone_lr},
        ]
        return torch.optim.Adam(groups, weight_decay=WEIGHT_DECAY, fused=True)


class GeneratorTraining(DriftTraining):
    """`DriftTraining` of the source model with a generator in place of each BatchNorm."""

    hidden: int = Field(default=128, ge=1, le=4096)
    bare_convolutions: bool = False
    """Add a generator after each convolution that has no BatchNorm, as in LeNet."""

    def make_site(self, bn: sb.BatchNorm) -> GeneratedAffine:
        raise NotImplementedError

    def build(self, model: nn.Module) -> nn.Module:
        sb.replace_batch_norms(model, self.make_site)
        if self.bare_convolutions:
            add_sites(model, self.make_site)
        return model


@torch.no_grad()
def _validation_loss(model: nn.Module, chunks: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Measured on a copy, which leaves the carried state alone."""
    model = sb.copy_model(model).eval()
    forget(model)
    return float(torch.stack([F.cross_entropy(model(x), y) for x, y in chunks]).mean())
