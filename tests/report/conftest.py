from pathlib import Path

import numpy as np
import pytest

from shiftbench.files import shipped_boards
from shiftbench.store import stored_traces
from shiftbench.traces import Trace, read_trace


@pytest.fixture(scope="session")
def trace_of():
    """Makes a two-class trace from which answers are right. Dicts change parts of its record."""
    template = read_trace(Path(__file__).parent / "format-1/traces/open-set/tent.0.npz").record

    def make(label, correct, source_correct=True, *, samples=(), probes=(), **changes):
        target = np.arange(len(correct)) % 2
        columns = {name: np.zeros(len(target), int) for name in ("domain", "severity", "episode")}
        columns |= {"label": target, "target": target}
        columns["prediction"] = np.where(correct, target, 1 - target)
        columns["source_prediction"] = np.where(source_correct, target, 1 - target)
        defaults = {
            "conditions": {"suite": "made-up"},
            "stream": {"name": "s", "choices": 2, "unknown_from": None, "shifts": ((0, "fog"),)},
            "agent": {"label": label},
        }
        for part, values in defaults.items():
            update = values | changes.get(part, {})
            changes[part] = getattr(template, part).model_copy(update=update)
        return Trace(template.model_copy(update=changes), columns | dict(samples), dict(probes))

    return make


@pytest.fixture(scope="session")
def runs_of(trace_of):
    """Makes an agent's runs of 100 samples from how many it gets right with each seed."""

    def make(label, rights, name="s", stream=(), **changes):
        time, facts = np.arange(100), {"name": name, **dict(stream)}
        return [
            trace_of(label, time < right, time < 50, stream=facts, seed=seed, **changes)
            for seed, right in enumerate(rights)
        ]

    return make


@pytest.fixture(scope="session")
def newcomer():
    """A user's agent on one stream and seed of the starter suite: tent's answers, renamed."""
    (tent,) = (
        t for t in stored_traces(shipped_boards()["starter"], ("open-set", 1)) if t.label == "tent"
    )
    agent = tent.record.agent.model_copy(update={"label": "mine"})
    return Trace(tent.record.model_copy(update={"agent": agent}), tent.samples)
