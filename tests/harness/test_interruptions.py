"""Kills, full disks and neighbours cost time, and never a result."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.harness.snapshots import Snapshots, users_secret
from shiftbench.harness.workspace import Workspace
from shiftbench.store import stored_traces

posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")

RESTLESS = """
    import random
    import time

    @sb.register("restless")
    class Restless(sb.Agent):
        "Its answers depend on every kind of state that a job has."

        def setup(self):
            self.head = nn.Linear(3, sb.classifier_of(self.model).out_features)
            self.model = None
            self.optimizer = torch.optim.Adam(self.head.parameters(), 0.1)
            self.steps = 0

        def predict(self, obs):
            return self.head(self.images(obs).mean((2, 3))).softmax(1)

        def act(self, obs):
            time.sleep(0.01)
            scores = self.predict(obs)
            noise = random.random() + np.random.rand() + torch.rand(1, generator=self.generator)
            self.loss = (scores * torch.randn_like(scores) * noise).sum()
            self.loss.backward()
            self.steps += 1
            if self.steps % 3 == 0:  # so that gradients wait between batches
                self.optimizer.step()
                self.optimizer.zero_grad()
            return scores

        def probes(self):
            return {"loss": self.loss}
"""
KILLED_AGAIN_AND_AGAIN = """
import os, random, signal, sys, time
from pathlib import Path
import torch
import shiftbench as sb
from shiftbench.harness import loop, snapshots
from shiftbench.harness.runner import Runner
from shiftbench.harness.selection import select_agents

suite, agent, out = sys.argv[1:]
loop.SECONDS_BETWEEN_READS = snapshots.SECONDS_BETWEEN_SAVES = 0
snapshots.LARGEST_SHARE_OF_TIME = 0.5
benchmark = sb.load_benchmark(suite)
specs = select_agents(benchmark.suite, [agent])
cells, cpu = [("drift", 0), ("open", 0)], torch.device("cpu")
source_specs = select_agents(benchmark.suite, ["bn"])
unbroken = Runner(benchmark, cells, Path(out + "-unbroken"), cpu)
unbroken.run(source_specs, 0)
unbroken.run(specs, 0)
runner, delays = Runner(benchmark, cells, Path(out), cpu), random.Random(0)

def run_until_finished(specs):
    for attempt in range(1, 200):
        if not (child := os.fork()):
            runner.run(specs, 0)
            os._exit(0)
        time.sleep(delays.uniform(0.02, 0.06) * attempt)
        os.kill(child, signal.SIGKILL)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            return os.waitstatus_to_exitcode(status)
    return "It never finished."

