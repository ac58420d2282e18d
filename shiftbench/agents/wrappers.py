"""Ways of running any agent: over a sliding window, with periodic resets, and compiled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from shiftbench.agents.agent import Agent, Observation, overrides, read_probes
from shiftbench.settings import Settings


class Wrapping(Settings):
    """Settings that every agent takes, unless it has one of its own by the same name."""

    window: int | None = Field(default=None, ge=1)
    """A single image is answered together with those before it, this many in all."""
    reset_every: int | None = Field(default=None, ge=1)
    """Go back to the state at deployment after this many batches."""
    compile: bool = False
    """Run the model through `torch.compile`, which on a GPU replays it as CUDA graphs."""

    def around(self, agent: Agent) -> Agent:
        if self.compile:
            agent = Compiled.around(agent, 0)
        # The window is outermost, so that only the batches that the agent adapts to count.
        if self.reset_every:
            agent = PeriodicReset.around(agent, self.reset_every)
        return SlidingWindow.around(agent, self.window) if self.window else agent


class Wrapper(Agent):
    """Stands for `agent`. Attributes that it lacks, such as `model`, are the agent's."""

    def __init__(self, agent: Agent, length: int) -> None:
        self.agent, self.length = agent, length
        self.setup()

    @classmethod
    def around(cls, agent: Agent, length: int) -> Agent:
        """Overriding a hook declares access, so the wrapper overrides only what the agent does."""
        hooks = {"fit": cls._fit, "on_shift": cls._on_shift}
        declared = {name: hook for name, hook in hooks.items() if overrides(type(agent), name)}
        traits = {"few_shot": agent.few_shot, "adapts": agent.adapts}
        return type(cls.__name__, (cls,), declared | traits)(agent, length)

    def __getattr__(self, name: str) -> Any:
        if name == "agent" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.agent, name)

    def reset(self) -> None:
        self.agent.reset()
        self.setup()

    def probes(self) -> Mapping[str, float]:
        return self.agent.probes()

    def _fit(self, images: Tensor) -> None:
        self.agent.fit(images)

    def _on_shift(self) -> None:
        self.agent.on_shift()


class SlidingWindow(Wrapper):
    """The agent adapts whenever the window is all new, and only predicts in between."""

    def setup(self) -> None:
        self._window: Any = None
        self._seen = 0
        self._acted = False

    def act(self, obs: Observation) -> Any:
        if not _is_single(obs):
            self._acted = True
            return self.agent.act(obs)
        self._seen += 1
        if self._seen % self.length:
            answer = self.predict(obs)
            self._window = self._window_with(obs["images"])
            return answer
        self._window, self._acted = self._window_with(obs["images"]), True
        return self.agent.act({**obs, "images": _joined([self._window])})[-1:]

    def predict(self, obs: Observation) -> Any:
        if not _is_single(obs) or self.agent.predicts_per_image or not self.agent.adapts:
            return self.agent.predict(obs)
        return self.agent.predict({**obs, "images": self._window_with(obs["images"])})[-1:]

    def probes(self) -> Mapping[str, float]:
        # An agent may count on having acted before it is asked.
        return self.agent.probes() if self._acted else {}

    def _on_shift(self) -> None:
        self._window, self._seen = None, 0
        self.agent.on_shift()

    def _window_with(self, image: Any) -> Any:
        """Oldest first, and always a new array: callers and agents may write to theirs."""
        return _joined([image] if self._window is None else [self._window, image])[-self.length :]


class PeriodicReset(Wrapper):
    """Resets the agent after every `length`-th batch. Its generator runs on."""

    def setup(self) -> None:
        self._batches = 0
        self._fitted_on: Tensor | None = None
        self._last_probes: Mapping[str, float] | None = None
        self.predicts_per_image = self.agent.predicts_per_image

    def act(self, obs: Observation) -> Any:
        answer = self.agent.act(obs)
        self._batches += 1
        self._last_probes = None
        if self._batches % self.length == 0:
            self._last_probes = read_probes(self.agent)
            self._start_again()
        return answer

    def predict(self, obs: Observation) -> Any:
        return self.agent.predict(obs)

    def probes(self) -> Mapping[str, float]:
        return self.agent.probes() if self._last_probes is None else self._last_probes

    def _fit(self, images: Tensor) -> None:
        self._fitted_on = images
        self.agent.fit(images.clone())

    def _start_again(self) -> None:
        draws = self.agent.generator.get_state()
        self.agent.reset()
        if self._fitted_on is not None:
            self.agent.fit(self._fitted_on.clone())
        self.agent.generator.set_state(draws)


class Compiled(Wrapper):
    """A reset makes a new model, which is compiled again."""

    def setup(self) -> None:
        self.predicts_per_image = self.agent.predicts_per_image
        vars(self.agent)["accelerated"] = False  # the compiler records its own CUDA graphs
        self.agent.model.compile(mode="reduce-overhead" if self.device.type == "cuda" else None)

    def act(self, obs: Observation) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return self.agent.act(obs)

    def predict(self, obs: Observation) -> Any:
        return self.agent.predict(obs)


def _is_single(obs: Observation) -> bool:
    return len(obs["images"]) == 1 and "support_images" not in obs


def _joined(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[-1], Tensor) else np.concatenate(parts)
