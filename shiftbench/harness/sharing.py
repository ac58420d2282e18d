"""Work that need not be done: answers that the source model gave, and batches that can merge."""

import inspect

from shiftbench.agents.agent import Agent, Frozen
from shiftbench.agents.spec import AgentSpec
from shiftbench.agents.wrappers import Wrapping
from shiftbench.settings import Settings


class SourceModel(Frozen):
    adapts = False


SOURCE = AgentSpec("source", SourceModel, Settings(), None)
"""The frozen source model, which every agent's stability is measured against."""
METHODS = {name for name, _ in inspect.getmembers(Frozen, inspect.isfunction)}


def is_the_source_model(spec: AgentSpec) -> bool:
    """Whether the agent changes nothing about the source model's job, whatever its name."""
    plain = spec.recipe is None and spec.wrapping == Wrapping() and not spec.agent.adapts
    return plain and _inherits(spec.agent, METHODS | {"accelerated"})


def answers_per_image(agent: Agent) -> bool:
    """Whether its answers are the same in any batch and at any time, and it reports no more."""
    return not agent.adapts and _inherits(type(agent), {"act", "probes", "fit", "on_shift"})


def _inherits(agent: type[Agent], names: set[str]) -> bool:
    return all(getattr(agent, name, None) is getattr(Frozen, name) for name in names)
