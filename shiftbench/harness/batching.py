"""Merging small batches for an agent whose answers do not depend on them."""

import math

import torch
from torch import Tensor

from shiftbench.agents.agent import Agent
from shiftbench.envs import StreamEnv
from shiftbench.envs.actions import own_scores
from shiftbench.errors import NotApplicable

MERGED_IMAGES = 64
MERGED_PIXELS = 2**18
FEWEST_BATCHES = 4
FEWEST_GROUPS = 24
TIMED_EVERY = 8
MAX_DIFFERENCE = 0.01
"""In probability. TF32 rounds differently at different batch sizes."""


class Merging:
    """Batches form groups. Every eighth group is served batch by batch, and it alone is timed.

    So the reported time is that of the stream's own batch size.
    """

    def __init__(self, size: int, batches: int) -> None:
        self._size, self._batches = size, batches
        self._warm_up = 0.0
        self.is_enabled = True
        self._expected: Tensor | None = None

    @classmethod
    def for_stream(cls, env: StreamEnv) -> "Merging | None":
        images = min(MERGED_IMAGES, MERGED_PIXELS // math.prod(env.frames.image_shape[1:]))
        size, batches = images // env.stream.samples_per_batch, len(env.plan.batch_bounds) - 1
        plain = not (env.stream.few_shot or env.plan.speed or env.plan.resets)
        worthwhile = size >= FEWEST_BATCHES and batches >= FEWEST_GROUPS * size
        return cls(size, batches) if plain and worthwhile else None

    def is_timed(self, batch: int) -> bool:
        return not self.is_enabled or batch // self._size % TIMED_EVERY == 0

    def predict_first_group(self, env: StreamEnv, agent: Agent) -> None:
        """Store the scores that a copy of `agent` gives the first group as one batch."""
        obs = env.observation(0, self._size)
        try:
            scores = Agent.predict(agent, obs)
        except NotApplicable:  # it cannot be copied
            self.is_enabled = False
        else:
            self._expected = own_scores(scores, len(obs["images"]), env.plan.choices)

    def check_scores(self, scores: Tensor) -> None:
        """Stop merging if a batch of the first group scores otherwise than it did when merged."""
        if self._expected is not None and len(self._expected):
            expected, self._expected = self._expected[: len(scores)], self._expected[len(scores) :]
            self.is_enabled &= torch.allclose(scores, expected, rtol=0, atol=MAX_DIFFERENCE)

    def stop(self, batch: int) -> int:
        """The batch after the last that is served together with this one."""
        group_end = min(self._batches, (batch // self._size + 1) * self._size)
        return batch + 1 if self.is_timed(batch) else group_end

    def ends_warm_up(self, stop: int) -> bool:
        return stop == self._size

    def note_warm_up(self, seconds: float) -> None:
        self._warm_up = seconds

    def whole_stream(self, seconds: float) -> float:
        """From the timed groups' seconds. The first pays for warming up, so it counts once."""
        if not self.is_enabled:
            return seconds
        starts = range(TIMED_EVERY * self._size, self._batches, TIMED_EVERY * self._size)
        sampled = sum(min(self._size, self._batches - start) for start in starts)
        return self._warm_up + (seconds - self._warm_up) * (self._batches - self._size) / sampled
