"""Times `shiftbench report` on made-up results the size of the cifar10 board.

python benchmarks/reporting.py [FOLDER]
"""

import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shiftbench.store import store_trace
from shiftbench.traces import AgentFacts, Conditions, Record, StreamFacts, Trace

CLASSES = tuple(f"class {number}" for number in range(10))


class Shape(NamedTuple):
    samples: int
    domains: int
    laps: int = 1
    open: bool = False
    batch_size: int = 64


STREAMS = {
    "continual": Shape(15_000, 15),
    "gradual": Shape(3600, 5),
    "mixed": Shape(3000, 15),
    "dirichlet": Shape(3000, 3),
    "imbalanced": Shape(3000, 6),
    "small-batch": Shape(3000, 5, batch_size=2),
    "recurring": Shape(16_000, 5, laps=10, batch_size=4),
    "open-set": Shape(3000, 4, open=True),
    "partial": Shape(3000, 4),
    "everything": Shape(3000, 5, open=True),
    "clean": Shape(3000, 1),
}


class Timing(NamedTuple):
    runs: int
    seconds: float
    cpu_seconds: float


def made_up_trace(agent: int, stream: str, seed: int) -> Trace:
    """Agents differ in skill and cost, and every fourth one decays."""
    shape, position = STREAMS[stream], list(STREAMS).index(stream)
    length, choices = shape.samples, 6 if shape.open else len(CLASSES)
    plan, own = np.random.default_rng([position, seed]), np.random.default_rng([agent, position])
    visit = np.arange(length) * shape.domains * shape.laps // length
    starts = np.flatnonzero(np.diff(visit, prepend=-1)).tolist()
    domain, label = visit % shape.domains, plan.integers(len(CLASSES), size=length)
    target, difficulty = np.minimum(label, choices), plan.random(length)
    ease = np.random.default_rng(position).uniform(0.3, 0.8, shape.domains)[domain]
    skill = 0.2 * np.sin(agent) + own.normal(0.05, 0.04, shape.domains)[domain]
    decay = np.arange(length) / 30_000 * (agent % 4 == 3)
    luck = np.random.default_rng([agent, position, seed]).random((3, length))
    right = 0.8 * difficulty + 0.2 * luck[0] < ease + skill - decay
    wrong = (target + 1) % choices
    samples = {
        "label": label,
        "target": target,
        "domain": domain,
        "episode": np.zeros(length),
        "prediction": np.where(right, target, wrong),
        "source_prediction": np.where(difficulty < ease, target, wrong),
    }
    samples = {name: column.astype(np.uint8) for name, column in samples.items()}
    floats = {"severity": np.full(length, 5), "confidence": luck[1], "unknown_score": luck[2]}
    samples |= {name: column.astype(np.float16) for name, column in floats.items()}
    seen = np.arange(shape.batch_size, length, shape.batch_size)
    probes = {"entropy": np.column_stack([seen, 1 - ease[seen]])} if agent % 3 == 0 else {}
    domains = tuple(f"corruption {number}" for number in range(shape.domains))
    record = Record(
        conditions=Conditions(
            suite="made-up",
            suite_version=1,
            split="scored",
            plan=f"{stream} {seed}",
            data="",
            model_name="model",
            source_model="",
            threshold_plan=None,
        ),
        stream=StreamFacts(
            name=stream,
            position=position,
            description="Made-up answers",
            classes=CLASSES,
            domains=domains,
            choices=choices,
            few_shot=False,
            shifts=tuple((start, domains[domain[start]]) for start in starts),
            unknown_from=0 if shape.open else None,
            lap_starts=tuple(starts[:: shape.domains]) if shape.laps > 1 else (),
        ),
        agent=AgentFacts(
            label=f"agent-{agent}",
            settings={},
            code="",
            mode="online",
            source_data=False,
            own_checkpoint=False,
            frozen_form=None,
            controls=(),
        ),
        seed=seed,
        status="ok",
        error=None,
        checkpoint=None,
        threshold=None,
        seconds=1.12**agent,
        source_seconds=1.0,
        device="cpu",
        versions={},
        created=datetime.now(UTC),
    )
    return Trace(record, samples, probes)


def time_report(folder: Path, agents: int = 32, seeds: int = 3) -> Timing:
    """Store made-up runs in `folder`, and time the whole command on them with its defaults."""
    runs = [(a, stream, seed) for a in range(agents) for stream in STREAMS for seed in range(seeds)]
    for run in runs:
        store_trace(folder, made_up_trace(*run))
    command = [sys.executable, "-m", "shiftbench", "report", str(folder)]
    before, start = os.times(), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, after = time.perf_counter() - start, os.times()
    cpu = sum(getattr(after, n) - getattr(before, n) for n in ("children_user", "children_system"))
    return Timing(len(runs), seconds, cpu)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        timing = time_report(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
    print(f"{timing.runs:,} runs: {timing.seconds:.1f} s, {timing.cpu_seconds:.1f} s of CPU time")
