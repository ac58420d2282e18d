"""ESBN: LEAD on a network in which batch-free norms stop estimation shift from accumulating.

Li, Su et al., "ESBN: Estimation Shift of Batch Normalization for Source-free Universal Domain
Adaptation" (IJCAI 2025). This is a reconstruction from the paper's prose.
"""

from typing import Literal

from pydantic import Field
from torch import Tensor, nn

import shiftbench as sb

from . import lead, lead_offline

Placement = Literal["EE", "EO", "OE", "OO", "all", "none"]


def main_path_norms(model: nn.Module) -> list[list[sb.BatchNorm]]:
    """For each residual block in order, its BatchNorms other than the shortcut's.

    A block is an inner module, not a plain container, with two or more convolutions and two or
    more BatchNorms as direct children.
    """
    blocks = []
    for module in model.modules():
        if module is model or isinstance(module, nn.Sequential | nn.ModuleList):
            continue
        norms: list[sb.BatchNorm] = [c for c in module.children() if isinstance(c, nn.BatchNorm2d)]
        if len(norms) >= 2 and sum(isinstance(c, nn.Conv2d) for c in module.children()) >= 2:
            blocks.append(norms)
    return blocks


def placed(model: nn.Module, placement: Placement) -> list[sb.BatchNorm]:
    """The layers to swap. The letters are the parity of the layer and of the block, from 1."""
    return [
        bn
        for block, norms in enumerate(main_path_norms(model), start=1)
        for layer, bn in enumerate(norms, start=1)
        if placement in ("all", "EO"[layer % 2] + "EO"[block % 2])
    ]


class CheckedGroupNorm(nn.GroupNorm):
    any_layout = True

    def forward(self, x: Tensor) -> Tensor:
        if x[0].numel() == self.num_groups:
            raise sb.NotApplicable(
                "A group of one channel on a 1×1 map has one value, which normalising would "
                "erase. Use fewer groups or larger images."
            )
        return super().forward(x)


def group_norm(bn: sb.BatchNorm, groups: int) -> nn.GroupNorm:
    """With the BatchNorm's γ and β, and the most groups up to `groups` that divide its width."""
    count = max(g for g in range(1, min(groups, bn.num_features) + 1) if bn.num_features % g == 0)
    layer = CheckedGroupNorm(count, bn.num_features, bn.eps)
    layer.weight, layer.bias = map(nn.Parameter, sb.affine_of(bn))
    return layer


class Training(lead.Training):
    placement: Placement = "EE"
    norm: Literal["gn", "ln", "in"] = "gn"
    """GroupNorm with `groups` groups, with one, or with one per channel."""
    groups: int = Field(default=32, ge=1)
    feature_norm: Literal["append", "replace", "off"] = "append"
    """Whether per-sample normalisation of the feature follows or replaces its BatchNorm."""

    def feature_norms(self, width: int) -> dict[str, nn.Module]:
        norms = {} if self.feature_norm == "replace" else super().feature_norms(width)
        if self.feature_norm != "off":
            norms["batch_free_norm"] = nn.LayerNorm(width)
        return norms

    def build(self, model: nn.Module) -> nn.Module:
        if self.placement != "none":
            if not (chosen := set(placed(model, self.placement))):
                raise sb.NotApplicable(
                    f"ESBN's placement {self.placement} needs residual blocks with BatchNorm, "
                    f"and the model has {len(main_path_norms(model))}."
                )
            sb.replace_batch_norms(model, self._batch_free, chosen.__contains__)
        return super().build(model)

    def _batch_free(self, bn: sb.BatchNorm) -> nn.Module:
        return group_norm(bn, {"gn": self.groups, "ln": 1, "in": bn.num_features}[self.norm])


@sb.register("esbn")
class ESBN(lead.Lead):
    """LEAD with GroupNorm in even blocks and a batch-free feature norm (a reconstruction)."""

    Recipe = Training
    controls = ("lead",)


@sb.register("esbn-offline")
class OfflineESBN(lead_offline.OfflineLead):
    """ESBN as published: many passes over the whole target set (a reconstruction)."""

    Recipe = Training
    controls = ("lead-offline",)
