"""No setting that `tune` can choose disables a shipped agent."""

from itertools import product

import pytest
import torch

import shiftbench as sb
from shiftbench.agents.registry import AGENTS
from shiftbench.agents.search import search_space
from shiftbench.agents.spec import parse_agents

SPECS = [spec for name in AGENTS.names() for spec in parse_agents(name) if search_space(spec)]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_searched_rates_are_positive(spec):
    for name, axis in search_space(spec).items():
        assert hasattr(axis, "choices") or axis.low > 0, name


@pytest.mark.parametrize(
    "spec",
    [spec for spec in SPECS if set(search_space(spec)) != {"lr"} and spec.recipe is None],
    ids=lambda spec: spec.name,
)
def test_every_corner_of_the_search_space_changes_predictions(spec, starter, digits):
    model, source = starter.source_model("ten-digits"), starter.source_data("ten-digits")
    first, second = ({"images": digits[start : start + 64]} for start in (0, 64))
    unadapted = sb.make_agent("bn", model).act(second)
    space = search_space(spec)
    extremes = [getattr(axis, "choices", None) or (axis.low, axis.high) for axis in space.values()]
    for values in product(*extremes):
        settings = dict(zip(space, values, strict=True))
        agent = sb.make_agent(
            spec.name, model, source=source.select(slice(0, None, 10)), **settings
        )
        agent.act(first)
        assert not torch.allclose(agent.act(second), unadapted, atol=1e-3), settings
