"""Wang et al., "Tent: Fully Test-Time Adaptation by Entropy Minimization" (ICLR 2021)."""

import torch
from pydantic import Field
from torch import Tensor

import shiftbench as sb

from .learner import AffineLearner, Steps
from .objectives import entropy


@sb.register("tent")
class Tent(AffineLearner):
    """Batch statistics, and a step on the norm layers' γ and β to lower entropy. Never resets."""

    learns_in_episodes = True

    class Settings(Steps):
        nesterov: bool = False

    @sb.captured
    def step(self, obs: sb.Observation) -> Tensor:
        logits = self.logits(obs)
        self.descend(entropy(logits).mean())
        return logits.detach()


@sb.register("tent-episodic")
class EpisodicTent(Tent):
    """TENT that starts from the source weights on every batch."""

    class Settings(Tent.Settings):
        steps: int = Field(default=2, ge=1)
        """Forward passes, with an update between each two. One pass is `ptbn`."""

    def learn(self, obs: sb.Observation) -> Tensor:
        for _ in range(self.settings.steps - 1):
            self.step(obs)
        with torch.no_grad():
            probabilities = self.logits(obs).softmax(1)
        self.forget()
        return probabilities


@sb.register("tent-reset")
class ResetTent(Tent):
    """TENT that is told of each shift, and then goes back to the source weights. An oracle."""

    def on_shift(self) -> None:
        self.forget()
