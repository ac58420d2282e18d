"""Running experiments, and keeping their results in one file with a line for each run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

from filelock import FileLock
from pydantic import BaseModel, ValidationError

import shiftbench
from shiftbench.compute import repeatable
from shiftbench.errors import InputError
from shiftbench.executors import Local
from shiftbench.files import make_folder, write_text
from shiftbench.fingerprint import fingerprint
from shiftbench.harness.jobs import outcome_of
from shiftbench.harness.provenance import library_versions
from shiftbench.papers.experiment import Experiment, Lab, Measures
from shiftbench.progress import notify, track
from shiftbench.resume import resuming
from shiftbench.source_code import class_fingerprint

FORMAT = 1
FILE = "runs.jsonl"


class Run(BaseModel):
    format: int
    key: str
    seed: int
    experiment: dict[str, Any]
    measures: Measures
    data: str
    code: str
    device: str
    versions: dict[str, str]
    seconds: float
    cpu_seconds: float | None = None
    """Both include any checkpoint that this run was the first to need."""


Runs = dict[tuple[str, int], Run]


class Order(NamedTuple):
    experiment: Experiment
    seed: int
    lab: Lab
    data: str
    code: str


def read_runs(folder: Path) -> Runs:
    path = folder / FILE
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    try:
        runs = [Run.model_validate_json(line) for line in lines if line.strip()]
    except ValidationError:
        raise InputError(f"{path} is damaged, or is not a file of shiftbench runs.") from None
    if any(run.format > FORMAT for run in runs):
        raise InputError(f"{path} was written by a newer shiftbench. Upgrade to read it.")
    return {(run.key, run.seed): run for run in runs}


def run_missing(
    wanted: Iterable[tuple[Experiment, int]], lab: Lab, folder: Path, workers: int
) -> list[str]:
    """Run what `folder` lacks, or has from other data or code. Returns what failed, and why."""
    stored, orders, failures = read_runs(make_folder(folder)), [], []
    for (key, seed), experiment in {(e.key, seed): e for e, seed in wanted}.items():
        spec = experiment.spec()
        code = fingerprint(class_fingerprint(spec.agent, type(spec.recipe)), shiftbench.__version__)
        order, run = (
            Order(experiment, seed, lab, experiment.data(lab), code),
            stored.get((key, seed)),
        )
        if not run or (run.data, run.code) != (order.data, order.code):
            orders.append(order)
    with closing(Local().map(_carry_out, list(_spread(orders)), workers, lab.device)) as finished:
        for order, result in track(finished, "Runs", len(orders)):
            if isinstance(result, Run):
                _store(folder, result)
            else:
                failures.append(f"{order.experiment.description}, seed {order.seed}:\n{result}")
                notify(f"Failed: {failures[-1]}")
    return failures


def _spread(orders: Sequence[Order]) -> Iterator[Order]:
    """Put runs that share a checkpoint apart, so that no worker waits for another to train it."""
    seen: Counter[tuple[str, int]] = Counter()
    ranks = []
    for order in orders:
        group = order.experiment.training, order.seed
        ranks.append(seen[group])
        seen[group] += 1
    return (orders[index] for index in sorted(range(len(orders)), key=ranks.__getitem__))


def _carry_out(order: Order) -> Run | str:
    experiment, seed, lab, data, code = order
    attempt = fingerprint(experiment.key, seed, data, code, str(lab.device))
    started, cpu_started = perf_counter(), process_time()
    try:
        with resuming(lab.checkpoints / f".unfinished-{attempt}"), repeatable(seed, lab.device):
            measures = experiment.run(lab, seed)
    except Exception as error:
        return str(outcome_of(error).error)
    return Run(
        format=FORMAT,
        key=experiment.key,
        seed=seed,
        experiment=experiment.description,
        measures=measures,
        data=data,
        code=code,
        device=lab.device.type,
        versions=library_versions(),
        seconds=round(perf_counter() - started, 1),
        cpu_seconds=round(process_time() - cpu_started, 1),
    )


def _store(folder: Path, run: Run) -> None:
    with FileLock(folder / ".lock"):
        runs = read_runs(folder) | {(run.key, run.seed): run}
        write_text(
            folder / FILE, "".join(runs[key].model_dump_json() + "\n" for key in sorted(runs))
        )
