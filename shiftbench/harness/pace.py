"""Which batches a slow agent misses on a speed-aware stream, and how they are answered."""

from collections import deque
from statistics import median

import numpy as np
import torch

from shiftbench.agents.agent import Agent, Frozen, Observation
from shiftbench.agents.spec import AgentSpec
from shiftbench.envs import StreamEnv
from shiftbench.errors import NotApplicable
from shiftbench.harness.meter import Meter
from shiftbench.streams.draws import draws_for
from shiftbench.streams.pacing import Speed

TIMED_STEPS = 9
TIMING_NOISE = 0.1
"""In forward passes. Costs round up, so without it a measured 1.01 would miss every other batch."""


def declared_cost(speed: Speed, spec: AgentSpec) -> float | None:
    """In forward passes; None if it is to be measured. A frozen model always keeps up."""
    if spec.agent is Frozen or not spec.agent.adapts:
        return 1
    if not isinstance(speed.cost, dict):
        return None if speed.cost == "measured" else speed.cost
    if (cost := speed.cost.get(spec.label, speed.cost.get(spec.name))) is None:
        raise NotApplicable(f"The stream declares no cost for {spec.name!r}. Add it to speed.cost.")
    return cost


class Pace:
    """Hands batches to an agent. After each that it adapts to, it misses those that pass."""

    def __init__(self, env: StreamEnv, agent: Agent, meter: Meter, cost: float | None) -> None:
        assert env.plan.speed is not None
        self._speed, self._choices = env.plan.speed, env.plan.choices
        self._agent, self._meter, self._cost = agent, meter, cost
        self._guesses = draws_for(agent.seed, "guesses")
        self._behind = self._missed = self._seen = 0
        if cost is None:
            self._ratios: deque[float] = deque(maxlen=TIMED_STEPS)
            self._plain = Frozen(env.source_model(), device=agent.device)
            self._plain_meter = Meter(agent.device, self._choices)

    @property
    def missed_share(self) -> float:
        return self._missed / self._seen

    def catch_up(self) -> None:
        self._behind = 0

    def answer(self, obs: Observation) -> torch.Tensor:
        size = len(obs["images"])
        self._seen += size
        if not self._behind:
            return self._adapt(obs)
        self._behind, self._missed = self._behind - 1, self._missed + size
        if self._speed.missed == "predict":
            return self._meter.ask(self._agent.predict, obs)
        return torch.from_numpy(self._guesses.dirichlet(np.ones(self._choices), size))

    def _adapt(self, obs: Observation) -> torch.Tensor:
        if self._cost is not None:
            self._behind = self._speed.batches_missed(self._cost)
            return self._meter.ask(self._agent.act, obs)
        # Which batch comes next depends on these times, so here a GPU must be waited for.
        own, plain = self._meter.read(), self._plain_meter.read()
        scores = self._meter.ask(self._agent.act, obs)
        self._plain_meter.ask(self._plain.act, obs)
        self._ratios.append((self._meter.read() - own) / (self._plain_meter.read() - plain))
        self._behind = self._speed.batches_missed(median(self._ratios) - TIMING_NOISE)
        return scores
