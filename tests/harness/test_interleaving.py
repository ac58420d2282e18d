"""Interleaved jobs must score as they do alone. On a CPU, a fake stands for the CUDA calls."""

from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch

import shiftbench as sb
from shiftbench.executors import Local
from shiftbench.harness import interleaving, loop, pool
from shiftbench.harness.jobs import Workbench

AGENTS = ("ptbn", "tent", "roid", "adabn")
STREAMS = ("drift", "open")


class FakeGpu:
    free_bytes = 2**30

    def __init__(self, device):
        pass

    def use_stream(self, key):
        return nullcontext()

    def release_stream(self, key):
        pass

    def synchronize(self):
        pass

    def get_allocated_bytes(self):
        return 0

    def get_free_and_total_bytes(self):
        return self.free_bytes, 2**30


@pytest.fixture
def interleave(monkeypatch):
    """Return a function that switches interleaving on, and returns a log of each slice's agent."""

    def enable():
        agents, advance = [], loop.Playback.advance

        def log_slice(self, env):
            agents.append(type(self._agent).__name__)
            torch.rand(1)  # no job may see another's draws
            return advance(self, env)

        monkeypatch.setitem(interleaving.DEVICE_CLASSES, "cpu", FakeGpu)
        monkeypatch.setattr(loop, "SLICE_STEPS", 1)
        monkeypatch.setattr(loop.Playback, "advance", log_slice)
        return agents

    return enable


def count_switches(agents):
    return sum(a != b for a, b in pairwise(agents))


def test_interleaved_jobs_score_as_they_do_alone(run_jobs, answers_of, interleave):
    expected = answers_of(run_jobs(*AGENTS, streams=STREAMS, out="alone").values())
    agents, random_state = interleave(), torch.get_rng_state()
    assert answers_of(run_jobs(*AGENTS, streams=STREAMS).values()) == expected
    assert count_switches(agents) > len(agents) / 2
    assert torch.equal(torch.get_rng_state(), random_state)


def test_jobs_run_in_turn_when_memory_is_short(run_jobs, interleave, monkeypatch):
    agents = interleave()
    monkeypatch.setattr(FakeGpu, "free_bytes", 2**20)
    run_jobs(*AGENTS)
    assert count_switches(agents) == len(AGENTS)


def test_job_out_of_memory_is_repeated_alone(run_jobs, interleave, monkeypatch):
    def deploy_agent(self, job):
        if job.spec.name == "tent" and not attempts:
            attempts.append(job)
            raise torch.OutOfMemoryError
        return original(self, job)

    agents, attempts, original = interleave(), [], Workbench._agent
    monkeypatch.setattr(Workbench, "_agent", deploy_agent)
    assert {trace.record.status for trace in run_jobs(*AGENTS).values()} == {"ok"}
    assert set(agents[agents.index("Tent") :]) == {"Tent"}


def test_jobs_that_ended_survive_the_death_of_their_group(
    run_jobs, answers_of, interleave, monkeypatch
):
    def map_and_die_once(self, function, items, *arguments):
        for item in items:
            result = function(item)
            yield item, "The worker died." if isinstance(item, list) else result

    expected = answers_of(run_jobs(*AGENTS, out="alone").values())
    agents = interleave()
    run_jobs(*AGENTS, out="reference")
    slice_count = len(agents)
    monkeypatch.setattr(Local, "map", map_and_die_once)
    monkeypatch.setattr(pool.ImportContext, "apply", lambda self: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert answers_of(run_jobs(*AGENTS, workers=1).values()) == expected
    assert len(agents) == 2 * slice_count


@pytest.mark.cuda
def test_gpu_scores_and_costs_do_not_depend_on_other_jobs(small_suite, answers_of, tmp_path):
    small_suite.write_text(
        small_suite.read_text()
        + "[streams.long]\nsamples = 19200\nreuse_images = true\n"
        + 'schedule = { kind = "sequence", domains = ["fog", "snow"] }\n'
    )

    def run_tent(out, *others):
        results = sb.run(small_suite, ["tent", *others], streams="long", out=tmp_path / out)
        assert not results.failures
        return next(trace for trace in results.traces if trace.label == "tent")

    alone, together = run_tent("alone"), run_tent("together", "eta", "sar", "roid", "adabn")
    assert answers_of([alone]) == answers_of([together])
    assert together.record.peak_memory == pytest.approx(alone.record.peak_memory, rel=0.25)
