"""The one loop: an agent on an environment. The agent receives observations and nothing else."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
import torch

from shiftbench.agents.agent import Agent, overrides
from shiftbench.envs import StreamEnv
from shiftbench.envs.actions import own_scores
from shiftbench.harness.batching import Merging
from shiftbench.harness.forgetting import PROBE_NAME, ForgettingProbe
from shiftbench.harness.logs import AnswerLog, ProbeLog
from shiftbench.harness.meter import Meter
from shiftbench.harness.pace import Pace
from shiftbench.harness.sharing import answers_per_image
from shiftbench.streams.draws import draws_for

SECONDS_BETWEEN_READS = 1.0
SLICE_STEPS = 16


@dataclass(frozen=True)
class Answers:
    prediction: np.ndarray
    confidence: np.ndarray
    unknown_score: np.ndarray
    probes: dict[str, np.ndarray]
    rejects_by_itself: bool
    """Whether every action had a column for *unknown*."""
    seconds: float
    peak_memory: int | None = None


def play(env: StreamEnv, agent: Agent, seed: int, cost: float | None = None) -> Answers:
    """Run a freshly deployed agent to the end of the stream.

    `cost` is its declared cost on a speed-aware stream. Without one, it is measured.
    """
    env.reset(seed=seed)
    return Playback(env, agent, seed, cost).finish(env)


class Playback:
    """All that changes as an agent goes through a stream. It holds no part of the environment."""

    def __init__(self, env: StreamEnv, agent: Agent, seed: int, cost: float | None) -> None:
        plan = env.plan
        self._agent, self._seed = agent, seed
        self._batch = self.seen = 0
        self._read_time = 0.0
        self._shifts = [start for start, _ in plan.shifts[1:]]
        self._answers = AnswerLog(len(plan.scored), plan.choices, env.threshold)
        self._probes, self._forgetting = ProbeLog(), ForgettingProbe(env)
        self.meter = Meter(agent.device, plan.choices)
        self._pace = Pace(env, agent, self.meter, cost) if plan.speed else None
        self._merging = Merging.for_stream(env) if answers_per_image(agent) else None
        if self._merging:
            self._merging.predict_first_group(env, agent)
        _fit_if_offline(env, agent, 0, seed)
        self._forgetting.measure_if_due(env, agent, 0)

    @property
    def needs_exclusive_device(self) -> bool:
        """Whether the next steps must be timed, so that no other job may run beside them."""
        return self._pace is not None or not self.meter.has_steady_timing

    def finish(self, env: StreamEnv) -> Answers:
        """Run to the end of the stream."""
        while self.advance(env):
            pass
        return self.collect_answers()

    def advance(self, env: StreamEnv) -> bool:
        """Run up to `SLICE_STEPS` steps, and return whether any remain.

        Between calls this object can be pickled.
        """
        batch_count = len(env.plan.batch_bounds) - 1
        try:
            for _ in range(SLICE_STEPS):
                if self._batch == batch_count:
                    break
                self._step(env)
                if self._answers.full or monotonic() >= self._read_time:
                    self.read_device()
                    break
        except Exception:
            self._answers.read()  # if an earlier action was bad, that is the better explanation
            raise
        return self._batch < batch_count

    def collect_answers(self) -> Answers:
        """Return the results of a stream that has ended."""
        self.read_device()
        seconds, answers = self.meter.estimate_seconds(), self._answers
        probes = self._probes.tables()
        if self._forgetting.rows:
            probes[PROBE_NAME] = np.array(self._forgetting.rows)
        return Answers(
            answers.prediction,
            answers.confidence,
            answers.unknown_score,
            probes,
            answers.rejects_by_itself,
            self._merging.whole_stream(seconds) if self._merging else seconds,
            self.meter.peak_memory,
        )

    def play_prefix(self, env: StreamEnv, batch_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Run at least the first `batch_count` batches, and return predictions and confidences."""
        while self._batch < min(batch_count, len(env.plan.batch_bounds) - 1):
            self._step(env)
        self.read_device()
        return self._answers.prediction[: self.seen], self._answers.confidence[: self.seen]

    def _step(self, env: StreamEnv) -> None:
        agent, pace, merging, batch = self._agent, self._pace, self._merging, self._batch
        stop = batch + 1
        if merging:
            stop = min(merging.stop(batch), self._next_probe(env))
        obs = env.observation(batch, stop)
        size = len(obs["images"])
        if batch and env.resets_agent(batch):
            agent.reset()
            _fit_if_offline(env, agent, self.seen, self._seed)
            if pace:
                pace.catch_up()
        if bisect_left(self._shifts, self.seen) < bisect_left(self._shifts, self.seen + size):
            agent.on_shift()
        if pace:
            scores = pace.answer(obs)
        elif merging and not merging.is_timed(batch):
            scores = own_scores(agent.act(obs), size, env.plan.choices)
        else:
            scores = self.meter.ask(agent.act, obs)
        if merging:
            merging.check_scores(scores)
        if merging and merging.ends_warm_up(stop):
            merging.note_warm_up(self.meter.estimate_seconds())
        self._answers.add(scores)
        self._batch, self.seen = stop, self.seen + size
        self._probes.add(self.seen, agent.probes())
        if pace:
            self._probes.add(self.seen, {"missed_share": pace.missed_share})
        self._forgetting.measure_if_due(env, agent, self.seen)

    def _next_probe(self, env: StreamEnv) -> int:
        """The number of batches after which the clean probe is next due."""
        due = min(self._forgetting.next_due, len(env.plan))
        return int(env.plan.batch_bounds.searchsorted(math.ceil(due)))

    def read_device(self) -> None:
        """Fetch the pending scores, probes and times. This waits for a GPU."""
        self._answers.read()
        self._probes.read()
        self.meter.read()
        self._read_time = monotonic() + SECONDS_BETWEEN_READS

    def __getstate__(self) -> dict[str, Any]:
        self.read_device()  # CUDA events cannot be pickled
        return vars(self) | {"_read_time": 0.0}


def _fit_if_offline(env: StreamEnv, agent: Agent, start: int, seed: int) -> None:
    """Show it, shuffled, all that it will be asked before its next reset."""
    if overrides(type(agent), "fit"):
        stop = next((reset for reset in env.plan.resets if reset > start), len(env.plan))
        order = torch.from_numpy(draws_for(seed, "offline").permutation(stop - start))
        agent.fit(env.frames.take(start, stop)[order])
