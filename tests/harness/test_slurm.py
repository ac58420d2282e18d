"""The Slurm executor against mock commands. The test sets job states between two polls."""

import os
import pickle
import re
import subprocess
from itertools import count

import pytest
import torch

from shiftbench.executors import parse_executor, slurm, slurm_monitor

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses shell scripts")

COMMANDS = {
    "sbatch": 'n=$(ls *.sh 2>/dev/null | wc -l); cp "$1" $((n+1)).sh; echo Submitted job $((n+1))',
    "srun": "kill -USR2 $$",
    "scancel": 'echo "$1" >> cancelled',
    "squeue": "cat squeue.txt || exit 1; test -s squeue.txt || "
    "{ echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1; }",
    "sacct": "cat sacct.txt",
}


class MockCluster:
    """Answers only the state queries in `queries`. `states` has the state of each known job."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.monkeypatch = directory, monkeypatch
        self.queries, self.states = ["squeue", "sacct"], {}
        for name, body in COMMANDS.items():
            (directory / name).write_text(f"#!/bin/sh\ncd '{directory}'\n{body}\n")
            (directory / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
        for name in ("MAX_QUERY_INTERVAL_SECONDS", "RESULT_TIMEOUT_SECONDS"):
            monkeypatch.setattr(slurm_monitor, name, 0)

    def get_scripts(self):
        return sorted(self.directory.glob("*.sh"), key=lambda path: int(path.stem))

    def get_arrays(self):
        """Return the job ids and the throttle of each submission."""
        arrays = []
        for script in self.get_scripts():
            if match := re.search(r"--array=0-(\d+)%(\d+)", script.read_text()):
                job_ids = [f"{script.stem}_{task}" for task in range(int(match[1]) + 1)]
                arrays.append((job_ids, int(match[2])))
            else:
                arrays.append(([script.stem], 1))
        return arrays

    def complete_job(self, job_id):
        (submission,) = self.directory.glob(f"jobs/*/{job_id}_submitted.pkl")
        (item,) = pickle.loads(submission.read_bytes()).args
        result_file = submission.with_name(f"{job_id}_0_result.pkl")
        result_file.write_bytes(pickle.dumps(("success", 10 * item)))
        self.states[job_id] = "COMPLETED"

    def run(self, items, on_poll, workers=2, options=""):
        polls = count()

        def advance(_):
            poll_index = next(polls)
            assert poll_index < 100, "the executor hangs"
            on_poll(poll_index)
            rows = self.states.items()
            outputs = {
                "squeue": "".join(f"{job_id} {state.split()[0]}\n" for job_id, state in rows),
                "sacct": "JobID|State\n" + "".join(f"{job_id}|{state}\n" for job_id, state in rows),
            }
            for name in self.queries:
                (self.directory / f"{name}.txt").write_text(outputs[name])

        self.monkeypatch.setattr(slurm, "sleep", advance)
        executor = parse_executor(f"slurm:folder={self.directory / 'jobs'}{options}")
        return dict(executor.map(abs, items, workers, torch.device("cpu")))


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return MockCluster(tmp_path, monkeypatch)


@pytest.mark.parametrize("query", ["squeue", "sacct"])
def test_job_in_non_terminal_state_is_not_resubmitted(cluster, query):
    states = ["PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "REQUEUE_HOLD"]
    states += ["SIGNALING", "STAGE_OUT", "SPECIAL_EXIT", "COMPLETING"]

    def on_poll(index):
        if index < len(states):
            cluster.states["1"] = states[index]
        else:
            cluster.complete_job("1")

    cluster.queries = [query]
    assert cluster.run([1], on_poll) == {1: 10}
    assert len(cluster.get_scripts()) == 1


@pytest.mark.parametrize("query", ["squeue", "sacct"])
@pytest.mark.parametrize("state", ["TIMEOUT", "CANCELLED by 7", "PREEMPTED"])
def test_ended_job_is_retried_then_reported(cluster, query, state):
    cluster.queries, cluster.states = [query], {"1": state, "2": state}
    result = cluster.run([1], lambda _: None)[1]
    assert f"Job 2 ended without a result: {state.split()[0]}" in result
    assert (cluster.directory / "cancelled").read_text().split() == ["1", "2"]


def test_purged_job_ends_without_sacct(cluster):
    cluster.queries = ["squeue"]
    assert "no longer in the queue" in cluster.run([1], lambda _: None)[1]


def test_timed_out_job_ends_without_any_state_query(cluster):
    def on_poll(index):
        if index == 3:
            cluster.complete_job("1_0")
            variables = {"SLURM_ARRAY_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_ID": "9"}
            subprocess.run(["bash", cluster.get_scripts()[0]], env=os.environ | variables)

    cluster.queries = []
    results = cluster.run([1, 2], on_poll, options=",retries=0")
    assert results[1] == 10
    assert "Job 1_1 ended without a result" in results[2]


def test_late_result_is_awaited(cluster, monkeypatch):
    monkeypatch.setattr(slurm_monitor, "RESULT_TIMEOUT_SECONDS", 60)
    cluster.states["1"] = "COMPLETED"
    assert cluster.run([1], lambda index: index == 3 and cluster.complete_job("1")) == {1: 10}
    assert len(cluster.get_scripts()) == 1


@pytest.mark.parametrize("largest_array", [1000, 5])
def test_retries_and_later_arrays_stay_within_workers(cluster, monkeypatch, largest_array):
    monkeypatch.setattr(slurm, "LARGEST_ARRAY", largest_array)
    running_counts = []

    def on_poll(_):
        running = []
        for job_ids, throttle in cluster.get_arrays():
            active = [i for i in job_ids if cluster.states.setdefault(i, "PENDING") == "PENDING"]
            running += active[:throttle]
        running_counts.append(len(running))
        if running[0] in ("1_0", "1_1", "1_3"):
            cluster.states[running[0]] = "NODE_FAIL"
        else:
            cluster.complete_job(running[0])

    assert cluster.run(range(9), on_poll, workers=3) == {item: 10 * item for item in range(9)}
    assert running_counts == [3] * 10 + [2, 1]


@pytest.mark.parametrize(("options", "expected"), [("", []), (",wckey=lab", ["lab"])])
def test_wckey_is_sent_only_if_set(cluster, options, expected):
    cluster.run([1, 2], lambda _: [*map(cluster.complete_job, ["1_0", "1_1"])], options=options)
    assert re.findall(r"--wckey=(.*)", cluster.get_scripts()[0].read_text()) == expected
