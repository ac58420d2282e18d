"""Longest job first, so that no worker is left with a long one at the end."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from shiftbench.agents.agent import Frozen
from shiftbench.harness.jobs import Job
from shiftbench.harness.sharing import SOURCE
from shiftbench.suites import Suite
from shiftbench.traces import Trace

SAMPLES_PER_CALL = 4
"""A call to a model costs about as much as this many more images would."""
UNMEASURED_COST = 3
"""In forward passes, of an agent that has an `act` of its own."""


def longest_first(jobs: Sequence[Job], suite: Suite, measured: Iterable[Trace]) -> list[Job]:
    """The source model's jobs lead, because no other can be stored before its own has ended."""
    costs: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    for trace in measured:
        record, name = trace.record, trace.label.partition(":")[0]
        if record.seconds and record.source_seconds:
            for stream in (trace.cell[0], None):
                costs[name, stream].append(record.seconds / record.source_seconds)

    def work(name: str) -> float:
        stream = suite.stream(name)
        own = (stream.samples or 1) * (1 + SAMPLES_PER_CALL / stream.samples_per_batch)
        fitted_on = stream.threshold_stream
        return own + (work(fitted_on) if fitted_on and name in suite.streams else 0)

    def rank(job: Job) -> tuple[bool, float]:
        guess = [1.0 if job.spec.agent.act is Frozen.act else UNMEASURED_COST]
        cost = median(costs[job.spec.name, job.stream] or costs[job.spec.name, None] or guess)
        return job.spec is not SOURCE, -cost * work(job.stream)

    return sorted(jobs, key=rank)
