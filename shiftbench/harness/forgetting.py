"""The probe of forgetting: accuracy on clean images, over the course of a stream."""

import numpy as np
import torch

from shiftbench.agents.agent import Agent
from shiftbench.agents.wrappers import SlidingWindow
from shiftbench.compute import seeded
from shiftbench.envs import StreamEnv
from shiftbench.envs.actions import read_scores
from shiftbench.harness.sharing import answers_per_image

PROBE_NAME = "clean_accuracy"


class ForgettingProbe:
    """Does nothing on a stream that has no `clean_probe`."""

    def __init__(self, env: StreamEnv) -> None:
        self.rows: list[tuple[int, float]] = []
        probe = env.stream.clean_probe
        self._due: list[float] = np.linspace(0, len(env.plan), probe.times if probe else 0).tolist()

    @property
    def next_due(self) -> float:
        return self._due[0] if self._due else np.inf

    def measure_if_due(self, env: StreamEnv, agent: Agent, seen: int) -> None:
        if self.next_due > seen:
            return
        self._due = [mark for mark in self._due if mark > seen]
        if self.rows and answers_per_image(agent):
            self.rows.append((seen, self.rows[-1][1]))
            return
        # An agent's own `predict` may draw from the global generators.
        with seeded(agent.seed, agent.device):
            self.rows.append((seen, self._accuracy(env, agent)))

    def _accuracy(self, env: StreamEnv, agent: Agent) -> float:
        """Of the best known class, in batches of the size that the agent is deployed with."""
        clean = env.benchmark.probe_images(env.stream_name)
        size, choices, right = env.stream.batch_size, env.plan.choices, 0
        if size == 1 and isinstance(agent, SlidingWindow):
            size = agent.length  # its own window holds the stream's images, which are not clean
        for start in range(0, len(clean), size):
            labels = clean.labels[start : start + size]
            images = env.deliver(torch.tensor(clean.images[start : start + size]))
            scores = read_scores(agent.predict({"images": images}), len(labels), choices)
            right += int(np.sum(scores[:, :choices].argmax(1) == labels))
        return right / len(clean)
