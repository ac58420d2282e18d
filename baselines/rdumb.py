"""Press et al., "RDumb: A simple approach that questions our progress in continual test-time
adaptation" (NeurIPS 2023)."""

from pydantic import Field
from torch import Tensor

import shiftbench as sb

from .eata import ETA


@sb.register("rdumb")
class RDumb(ETA):
    """ETA that goes back to the source weights at fixed intervals."""

    uncaptured_state = ("batches",)

    class Settings(ETA.Settings):
        period: int = Field(default=1000, ge=1)
        """Batches between resets, with or without an update."""

    def setup(self) -> None:
        super().setup()
        self.batches = 0

    def learn(self, obs: sb.Observation) -> Tensor:
        probabilities = super().learn(obs)
        self.batches += 1
        if self.batches % self.settings.period == 0:
            self.forget()
        return probabilities
