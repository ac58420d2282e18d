"""The CUDA tests and the GPU speed goals, most important first. It needs CIFAR-10 and an idle GPU.

python benchmarks/gpu.py [STAGE ...] [--out DIRECTORY] [--dry-run]

Each stage stores its result, so the same command continues after an interruption.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import Annotated, Any

import agents
import leaderboard
import pandas as pd
import typer
from agents import Case

ROOT = Path(__file__).parent.parent
AGENTS = [*agents.AGENTS, "kin"]
CASES = {
    "resnet20-200": Case("resnet20", 200, 300),
    "resnet20-64": Case("resnet20", 64, 200),
    "resnet20-4": Case("resnet20", 4, 200),
    "wrn-200": Case("wrn-28-10", 200, 16, training_steps=60),
    "resnet50-64": Case("resnet50", 64, 20, 224, training_steps=100),
    "vit-64": Case("vit_base_patch16_224", 64, 16, 224, training_steps=100),
}
Rows = list[dict[str, Any]]


def run_tests(paths: list[str], is_dry_run: bool) -> Rows:
    """On a dry run, the CUDA tests are collected and skipped."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", *paths]
    subprocess.run([*command, f"--numprocesses={0 if is_dry_run else 8}"], cwd=ROOT, check=True)
    return []


def measure_agents(case: Case, names: list[str], precision: str, is_dry_run: bool) -> Rows:
    if is_dry_run:
        case = case._replace(batch_size=2, step_count=2, training_steps=case.training_steps and 1)
        names = names[:3] if case.training_steps else names  # the others take minutes on a CPU
        names = names if precision == "float32" else names[:1]
    device = "cpu" if is_dry_run else "cuda"
    return agents.call_in_fresh_process(agents.measure_case, case, names, device, precision, False)


def measure_leaderboard(is_dry_run: bool) -> Rows:
    full_size = "cifar10-full", ["continual"], "cuda"
    arguments = ("starter", ["partial"], "cpu") if is_dry_run else full_size
    seconds, rows = leaderboard.measure(*arguments)
    plain_seconds = sum(row["plain seconds"] for row in rows)
    total = {"plain seconds": plain_seconds, "our seconds": seconds}
    return [*rows, {"agent": "all", **total, "ratio": plain_seconds / seconds}]


STAGES: dict[str, Callable[[bool], Rows]] = {
    "graph-tests": partial(run_tests, ["tests/fast"]),
    **{name: partial(measure_agents, case, AGENTS, "float32") for name, case in CASES.items()},
    "leaderboard": measure_leaderboard,
    "other-tests": partial(run_tests, ["--ignore=tests/fast"]),
    **{
        f"{name}-bfloat16": partial(measure_agents, CASES[name], ["bn", "tent"], "bfloat16")
        for name in ("wrn-200", "resnet50-64", "vit-64")
    },
}


def main(
    stages: Annotated[list[str] | None, typer.Argument(help=", ".join(STAGES))] = None,
    out: Path = Path("results/gpu-benchmark"),
    dry_run: Annotated[bool, typer.Option(help="Run every stage briefly on the CPU.")] = False,
) -> None:
    if unknown := set(stages or ()) - STAGES.keys():
        raise typer.BadParameter(f"Unknown stages: {sorted(unknown)}.")
    (directory := out / "dry-run" if dry_run else out).mkdir(parents=True, exist_ok=True)
    ratios, failed_stages = [], []
    for name in stages or STAGES:
        path, start = directory / f"{name}.json", perf_counter()
        if not path.exists():
            try:
                path.with_suffix(".partial").write_text(json.dumps(STAGES[name](dry_run)))
            except (subprocess.CalledProcessError, RuntimeError) as error:
                failed_stages.append(name)
                print(f"{name} failed: {error}", flush=True)
                continue
            path.with_suffix(".partial").replace(path)
        table = pd.DataFrame(json.loads(path.read_text()))
        print(f"\n{name}: {perf_counter() - start:.0f} s")
        print(table.to_markdown(index=False, floatfmt=".2f"), flush=True)
        ratios += list(table["ratio"]) if name in CASES else []
    if ratios:
        print(f"\nAgents: geometric mean {geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    if failed_stages:
        sys.exit(f"Failed: {', '.join(failed_stages)}")


if __name__ == "__main__":
    typer.run(main)
