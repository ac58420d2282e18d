"""Every registered agent runs every protocol."""

import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.agents.registry import AGENTS
from shiftbench.agents.spec import parse_agents
from shiftbench.harness import snapshots
from shiftbench.harness.runner import Runner
from shiftbench.streams.protocols import PROTOCOLS
from shiftbench.traces import Numerics

NAMES = AGENTS.names()
BUDGETS = ("epochs", "chunks", "episodes")
"""Settings whose names end like this say how long something is trained."""


def hurried(name):
    (spec,) = parse_agents(name)
    budgets = {key: 1 for key in spec.values if key.endswith(BUDGETS)}
    return parse_agents(name, {name: budgets})[0]


@pytest.fixture(scope="module")
def benchmark(tiny_suite):
    return sb.load_benchmark(tiny_suite)


@pytest.fixture(scope="module")
def traces(benchmark, tmp_path_factory):
    """One runner for all agents, so that the source model answers each stream once."""
    specs, found = [hurried(name) for name in NAMES], []
    for oracle in (False, True):
        streams = benchmark.suite.streams.items()
        cells = [(name, 0) for name, stream in streams if stream.reset_at_shifts == oracle]
        runner = Runner(benchmark, cells, tmp_path_factory.mktemp("out"), torch.device("cpu"))
        with pytest.MonkeyPatch.context() as patch:
            # Controls are registered agents too, and would come with their full budgets.
            patch.setattr("shiftbench.harness.runner.companions", lambda *_: [])
            found += runner.run(specs, workers=0)
    return found


def test_the_tiny_suite_has_every_protocol(benchmark):
    streams = benchmark.suite.streams.values()
    assert {name for stream in streams for name in stream.protocol} == PROTOCOLS.keys()


@pytest.mark.parametrize("name", NAMES)
def test_an_agent_answers_every_sample_of_every_protocol(benchmark, traces, name):
    runs = {trace.cell[0]: trace for trace in traces if trace.label == name}
    assert {stream: run.record.error for stream, run in runs.items() if run.record.error} == {}
    for stream, spec in benchmark.suite.streams.items():
        assert np.count_nonzero(runs[stream].samples["confidence"] > 0) == spec.samples
    assert runs["continual"].probes["clean_accuracy"][:, 0].tolist() == [0, 24]


@pytest.fixture
def run_continual(benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr("shiftbench.harness.runner.companions", lambda *_: [])

    def call(name, numerics=None):
        runner = Runner(benchmark, [("continual", 0)], tmp_path, torch.device("cpu"), numerics)
        return runner.run([hurried(name)], workers=0)

    return call


@pytest.mark.parametrize("name", NAMES)
def test_an_agent_resumes_as_if_it_had_never_stopped(
    run_continual, traces, answers_of, monkeypatch, capfd, name
):
    def save_and_stop(self, state):
        if self.name.startswith("source" if name == "bn" else name):
            save(self, state)
            raise KeyboardInterrupt

    save = snapshots.Snapshots.save
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(snapshots.Snapshots, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            run_continual(name)
    resumed = run_continual(name)
    assert "resuming continual after 8" in capfd.readouterr().err
    unbroken = [t for t in traces if (t.label, t.cell) == (name, ("continual", 0))]
    assert answers_of(resumed) == answers_of(unbroken)


@pytest.mark.parametrize("name", NAMES)
def test_an_agent_runs_in_bfloat16(run_continual, name):
    (trace,) = run_continual(name, Numerics(precision="bfloat16"))
    assert trace.record.status == "ok", trace.record.error
