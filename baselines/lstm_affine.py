"""LSTM-Affine: an LSTM in place of each BatchNorm generates γ and β from the images so far.

"Replacing Batch Normalization with Memory-Based Affine Transformation for Test-Time Adaptation"
(Electronics 14(21):4251, 2025). A batch is a sequence, so results do not depend on its size.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .drift_training import GeneratorTraining
from .generated_affine import GeneratedAffine, forget
from .support import MarksSupport

Memory = Literal["full", "no-hidden", "no-memory"]
TimeStep = Literal["sample", "batch-mean"]

FEW_STEPS = 2
"""Up to this many, single steps are quicker than preparing the fused LSTM."""


class RecurrentAffine(GeneratedAffine):
    def __init__(
        self, bn: sb.BatchNorm, hidden: int, memory: Memory = "full", time_step: TimeStep = "sample"
    ) -> None:
        super().__init__(bn, hidden)
        self.memory, self.time_step = memory, time_step
        self.queries_carry_state = True
        self.lstm = nn.LSTM(bn.num_features, hidden)
        with torch.no_grad():
            # PyTorch adds two biases, with gates in the order input, forget, cell, output.
            self.lstm.get_parameter("bias_ih_l0")[hidden : 2 * hidden] = 1
            self.lstm.get_parameter("bias_hh_l0")[hidden : 2 * hidden] = 0

    def encode(self, descriptors: Tensor) -> Tensor:
        if descriptors.is_cuda and not self._has_flat_weights():
            self.lstm.flatten_parameters()  # copying a model scatters cuDNN's weight buffer
        if self.memory == "no-memory":
            return self._one_step_each(descriptors, None)
        if self.support and not self.queries_carry_state:
            support = self._in_sequence(descriptors[: self.support])
            queries = self._one_step_each(descriptors[self.support :], self.state)
            return torch.cat([support, queries])
        return self._in_sequence(descriptors)

    def _has_flat_weights(self) -> bool:
        return len({weight.untyped_storage().data_ptr() for weight in self.lstm.parameters()}) == 1

    def _one_step_each(self, descriptors: Tensor, state: tuple[Tensor, ...] | None) -> Tensor:
        if state is None:
            return self.lstm(descriptors[None])[0][0]
        copies = tuple(part.repeat(1, len(descriptors), 1) for part in state)
        return self.lstm(descriptors[None], copies)[0][0]

    def _in_sequence(self, descriptors: Tensor) -> Tensor:
        steps = descriptors if self.time_step == "sample" else descriptors.mean(0, keepdim=True)
        run = self._with_full_state if self.memory == "full" else self._without_hidden_state
        hidden, state = run(steps, self.state)
        self._store_state(state)
        return hidden if steps is descriptors else hidden.expand(len(descriptors), -1)

    def _store_state(self, state: tuple[Tensor, ...]) -> None:
        """Update the state in place, unless autograd or inference mode forbids writing to it."""
        if self.state is None or torch.is_grad_enabled() or self.state[0].is_inference():
            self.state = tuple(part.detach().clone() for part in state)
        else:
            for stored, part in zip(self.state, state, strict=True):
                stored.copy_(part)

    def _with_full_state(self, steps: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        if len(steps) > FEW_STEPS or state is None:
            return self.lstm(steps, state)
        outputs = []
        for step in steps[:, None].unbind():
            state = torch.lstm_cell(step, state, *self.lstm._flat_weights)  # type: ignore[arg-type]
            outputs.append(state[0])
        return torch.cat(outputs), state

    def _without_hidden_state(self, steps: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        weight, _, input_bias, hidden_bias = self.lstm.parameters()
        i, f, g, o = F.linear(steps, weight, input_bias + hidden_bias).chunk(4, dim=1)
        # c ← f·c + i·g is linear, so all steps compose in log₂(B) rounds.
        kept, cells, reach = f.sigmoid(), i.sigmoid() * g.tanh(), 1
        while reach < len(steps):
            cells = cells + kept * F.pad(cells[:-reach], (0, 0, reach, 0))
            kept = kept * F.pad(kept[:-reach], (0, 0, reach, 0), value=1.0)
            reach *= 2
        if state is not None:
            cells = cells + kept * state[1]
        return o.sigmoid() * cells.tanh(), (torch.zeros_like(cells[-1:]), cells[-1:])


def recurrent_sites(model: nn.Module) -> list[RecurrentAffine]:
    return [module for module in model.modules() if isinstance(module, RecurrentAffine)]


def switch_memory_off(model: nn.Module) -> None:
    for site in recurrent_sites(model):
        site.memory = "no-memory"


class Training(GeneratorTraining):
    memory: Memory = "full"
    """The paper's ablations: no h fed to the gates, or a zero state for every image."""
    time_step: TimeStep = "sample"
    """With batch-mean, a batch is one step on its mean descriptor, which is a batch statistic."""

    def make_site(self, bn: sb.BatchNorm) -> GeneratedAffine:
        return RecurrentAffine(bn, self.hidden, self.memory, self.time_step)

    def freeze(self, model: nn.Module) -> None:
        switch_memory_off(model)


class RecurrentAgent(MarksSupport):
    """Runs a checkpoint that may hold LSTM sites. Only their state changes."""

    class Settings(sb.Settings):
        reset_policy: Literal["episode", "batch", "sample"] = "episode"
        """When the state is zeroed."""
        query_state: Literal["carried", "frozen"] = "carried"
        """If frozen, each few-shot query takes one step from the state after the support."""
        test_memory: Memory | None = None
        """An ablation that is switched on after training."""
        probe_affines: bool = False
        """Record each site's mean γ and β."""

    def setup(self) -> None:
        self.sites = recurrent_sites(self.model)
        for site in self.sites:
            site.memory = self.settings.test_memory or site.memory
            site.queries_carry_state = self.settings.query_state == "carried"
            if self.settings.probe_affines:
                site.generated_means = site.affine.new_full((2,), torch.nan)
        if self.settings.reset_policy == "sample":
            switch_memory_off(self.model)

    def logits(self, obs: sb.Observation) -> Tensor:
        if self.settings.reset_policy == "batch":
            forget(self.model)
        return super().logits(obs)

    def probes(self) -> Mapping[str, float]:
        return {
            f"{name}_{number}": mean
            for number, site in enumerate(self.sites, 1)
            if site.generated_means is not None
            for name, mean in zip(("gamma", "beta"), site.generated_means.tolist(), strict=True)
            if not math.isnan(mean)  # the site has not run yet
        }


@sb.register("lstm-affine")
class LSTMAffine(RecurrentAgent):
    """γ and β generated by an LSTM that reads the stream. Only its state changes."""

    Recipe: ClassVar[Any] = Training
    controls = ("bn-augmented",)


@sb.register("lstm-affine-reset")
class ResetLSTMAffine(LSTMAffine):
    """LSTM-Affine, with its state zeroed whenever the domain changes."""

    def on_shift(self) -> None:
        forget(self.model)
