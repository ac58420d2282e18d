"""Every executor gives the same scores, even if a worker is killed."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import shiftbench as sb
from shiftbench.executors import executor, local, parse_executor
from shiftbench.harness import snapshots
from shiftbench.harness.hardware import choose_executor

MORTAL = """
    import os, pathlib, signal, time
    from neighbour import STEP

    @sb.register("mortal")
    class Mortal(sb.Agent):
        def setup(self):
            self.batches = 0

        def act(self, obs):
            self.batches += STEP
            with open({log!r}, "a") as log:
                log.write(str(self.batches))
            if self.batches == 3 and (doom := pathlib.Path({doom!r})).exists():
                doom.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return self.logits(obs).softmax(1) + torch.rand(len(obs["images"]), 10)
"""


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
def test_a_killed_worker_resumes_under_every_executor(
    run_jobs, agent_file, tmp_path, answers_of, monkeypatch
):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(snapshots, "SECONDS_BETWEEN_SAVES", 0)
    log, doom = tmp_path / "log", tmp_path / "doom"
    agent_file("STEP = 1", "neighbour.py")
    file = agent_file(MORTAL.format(log=str(log), doom=str(doom)))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker, so that the source model's answers are reused
    try:
        unbroken = run_jobs(file)
    finally:
        torch.set_num_threads(threads)
    assert log.read_text() == "1234567"
    for name in ("local", *(["ray"] if find_spec("ray") else []), "slurm:cluster=local"):
        log.unlink()
        doom.touch()
        next(tmp_path.glob("out/traces/drift/mortal.*")).unlink()
        traces = run_jobs(file, workers=1, executor=parse_executor(name))
        assert answers_of(traces.values()) == answers_of(unbroken.values()), name
        assert log.read_text() in ("123234567", "12334567"), name


def test_slurm_is_asked_for_what_the_user_chose(tmp_path, monkeypatch):
    for command, body in {"srun": "", "sbatch": f'cp "$1" {tmp_path}/asked; exit 1'}.items():
        (tmp_path / command).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / command).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    slurm = parse_executor("slurm:partition=a,b,minutes=30,gpus=1,setup=module load cuda")
    with pytest.raises(sb.InputError, match="Slurm refused the jobs"):
        next(slurm.map(abs, [1, 2, 3], 2, torch.device("cuda")))
    lines = (tmp_path / "asked").read_text().splitlines()
    options = ["partition=a,b", "time=30", "gpus-per-node=1", "array=0-2%2", "mem=8GB"]
    assert {*(f"#SBATCH --{option}" for option in options), "module load cuda"} <= set(lines)


def test_no_cluster_library_is_imported_until_it_is_used():
    code = "import sys, shiftbench.api; sys.exit(bool({'ray', 'submitit'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["ray", "slurm"])
def test_a_missing_extra_is_named(name, monkeypatch):
    monkeypatch.setattr(executor, "find_spec", lambda _: None)
    with pytest.raises(sb.InputError, match=rf'pip install "shiftbench\[{name}\]"'):
        sb.run(executor=name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "slrum"}, "Did you mean 'slurm'"),
        ({"executor": "ray:adress=x"}, "Did you mean 'address'"),
        ({"executor": "ray:gpus"}, "Write each option once"),
        ({"executor": "slurm:cluster=local", "workers": 0}, "conflicts with 'slurm:cluster=local'"),
        (
            {"executor": "slurm:cluster=local,gpus=1", "device": "cpu"},
            "conflicts with 'slurm:cluster=local,gpus=1'",
        ),
        ({"precision": "float16"}, "Unknown precision"),
        ({"tf32": True, "device": "cpu"}, "--tf32 chooses GPU kernels"),
    ],
)
def test_bad_choices_are_refused_by_name(options, message):
    with pytest.raises(sb.InputError, match=message):
        sb.run(**options)


def test_a_login_node_needs_no_gpu_to_send_jobs_to_one():
    cluster, here = choose_executor("slurm:cluster=local", "cuda", None)
    assert (cluster.gpus, cluster.job_device(here).type) == (1, "cuda")


def test_workers_take_the_visible_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(local, "cpu_count", lambda: 64)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    every, one = torch.device("cuda"), torch.device("cuda:1")
    seen = [local.worker_environment(slot, every)["CUDA_VISIBLE_DEVICES"] for slot in range(3)]
    assert seen == ["3", "5", "3"]
    assert "CUDA_VISIBLE_DEVICES" not in local.worker_environment(0, one)
    assert (local.default_workers(every), local.default_workers(one)) == (2, 1)


class Greedy(sb.Agent):
    def act(self, obs):
        return torch.empty(2**60, dtype=torch.uint8)


def test_a_job_out_of_memory_fails_alone_with_advice(run_jobs):
    traces = run_jobs(Greedy, "bn")
    assert "fewer --workers" in traces["Greedy", "drift"].record.error
    assert traces["bn", "drift"].record.status == "ok"