# With no agents but shipped ones, the source model's jobs too run in the killed process.
sys.exit(run_until_finished(source_specs) or run_until_finished(specs))
"""


def leftovers(out):
    return [*out.rglob(".*"), *out.glob("cache/run-*"), *out.glob("cache/unfinished/*")]


@posix
def test_a_run_killed_at_random_points_equals_an_unbroken_one(
    small_suite, agent_file, tmp_path, answers_of
):
    extras = 'batch_size = 6\nspeed = { cost = 2, missed = "random" }\nclean_probe.samples = 8\n'
    text = small_suite.read_text().replace("[streams.drift]\n", f"[streams.drift]\n{extras}")
    for table in ("[streams.open]\n", "[tuning.tune]\n"):
        text = text.replace(table, f"{table}batch_size = 4\n")
    small_suite.write_text(text)
    arguments = [small_suite, agent_file(RESTLESS), out := tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", KILLED_AGAIN_AND_AGAIN, *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "restless on" in done.stderr
    assert "cannot be saved" not in done.stderr
    unbroken = stored_traces(tmp_path / "out-unbroken")
    assert [trace.record.status for trace in unbroken] == ["ok"] * 4
    assert answers_of(stored_traces(out)) == answers_of(unbroken)
    assert leftovers(out) == []


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@posix
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_leaves_no_worker_and_no_scratch(small_suite, agent_file, tmp_path, stop):
    note, out = tmp_path / "worker", tmp_path / "out"
    file = agent_file(f"""
        import os, pathlib, time

        @sb.register("stuck")
        class Stuck(sb.Agent):
            def act(self, obs):
                pathlib.Path({str(note)!r}).write_text(str(os.getpid()))
                time.sleep(200)
    """)
    options = ["--agent", file, "--stream", "drift", "--out", out, "--workers", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "shiftbench", "run", small_suite, *options],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            wait_until(lambda: note.exists() and note.read_text())
            assert leftovers(out)
        finally:
            run.send_signal(getattr(signal, stop))
    wait_until(lambda: not is_running(note.read_text()))
    assert leftovers(out) == []


def test_a_full_disk_stops_the_run_and_loses_nothing(run_jobs, tmp_path, monkeypatch, answers_of):
    def fill(path, *_, **__):
        Path(path).write_text("half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    def save(path, **arrays):
        (fill if path.is_relative_to(tmp_path / "out/traces") else whole)(path, **arrays)

    before, whole = run_jobs("ptbn"), np.savez_compressed
    with monkeypatch.context() as full:
        full.setattr(np, "savez_compressed", save)
        full.setattr(Path, "write_bytes", fill)
        with pytest.raises(sb.InputError, match=r"ptbn.0.npz: the disk is full"):
            run_jobs("ptbn", force=True)
    assert answers_of(stored_traces(tmp_path / "out")) == answers_of(before.values())
    assert leftovers(tmp_path / "out") == []


def test_runs_share_a_folder_only_if_they_are_comparable(run_jobs, small_suite, tmp_path):
    claims = list(run_jobs("bn", out="elsewhere").values())
    with Workspace(tmp_path / "out").running(claims) as scratch:
        run_jobs("bn", streams=["episodes"])
        assert stored_traces(scratch)
        small_suite.write_text(small_suite.read_text().replace("420", "400"))
        with pytest.raises(sb.InputError, match="the plan of stream 'drift' differs"):
            run_jobs("bn")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_only_a_whole_snapshot_of_this_user_and_job_is_unpickled(tmp_path):
    file, sign = tmp_path / "job", tmp_path / "unpickled"
    mine, theirs = (Snapshots(file, secret, "job", 0) for secret in (users_secret(), b"other"))
    theirs.save(Touches(sign))
    assert mine.load() is None
    file.write_bytes(pickle.dumps(Touches(sign)))
    assert mine.load() is None
    mine.save(Touches(sign))
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    assert mine.load() is None
    assert not sign.exists()
    file.write_bytes(whole)
    Snapshots(file, users_secret(), "job", 0).load()
    assert sign.exists()


def test_a_snapshot_keeps_shared_memory_gradients_and_an_optimisers_own_state(tmp_path):
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad, optimizer = torch.full((4,), 3.0), torch.optim.SGD([weight], 1)
    optimizer.extra = 7
    snapshots = Snapshots(tmp_path / "job", b"secret", "job", 0)
    snapshots.save((weight.data[:2], optimizer))
    view, optimizer = snapshots.load()
    optimizer.step()
    assert (view.tolist(), optimizer.extra) == ([-2, -2], 7)


@pytest.mark.parametrize(
    "state",
    [
        lambda: (step for step in range(3)),
        lambda: torch.ones(2, requires_grad=True).exp(),
        lambda: (whole := np.zeros(4), whole[:2]),
    ],
)
def test_state_that_would_not_come_back_as_it_was_is_not_saved(tmp_path, capfd, state):
    snapshots = Snapshots(tmp_path / "job", b"secret", "job", 0)
    snapshots.save(state())
    assert (snapshots.load(), snapshots.due) == (None, False)
    assert "would start again" in capfd.readouterr().err
