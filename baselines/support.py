"""What layers that treat a few-shot episode's support apart have in common."""

from torch import Tensor, nn

import shiftbench as sb


class SupportAware(nn.Module):
    any_layout = True
    support: int = 0
    """How many leading rows of the batch are the support."""


def mark_support(model: nn.Module, rows: int) -> None:
    for module in model.modules():
        if isinstance(module, SupportAware):
            module.support = rows


class MarksSupport(sb.Frozen):
    _marked = 0

    def logits(self, obs: sb.Observation) -> Tensor:
        if (rows := len(obs.get("support_images", ()))) != self._marked:
            mark_support(self.model, rows)
            self._marked = rows
        return super().logits(obs)
