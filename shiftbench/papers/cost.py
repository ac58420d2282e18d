"""What generated affines cost at inference, beside BatchNorm."""

from copy import deepcopy
from statistics import median
from time import perf_counter
from typing import Literal

import torch
from torch import nn

from shiftbench.models.catalogue import MODELS
from shiftbench.papers.experiment import Experiment, Lab, Measures

REPEATS = 5


class Cost(Experiment):
    network: Literal["conv4", "lenet", "resnet20", "resnet50"]
    side: int
    batch: int

    def data(self, lab: Lab) -> str:
        return ""

    @torch.no_grad()
    def run(self, lab: Lab, seed: int) -> Measures:
        plain, recipe = MODELS.get(self.network)(classes=10, channels=3), self.spec().recipe
        assert recipe
        converted = recipe.build(deepcopy(plain))
        images = torch.rand(self.batch, 3, self.side, self.side, device=lab.device)

        def seconds(model: nn.Module) -> float:
            started = perf_counter()
            model(images).cpu()
            return perf_counter() - started

        def size(model: nn.Module) -> int:
            return sum(parameter.numel() for parameter in model.parameters())

        for model in (plain, converted):
            seconds(model.to(lab.device).eval())
        ratio = median(seconds(converted) / seconds(plain) for _ in range(REPEATS))
        return {"time": ratio, "parameters": size(converted) / size(plain)}
