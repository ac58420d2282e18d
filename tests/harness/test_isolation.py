"""No user's code affects another agent's run, the source model's, or its own next job."""

import os
import sys
import time
from functools import partial

import pytest
import torch
from torch import nn

import shiftbench as sb
from shiftbench.executors import child_process, parse_executor
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.patches import LibrarySnapshot

PATCH = """
    import os

    def forward(self, x):
        return nn.functional.batch_norm(x, None, None, self.weight, self.bias, True)

    def patch():
        nn.BatchNorm2d.forward = forward
        nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 1)
        os.environ["SHIFT"] = "3"
"""
PATCHING_AT_IMPORT = """
    patch()

    @sb.register("at-import")
    class AtImport(sb.Frozen):
        adapts = False
"""
PATCHING_LATER = """
    @sb.register("in-setup")
    class InSetup(sb.Frozen):
        def setup(self):
            patch()

    @sb.register("in-training")
    class InTraining(sb.Frozen):
        adapts = False

        class Recipe(sb.Recipe):
            def train(self, model, source):
                patch()
"""
BYSTANDER = """
    import os

    @sb.register("bystander")
    class Bystander(sb.Frozen):
        def act(self, obs):
            return super().act(obs).roll(int(os.environ.get("SHIFT", 0)), 1)
"""
COUNTING = """
    import os
    import counter

    @sb.register("counting")
    class Counting(sb.Agent):
        def setup(self):
            counter.CALLS.append(1)

        def act(self, obs):
            return torch.eye(10)[[len(counter.CALLS)] * len(obs["images"])]

        def probes(self):
            return {"pid": os.getpid()}
"""
HANGING = """
    import signal, time

    @sb.register("hanging")
    class Hanging(sb.Frozen):
        def act(self, obs):
            open(__file__ + ".log", "a").write("started")
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(600)
"""
TRAINED_MODEL = """
    dataset = "starter-digits"
    streams.a = { samples = 20, schedule = { kind = "sequence", domains = ["uci"] } }
    [models.own]
    architecture = "lenet"
    domain = "mnist"
    classes = ["0", "1"]
    training = { epochs = 1 }
"""


def get_predictions(traces, label):
    return traces[label, "drift"].samples["prediction"].tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_patches_affect_only_their_own_agent(run_jobs, agent_file, workers):
    expected = get_predictions(run_jobs("bn", out="alone"), "bn")
    files = [
        agent_file(PATCH + PATCHING_AT_IMPORT, "at_import.py"),
        agent_file(PATCH + PATCHING_LATER + BYSTANDER, "later.py"),
    ]
    libraries = LibrarySnapshot()
    traces = run_jobs(*files, "bn", workers=workers)
    for label in ("bn", "bystander", "in-training"):
        assert get_predictions(traces, label) == expected, label
    assert get_predictions(traces, "at-import") == get_predictions(traces, "in-setup") != expected
    assert not libraries.has_changed()
    assert "SHIFT" not in os.environ


def test_a_patch_in_the_calling_process_does_not_reach_source_training(tmp_path, monkeypatch):
    (suite := tmp_path / "suite.toml").write_text(TRAINED_MODEL)
    expected = model_fingerprint(sb.load_benchmark(suite, tmp_path / "clean").source_model("own"))
    with monkeypatch.context() as patch:
        patch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
        patch.setattr(nn.functional, "cross_entropy", lambda logits, *_, **__: logits.mean())
        results = sb.run(suite, "bn", data=tmp_path / "data", out=tmp_path / "out", workers=0)
    assert results.traces[0].record.conditions.source_model == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_each_job_starts_from_fresh_module_state(run_jobs, agent_file, workers):
    agent_file("CALLS = []", "counter.py")
    traces = run_jobs(agent_file(COUNTING), streams=["drift", "open"], workers=workers)
    assert set(get_predictions(traces, "counting")) == {1}
    assert (traces["counting", "drift"].probes["pid"][0, 1] == os.getpid()) == (workers == 0)


def test_each_job_starts_from_fresh_class_state(small_suite, tmp_path):
    class Counting(sb.Agent):
        count = 0

        def setup(self):
            type(self).count += 1

        def act(self, obs):
            return torch.eye(10)[[self.count] * len(obs["images"])]

    results = sb.run(small_suite, Counting, streams="drift", seeds=3, out=tmp_path, workers=0)
    assert [set(trace.samples["prediction"]) for trace in results.traces] == [{1}] * 3


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
@pytest.mark.parametrize(("executor", "workers"), [("local", 0), ("slurm:cluster=local", 1)])
def test_a_timeout_stops_and_names_only_the_hung_job(
    run_jobs, agent_file, capfd, executor, workers
):
    file = agent_file(HANGING)
    run_jobs("bn")
    traces = run_jobs(file, "bn", workers=workers, executor=parse_executor(executor), timeout=4)
    assert traces["bn", "drift"].record.status == "ok"
    assert "hanging on drift, seed 0: The job timed out after 4 s." in capfd.readouterr().err
    assert file.with_name(f"{file.name}.log").read_text() == "started"


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf")])
def test_an_invalid_timeout_is_refused(timeout):
    with pytest.raises(sb.InputError, match="timeout must be > 0"):
        sb.run(timeout=timeout)


def test_a_child_is_spawned_where_fork_is_unavailable(monkeypatch):
    monkeypatch.setattr(child_process, "sys", type("sys", (), {"platform": "darwin"}))
    assert child_process.call_in_child(os.getppid, timeout=60) == os.getpid()
    with pytest.raises(child_process.ProcessTimeoutError):
        child_process.call_in_child(partial(time.sleep, 600), timeout=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
def test_a_worker_that_has_used_a_gpu_is_not_forked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert child_process.call_in_child(os.getppid) == child_process.call_in_helper(os.getpid)
