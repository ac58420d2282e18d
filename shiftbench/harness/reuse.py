"""The evidence on which a stored run is reused: its key, its inputs and a replay."""

from collections.abc import Iterable

import numpy as np

from shiftbench.harness.jobs import Outcome
from shiftbench.inputs import are_unchanged
from shiftbench.traces import AgentFacts, Trace

CONFIDENCE_TOLERANCE = 1e-3
"""Traces store confidences in half precision."""


def index_reusable(traces: Iterable[Trace]) -> dict[str | None, Trace]:
    """Return, by key, the runs that did not fail and whose inputs are unchanged."""
    return {
        trace.record.key: trace
        for trace in traces
        if trace.record.key
        and trace.record.status != "failed"
        and are_unchanged(trace.record.inputs)
    }


def find_latest_revision(agent: AgentFacts, traces: Iterable[Trace]) -> int:
    """Return the highest revision among the runs of this code, state and label."""
    stored = (trace.record.agent for trace in traces if trace.label == agent.label)
    version = agent.code, agent.state
    return max(
        (facts.revision for facts in stored if (facts.code, facts.state) == version), default=0
    )


def matches_replay(trace: Trace, replay: Outcome) -> bool:
    """Whether `replay` gave the predictions and confidences that `trace` begins with."""
    if replay.prefix is None:
        return False
    prediction, confidence = replay.prefix
    stored = {name: column[: len(prediction)] for name, column in trace.samples.items()}
    return np.array_equal(stored["prediction"], prediction) and np.allclose(
        stored["confidence"], confidence, rtol=0, atol=CONFIDENCE_TOLERANCE
    )
